"""COCO's AP on resampled images, from detections that are matched only once.

An image that is drawn twice counts twice, which hotcoco's class_columns bootstrap does not do.

Shapes: I rows of the table, S samples, T IoU thresholds, N detections of a class.
"""

from collections import defaultdict
from typing import cast

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.evaluation.coco import coco_evaluator
from maskrcnn_benchmark.evaluation.coco_format import EvaluatedImage, Results
from maskrcnn_benchmark.evaluation.rotated import match_rotated
from maskrcnn_benchmark.reporting.mistakes import RECALLS
from maskrcnn_benchmark.utils.memory import collection_paused

SAMPLES = 1000
_MOST_CELLS = 2_000_000

Floats = NDArray[np.float64]


class Matches:
    """One task's detections in a data set, each known to be correct, false or ignored."""

    def __init__(self, dataset: TableDataset, results: Results, max_detections: int) -> None:
        match = match_rotated if results.task == "obb" else _match_by_coco
        with collection_paused():
            by_label = match(dataset, results, max_detections)
            self._classes = [_ClassMatches(images) for images in by_label.values()]

    def average_precision(self, rows: NDArray[np.int64], counts: NDArray[np.number]) -> Floats:
        """The AP [S] when each of the table's `rows` counts as often as `counts` [S, rows] says.

        It is NaN for a sample without objects.
        """
        total, classes = np.zeros((2, len(counts)))
        padded = np.pad(counts.astype(np.float64), ((0, 0), (0, 1)))  # Other rows count 0 times.
        columns = defaultdict(lambda: len(rows), zip(rows.tolist(), range(len(rows))))
        for matches in self._classes:
            class_columns = [columns[row] for row in matches.rows]
            step = max(_MOST_CELLS // max(len(matches.images), len(class_columns)), 1)
            for start in range(0, len(counts), step):
                weights = padded[start : start + step][:, class_columns]
                objects = weights @ matches.objects
                total[start : start + step] += matches.average_precision(weights, objects)
                classes[start : start + step] += objects > 0
        return np.divide(total, classes, np.full(len(counts), np.nan), where=classes > 0)


def _match_by_coco(
    dataset: TableDataset, results: Results, max_detections: int
) -> dict[int, list[EvaluatedImage]]:
    """Each label's images, as COCO's evaluator has matched them."""
    evaluator = coco_evaluator(dataset, results, "hotcoco", max_detections)
    evaluator.params.areaRng = evaluator.params.areaRng[:1]  # Objects of any size.
    evaluator.evaluate()
    by_label = defaultdict(list)
    for image in filter(None, evaluator.evalImgs):
        by_label[image["category_id"]].append(cast(EvaluatedImage, image))
    return by_label


class _ClassMatches:
    """The detections of one class in all images, the best first."""

    def __init__(self, images: list[EvaluatedImage]) -> None:
        images = sorted(images, key=lambda image: image["image_id"])
        self.rows = [image["image_id"] - 1 for image in images]
        self.objects = np.array([image["gtIgnore"].count(False) for image in images], np.float64)
        scores = np.concatenate([image["dtScores"] for image in images])
        order = np.argsort(-scores, kind="stable")
        counts = [len(image["dtScores"]) for image in images]
        self.images = np.repeat(np.arange(len(images)), counts)[order]  # [N] places in `rows`
        matched = np.hstack([np.array(image["dtMatches"], bool) for image in images])[:, order]
        self.ignored = np.hstack([np.array(image["dtIgnore"], bool) for image in images])[:, order]
        self.correct = matched & ~self.ignored  # [T, N]

    def average_precision(self, weights: Floats, objects: Floats) -> Floats:
        """The class's AP in each sample, [S]. It is 0 in a sample without objects.

        `weights` [S, rows] says how often each image counts, and `objects` [S] how many objects
        that makes.
        """
        weights = weights[:, self.images]
        ranks = weights.cumsum(axis=1)
        total = np.zeros(len(weights))
        for correct, ignored in zip(self.correct, self.ignored, strict=True):
            # Precision rises only at correct detections, so no other is looked at.
            places = np.flatnonzero(correct)
            skipped = np.flatnonzero(ignored)
            hits = weights[:, places].cumsum(axis=1)
            uncounted = np.pad(weights[:, skipped].cumsum(axis=1), ((0, 0), (1, 0)))
            counted = ranks[:, places] - uncounted[:, np.searchsorted(skipped, places)]
            best = np.maximum.accumulate((hits / counted.clip(1))[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(RECALLS, hits / objects.clip(1)[:, None], "right")
            total += (best * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
        return total / (len(self.correct) * len(RECALLS))


def resampled(images: int) -> NDArray[np.int64]:
    """How often each bootstrap sample draws each image, [1 + SAMPLES, images].

    The first row is the set itself, which has each image once.
    """
    counts = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), SAMPLES)
    return np.vstack([np.ones(images, np.int64), counts])
