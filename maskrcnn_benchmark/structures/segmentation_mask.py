"""An image's masks, as bitmaps of its size or as polygons. `SegmentationMask` holds either.

A polygon is a flat float32 tensor x0, y0, x1, y1, ... on the CPU.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Self, SupportsFloat

import cv2
import torch
import torch.nn.functional as F
from hotcoco import mask as coco_mask
from numpy.typing import ArrayLike
from torch import Tensor

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import (
    FLIP_LEFT_RIGHT,  # noqa: F401  (the original has both here too)
    FLIP_TOP_BOTTOM,  # noqa: F401
    CropBox,
    ImageSize,
    Pixels,
    RowIndex,
    flipped_axis,
    selected_rows,
)

HALF = 0.499
"""A resized bitmap is set above this. An exact half counts, however it was rounded."""

MAX_PERIMETER = 5_000_000
"""The longest outline of a polygon, in pixels along the axes. Rasterising it takes memory in
proportion."""

Polygon = Tensor | ArrayLike
"""The coordinates x0, y0, x1, y1, ... of one outline, flat or in pairs."""
Bitmap = Tensor | ArrayLike | Mapping[str, Any]
"""One mask [H, W], or COCO's RLE dictionary of one."""


class _Masks(Sized):
    """What all forms of masks share. `size` is their image's (width, height)."""

    size: tuple[float, ...]

    @abstractmethod
    def mirror(self, method: int, pixels: Pixels) -> Self:
        """The masks on the image mirrored by `method`, under the pixel convention `pixels`.

        Only polygons depend on the convention.
        """

    def transpose(self, method: int) -> Self:
        """The masks on the image mirrored by `FLIP_LEFT_RIGHT` or `FLIP_TOP_BOTTOM`."""
        return self.mirror(method, Pixels.INCLUSIVE)

    def to(self, *args: object, **kwargs: object) -> Self:
        """Return the masks unmoved, since only crops of them are needed on the device."""
        return self

    def __repr__(self) -> str:
        counted = "num_groups" if isinstance(self, PolygonInstance) else "num_instances"
        mode = f", mode={self.mode}" if isinstance(self, SegmentationMask) else ""
        image = f"image_width={self.size[0]}, image_height={self.size[1]}"
        return f"{type(self).__name__}({counted}={len(self)}, {image}{mode})"


class BinaryMaskList(_Masks):
    """`masks` [N, H, W] on an image of `size` (width, height).

    Takes a tensor [N, H, W] or [H, W], or a list of tensors [H, W] and of COCO's RLE
    dictionaries, compressed or not. An RLE of another size is resized to the image.
    """

    def __init__(
        self, masks: "Tensor | ArrayLike | Sequence[Bitmap] | BinaryMaskList", size: ImageSize
    ) -> None:
        """Stack a copy of the masks as [N, H, W], which must match `size`, (width, height)."""
        width, height = (int(side) for side in size)
        if isinstance(masks, BinaryMaskList):
            masks = masks.masks
        if not isinstance(masks, list | tuple):
            stack = torch.as_tensor(masks).clone()
        elif masks:
            stack = torch.stack([_bitmap(mask, width, height) for mask in masks])
        else:
            stack = torch.zeros(0, height, width, dtype=torch.uint8)
        self.masks: Tensor = stack[None] if stack.ndim == 2 else stack
        if self.masks.shape[1:] != (height, width):
            raise ValueError(
                f"Masks on an image {width} wide and {height} high must have the shape "
                f"[N, {height}, {width}], not {list(stack.shape)}."
            )
        self.size = (width, height)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """The masks flipped horizontally or vertically, as `method` says."""
        return type(self)(self.masks.flip(2 - flipped_axis(method)), self.size)

    def crop(self, box: CropBox) -> Self:
        """Cut out (left, top, right, bottom), rounded: at least one pixel, inside the image."""
        left, right = _span(box[0], box[2], self.masks.shape[2])
        top, bottom = _span(box[1], box[3], self.masks.shape[1])
        return type(self)(self.masks[:, top:bottom, left:right], (right - left, bottom - top))

    def resize(self, size: ImageSize | float) -> Self:
        """Resize bilinearly. Booleans become true wherever nonzero; integers are rounded."""
        width, height = (int(side) for side in _as_size(size))
        return type(self)(_resized(self.masks, width, height), (width, height))

    def convert_to_polygon(self) -> "PolygonList":
        """Trace the outer contours. Holes are filled, and specks of a pixel or two are lost."""
        instances = []
        for mask in (self.masks != 0).to("cpu", torch.uint8).contiguous().numpy():
            contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)
            instances.append(contours)
        return PolygonList(instances, self.size)

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, index: RowIndex) -> Self:
        return type(self)(self.masks[selected_rows(index, len(self))], self.size)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.masks)


