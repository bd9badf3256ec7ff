"""The overlap of polygons, and the suppression of rotated boxes by it.

A polygon is its vertices in order, and a rotated box its four corners. `polygon_overlaps` and
`rotated_nms` run native kernels. The rest is plain PyTorch, which has gradients and can be traced.

Shapes: A and B polygons of V vertices, P pairs, R rotated boxes.
"""

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import (
    Arguments,
    Field,
    Kernel,
    ceil_div,
    launch,
    random_boxes,
)

_TRACED_ROUNDS = 16
"""An exported graph has no loop. Its suppression is exact for chains of up to this many boxes."""


def _following(values: Tensor, dim: int) -> Tensor:
    """Each vertex's successor along `dim`. Unlike `roll`, this exports for any number of boxes."""
    first, rest = values.split([1, values.shape[dim] - 1], dim)
    return torch.cat([rest, first], dim)


def polygon_areas(corners: Tensor) -> Tensor:
    """The area [...] of each simple polygon in `corners` [..., V, 2]."""
    x, y = (corners - corners[..., :1, :]).unbind(-1)
    return (x * _following(y, -1) - y * _following(x, -1)).sum(-1).abs() / 2


def paired_intersections(first: Tensor, second: Tensor) -> Tensor:
    """The area [...] that each polygon of `first` shares with its partner in `second`.

    The area is half the sum, over all pairs of one edge of each, of the area between the two edges,
    signed by their directions. Unlike clipping, that has no special case for edges that coincide.
    """
    origin = first[..., :1, :]
    a = (first - origin)[..., :, None, :]
    b = (second - origin)[..., None, :, :]
    a_end = _following(a, -3)
    b_end = _following(b, -2)
    left = torch.maximum(a[..., 0].minimum(a_end[..., 0]), b[..., 0].minimum(b_end[..., 0]))
    right = torch.minimum(a[..., 0].maximum(a_end[..., 0]), b[..., 0].maximum(b_end[..., 0]))
    gap_left = _height_at(left, a, a_end) - _height_at(left, b, b_end)
    gap_right = _height_at(right, a, a_end) - _height_at(right, b, b_end)
    gaps = gap_left.abs() + gap_right.abs()
    # Edges that cross enclose two triangles, which are smaller than the trapezoid.
    crossing = 2 * (gap_left * gap_right).clamp(max=0) / gaps.clamp(min=1e-12)
    between = (right - left).clamp(min=0) * (gaps + crossing) / 2
    signs = (a_end[..., 0] - a[..., 0]).sign() * (b_end[..., 0] - b[..., 0]).sign()
    return (signs * between).sum((-2, -1)).abs() / 2


