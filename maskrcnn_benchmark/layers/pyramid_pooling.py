"""ROIAlign over all levels of a pyramid in one call, with one gradient buffer for all heads.

Shapes: N images, C channels, R RoIs. Maps are channels-last. RoI `r` reads the plane
`planes[r] = level * N + image`; a negative plane marks padding, which pools to zero, as does a box
that is not finite.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.convolution import channels_last
from maskrcnn_benchmark.layers.native import (
    TYPE_SUFFIXES,
    Arguments,
    AutogradContext,
    Field,
    Kernel,
    ceil_div,
    launch,
    random_boxes,
)
from maskrcnn_benchmark.layers.operators import operator
from maskrcnn_benchmark.utils.imports import torchvision

# As in csrc/roi_align.h and csrc/cuda/roi_align.cu.
MAX_LEVELS = 8
MAX_BINS = 64
_THREADS = 128
_TILE_HEIGHT = 4
_TILE_WIDTH = 8

_TWIN_SAMPLES = 2**25
"""torchvision stores all of a box's samples, so the twin pools a box with more to zero."""


class _Pooling(NamedTuple):
    """The arguments of `pool_pyramid` that follow the maps."""

    boxes: Tensor
    planes: Tensor
    scales: list[float]
    size: list[int]
    sampling_ratio: int
    aligned: bool


def _empty_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised channels-last tensor of `shape`, with the dtype and device of `like`."""
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _fields(maps: list[Tensor], pooled: Tensor, rois: _Pooling) -> list[Field]:
    """The members that both kernels' structs start with. Each level's are padded to MAX_LEVELS."""
    unused = [None] * (MAX_LEVELS - len(maps))
    scales = map(float, rois.scales)
    heights, widths = ([level.shape[axis] for level in maps] for axis in (2, 3))
    levels = [*maps, *unused, *heights, *unused, *widths, *unused, *scales, *unused]
    tensors = [pooled, rois.boxes.float().contiguous(), rois.planes.long().contiguous()]
    sizes = [len(rois.boxes), len(maps), len(maps[0]), *pooled.shape[1:]]
    return [*levels, *tensors, *sizes, rois.sampling_ratio, rois.aligned]


def _native_forward(maps: list[Tensor], rois: _Pooling) -> Tensor:
    """`pool_pyramid` by the native kernel."""
    maps = [channels_last(level) for level in maps]
    grid = (len(rois.boxes), rois.size[0])
    pooled = _empty_map(maps[0], (len(rois.boxes), maps[0].shape[1], *rois.size))
    entry = f"roi_align_forward_{TYPE_SUFFIXES[pooled.dtype]}"
    launch("roi_align", entry, [*_fields(maps, pooled, rois), None, None, 0], grid, _THREADS)
    return pooled


def _native_backward(
    gradient: Tensor, maps: list[Tensor], rois: _Pooling, accumulate: bool
) -> list[Tensor]:
    """`_write_gradients` by the native kernel."""
    images, channels = maps[0].shape[:2]
    ordered, order = rois.planes.long().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(len(maps) * images + 1, device=order.device))
    fields = _fields(maps, channels_last(gradient), rois)
    tiles = sum(
        ceil_div(m.shape[2], _TILE_HEIGHT) * ceil_div(m.shape[3], _TILE_WIDTH) for m in maps
    )
    grid = (images * tiles, ceil_div(channels, 2 * _THREADS))
    entry = f"roi_align_backward_{TYPE_SUFFIXES[gradient.dtype]}"
    launch("roi_align", entry, [*fields, order, starts, accumulate], grid, _THREADS)
    return maps


def _by_level(maps: list[Tensor], rois: _Pooling) -> Iterator[tuple[Tensor, float, Tensor, Tensor]]:
    """Each level, its scale, the indices of its RoIs, and those RoIs in torchvision's form.

    RoIs that pool to zero are left out: those not finite, and those with no or too many samples.
    """
    images = len(maps[0])
    boxes = rois.boxes
    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    # The other boxes have no samples, and torchvision would crash on them.
    sampled = boxes.isfinite().all(1)
    if rois.aligned and rois.sampling_ratio <= 0:
        sampled &= (boxes[:, 2:] > boxes[:, :2]).all(1)
    for index, (level, scale) in enumerate(zip(maps, rois.scales, strict=True)):
        wanted = sampled & (rois.planes // images == index)
        if rois.sampling_ratio <= 0:
            sides = (boxes[:, 2:] - boxes[:, :2]).to(dtype) * scale
            wanted &= sides.clamp(min=MAX_BINS).prod(1) <= _TWIN_SAMPLES
        members = wanted.nonzero()[:, 0]
        image = rois.planes[members, None] % images
        yield level, scale, members, torch.cat([image.to(dtype), boxes[members].to(dtype)], dim=1)


def _twin_forward(maps: list[Tensor], rois: _Pooling) -> Tensor:
    """`pool_pyramid` by torchvision's operator, a level at a time."""
    pooled = _empty_map(maps[0], (len(rois.boxes), maps[0].shape[1], *rois.size)).zero_()
    for level, scale, members, boxes in _by_level(maps, rois):
        pooled[members] = torchvision.ops.roi_align(
            level.to(boxes.dtype), boxes, rois.size, scale, rois.sampling_ratio, rois.aligned
        ).to(pooled.dtype)
    return pooled


