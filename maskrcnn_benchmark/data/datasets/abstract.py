"""Data sets of any kind: the base class for a user's own, and several as one."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, Protocol

import torch.utils.data
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from maskrcnn_benchmark.structures.bounding_box import BoxList

Picture = Image.Image | Tensor
"""An image as transforms pass it on: PIL's, or a tensor [C, H, W]."""

Sample = tuple[Picture, BoxList, int]
"""An item of a data set: its image, its target and its index."""

ImageInfo = dict[str, Any]
"""An image's `width` and `height` before any transform, and whatever else its data set tells."""


class DetectionDataset(Protocol):
    """What loaders need of a detector's data set, be it built in or a user's."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...

    def get_img_info(self, index: int, /) -> ImageInfo: ...


class AbstractDataset(Dataset[Sample]):
    """The base class for a user's data set, whose items are (image, BoxList, index).

    A subclass sets `CLASSES`, then calls `initMaps`.
    """

    CLASSES: Sequence[str]
    """The name of each label, starting with "__background__"."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.name_to_id: dict[str, int] | None = None
        self.id_to_name: dict[int, str] | None = None

    def initMaps(self) -> None:
        """Fill `id_to_name` and `name_to_id` from `CLASSES`."""
        if self.CLASSES[0] != "__background__":
            raise ValueError(f"CLASSES must start with '__background__', not {self.CLASSES[0]!r}.")
        self.id_to_name = dict(enumerate(self.CLASSES))
        self.name_to_id = {name: label for label, name in self.id_to_name.items()}

    def __getitem__(self, idx: int) -> Sample:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def get_img_info(self, index: int) -> ImageInfo:
        """Describe an image: at least its `width` and `height` before any transform."""
        raise NotImplementedError


class ConcatDataset(torch.utils.data.ConcatDataset[Sample]):
    """Several data sets, one after another, as one."""

    def get_idxs(self, idx: int) -> tuple[int, int]:
        """Which data set holds the item `idx`, and the item's index there."""
        which = bisect_right(self.cumulative_sizes, idx)
        return which, idx - (self.cumulative_sizes[which - 1] if which else 0)

    def get_img_info(self, idx: int) -> ImageInfo:
        """Describe the image `idx`, as the data set that holds it does."""
        which, index = self.get_idxs(idx)
        dataset: Any = self.datasets[which]
        info: ImageInfo = dataset.get_img_info(index)
        return info
