"""Mask targets drawn at the head's resolution, straight from polygons or run lengths.

Shapes: R RoIs, M pixels a side. The structs of `csrc/mask_targets.h` describe the columns of
`spans` and `frames`.
"""

from typing import Any

import numpy as np
import pycocotools.mask
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from maskrcnn_benchmark.layers.native import Kernel, ceil_div, launch, random_boxes

_MARGIN = 2**16
"""Cutting an edge can move its pixels by one, so polygons that stay this near are left alone."""
_FAR = 1e12

SPAN_COLUMNS, FRAME_COLUMNS = 4, 7
AT_CENTRES = -1.0
"""In place of a frame's threshold: each cell takes the bitmap's pixel under its centre."""
_FAN_LENGTH = 2**20  # roughly, the pixels of outline that the twin draws at once

_Rois = tuple[Tensor, Tensor, Tensor, Tensor]  # boxes, image sizes, spans, frames
_Outlines = tuple[Tensor, Tensor, Tensor]  # vertex starts, vertices, run ends


def within_reach(polygon: ArrayLike, width: int, height: int) -> list[float]:
    """The part of x, y, x, y, ... that lies near an image. Empty if it has under three points.

    COCO's rasterisers store every step along a polygon's edges, so far points exhaust memory.
    """
    points = np.nan_to_num(np.asarray(polygon, np.float64).reshape(-1, 2), nan=-_FAR)
    points = points.clip(-_FAR, _FAR)
    for axis, side in enumerate((width, height)):
        points = _cut(points, points[:, axis] + _MARGIN)
        points = _cut(points, side + _MARGIN - points[:, axis])
    return points.ravel().tolist() if len(points) >= 3 else []


def _cut(points: NDArray[np.float64], depth: NDArray[np.float64]) -> NDArray[np.float64]:
    """What lies on the side of a line where `depth` [V], the distance from it, is not negative."""
    inside = depth >= 0
    if inside.all():
        return points
    crosses = inside != np.roll(inside, -1)
    share = depth / np.where(crosses, depth - np.roll(depth, -1), np.inf)
    crossings = points + share[:, None] * (np.roll(points, -1, axis=0) - points)
    return np.stack([points, crossings], axis=1)[np.stack([inside, crosses], axis=1)]


def _native(rois: _Rois, outlines: _Outlines, side: int) -> Tensor:
    boxes, (vertex_starts, vertices, run_ends) = rois[0], outlines
    targets = boxes.new_empty(len(boxes), side, side)
    sizes = [len(boxes), side, len(vertex_starts) - 1, len(vertices), len(run_ends)]
    fields: list[Any] = [*(tensor.contiguous() for tensor in rois + outlines), targets, *sizes]
    launch("mask_targets", "mask_targets", fields, (ceil_div(len(boxes) * side, 64), 1), 64)
    return targets


def _from_polygons(polygons: list[Tensor], box: Tensor, size: Tensor, side: int) -> Tensor:
    origin = torch.minimum(box[:2].clamp(min=0), size.flip(0) - 1)
    scale = (side / (box[2:] - box[:2]).clamp(min=1e-3).double()).float()
    united = torch.zeros(side, side, dtype=torch.uint8)
    for points in polygons:
        united |= _filled(within_reach(((points - origin) * scale).numpy(), side, side), side)
    return united


def _filled(outline: list[float], side: int) -> Tensor:
    """In bounded memory: as fans from the first point, whose shared edges cancel."""
    inside = torch.zeros(side, side, dtype=torch.uint8)
    step = 2 * int(_FAN_LENGTH / (1 + max(map(abs, outline), default=0)))
    for start in range(2, len(outline) - 2, step):
        fan = outline[:2] + outline[start : start + step + 2]
        runs = pycocotools.mask.frPyObjects([fan], side, side)[0]
        inside ^= torch.from_numpy(pycocotools.mask.decode(runs))
    return inside


def _from_runs(run_ends: Tensor, frame: Tensor, box: Tensor, size: Tensor, side: int) -> Tensor:
    def source(axis: int) -> Tensor:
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
    (boxes, image_sizes, spans, frames), (vertex_starts, vertices, run_ends) = rois, outlines
    targets = torch.zeros(len(boxes), side, side)
    starts, vertices, run_ends = vertex_starts.tolist(), vertices.cpu(), run_ends.cpu()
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


def _example(generator: torch.Generator) -> tuple[Any, ...]:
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
    """Zeros and ones [R, M, M]: the part of each RoI's object that lies in its box [R, 4].

    `image_sizes` [R, 2] are heights and widths. An empty span gives zeros, and so does a box
    that is not finite.
    """
    found = [boxes.shape, image_sizes.shape, spans.shape, frames.shape, vertices.shape[1:]]
    if found != [*((len(boxes), n) for n in (4, 2, SPAN_COLUMNS, FRAME_COLUMNS)), (2,)]:
        raise ValueError(f"the arguments of mask_targets do not fit together: {found}")
    outlines = vertex_starts.int(), vertices.float(), run_ends.int()
    return KERNEL((boxes.float(), image_sizes.float(), spans.int(), frames.float()), outlines, side)


@mask_targets.register_fake
def _(boxes: Tensor, *rest: Any) -> Tensor:
    return boxes.new_empty(boxes.shape[0], rest[-1], rest[-1], dtype=torch.float32)
