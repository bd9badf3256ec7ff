import copy
import gc
import logging
import os
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import stand_in
import torch
import torchvision
from commands import branch, python
from tiny import tiny_config, tiny_data
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.engine.distributed import parallelise
from maskrcnn_benchmark.engine.loop import HOOKS, Hook
from maskrcnn_benchmark.engine.steps import graphs, static
from maskrcnn_benchmark.engine.steps.build import build_step
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.shapes import ShapeBuckets, StaticBatch, static_shapes
from maskrcnn_benchmark.engine.steps.static import StaticStep
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.layers import native
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.rpn import retinanet
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.utils.seeds import seed_everything

pytestmark = pytest.mark.slow

MASK, RETINA = "e2e_mask_rcnn_R_18_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# Every candidate is sampled, so that the result does not depend on the random keys' shape.
EXHAUSTIVE = {
    "MODEL.ROI_HEADS.PADDING": "keep",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 1100,
}


ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def gpu(test):
    return ON_GPU[0](ON_GPU[1](test))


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
    parts = wrap(model), optimizer, device, StepOptions.of(cfg, model, device)
    step = (
        Step(*parts) if static is None else StaticStep(*parts, ShapeBuckets(()), static == "graph")
    )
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


def test_few_buckets_hold_every_size():
    assert ShapeBuckets.between([800], 1334, 1, 32, False).frames == (
        (800, 800),
        (800, 1344),
        (1344, 800),
    )
    buckets = ShapeBuckets.between([640, 800], 1334, 4, 32, False)
    assert all(0 <= buckets(700, side)[1] - side < 160 for side in range(640, 1345))
    assert buckets(800, 2000) == (800, 2000)


def test_buckets_come_from_the_data():
    assert ShapeBuckets.fitted([(416, 1344)] * 9, 4, 0).frames == ((416, 1344),)
    frames = [(800, 1088)] * 50 + [(800, 1216)] * 30 + [(768, 1344), (800, 1184), (1088, 800)]
    buckets = ShapeBuckets.fitted(frames, 2, 0)
    assert set(buckets.frames) == {(800, 1088), (800, 1216), (800, 1344), (1088, 800)}
    assert buckets(800, 1184) == (800, 1216) and buckets(1120, 768) == (1120, 800)


@pytest.mark.parametrize("name", [MASK, RETINA])
@pytest.mark.parametrize("passes", [1, 2])
def test_static_buffers_give_the_eager_result(data, name, passes):
    parts = setup(data, name, {"SOLVER.ACCUMULATE_STEPS": passes, "SOLVER.CLIP_GRAD_NORM": 1})
    assert_same(run(*parts, "eager"), run(*parts))


@pytest.mark.parametrize("name", [MASK, RETINA])
def test_the_step_runs_without_data(data, name):
    cfg, model, batches = setup(data, name)
    batch = StaticBatch(static_shapes(*batches[0], ShapeBuckets(())), *batches[0])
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
    if name == RETINA:  # Its loss is then a GPU's. Convolutions leave a GPU's routes to a compiler.
        monkeypatch.setattr(retinanet, "native", SimpleNamespace(takes_gpu_routes=lambda _: True))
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


@pytest.fixture(autouse=True)
def _stand_in():
    """On the CPU, a stand-in takes the place of CUDA's graphs."""
    with stand_in.installed():
        yield


@pytest.fixture(params=[CPU, pytest.param(CUDA, marks=ON_GPU)], ids=["stand-in", "cuda"])
def device(request, exact_cuda):
    return request.param


def passed_in_a_process_of_its_own(request, device):
    """A broken capture leaves torch's CUDA allocator in a state that later tests must not meet."""
    if device == CPU or os.environ.get("MASKRCNN_TEST_IS_ALONE"):
        return False
    printed = python("-m", "pytest", "-q", request.node.nodeid, MASKRCNN_TEST_IS_ALONE="1")
    assert "1 passed" in printed
    return True


def is_captured(step):
    status = step.graph_status()
    return status.captured and status.update and status.count == len(step.passes)


