"""The epilogue with a ReLU, for training on a GPU, whose backward pass reads little.

It keeps one bit of each value in place of the result, and adds a shortcut's gradient in the pass
that applies the gate. Maps are [N, C, H, W] and channels-last, with C a multiple of 8. Their bits
are [N, H, W, C / 8] bytes, with the first channel in the lowest bit.
"""

from typing import Protocol, cast

import torch
from torch import Tensor

from maskrcnn_benchmark.layers import epilogue
from maskrcnn_benchmark.layers.native import Arguments, AutogradContext, Kernel

CHANNELS_A_BYTE = 8


def _empty_bits(y: Tensor) -> Tensor:
    count, channels, height, width = y.shape
    return y.new_empty(count, height, width, channels // CHANNELS_A_BYTE, dtype=torch.uint8)


def _places(device: torch.device) -> Tensor:
    """The place of each of a byte's channels in it."""
    return torch.arange(CHANNELS_A_BYTE, dtype=torch.uint8, device=device)


def _native_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """What `_twin_forward` computes, by the native kernel."""
    bits = _empty_bits(y)
    epilogue.run_forward(y, residual, bias, relu=True, bits=bits)
    return [y, bits]


def _twin_forward(y: Tensor, residual: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """Add `bias` and `residual` to `y` and apply a ReLU, in place. Returns `y` and its bits."""
    epilogue.twin_forward(y, residual, bias, True)
    is_open = ~(y <= 0).permute(0, 2, 3, 1).unflatten(3, (-1, CHANNELS_A_BYTE))
    return [y, (is_open.byte() << _places(y.device)).sum(4, dtype=torch.uint8)]


def _native_backward(
    gradient: Tensor, shortcut: Tensor | None, bits: Tensor, has_bias: bool
) -> list[Tensor]:
    """`_gate` by the native kernel."""
    return epilogue.run_backward(gradient, shortcut, has_bias, bits)


def _twin_backward(
    gradient: Tensor, shortcut: Tensor | None, bits: Tensor, has_bias: bool
) -> list[Tensor]:
    """`_gate` in plain PyTorch, which can itself be differentiated."""
    is_open = ((bits[..., None] >> _places(bits.device)) & 1).flatten(3).permute(0, 3, 1, 2)
    total = gradient if shortcut is None else gradient + shortcut
    gated = torch.where(is_open.bool(), total, 0)
    return [gated, gated.sum((0, 2, 3))] if has_bias else [gated]


def _forward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    return *epilogue.random_maps(generator), torch.randn(24, generator=generator)


def _backward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the backward kernel is checked against its twin."""
    gradient, shortcut = epilogue.random_maps(generator)
    return gradient, shortcut, _empty_bits(gradient).random_(generator=generator), True


FORWARD = Kernel("relu_bits", _native_forward, _twin_forward, _forward_example, typed=3)
BACKWARD = Kernel(
    "relu_bits_backward", _native_backward, _twin_backward, _backward_example, typed=2
)


@torch.library.custom_op("maskrcnn::rectify", mutates_args=["y"])
def _rectify(y: Tensor, residual: Tensor | None, bias: Tensor | None) -> Tensor:
    """Add `bias` and `residual` to `y` and apply a ReLU, in place. Returns the bits."""
    return FORWARD(y, residual, bias)[1]


@_rectify.register_fake
def _fake_rectify(y: Tensor, *_: object) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return _empty_bits(y)


@torch.library.custom_op("maskrcnn::gate_by_bits", mutates_args=())
def _gate(gradient: Tensor, shortcut: Tensor | None, bits: Tensor, has_bias: bool) -> list[Tensor]:
    """Take the sum of `gradient` and `shortcut` back through the ReLU that gave `bits`.

    Returns the gradient before the ReLU, and with `has_bias` that of the bias too.
    """
    return BACKWARD(gradient, shortcut, bits, has_bias)


@_gate.register_fake
def _fake_gate(
    gradient: Tensor, shortcut: Tensor | None, bits: Tensor, has_bias: bool
) -> list[Tensor]:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    if has_bias:
        return [torch.empty_like(gradient), gradient.new_empty(gradient.shape[1])]
    return [torch.empty_like(gradient)]


class _Context(AutogradContext, Protocol):
    """What the two autograd functions keep for their backward passes."""

    shortcut_gradients: list[Tensor]
    """Where a shortcut leaves its gradient for the gate. It holds at most one."""

    def mark_dirty(self, *tensors: Tensor) -> None: ...


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, y: Tensor, residual: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(_rectify(y, residual, bias))
        ctx.mark_dirty(y)
        ctx.shortcut_gradients = []
        return y

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, has_residual, has_bias = ctx.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        shortcut = ctx.shortcut_gradients.pop() if ctx.shortcut_gradients else None
        gate = _twin_backward if torch.is_grad_enabled() else _gate
        gated, *of_bias = gate(gradient, shortcut, ctx.saved_tensors[0], has_bias)
        return gated, gated if has_residual else None, of_bias[0] if has_bias else None


class _Shortcut(torch.autograd.Function):
    """The identity, whose gradient goes around autograd's sum to the gate of its input."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, shortcut_gradients: list[Tensor]) -> Tensor:
        ctx.shortcut_gradients = shortcut_gradients
        return x.view_as(x)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[None, None]:
        ctx.shortcut_gradients[:] = [gradient.contiguous(memory_format=torch.channels_last)]
        return None, None


def rectify(y: Tensor, residual: Tensor | None, bias: Tensor | None) -> Tensor:
    """`relu(y + bias + residual)`, in the memory of `y`."""
    return _Rectify.apply(y, residual, bias)


def is_rectified(x: Tensor) -> bool:
    """Whether `x` is a result of `rectify` that will get a gradient."""
    return hasattr(x.grad_fn, "shortcut_gradients")


def as_shortcut(x: Tensor) -> Tensor:
    """A result `x` of `rectify` for its second use, whose gradient the gate will add itself.

    Call it once for each `x`. Autograd never sees that gradient, so nobody else may hold `x`: a
    hook on it would get only the first use's part.
    """
    return _Shortcut.apply(x, cast(_Context, x.grad_fn).shortcut_gradients)
