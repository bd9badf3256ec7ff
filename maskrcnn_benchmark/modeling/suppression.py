"""The last steps of every detector: the best candidates, NMS within each class, and a cap."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.layers.nms import batched_nms
from maskrcnn_benchmark.structures.box_batch import Rois, box_iou, box_sides, clip_boxes, take
from maskrcnn_benchmark.utils.symbols import shapes_are_fixed

_LABEL_BOUND = 2**32
_LEAST_VOTING_IOU = 0.5
_VOTES_AT_ONCE = 2**20


class _Factors(threading.local):
    """What this thread multiplies the limits of every model by."""

    detections = 1
    candidates = 1


_factors = _Factors()


@contextmanager
def raising_limits(detections: int, candidates: int) -> Iterator[None]:
    """A block in which models that this thread calls multiply their limits by these factors.

    `detections` scales the limit on an image's detections, and `candidates` those on proposals.
    """
    before = _factors.detections, _factors.candidates
    _factors.detections = detections
    _factors.candidates = candidates
    try:
        yield
    finally:
        _factors.detections, _factors.candidates = before


def candidates_factor() -> int:
    """What to multiply a limit on proposals or other candidates by."""
    return 1 if torch.compiler.is_compiling() else _factors.candidates


def best_pairs(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find each image's `count` highest `scores` [N, A, C]: their rows, columns and values [N, K].

    They all lie in the `count` rows whose best column is best, so only those rows are ranked.
    """
    _, length, classes = scores.shape
    rows = scores.amax(2).float().topk(torch.sym_min(count, length), sorted=False).indices
    pairs = take(scores, rows).flatten(1).float()
    values, places = pairs.topk(torch.sym_min(count, pairs.shape[1]))
    return rows.gather(1, places // classes), places % classes, values


def _by_image(order: Tensor, images: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Group the rows in `order` [R] by their image, into a padded table [N, K] that keeps the
    order.

    The second result says which entries are not padding. `count` is the number of images.
    """
    if count == 1:
        return order[None], torch.ones_like(order, dtype=torch.bool)[None]
    order = order[images[order].argsort(stable=True)]
    counts = torch.bincount(images, minlength=count)
    ranks = torch.arange(int(counts.max()), device=counts.device)
    rows = order[((counts.cumsum(0) - counts)[:, None] + ranks).clamp(max=len(order) - 1)]
    return rows, ranks < counts[:, None]


class _Table(NamedTuple):
    """Each image's candidates, best first. Padding and invalid ones score 0."""

    boxes: Tensor  # [N, K, 4]
    scores: Tensor  # [N, K]
    labels: Tensor  # [N, K]


@dataclass(frozen=True)
class Suppressor:
    """Turns scored candidates into detections, by NMS within each class and a limit an image."""

    threshold: float
    """The IoU above which the weaker of two boxes is dropped. NMS is off unless it is positive."""
    limit: int
    """The most detections an image, beside any that tie with the last. Off unless positive."""
    as_detectron2: bool = False
    """Ties are dropped. After the limit, boxes are clipped, and those without an area dropped."""
    votes: bool = False
    """Whether a detection's box is a weighted mean of its own and those that it suppresses."""

    def __call__(self, candidates: Rois) -> Rois:
        """The surviving `candidates`, grouped by image and then by class.

        The candidates may be in any order, and have the fields `scores` and `labels`. Within
        `fixing_shapes`, the result is padded to the limit, best first, and has no room for ties.
        """
        scores = candidates.fields["scores"]
        labels = candidates.fields["labels"]
        images = candidates.images
        order = scores.argsort(descending=True, stable=True)
        rows, valid = _by_image(order, images, len(candidates.sizes))
        valid = valid & candidates.valid[rows]
        everyone = _Table(candidates.boxes[rows], scores[rows] * valid, labels[rows])

        most = self.limit * (1 if torch.compiler.is_compiling() else _factors.detections)

        def survivors(valid: Tensor, limit: int) -> Tensor:
            """Which `valid` candidates [N, K] are among their image's best `limit` after NMS."""
            if self.threshold <= 0:
                return valid & (valid.cumsum(1) <= limit)
            extent = candidates.pixels.extent
            return batched_nms(
                everyone.boxes, valid, everyone.labels, self.threshold, extent, limit
            )

        drops_ties = self.as_detectron2 or shapes_are_fixed()
        if most > 0 and not drops_ties:
            # NMS stops at the limit, which is far cheaper than finishing. Ties take a second pass.
            best = scores[rows].masked_fill(~survivors(valid, most), torch.inf)
            lowest = F.pad(best, (0, 1), value=torch.inf).amin(1)
            valid = valid & (scores[rows] >= lowest[:, None])
        valid = survivors(valid, most if drops_ties and most > 0 else rows.shape[1])
        if self.as_detectron2:
            boxes = clip_boxes(candidates.boxes, candidates.sizes[images], candidates.pixels)
            candidates = replace(candidates, boxes=boxes)
            valid = valid & (box_sides(boxes, candidates.pixels) > 0).all(1)[rows]
        if shapes_are_fixed():
            count = rows.shape[1]
            ranks = torch.arange(count, device=rows.device).masked_fill(~valid[0], count).float()
            places = ranks.topk(min(most, count) if most > 0 else count, largest=False).indices
            found = replace(candidates.take(rows[0, places]), valid=valid[0, places])
        else:
            kept = rows[valid.nonzero(as_tuple=True)]
            kept = kept[(images[kept] * _LABEL_BOUND + labels[kept]).argsort(stable=True)]
            found = candidates.take(kept)
        if not (self.votes and self.threshold > 0):
            return found
        return replace(found, boxes=self._voted(found, everyone))

    def _voted(self, found: Rois, everyone: _Table) -> Tensor:
        """The boxes [R, 4] of the detections, after each image's candidates have voted on them.

        Sure candidates count far more than doubtful ones. A vote fades out with the overlap, so
        that rounding cannot make a box jump.
        """
        least_iou = max(self.threshold, _LEAST_VOTING_IOU)
        scores = everyone.scores.float().clamp(min=0)
        sureness = scores * (1 + 1e-5 - scores).rsqrt()

        def mean_boxes(boxes: Tensor, images: Tensor, labels: Tensor) -> Tensor:
            others = everyone.boxes[images]  # [R, K, 4]
            closeness = (box_iou(boxes[:, None], others, found.pixels) - least_iou).clamp(min=0)
            weights = closeness * sureness[images] * (everyone.labels[images] == labels[:, None])
            weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)
            return boxes + (weights[..., None] * (others - boxes[:, None])).sum(1)

        columns = found.boxes, found.images, found.fields["labels"]
        if torch.compiler.is_compiling():
            return mean_boxes(*columns)
        at_once = max(_VOTES_AT_ONCE // max(scores.shape[1], 1), 1)
        return torch.cat(list(map(mean_boxes, *(column.split(at_once) for column in columns))))
