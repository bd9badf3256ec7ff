"""A convolution's weights in its layout and precision, with a frozen norm folded in.

One kernel does that, and one takes the gradient back to the parameter's layout. Nothing is kept
between steps, so no change to the weights or the norm can be missed.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import (
    TYPE_SUFFIXES,
    Arguments,
    AutogradContext,
    Kernel,
    launch,
)
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d, scale_and_shift
from maskrcnn_benchmark.layers.operators import operator

_THREADS = 256


def _launch(
    direction: str,
    weight: Tensor,
    folded: Tensor,
    norm: Sequence[Tensor],
    shift: Tensor | None,
    eps: float,
) -> None:
    """Run the "forward" kernel, from `weight` to `folded` and `shift`, or the "backward" one.

    Going backward, both hold gradients, and `weight` is written.
    """
    shape = *weight.shape[:2], weight.shape[2] * weight.shape[3]
    statistics: Sequence[Tensor | None] = norm or [None] * 4
    fields = [weight, folded, *statistics, shift, *shape, float(eps)]
    entry = f"fold_{direction}_{TYPE_SUFFIXES[folded.dtype]}"
    launch("folding", entry, fields, (len(weight), 1), _THREADS)


def _native_forward(
    out: Tensor, weight: Tensor, norm: Sequence[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    """What `_twin_forward` computes, by the native kernel."""
    shift = out.new_empty(len(out) if norm else 0)
    _launch("forward", weight, out, norm, shift, eps)
    return out, shift


def _twin_forward(
    out: Tensor, weight: Tensor, norm: Sequence[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    """Write `weight` times the norm's scale into `out`, and return it with the norm's shift.

    `norm` holds a frozen norm's `statistics`, or is empty.
    """
    if not norm:
        return out.copy_(weight), out.new_empty(0)
    scale, shift = scale_and_shift(norm, eps)
    return out.copy_(weight * scale[:, None, None, None]), shift.to(out.dtype)


def _native_backward(gradient: Tensor, norm: Sequence[Tensor], eps: float) -> Tensor:
    """What `_twin_backward` computes, by the native kernel."""
    result = gradient.new_empty(gradient.shape, dtype=torch.float32)
    _launch("backward", result, gradient, norm, None, eps)
    return result


def _twin_backward(gradient: Tensor, norm: Sequence[Tensor], eps: float) -> Tensor:
    """The parameter's contiguous float32 gradient, from that of the folded weights."""
    result = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return result * scale_and_shift(norm, eps)[0][:, None, None, None] if norm else result


def _backward_example(generator: torch.Generator) -> tuple[Tensor, list[Tensor], float]:
    """Random arguments on which the backward kernel is checked against its twin."""
    weight = torch.randn(6, 3, 2, 50, generator=generator)
    norm = torch.rand(4, 6, generator=generator)
    return weight.permute(0, 3, 1, 2), list(norm), 1e-2


def _forward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    weight, norm, eps = _backward_example(generator)
    return torch.zeros_like(weight), weight.contiguous(), norm, eps


FORWARD = Kernel("folding", _native_forward, _twin_forward, _forward_example, typed=1)
BACKWARD = Kernel("folding_backward", _native_backward, _twin_backward, _backward_example, typed=1)


def _empty_channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(weight, dtype=dtype, memory_format=torch.channels_last)


@operator("fold")
def _fold(
    weight: Tensor, norm: list[Tensor], eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The weight times the scale of any `norm`, channels-last in `dtype`, and the norm's shift."""
    return FORWARD(_empty_channels_last(weight, dtype), weight, norm, eps)


@torch.library.register_fake("maskrcnn::fold")
def _fake_fold(
    weight: Tensor, norm: list[Tensor], eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return _empty_channels_last(weight, dtype), weight.new_empty(
        len(weight) if norm else 0, dtype=dtype
    )


@torch.library.custom_op("maskrcnn::unfold", mutates_args=())
def _unfold(gradient: Tensor, norm: list[Tensor], eps: float) -> Tensor:
    """The backward of `_fold`: the parameter's gradient, from that of the folded weights."""
    return BACKWARD(gradient.contiguous(memory_format=torch.channels_last), norm, eps)


@_unfold.register_fake
def _fake_unfold(gradient: Tensor, norm: list[Tensor], eps: float) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return gradient.new_empty(gradient.shape, dtype=torch.float32)


class _Context(AutogradContext, Protocol):
    """What `_fold` keeps for its backward pass."""

    norm: list[Tensor]
    eps: float


def _save_for_backward(
    ctx: _Context,
    inputs: tuple[Tensor, list[Tensor], float, torch.dtype],
    output: tuple[Tensor, Tensor],
) -> None:
    _, ctx.norm, ctx.eps, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: _Context, gradient: Tensor | None, _: None
) -> tuple[Tensor | None, list[None], None, None]:
    """The gradient of the weight that `_fold` took. The norm gets none."""
    unfold = _twin_backward if torch.is_grad_enabled() else _unfold
    found = None if gradient is None else unfold(gradient, ctx.norm, ctx.eps)
    return found, [None] * len(ctx.norm), None, None


torch.library.register_autograd("maskrcnn::fold", _backward, setup_context=_save_for_backward)


def can_fold(weight: Tensor, dtype: torch.dtype, norm: FrozenBatchNorm2d | None) -> bool:
    """Whether `fold` takes this weight, target dtype and norm.

    Under a compiler it does not, since that fuses the plain operators by itself.
    """
    statistics = norm.statistics() if norm else []
    return (
        dtype in TYPE_SUFFIXES
        and not torch.compiler.is_compiling()
        and all(tensor.dtype == torch.float32 for tensor in (weight, *statistics))
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        and all(tensor.is_contiguous() and not tensor.requires_grad for tensor in statistics)
    )


def fold(
    weight: Tensor, dtype: torch.dtype, norm: FrozenBatchNorm2d | None
) -> tuple[Tensor, Tensor | None]:
    """Fold a frozen `norm` into a convolution's `weight`.

    Returns the weights, channels-last in `dtype`, and the bias that stands for the rest of the
    norm, which is None without a norm.
    """
    if not weight.is_contiguous():
        # It is channels-last already, so it folds as a 1x1 convolution on the same memory.
        in_order = weight.permute(0, 2, 3, 1)
        folded, shift = fold(in_order.reshape(len(weight), -1, 1, 1), dtype, norm)
        return folded.reshape(in_order.shape).permute(0, 3, 1, 2), shift
    if norm is None:
        return _fold(weight, [], 0.0, dtype)[0], None
    return _fold(weight, norm.statistics(), norm.eps, dtype)
