"""One-to-one matching of queries and objects, for all layers and images in one transfer.

Shapes: L layers, N images, Q queries, G slots for objects, C classes, M pairs. Boxes are centres
and sides, as shares of the image.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Truth:
    """A batch's objects, padded. Each image's first `counts` slots hold them."""

    labels: Tensor  # [N, G] from 0
    boxes: Tensor  # [N, G, 4]
    counts: list[int]


class Pairs(NamedTuple):
    """Matches of a query to an object. Each index is [M], ordered by layer, image and query."""

    layers: Tensor
    images: Tensor
    queries: Tensor
    slots: Tensor

    @property
    def query_index(self) -> tuple[Tensor, Tensor, Tensor]:
        """The index of the pairs' queries in a tensor [L, N, Q, ...]."""
        return self.layers, self.images, self.queries

    def of_queries(self, values: Tensor) -> Tensor:
        """Each pair's query's entry of `values` [L, N, Q, ...]."""
        return values[self.layers, self.images, self.queries]

    def of_objects(self, values: Tensor) -> Tensor:
        """Each pair's object's entry of `values` [N, G, ...]."""
        return values[self.images, self.slots]

    def where(self, kept: Tensor) -> "Pairs":
        """The pairs for which `kept` [M] is true."""
        return Pairs(*torch.stack(self)[:, kept])


def in_every_layer(layers: int, images: Tensor, queries: Tensor, slots: Tensor) -> Pairs:
    """The same matches of `images`, `queries` and `slots`, repeated for each of `layers` layers."""
    numbers = torch.arange(layers, device=images.device).repeat_interleave(len(images))
    return Pairs(numbers, *torch.stack([images, queries, slots]).repeat(1, layers))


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

    The queries are split into `groups` equal runs, and each is matched on its own. Objects beyond a
    group's number of queries stay unmatched.
    """
    from scipy.optimize import linear_sum_assignment  # It comes with the extra.

    most = torch.finfo(costs.dtype).max
    table = costs.nan_to_num(most, most, most).numpy(force=True)
    size = costs.shape[2] // groups
    found = []
    layers, images = costs.shape[:2]
    for layer, image, group in product(range(layers), range(images), range(groups)):
        first = group * size
        part = table[layer, image, first : first + size, : truth.counts[image]]
        queries, slots = linear_sum_assignment(part)
        found.append(np.stack(np.broadcast_arrays(layer, image, first + queries, slots)))
    return Pairs(*torch.from_numpy(np.hstack(found)).to(costs.device))


def most_voted(pairs: Pairs, shape: torch.Size) -> Pairs:
    """Pair every query that any layer matched with its most frequent object, in all layers.

    `shape` is (L, N, Q, G).
    """
    votes = pairs.slots.new_zeros(shape[1:])
    votes.index_put_(tuple(pairs[1:]), votes.new_ones(()), accumulate=True)
    found = []
    for image, image_votes in enumerate(votes):
        # torch's own sort settles ties, as it does in transformers.
        order = image_votes[image_votes > 0].argsort(descending=True)
        ranked = image_votes.nonzero()[order].numpy(force=True)
        best = ranked[np.unique(ranked[:, 0], return_index=True)[1]]
        found.append(np.stack(np.broadcast_arrays(image, *best.T)))
    return in_every_layer(shape[0], *torch.from_numpy(np.hstack(found)).to(votes.device))
