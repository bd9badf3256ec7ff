"""The choice between a native kernel and its plain PyTorch twin."""

import logging
import os
from collections.abc import Callable
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from maskrcnn_benchmark.layers.native import cpu

logger = logging.getLogger("maskrcnn_benchmark.layers")

P = ParamSpec("P")
R = TypeVar("R")


class Kernel(Generic[P, R]):
    """Calls `native` wherever it works, and otherwise `twin`, saying why once.

    `example` makes small CPU arguments from a generator. On first use on a GPU, the kernel must
    reproduce its twin's result for them. A kernel without an example runs on the CPU only.
    """

    all: ClassVar[list["Kernel[..., Any]"]] = []
    _announced: ClassVar[set[str]] = set()

    def __init__(
        self,
        name: str,
        native: Callable[P, R],
        twin: Callable[P, R],
        example: Callable[[torch.Generator], tuple[Any, ...]] | None = None,
    ) -> None:
        self.name, self.native, self.twin, self.example = name, native, twin, example
        self._causes: dict[torch.device, str] = {}
        self.all.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        assert isinstance(first, Tensor)
        use_twin = first.dtype == torch.float64 or self.fallback_cause(first.device)
        return (self.twin if use_twin else self.native)(*args, **kwargs)

    def fallback_cause(self, device: torch.device) -> str:
        """Why the native kernel is not used on `device`; empty if it is."""
        if device not in self._causes:
            cause = self._causes[device] = self._try(device)
            if cause and cause not in self._announced:
                self._announced.add(cause)
                logger.warning("Using slower PyTorch operators on %s: %s", device, cause)
        return self._causes[device]

    def _try(self, device: torch.device) -> str:
        if os.environ.get("MASKRCNN_OPERATORS") == "fallback":
            return "MASKRCNN_OPERATORS is 'fallback'"
        try:
            if device.type == "cpu":
                cpu.library()
            elif device.type == "cuda" and torch.version.hip is None:
                self.check(device)
            else:
                return "there are no native kernels for this device"
        except AssertionError:
            return f"the {self.name} kernel disagrees with its reference"
        except (ImportError, OSError, RuntimeError) as error:
            return str(error)
        return ""

    def check(self, device: torch.device, seed: int = 0) -> None:
        """Raise AssertionError unless the kernel on `device` equals the twin on the CPU."""
        assert self.example is not None
        arguments: Any = self.example(torch.Generator().manual_seed(seed))
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)
        native: Callable[..., R] = self.native
        twin: Callable[..., R] = self.twin
        found, expected = tree_leaves(native(*moved)), tree_leaves(twin(*arguments))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


def fallback_causes(device: torch.device) -> dict[str, str]:
    """For each kernel that exists for `device`, why it is not used; empty where it is."""
    device = torch.empty(0, device=device).device  # with its index
    kernels = [kernel for kernel in Kernel.all if kernel.example or device.type == "cpu"]
    return {kernel.name: kernel.fallback_cause(device) for kernel in kernels}


def operator_status(device: torch.device) -> str:
    """`native` if every kernel works on `device`, else `fallback`."""
    return "fallback" if any(fallback_causes(device).values()) else "native"
