"""The CUDA kernels: compiled by NVRTC on first use, cached, and launched on torch's stream."""

import contextlib
import ctypes
import functools
import hashlib
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from maskrcnn_benchmark.utils.files import atomic_write, cache_dir, resource_dir

# These must round as their CPU versions do, to find the same ties and the same pixels.
_EXACT_SOURCES = ("nms", "match", "mask_targets", "polygon_overlap", "rotated_nms")


def _checked(result: tuple[Any, ...]) -> Any:
    """The values that a CUDA call returned after its status. Raises RuntimeError if it failed."""
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


def compile_source(source: str, architecture: int) -> bytes:
    """Machine code of `csrc/cuda/<source>.cu` for, say, architecture 90. Needs no GPU."""
    root = resource_dir("csrc")
    text = (root / "cuda" / f"{source}.cu").read_bytes()
    flags = [f"--gpu-architecture=sm_{architecture}", "--std=c++17"]
    flags.append(f"--fmad={'false' if source in _EXACT_SOURCES else 'true'}")
    headers = [path.read_bytes() for path in sorted(root.glob("*.h"))]
    key = hashlib.sha256(repr((text, headers, flags, nvrtc.nvrtcVersion())).encode()).hexdigest()
    cached = cache_dir("kernels") / f"{source}-{key[:24]}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()

    program = _checked(nvrtc.nvrtcCreateProgram(text, f"{source}.cu".encode(), 0, [], []))
    try:
        options = [flag.encode() for flag in (*flags, f"--include-path={root / 'cuda'}")]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]) != 0:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile {source}.cu: {log[:-1].decode()}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    with contextlib.suppress(OSError):  # without a cache, the next run compiles again
        cached.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(cached) as file:
            file.write(code)
    return bytes(code)


@functools.cache
def _library(source: str, capability: tuple[int, int]) -> "driver.CUlibrary":
    """Compile and load `csrc/cuda/<source>.cu` for GPUs of this compute capability."""
    code = compile_source(source, 10 * capability[0] + capability[1])
    return _checked(driver.cuLibraryLoadData(code, [], [], 0, [], [], 0))


@functools.cache
def _function(source: str, entry: str, device: torch.device) -> "driver.CUfunction":
    """The handle of the kernel `entry` of `source`, in the current context of `device`."""
    library = _library(source, torch.cuda.get_device_capability(device))
    kernel = _checked(driver.cuLibraryGetKernel(library, entry.encode()))
    return _checked(driver.cuKernelGetFunction(kernel))


@functools.cache
def _context(index: int) -> "driver.CUcontext":
    """The primary CUDA context of GPU number `index`, which is the one that torch uses."""
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))


def call(
    source: str, entry: str, device: torch.device, grid: tuple[int, int], block: int, fields: bytes
) -> None:
    """Launch the kernel `entry` of `source` on torch's current stream, with the struct `fields`."""
    pointers = (ctypes.c_char_p * 1)(fields)
    stream = torch.cuda.current_stream(device).cuda_stream
    # A new thread, such as autograd's, has no context until torch first needs one.
    _checked(driver.cuCtxPushCurrent(_context(device.index)))
    try:
        function = _function(source, entry, device)
        address = ctypes.addressof(pointers)
        _checked(driver.cuLaunchKernel(function, *grid, 1, block, 1, 1, 0, stream, address, 0))
    finally:
        driver.cuCtxPopCurrent()
