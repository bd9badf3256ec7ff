"""Run a head's layers only on the slots that are in use, in a step of fixed shapes.

A head has slots for the most positives that a batch can have, and those in use come first. The
slots are divided into parts, each with a forward and a backward pass of its own. The step then
leaves out the parts after the last RoI. Shapes: R slots.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from maskrcnn_benchmark.layers.native import AutogradContext, ceil_div

_PARTS = 4

RunFirst = Callable[[Tensor, Sequence[Callable[[], None]]], None]
"""Runs as many of the jobs as an integer on the device says, which is at least 1."""

_run_first: ContextVar[RunFirst | None] = ContextVar("run_first", default=None)


@contextmanager
def skipping_unused_slots(run_first: RunFirst) -> Iterator[None]:
    """Have the heads that are called in this block run their parts through `run_first`."""
    token = _run_first.set(run_first)
    try:
        yield
    finally:
        _run_first.reset(token)


def on_used_slots(
    layers: Callable[..., Tensor], owner: nn.Module, valid: Tensor, x: Tensor, *others: Tensor
) -> Tensor:
    """`layers(x, *others)`, in which rows that are not `valid` [R] may be zero.

    The layers must treat each row by itself, and use no parameters but those of `owner`. Of the
    arguments, which have R rows, only `x` gets a gradient.
    """
    run_first = None if torch.compiler.is_compiling() else _run_first.get()
    if run_first is None or len(valid) < _PARTS:
        return layers(x, *others)
    size = ceil_div(len(valid), _PARTS)
    numbers = torch.arange(len(valid), device=valid.device) // size
    count = (numbers * valid).amax() + 1
    trained = [parameter for parameter in owner.parameters() if parameter.requires_grad]
    parts = _Parts(layers, trained, size, partial(run_first, count))
    return _InParts.apply(parts, others, x, *trained)


@dataclass
class _Parts:
    """The passes of `layers` over parts of `size` rows. `run` runs the jobs of those in use."""

    layers: Callable[..., Tensor]
    parameters: list[nn.Parameter]
    size: int
    run: Callable[[Sequence[Callable[[], None]]], None]
    passes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The input and the output of each part that has run forward."""

    def forward(self, x: Tensor, others: Sequence[Tensor]) -> Tensor:
        """The layers' output for all rows."""
        joined = _Joined(len(x))

        def run_part(part: Tensor, *rest: Tensor) -> None:
            part = part.detach().requires_grad_(x.requires_grad)
            with torch.enable_grad():
                output = self.layers(part, *rest)
            self.passes.append((part, output))
            joined.append(output)

        split = (tensor.split(self.size) for tensor in (x, *others))
        self.run([partial(run_part, *arguments) for arguments in zip(*split, strict=True)])
        return joined.tensor

    def backward(self, gradient: Tensor) -> list[Tensor | None]:
        """The gradient of the input, if it takes one, and then those of the parameters."""
        joined = _Joined(len(gradient))
        sums: list[Tensor] = []
        is_input_trained = self.passes[0][0].requires_grad

        def run_part(upstream: Tensor) -> None:
            part, output = self.passes.pop(0)
            leaves = [*self.parameters, part] if is_input_trained else self.parameters
            found = list(torch.autograd.grad(output, leaves, upstream, materialize_grads=True))
            if is_input_trained:
                joined.append(found.pop())
            if sums:
                torch._foreach_add_(sums, found)
            else:
                sums.extend(tensor.clone() for tensor in found)

        self.run([partial(run_part, upstream) for upstream in gradient.split(self.size)])
        return [joined.tensor if is_input_trained else None, *sums]


class _Joined:
    """A tensor of `rows` rows that is filled part by part. Rows that no part fills are zero."""

    tensor: Tensor

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._filled = 0

    def append(self, part: Tensor) -> None:
        """Copy `part` to the next rows. The first part gives the dtype and the layout."""
        end = self._filled + len(part)
        if not self._filled:
            layout = torch.channels_last if part.dim() == 4 else torch.contiguous_format
            shape = self._rows, *part.shape[1:]
            self.tensor = torch.empty(
                shape, dtype=part.dtype, device=part.device, memory_format=layout
            )
            self.tensor[end:].zero_()
        self.tensor[self._filled : end].copy_(part)
        self._filled = end


class _Context(AutogradContext, Protocol):
    """What `_InParts` keeps for its backward pass."""

    parts: _Parts


class _InParts(torch.autograd.Function):
    """The passes of `_Parts` as one node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: _Context, parts: _Parts, others: Sequence[Tensor], x: Tensor, *_: Tensor
    ) -> Tensor:
        """Run the parts forward. The parameters are arguments only so that they get gradients."""
        ctx.parts = parts
        return parts.forward(x, others)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.parts.backward(gradient)