def _twin_backward(
    gradient: Tensor, maps: list[Tensor], rois: _Pooling, accumulate: bool
) -> list[Tensor]:
    """`_write_gradients` by torchvision's operator, a level at a time."""
    torchvision.extension._assert_has_ops()  # Importing it registers the operator.
    for level, scale, members, boxes in _by_level(maps, rois):
        part = gradient[members].to(boxes.dtype).contiguous()
        spread = torch.ops.torchvision._roi_align_backward(
            part, boxes, scale, *rois.size, *level.shape, rois.sampling_ratio, rois.aligned
        )
        level.copy_(spread + level if accumulate else spread)
    return maps


def _forward_example(generator: torch.Generator) -> tuple[list[Tensor], _Pooling]:
    """Random arguments on which the kernel is checked against its twin."""
    shapes = [(2, 16, 23, 25), (2, 16, 12, 13)]
    maps = [channels_last(torch.randn(shape, generator=generator)) for shape in shapes]
    planes = torch.randint(-1, 4, (40,), generator=generator)
    return maps, _Pooling(random_boxes(generator, 40), planes, [0.25, 0.125], [7, 5], 2, False)


def _backward_example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the backward kernel is checked against its twin."""
    maps, rois = _forward_example(generator)
    return torch.randn(40, 16, *rois.size, generator=generator), maps, rois, True


FORWARD = Kernel("roi_align", _native_forward, _twin_forward, _forward_example, typed=1)
BACKWARD = Kernel(
    "roi_align_backward", _native_backward, _twin_backward, _backward_example, typed=2
)


@operator("pool_pyramid")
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
        return _empty_map(maps[0], (len(boxes), maps[0].shape[1], *size)).zero_()
    forward = FORWARD if _fits_kernel(maps, size) else FORWARD.twin
    return forward(maps, _Pooling(boxes, planes, scales, size, sampling_ratio, aligned))


def _fits_kernel(maps: Sequence[Tensor], size: Sequence[int]) -> bool:
    """Whether the native kernels take this many levels and this output size."""
    return len(maps) <= MAX_LEVELS and max(size) <= MAX_BINS


@torch.library.register_fake("maskrcnn::pool_pyramid")
def _fake_pool_pyramid(
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    size: list[int],
    *_: object,
) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return _empty_map(maps[0], (boxes.shape[0], maps[0].shape[1], *size))


def _empty_maps(gradient: Tensor, shapes: list[int]) -> list[Tensor]:
    """Uninitialised maps like `gradient`, whose `shapes` are listed end to end."""
    return [_empty_map(gradient, shapes[start : start + 4]) for start in range(0, len(shapes), 4)]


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
    """The gradients of the maps, from the `gradient` of the pooled RoIs.

    `shapes` lists the maps' shapes end to end. The result is deterministic on every device.
    """
    rois = _Pooling(boxes, planes, scales, list(gradient.shape[2:]), sampling_ratio, aligned)
    return _write_gradients(gradient, _empty_maps(gradient, shapes), rois, accumulate=False)


def _write_gradients(
    gradient: Tensor, maps: list[Tensor], rois: _Pooling, accumulate: bool
) -> list[Tensor]:
    """Write the gradient of pooled RoIs into `maps`, or with `accumulate` add it."""
    backward = BACKWARD if _fits_kernel(maps, rois.size) else BACKWARD.twin
    return backward(gradient, maps, rois, accumulate)


@pool_pyramid_backward.register_fake
def _fake_pool_pyramid_backward(gradient: Tensor, shapes: list[int], *_: object) -> list[Tensor]:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return _empty_maps(gradient, shapes)


class _Context(AutogradContext, Protocol):
    """What `pool_pyramid` keeps for its backward pass."""

    shapes: list[int]
    settings: tuple[list[float], int, bool]


def _save_for_backward(
    ctx: _Context,
    inputs: tuple[list[Tensor], Tensor, Tensor, list[float], list[int], int, bool],
    output: Tensor,
) -> None:
    maps, boxes, planes, scales, _, sampling_ratio, aligned = inputs
    ctx.save_for_backward(boxes, planes)
    ctx.shapes = [length for level in maps for length in level.shape]
    ctx.settings = scales, sampling_ratio, aligned


def _backward(ctx: _Context, gradient: Tensor) -> tuple[list[Tensor] | None, ...]:
    """The gradients of the maps that `pool_pyramid` read. The boxes get none."""
    boxes, planes = ctx.saved_tensors
    maps = pool_pyramid_backward(gradient, ctx.shapes, boxes, planes, *ctx.settings)
    return maps, None, None, None, None, None, None


torch.library.register_autograd(
    "maskrcnn::pool_pyramid", _backward, setup_context=_save_for_backward
)


_Settings = tuple[list[float], list[int], int, bool]
"""`scales`, `size`, `sampling_ratio` and `aligned` of `pool_pyramid`."""


class _SharedContext(AutogradContext, Protocol):
    """What a `Pyramid`'s autograd functions keep for their backward passes."""

    gradients: dict[int, Tensor]  # the pyramid's buffers, by level
    settings: _Settings
    shapes: list[torch.Size]


