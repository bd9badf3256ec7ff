"""Detections and ground truth in the forms that COCO's scorers and result files take.

A scorer sees row + 1 as an image's id, the label as a category's, and annotation ids from 1:
pycocotools reads the id 0 as "unmatched", and hotcoco takes no ids that are text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections

JsonObject = dict[str, Any]
"""A record or a whole document in a scorer's JSON form."""
RECORD_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints", "obb": "obb"}
"""The field of a result record that holds each task's shape."""
_HEAD_SWITCHES = {"segm": "MASK_ON", "keypoints": "KEYPOINT_ON", "obb": "ROTATED_ON"}


class Category(msgspec.Struct):
    """An entry of a COCO file's `categories`."""

    id: int
    name: str


class EvaluatedImage(TypedDict):
    """What COCO's evaluator records of one class in one image."""

    image_id: int
    gtIgnore: list[bool]
    dtScores: list[float]
    dtMatches: list[list[int]]
    dtIgnore: list[list[bool]]


@dataclass(frozen=True, eq=False)
class Results:
    """The N detections of one task in a whole data set."""

    task: str
    rows: NDArray[np.int64]  # [N] each image's row in the annotation table
    labels: NDArray[np.int64]  # [N]
    scores: NDArray[np.float64]  # [N]
    boxes: NDArray[np.float64]  # [N, 4]
    shapes: list[Any]  # [N] the boxes, RLEs, keypoints or corners as a result file holds them

    def for_file(self, dataset: TableDataset) -> list[JsonObject]:
        """The records, with the ids of the data set's own annotation file."""
        image_ids = [dataset.table.image_ids[row] for row in self.rows.tolist()]
        return self._records(image_ids, [dataset.category_ids[n] for n in self.labels.tolist()])

    def for_scorer(self) -> list[JsonObject]:
        """The records, with the ids that `truth_document` gives images and categories."""
        return self._records((self.rows + 1).tolist(), self.labels.tolist())

    def _records(self, image_ids: Sequence[int | str], category_ids: list[int]) -> list[JsonObject]:
        """The detections as the entries of a COCO results file, with these ids."""
        field = RECORD_FIELDS[self.task]
        columns = zip(image_ids, category_ids, self.shapes, self.scores.tolist(), strict=True)
        return [
            {"image_id": image, "category_id": category, field: shape, "score": score}
            for image, category, shape, score in columns
        ]


def collect_results(dataset: TableDataset, detections: Sequence[Detections], task: str) -> Results:
    """One task's detections, without those that are not finite or have no category."""
    rows = np.repeat(dataset.rows, [len(found) for found in detections])
    labels = np.concatenate([found.labels for found in detections])
    scores = np.concatenate([found.scores for found in detections], dtype=np.float64)
    boxes = np.concatenate([found.boxes for found in detections], dtype=np.float64)
    known = [label for label in dataset.category_ids if label <= len(dataset.classes)]
    keep = np.isin(labels, known) & np.isfinite(scores) & np.isfinite(boxes).all(axis=1)

    shapes: list[object] = []
    for row, found in zip(dataset.rows, detections, strict=True):
        if task == "bbox" or not len(found):
            shapes += found.boxes.tolist()
        elif task == "segm" and found.masks is not None:
            size = dataset.table.sizes[row, ::-1].tolist()
            shapes += [{"size": size, "counts": counts} for counts in found.masks]
        elif task == "keypoints" and found.keypoints is not None:
            shapes += found.keypoints.reshape(len(found), -1).tolist()
        elif task == "obb" and found.corners is not None:
            shapes += found.corners.reshape(len(found), -1).tolist()
        else:
            switch = _HEAD_SWITCHES[task]
            raise InputError(
                f"Cannot score {task!r}: the model does not predict it. Set MODEL.{switch} False."
            )
    if task == "obb":
        keep &= np.isfinite(np.reshape(np.array(shapes, np.float64), (-1, 8))).all(axis=1)
    shapes = list(compress(shapes, keep.tolist()))
    return Results(task, rows[keep], labels[keep], scores[keep], boxes[keep], shapes)


def truth_document(dataset: TableDataset, task: str) -> JsonObject:
    """The annotation file that a scorer needs for one task, on the data set's images."""
    table = dataset.table
    rows = np.unique(dataset.rows)
    owners = table.object_rows()
    objects = np.flatnonzero(np.isin(owners, rows))
    sizes = table.sizes.tolist()
    columns = [owners + 1, table.labels, table.boxes, table.areas, table.crowd.astype(np.int64)]
    values = zip(*(column[objects].tolist() for column in columns), strict=True)
    annotations: list[JsonObject] = [
        {
            "id": id,
            "image_id": image,
            "category_id": label,
            "bbox": box,
            "area": area,
            "iscrowd": crowd,
        }
        for id, (image, label, box, area, crowd) in enumerate(values, 1)
    ]
    for index, annotation in zip(objects.tolist(), annotations, strict=True):
        if task == "segm":
            mask = table.segmentation(index, sizes[annotation["image_id"] - 1])
            if not mask:
                # As a crowd, an object without a mask is neither missed nor a false detection.
                x, y, width, height = annotation["bbox"]
                mask = [[x, y, x + width, y, x + width, y + height, x, y + height]]
                annotation["iscrowd"] = 1
            annotation["segmentation"] = mask
        elif task == "keypoints":
            annotation["keypoints"] = table.keypoints[index].ravel().tolist()
            annotation["num_keypoints"] = int((table.keypoints[index, :, 2] > 0).sum())
    return {
        "info": {},
        "images": [
            {"id": row + 1, "width": sizes[row][0], "height": sizes[row][1]}
            for row in rows.tolist()
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(table.classes.names, 1)],
        "annotations": annotations,
    }
