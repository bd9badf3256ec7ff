"""Compiling the kernels, registering them with torch, and falling back from them."""

import logging
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

from maskrcnn_benchmark.layers import (
    assignment,
    focal_loss,
    mask_targets,
    matching,
    native,
    nms,
    pyramid_pooling,
)
from maskrcnn_benchmark.layers.native import Kernel, fallback_causes, launch, operator_status
from maskrcnn_benchmark.utils.files import resource_dir

CPU = torch.device("cpu")
KERNELS = {kernel.name: kernel for kernel in Kernel.all if kernel.example}
SOURCES = sorted(path.stem for path in (resource_dir("csrc") / "cuda").glob("*.cu"))


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_equals_its_twin(backend, name):
    for seed in range(3):
        KERNELS[name].check(torch.device(backend.device), seed)
    for dtype in (
        (torch.float16, torch.bfloat16) if KERNELS[name].typed and backend.variant != "twin" else ()
    ):
        KERNELS[name].check(torch.device(backend.device), 0, dtype)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("source", SOURCES)
def test_cuda_source_compiles(source, architecture, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="this build of torch brings no NVRTC")
    from maskrcnn_benchmark.layers import cuda

    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path))
    code = cuda.compile_source(source, architecture)
    assert code.startswith(b"\x7fELF")
    text = (resource_dir("csrc") / "cpu" / f"{source}.cpp").read_text()
    entries = re.findall(r"EXPORT void (\w+)", text)
    assert entries and all(f".text.{entry}".encode() in code for entry in entries)

    (cached,) = (tmp_path / "kernels").iterdir()
    cached.write_bytes(b"from the cache")
    assert cuda.compile_source(source, architecture) == b"from the cache"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "name", "differentiable"),
    [
        (torch.ops.maskrcnn.batched_nms, "nms", False),
        (matching.match_boxes, "matching", False),
        (mask_targets.mask_targets, "mask_targets", False),
        (pyramid_pooling.pool_pyramid, "roi_align", True),
        (focal_loss.focal_loss, "focal_loss", True),
        (assignment.assign, "assignment", False),
    ],
    ids=["nms", "matching", "mask_targets", "roi_align", "focal_loss", "assignment"],
)
def test_opcheck(device, generator, operator, name, differentiable):
    grouped = KERNELS[name].example(generator)
    example = [part for item in grouped for part in (item if isinstance(item, tuple) else [item])]
    first, *rest = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), example)
    first = tree_map_only(torch.Tensor, lambda x: x.requires_grad_(differentiable), first)
    assert set(torch.library.opcheck(operator, (first, *rest)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", KERNELS)
def test_the_number_of_threads_changes_nothing(name):
    kernel, before, results = KERNELS[name], torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(kernel.native(*kernel.example(torch.Generator().manual_seed(0))))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_tensors_on_several_devices_are_refused():
    with pytest.raises(ValueError, match="several devices"):
        launch("nms", "nms", [torch.zeros(1), torch.zeros(1, device="meta")])


@pytest.fixture
def warnings(monkeypatch):
    """What the kernels announce, starting as in a new process."""
    monkeypatch.setattr(Kernel, "all", list(Kernel.all))
    monkeypatch.setattr(Kernel, "_announced", set())
    for kernel in Kernel.all:
        monkeypatch.setattr(kernel, "_causes", {})
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("maskrcnn_benchmark.layers"), "handlers", [handler])
    return messages


def test_working_kernels_say_nothing(warnings):
    assert operator_status(CPU) == "native"
    assert warnings == []


def test_a_missing_library_is_announced_once(warnings, monkeypatch):
    def library():
        raise OSError("the kernels were not built")

    monkeypatch.setattr(native, "cpu_library", library)
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8]])
    for _ in range(2):
        assert nms(boxes, torch.tensor([0.1, 0.9]), 0.5).tolist() == [1]
    assert operator_status(CPU) == "fallback"
    assert warnings == ["Using slower PyTorch operators on cpu: the kernels were not built"]


def test_the_fallback_can_be_asked_for(warnings, monkeypatch):
    monkeypatch.setenv("MASKRCNN_OPERATORS", "fallback")
    assert set(fallback_causes(CPU).values()) == {"MASKRCNN_OPERATORS is 'fallback'"}
    assert len(warnings) == 1


def test_a_gpu_kernel_that_fails_its_self_check_is_not_used(warnings, monkeypatch):
    kernel = Kernel("faulty", torch.sin, torch.cos, lambda _: (torch.zeros(3),))
    monkeypatch.setattr(kernel, "check", lambda *_: Kernel.check(kernel, CPU))
    for _ in range(2):
        assert "disagrees" in kernel.fallback_cause(torch.device("cuda", 0))
    assert len(warnings) == 1 and "faulty" in warnings[0]


def test_a_gpu_kernel_is_checked_in_the_precision_of_its_use(warnings, monkeypatch):
    def wrong_in_half(x):
        return x + (x.dtype == torch.bfloat16)

    kernel = Kernel("half", wrong_in_half, torch.clone, lambda _: (torch.zeros(3),), typed=1)
    monkeypatch.setattr(kernel, "check", lambda _, *rest: Kernel.check(kernel, CPU, *rest))
    gpu = torch.device("cuda", 0)
    assert not kernel.fallback_cause(gpu) and not kernel.fallback_cause(gpu, torch.float16)
    assert "disagrees" in kernel.fallback_cause(gpu, torch.bfloat16)