def _as_size(size: ImageSize | float) -> tuple[float, ...]:
    """(width, height) from a pair, or from one number for a square."""
    return tuple(size) if isinstance(size, Iterable) else (size, size)


def _bitmap(mask: Bitmap, width: int, height: int) -> Tensor:
    """One mask as a tensor [H, W]. An RLE is decoded, and resized to this width and height."""
    if not isinstance(mask, Mapping):
        return torch.as_tensor(mask)
    rle = dict(mask)
    if not isinstance(rle["counts"], str | bytes):
        rle = coco_mask.frPyObjects([rle], *rle["size"])[0]
    return _resized(torch.from_numpy(coco_mask.decode(rle))[None], width, height)[0]


def _span(start: SupportsFloat, stop: SupportsFloat, length: int) -> tuple[int, int]:
    """Round `start` and `stop` to a range of at least one pixel within `length` pixels."""
    first = min(max(round(float(start)), 0), length - 1)
    return first, max(min(round(float(stop)), length), first + 1)


def _resized(masks: Tensor, width: int, height: int) -> Tensor:
    """Resize `masks` [N, H, W] bilinearly, and keep their dtype."""
    if masks.shape[1:] == (height, width):
        return masks
    soft = F.interpolate(masks[:, None].float(), (height, width), mode="bilinear")[:, 0]
    if masks.dtype != torch.bool and not masks.is_floating_point():
        soft = (soft - HALF).ceil()
    return soft.to(masks.dtype)


class PolygonInstance(_Masks):
    """One object: the union of `polygons`. Those of under three points are dropped."""

    def __init__(self, polygons: "Sequence[Polygon] | PolygonInstance", size: ImageSize) -> None:
        """Hold one object's polygons as flat x, y tensors, without those of under three points."""
        parts = polygons.polygons if isinstance(polygons, PolygonInstance) else polygons
        flat = (torch.as_tensor(part, dtype=torch.float32).reshape(-1) for part in parts)
        self.polygons: list[Tensor] = [part for part in flat if len(part) >= 6]
        if any(len(part) % 2 for part in self.polygons):
            raise ValueError("A polygon has an odd number of coordinates; it takes x, y pairs.")
        self.size = tuple(size)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """The polygons flipped horizontally or vertically, by the given pixel convention."""
        axis = flipped_axis(method)
        parts = [part.clone() for part in self.polygons]
        for part in parts:
            part[axis::2] = self.size[axis] - part[axis::2] - pixels.extent
        return type(self)(parts, self.size)

    def crop(self, box: CropBox) -> Self:
        """Move to the part (left, top, right, bottom). Vertices may end up outside it."""
        corner = torch.tensor([min(max(float(box[i]), 0), self.size[i] - 1) for i in (0, 1)])
        return type(self)([part.view(-1, 2) - corner for part in self.polygons], _crop_size(box))

    def resize(self, size: ImageSize | float) -> Self:
        """Scale to `size`: (width, height), or one number for a square."""
        size = _as_size(size)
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
        """The number of polygons of this object."""
        return len(self.polygons)


