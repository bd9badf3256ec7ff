"""Mask targets drawn at the head's resolution, straight from polygons or run lengths.

Shapes: R RoIs, M pixels a side. The structs of `csrc/mask_targets.h` describe the columns of
`spans` and `frames`.
"""

from collections.abc import Sequence

import numpy as np
import pycocotools.mask
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from maskrcnn_benchmark.layers.native import (
    Arguments,
    Field,
    Kernel,
    ceil_div,
    launch,
    random_boxes,
)

_MARGIN = 2**16
"""Cutting an edge can move its pixels by one, so polygons that stay this near are left alone."""
_FAR = 1e12

SPAN_COLUMNS = 4
FRAME_COLUMNS = 7
AT_CENTRES = -1.0
"""In place of a frame's threshold: each cell takes the bitmap's pixel under its centre."""
_FAN_LENGTH = 2**20  # roughly, the pixels of outline that the twin draws at once

_Rois = tuple[Tensor, Tensor, Tensor, Tensor]  # boxes, image sizes, spans, frames
_Outlines = tuple[Tensor, Tensor, Tensor]  # vertex starts, vertices, run ends


def clip_far_points(polygon: ArrayLike, width: int, height: int) -> list[float]:
    """Clip a polygon x, y, x, y, ... to a wide margin around an image.

    The result is empty if under three points remain. COCO's rasterisers store every step along a
    polygon's edges, so far points exhaust memory.
    """
    points = np.nan_to_num(np.asarray(polygon, np.float64).reshape(-1, 2), nan=-_FAR)
    points = clip_to_box(
        points.clip(-_FAR, _FAR), (-_MARGIN, -_MARGIN, width + _MARGIN, height + _MARGIN)
    )
    return points.ravel().tolist() if len(points) >= 3 else []


def clip_to_box(polygon: ArrayLike, box: Sequence[float]) -> NDArray[np.float64]:
    """The part of a polygon [V, 2] that lies in a box of x1, y1, x2 and y2."""
    points = np.asarray(polygon, np.float64)
    for axis in range(2):
        points = _clip_to_half_plane(points, points[:, axis] - box[axis])
        points = _clip_to_half_plane(points, box[axis + 2] - points[:, axis])
    return points


