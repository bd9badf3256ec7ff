"""The original's sampler, for users' own heads. The built-in ones use `assignment`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskrcnn_benchmark.modeling.assignment import Sampler


class BalancedPositiveNegativeSampler:
    """Draws a fixed number of each image's candidates, with a cap on the share of positives."""

    def __init__(self, batch_size_per_image: int, positive_fraction: float) -> None:
        self.batch_size_per_image = batch_size_per_image
        self.positive_fraction = positive_fraction

    def __call__(self, matched_idxs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each image's masks of drawn positives, and of drawn negatives.

        An image's labels are positive from 1, negative at 0 and ignored at -1.
        """
        sampler = Sampler(self.batch_size_per_image, self.positive_fraction)
        positives = []
        negatives = []
        for labels in matched_idxs:
            samples = sampler(labels[None] >= 1, labels[None] == 0)
            drawn = torch.zeros_like(labels, dtype=torch.bool)
            drawn[samples.candidates[samples.valid]] = True
            positives.append(drawn & (labels >= 1))
            negatives.append(drawn & (labels == 0))
        return positives, negatives
