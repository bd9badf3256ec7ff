"""Collation for data sets that yield (image, target, index)."""

from collections.abc import Sequence

from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list


class BatchCollator:
    """Make an `ImageList`, a tuple of targets and a tuple of indices out of samples."""

    def __init__(self, size_divisible: int = 0) -> None:
        self.size_divisible = size_divisible

    def __call__(
        self, batch: Sequence[Sequence[object]]
    ) -> tuple[ImageList, tuple[BoxList, ...], tuple[int, ...]]:
        """Collate samples into padded images, their targets and their indices."""
        images, targets, indices, *_ = zip(*batch, strict=True)
        return to_image_list(images, self.size_divisible), targets, indices
