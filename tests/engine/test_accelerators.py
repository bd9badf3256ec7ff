"""What a run asks of accelerators and their libraries, seen through stand-ins on a CPU."""

from contextlib import contextmanager, nullcontext
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchvision
from layout_writers import draw, write
from tiny import tiny_config

from maskrcnn_benchmark.engine import distributed, prefetch
from maskrcnn_benchmark.engine.loop import Hook, Trainer
from maskrcnn_benchmark.engine.steps.build import synthetic_batch
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.utils.devices import deterministic, resolve_dtype, tf32_products
from maskrcnn_benchmark.utils.seeds import seed_everything

GPU = torch.device("cuda", 0)
MATMUL = torch.backends.cuda.matmul


@pytest.fixture
def opened(monkeypatch):
    """The GPUs that were made current, in the last of four ranks, whose GPU is an older one."""
    opened = []
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "current_device": lambda: (0, *opened)[-1],
        "set_device": opened.append,
        "get_device_properties": lambda gpu: SimpleNamespace(total_memory=80 * 2**30),
        "get_device_capability": lambda gpu: (7, 5) if gpu.index == 3 else (9, 0),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    return opened


@pytest.mark.slow
def test_planning_opens_no_gpu(opened, tmp_path):
    draw(tmp_path / "data/images", ["a.png"])
    write(tmp_path / "data/labels/a.txt", "0 .5 .5 .4 .4")
    settings = ["MODEL.DEVICE", "cuda", "MODEL.WEIGHT", "", "OUTPUT_DIR", str(tmp_path / "run")]
    plan = plan_for_data(tmp_path / "data", overrides=settings)
    assert "DTYPE bfloat16" in str(plan) and plan.cfg.SOLVER.IMS_PER_BATCH % 4 == 0
    assert opened == []


@pytest.mark.slow
def test_small_weights_on_a_gpu_get_a_gpus_recipe(opened, tmp_path):
    draw(tmp_path / "data/images", ["a.png"])
    write(tmp_path / "data/labels/a.txt", "0 .5 .5 .4 .4")
    torch.save(torchvision.models.resnet18().state_dict(), weights := tmp_path / "small.pth")
    settings = ["MODEL.DEVICE", "cuda", "MODEL.WEIGHT", weights, "OUTPUT_DIR", tmp_path / "run"]
    cfg = plan_for_data(tmp_path / "data", overrides=[str(word) for word in settings]).cfg
    assert cfg.MODEL.BACKBONE.CONV_BODY == "R-18-FPN" and cfg.SOLVER.OPTIMIZER == "muon"
    assert cfg.SOLVER.IMS_PER_BATCH == 8 and cfg.INPUT.SCALE_JITTER == (0.6, 1.4)


def test_the_precision_suits_the_gpu_that_is_named(opened):
    assert resolve_dtype("auto", torch.device("cuda", 3)) == torch.float16


@pytest.mark.parametrize(
    ("device", "has_nccl", "backend", "bound"),
    [
        ("cuda", True, "nccl", torch.device("cuda", 3)),
        ("cuda", False, "gloo", None),
        ("cpu", True, "gloo", None),
    ],
)
def test_ranks_join_through_what_torch_has_and_wait_for_slow_ones(
    opened, monkeypatch, device, has_nccl, backend, bound
):
    calls = []
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 3, 4)]))
    monkeypatch.setattr(distributed, "fresh_keys", lambda store, *_: store)
    monkeypatch.setattr(
        dist,
        "init_process_group",
        lambda name, timeout, device_id, **_: calls.append((name, timeout, device_id)),
    )
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    with distributed.process_group(device, 3):
        assert calls == [(backend, timedelta(days=1), bound)]
    assert opened == ([3] if device == "cuda" else [])


def test_each_kind_of_accelerator_is_seeded_but_not_for_loading(monkeypatch):
    seeds = {}
    for name in ("cuda", "xpu", "mps"):
        backend = getattr(torch, name)
        monkeypatch.setattr(backend, "is_initialized", lambda: True, raising=False)
        monkeypatch.setattr(backend, "manual_seed", lambda seed, n=name: seeds.update({n: seed}))
    seed_everything(1, 2, accelerators=False)
    assert not seeds
    seed_everything(1, 2)
    assert seeds == dict.fromkeys(("cuda", "xpu", "mps"), torch.initial_seed())