def _height_at(x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The y of each edge from `start` to `end` [..., 2] at `x`, or that of its nearer end."""
    width = end[..., 0] - start[..., 0]
    along = ((x - start[..., 0]) / torch.where(width == 0, 1.0, width)).clamp(0, 1)
    return start[..., 1] + along * (end[..., 1] - start[..., 1])


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU [...] of each polygon of `first` [..., V, 2] with its partner in `second`."""
    shared = paired_intersections(first, second)
    union = polygon_areas(first) + polygon_areas(second) - shared
    return (shared / union.clamp(min=1e-12)).clamp(max=1)


def bounds_meet(first: Tensor, second: Tensor) -> Tensor:
    """Whether the upright bounds of each of `first` [A, V, 2] meet those of each of `second`."""
    starts_before = first.amin(1)[:, None] < second.amax(1)
    ends_after = first.amax(1)[:, None] > second.amin(1)
    return (starts_before & ends_after).all(2)


def _native_overlaps(pairs: Tensor, first: Tensor, second: Tensor, regions: Tensor) -> Tensor:
    """`polygon_overlaps` by the native kernel."""
    overlaps = first.new_empty(len(pairs))
    inputs = [tensor.contiguous() for tensor in (pairs, first, second, regions)]
    counts = [len(pairs), len(first), len(second), first.shape[1]]
    fields: list[Field] = [*inputs, overlaps, *counts]
    grid = (ceil_div(len(pairs), 256), 1)
    launch("polygon_overlap", "polygon_overlap", fields, grid=grid, block=256)
    return overlaps


def _twin_overlaps(pairs: Tensor, first: Tensor, second: Tensor, regions: Tensor) -> Tensor:
    """`polygon_overlaps` in plain PyTorch."""
    rows, columns = pairs.unbind(1)
    shared = paired_intersections(first[rows], second[columns])
    own = polygon_areas(first)[rows]
    whole = torch.where(regions[columns], own, own + polygon_areas(second)[columns] - shared)
    return (shared / whole.clamp(min=1e-12)).nan_to_num(0).clamp(max=1)


def _random_corners(generator: torch.Generator, count: int) -> Tensor:
    """Tilted parallelograms [count, 4, 2] that overlap each other often."""
    left, top, right, bottom = random_boxes(generator, count).unbind(1)
    x = torch.lerp(left, right, torch.rand(count, generator=generator))
    y = torch.lerp(top, bottom, torch.rand(count, generator=generator))
    corners = [x, top, right, y, left + right - x, bottom, left, top + bottom - y]
    return torch.stack(corners, 1).view(count, 4, 2)


def _example_overlaps(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    pairs = torch.randint(20, (300, 2), generator=generator)
    first = _random_corners(generator, 20).double()
    second = _random_corners(generator, 20).double()
    return pairs, first, second, torch.rand(20, generator=generator) < 0.3


OVERLAP_KERNEL = Kernel("polygon_overlap", _native_overlaps, _twin_overlaps, _example_overlaps)


def polygon_overlaps(
    pairs: Tensor, first: Tensor, second: Tensor, regions: Tensor | None = None
) -> Tensor:
    """The IoU [P] in float64 of `pairs` [P, 2] of indices into `first` and `second` [A or B, V, 2].

    For the second polygons that are `regions` [B], it is the share of the first one inside them.
    """
    if regions is None:
        regions = second.new_zeros(len(second), dtype=torch.bool)
    are_alike = first.shape[1:] == second.shape[1:] and first.shape[2:] == (2,)
    if not are_alike or pairs.shape[1:] != (2,) or regions.shape != second.shape[:1]:
        shapes = [list(tensor.shape) for tensor in (pairs, first, second, regions)]
        raise ValueError(f"expected pairs, two lists of like polygons and flags, got {shapes}")
    return OVERLAP_KERNEL(pairs.long(), first.double(), second.double(), regions.bool())


def _native_nms(corners: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """`rotated_nms` by the native kernel."""
    order = scores.argsort(descending=True, stable=True)
    ranked = corners.detach().float()[order].contiguous()
    bounds = torch.cat([ranked.amin(1), ranked.amax(1)], 1)
    keep = torch.ones_like(order, dtype=torch.bool)
    groups = labels.long()[order]
    fields: list[Field] = [ranked, bounds, groups, keep, len(order), float(threshold)]
    launch("rotated_nms", "rotated_nms", fields, grid=(1, 1), block=512)
    return keep.scatter(0, order, keep)


def _twin_nms(corners: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """`rotated_nms` in plain PyTorch, which measures every pair whose bounds meet."""
    rows = torch.arange(scores.shape[0], device=scores.device)
    is_tie = (scores[:, None] == scores) & (rows[:, None] < rows)
    ranks_above = (scores[:, None] > scores) | is_tie
    rivals = ranks_above & (labels[:, None] == labels) & bounds_meet(corners, corners)
    stronger, weaker = rivals.nonzero(as_tuple=True)
    overlaps = paired_iou(corners[stronger], corners[weaker]) > threshold

    # A box goes if a stronger one that stays overlaps it. Each round settles one link of a chain.
    kept = torch.ones_like(scores, dtype=torch.bool)
    is_traced = torch.compiler.is_exporting()
    for _ in range(_TRACED_ROUNDS if is_traced else len(scores)):
        hits = torch.zeros_like(scores).scatter_add(
            0, weaker, (kept[stronger] & overlaps).to(scores)
        )
        before, kept = kept, hits == 0
        if not is_traced and torch.equal(before, kept):
            break
    return kept


def _example_nms(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    scores = torch.randint(50, (150,), generator=generator) / 50
    labels = torch.randint(2, (150,), generator=generator)
    return _random_corners(generator, 150), scores, labels, 0.3


NMS_KERNEL = Kernel("rotated_nms", _native_nms, _twin_nms, _example_nms)


def rotated_nms(corners: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Which boxes [R] greedy NMS keeps within each class. Of two equal scores, the first wins."""
    if torch.compiler.is_exporting():
        return _twin_nms(corners, scores, labels, threshold)
    if corners.shape != (len(scores), 4, 2) or not scores.shape == labels.shape == (len(scores),):
        raise ValueError(f"corners {list(corners.shape)}, scores and labels differ in shape")
    return NMS_KERNEL(corners, scores, labels, threshold)
