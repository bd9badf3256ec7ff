"""The overlap of rotated boxes, and suppression by it. A box is its four corners in order."""

import torch
from torch import Tensor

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


def rotated_nms(corners: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Which boxes [R] greedy NMS keeps within each class. Of two equal scores, the first wins."""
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
