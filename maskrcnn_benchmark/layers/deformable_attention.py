"""The core of deformable attention on a CPU, in one pass that keeps no sample.

Shapes: N images, S pixels of all levels, H heads, C channels a head, Q queries, P points.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.layers.native import AutogradContext, Kernel, launch

_Inputs = tuple[Tensor, Tensor, Tensor, list[int], list[int], list[int]]
"""The arguments of `_attend`."""


def _launch(
    direction: str, inputs: _Inputs, sums: Tensor, gradients: Sequence[Tensor | None]
) -> None:
    """Run the "forward" kernel, which writes `sums`, or the "backward" one, which reads them."""
    values, locations, weights, heights, widths, points = inputs
    firsts = accumulate((height * width for height, width in zip(heights, widths)), initial=0)
    rows = zip(zip(heights, widths, firsts), points)
    levels = torch.tensor([row for row, count in rows for _ in range(count)], dtype=torch.int32)
    tensors = [values.contiguous(), locations.contiguous(), weights.contiguous(), levels, sums]
    images, _, pixels, channels = values.shape
    fields = [*tensors, *gradients, images, pixels, *weights.shape[1:], channels]
    launch("deformable_attention", f"deformable_attention_{direction}", fields)


@torch.library.custom_op("maskrcnn::deformable_attention", mutates_args=())
def _attend(
    values: Tensor,
    locations: Tensor,
    weights: Tensor,
    heights: list[int],
    widths: list[int],
    points: list[int],
) -> Tensor:
    """What `_twin` computes, by the native kernel."""
    sums = _fake_attend(values, locations)
    _launch("forward", (values, locations, weights, heights, widths, points), sums, [None] * 3)
    return sums


@_attend.register_fake
def _fake_attend(values: Tensor, locations: Tensor, *_: object) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return values.new_empty(*locations.shape[:3], values.shape[3])


@torch.library.custom_op("maskrcnn::deformable_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    values: Tensor,
    locations: Tensor,
    weights: Tensor,
    heights: list[int],
    widths: list[int],
    points: list[int],
) -> list[Tensor]:
    """The gradients of the values, locations and weights of `_attend`."""
    found = _fake_gradients(gradient, values, locations, weights)
    found[0].zero_()
    inputs = values, locations, weights, heights, widths, points
    _launch("backward", inputs, gradient.contiguous(), found)
    return found


@_gradients.register_fake
def _fake_gradients(
    gradient: Tensor, values: Tensor, locations: Tensor, weights: Tensor, *_: object
) -> list[Tensor]:
    """The operator's outputs for tracing: the right shapes and dtype, with no values."""
    return [gradient.new_empty(tensor.shape) for tensor in (values, locations, weights)]


class _Context(AutogradContext, Protocol):
    """What `_attend` keeps for its backward pass."""

    levels: tuple[list[int], list[int], list[int]]


def _save_for_backward(ctx: _Context, inputs: _Inputs, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.levels = inputs[3:]


def _backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *ctx.saved_tensors, *ctx.levels), None, None, None


_attend.register_autograd(_backward, setup_context=_save_for_backward)


def _twin(
    values: Tensor,
    locations: Tensor,
    weights: Tensor,
    heights: list[int],
    widths: list[int],
    points: list[int],
) -> Tensor:
    """The weighted sums [N, Q, H, C] of samples of `values` [N, H, S, C], in plain PyTorch."""
    areas = [height * width for height, width in zip(heights, widths, strict=True)]
    levels = values.mT.flatten(0, 1).split(areas, 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(points, 2)
    samples = [
        F.grid_sample(level.unflatten(2, (height, -1)), grid, align_corners=False)
        for level, grid, height in zip(levels, grids, heights, strict=True)
    ]
    stacked = torch.cat(samples, 3).unflatten(0, values.shape[:2])
    return (stacked.permute(0, 3, 1, 2, 4) * weights[:, :, :, None]).sum(4)


KERNEL = Kernel("deformable_attention", _attend, _twin)


def deformable_attention(
    values: Tensor,
    locations: Tensor,
    weights: Tensor,
    sizes: Sequence[Sequence[int]],
    points: Sequence[int],
) -> Tensor:
    """Each query's sum [N, Q, H C] of bilinear samples of `values` [N, S, H, C], on a CPU.

    The pixels are those of levels with these heights and widths, `sizes`, and each level has its
    number of `points`. The `locations` [N, Q, H, P, 2] are shares of a level's width and height,
    and have `weights` [N, Q, H, P]. The result is in at least float32.
    """
    heights, widths = map(list, zip(*sizes, strict=True))
    areas = [height * width for height, width in sizes]
    images, pixels, heads, _ = values.shape
    wanted = (images, weights.shape[1], heads, sum(points))
    has_levels = len(areas) == len(points) and min(heights + widths) > 0 and sum(areas) == pixels
    if not has_levels or weights.shape != wanted or locations.shape != (*wanted, 2):
        found = [list(tensor.shape) for tensor in (values, locations, weights)]
        raise ValueError(f"{found} do not fit levels of {list(sizes)} with {list(points)} points")
    dtype = torch.promote_types(values.dtype, torch.float32)
    values, locations, weights = (tensor.to(dtype) for tensor in (values, locations, weights))
    by_head = values.transpose(1, 2).contiguous()
    return KERNEL(by_head, locations, weights, heights, widths, list(points)).flatten(2)
