"""The CSV files of `predict`: the objects, their counts, and the images to label next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.finding import RESULT_FILES
from maskrcnn_benchmark.predicting.results import (
    LIMIT_REACHED,
    ImageResult,
    Record,
    area_of,
    read_detections,
)
from maskrcnn_benchmark.utils.spreadsheets import write_csv

TABLES = _OBJECTS, _COUNTS, _TO_LABEL = RESULT_FILES[2:]
_IMAGE = "file_name", "frame", "image_id"
_TOTAL = "total"
_NOISE = 0.05
"""Some models give hundreds of lower scores for any image."""


def doubt(scores: NDArray[np.floating]) -> float:
    """How many detections 0.5 would keep or drop wrongly, if scores were probabilities."""
    return float(np.minimum(scores, 1 - scores)[scores >= _NOISE].sum())


@dataclass(frozen=True, slots=True)
class _Row:
    """What the tables say of one image or frame."""

    image: tuple[object, ...]
    """Its values in the columns `_IMAGE`."""
    counts: Counter[str]
    doubt: float
    is_labelled: bool
    is_cut: bool


class Tables:
    """Keeps a row for each image. The objects are read back from `predictions.json`."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._names = class_names
        self._rows: list[_Row] = []

    def add(self, result: ImageResult, is_labelled: bool) -> None:
        image = result.image
        key = image["file_name"], image.get("frame"), image["id"]
        counts = Counter(record["category_name"] for record in result.detections)
        self._rows.append(_Row(key, counts, result.doubt, is_labelled, LIMIT_REACHED in image))

    def write(self, folder: Path) -> None:
        """Write the tables beside the `predictions.json` in `folder`."""
        marks = [LIMIT_REACHED] if any(row.is_cut for row in self._rows) else []

        def marked(row: _Row, *cells: object) -> list[object]:
            return [*row.image, *cells, *([int(row.is_cut)] if marks else [])]

        write_csv(
            folder / _COUNTS,
            (*_IMAGE, *_class_columns(self._names), _TOTAL, *marks),
            (
                marked(row, *(row.counts[name] for name in self._names), row.counts.total())
                for row in self._rows
            ),
        )
        unlabelled = [row for row in self._rows if not row.is_labelled]
        unlabelled.sort(key=lambda row: (not row.is_cut, -row.doubt))
        write_csv(
            folder / _TO_LABEL,
            (*_IMAGE, "doubt", "detections", *marks),
            (marked(row, round(row.doubt, 3), row.counts.total()) for row in unlabelled),
        )
        write_csv(
            folder / _OBJECTS,
            (*_IMAGE, "class", "score", "x", "y", "width", "height", "area"),
            map(_object, read_detections(folder)),
        )


def _class_columns(names: Sequence[str]) -> list[str]:
    """The headings of the classes. One that is named like another column gets " (class)"."""
    taken = {*_IMAGE, _TOTAL, LIMIT_REACHED}
    own = {name.casefold() for name in names}
    columns = []
    for name in names:
        column = name
        while column.casefold() in taken or (column != name and column.casefold() in own):
            column += " (class)"
        columns.append(column)
    return columns


def _object(record: Record) -> list[object]:
    box = [round(side, 2) for side in record["bbox"]]
    score = round(record["score"], 4)
    return [*map(record.get, _IMAGE), record["category_name"], score, *box, area_of(record)]
