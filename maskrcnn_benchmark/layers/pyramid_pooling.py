"""ROIAlign over all levels of a pyramid in one call, channels-last.

Shapes: N images, C channels, R RoIs. RoI `r` reads the plane `planes[r] = level * N + image`;
a negative plane marks padding, which pools to zero, as does a box that is not finite.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES, Kernel, ceil_div, launch
from maskrcnn_benchmark.layers.native.examples import random_boxes

# As in csrc/roi_align.h and csrc/cuda/roi_align.cu.
MAX_LEVELS, MAX_BINS = 8, 64
_THREADS, _TILE_HEIGHT, _TILE_WIDTH = 128, 4, 8

_TWIN_SAMPLES = 2**25
"""torchvision stores all of a box's samples, so the twin pools a box with more to zero."""


def empty_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _fields(
    maps: list[Tensor],
    pooled: Tensor,
    boxes: Tensor,
    planes: Tensor,
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
) -> list[Any]:
    unused = [None] * (MAX_LEVELS - len(maps))
    heights, widths = ([level.shape[axis] for level in maps] for axis in (2, 3))
    levels = [*maps, *unused, *heights, *unused, *widths, *unused, *map(float, scales), *unused]
    tensors = [pooled, boxes.float().contiguous(), planes.long().contiguous()]
    sizes = [len(boxes), len(maps), len(maps[0]), *pooled.shape[1:]]
    return [*levels, *tensors, *sizes, sampling_ratio, aligned]


def _native_forward(
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    maps = [_channels_last(level) for level in maps]
    pooled = empty_map(maps[0], (len(boxes), maps[0].shape[1], *size))
    fields = _fields(maps, pooled, boxes, planes, scales, sampling_ratio, aligned)
    entry = f"roi_align_forward_{TYPE_SUFFIXES[pooled.dtype]}"
    launch("roi_align", entry, [*fields, None, None, 0], (len(boxes), size[0]), _THREADS)
    return pooled


def _native_backward(
    gradient: Tensor,
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
    accumulate: bool,
) -> list[Tensor]:
    images, channels = maps[0].shape[:2]
    ordered, order = planes.long().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(len(maps) * images + 1, device=order.device))
    fields = _fields(maps, _channels_last(gradient), boxes, planes, scales, sampling_ratio, aligned)
    tiles = sum(
        ceil_div(m.shape[2], _TILE_HEIGHT) * ceil_div(m.shape[3], _TILE_WIDTH) for m in maps
    )
    grid = (images * tiles, ceil_div(channels, 2 * _THREADS))
    entry = f"roi_align_backward_{TYPE_SUFFIXES[gradient.dtype]}"
    launch("roi_align", entry, [*fields, order, starts, accumulate], grid, _THREADS)
    return maps


