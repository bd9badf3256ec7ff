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
    labels: Tensor  # [N, G] from 0
    boxes: Tensor  # [N, G, 4]
    counts: list[int]


class Pairs(NamedTuple):
    """Each [M], in the order of layer, image and query."""

    layers: Tensor
    images: Tensor
    queries: Tensor
    slots: Tensor

    def predicted(self, values: Tensor) -> Tensor:
        return values[self.layers, self.images, self.queries]

    def wanted(self, values: Tensor) -> Tensor:
        return values[self.images, self.slots]

    def where(self, kept: Tensor) -> "Pairs":
        return Pairs(*torch.stack(self)[:, kept])


def in_every_layer(layers: int, images: Tensor, queries: Tensor, slots: Tensor) -> Pairs:
    numbers = torch.arange(layers, device=images.device).repeat_interleave(len(images))
    return Pairs(numbers, *torch.stack([images, queries, slots]).repeat(1, layers))


def corners(boxes: Tensor) -> Tensor:
    centres, sides = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centres - 0.5 * sides, centres + 0.5 * sides], -1)


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU and the generalised IoU of boxes [..., 4] that broadcast."""

    def area(start: Tensor, end: Tensor) -> Tensor:
        width, height = (end - start).clamp(min=0).unbind(-1)
        return width * height

    (a0, a1), (b0, b1) = (corners(boxes).chunk(2, -1) for boxes in (first, second))
    shared = area(a0.maximum(b0), a1.minimum(b1))
    tiny = torch.finfo(shared.dtype).tiny
    union = (area(a0, a1) + area(b0, b1) - shared).clamp(min=tiny)
    hull = area(a0.minimum(b0), a1.maximum(b1)).clamp(min=tiny)
    iou = shared / union
    return iou, iou - (hull - union) / hull


def of_labels(values: Tensor, truth: Truth) -> Tensor:
    """From [L, N, Q, C] to [L, N, Q, G]: each query's value for each object's class."""
    return values.gather(3, truth.labels[None, :, None].expand(*values.shape[:3], -1))


def focal_costs(logits: Tensor, truth: Truth, alpha: float = 0.25, gamma: float = 2) -> Tensor:
    chance = of_labels(logits.detach(), truth).sigmoid()
    if_absent = (1 - alpha) * chance**gamma * (1 - chance + 1e-8).log()
    return if_absent - alpha * (1 - chance) ** gamma * (chance + 1e-8).log()


def box_costs(boxes: Tensor, truth: Truth, l1: float, giou: float) -> Tensor:
    found, wanted = boxes.detach()[:, :, :, None], truth.boxes[:, None]
    return l1 * (found - wanted).abs().sum(-1) - giou * overlaps(found, wanted)[1]


def match(costs: Tensor, truth: Truth, groups: int = 1) -> Pairs:
    """The cheapest pairs by `costs` [L, N, Q, G], within each of `groups` runs of queries.

    Objects beyond a group's number of queries stay unmatched.
    """
    from scipy.optimize import linear_sum_assignment  # It comes with the extra.

    most = torch.finfo(costs.dtype).max
    table, size = costs.nan_to_num(most, most, most).numpy(force=True), costs.shape[2] // groups
    found = []
    for layer, image, group in product(*map(range, (*costs.shape[:2], groups))):
        first = group * size
        part = table[layer, image, first : first + size, : truth.counts[image]]
        queries, slots = linear_sum_assignment(part)
        found.append(np.stack(np.broadcast_arrays(layer, image, first + queries, slots)))
    return Pairs(*torch.from_numpy(np.hstack(found)).to(costs.device))


def most_voted(pairs: Pairs, shape: torch.Size) -> Pairs:
    """Every query that any layer matched, with its most frequent object, in all layers."""
    votes = pairs.slots.new_zeros(shape[1:])
    votes.index_put_(tuple(pairs[1:]), votes.new_ones(()), accumulate=True)
    found = []
    for image, own in enumerate(votes):
        # torch's own sort settles ties, as it does in transformers.
        ranked = own.nonzero()[own[own > 0].argsort(descending=True)].numpy(force=True)
        best = ranked[np.unique(ranked[:, 0], return_index=True)[1]]
        found.append(np.stack(np.broadcast_arrays(image, *best.T)))
    return in_every_layer(shape[0], *torch.from_numpy(np.hstack(found)).to(votes.device))
