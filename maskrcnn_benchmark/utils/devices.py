"""The device that a network runs on, and its arithmetic."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch

from maskrcnn_benchmark.errors import InputError


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """The meaning of DTYPE on `device`: for "auto", the best precision that runs natively."""
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return torch.bfloat16 if device.type == "cpu" and is_native else torch.float32
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability >= (8, 0):  # `is_bf16_supported` asks the current GPU.
        return torch.bfloat16
    has_tensor_cores = capability >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype's name as DTYPE spells it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """A context that runs a network in `dtype`. Float32 leaves the caller's own autocast alone."""
    if dtype == torch.float32:
        return nullcontext()
    # The cache of cast weights would outlive a captured graph's memory.
    return torch.autocast(device.type, dtype, cache_enabled=False)


@contextmanager
def deterministic() -> Iterator[None]:
    """Have torch choose the same algorithms on every run, and only such as sum in one order."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on = torch.are_deterministic_algorithms_enabled()
    searching = torch.backends.cudnn.benchmark
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=only_warned or not was_on)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.backends.cudnn.benchmark = searching


@contextmanager
def cudnn_search(is_on: bool | None) -> Iterator[None]:
    """Set, for this block, whether cuDNN times its kernels on each new shape to pick the fastest.

    None changes nothing, and neither does deterministic mode.
    """
    was_on = torch.backends.cudnn.benchmark
    if is_on is not None and not torch.are_deterministic_algorithms_enabled():
        torch.backends.cudnn.benchmark = is_on
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_on


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep attention away from cuDNN, which stalls to build a plan for each new length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def tf32_products(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Let a float32 network's matrix products use TF32 on a GPU, as its convolutions do.

    Nothing changes in deterministic mode, or if the caller has chosen a precision for either.
    """
    matmul = torch.backends.cuda.matmul
    cudnn = cast(Any, torch.backends.cudnn)
    if (
        (device.type, dtype) != ("cuda", torch.float32)
        or (matmul.fp32_precision, cudnn.conv.fp32_precision) != ("none", "tf32")
        or torch.are_deterministic_algorithms_enabled()
    ):
        yield
        return
    # The old flag sets the new one too. Setting only the new one makes reading the old an error.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = "none"


def mark_queue(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work that `device` has been given so far, and for no other."""
    if device.type != "cuda":
        return lambda: None
    return torch.cuda.current_stream(device).record_event().synchronize


def select_device(name: str, local_rank: int | None = None) -> torch.device:
    """The device that `find_device` gives, made current. That opens a context on a GPU."""
    device = find_device(name, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device.index)
    return device


def find_device(name: str, local_rank: int | None = None) -> torch.device:
    """The device for MODEL.DEVICE. A rank takes the GPU of its `local_rank`."""
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(f"MODEL.DEVICE is {name}, but torch finds no GPU. Set MODEL.DEVICE cpu.")
    index = device.index if local_rank is None else local_rank
    index = torch.cuda.current_device() if index is None else index
    if index >= torch.cuda.device_count():
        raise InputError(
            f"GPU {index} was asked for, but there are {torch.cuda.device_count()}. "
            "Start at most one process for each GPU."
        )
    return torch.device("cuda", index)
