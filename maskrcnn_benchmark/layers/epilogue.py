"""A convolution's bias, residual and ReLU in one pass over its channels-last result, both ways."""

from typing import Any

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES, Kernel, ceil_div, launch

_ROWS, _THREADS = 32, 128  # as in csrc/epilogue.h


def _launch(direction: str, values: Tensor, *rest: Tensor | None, relu: bool) -> None:
    channels = values.shape[1]
    rows = values.numel() // channels
    grid = ceil_div(ceil_div(rows, _ROWS) * ceil_div(channels, 8), _THREADS), 1
    entry = f"epilogue_{direction}_{TYPE_SUFFIXES[values.dtype]}"
    launch("epilogue", entry, [values, *rest, rows, channels, int(relu)], grid, _THREADS)


def _native_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    _launch("forward", y, residual, bias, None, relu=relu)
    return y


def twin_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    y = y if bias is None else y.add_(bias[:, None, None])
    y = y if residual is None else y.add_(residual)
    return y.relu_() if relu else y


def _native_backward(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    gated, channels = torch.empty_like(result), result.shape[1]
    chunks = ceil_div(result.numel() // channels, _ROWS)
    sums = result.new_empty(chunks, channels, dtype=torch.float32) if has_bias else None
    _launch("backward", gated, gradient, result, sums, relu=True)
    return [gated] if sums is None else [gated, sums.sum(0).to(result.dtype)]


def twin_backward(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    gated = torch.ops.aten.threshold_backward(gradient, result, 0)
    return [gated, gated.sum((0, 2, 3))] if has_bias else [gated]


def _maps(generator: torch.Generator) -> list[Tensor]:
    return [torch.randn(2, 5, 7, 24, generator=generator).permute(0, 3, 1, 2) for _ in range(2)]


def _forward_example(generator: torch.Generator) -> tuple[Any, ...]:
    return *_maps(generator), torch.randn(24, generator=generator), True


FORWARD = Kernel("epilogue", _native_forward, twin_forward, _forward_example, typed=3)
"""Changes its first argument in place."""
BACKWARD = Kernel(
    "epilogue_backward", _native_backward, twin_backward, lambda g: (*_maps(g), True), typed=2
)


@torch.library.custom_op("maskrcnn::gate", mutates_args=())
def gate(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    """The gradient before the ReLU that gave `result`, and then that of any bias."""
    return BACKWARD(gradient, result, has_bias)


@gate.register_fake
def _(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    return [torch.empty_like(result), *[result.new_empty(result.shape[1])] * has_bias]
