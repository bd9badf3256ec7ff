"""The rotated boxes in COCO files. COCO has no field for them, so tools have added their own."""

import math
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from maskrcnn_benchmark.data.rotation import Point, Rectangle
from maskrcnn_benchmark.errors import InputError

CENTRE_AND_DEGREES = msgspec.Raw(b"4")
"""The `bbox_mode` by which detectron2 says that a box is a centre, sides and degrees."""


class _Attributes(msgspec.Struct):
    rotation: float = 0


def listed_corners(text: msgspec.Raw) -> list[Point] | None:
    """The four corners in an `obb` or a `segmentation`, flat or in pairs. None for other values."""
    if len(text):
        with suppress(ValueError, msgspec.ValidationError):
            numbers = msgspec.json.decode(text, type=list[float | list[float]], strict=False)
            return [(x, y) for x, y in np.reshape(numbers, (4, 2)).tolist()]
    return None


def from_five_numbers(box: tuple[float, ...]) -> list[Point]:
    """The corners of detectron2's box: the centre, the sides, and degrees anticlockwise."""
    x, y, width, height, degrees = box
    return Rectangle(x, y, width, height, -degrees).corners()


def from_attributes(box: tuple[float, ...] | None, attributes: msgspec.Raw) -> list[Point] | None:
    """The corners of a box that CVAT's attribute `rotation` turns, or None if it does not."""
    if not len(attributes) or not box or len(box) != 4:
        return None
    try:
        degrees = msgspec.json.decode(attributes, type=_Attributes, strict=False).rotation
    except msgspec.ValidationError:  # These attributes are another tool's.
        return None
    if not degrees:
        return None
    left, top, width, height = box
    return Rectangle(left + width / 2, top + height / 2, width, height, degrees).corners()


def refuse_radians(source: Path, angles: list[float]) -> None:
    """Refuse the fifth numbers of boxes if all could be radians.

    The tools that write radians disagree on the direction, and on what x and y are.
    """
    if 0 < max(map(abs, angles), default=0) <= math.tau:
        raise InputError(
            f"{source}: its boxes have five numbers, and the fifth is always so small that it may "
            "be radians or a score. A rotated box is the centre's x and y, the width, the height "
            'and degrees anticlockwise. If yours are that, give each annotation "bbox_mode": 4. '
            'Otherwise give each its four corners, as "obb": [x, y, x, y, x, y, x, y].'
        )