def _rois_by_level(
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each level, which RoIs read it, and those RoIs in torchvision's form."""
    images = len(maps[0])
    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    # The other boxes have no samples, and torchvision would crash on them.
    sampled = boxes.isfinite().all(1)
    if aligned and sampling_ratio <= 0:
        sampled &= (boxes[:, 2:] > boxes[:, :2]).all(1)
    for level, scale in enumerate(scales):
        wanted = sampled & (planes // images == level)
        if sampling_ratio <= 0:
            sides = (boxes[:, 2:] - boxes[:, :2]).to(dtype) * scale
            wanted &= sides.clamp(min=MAX_BINS).prod(1) <= _TWIN_SAMPLES
        members = wanted.nonzero()[:, 0]
        image = planes[members, None] % images
        yield members, torch.cat([image.to(dtype), boxes[members].to(dtype)], dim=1)


def _twin_forward(
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    pooled = empty_map(maps[0], (len(boxes), maps[0].shape[1], *size)).zero_()
    groups = _rois_by_level(maps, boxes, planes, scales, sampling_ratio, aligned)
    for level, scale, (members, rois) in zip(maps, scales, groups, strict=True):
        pooled[members] = torchvision.ops.roi_align(
            level.to(rois.dtype), rois, size, scale, sampling_ratio, aligned
        ).to(pooled.dtype)
    return pooled


def _twin_backward(
    gradient: Tensor,
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
    accumulate: bool,
) -> list[Tensor]:
    groups = _rois_by_level(maps, boxes, planes, scales, sampling_ratio, aligned)
    for level, scale, (members, rois) in zip(maps, scales, groups, strict=True):
        part = gradient[members].to(rois.dtype).contiguous()
        spread = torch.ops.torchvision._roi_align_backward(
            part, rois, scale, *gradient.shape[2:], *level.shape, sampling_ratio, aligned
        )
        level.copy_(spread + level if accumulate else spread)
    return maps


def _forward_example(generator: torch.Generator) -> tuple[Any, ...]:
    shapes = [(2, 16, 23, 25), (2, 16, 12, 13)]
    maps = [_channels_last(torch.randn(shape, generator=generator)) for shape in shapes]
    planes = torch.randint(-1, 4, (40,), generator=generator)
    return maps, random_boxes(generator, 40), planes, [0.25, 0.125], [7, 5], 2, False


def _backward_example(generator: torch.Generator) -> tuple[Any, ...]:
    maps, boxes, planes, scales, size, ratio, aligned = _forward_example(generator)
    gradient = torch.randn(40, 16, *size, generator=generator)
    return gradient, maps, boxes, planes, scales, ratio, aligned, True


FORWARD = Kernel("roi_align", _native_forward, _twin_forward, _forward_example)
BACKWARD = Kernel("roi_align_backward", _native_backward, _twin_backward, _backward_example)


@torch.library.custom_op("maskrcnn::pool_pyramid", mutates_args=())
def pool_pyramid(
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Pool `boxes` [R, 4] from `maps` (each [N, C, H, W]) to [R, C, *size].

    The result has the maps' precision, also under autocast; the arithmetic is float32.
    """
    if boxes.shape != (len(planes), 4) or len(scales) != len(maps):
        raise ValueError("ROIAlign needs one plane for each box and one scale for each level")
    if len({(*level.shape[:2], level.dtype) for level in maps}) != 1:
        raise ValueError("the levels of a pyramid must agree in images, channels and precision")
    if any(level.numel() == 0 for level in maps):
        return empty_map(maps[0], (len(boxes), maps[0].shape[1], *size)).zero_()
    forward = FORWARD if _fits(maps, size) else FORWARD.twin
    return forward(maps, boxes, planes, scales, size, sampling_ratio, aligned)


def _fits(maps: Sequence[Tensor], size: Sequence[int]) -> bool:
    return len(maps) <= MAX_LEVELS and max(size) <= MAX_BINS


@pool_pyramid.register_fake
def _(
    maps: list[Tensor], boxes: Tensor, planes: Tensor, scales: Any, size: list[int], *_: Any
) -> Tensor:
    return empty_map(maps[0], (boxes.shape[0], maps[0].shape[1], *size))


def _empty_maps(gradient: Tensor, shapes: list[int]) -> list[Tensor]:
    return [empty_map(gradient, shapes[start : start + 4]) for start in range(0, len(shapes), 4)]


@torch.library.custom_op("maskrcnn::pool_pyramid_backward", mutates_args=())
def pool_pyramid_backward(
    gradient: Tensor,
    shapes: list[int],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> list[Tensor]:
    """The gradients of maps whose shapes are listed end to end. Deterministic on every device."""
    maps = _empty_maps(gradient, shapes)
    return spread(gradient, maps, boxes, planes, scales, sampling_ratio, aligned, False)


def spread(gradient: Tensor, maps: list[Tensor], *rest: Any) -> list[Tensor]:
    """Write the gradient of pooled RoIs into `maps`, or add it if the last argument is true."""
    backward = BACKWARD if _fits(maps, gradient.shape[2:]) else BACKWARD.twin
    return backward(gradient, maps, *rest)


@pool_pyramid_backward.register_fake
def _(gradient: Tensor, shapes: list[int], *_: Any) -> list[Tensor]:
    return _empty_maps(gradient, shapes)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    maps, boxes, planes, scales, _, sampling_ratio, aligned = inputs
    ctx.save_for_backward(boxes, planes)
    ctx.shapes = [length for level in maps for length in level.shape]
    ctx.settings = scales, sampling_ratio, aligned


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    maps = pool_pyramid_backward(gradient, ctx.shapes, *ctx.saved_tensors, *ctx.settings)
    return maps, None, None, None, None, None, None


pool_pyramid.register_autograd(_differentiate, setup_context=_remember)
