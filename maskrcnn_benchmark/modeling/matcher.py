"""The original's matcher, for users' own heads. The built-in ones use `assignment`."""

import torch
from torch import Tensor


class Matcher:
    """Gives each of A candidates the best of G objects, or one of the two negative marks."""

    BELOW_LOW_THRESHOLD = -1
    BETWEEN_THRESHOLDS = -2

    def __init__(
        self, high_threshold: float, low_threshold: float, allow_low_quality_matches: bool = False
    ) -> None:
        if low_threshold > high_threshold:
            raise ValueError(
                f"low_threshold {low_threshold} is above high_threshold {high_threshold}"
            )
        self.high_threshold = high_threshold
        self.low_threshold = low_threshold
        self.allow_low_quality_matches = allow_low_quality_matches

    def __call__(self, match_quality_matrix: Tensor) -> Tensor:
        """Map qualities [G, A], such as IoUs, to each candidate's object or mark, [A].

        If there are no objects, all candidates are background.
        """
        if match_quality_matrix.numel() == 0:
            shape = match_quality_matrix.shape[1:]
            return match_quality_matrix.new_full(shape, self.BELOW_LOW_THRESHOLD, dtype=torch.long)
        quality, best = match_quality_matrix.max(0)
        matches = best.masked_fill(quality < self.high_threshold, self.BETWEEN_THRESHOLDS)
        matches.masked_fill_(quality < self.low_threshold, self.BELOW_LOW_THRESHOLD)
        if self.allow_low_quality_matches:
            self.set_low_quality_matches_(matches, best, match_quality_matrix)
        return matches

    def set_low_quality_matches_(
        self, matches: Tensor, all_matches: Tensor, match_quality_matrix: Tensor
    ) -> None:
        """Restore `all_matches` for each object's best candidates, if they overlap it at all."""
        highest = match_quality_matrix.amax(1, keepdim=True)
        rescued = ((match_quality_matrix == highest) & (highest > 0)).any(0)
        matches.copy_(torch.where(rescued, all_matches, matches))
