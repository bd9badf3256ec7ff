"""Launch the kernels of `csrc/` on either device, and fall back when they cannot run.

The CPU kernels are a torch-free shared library, built at installation.
"""

import ctypes
import functools
import logging
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

logger = logging.getLogger("maskrcnn_benchmark.layers")

P = ParamSpec("P")
R = TypeVar("R")

TYPE_SUFFIXES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Field = Tensor | int | float | None


class Kernel(Generic[P, R]):
    """Calls `native` wherever it works, and otherwise `twin`, saying why once.

    `example` makes small CPU arguments from a generator. On first use on a GPU, the kernel must
    reproduce its twin's result for them, with the first `typed` of them in the precision of that
    use. A kernel without an example runs on the CPU only.
    """

    all: ClassVar[list["Kernel[..., Any]"]] = []
    _announced: ClassVar[set[str]] = set()

    def __init__(
        self,
        name: str,
        native: Callable[P, R],
        twin: Callable[P, R],
        example: Callable[[torch.Generator], tuple[Any, ...]] | None = None,
        typed: int = 0,
    ) -> None:
        self.name, self.native, self.twin, self.example = name, native, twin, example
        self.typed = typed
        self._causes: dict[tuple[torch.device, torch.dtype], str] = {}
        self.all.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        assert isinstance(first, Tensor)
        use_twin = first.dtype == torch.float64 or self.fallback_cause(first.device, first.dtype)
        return (self.twin if use_twin else self.native)(*args, **kwargs)

    def fallback_cause(self, device: torch.device, dtype: torch.dtype = torch.float32) -> str:
        """Why the native kernel is not used on `device` in this precision; empty if it is."""
        if (use := (device, dtype if self.typed else torch.float32)) not in self._causes:
            cause = self._causes[use] = self._try(*use)
            if cause and cause not in self._announced:
                self._announced.add(cause)
                logger.warning("Using slower PyTorch operators on %s: %s", device, cause)
        return self._causes[use]

    def _try(self, device: torch.device, dtype: torch.dtype) -> str:
        if os.environ.get("MASKRCNN_OPERATORS") == "fallback":
            return "MASKRCNN_OPERATORS is 'fallback'"
        try:
            if device.type == "cpu":
                cpu_library()
            elif device.type == "cuda" and torch.version.hip is None:
                self.check(device, 0, dtype)
            else:
                return "there are no native kernels for this device"
        except AssertionError:
            return f"the {self.name} kernel disagrees with its reference"
        except ModuleNotFoundError as error:
            return f"{error}. Install it with: pip install cuda-bindings"
        except (ImportError, OSError, RuntimeError) as error:
            return str(error)
        return ""

    def check(
        self, device: torch.device, seed: int = 0, dtype: torch.dtype = torch.float32
    ) -> None:
        """Raise AssertionError unless the kernel on `device` equals the twin on the CPU."""
        assert self.example is not None
        arguments: Any = self.example(torch.Generator().manual_seed(seed))
        rounded = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), arguments[: self.typed])
        rest = arguments[self.typed :]
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), rounded + rest)
        native: Callable[..., R] = self.native
        twin: Callable[..., R] = self.twin
        found = tree_leaves(native(*moved))
        expected = tree_leaves(twin(*tree_map_only(Tensor, Tensor.float, rounded), *rest))
        slack, is_exact = max(torch.finfo(dtype).eps, 1e-4), dtype == torch.float32
        torch.testing.assert_close(
            found, expected, rtol=slack, atol=slack, check_device=False, check_dtype=is_exact
        )


def fallback_causes(device: torch.device, dtype: torch.dtype = torch.float32) -> dict[str, str]:
    """For each kernel that exists for `device`, why it is not used; empty where it is."""
    device = torch.empty(0, device=device).device  # with its index
    kernels = [kernel for kernel in Kernel.all if kernel.example or device.type == "cpu"]
    return {
        kernel.name: kernel.fallback_cause(device) or kernel.fallback_cause(device, dtype)
        for kernel in kernels
    }


def operator_status(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """`native` if every kernel works on `device` in a run of this precision, else `fallback`."""
    return "fallback" if any(fallback_causes(device, dtype).values()) else "native"


@functools.cache
def cpu_library() -> ctypes.CDLL:
    path = next(Path(__file__).parent.glob("_kernels*.so"), None)
    if path is None and sys.platform == "win32":
        raise OSError("the CPU kernels are not built on Windows, whose compiler cannot build them")
    if path is None:
        raise OSError("the CPU kernels were not built; install GCC or Clang and reinstall")
    return ctypes.CDLL(str(path))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack(fields: list[Field]) -> bytes:
    """The kernel's argument struct: pointers, `i64`s and doubles, by each field's Python type."""
    layout = "".join("d" if isinstance(field, float) else "q" for field in fields)
    values = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    return struct.pack(layout, *values)


def launch(
    source: str, entry: str, fields: list[Field], grid: tuple[int, int] = (1, 1), block: int = 1
) -> None:
    """Run `entry` of `csrc/*/<source>` where the tensors are. `grid` and `block` are for CUDA."""
    devices = {field.device for field in fields if isinstance(field, Tensor)}
    if len(devices) != 1:
        raise ValueError(f"{entry} got tensors on several devices: {sorted(map(str, devices))}")
    device = devices.pop()
    if 0 in grid:
        return
    if device.type == "cuda":
        from maskrcnn_benchmark.layers import cuda  # Only a CUDA build of torch has its bindings.

        cuda.call(source, entry, device, grid, block, pack(fields))
    else:
        getattr(cpu_library(), entry)(pack(fields), torch.get_num_threads())


def random_boxes(generator: torch.Generator, *shape: int, span: float = 100.0) -> Tensor:
    """Boxes [*shape, 4] that overlap each other often, and the edges of [0, span] sometimes."""
    corner = (torch.rand(*shape, 2, generator=generator) - 0.1) * span
    size = torch.rand(*shape, 2, generator=generator) * span / 2 + 1
    return torch.cat([corner, corner + size], dim=-1)