def has_no_graph(step):
    return not (step.recorder or step._update or any(one.replay for one in step.passes.values()))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (RETINA, {"MODEL.RESNETS.NORM": "BN"}),
        (MASK, {"DTYPE": "float16", "SOLVER.CLIP_GRAD_NORM": 1}),
        (MASK, {"DTYPE": "bfloat16", "SOLVER.ACCUMULATE_STEPS": 2, "SOLVER.OPTIMIZER": "adamw"}),
        (MASK, {"INPUT.MIN_SIZE_TRAIN": (64, 96), "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 16}),
        (MASK, {"MODEL.ROI_MASK_HEAD.REFINEMENT": 4}),
    ],
    ids=["batch norm", "float16", "bfloat16", "shapes", "refined masks"],
)
def test_graphs_replay_the_step(data, device, name, settings):
    parts = setup(data, name, settings, device)
    found, expected = run(*parts, "graph"), run(*parts, "eager")
    assert is_captured(found[2])
    assert_same(found, expected, 1e-3)
    torch.testing.assert_close(
        *([*step.model.buffers()] for *_, step in (found, expected)), rtol=1e-3, atol=1e-4
    )


def test_graphs_serve_batches_with_any_number_of_positives(data, device, monkeypatch):
    few_slots = {"MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.04}  # Two for each image.
    cfg, model, batches = setup(data, MASK, few_slots, device)
    for (_, targets), counts in zip(batches, [(1, 0), (9, 9), (0, 0), (1, 1)], strict=True):
        targets.counts.clamp_(max=torch.tensor(counts, device=device))
    used, run_first = set(), graphs.run_first

    def noting(count, jobs):
        used.add(int(count))
        run_first(count, jobs)

    monkeypatch.setattr(graphs, "run_first", noting)
    found = run(cfg, model, batches, "graph")
    assert is_captured(found[2]) and {1, 4} < used
    monkeypatch.setattr(static, "skipping_unused_slots", nullcontext)
    assert_same(found, run(cfg, model, batches, "eager"))


@pytest.mark.parametrize("name", [MASK, RETINA])
def test_the_stand_in_replays_a_gpus_routes(data, name, monkeypatch):
    parts = setup(data, name)
    expected = run(*parts)
    monkeypatch.setattr(native, "takes_gpu_routes", lambda _: True)
    found = run(*parts, "graph")
    assert is_captured(found[2])
    assert_same(found, expected)


def test_graphs_replay_muons_update(data, device, monkeypatch):
    parts = setup(data, MASK, {"SOLVER.OPTIMIZER": "muon", "SOLVER.WEIGHT_DECAY": 0.5}, device)
    assert is_captured(run(*parts, "graph")[2])
    # In bfloat16, Newton-Schulz turns a difference in a gradient's last bit into one of 1%.
    monkeypatch.setattr("maskrcnn_benchmark.solver.muon.resolve_dtype", lambda *_: torch.float32)
    found = run(*parts, "graph")
    assert is_captured(found[2])
    assert_same(found, run(*parts, "eager"), 1e-3)


def test_a_replay_runs_no_python(data, device):
    calls, parts = [], setup(data, device=device)
    parts[1].backbone.register_forward_pre_hook(lambda *_: calls.append(1))
    step, count = run(*parts, "graph")[2], len(calls)
    step(*parts[2][0])
    assert is_captured(step) and len(calls) == count


def test_a_graph_that_leaves_out_an_operator_is_dropped(data, device, caplog, request):
    if passed_in_a_process_of_its_own(request, device):
        return

    def behind_the_graphs_back(module, inputs):
        # In an eager pass, another stream would race the main one.
        is_recorded = inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        other = torch.cuda.stream(torch.cuda.Stream()) if is_recorded else nullcontext()
        with _disable_current_modes(), other:
            return inputs[0].clone()

    parts = setup(data, device=device)
    parts[1].backbone.register_forward_pre_hook(behind_the_graphs_back)
    found = run(*parts, "graph")
    assert has_no_graph(found[2]) and "Going on without CUDA graphs" in caplog.text
    if device == CPU:  # A GPU may refuse the other stream already in the capture.
        assert "differs from the eager step in loss" in caplog.text
        assert_same(found, run(*parts))


def test_a_late_failure_drops_the_earlier_graphs_too(data, device, caplog, request):
    if passed_in_a_process_of_its_own(request, device):
        return

    def wait_for_the_device(module, inputs):
        if inputs[0].shape[2] > 64:
            inputs[0].sum().item()

    cfg, model, batches = setup(data, device=device)
    batches[3:] = setup(data, settings={"INPUT.MIN_SIZE_TRAIN": (72,)}, device=device)[2][:2]
    model.backbone.register_forward_pre_hook(wait_for_the_device)
    found = run(cfg, model, batches, "graph")
    assert has_no_graph(found[2]) and "since capture failed with" in caplog.text
    assert_same(found, run(cfg, model, batches, "eager"), 1e-3)
    status = found[2].graph_status()
    assert not status.captured and status.reason.startswith("capture failed with")

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    found[2].network.backbone.register_forward_pre_hook(run_out_of_memory)
    with pytest.raises(TrainingError, match="Start again with SOLVER.CUDA_GRAPHS False"):
        found[2](*batches[0])


def test_an_old_step_is_never_collected_during_a_capture(data, device):
    """A step refers to itself, so only the garbage collector frees its graphs."""

    def let_the_collector_run(*_):
        if gc.isenabled() and (stand_in.StandIn.recording or device != CPU):
            gc.collect()

    parts = setup(data, device=device)
    run(*parts, "graph")
    parts[1].backbone.register_forward_pre_hook(let_the_collector_run)
    assert is_captured(run(*parts, "graph")[2]) and gc.isenabled()


def test_a_released_step_frees_its_graphs_at_once(data, device):
    step = run(*setup(data, device=device), "graph")[2]
    replays = [weakref.ref(step._update), *(weakref.ref(p.replay) for p in step.passes.values())]
    step.release()
    assert [replay() for replay in replays] == [None, None]


def test_muon_stays_eager_in_float16_but_the_passes_are_captured(data, device):
    parts = setup(data, settings={"SOLVER.OPTIMIZER": "muon", "DTYPE": "float16"}, device=device)
    status = run(*parts, "graph")[2].graph_status()
    assert status.captured and not status.update


def test_an_update_that_keeps_its_rate_is_dropped(data, monkeypatch, caplog):
    monkeypatch.setattr(StaticStep, "_replay_update", lambda _, replay: replay())
    parts = setup(data)
    found = run(*parts, "graph")
    assert has_no_graph(found[2]) and "in the update of" in caplog.text
    assert_same(found, run(*parts))


def test_an_update_is_proved_even_at_a_rate_of_zero(data, monkeypatch):
    monkeypatch.setattr(StaticStep, "_replay_update", lambda *_: None)
    assert has_no_graph(run(*setup(data, settings={"SOLVER.BASE_LR": 0}), "graph")[2])


def test_nothing_is_captured_until_the_scale_gives_finite_gradients(data, device, monkeypatch):
    monkeypatch.setattr("maskrcnn_benchmark.engine.steps.plain._FIRST_LOSS_SCALE", 2.0**60)
    cfg, model, batches = setup(data, settings={"DTYPE": "float16"}, device=device)
    step = run(cfg, model, batches[:2], "graph")[2]
    assert not (step.failure or step._update or any(one.replay for one in step.passes.values()))
    step.scaler.update(1.0)
    for batch in batches[:2]:
        step(*batch)
    assert is_captured(step)


def test_a_changed_momentum_is_followed(data, device):
    parts, weights = setup(data, device=device), []
    for kind in ("graph", "eager"):
        step = run(*parts, kind)[2]
        for group in step.optimizer.param_groups:
            group["momentum"] = 0.1
        step(*parts[2][0])
        if device == CUDA:
            torch.cuda.empty_cache()  # It would free the workspace of a graph that was destroyed.
        step(*parts[2][1])
        weights.append([*step.model.parameters()])
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)


