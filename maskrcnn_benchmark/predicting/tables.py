"""The CSV files of `predict`: the objects, their counts, and the images to label next."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import hotcoco
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.finding import RESULT_FILES
from maskrcnn_benchmark.predicting.output_folder import OutputFolder
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.result_files import Record, read_detections
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.spreadsheets import write_csv

_OBJECTS, _COUNTS, _TO_LABEL = RESULT_FILES[2:]
_IMAGE = "file_name", "frame", "image_id"
_NOISE = 0.05
"""Some models give hundreds of lower scores for any image."""


def doubt(scores: NDArray[np.floating]) -> float:
    """How many detections 0.5 would keep or drop wrongly, if scores were probabilities."""
    return float(np.minimum(scores, 1 - scores)[scores >= _NOISE].sum())


class Tables:
    """Keeps a row for each image. The objects are read back from `predictions.json`."""

    def __init__(self, folder: OutputFolder, classes: Classes) -> None:
        self._folder, self._names = folder, classes.names
        self._images: list[tuple[tuple[Any, ...], Counter[str], float | None]] = []

    def add(self, image: Record, found: Prediction, scores: NDArray[np.floating] | None) -> None:
        """`scores` include those below the threshold. They are None if the image has labels."""
        key = image["file_name"], image.get("frame"), image["id"]
        self._images.append(
            (key, Counter(found.class_names), None if scores is None else doubt(scores))
        )

    @contextmanager
    def writing(self) -> Iterator[Self]:
        """The files are written after the block, which must have finished the JSON files."""
        try:
            yield self
        except BaseException:
            with suppress(OSError):  # The first error is the one to report.
                self._write()
            raise
        self._write()

    def _write(self) -> None:
        if not self._images:
            return
        # Earlier tables go first, so that none contradicts the JSON files if the disk is full.
        self._folder.refuse_foreign(paths := [self._folder.path / n for n in RESULT_FILES[2:]])
        for path in paths:
            path.unlink(missing_ok=True)
        counts = (
            (*key, *(own[n] for n in self._names), own.total()) for key, own, _ in self._images
        )
        self._save(_COUNTS, (*_IMAGE, *self._names, "total"), counts)
        unlabelled = [(key, value, own) for key, own, value in self._images if value is not None]
        unlabelled.sort(key=lambda row: -row[1])
        ranked = ((*key, round(value, 3), own.total()) for key, value, own in unlabelled)
        self._save(_TO_LABEL, (*_IMAGE, "doubt", "detections"), ranked)
        columns = "class", "score", "x", "y", "width", "height", "area"
        self._save(_OBJECTS, (*_IMAGE, *columns), map(_object, read_detections(self._folder)))

    def _save(self, name: str, header: tuple[str, ...], rows: Iterable[Iterable[object]]) -> None:
        target = self._folder.path / name
        write_csv(draft := self._folder.draft(target), header, rows)
        self._folder.publish(draft, target)


def _object(record: Record) -> tuple[Any, ...]:
    box, mask = record["bbox"], record.get("segmentation")
    area = int(hotcoco.mask.area(mask)) if mask else round(box[2] * box[3], 2)
    score, sides = round(record["score"], 4), (round(side, 2) for side in box)
    return *map(record.get, _IMAGE), record["category_name"], score, *sides, area
