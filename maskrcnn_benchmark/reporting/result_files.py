"""Read the COCO result files that scoring wrote back into detections."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections


class _Record(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    score: float


class _Box(_Record, gc=False):
    bbox: tuple[float, float, float, float]


class _Shape(_Record, gc=False):
    """A record's mask or keypoints, which stay encoded since most are never drawn."""

    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()


class _Rle(msgspec.Struct):
    counts: str


class ResultFiles:
    """`bbox.json` in `folder`, with `segm.json` and `keypoints.json` if `tasks` has them."""

    def __init__(self, folder: Path, dataset: TableDataset, tasks: Iterable[str] = ()) -> None:
        self._folder, self._ids = folder, dataset.table.image_ids
        self._labels = {id: label for label, id in dataset.category_ids.items()}
        self._boxes = self._read("bbox", _Box)
        self._tasks = [task for task in tasks if task in ("segm", "keypoints")]
        categories = {box.category_id for boxes in self._boxes.values() for box in boxes}
        if self._boxes.keys() - set(self._ids) or categories - self._labels.keys():
            raise InputError(
                f"{folder / 'bbox.json'} has images or classes that {dataset.table.source} lacks. "
                "Run `maskrcnn test` to detect on the data as it is now."
            )

    def boxes(self, row: int) -> Detections:
        """The boxes, scores and labels of the image in the table's `row`."""
        records = self._boxes.get(self._ids[row], [])
        return Detections(
            np.array([record.bbox for record in records], np.float64).reshape(-1, 4),
            np.array([record.score for record in records], np.float64),
            np.array([self._labels[record.category_id] for record in records], np.int64),
        )

    def whole(self, row: int) -> Detections:
        """The detections of the image in `row`, with their masks and keypoints."""
        found = self.boxes(row)
        masks = keypoints = None
        for task, images in self._shapes.items():
            records = images.get(self._ids[row], [])
            if [record.score for record in records] != found.scores.tolist():
                raise InputError(
                    f"{self._folder / task}.json and bbox.json hold different detections. "
                    "Run `maskrcnn test` to write both again."
                )
            if task == "segm":
                masks = [msgspec.json.decode(r.segmentation, type=_Rle).counts for r in records]
            elif records:
                points = [msgspec.json.decode(record.keypoints) for record in records]
                keypoints = np.array(points, np.float32).reshape(len(records), -1, 3)
        return Detections(found.boxes, found.scores, found.labels, masks, keypoints)

    @cached_property
    def _shapes(self) -> dict[str, dict[int | str, list[Any]]]:
        return {task: self._read(task, _Shape) for task in self._tasks}

    def _read(self, task: str, kind: Any) -> dict[int | str, list[Any]]:
        path = self._folder / f"{task}.json"
        try:
            records = msgspec.json.decode(path.read_bytes(), type=list[kind])
        except (OSError, msgspec.DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"Cannot read the detections in {path}: {cause}.") from error
        images = defaultdict(list)
        for record in records:
            images[record.image_id].append(record)
        return images