def built(data, device, name=MASK, settings=None, change=lambda model: None):
    cfg = tiny_config(name, data | EXHAUSTIVE | (settings or {}))
    change(model := build_detection_model(cfg).to(device))
    loader = make_data_loader(cfg)
    return build_step(cfg, model, make_optimizer(cfg, model), device, loader), loader


@pytest.mark.parametrize(("steps", "shapes"), [(90_000, 2), (1000, 1)])
def test_the_first_step_prepares_the_shapes_that_the_run_is_long_enough_for(
    data, device, steps, shapes
):
    step, loader = built(
        data, device, settings={"INPUT.MIN_SIZE_TRAIN": (32, 64), "SOLVER.MAX_ITER": steps}
    )
    counts = []
    for _, (images, targets, _) in zip(range(8), loader):
        step(images.to(device), targets.to(device))
        counts.append(len(step.passes))
    assert is_captured(step) and set(counts) == {shapes}


@pytest.mark.parametrize(
    ("settings", "searches"),
    [
        ({"SOLVER.MAX_ITER": 3000}, False),
        ({"SOLVER.MAX_ITER": 90_000}, True),
        ({"SOLVER.MAX_ITER": 90_000, "SOLVER.MAX_MINUTES": 3}, False),
        ({"SOLVER.MAX_ITER": 90_000, "SOLVER.CUDNN_SEARCH": "never"}, False),
        ({"SOLVER.CUDNN_SEARCH": "always", "SOLVER.CUDA_GRAPHS": False}, True),
    ],
)
def test_cudnn_searches_only_in_the_passes_of_a_long_run(data, device, settings, searches):
    step, loader = built(data, device, settings=settings)
    seen = set()
    step.model.backbone.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.benchmark))
    images, targets, _ = next(iter(loader))
    step(images.to(device), targets.to(device))
    assert seen == {searches} and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("padding", "searches"), [("keep", True), ("drop", None)])
