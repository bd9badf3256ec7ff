"""A convolution's bias, residual and ReLU in one pass over its channels-last result, both ways."""

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES, Arguments, Kernel, ceil_div, launch

_ROWS, _THREADS = 32, 128  # as in csrc/epilogue.h


def _launch(direction: str, values: Tensor, *rest: Tensor | None, relu: bool) -> None:
    """Run the "forward" or "backward" kernel. It writes `values`, and the `rest` follow that in its
    struct.
    """
    channels = values.shape[1]
    rows = values.numel() // channels
    grid = ceil_div(ceil_div(rows, _ROWS) * ceil_div(channels, 8), _THREADS), 1
    entry = f"epilogue_{direction}_{TYPE_SUFFIXES[values.dtype]}"
    launch("epilogue", entry, [values, *rest, rows, channels, int(relu)], grid, _THREADS)


def _native_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    """Add `bias` and `residual` to `y`, and apply any ReLU, in place by the native kernel."""
    _launch("forward", y, residual, bias, None, relu=relu)
    return y


def twin_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    """Add `bias` and `residual` to `y`, and apply any ReLU, all in place."""
    if bias is not None:
        y = y.add_(bias[:, None, None])
    if residual is not None:
        y = y.add_(residual)
    return y.relu_() if relu else y


def _native_backward(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    """`gate` by the native kernel."""
    gated = torch.empty_like(result)
    channels = result.shape[1]
    chunks = ceil_div(result.numel() // channels, _ROWS)
    sums = result.new_empty(chunks, channels, dtype=torch.float32) if has_bias else None
    _launch("backward", gated, gradient, result, sums, relu=True)
    return [gated] if sums is None else [gated, sums.sum(0).to(result.dtype)]


def twin_backward(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    """`gate` in plain PyTorch, which can itself be differentiated."""
    gated = torch.ops.aten.threshold_backward(gradient, result, 0)
    return [gated, gated.sum((0, 2, 3))] if has_bias else [gated]


def _random_maps(generator: torch.Generator) -> list[Tensor]:
    """Two small channels-last maps to check the kernels with."""
    return [torch.randn(2, 5, 7, 24, generator=generator).permute(0, 3, 1, 2) for _ in range(2)]


def _backward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the backward kernel is checked against its twin."""
    gradient, result = _random_maps(generator)
    return gradient, result, True


def _forward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    return *_random_maps(generator), torch.randn(24, generator=generator), True


FORWARD = Kernel("epilogue", _native_forward, twin_forward, _forward_example, typed=3)
"""The forward kernel changes its first argument in place."""
BACKWARD = Kernel("epilogue_backward", _native_backward, twin_backward, _backward_example, typed=2)


@torch.library.custom_op("maskrcnn::gate", mutates_args=())
def gate(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    """Take `gradient` back through the ReLU that gave `result`.

    Returns the gradient before the ReLU, and with `has_bias` that of the bias too.
    """
    return BACKWARD(gradient, result, has_bias)


@gate.register_fake
def _fake_gate(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    if has_bias:
        return [torch.empty_like(result), result.new_empty(result.shape[1])]
    return [torch.empty_like(result)]