class Maps(list[Tensor]):
    """Feature maps, with the `pixels` [N, C, H, W] that they were made of if a head needs those."""

    def __init__(self, maps: Sequence[Tensor], pixels: Tensor | None) -> None:
        super().__init__(maps)
        self.pixels = pixels


class Pyramid(Maps):
    """Feature maps whose poolings all add their gradients into one set of buffers.

    Left to autograd, each head would fill a full-size gradient of its own, to be summed later.
    """

    def __init__(self, maps: Sequence[Tensor]) -> None:
        """Wrap the maps so that all pooling from a level adds into one gradient buffer."""
        self._gradients: dict[int, Tensor] = {}
        pixels = maps.pixels if isinstance(maps, Maps) else None
        super().__init__(_CollectGradients.apply(self._gradients, *maps), pixels)

    def pool(
        self,
        boxes: Tensor,
        planes: Tensor,
        scales: list[float],
        size: list[int],
        sampling_ratio: int,
        aligned: bool,
    ) -> Tensor:
        """`pool_pyramid` of the first levels, as many as there are scales."""
        settings = scales, size, sampling_ratio, aligned
        return _PoolInto.apply(self._gradients, boxes, planes, settings, *self[: len(scales)])


class _CollectGradients(torch.autograd.Function):
    """The identity on a pyramid's maps. Its backward adds the shared buffers to their gradients."""

    @staticmethod
    def forward(
        ctx: _SharedContext, gradients: dict[int, Tensor], *maps: Tensor
    ) -> tuple[Tensor, ...]:
        """Pass the maps on unchanged, and keep the gradient buffers for the backward pass."""
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return tuple(level.view_as(level) for level in maps)

    @staticmethod
    def backward(ctx: _SharedContext, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        """Add each level's buffered gradient from pooling to its gradient from other uses."""
        totals = []
        for level, other in enumerate(others):
            pooled = ctx.gradients.pop(level, None)
            if pooled is None:
                totals.append(other)
            elif other is None:
                totals.append(pooled)
            else:
                totals.append(pooled.add_(other))
        return None, *totals


@torch.library.custom_op("maskrcnn::pool_pyramid_backward_into", mutates_args=["maps"])
def _write_gradients_operator(
    gradient: Tensor,
    maps: list[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
    aligned: bool,
    accumulate: bool,
) -> None:
    """`_write_gradients` as a torch operator, which changes `maps` in place."""
    _write_gradients(
        gradient, maps, _Pooling(boxes, planes, scales, size, sampling_ratio, aligned), accumulate
    )


class _PoolInto(torch.autograd.Function):
    """`pool_pyramid`, whose backward only adds into the pyramid's shared buffers."""

    @staticmethod
    def forward(
        ctx: _SharedContext,
        gradients: dict[int, Tensor],
        boxes: Tensor,
        planes: Tensor,
        settings: _Settings,
        *maps: Tensor,
    ) -> Tensor:
        """Pool the boxes from the maps with RoIAlign."""
        ctx.gradients = gradients
        ctx.settings = settings
        ctx.shapes = [level.shape for level in maps]
        ctx.save_for_backward(boxes, planes)
        return pool_pyramid(list(maps), boxes, planes, *settings)

    @staticmethod
    def backward(ctx: _SharedContext, gradient: Tensor) -> tuple[None, ...]:
        """Add the maps' gradients into the shared buffers, and return none to autograd."""
        accumulate = bool(ctx.gradients)
        for level, shape in enumerate(ctx.shapes):
            if level not in ctx.gradients:
                buffer = _empty_map(gradient, shape)
                ctx.gradients[level] = buffer.zero_() if accumulate else buffer
        maps = [ctx.gradients[level] for level in range(len(ctx.shapes))]
        _write_gradients_operator(gradient, maps, *ctx.saved_tensors, *ctx.settings, accumulate)
        return (None,) * (4 + len(maps))


def share_gradients(maps: Sequence[Tensor]) -> Sequence[Tensor]:
    """The `maps` as a `Pyramid` where that helps, and otherwise as they are.

    Under a compiler it does not help, since that fuses the sums by itself.
    """
    if torch.compiler.is_compiling() or type(maps[0]) is not Tensor or not maps[0].requires_grad:
        return maps
    return Pyramid(maps) if len({level.dtype for level in maps}) == 1 else maps


def pool(
    maps: Sequence[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: Sequence[float],
    size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """`pool_pyramid` of the first `len(scales)` of any sequence of maps."""
    settings = list(scales), list(size), sampling_ratio, aligned
    if isinstance(maps, Pyramid):
        return maps.pool(boxes.detach(), planes, *settings)
    levels = [level.to(maps[0].dtype) for level in maps[: len(scales)]]
    return pool_pyramid(levels, boxes.detach(), planes, *settings)
