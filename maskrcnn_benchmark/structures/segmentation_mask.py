"""`SegmentationMask`: one face for the masks of an image, be they polygons or bitmaps."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from torch import Tensor

from maskrcnn_benchmark.structures.bitmaps import BinaryMaskList
from maskrcnn_benchmark.structures.pixels import FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM, Pixels
from maskrcnn_benchmark.structures.polygons import PolygonInstance, PolygonList

__all__ = [
    "FLIP_LEFT_RIGHT",
    "FLIP_TOP_BOTTOM",
    "BinaryMaskList",
    "PolygonInstance",
    "PolygonList",
    "SegmentationMask",
]


class SegmentationMask:
    """N masks. `instances` is a `PolygonList` in mode "poly", a `BinaryMaskList` in "mask"."""

    def __init__(self, instances: Any, size: Sequence[Any], mode: str = "poly") -> None:
        _check_mode(mode)
        self.instances: PolygonList | BinaryMaskList = (
            PolygonList(instances, size) if mode == "poly" else BinaryMaskList(instances, size)
        )
        self.size = self.instances.size
        self.mode = mode
        self._cursor = 0

    def transpose(self, method: int) -> Self:
        return self.mirror(method, Pixels.INCLUSIVE)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """`transpose` under a pixel convention, which only polygons depend on."""
        if isinstance(self.instances, PolygonList):
            return self._holding(self.instances.mirror(method, pixels))
        return self._holding(self.instances.transpose(method))

    def crop(self, box: Any) -> Self:
        return self._holding(self.instances.crop(box))

    def resize(self, size: Any, *args: Any, **kwargs: Any) -> Self:
        return self._holding(self.instances.resize(size))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Masks stay where they are."""
        return self

    def convert(self, mode: str) -> Self:
        _check_mode(mode)
        if mode == self.mode:
            return self
        if isinstance(self.instances, PolygonList):
            return self._holding(self.instances.convert_to_binarymask())
        return self._holding(self.instances.convert_to_polygon())

    def get_mask_tensor(self) -> Tensor:
        """The bitmaps [N, H, W], or [H, W] if N is 1. Polygons give uint8."""
        instances = self.instances
        if isinstance(instances, PolygonList):
            instances = instances.convert_to_binarymask()
        return instances.masks.squeeze(0)

    def __len__(self) -> int:
        return len(self.instances)

    def __getitem__(self, item: Any) -> Self:
        return self._holding(self.instances[item])

    def __iter__(self) -> Iterator[Self]:
        """Yield each instance as a `SegmentationMask` of one, and rewind `next`."""
        self._cursor = 0
        return (self[row] for row in range(len(self)))

    def __next__(self) -> Self:
        if self._cursor >= len(self):
            raise StopIteration
        self._cursor += 1
        return self[self._cursor - 1]

    next = __next__

    def __repr__(self) -> str:
        width, height = self.size
        return (
            f"SegmentationMask(num_instances={len(self)}, image_width={width}, "
            f"image_height={height}, mode={self.mode})"
        )

    def _holding(self, instances: PolygonList | BinaryMaskList) -> Self:
        mode = "poly" if isinstance(instances, PolygonList) else "mask"
        return type(self)(instances, instances.size, mode)


def _check_mode(mode: str) -> None:
    if mode not in ("poly", "mask"):
        raise NotImplementedError(f"The mode of masks is 'poly' or 'mask', not {mode!r}.")
