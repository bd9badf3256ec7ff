"""One-to-one matching of queries and objects, for all layers and images at once, on the device.

Shapes: L layers, N images, Q queries, G slots for objects, C classes, K slots for pairs. Boxes are
centres and sides, as shares of the image.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.assignment import UNMATCHED, assign


@dataclass(frozen=True)
class Truth:
    """A batch's objects, padded. Each image's first `counts` slots hold them.

    The other slots hold some class and a box with an area, on which every loss is finite.
    """

    labels: Tensor  # [N, G] from 0
    boxes: Tensor  # [N, G, 4]
    counts: Tensor  # [N]
    mean_count: Tensor  # the objects of a batch, averaged over the ranks
    unlabelled: Tensor | None = None  # [N, C] the classes that each image's data set does not label


class Pairs(NamedTuple):
    """Matches of a query to an object, padded. Each tensor is [L, N, K].

    A slot that is not `valid` still names some query and some object's slot.
    """

    queries: Tensor
    slots: Tensor
    valid: Tensor

    @staticmethod
    def in_every_layer(layers: int, queries: Tensor, slots: Tensor, valid: Tensor) -> "Pairs":
        """The same pairs [N, K] in each of `layers` layers."""
        return Pairs(*(part.expand(layers, -1, -1) for part in (queries, slots, valid)))

    def in_first(self, layers: int) -> "Pairs":
        """The pairs of the first `layers` layers."""
        return Pairs(*(part[:layers] for part in self))

    def of_queries(self, values: Tensor) -> Tensor:
        """Each pair's query's entry of `values` [L, N, Q, ...]."""
        return _gathered(values, self.queries)

    def of_objects(self, values: Tensor) -> Tensor:
        """Each pair's object's entry of `values` [N, G, ...]."""
        return _gathered(values.expand(len(self.slots), *values.shape), self.slots)

    def of_classes(self, values: Tensor, truth: Truth) -> Tensor:
        """Each pair's entry of `values` [L, N, Q, C], for its query and its object's class."""
        places = self.queries * values.shape[3] + self.of_objects(truth.labels)
        return values.flatten(2).gather(2, places)

    def total(self, values: Tensor) -> Tensor:
        """The sum of `values` [L, N, K] over the valid pairs."""
        return torch.where(self.valid, values, 0).sum()


def _gathered(values: Tensor, index: Tensor) -> Tensor:
    """The entries [L, N, K, ...] of `values` [L, N, ?, ...] at `index` [L, N, K]."""
    rest = values.shape[3:]
    return values.gather(2, index.reshape(*index.shape, *[1] * len(rest)).expand(-1, -1, -1, *rest))


def corners(boxes: Tensor) -> Tensor:
    """Convert boxes [..., 4] from centres and sides to x1, y1, x2, y2."""
    centres = boxes[..., :2]
    sides = boxes[..., 2:]
    return torch.cat([centres - 0.5 * sides, centres + 0.5 * sides], -1)


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU and the generalised IoU of boxes [..., 4] that broadcast."""

    def area(start: Tensor, end: Tensor) -> Tensor:
        """The area of the boxes with these corners, or 0 where they are inverted."""
        width, height = (end - start).clamp(min=0).unbind(-1)
        return width * height

    start, end = corners(first).chunk(2, -1)
    other_start, other_end = corners(second).chunk(2, -1)
    shared = area(start.maximum(other_start), end.minimum(other_end))
    tiny = torch.finfo(shared.dtype).tiny
    union = (area(start, end) + area(other_start, other_end) - shared).clamp(min=tiny)
    hull = area(start.minimum(other_start), end.maximum(other_end)).clamp(min=tiny)
    iou = shared / union
    return iou, iou - (hull - union) / hull


def of_labels(values: Tensor, truth: Truth) -> Tensor:
    """Each query's value for each object's class: from [L, N, Q, C] to [L, N, Q, G]."""
    return values.gather(3, truth.labels[None, :, None].expand(*values.shape[:3], -1))


def focal_costs(logits: Tensor, truth: Truth, alpha: float = 0.25, gamma: float = 2) -> Tensor:
    """The focal classification cost [L, N, Q, G] of matching each query to each object."""
    probability = of_labels(logits.detach(), truth).sigmoid()
    if_absent = (1 - alpha) * probability**gamma * (1 - probability + 1e-8).log()
    return if_absent - alpha * (1 - probability) ** gamma * (probability + 1e-8).log()


def box_costs(boxes: Tensor, truth: Truth, l1: float, giou: float) -> Tensor:
    """The box cost [L, N, Q, G] of matching each query to each object.

    `l1` weighs the distance of their boxes, and `giou` their generalised IoU.
    """
    found = boxes.detach()[:, :, :, None]
    true_boxes = truth.boxes[:, None]
    return l1 * (found - true_boxes).abs().sum(-1) - giou * overlaps(found, true_boxes)[1]


def match(costs: Tensor, truth: Truth, groups: int = 1) -> Pairs:
    """Hungarian matching: the cheapest one-to-one pairs by `costs` [L, N, Q, G].

    The queries are split into `groups` equal runs, and each is matched on its own, so K is `groups`
    times G. Objects beyond a group's number of queries stay unmatched.
    """
    layers, images, queries, slots = costs.shape
    size = queries // groups
    counts = truth.counts[:, None].expand(layers, images, groups)
    chosen = assign(costs.reshape(-1, size, slots), counts.flatten())
    chosen = chosen.view(layers, images, groups * slots)
    places = torch.arange(groups * slots, device=costs.device)
    return Pairs(
        queries=chosen.clamp(min=0) + places // slots * size,
        slots=(places % slots).expand_as(chosen),
        valid=chosen != UNMATCHED,
    )


def most_voted(pairs: Pairs, shape: torch.Size) -> Pairs:
    """Pair every query that any layer matched with its most frequent object, in all layers.

    `shape` is (L, N, Q, G). Of objects that are equally frequent, the first is taken.
    """
    layers, images, queries, slots = shape
    places = (pairs.queries * slots + pairs.slots).transpose(0, 1).flatten(1)
    votes = places.new_zeros(images, queries * slots)
    votes.scatter_add_(1, places, pairs.valid.transpose(0, 1).flatten(1).long())
    most, objects = votes.view(images, queries, slots).max(2)
    most, matched = most.topk(min(queries, layers * slots))
    return Pairs.in_every_layer(layers, matched, objects.gather(1, matched), most > 0)