class PolygonList(_Masks):
    """The N objects of an image. One without a valid polygon stays, empty, beside its box."""

    def __init__(
        self,
        polygons: "Sequence[Sequence[Polygon] | PolygonInstance] | PolygonList",
        size: ImageSize,
    ) -> None:
        self.polygons: list[PolygonInstance] = [PolygonInstance(parts, size) for parts in polygons]
        self.size = tuple(size)

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """The polygons flipped horizontally or vertically, by the given pixel convention."""
        return type(self)([instance.mirror(method, pixels) for instance in self], self.size)

    def crop(self, box: CropBox) -> Self:
        return type(self)([instance.crop(box) for instance in self], _crop_size(box))

    def resize(self, size: ImageSize | float) -> Self:
        return type(self)([instance.resize(size) for instance in self], _as_size(size))

    def convert_to_binarymask(self) -> BinaryMaskList:
        return BinaryMaskList([instance.convert_to_binarymask() for instance in self], self.size)

    def __len__(self) -> int:
        """The number of instances."""
        return len(self.polygons)

    def __getitem__(self, item: RowIndex) -> Self:
        return type(self)([self.polygons[row] for row in selected_rows(item, len(self))], self.size)

    def __iter__(self) -> Iterator[PolygonInstance]:
        return iter(self.polygons)


def _crop_size(box: CropBox) -> tuple[float, float]:
    """The width and height of a box, where a side of no length counts as one pixel."""
    width, height = (torch.as_tensor(box[i + 2] - box[i]).item() for i in (0, 1))
    return (width if width > 0 else 1, height if height > 0 else 1)


class SegmentationMask(_Masks):
    """N masks. `instances` is a `PolygonList` in mode "poly", a `BinaryMaskList` in "mask"."""

    def __init__(self, instances: Any, size: ImageSize, mode: str = "poly") -> None:
        """Hold the instances as polygons if `mode` is "poly", or as bitmaps if it is "mask"."""
        _check_mode(mode)
        self.instances: PolygonList | BinaryMaskList = (
            PolygonList(instances, size) if mode == "poly" else BinaryMaskList(instances, size)
        )
        self.size = self.instances.size
        self.mode = mode
        self._cursor = 0

    def mirror(self, method: int, pixels: Pixels) -> Self:
        """The masks flipped horizontally or vertically, by the given pixel convention."""
        return self._wrapping(self.instances.mirror(method, pixels))

    def crop(self, box: CropBox) -> Self:
        """The masks on the part (left, top, right, bottom) of the image."""
        return self._wrapping(self.instances.crop(box))

    def resize(self, size: ImageSize | float, *args: object, **kwargs: object) -> Self:
        """The masks on the image resized to `size`: (width, height), or one number for a square."""
        return self._wrapping(self.instances.resize(size))

    def convert(self, mode: str) -> Self:
        """The masks in `mode`: traced to polygons for "poly", or rasterised for "mask"."""
        _check_mode(mode)
        if mode == self.mode:
            return self
        if isinstance(self.instances, PolygonList):
            return self._wrapping(self.instances.convert_to_binarymask())
        return self._wrapping(self.instances.convert_to_polygon())

    def get_mask_tensor(self) -> Tensor:
        """The bitmaps [N, H, W], or [H, W] if N is 1. Polygons give uint8."""
        instances = self.instances
        if isinstance(instances, PolygonList):
            instances = instances.convert_to_binarymask()
        return instances.masks.squeeze(0)

    def __len__(self) -> int:
        return len(self.instances)

    def __getitem__(self, item: RowIndex) -> Self:
        return self._wrapping(self.instances[item])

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

    def _wrapping(self, instances: PolygonList | BinaryMaskList) -> Self:
        """A `SegmentationMask` of these `instances`, in the mode that suits them."""
        mode = "poly" if isinstance(instances, PolygonList) else "mask"
        return type(self)(instances, instances.size, mode)


def _check_mode(mode: str) -> None:
    """Raise NotImplementedError, as the original does, unless `mode` is "poly" or "mask"."""
    if mode not in ("poly", "mask"):
        raise NotImplementedError(f"The mode of masks is 'poly' or 'mask', not {mode!r}.")
