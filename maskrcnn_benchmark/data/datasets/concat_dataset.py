"""Several data sets as one."""

from bisect import bisect_right
from typing import Any

import torch.utils.data


class ConcatDataset(torch.utils.data.ConcatDataset[Any]):
    def get_idxs(self, idx: int) -> tuple[int, int]:
        """Which data set holds the item `idx`, and the item's index there."""
        which = bisect_right(self.cumulative_sizes, idx)
        return which, idx - (self.cumulative_sizes[which - 1] if which else 0)

    def get_img_info(self, idx: int) -> dict[str, Any]:
        which, index = self.get_idxs(idx)
        dataset: Any = self.datasets[which]
        info: dict[str, Any] = dataset.get_img_info(index)
        return info
