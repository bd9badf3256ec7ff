"""Masks as pixels: N bitmaps of the image's size."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import cv2
import torch
import torch.nn.functional as F
from hotcoco import mask as coco_mask
from torch import Tensor

from maskrcnn_benchmark.structures.indexing import selected_rows
from maskrcnn_benchmark.structures.pixels import flipped_axis

if TYPE_CHECKING:
    from maskrcnn_benchmark.structures.polygons import PolygonList

HALF = 0.499
"""A resized bitmap is set above this. An exact half counts, however it was rounded."""


class BinaryMaskList:
    """`masks` [N, H, W] on an image of `size` (width, height).

    Takes a tensor [N, H, W] or [H, W], or a list of tensors [H, W] and of COCO's RLE
    dictionaries, compressed or not. An RLE of another size is resized to the image.
    """

    def __init__(self, masks: Any, size: Sequence[Any]) -> None:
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

    def transpose(self, method: int) -> Self:
        return type(self)(self.masks.flip(2 - flipped_axis(method)), self.size)

    def crop(self, box: Any) -> Self:
        """Cut out (left, top, right, bottom), rounded: at least one pixel, inside the image."""
        left, right = _span(box[0], box[2], self.size[0])
        top, bottom = _span(box[1], box[3], self.size[1])
        return type(self)(self.masks[:, top:bottom, left:right], (right - left, bottom - top))

    def resize(self, size: Any) -> Self:
        """Resize bilinearly. Booleans become true wherever nonzero; integers are rounded."""
        width, height = (int(side) for side in as_size(size))
        return type(self)(_resized(self.masks, width, height), (width, height))

    def convert_to_polygon(self) -> "PolygonList":
        """Trace the outer contours. Holes are filled, and specks of a pixel or two are lost."""
        from maskrcnn_benchmark.structures.polygons import PolygonList  # It imports this module.

        instances = []
        for mask in (self.masks != 0).to("cpu", torch.uint8).contiguous().numpy():
            contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)
            instances.append(contours)
        return PolygonList(instances, self.size)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Bitmaps stay where they are, since only crops of them are needed on the device."""
        return self

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.masks[selected_rows(index, len(self))], self.size)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.masks)

    def __repr__(self) -> str:
        width, height = self.size
        return (
            f"BinaryMaskList(num_instances={len(self)}, image_width={width}, image_height={height})"
        )


def as_size(size: Any) -> tuple[Any, ...]:
    """(width, height) from a pair, or from one number for a square."""
    return (size, size) if isinstance(size, Real) else tuple(size)


def _bitmap(mask: Any, width: int, height: int) -> Tensor:
    if not isinstance(mask, Mapping):
        return torch.as_tensor(mask)
    rle = dict(mask)
    if not isinstance(rle["counts"], str | bytes):
        rle = coco_mask.frPyObjects([rle], *rle["size"])[0]
    return _resized(torch.from_numpy(coco_mask.decode(rle))[None], width, height)[0]


def _span(start: Any, stop: Any, length: int) -> tuple[int, int]:
    first = min(max(round(float(start)), 0), length - 1)
    return first, max(min(round(float(stop)), length), first + 1)


def _resized(masks: Tensor, width: int, height: int) -> Tensor:
    if masks.shape[1:] == (height, width):
        return masks
    soft = F.interpolate(masks[:, None].float(), (height, width), mode="bilinear")[:, 0]
    if masks.dtype != torch.bool and not masks.is_floating_point():
        soft = (soft - HALF).ceil()
    return soft.to(masks.dtype)
