"""`BoxList`: the N boxes of one image, with fields that hold one entry a box."""

import enum
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

FLIP_LEFT_RIGHT = 0
FLIP_TOP_BOTTOM = 1


ImageSize = Sequence[float]
"""An image's (width, height). A crop may make them fractional."""
CropBox = Sequence[float] | Tensor | NDArray[np.number]
"""A part of an image: left, top, right, bottom."""
RowIndex = int | slice | list[int] | Tensor | NDArray[np.integer] | NDArray[np.bool_]
"""A choice of rows: an integer, a slice, indices or a boolean mask."""


class Pixels(enum.Enum):
    """How a box's corners count pixels: the value of `MODEL.BOX_CONVENTION`.

    Every `+ 1` in the project comes from here.
    """

    INCLUSIVE = "inclusive"
    """Corners are pixel indices: a box from 0 to 9 is ten wide. The original's convention."""

    CONTINUOUS = "continuous"
    """Corners are positions: a box from 0 to 10 is ten wide."""

    @property
    def extent(self) -> float:
        """What to add to `x2 - x1` to get a width, and to take from `W` to get the last x."""
        return 1.0 if self is Pixels.INCLUSIVE else 0.0


def flipped_axis(method: int) -> int:
    """The coordinate that `method` mirrors: 0 for x, 1 for y."""
    if method not in (FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM):
        raise NotImplementedError(
            f"Transposing takes FLIP_LEFT_RIGHT (0) or FLIP_TOP_BOTTOM (1), not {method!r}."
        )
    return int(method)


class BoxList:
    """Boxes `bbox` [N, 4] in `mode` "xyxy" or "xywh", on an image of `size` (width, height).

    Fields are indexed together with the boxes. Those with a geometry of their own, such as masks
    and keypoints, also follow `resize`, `transpose` and `crop`.
    """

    pixels: ClassVar[Pixels] = Pixels.INCLUSIVE

    def __init__(self, bbox: Tensor | ArrayLike, image_size: ImageSize, mode: str = "xyxy") -> None:
        """Hold boxes [N, 4] as float32, on an image whose size is (width, height)."""
        boxes = torch.as_tensor(bbox, dtype=torch.float32)
        if boxes.ndim == 1 and len(boxes) == 0:
            boxes = boxes.reshape(0, 4)
        if boxes.ndim != 2 or boxes.shape[1] != 4:
            raise ValueError(f"Boxes must have the shape [N, 4], not {list(boxes.shape)}.")
        _check_mode(mode)
        self.bbox = boxes
        self.size: Any = image_size
        self.mode = mode
        self.extra_fields: dict[str, Any] = {}

    def add_field(self, field: str, field_data: object) -> None:
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Any:
        return self.extra_fields[field]

    def has_field(self, field: str) -> bool:
        return field in self.extra_fields

    def fields(self) -> list[str]:
        """The names of the extra fields."""
        return list(self.extra_fields)

    def copy_with_fields(self, fields: str | Sequence[str], skip_missing: bool = False) -> Self:
        """The same boxes with only the named fields. No tensor is copied."""
        names = [fields] if isinstance(fields, str) else fields
        missing = [name for name in names if not self.has_field(name)]
        if missing and not skip_missing:
            raise KeyError(f"There is no field {missing[0]!r}; the fields are {self.fields()}.")
        kept = {name: self.get_field(name) for name in names if name not in missing}
        return self._like(self.bbox, self.size, self.mode, kept)

    def convert(self, mode: str) -> Self:
        """The same boxes and fields in `mode`, "xyxy" or "xywh"."""
        _check_mode(mode)
        if mode == self.mode:
            return self
        start = self.bbox[:, :2]
        rest = self.bbox[:, 2:]
        if mode == "xywh":
            rest = rest - start + self.pixels.extent
        else:
            rest = start + (rest - self.pixels.extent).clamp(min=0)
        return self._like(torch.cat([start, rest], 1), self.size, mode, dict(self.extra_fields))

    def resize(self, size: ImageSize, *args: object, **kwargs: object) -> Self:
        """The boxes on the image resized to `size` (width, height)."""
        x_ratio, y_ratio = (
            float(new) / float(old) for new, old in zip(size, self.size, strict=True)
        )
        fields = {
            name: _transform_field(value, "resize", size, *args, **kwargs)
            for name, value in self.extra_fields.items()
        }
        if x_ratio == y_ratio:  # As in the original, "xywh" sides are then scaled as they are.
            return self._like(self.bbox * x_ratio, size, self.mode, fields)
        corners = self._corners() * self.bbox.new_tensor([x_ratio, y_ratio] * 2)
        return self._like(corners, size, "xyxy", fields).convert(self.mode)

    def transpose(self, method: int) -> Self:
        """The boxes on the image mirrored by `FLIP_LEFT_RIGHT` or `FLIP_TOP_BOTTOM`."""
        axis = flipped_axis(method)
        corners = self._corners().clone()
        corners[:, axis::2] = self.size[axis] - corners[:, axis::2].flip(1) - self.pixels.extent
        fields = {name: self._mirror(value, method) for name, value in self.extra_fields.items()}
        return self._like(corners, self.size, "xyxy", fields).convert(self.mode)

    def crop(self, box: CropBox) -> Self:
        """The boxes on the part (left, top, right, bottom) of the image, clipped to it.

        No box is dropped.
        """
        left, top, right, bottom = box
        size = (right - left, bottom - top)
        shifted = self._corners() - self.bbox.new_tensor([left, top] * 2)
        corners = shifted.clamp(min=0).minimum(self.bbox.new_tensor(size * 2))
        fields = {
            name: _transform_field(value, "crop", box) for name, value in self.extra_fields.items()
        }
        return self._like(corners, size, "xyxy", fields).convert(self.mode)

    def clip_to_image(self, remove_empty: bool = True) -> Self:
        """Clip the boxes to the image, in place.

        With `remove_empty`, the result has only the boxes that still have an inside.
        """
        corners = self._corners()
        for axis, side in enumerate(self.size):
            corners[:, axis::2].clamp_(min=0, max=side - self.pixels.extent)
        if self.mode == "xywh":
            self.bbox.copy_(self._like(corners, self.size, "xyxy", {}).convert("xywh").bbox)
        return self[(corners[:, 2:] > corners[:, :2]).all(1)] if remove_empty else self

    def area(self) -> Tensor:
        """Each box's area [N], by the list's pixel convention."""
        sides = self.convert("xywh").bbox
        return sides[:, 2] * sides[:, 3]

    def to(self, device: torch.device | str) -> Self:
        fields = {
            name: value.to(device) if hasattr(value, "to") else value
            for name, value in self.extra_fields.items()
        }
        return self._like(self.bbox.to(device), self.size, self.mode, fields)

    def __getitem__(self, item: RowIndex) -> Self:
        """Select by a slice, indices or a boolean mask. An integer gives a list of one box."""
        if isinstance(item, Integral) or (isinstance(item, Tensor) and item.ndim == 0):
            item = [int(item)]
        fields = {name: value[item] for name, value in self.extra_fields.items()}
        return self._like(self.bbox[cast(Tensor, item)], self.size, self.mode, fields)

    def __len__(self) -> int:
        return self.bbox.shape[0]

    def __repr__(self) -> str:
        width, height = self.size
        return (
            f"{type(self).__name__}(num_boxes={len(self)}, image_width={width}, "
            f"image_height={height}, mode={self.mode})"
        )

    def _corners(self) -> Tensor:
        """The boxes [N, 4] as x1, y1, x2, y2. In mode "xyxy", this is `bbox` itself."""
        return self.convert("xyxy").bbox

    def _like(self, bbox: Tensor, size: ImageSize, mode: str, fields: dict[str, object]) -> Self:
        """A new list of this one's class, with these contents."""
        result = type(self)(bbox, size, mode)
        result.extra_fields = fields
        return result

    def _mirror(self, field: object, method: int) -> object:
        """The `field` mirrored by `method` if it has a geometry, and otherwise as it is."""
        return _transform_field(field, "transpose", method)


