"""Launch the kernels of `csrc/` on either device, and fall back when they cannot run.

The CPU kernels are a torch-free shared library, built at installation.
"""

import ctypes
import functools
import logging
import os
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Generic, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

logger = logging.getLogger("maskrcnn_benchmark.layers")

P = ParamSpec("P")
R = TypeVar("R")

TYPE_SUFFIXES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Field = Tensor | int | float | None
"""One member of a kernel's argument struct. A tensor is passed as a pointer, and None as null."""

Arguments = tuple[object, ...]
"""The positional arguments of one call of a kernel or an operator."""


class AutogradContext(Protocol):
    """The part of autograd's `ctx` that operators use. Each adds what it keeps for its backward."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class Kernel(Generic[P, R]):
    """A native kernel with its `twin`, the same computation in plain PyTorch.

    A call runs `native` wherever that works, and otherwise `twin`, saying why once.

    `example` makes small CPU arguments from a generator. On first use on a GPU, the kernel must
    reproduce its twin's result for them, with the first `typed` of them in the precision of that
    use. A kernel without an example runs on the CPU only.
    """

    all: ClassVar[list["Kernel[..., object]"]] = []
    _announced: ClassVar[set[str]] = set()

    def __init__(
        self,
        name: str,
        native: Callable[P, R],
        twin: Callable[P, R],
        example: Callable[[torch.Generator], Arguments] | None = None,
        typed: int = 0,
    ) -> None:
        """Pair a native kernel with its PyTorch twin, and add it to the list of all kernels."""
        self.name = name
        self.native = native
        self.twin = twin
        self.example = example
        self.typed = typed
        self._causes: dict[tuple[torch.device, torch.dtype], str] = {}
        self.all.append(cast("Kernel[..., object]", self))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the native kernel, or its twin for float64 and wherever the kernel cannot run."""
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        assert isinstance(first, Tensor)
        use_twin = first.dtype == torch.float64 or self.fallback_cause(first.device, first.dtype)
        return (self.twin if use_twin else self.native)(*args, **kwargs)

    def fallback_cause(self, device: torch.device, dtype: torch.dtype = torch.float32) -> str:
        """Why the native kernel is not used on `device` in this precision; empty if it is."""
        use = (device, dtype if self.typed else torch.float32)
        if use not in self._causes:
            cause = self._find_fallback_cause(*use)
            self._causes[use] = cause
            if cause and cause not in self._announced:
                self._announced.add(cause)
                logger.warning("Using slower PyTorch operators on %s: %s", device, cause)
        return self._causes[use]

    def _find_fallback_cause(self, device: torch.device, dtype: torch.dtype) -> str:
        """Load the native kernel, and on a GPU check it. Returns why it cannot be used, or ""."""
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
        arguments = self.example(torch.Generator().manual_seed(seed))
        rounded = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), arguments[: self.typed])
        rest = arguments[self.typed :]
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), rounded + rest)
        native: Callable[..., R] = self.native
        twin: Callable[..., R] = self.twin
        found = tree_leaves(native(*moved))
        expected = tree_leaves(twin(*tree_map_only(Tensor, Tensor.float, rounded), *rest))
        tolerance = max(torch.finfo(dtype).eps, 1e-4)
        is_exact = dtype == torch.float32
        torch.testing.assert_close(
            found,
            expected,
            rtol=tolerance,
            atol=tolerance,
            check_device=False,
            check_dtype=is_exact,
        )


def fallback_causes(device: torch.device, dtype: torch.dtype = torch.float32) -> dict[str, str]:
    """Map each kernel that exists for `device` to why it is not used, or to "" if it is."""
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
    """Load the shared library of the CPU kernels. Raises OSError if it was not built."""
    path = next(Path(__file__).parent.glob("_kernels*.so"), None)
    if path is None and sys.platform == "win32":
        raise OSError("the CPU kernels are not built on Windows, whose compiler cannot build them")
    if path is None:
        raise OSError("the CPU kernels were not built; install GCC or Clang and reinstall")
    return ctypes.CDLL(str(path))


def takes_gpu_routes(x: Tensor) -> bool:
    """Whether layers compute on `x` in the ways that spare a GPU passes over memory.

    A CPU's convolutions apply their bias and ReLU themselves, so it has other ways.
    """
    return x.is_cuda


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack(fields: Sequence[Field]) -> bytes:
    """The kernel's argument struct: pointers, `i64`s and doubles, by each field's Python type."""
    layout = "".join("d" if isinstance(field, float) else "q" for field in fields)
    values = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    return struct.pack(layout, *values)


def launch(
    source: str, entry: str, fields: Sequence[Field], grid: tuple[int, int] = (1, 1), block: int = 1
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
