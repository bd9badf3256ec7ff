import copy
import logging

import pytest
import torch
from tiny import tiny_config, tiny_data
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.engine.distributed import parallelise
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.static import Ladder, StaticBatch, StaticStep, static_shapes
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.utils.seeds import seed_everything

MASK, RETINA = "e2e_mask_rcnn_R_18_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# Every candidate is sampled, so that the result does not depend on the random keys' shape.
EXHAUSTIVE = {
    "MODEL.ROI_HEADS.PADDING": "keep",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 1100,
}


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")(test))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_data(tmp_path_factory.mktemp("shapes")) | {"OUTPUT_DIR": ""}


def setup(data, name=MASK, settings=None, device=CPU):
    body = {"MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET"} if name == RETINA else {}
    cfg = tiny_config(name, data | EXHAUSTIVE | body | (settings or {}))
    torch.manual_seed(0)
    batches = [(i.to(device), t.to(device)) for i, t, _ in make_data_loader(cfg)]
    return cfg, build_detection_model(cfg).to(device), batches


def run(cfg, model, batches, static=None, wrap=lambda model: model):
    """Each step's losses, the change of the weights, and the step."""
    device, before, model = batches[0][0].pixels.device, model, copy.deepcopy(model)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    parts = wrap(model), optimizer, device, StepOptions.of(cfg, device)
    step = Step(*parts) if static is None else StaticStep(*parts, Ladder(()), static == "graph")
    losses = []
    for number, batch in enumerate(batches):
        seed_everything(number)
        losses.append(step(*batch))
        scheduler.step()
    change = torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), before.parameters())])
    return losses, change.detach(), step


def assert_same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found[0], expected[0], rtol=tolerance, atol=tolerance / 100)
    assert (found[1] - expected[1]).norm() < 10 * tolerance * expected[1].norm()


def test_ladder_reaches_every_size_with_few_rungs():
    assert Ladder.between([800], 1334, 1, 32).rungs == (800, 1344)
    ladder = Ladder.between([640, 800], 1334, 4, 32)
    assert len(ladder.rungs) == 8
    assert all(0 <= ladder(side) - side < 160 for side in range(640, 1345))
    assert ladder(2000) == 2000


@pytest.mark.parametrize("name", [MASK, RETINA])
@pytest.mark.parametrize("passes", [1, 2])
def test_static_buffers_give_the_eager_result(data, name, passes):
    parts = setup(data, name, {"SOLVER.ACCUMULATE_STEPS": passes, "SOLVER.CLIP_GRAD_NORM": 1})
    assert_same(run(*parts, "eager"), run(*parts))


@pytest.mark.parametrize("name", [MASK, RETINA])
def test_the_step_runs_without_data(data, name):
    cfg, model, batches = setup(data, name)
    batch = StaticBatch(static_shapes(*batches[0], Ladder(())), *batches[0])
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model._apply(mode.from_tensor)
        batch.images.pixels = mode.from_tensor(batch.images.pixels)
        step = Step(model, make_optimizer(cfg, model), CPU, StepOptions(torch.bfloat16, clip=1.0))
        losses = step(batch.images, batch.targets.map(mode.from_tensor))
    assert losses and all(mode.is_our_fake(loss) for loss in losses.values())


@pytest.mark.parametrize("name", [MASK, RETINA])
def test_one_whole_graph_serves_all_batches_of_a_shape(data, name, monkeypatch):
    cfg, model, batches = setup(data, name)
    expected = run(cfg, model, batches)
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: real(*a, **k, backend=counter))
    cfg.SOLVER.COMPILE = True
    found = run(cfg, model, batches, "eager")
    assert found[2].compiled and counter.frame_count == 1
    assert_same(found, expected)


def test_a_failing_compiler_is_named_and_training_goes_on(data, monkeypatch, caplog):
    def compile_badly(model, **_):
        broken = copy.copy(model)
        broken.forward = real(lambda images, _: images.sizes + 1, backend=lambda *_: 1 / 0)
        return broken

    cfg, model, batches = setup(data)
    expected, real = run(cfg, model, batches), torch.compile
    monkeypatch.setattr(torch, "compile", compile_badly)
    cfg.SOLVER.COMPILE = True
    with caplog.at_level(logging.WARNING):
        assert_same(run(cfg, model, batches, "eager"), expected)
    assert "Going on without compiling" in caplog.text


@pytest.fixture
def exact_cuda(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@gpu
@pytest.mark.parametrize("name", [MASK, RETINA])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"DTYPE": "float16", "SOLVER.CLIP_GRAD_NORM": 1},
        {"DTYPE": "bfloat16", "SOLVER.ACCUMULATE_STEPS": 2, "SOLVER.OPTIMIZER": "adamw"},
        {"INPUT.MIN_SIZE_TRAIN": (64, 96), "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 16},
    ],
    ids=["float32", "float16", "bfloat16", "shapes"],
)
def test_graphs_replay_the_step(data, exact_cuda, name, settings):
    parts = setup(data, name, settings | {"SOLVER.MAX_ITER": 6}, CUDA)
    found = run(*parts, "graph")
    assert found[2].recorder.failure == "" and found[2]._update is not None
    assert_same(found, run(*parts, "eager"), 1e-3)


@gpu
def test_graphs_under_ddp_never_wait_for_the_device(data, exact_cuda, tmp_path):
    parts = setup(data, device=CUDA)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        found = run(*parts, "graph", lambda model: parallelise(model, CUDA))
        torch.cuda.set_sync_debug_mode("error")
        found[2](*parts[2][0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.distributed.destroy_process_group()
    assert found[2].recorder.failure == "" and found[2].group is not None
    assert_same(found, run(*parts), 1e-3)


@gpu
def test_a_failed_capture_is_named_and_training_goes_on(data, exact_cuda, caplog):
    def wait_for_the_device(module, inputs):
        inputs[0].sum().item()

    parts = setup(data, device=CUDA)
    parts[1].backbone.register_forward_pre_hook(wait_for_the_device)
    assert_same(run(*parts, "graph"), run(*parts), 1e-3)
    assert "Going on without CUDA graphs" in caplog.text


@gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_demo_learns_in_each_precision(tmp_path, dtype):
    from maskrcnn_benchmark.config import load_config

    cfg = load_config("quickstart", ["DTYPE", dtype, "SOLVER.MAX_ITER", 500])
    cfg.merge_from_other_cfg(tiny_data(tmp_path, 400, 40) | {"OUTPUT_DIR": str(tmp_path / "run")})
    train(cfg, 0, False)
    summary = read_summary(cfg.OUTPUT_DIR)
    assert summary["operators"] == "native"
    assert summary["results"]["val"]["segm"]["AP"] > 0.4
