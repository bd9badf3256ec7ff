"""Masks as outlines. A polygon is a flat float32 tensor x0, y0, x1, y1, ... on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from hotcoco import mask as coco_mask
from torch import Tensor

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bitmaps import BinaryMaskList, as_size
from maskrcnn_benchmark.structures.indexing import selected_rows
from maskrcnn_benchmark.structures.pixels import Pixels, flipped_axis

MAX_PERIMETER = 5_000_000
"""Of one polygon, in pixels along the axes. Rasterising takes memory in proportion to it."""


class PolygonInstance:
    """One object: the union of `polygons`. Those of under three points are dropped."""

    def __init__(self, polygons: "Sequence[Any] | PolygonInstance", size: Sequence[Any]) -> None:
        parts = polygons.polygons if isinstance(polygons, PolygonInstance) else polygons
        flat = (torch.as_tensor(part, dtype=torch.float32).reshape(-1) for part in parts)
        self.polygons: list[Tensor] = [part for part in flat if len(part) >= 6]
        if any(len(part) % 2 for part in self.polygons):
            raise ValueError("A polygon has an odd number of coordinates; it takes x, y pairs.")
        self.size = tuple(size)

    def transpose(self, method: int) -> Self:
        return self.mirror(method, Pixels.INCLUSIVE)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """`transpose` under a pixel convention."""
        axis = flipped_axis(method)
        parts = [part.clone() for part in self.polygons]
        for part in parts:
            part[axis::2] = self.size[axis] - part[axis::2] - pixels.extent
        return type(self)(parts, self.size)

    def crop(self, box: Any) -> Self:
        """Move to the part (left, top, right, bottom). Vertices may end up outside it."""
        corner = torch.tensor([min(max(float(box[i]), 0), self.size[i] - 1) for i in (0, 1)])
        return type(self)([part.view(-1, 2) - corner for part in self.polygons], _crop_size(box))

    def resize(self, size: Any) -> Self:
        """Scale to `size`: (width, height), or one number for a square."""
        size = as_size(size)
        ratios = torch.tensor([float(size[i]) / float(self.size[i]) for i in (0, 1)])
        return type(self)([part.view(-1, 2) * ratios for part in self.polygons], size)

    def convert_to_binarymask(self) -> Tensor:
        """Rasterise by COCO's rule, to uint8 [H, W]."""
        width, height = (int(side) for side in self.size)
        if not self.polygons:
            return torch.zeros(height, width, dtype=torch.uint8)
        for part in self.polygons:
            points = part.view(-1, 2).double()
            perimeter = float((points - points.roll(1, 0)).abs().sum())
            if not perimeter <= MAX_PERIMETER:
                raise InputError(
                    f"A polygon in a {width}x{height} image is {perimeter:,.0f} pixels around, and "
                    f"the limit is {MAX_PERIMETER:,}. Check its points, or give the mask as RLE."
                )
        parts = coco_mask.frPyObjects([part.tolist() for part in self.polygons], height, width)
        return torch.from_numpy(coco_mask.decode(coco_mask.merge(parts))).contiguous()

    def __len__(self) -> int:
        return len(self.polygons)

    def __repr__(self) -> str:
        width, height = self.size
        return (
            f"PolygonInstance(num_groups={len(self)}, image_width={width}, image_height={height})"
        )


class PolygonList:
    """The N objects of an image. One without a valid polygon stays, empty, beside its box."""

    def __init__(self, polygons: "Sequence[Any] | PolygonList", size: Sequence[Any]) -> None:
        self.polygons: list[PolygonInstance] = [PolygonInstance(parts, size) for parts in polygons]
        self.size = tuple(size)

    def transpose(self, method: int) -> Self:
        return self.mirror(method, Pixels.INCLUSIVE)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """`transpose` under a pixel convention."""
        return type(self)([instance.mirror(method, pixels) for instance in self], self.size)

    def crop(self, box: Any) -> Self:
        return type(self)([instance.crop(box) for instance in self], _crop_size(box))

    def resize(self, size: Any) -> Self:
        return type(self)([instance.resize(size) for instance in self], as_size(size))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Polygons stay on the CPU."""
        return self

    def convert_to_binarymask(self) -> BinaryMaskList:
        return BinaryMaskList([instance.convert_to_binarymask() for instance in self], self.size)

    def __len__(self) -> int:
        return len(self.polygons)

    def __getitem__(self, item: Any) -> Self:
        return type(self)([self.polygons[row] for row in selected_rows(item, len(self))], self.size)

    def __iter__(self) -> Iterator[PolygonInstance]:
        return iter(self.polygons)

    def __repr__(self) -> str:
        width, height = self.size
        return f"PolygonList(num_instances={len(self)}, image_width={width}, image_height={height})"


def _crop_size(box: Any) -> tuple[Any, Any]:
    """The width and height of a box, where a side of no length counts as one pixel."""
    width, height = (torch.as_tensor(box[i + 2] - box[i]).item() for i in (0, 1))
    return (width if width > 0 else 1, height if height > 0 else 1)
