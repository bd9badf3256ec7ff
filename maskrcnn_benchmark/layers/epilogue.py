"""A convolution's bias, residual and ReLU in one pass over its channels-last result, both ways."""

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES, Arguments, Kernel, ceil_div, launch

_ROWS, _THREADS = 32, 128  # as in csrc/epilogue.h


def _launch(
    direction: str, values: Tensor, *rest: Tensor | None, relu: bool, bits: Tensor | None
) -> None:
    """Run the "forward" or "backward" kernel. It writes `values`, and the `rest` follow that in its
    struct.
    """
    channels = values.shape[1]
    rows = values.numel() // channels
    grid = ceil_div(ceil_div(rows, _ROWS) * ceil_div(channels, 8), _THREADS), 1
    name = "epilogue" if bits is None else "epilogue_bits"
    entry = f"{name}_{direction}_{TYPE_SUFFIXES[values.dtype]}"
    launch("epilogue", entry, [values, *rest, rows, channels, int(relu), bits], grid, _THREADS)


def run_forward(
    y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool, bits: Tensor | None = None
) -> Tensor:
    """`twin_forward` by the native kernel, which also fills any `bits`: see `relu_bits`."""
    _launch("forward", y, residual, bias, None, relu=relu, bits=bits)
    return y


def twin_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    """Add `bias` and `residual` to `y`, and apply any ReLU, all in place."""
    if bias is not None:
        y = y.add_(bias[:, None, None])
    if residual is not None:
        y = y.add_(residual)
    return y.relu_() if relu else y


def run_backward(
    gradient: Tensor, operand: Tensor | None, has_bias: bool, bits: Tensor | None = None
) -> list[Tensor]:
    """`gate` by the native kernel. `operand` is the result, or with `bits` any second gradient."""
    gated = torch.empty_like(gradient, memory_format=torch.channels_last)
    channels = gated.shape[1]
    chunks = ceil_div(gated.numel() // channels, _ROWS)
    sums = gated.new_empty(chunks, channels, dtype=torch.float32) if has_bias else None
    _launch("backward", gated, gradient, operand, sums, relu=True, bits=bits)
    return [gated] if sums is None else [gated, sums.sum(0).to(gated.dtype)]


def _native_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    return run_forward(y, residual, bias, relu)


def _native_backward(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    return run_backward(gradient, result, has_bias)


def twin_backward(gradient: Tensor, result: Tensor, has_bias: bool) -> list[Tensor]:
    """`gate` in plain PyTorch, which can itself be differentiated."""
    gated = torch.ops.aten.threshold_backward(gradient, result, 0)
    return [gated, gated.sum((0, 2, 3))] if has_bias else [gated]


def random_maps(generator: torch.Generator) -> list[Tensor]:
    """Two small channels-last maps to check the kernels with."""
    return [torch.randn(2, 5, 7, 24, generator=generator).permute(0, 3, 1, 2) for _ in range(2)]


def _backward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the backward kernel is checked against its twin."""
    gradient, result = random_maps(generator)
    return gradient, result, True


def _forward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    return *random_maps(generator), torch.randn(24, generator=generator), True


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