def test_an_eager_step_searches_too_unless_its_shapes_follow_the_data(data, padding, searches):
    settings = {"SOLVER.MAX_ITER": 90_000, "SOLVER.CUDA_GRAPHS": False}
    cfg = tiny_config(MASK, data | settings | {"MODEL.ROI_HEADS.PADDING": padding})
    model = build_detection_model(cfg)
    step = build_step(cfg, model, make_optimizer(cfg, model), CUDA, make_data_loader(cfg))
    assert type(step) is Step and step.options.search is searches
    assert step.graph_status().reason == "SOLVER.CUDA_GRAPHS is False"


def test_users_hooks_keep_the_step_eager(data, device, monkeypatch):
    class Mine(Hook):
        pass

    monkeypatch.setitem(HOOKS, "mine", Mine)
    assert type(built(data, device, settings={"SOLVER.HOOKS": ("mine",)})[0]) is Step
    Mine.allows_graphs = True
    assert built(data, device, settings={"SOLVER.HOOKS": ("mine",)})[0].recorder
    for change in (
        lambda model: model.rpn.head.conv.weight.register_hook(torch.neg),
        lambda model: model.backbone.register_forward_hook(print),
    ):
        assert type(built(data, device, change=change)[0]) is Step


@pytest.mark.parametrize(("version", "captured"), [("0.26.0+cu128", False), ("0.29.1", True)])
def test_deformable_convolutions_are_captured_only_on_their_stream(
    data, device, monkeypatch, version, captured
):
    monkeypatch.setattr(torchvision, "__version__", version)
    step, _ = built(
        data, device, settings={"MODEL.RESNETS.STAGE_WITH_DCN": (False, False, False, True)}
    )
    assert bool(step.recorder) == captured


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
    assert is_captured(found[2]) and found[2].group is not None
    assert_same(found, run(*parts), 1e-3)


@gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_demo_learns_in_each_precision(tmp_path, dtype):
    from maskrcnn_benchmark.config import load_config

    cfg = load_config("quickstart", ["DTYPE", dtype, "SOLVER.MAX_ITER", 500])
    cfg.merge_from_other_cfg(tiny_data(tmp_path, 400, 40) | {"OUTPUT_DIR": str(tmp_path / "run")})
    train(cfg, 0, False)
    summary = read_summary(cfg.OUTPUT_DIR)
    assert summary["operators"] == "native" and summary["graphs"]["captured"], summary["graphs"]
    assert summary["results"]["val"]["segm"]["AP"] > 0.4


def test_a_whole_run_is_captured_and_resumes(data, device, tmp_path, caplog):
    settings = {"MODEL.DEVICE": device.type, "SOLVER.CHECKPOINT_PERIOD": 2, "SOLVER.EMA_DECAY": 0.9}
    settings |= {"MODEL.FREEZE": ("rpn",), "MODEL.UNFREEZE_AT": 1}
    cfg = tiny_config(MASK, data | EXHAUSTIVE | settings | {"OUTPUT_DIR": str(tmp_path / "a")})
    with caplog.at_level(logging.INFO):
        whole = train(cfg, 0, False, True)
        cfg.OUTPUT_DIR = str(branch(tmp_path / "a", 2, tmp_path / "b"))
        resumed = train(cfg, 0, False, True)
    log = caplog.text + (tmp_path / "a/log.txt").read_text()
    assert "Preparing the step" in log and "Going on without" not in log
    summary = read_summary(cfg.OUTPUT_DIR)
    assert summary["graphs"] == {"captured": True, "count": 1, "update": True, "reason": None}
    assert 0 < summary["preparation_seconds"] < summary["train_seconds"]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-6)
