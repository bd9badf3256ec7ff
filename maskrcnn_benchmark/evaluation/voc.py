"""Pascal VOC 2007's average precision: eleven recall points, at an IoU of 0.5."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import hotcoco
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.config.limits import COCO_LIMIT
from maskrcnn_benchmark.data.datasets import PascalVOCDataset
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import OWN_AP, PER_CLASS, Scores, format_metrics
from maskrcnn_benchmark.evaluation.scoring import PROPOSALS, score
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.files import atomic_write

_MIN_IOU = 0.5
_RECALLS = np.linspace(0, 1, 11)

logger = logging.getLogger(__name__)


@score.register(PascalVOCDataset)
def score_voc(
    dataset: PascalVOCDataset,
    detections: Sequence[Detections],
    iou_types: Sequence[str],
    output_folder: str | os.PathLike[str] | None = None,
    scorer: str = "hotcoco",
    max_detections: int = COCO_LIMIT,
    may_count_all: bool = False,
) -> Scores:
    """Add VOC's `mAP` to COCO's metrics. It comes first unless the data was given by a path.

    `evaluate` returns `map`, and `ap` by label (NaN if no objects).
    """
    tasks = iou_types
    if PROPOSALS not in iou_types:
        tasks = ["bbox", *(t for t in iou_types if t != "bbox" and dataset.has_truth(t))]
    by_coco_rules = score.dispatch(object)
    coco = by_coco_rules(
        dataset, detections, tasks, output_folder, scorer, max_detections, may_count_all
    )
    if PROPOSALS in iou_types:
        return coco
    if others := [task for task in iou_types if task not in tasks]:
        logger.warning("These VOC annotations hold boxes only. Not scored: %s", ", ".join(others))

    precisions = _average_precisions(dataset, detections)
    by_name = dict(zip(dataset.table.classes.names, precisions[1:].tolist(), strict=True))
    known = {PER_CLASS + name: value for name, value in by_name.items() if not np.isnan(value)}
    mean = float(np.nanmean(precisions)) if known else float("nan")
    voc = {OWN_AP: mean if known else -1.0}
    if known:
        logger.info("%s", format_metrics("bbox, VOC's 11-point AP at IoU 0.5", voc | known))
    if output_folder:
        lines = [f"mAP: {mean:.4f}\n", *(f"{n:<16}: {ap:.4f}\n" for n, ap in by_name.items())]
        with atomic_write(Path(output_folder, run_files.VOC_SCORES)) as file:
            file.write("".join(lines).encode())
    boxes = coco.metrics["bbox"]
    boxes = boxes | voc if os.path.isabs(dataset.image_set) else voc | boxes
    return Scores(coco.metrics | {"bbox": boxes}, lambda: {"ap": precisions, "map": mean})


def _average_precisions(
    dataset: PascalVOCDataset, detections: Sequence[Detections]
) -> NDArray[np.float64]:
    """VOC's 11-point AP, indexed by label. It is NaN for the background and unused classes."""
    table = dataset.table
    object_counts = np.zeros(len(table.classes) + 1, np.int64)
    outcomes = []
    for row, found in zip(dataset.rows, detections, strict=True):
        span = table.objects(row)
        object_counts += np.bincount(
            table.labels[span][~table.crowd[span]], minlength=len(object_counts)
        )
        outcomes.append(_match(table, span, found, len(dataset.classes)))
    labels, scores, correct = map(np.concatenate, zip(*outcomes, strict=True))

    precisions = np.full(len(object_counts), np.nan)
    for label in np.flatnonzero(object_counts):
        of_label = labels == label
        hits = correct[of_label][np.argsort(-scores[of_label], kind="stable")].cumsum()
        precision = hits / np.arange(1, len(hits) + 1)
        recall = hits / object_counts[label]
        precisions[label] = np.mean([precision[recall >= r].max(initial=0) for r in _RECALLS])
    return precisions


def _match(
    table: AnnotationTable, span: slice, found: Detections, num_classes: int
) -> tuple[NDArray[np.int64], NDArray[np.floating], NDArray[np.bool_]]:
    """The label, score and correctness of each detection that counts in one image.

    A detection goes to the object of its class that it overlaps most, even if that is taken.
    """
    usable = np.isfinite(found.scores) & np.isfinite(found.boxes).all(axis=1)
    order = np.flatnonzero(usable & (found.labels <= num_classes))
    order = order[np.argsort(-found.scores[order], kind="stable")]
    labels = found.labels[order]
    truth = table.boxes[span]
    correct = np.zeros(len(order), bool)
    is_counted = np.ones(len(order), bool)  # One that lies on a difficult object is not.
    if len(order) and len(truth):
        boxes = found.boxes[order].astype(np.float64)
        iou = np.nan_to_num(hotcoco.mask.bbox_iou(boxes, truth, [False] * len(truth)))
        iou[labels[:, None] != table.labels[span]] = 0
        matched = np.flatnonzero(iou.max(axis=1) >= _MIN_IOU)
        targets = iou[matched].argmax(axis=1)
        correct[matched[np.unique(targets, return_index=True)[1]]] = True
        is_counted[matched] = ~table.crowd[span][targets]
    return labels[is_counted], found.scores[order][is_counted], correct[is_counted]
