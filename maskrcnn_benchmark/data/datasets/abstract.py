"""Data sets of any kind: the base class for a user's own, and several as one."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset


class AbstractDataset(Dataset[Any]):
    """Yields (image, BoxList, index). A subclass sets `CLASSES`, then calls `initMaps`."""

    CLASSES: Sequence[str]
    """The name of each label, starting with "__background__"."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.name_to_id: dict[str, int] | None = None
        self.id_to_name: dict[int, str] | None = None

    def initMaps(self) -> None:
        if self.CLASSES[0] != "__background__":
            raise ValueError(f"CLASSES must start with '__background__', not {self.CLASSES[0]!r}.")
        self.id_to_name = dict(enumerate(self.CLASSES))
        self.name_to_id = {name: label for label, name in self.id_to_name.items()}

    def __getitem__(self, idx: int) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def get_img_info(self, index: int) -> dict[str, Any]:
        """At least the `width` and `height` of the image before any transform."""
        raise NotImplementedError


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
