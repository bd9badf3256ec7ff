"""The sigmoid focal loss. Shapes: N images, A anchors, C classes without the background."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers.native import (
    TYPE_SUFFIXES,
    Arguments,
    AutogradContext,
    Field,
    Kernel,
    ceil_div,
    launch,
)

_ROWS, _THREADS = 64, 128  # as in csrc/focal_loss.h and csrc/cuda/focal_loss.cu


def _launch(
    direction: str,
    logits: Tensor,
    labels: Tensor,
    sums: Tensor,
    gradient: Tensor | None,
    alpha: float,
    gamma: float,
    bias: Tensor | None,
) -> None:
    """Run the "forward" kernel, which fills `sums`, or the "backward" one, which fills `gradient`.

    Going backward, `sums` holds the gradient of each image's loss.
    """
    tensors = [logits.contiguous(), labels.int().contiguous(), sums, gradient]
    entry = f"focal_loss_{direction}_{TYPE_SUFFIXES[logits.dtype]}"
    grid = (ceil_div(logits.shape[1], _ROWS), len(logits))
    fields: list[Field] = [*tensors, *logits.shape, float(alpha), float(gamma)]
    fields += [None, 1] if bias is None else [bias.float().contiguous(), len(bias)]
    launch("focal_loss", entry, fields, grid, _THREADS)


def _native_forward(
    logits: Tensor, labels: Tensor, alpha: float, gamma: float, bias: Tensor | None
) -> Tensor:
    """`focal_loss` by the native kernel."""
    sums = logits.new_empty(len(logits), ceil_div(logits.shape[1], _ROWS), dtype=torch.float32)
    _launch("forward", logits, labels, sums, None, alpha, gamma, bias)
    return sums.sum(1)


def _native_backward(
    logits: Tensor, labels: Tensor, scale: Tensor, alpha: float, gamma: float, bias: Tensor | None
) -> Tensor:
    """`_focal_loss_backward` by the native kernel."""
    gradient = logits.new_empty(logits.shape)
    _launch("backward", logits, labels, scale.float().contiguous(), gradient, alpha, gamma, bias)
    return gradient


def _sum_type(logits: Tensor) -> torch.dtype:
    """The dtype in which the loss is summed: that of the logits, but at least float32."""
    return torch.promote_types(logits.dtype, torch.float32)


def _terms(
    logits: Tensor, labels: Tensor, alpha: float, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each logit's sign, its evidence for the wrong answer, and its weight."""
    if bias is not None:
        logits = logits + bias.repeat(logits.shape[1] // len(bias), 1)
    positive = labels[..., None] == torch.arange(1, logits.shape[2] + 1, device=logits.device)
    sign = 1 - 2 * positive.to(_sum_type(logits))
    counted = labels[..., None] >= 0
    return sign, torch.where(counted, sign * logits, 0), (0.5 + sign * (0.5 - alpha)) * counted


def _twin_forward(
    logits: Tensor, labels: Tensor, alpha: float, gamma: float, bias: Tensor | None
) -> Tensor:
    """`focal_loss` in plain PyTorch."""
    _, evidence, weight = _terms(logits, labels, alpha, bias)
    return (weight * evidence.sigmoid() ** gamma * F.softplus(evidence)).sum((1, 2))


def _twin_backward(
    logits: Tensor, labels: Tensor, scale: Tensor, alpha: float, gamma: float, bias: Tensor | None
) -> Tensor:
    """`_focal_loss_backward` in plain PyTorch."""
    sign, evidence, weight = _terms(logits, labels, alpha, bias)
    wrong = evidence.sigmoid()
    slope = wrong**gamma * (gamma * (1 - wrong) * F.softplus(evidence) + wrong)
    return (scale[:, None, None] * sign * weight * slope).to(logits.dtype).contiguous()


def _forward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    labels = torch.randint(-1, 17, (2, 150), generator=generator)
    logits = 4 * torch.randn(2, 150, 16, generator=generator)
    return logits, labels, 0.25, 2.0, torch.randn(3, 16, generator=generator)


def _backward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the backward kernel is checked against its twin."""
    logits, labels, *settings = _forward_example(generator)
    return logits, labels, torch.tensor([0.5, 2.0]), *settings


FORWARD = Kernel("focal_loss", _native_forward, _twin_forward, _forward_example, typed=1)
BACKWARD = Kernel(
    "focal_loss_backward", _native_backward, _twin_backward, _backward_example, typed=1
)


@torch.library.custom_op("maskrcnn::focal_loss", mutates_args=())
def focal_loss(
    logits: Tensor, labels: Tensor, alpha: float, gamma: float, bias: Tensor | None = None
) -> Tensor:
    """Each image's summed loss [N] of `logits` [N, A, C], in float32 whatever their precision.

    In `labels` [N, A], -1 is ignored, 0 is the background and `n` is column `n - 1`. A `bias`
    [B, C] is first added to each B anchors in a row, which spares a pass over the logits.
    """
    if logits.dim() != 3 or labels.shape != logits.shape[:2]:
        raise ValueError(f"logits {list(logits.shape)} do not fit labels {list(labels.shape)}")
    if bias is not None and (bias.shape[1:] != logits.shape[2:] or logits.shape[1] % len(bias)):
        raise ValueError(f"logits {list(logits.shape)} do not fit the bias {list(bias.shape)}")
    return FORWARD(logits, labels, alpha, gamma, bias)


@focal_loss.register_fake
def _fake_focal_loss(logits: Tensor, *_: object) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return logits.new_empty(logits.shape[0], dtype=_sum_type(logits))


@torch.library.custom_op("maskrcnn::focal_loss_backward", mutates_args=())
def _focal_loss_backward(
    logits: Tensor, labels: Tensor, scale: Tensor, alpha: float, gamma: float, bias: Tensor | None
) -> Tensor:
    """The gradient of the logits, from `scale` [N], that of each image's loss."""
    return BACKWARD(logits, labels, scale, alpha, gamma, bias)


@_focal_loss_backward.register_fake
def _fake_focal_loss_backward(logits: Tensor, *_: object) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return logits.new_empty(logits.shape)


class _Context(AutogradContext, Protocol):
    """What `focal_loss` keeps for its backward pass."""

    alpha: float
    gamma: float


def _save_for_backward(
    ctx: _Context, inputs: tuple[Tensor, Tensor, float, float, Tensor | None], output: Tensor
) -> None:
    logits, labels, ctx.alpha, ctx.gamma, bias = inputs
    ctx.save_for_backward(logits, labels, bias)


def _backward(ctx: _Context, scale: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the logits and of any bias, from `scale` [N], that of each image's loss."""
    logits, labels, bias = ctx.saved_tensors
    gradient = _focal_loss_backward(logits, labels, scale, ctx.alpha, ctx.gamma, bias)
    if bias is None:
        return gradient, None, None, None, None
    of_bias = gradient.view(-1, bias.numel()).sum(0, dtype=_sum_type(logits))
    return gradient, None, None, None, of_bias.view_as(bias)


focal_loss.register_autograd(_backward, setup_context=_save_for_backward)


class SigmoidFocalLoss(nn.Module):
    """The summed focal loss of logits [A, C] for labels [A]."""

    def __init__(self, gamma: float, alpha: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.alpha = alpha

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The focal loss of logits [N, C] against labels [N], summed to a scalar."""
        return focal_loss(logits[None], targets[None], self.alpha, self.gamma)[0]
