"""Which candidates learn from which objects.

Shapes: N images, A candidates an image, S samples an image.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.matching import match_boxes
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.targets import Targets


@dataclass(frozen=True)
class Thresholds:
    """IoUs under `low` are background, and those from `high` positive."""

    low: float
    high: float
    rescue: bool
    """Each object's best candidates are positive at any IoU."""
    pixels: Pixels

    def match(self, candidates: Tensor, targets: Targets) -> Tensor:
        """A slot of `targets`, BACKGROUND or IGNORED for each candidate, [N, A]."""
        settings = self.low, self.high, self.rescue, self.pixels.extent
        return match_boxes(candidates, targets.boxes, targets.counts, *settings)


class Samples(NamedTuple):
    """Each [N, S]. Positives come first, then negatives, then padding."""

    candidates: Tensor
    valid: Tensor
    positive: Tensor


@dataclass(frozen=True)
class Sampler:
    """Draws `size` candidates of each image, of which at most `positive_fraction` are positive."""

    size: int
    positive_fraction: float

    @property
    def most_positives(self) -> int:
        return int(self.size * self.positive_fraction)

    def __call__(self, positive: Tensor, negative: Tensor) -> Samples:
        """Sample from two disjoint masks [N, A]: the highest random keys win."""
        keys = torch.rand(positive.shape, device=positive.device)
        size = min(self.size, keys.shape[1])
        first = torch.where(positive, keys, -3).topk(min(self.most_positives, size), sorted=False)
        rest = torch.where(negative, keys, -1).topk(size, sorted=False)
        keys, order = torch.cat([first.values + 2, rest.values], dim=1).topk(size)
        index = torch.cat([first.indices, rest.indices], dim=1).gather(1, order)
        return Samples(index, keys >= 0, keys >= 2)


def masked_mean(values: Tensor, valid: Tensor, count: float | None = None) -> Tensor:
    """Zero, with a gradient of zero, if nothing is valid. `count` replaces the number that are."""
    return torch.where(valid, values, 0).sum() / (count or valid.sum().clamp(min=1))


def wants_padding(choice: str, device: torch.device) -> bool:
    """The meaning of MODEL.ROI_HEADS.PADDING on `device`."""
    return choice == "keep" or (choice == "auto" and device.type == "cuda")
