"""What a detector gets wrong, judged by its boxes at an IoU of 0.5.

Shapes: R detections and G objects of one image, Q recall points.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import PascalVOCDataset, TableDataset
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import USUAL_THRESHOLD
from maskrcnn_benchmark.reporting.overlaps import one_to_one, overlapping

RECALLS = np.linspace(0, 1, 101)
NOTHING = 0
"""The background's label: predicted for a missed object, and true for a false detection."""

_MIN_IOU, _NEAR_IOU = 0.5, 0.1
_FALSE, _IGNORED = -1, -2
_LEAST_OBJECTS = 20
"""A class with fewer says too little about a threshold of its own."""


@dataclass(frozen=True)
class Tally:
    correct: int
    false: int
    missed: int

    @property
    def precision(self) -> float:
        return self.correct / max(self.correct + self.false, 1)

    @property
    def recall(self) -> float:
        return self.correct / max(self.correct + self.missed, 1)

    @property
    def f1(self) -> float:
        return 2 * self.correct / max(2 * self.correct + self.false + self.missed, 1)


@dataclass
class Analysis:
    threshold: float
    """The score with the best F1. The counts below are of the detections that reach it."""
    by_threshold: dict[float, Tally]
    precisions: dict[int, NDArray[np.float64]]
    """Label -> the best precision at or beyond each of `RECALLS` [Q], over all detections."""
    images: dict[int, Tally] = field(default_factory=dict)
    """The counts of each image, by its row in the annotation table."""
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """(true label, predicted label) -> count. Each object and each detection is in it once."""
    kinds: Counter[str] = field(default_factory=Counter)
    """`class`, `box`, `duplicate` and `background` count detections, `missed` counts objects."""
    class_thresholds: dict[int, float] = field(default_factory=dict)
    """Label -> the score with that class's best F1, for the classes with enough objects."""

    def of_classes(self) -> dict[int, Tally]:
        objects, detections = Counter[int](), Counter[int]()
        for (true, predicted), count in self.confusion.items():
            objects[true] += count
            detections[predicted] += count
        correct = {n: self.confusion[n, n] for n in sorted({*objects, *detections} - {NOTHING})}
        return {n: Tally(c, detections[n] - c, objects[n] - c) for n, c in correct.items()}


class _Matches:
    """One image's detections, best first. Each takes the free object that it overlaps most."""

    def __init__(self, dataset: TableDataset, row: int, found: Detections) -> None:
        table, span = dataset.table, dataset.table.objects(row)
        order, crowd = np.argsort(-found.scores, kind="stable"), table.crowd[span]
        # Any box within a crowd is on it, but VOC's difficult objects are single ones.
        regions = crowd & (not isinstance(dataset, PascalVOCDataset))
        pairs = overlapping(found.boxes[order], table.boxes[span], _NEAR_IOU, regions)
        pairs = pairs.where(np.lexsort((-pairs.iou, pairs.first)))
        labels, on_crowd = found.labels[order], crowd[pairs.second]
        hits = (pairs.iou >= _MIN_IOU) & (labels[pairs.first] == table.labels[span][pairs.second])
        pairs = pairs._replace(second=(~crowd).cumsum()[pairs.second] - 1)
        taken, targets = one_to_one(pairs.where(hits & ~on_crowd)), np.full(len(order), _FALSE)
        targets[pairs.first[hits & on_crowd]] = _IGNORED
        targets[taken.first] = taken.second
        counted = targets != _IGNORED
        self.scores, self.labels = found.scores[order][counted], labels[counted]  # [R]
        self.targets = targets[counted]  # [R] the object, or _FALSE
        self.truth = table.labels[span][~crowd]  # [G]
        pairs = pairs.where(counted[pairs.first] & ~on_crowd)
        self.pairs = pairs._replace(first=counted.cumsum()[pairs.first] - 1)
        """The objects near each detection, the nearest first."""

    def count(self, analysis: Analysis) -> Tally:
        """Add to the confusion matrix and the kinds of error."""
        targets = self.targets[self.scores >= analysis.threshold]
        taken_for = np.full(len(self.truth), NOTHING)
        taken_for[targets[targets >= 0]] = self.truth[targets[targets >= 0]]
        correct = int((targets >= 0).sum())
        explained = taken_for != NOTHING
        starts = np.searchsorted(self.pairs.first, np.arange(len(targets) + 1))
        for index in np.flatnonzero(targets == _FALSE):
            label, span = int(self.labels[index]), slice(starts[index], starts[index + 1])
            near, is_on = self.pairs.second[span], self.pairs.iou[span] >= _MIN_IOU
            is_own = self.truth[near] == label
            if (is_on & is_own).any():
                kind = "duplicate"
            elif is_on.any():
                kind = "class"
            elif is_own.any():
                kind, explained[near[is_own][0]] = "box", True
            else:
                kind = "background"
            analysis.kinds[kind] += 1
            free = near[is_on & (taken_for[near] == NOTHING)]
            if kind == "class" and len(free):
                taken_for[free[0]], explained[free[0]] = label, True
            else:
                analysis.confusion[NOTHING, label] += 1
        analysis.kinds["missed"] += int((~explained).sum())
        analysis.confusion.update(zip(self.truth.tolist(), taken_for.tolist(), strict=True))
        return Tally(correct, len(targets) - correct, len(self.truth) - correct)


def analyse(dataset: TableDataset, detections: Mapping[int, Detections]) -> Analysis:
    """Find the mistakes in one or more images. `detections` maps their table rows to results."""
    images = {row: _Matches(dataset, row, found) for row, found in detections.items()}
    columns = ((m.scores, m.labels, m.targets >= 0, m.truth) for m in images.values())
    scores, labels, correct, truth = map(np.concatenate, zip(*columns, strict=True))

    by_threshold = _tallies(scores, correct, len(truth))
    threshold = _best_threshold(by_threshold, USUAL_THRESHOLD)
    class_thresholds = {
        label: _best_threshold(
            _tallies(scores[labels == label], correct[labels == label], objects), threshold
        )
        for label, objects in Counter(truth.tolist()).items()
        if objects >= _LEAST_OBJECTS
    }

    order = np.argsort(-scores, kind="stable")
    labels, correct = labels[order], correct[order]
    precisions = {
        label: _precision_curve(correct[labels == label], objects)
        for label, objects in sorted(Counter(truth.tolist()).items())
    }
    analysis = Analysis(threshold, by_threshold, precisions, class_thresholds=class_thresholds)
    analysis.images = {row: matches.count(analysis) for row, matches in images.items()}
    return analysis


def _tallies(
    scores: NDArray[np.floating], correct: NDArray[np.bool_], objects: int
) -> dict[float, Tally]:
    by_threshold = {}
    for threshold in (percent / 100 for percent in range(1, 100)):
        kept = correct[scores >= threshold]
        hits = int(kept.sum())
        by_threshold[threshold] = Tally(hits, len(kept) - hits, objects - hits)
    return by_threshold


def _best_threshold(by_threshold: dict[float, Tally], otherwise: float) -> float:
    """The middle of equally good thresholds is the safest on new images."""
    best = max(tally.f1 for tally in by_threshold.values())
    equals = [threshold for threshold, tally in by_threshold.items() if tally.f1 == best]
    return equals[len(equals) // 2] if best else otherwise


def _precision_curve(correct: NDArray[np.bool_], objects: int) -> NDArray[np.float64]:
    hits = correct.cumsum()
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
    return np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(hits / objects, RECALLS)]
