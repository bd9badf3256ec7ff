"""The CSV files of `predict`: the objects, their counts, and the images to label next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.finding import RESULT_FILES
from maskrcnn_benchmark.predicting.measurements import Measurements, columns_for
from maskrcnn_benchmark.predicting.results import (
    LIMIT_REACHED,
    TRACK_ID,
    ImageResult,
    Record,
    area_of,
    read_detections,
)
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes
from maskrcnn_benchmark.utils.spreadsheets import write_csv

_OBJECTS, _COUNTS, _TO_LABEL = RESULT_FILES[2:]
_IMAGE_COLUMNS = ("file_name", "frame", "image_id")
_ROTATED_COLUMNS = ("obb_x", "obb_y", "obb_width", "obb_height", "obb_angle")
_TOTAL = "total"
_TIME = "time"
_NOISE_SCORE = 0.05
"""Lower scores add no doubt, since some models give hundreds of them for any image."""


def doubt(scores: NDArray[np.floating]) -> float:
    """Measure how unsure the model is of an image, to rank images for labelling.

    The value is the number of detections that a threshold of 0.5 would keep or drop wrongly, if
    scores were probabilities.
    """
    return float(np.minimum(scores, 1 - scores)[scores >= _NOISE_SCORE].sum())


@dataclass(frozen=True, slots=True)
class _Row:
    """What the tables say of one image or frame."""

    image: tuple[object, ...]
    """The cells of the `_IMAGE_COLUMNS`."""
    time: float | None
    counts: Counter[str]
    doubt: float
    is_labelled: bool
    is_cut: bool
    measurements: Measurements


class Tables:
    """Collects a row for each image, and then writes the three CSV files.

    Of the objects, only the measurements stay in memory. The rest is in `predictions.json`.
    """

    def __init__(self, class_names: Sequence[str], has_tracks: bool = False) -> None:
        self._names = class_names
        self._rows: list[_Row] = []
        self._has_rotated_boxes = False
        self._has_times = False
        self._has_tracks = has_tracks

    def add(self, result: ImageResult, measurements: Measurements, is_labelled: bool) -> None:
        """Add an image's row. One that `is_labelled` is not suggested for labelling."""
        image = result.image
        row = _Row(
            image=(image["file_name"], image.get("frame"), image["id"]),
            time=image.get(_TIME),
            counts=Counter(record["category_name"] for record in result.detections),
            doubt=result.doubt,
            is_labelled=is_labelled,
            is_cut=LIMIT_REACHED in image,
            measurements=measurements,
        )
        self._rows.append(row)
        self._has_times |= _TIME in image
        self._has_rotated_boxes |= any("obb" in record for record in result.detections)

    def write(self, folder: Path) -> None:
        """Write the tables beside the `predictions.json` in `folder`."""
        last_columns = []
        if any(row.is_cut for row in self._rows):
            last_columns.append(LIMIT_REACHED)
        if self._has_times:
            last_columns.append(_TIME)

        def cells(row: _Row, values: Sequence[object]) -> list[object]:
            """Return a whole line: the image's columns, the `values`, and the last columns."""
            last = {LIMIT_REACHED: int(row.is_cut), _TIME: row.time}
            return [*row.image, *values, *(last[column] for column in last_columns)]

        def class_counts(row: _Row) -> list[int]:
            """The row's count of each class, in the order of the table's columns."""
            return [row.counts[name] for name in self._names]

        write_csv(
            folder / _COUNTS,
            (*_IMAGE_COLUMNS, *_class_columns(self._names, last_columns), _TOTAL, *last_columns),
            (cells(row, [*class_counts(row), row.counts.total()]) for row in self._rows),
        )
        unlabelled = [row for row in self._rows if not row.is_labelled]
        unlabelled.sort(key=lambda row: (not row.is_cut, -row.doubt))
        write_csv(
            folder / _TO_LABEL,
            (*_IMAGE_COLUMNS, "doubt", "detections", *last_columns),
            (cells(row, [round(row.doubt, 3), row.counts.total()]) for row in unlabelled),
        )
        self._write_objects(folder)

    def _write_objects(self, folder: Path) -> None:
        """Write the table of objects: each record of `predictions.json`, and its measurements."""
        columns = columns_for([row.measurements for row in self._rows])
        measured = (cells for row in self._rows for cells in row.measurements.cells(columns))
        objects = zip(read_detections(folder), measured, strict=True)
        own_columns = [*_IMAGE_COLUMNS, "class", "score", "x", "y", "width", "height", "area"]
        if self._has_rotated_boxes:
            own_columns += _ROTATED_COLUMNS
        last_columns = [_TIME] if self._has_times else []
        if self._has_tracks:
            last_columns.append(TRACK_ID)
        write_csv(
            folder / _OBJECTS,
            (*own_columns, *columns, *last_columns),
            (
                [*_object_cells(record), *cells, *map(record.get, last_columns)]
                for record, cells in objects
            ),
        )


def _class_columns(names: Sequence[str], last_columns: Sequence[str]) -> list[str]:
    """Return the classes' headings. A class that is named like another column gets " (class)"."""
    reserved = {*_IMAGE_COLUMNS, _TOTAL, LIMIT_REACHED, *last_columns}
    class_names = {name.casefold() for name in names}
    columns = []
    for name in names:
        column = name
        while column.casefold() in reserved or (
            column != name and column.casefold() in class_names
        ):
            column += " (class)"
        columns.append(column)
    return columns


def _object_cells(record: Record) -> list[object]:
    """Return a detection's line in the table of objects."""
    image = [record.get(column) for column in _IMAGE_COLUMNS]
    box = [round(side, 2) for side in record["bbox"]]
    score = round(record["score"], 4)
    return [*image, record["category_name"], score, *box, area_of(record), *_rotated_cells(record)]


def _rotated_cells(record: Record) -> list[float]:
    """Return a detection's cells under `_ROTATED_COLUMNS`, or none if it has no rotated box."""
    if "obb" not in record:
        return []
    corners = torch.tensor(record["obb"], dtype=torch.float64).view(1, 4, 2)
    (numbers,) = RotatedBoxes(corners, (0, 0)).parameters().tolist()
    return [round(number, 2) for number in numbers]
