"""Assign candidates (anchors or proposals) to true objects, and sample those that learn.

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
    """The IoUs that label a candidate: background under `low`, positive from `high`."""

    low: float
    high: float
    rescue: bool
    """Whether each object's best candidates are positive at any IoU: low-quality matches."""
    pixels: Pixels

    def match(self, candidates: Tensor, targets: Targets) -> Tensor:
        """Give each candidate its object's slot in `targets`, or BACKGROUND or IGNORED: [N, A]."""
        return match_boxes(
            candidates,
            targets.boxes,
            targets.counts,
            self.low,
            self.high,
            self.rescue,
            self.pixels.extent,
        )


class Samples(NamedTuple):
    """The candidates that a `Sampler` drew. Positives come first, then negatives, then padding."""

    candidates: Tensor  # [N, S] indices among an image's candidates
    valid: Tensor  # [N, S] false for padding
    positive: Tensor  # [N, S]


@dataclass(frozen=True)
class Sampler:
    """Draws `size` candidates of each image, of which at most `positive_fraction` are positive."""

    size: int
    positive_fraction: float

    @property
    def most_positives(self) -> int:
        """The largest number of positives in one image's sample."""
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
    """The mean of `values` where `valid`, or with a `count` their sum divided by that.

    If nothing is valid, it is zero with a gradient of zero.
    """
    return torch.where(valid, values, 0).sum() / (count or valid.sum().clamp(min=1))


def wants_padding(choice: str, device: torch.device) -> bool:
    """Whether MODEL.ROI_HEADS.PADDING, given as `choice`, asks to keep padding on `device`."""
    return choice == "keep" or (choice == "auto" and device.type == "cuda")
