"""Average recall of class-agnostic proposals."""

from collections.abc import Sequence

import hotcoco
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.evaluation.detections import Detections

_LIMITS = (100, 1000)
"""How many of an image's best proposals count."""
_AREAS = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}
_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def proposal_recall(dataset: TableDataset, proposals: Sequence[Detections]) -> dict[str, float]:
    """Recall of the objects that are not crowds, averaged over IoU thresholds from 0.5 to 0.95."""
    table = dataset.table
    ious_of: dict[str, list[float]] = {f"AR{size}@{n}": [] for n in _LIMITS for size in _AREAS}
    for row, found in zip(dataset.rows, proposals, strict=True):
        span = table.objects(row)
        is_single = ~table.crowd[span]
        boxes = table.boxes[span][is_single]
        areas = table.areas[span][is_single]
        best = found.boxes[np.argsort(-found.scores, kind="stable")[: max(_LIMITS)]]
        iou = np.zeros((len(best), len(boxes)))
        if iou.size:
            iou = np.nan_to_num(hotcoco.mask.bbox_iou(best, boxes, [False] * len(boxes)))
        for size, (low, high) in _AREAS.items():
            columns = np.flatnonzero((low <= areas) & (areas <= high))
            for limit in _LIMITS:
                ious_of[f"AR{size}@{limit}"] += _matched_ious(iou[:limit, columns])
    return {
        name: float((np.array(ious)[:, None] >= _THRESHOLDS).mean()) if ious else -1.0
        for name, ious in ious_of.items()
    }


def _matched_ious(iou: NDArray[np.float64]) -> list[float]:
    """Each object's IoU after greedy one-to-one matching. This overwrites `iou` [R, G]."""
    matched = [0.0] * iou.shape[1]
    for _ in range(min(iou.shape)):
        proposal, target = divmod(int(iou.argmax()), iou.shape[1])
        matched[target] = iou[proposal, target]
        iou[proposal] = -1
        iou[:, target] = -1
    return matched