def _clip_to_half_plane(
    points: NDArray[np.float64], depth: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The part of the polygon `points` [V, 2] on one side of a line.

    That is the side where `depth` [V], each point's signed distance from the line, is not negative.
    """
    inside = depth >= 0
    if inside.all():
        return points
    crosses = inside != np.roll(inside, -1)
    share = depth / np.where(crosses, depth - np.roll(depth, -1), np.inf)
    crossings = points + share[:, None] * (np.roll(points, -1, axis=0) - points)
    return np.stack([points, crossings], axis=1)[np.stack([inside, crosses], axis=1)]


def _native(rois: _Rois, outlines: _Outlines, side: int) -> Tensor:
    """`mask_targets` by the native kernel."""
    boxes = rois[0]
    (vertex_starts, vertices, run_ends) = outlines
    targets = boxes.new_empty(len(boxes), side, side)
    sizes = [len(boxes), side, len(vertex_starts) - 1, len(vertices), len(run_ends)]
    fields: list[Field] = [*(tensor.contiguous() for tensor in rois + outlines), targets, *sizes]
    launch("mask_targets", "mask_targets", fields, (ceil_div(len(boxes) * side, 64), 1), 64)
    return targets


def _from_polygons(polygons: list[Tensor], box: Tensor, size: Tensor, side: int) -> Tensor:
    """The target [side, side]: the union of an object's `polygons` within `box`.

    `size` is the image's height and width.
    """
    origin = torch.minimum(box[:2].clamp(min=0), size.flip(0) - 1)
    scale = (side / (box[2:] - box[:2]).clamp(min=1e-3).double()).float()
    united = torch.zeros(side, side, dtype=torch.uint8)
    for points in polygons:
        united |= _rasterised(
            clip_far_points(((points - origin) * scale).numpy(), side, side), side
        )
    return united


def _rasterised(outline: list[float], side: int) -> Tensor:
    """Fill the polygon `outline` in a bitmap [side, side].

    To bound memory, it is drawn as fans from the first point, whose shared edges cancel.
    """
    inside = torch.zeros(side, side, dtype=torch.uint8)
    step = 2 * int(_FAN_LENGTH / (1 + max(map(abs, outline), default=0)))
    for start in range(2, len(outline) - 2, step):
        fan = outline[:2] + outline[start : start + step + 2]
        runs = pycocotools.mask.frPyObjects([fan], side, side)[0]
        inside ^= torch.from_numpy(pycocotools.mask.decode(runs))
    return inside


def _from_runs(run_ends: Tensor, frame: Tensor, box: Tensor, size: Tensor, side: int) -> Tensor:
    """The target [side, side]: the part of a run-length mask that lies within `box`.

    `frame` maps the image, whose height and width are `size`, to the stored bitmap.
    """

    def source(axis: int) -> Tensor:
        """The stored bitmap's columns (axis 0) or rows (axis 1) that the box samples."""
        low, high = box[axis], box[axis + 2]
        if frame[6] < 0:
            places = low + (torch.arange(side) + 0.5) * ((high - low) / side)
        else:
            limit = int(size[1 - axis])
            first = min(max(round(low.item()), 0), limit - 1)
            places = torch.arange(first, max(min(round(high.item()), limit), first + 1)) + 0.5
        scale, shift = frame[2 + 2 * axis : 4 + 2 * axis]
        return (places * scale + shift).floor().long()

    x, y = source(0)[None], source(1)[:, None]
    run = torch.searchsorted(run_ends.long(), x * int(frame[1]) + y, right=True)
    inside = (x >= 0) & (x < frame[0]) & (y >= 0) & (y < frame[1]) & (run < len(run_ends))
    crop = (inside & (run % 2 == 1)).float()
    if frame[6] < 0:
        return crop
    return F.interpolate(crop[None, None], (side, side), mode="bilinear")[0, 0] > frame[6]


def _twin(rois: _Rois, outlines: _Outlines, side: int) -> Tensor:
    """`mask_targets` by COCO's rasteriser and plain PyTorch, one RoI at a time."""
    (boxes, image_sizes, spans, frames) = rois
    (vertex_starts, vertices, run_ends) = outlines
    targets = torch.zeros(len(boxes), side, side)
    starts = vertex_starts.tolist()
    vertices = vertices.cpu()
    run_ends = run_ends.cpu()
    rows = zip(targets, boxes.cpu(), image_sizes.cpu(), spans.tolist(), frames.cpu(), strict=True)
    for target, box, size, (first_polygon, end_polygon, first_run, end_run), frame in rows:
        if not box.isfinite().all():
            continue
        if end_run > first_run:
            target.copy_(_from_runs(run_ends[first_run:end_run], frame, box, size, side))
        elif end_polygon > first_polygon:
            parts = [vertices[starts[i] : starts[i + 1]] for i in range(first_polygon, end_polygon)]
            target.copy_(_from_polygons(parts, box, size, side))
    return targets.to(boxes.device)


def _example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    spans = torch.tensor([[0, 1, 0, 0], [1, 3, 0, 0], [0, 0, 0, 0], [0, 0, 0, 60]] * 4).int()
    frames = torch.tensor([50, 40, -0.5, 50, 0.4, 0, 0.49]).repeat(16, 1)
    frames[8:, 6] = AT_CENTRES
    starts = torch.tensor([0, 9, 12, 20]).int()
    vertices = torch.rand(20, 2, generator=generator) * 100
    run_ends = torch.randint(2000, (60,), generator=generator).sort().values.int()
    sizes = torch.full((16, 2), 100.0)
    return (random_boxes(generator, 16), sizes, spans, frames), (starts, vertices, run_ends), 28


KERNEL = Kernel("mask_targets", _native, _twin, _example)


@torch.library.custom_op("maskrcnn::mask_targets", mutates_args=())
def mask_targets(
    boxes: Tensor,
    image_sizes: Tensor,
    spans: Tensor,
    frames: Tensor,
    vertex_starts: Tensor,
    vertices: Tensor,
    run_ends: Tensor,
    side: int,
) -> Tensor:
    """Draw the mask targets [R, M, M], in zeros and ones: each RoI's object within its box [R, 4].

    `image_sizes` [R, 2] are heights and widths. An empty span gives zeros, and so does a box that
    is not finite.
    """
    found = [boxes.shape, image_sizes.shape, spans.shape, frames.shape, vertices.shape[1:]]
    count = len(boxes)
    if found != [(count, 4), (count, 2), (count, SPAN_COLUMNS), (count, FRAME_COLUMNS), (2,)]:
        raise ValueError(f"the arguments of mask_targets do not fit together: {found}")
    outlines = vertex_starts.int(), vertices.float(), run_ends.int()
    return KERNEL((boxes.float(), image_sizes.float(), spans.int(), frames.float()), outlines, side)


@mask_targets.register_fake
def _fake_mask_targets(
    boxes: Tensor,
    image_sizes: Tensor,
    spans: Tensor,
    frames: Tensor,
    vertex_starts: Tensor,
    vertices: Tensor,
    run_ends: Tensor,
    side: int,
) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return boxes.new_empty(boxes.shape[0], side, side, dtype=torch.float32)
