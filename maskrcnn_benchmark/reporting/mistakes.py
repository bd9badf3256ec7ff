"""What a detector gets wrong, judged by its boxes, rotated if they are, at an IoU of 0.5.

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
from maskrcnn_benchmark.reporting.overlaps import (
    are_rotated,
    detected_boxes,
    labelled_boxes,
    one_to_one,
    overlapping,
)

RECALLS = np.linspace(0, 1, 101)
NOTHING = 0
"""The background's label: predicted for a missed object, and true for a false detection."""

_MIN_IOU = 0.5
_NEAR_IOU = 0.1
# These stand in for the index of the object that a detection is matched to.
_FALSE = -1
_IGNORED = -2
_LEAST_OBJECTS = 20
"""A class with fewer says too little about a threshold of its own."""


@dataclass(frozen=True)
class Tally:
    """The numbers of correct detections, false detections and missed objects."""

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
    """A detector's mistakes on a data set, by threshold, class, image and kind."""

    threshold: float
    """The score with the best F1. The counts below are of the detections that reach it."""
    by_threshold: dict[float, Tally]
    precisions: dict[int, NDArray[np.float64]]
    """Label -> the best precision at or beyond each of `RECALLS` [Q], over all detections."""
    is_rotated: bool = False
    """Whether rotated boxes were compared, and not upright ones."""
    images: dict[int, Tally] = field(default_factory=dict)
    """The counts of each image, by its row in the annotation table."""
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """(true label, predicted label) -> count. Each object and each detection is in it once."""
    kinds: Counter[str] = field(default_factory=Counter)
    """`class`, `box`, `duplicate` and `background` count detections, `missed` counts objects."""
    class_thresholds: dict[int, float] = field(default_factory=dict)
    """Label -> the score with that class's best F1, for the classes with enough objects."""

    def of_classes(self) -> dict[int, Tally]:
        """The counts of each class at the chosen threshold, by label."""
        objects = Counter[int]()
        detections = Counter[int]()
        for (true, predicted), count in self.confusion.items():
            objects[true] += count
            detections[predicted] += count
        tallies = {}
        for label in sorted({*objects, *detections} - {NOTHING}):
            correct = self.confusion[label, label]
            tallies[label] = Tally(correct, detections[label] - correct, objects[label] - correct)
        return tallies


class _Matches:
    """One image's detections, matched to its objects.

    The best comes first, and each takes the free object that it overlaps most.
    """

    def __init__(self, dataset: TableDataset, row: int, found: Detections, rotated: bool) -> None:
        """Match one image's detections to its objects by score, and drop those on crowds."""
        table = dataset.table
        span = table.objects(row)
        order = np.argsort(-found.scores, kind="stable")
        crowd = table.crowd[span]
        # A box inside a crowd region matches it. VOC's difficult objects are not regions.
        regions = crowd & (not isinstance(dataset, PascalVOCDataset))
        detected = detected_boxes(found, rotated)[order]
        pairs = overlapping(detected, labelled_boxes(table, rotated)[span], _NEAR_IOU, regions)
        pairs = pairs.where(np.lexsort((-pairs.iou, pairs.first)))
        labels = found.labels[order]
        on_crowd = crowd[pairs.second]
        hits = (pairs.iou >= _MIN_IOU) & (labels[pairs.first] == table.labels[span][pairs.second])
        pairs = pairs._replace(second=(~crowd).cumsum()[pairs.second] - 1)
        taken = one_to_one(pairs.where(hits & ~on_crowd))
        targets = np.full(len(order), _FALSE)
        targets[pairs.first[hits & on_crowd]] = _IGNORED
        targets[taken.first] = taken.second
        counted = targets != _IGNORED
        self.scores = found.scores[order][counted]  # [R]
        self.labels = labels[counted]  # [R]
        self.targets = targets[counted]  # [R] the object, or _FALSE
        self.truth = table.labels[span][~crowd]  # [G]
        pairs = pairs.where(counted[pairs.first] & ~on_crowd)
        self.pairs = pairs._replace(first=counted.cumsum()[pairs.first] - 1)
        """The objects near each detection, the nearest first."""

    def count(self, analysis: Analysis) -> Tally:
        """Add this image to the analysis's confusion matrix and error kinds. Return its tally."""
        targets = self.targets[self.scores >= analysis.threshold]
        taken_for = np.full(len(self.truth), NOTHING)
        taken_for[targets[targets >= 0]] = self.truth[targets[targets >= 0]]
        correct = int((targets >= 0).sum())
        explained = taken_for != NOTHING
        starts = np.searchsorted(self.pairs.first, np.arange(len(targets) + 1))
        for index in np.flatnonzero(targets == _FALSE):
            label = int(self.labels[index])
            span = slice(starts[index], starts[index + 1])
            near = self.pairs.second[span]
            is_on = self.pairs.iou[span] >= _MIN_IOU
            is_same_class = self.truth[near] == label
            if (is_on & is_same_class).any():
                kind = "duplicate"
            elif is_on.any():
                kind = "class"
            elif is_same_class.any():
                kind = "box"
                explained[near[is_same_class][0]] = True
            else:
                kind = "background"
            analysis.kinds[kind] += 1
            free = near[is_on & (taken_for[near] == NOTHING)]
            if kind == "class" and len(free):
                taken_for[free[0]] = label
                explained[free[0]] = True
            else:
                analysis.confusion[NOTHING, label] += 1
        analysis.kinds["missed"] += int((~explained).sum())
        analysis.confusion.update(zip(self.truth.tolist(), taken_for.tolist(), strict=True))
        return Tally(correct, len(targets) - correct, len(self.truth) - correct)


def analyse(dataset: TableDataset, detections: Mapping[int, Detections]) -> Analysis:
    """Find the mistakes in one or more images. `detections` maps their table rows to results."""
    rotated = are_rotated(dataset.table, detections.values())
    images = {row: _Matches(dataset, row, found, rotated) for row, found in detections.items()}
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
    labels = labels[order]
    correct = correct[order]
    precisions = {
        label: _precision_curve(correct[labels == label], objects)
        for label, objects in sorted(Counter(truth.tolist()).items())
    }
    analysis = Analysis(
        threshold, by_threshold, precisions, rotated, class_thresholds=class_thresholds
    )
    analysis.images = {row: matches.count(analysis) for row, matches in images.items()}
    return analysis


def _tallies(
    scores: NDArray[np.floating], correct: NDArray[np.bool_], objects: int
) -> dict[float, Tally]:
    """The counts at each score threshold from 0.01 to 0.99, given the number of `objects`."""
    by_threshold = {}
    for percent in range(1, 100):
        threshold = percent / 100
        kept = correct[scores >= threshold]
        hits = int(kept.sum())
        by_threshold[threshold] = Tally(hits, len(kept) - hits, objects - hits)
    return by_threshold


def _best_threshold(by_threshold: dict[float, Tally], otherwise: float) -> float:
    """The threshold with the highest F1, or `otherwise` if no detection is correct.

    Of equally good thresholds it takes the middle one, which is the safest on new images.
    """
    best = max(tally.f1 for tally in by_threshold.values())
    equals = [threshold for threshold, tally in by_threshold.items() if tally.f1 == best]
    return equals[len(equals) // 2] if best else otherwise


def _precision_curve(correct: NDArray[np.bool_], objects: int) -> NDArray[np.float64]:
    """The best precision at or beyond each of RECALLS, [Q]. `correct` is in order of score."""
    hits = correct.cumsum()
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
    best_from_here_on = np.maximum.accumulate(precision[::-1])[::-1]
    return best_from_here_on[np.searchsorted(hits / objects, RECALLS)]