def tensors_of(images, targets):
    return [images.pixels, images.sizes, *targets.tensors().values()]


def test_uploads_stay_private_and_are_read_before_the_next(monkeypatch):
    order, uploads, current = [], [], ["main"]

    class Stream:
        def __init__(self, name):
            self.name = name

        def wait_stream(self, other):
            order.append(f"{self.name} waits for {other.name}")
            if self.name == "side":  # From here on, the next upload may overwrite this one.
                for tensor in uploads:
                    tensor.zero_()

    @contextmanager
    def on_stream(stream):
        current.append(stream.name)
        yield
        current.pop()

    def upload(value, device):
        order.append(f"upload on {current[-1]}")
        return value

    def clone(tensor):
        order.append(f"copy on {current[-1]}")
        return tensor.new_empty(tensor.shape).copy_(tensor)

    batch, expected = (synthetic_batch(tiny_config(), 2, (64, 32)) for _ in range(2))
    uploads += tensors_of(*batch)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream("side"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream("main"))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(prefetch, "_move", upload)
    for owner in (torch, torch.Tensor):
        monkeypatch.setattr(owner, "clone", clone)
    ((images, targets, indices),) = prefetch.on_device([(*batch, [4, 5])], GPU)
    assert order == [
        *["upload on side"] * 2,
        "main waits for side",
        *["copy on main"] * len(uploads),
        "side waits for main",
    ]
    assert all(map(torch.equal, tensors_of(images, targets), tensors_of(*expected)))
    assert indices == [4, 5]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_whole_while_the_gpu_lags():
    images, targets = synthetic_batch(tiny_config(), 2, (640, 320))

    def batches():
        for value in range(8):
            images.pixels = torch.full_like(images.pixels, value).pin_memory()
            yield images, targets

    extremes = []
    for moved, _, _ in prefetch.on_device(batches(), GPU):
        torch.cuda._sleep(10**7)
        extremes.append(moved.pixels.amax() + moved.pixels.amin())
    assert torch.stack(extremes).tolist() == list(range(0, 16, 2))


def flags():
    return MATMUL.fp32_precision, MATMUL.allow_tf32, torch.get_float32_matmul_precision()


@pytest.fixture
def default_flags(monkeypatch):
    def restore():
        MATMUL.allow_tf32, MATMUL.fp32_precision = False, "none"

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    restore()
    yield flags()
    restore()


def test_tf32_products_are_for_the_steps_alone(default_flags, monkeypatch):
    seen = []

    class Watching(Step, Hook):
        def __call__(self, images, targets):
            seen.append(flags())

        def after_step(self, trainer, record):
            seen.append(flags())

    model = torch.nn.Linear(1, 1)
    step = Watching(model, torch.optim.SGD(model.parameters()), torch.device("cpu"), StepOptions())
    trainer = Trainer(step, None, [], 1, 0, [step])
    trainer.device = GPU
    monkeypatch.setattr(trainer, "_batches", lambda: (batch for batch in [([], [], None)]))
    monkeypatch.setattr(prefetch.HostThrottle, "step", lambda self: None)
    trainer.run()
    assert seen == [("tf32", True, "high"), default_flags]


@pytest.mark.parametrize("why", ["deterministic", "mixed", "cpu", "old flag", "new flag", "cudnn"])
def test_products_are_otherwise_left_alone(default_flags, why):
    if why == "old flag":
        MATMUL.allow_tf32 = False
    elif why == "new flag":
        MATMUL.fp32_precision = "ieee"
    elif why == "cudnn":
        torch.backends.cudnn.allow_tf32 = False
    before, device = flags(), torch.device("cpu") if why == "cpu" else GPU
    with (
        deterministic() if why == "deterministic" else nullcontext(),
        tf32_products(device, torch.bfloat16 if why == "mixed" else torch.float32),
    ):
        assert flags() == before and not MATMUL.allow_tf32
    assert flags() == before
