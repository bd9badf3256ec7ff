"""COCO's AP on resampled images, from detections that are matched only once.

An image that is drawn twice counts twice, which hotcoco's own bootstrap does not do.

Shapes: I rows of the table, S samples, T IoU thresholds, N detections of a class.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.evaluation.coco import coco_evaluator
from maskrcnn_benchmark.evaluation.coco_format import Results
from maskrcnn_benchmark.reporting.mistakes import RECALLS
from maskrcnn_benchmark.utils.memory import collection_paused

SAMPLES = 1000
_MOST_CELLS = 2_000_000


class Matches:
    """One task's detections in a data set, each known to be correct, false or ignored."""

    def __init__(self, dataset: TableDataset, results: Results, max_detections: int) -> None:
        evaluator = coco_evaluator(dataset, results, "hotcoco", max_detections)
        evaluator.params.areaRng = evaluator.params.areaRng[:1]  # Objects of any size.
        evaluator.evaluate()
        by_label = defaultdict(list)
        with collection_paused():
            for image in filter(None, evaluator.evalImgs):
                by_label[image["category_id"]].append(image)
            self._classes = [_Class(images) for images in by_label.values()]

    def average_precision(self, rows: NDArray[np.int64], counts: NDArray[Any]) -> NDArray[Any]:
        """The AP [S] when each of the table's `rows` counts as often as `counts` [S, rows] says.

        It is NaN for a sample without objects.
        """
        total, classes = np.zeros((2, len(counts)))
        padded = np.pad(counts.astype(np.float64), ((0, 0), (0, 1)))  # Other rows count 0 times.
        columns = defaultdict(lambda: len(rows), zip(rows.tolist(), range(len(rows))))
        for one in self._classes:
            own = [columns[row] for row in one.rows]
            step = max(_MOST_CELLS // max(len(one.images), len(own)), 1)
            for start in range(0, len(counts), step):
                weights = padded[start : start + step][:, own]
                objects = weights @ one.objects
                total[start : start + step] += one.average_precision(weights, objects)
                classes[start : start + step] += objects > 0
        return np.divide(total, classes, np.full(len(counts), np.nan), where=classes > 0)


class _Class:
    """The detections of one class in all images, the best first."""

    def __init__(self, images: list[dict[str, Any]]) -> None:
        images = sorted(images, key=lambda image: image["image_id"])
        self.rows = [image["image_id"] - 1 for image in images]
        self.objects = np.array([image["gtIgnore"].count(False) for image in images], np.float64)
        scores = np.concatenate([image["dtScores"] for image in images])
        order = np.argsort(-scores, kind="stable")
        counts = [len(image["dtScores"]) for image in images]
        self.images = np.repeat(np.arange(len(images)), counts)[order]  # [N] places in `rows`
        matched, self.ignored = (
            np.hstack([np.array(image[name], bool) for image in images])[:, order]
            for name in ("dtMatches", "dtIgnore")
        )
        self.correct = matched & ~self.ignored  # [T, N]

    def average_precision(self, weights: NDArray[Any], objects: NDArray[Any]) -> NDArray[Any]:
        """[S] from the weights of `rows` and the objects [S] in them. Without objects it is 0."""
        weights = weights[:, self.images]
        ranks, total = weights.cumsum(axis=1), np.zeros(len(weights))
        for correct, ignored in zip(self.correct, self.ignored, strict=True):
            # Precision rises only at correct detections, so no other is looked at.
            places, skipped = np.flatnonzero(correct), np.flatnonzero(ignored)
            hits = weights[:, places].cumsum(axis=1)
            uncounted = np.pad(weights[:, skipped].cumsum(axis=1), ((0, 0), (1, 0)))
            counted = ranks[:, places] - uncounted[:, np.searchsorted(skipped, places)]
            best = np.maximum.accumulate((hits / counted.clip(1))[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(RECALLS, hits / objects.clip(1)[:, None], "right")
            total += (best * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
        return total / (len(self.correct) * len(RECALLS))


def resampled(images: int) -> NDArray[np.int64]:
    """How often each image is drawn, [1 + SAMPLES, images]. In the first row, each is once."""
    counts = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), SAMPLES)
    return np.vstack([np.ones(images, np.int64), counts])