class ContinuousBoxList(BoxList):
    """A `BoxList` whose corners are positions, so that a box's width is `x2 - x1`."""

    pixels = Pixels.CONTINUOUS

    def _mirror(self, field: object, method: int) -> object:
        """Flip a field, by this list's pixel convention if the field can take one."""
        # A field's `transpose` reads coordinates as inclusive, and would end one pixel off.
        if hasattr(field, "mirror"):
            return field.mirror(method, self.pixels)
        return super()._mirror(field, method)


def boxlist_type(pixels: Pixels) -> type[BoxList]:
    """The class of `BoxList` that follows the convention `pixels`."""
    return BoxList if pixels is Pixels.INCLUSIVE else ContinuousBoxList


def _check_mode(mode: str) -> None:
    """Raise ValueError unless `mode` is "xyxy" or "xywh"."""
    if mode not in ("xyxy", "xywh"):
        raise ValueError(f"The mode of boxes is 'xyxy' or 'xywh', not {mode!r}.")


def _transform_field(field: object, operation: str, *args: object, **kwargs: object) -> object:
    """Apply a geometric operation to a field, if it has a geometry."""
    if isinstance(field, Tensor | np.ndarray) or not hasattr(field, operation):
        return field
    return getattr(field, operation)(*args, **kwargs)


def selected_rows(item: RowIndex, count: int) -> list[int]:
    """The rows, out of `count`, named by an integer, a slice, indices or a boolean mask."""
    if isinstance(item, torch.Tensor):
        item = (item.bool() if item.dtype == torch.uint8 else item).cpu()
    return torch.arange(count)[cast(Tensor, item)].reshape(-1).tolist()
