"""Collect what a reader finds, whatever the format.

Objects go into flat buffers as they arrive, and are checked together by `assembling`.
"""

import math
import struct
from collections.abc import Collection, Sequence
from pathlib import Path

from maskrcnn_benchmark.data.formats.assembling import Collected, assemble
from maskrcnn_benchmark.data.formats.orientation import orient
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.rotation import Point, are_crossed
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

RARE_REPEATS = 0.001
"""A benchmark keeps this share of repeated objects, so that it trains and scores as published."""

_NO_BOX = (math.nan,) * 4
_pack_record = struct.Struct("8d").pack


class TableBuilder:
    """Builds an `AnnotationTable`: add classes and images, then objects, and call `build` once.

    Objects may come in any order. `root` is the images' folder, if it is known.

    `derives` is for formats that have no areas, or no boxes for their masks: filling those in is
    then not listed as a repair.

    Exact copies of an object are dropped, unless they are at most `kept_repeats` of all objects.
    """

    def __init__(
        self, source: Path, root: Path | None = None, derives: bool = False, kept_repeats: float = 0
    ) -> None:
        self._found = Collected(source, root, derives, kept_repeats)
        self._labels: dict[int, int] = {}

    def add_class(self, id: int, name: str, keypoint_names: Sequence[str] = ()) -> None:
        """Add a class under the file's own `id`. Labels count from 1, in the order of calls."""
        found = self._found
        if found.categories.setdefault(id, name) != name:
            raise InputError(
                f"{found.source}: the categories {found.categories[id]!r} and {name!r} both "
                f"have the id {id}. Give each its own."
            )
        self._labels.setdefault(id, len(found.categories))
        found.keypoint_names.setdefault(id, keypoint_names)

    def add_image(
        self, id: int | str, file_name: str, width: int | None = None, height: int | None = None
    ) -> None:
        """Add an image. A size that is missing or not positive is read from the image's header."""
        found = self._found
        file_name = file_name.replace("\\", "/")
        size = (width or 0, height or 0)
        if id not in found.rows:
            found.rows[id] = len(found.rows)
            found.file_names.append(file_name)
            found.sizes.append(size)
            return
        row = found.rows[id]
        if (found.file_names[row], found.sizes[row]) != (file_name, size):
            raise InputError(
                f"{found.source}: the images {found.file_names[row]} and {file_name} both have "
                f"the id {id}. Give each its own."
            )
        found.repairs.append(f"image listed twice, kept once: {file_name}")

    def add_object(
        self,
        image_id: int | str,
        class_id: int,
        *,
        id: int | str | None = None,
        box: Sequence[float] | None = None,
        area: float | None = None,
        crowd: bool | None = False,
        mask: Sequence[Sequence[float]] | Sequence[Rle] | Rle | None = None,
        keypoints: Sequence[float] | None = None,
        score: float | None = None,
        corners: Sequence[Point] | None = None,
    ) -> None:
        """Add an object. None for `box`, `area` or `crowd` is filled in and listed as a repair.

        `box` is x, y, width, height. `mask` is one or more RLEs, or polygons of x, y, x, y, ...
        `keypoints` is x, y, visibility, x, ... Values that are not numbers raise TypeError.
        `score` is the confidence that the file gives, if it gives one. `corners` are those of a
        rotated box in order, and take the place of `box`. An object that has a mask too keeps
        that, and gets the upright box around the corners.
        """
        found = self._found
        row = found.rows.get(image_id)
        if row is None:
            where = f"image id {image_id}, annotation {id}"
            found.repairs.append(f"annotation of an unlisted image, dropped: {where}")
            return
        label = self._labels.get(class_id)
        if label is None:
            raise InputError(
                f"{found.source}: annotation {id} of {found.file_names[row]} has the category "
                f"{class_id}, which is not listed. Add it to the categories."
            )
        index = len(found.ids)
        found.ids.append(id)
        found.object_rows.append(row)
        if score is not None:
            found.scores[index] = score

        if corners is not None:
            if len(corners) != 4:
                raise InputError(
                    f"{found.source}: the rotated box of {found.name(index)} has {len(corners)} "
                    "corners. It must have four."
                )
            xs, ys = zip(*corners, strict=True)
            box = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
            if not mask:
                found.rotated.append(index)
                if are_crossed(corners) or not math.isfinite(sum(xs + ys)):
                    found.note("rotated box's corners are no numbers, or out of order", [index])
                    box = None
                else:
                    mask = [[value for corner in corners for value in corner]]

        num_polygons = 0
        if isinstance(mask, Rle):
            found.rles.append((index, mask))
        elif mask:
            for part in mask:
                if type(part) is not type(mask[0]):
                    raise TypeError("its parts are of different kinds")
                if isinstance(part, Rle):
                    found.rles.append((index, part))
                    continue
                length = len(part)
                if length >= 6 and length % 2 == 0:
                    found.vertices += _pack(part)
                    found.vertex_counts.append(length // 2)
                    num_polygons += 1
                elif length:
                    found.note("polygon is not three or more x, y pairs, dropped", [index])
        if keypoints:
            found.keypoints.append((index, _pack(keypoints)))
        if box and len(box) != 4:
            raise InputError(
                f"{found.source}: the box of {found.name(index)} has {len(box)} numbers. "
                "It must be x, y, width, height."
            )
        found.records += _pack_record(
            label,
            *(box or _NO_BOX),
            math.nan if area is None else area,
            math.nan if crowd is None else crowd,
            num_polygons,
        )

    def add_repair(self, repair: str) -> None:
        """List what the reader itself changed or dropped, as "what happened: where"."""
        self._found.repairs.append(repair)

    def mark_incomplete(self, image_id: int | str) -> None:
        """Say that an image shows an object which could not be added, or a region to ignore."""
        self._found.incomplete.add(image_id)

    def mark_prelabelled(self, image_id: int | str) -> None:
        """Say that a model made an image's labels, and that nobody has changed them."""
        self._found.prelabelled.add(image_id)

    def build(self) -> AnnotationTable:
        """Build the validated table, with its images sorted by id.

        A photo with an EXIF quarter turn gets the size, upright or as stored, that its boxes fit.
        """
        if self._found.root is None:
            return self.assemble()
        states_sizes = any(min(size) for size in self._found.sizes)
        return orient(self.assemble(), self.assemble, states_sizes)

    def assemble(self, swapped: Collection[int | str] = ()) -> AnnotationTable:
        """Build the table from the annotations alone, without checking EXIF orientations.

        The images whose ids are in `swapped` get their width and height exchanged.

        Only images that were added without a size are opened.
        """
        return assemble(self._found, swapped)


def _pack(numbers: Sequence[float]) -> bytes:
    """Pack numbers as C doubles, which is the quickest way out of a list of Python floats."""
    try:
        return struct.pack(f"{len(numbers)}d", *numbers)
    except struct.error as error:
        raise TypeError("expected numbers") from error
