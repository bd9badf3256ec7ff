"""Rank the places where a model's detections suggest that the labels are wrong.

Each disagreement has two explanations: the label is wrong, or the model is. Suspects are ranked by
how much likelier the first is. What the model gets wrong, and how often, is estimated from the
rest of the set, so that all kinds of error, classes and models share one scale.

Shapes: D detections and O objects of all the images that are looked at.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import PascalVOCDataset, TableDataset
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import USUAL_THRESHOLD
from maskrcnn_benchmark.reporting.overlaps import (
    Pairs,
    are_rotated,
    areas,
    detected_boxes,
    labelled_boxes,
    one_to_one,
    overlapping,
)

# The kinds of label error.
MISSED = "missed"
WRONG_CLASS = "wrong_class"
LOOSE_BOX = "loose_box"
NO_OBJECT = "no_object"

_LEAST_SCORE = 0.2
_SAME_IOU = 0.5
_NEAR_IOU = 0.1
_PRIOR_ODDS = {MISSED: 0.1, WRONG_CLASS: 0.1, LOOSE_BOX: 0.1, NO_OBJECT: 0.025}
"""People seldom draw a box around nothing. No other kind of error is favoured."""
_LEAST_TRUST, _MOST_TRUST = 0.2, 0.995
_PRIOR_COUNT = 10
"""How many observations a general estimate is worth, beside those of one class."""
_BINS = 10
"""The number of score ranges in which detections are calibrated."""
_SOUND = 1e6
"""The density for a box that fits well, so high that the box is never suspected."""
_USUAL_IOU = 0.8
_USUAL_SPREAD = 0.6
_LEAST_SPREAD = 0.4
"""The spreads are standard deviations of the IoU's logit."""

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Suspect:
    """A likely error. It has a label unless it is MISSED, and a detection unless NO_OBJECT."""

    kind: str
    score: float
    """From 0 to 1."""
    row: int
    """The image's row in the annotation table."""
    index: int | None
    """The label's place among the table's objects."""
    label: int | None = None
    box: tuple[float, ...] | None = None
    model_score: float | None = None
    """These three are the detection's. The box is x, y, width, height."""
    corners: tuple[float, ...] | None = None
    """The x and y of the four corners of the detection's rotated box, if that was compared."""

    def compared_box(self) -> Floats | None:
        """The detection's box as it was compared with the labels: corners [4, 2], or else [4]."""
        if self.corners:
            return np.reshape(self.corners, (4, 2))
        return np.array(self.box) if self.box else None


def rank_label_errors(dataset: TableDataset, detections: Mapping[int, Detections]) -> list[Suspect]:
    """The likely errors in the data set's labels, the likeliest first.

    `detections` maps table rows to results, low scores included. A label or a detection is in at
    most one suspect. Crowds, difficult objects and the detections on them are in none.
    """
    if not detections:
        return []
    table = dataset.table
    rotated = are_rotated(table, detections.values())
    rows, found, pairs = _gathered(dataset, detections, rotated)
    objects = np.flatnonzero(np.isin(table.object_rows(), list(detections)) & ~table.crowd)
    is_alike = found.labels[pairs.first] == table.labels[pairs.second]
    is_on = pairs.iou >= _SAME_IOU
    agreeing = pairs.where(is_alike & is_on)

    trust = found.scores.astype(np.float64)  # [D] the chance that a detection is of an object
    is_confirmed = np.isin(np.arange(len(found)), _matched(agreeing, found.scores).first)
    if len(objects):
        trust = _calibrated(found, is_confirmed)
    trust = trust.clip(0, _MOST_TRUST)
    odds = trust / (1 - trust)
    support = _highest(agreeing.second, trust[agreeing.first], len(table.labels))  # [O]
    rarity, overlooked = np.ones((2, len(table.labels)))  # [O]
    rarity[objects], overlooked[objects] = _rarities(support[objects], table.labels[objects])

    matched = _matched(pairs.where(is_alike | is_on), trust)
    is_renamed = found.labels[matched.first] != table.labels[matched.second]
    renamed = matched.where(is_renamed)
    kept = matched.where(~is_renamed)
    unmatched = np.setdiff1d(np.arange(len(found)), matched.first)
    nearness = _highest(pairs.first, pairs.iou, len(found))[unmatched]
    # A model may give touching objects one box, and then still sees something under each label.
    detected = detected_boxes(found, rotated)
    covered = _covered(pairs, detected, labelled_boxes(table, rotated))
    covering = pairs.where(is_alike & (covered >= _SAME_IOU))
    seen = _highest(matched.second, trust[matched.first], len(table.labels))
    seen = np.maximum(seen, _highest(covering.second, trust[covering.first], len(table.labels)))

    # If the label is right, a detection apart from all labels is false.
    missed = odds[unmatched] * (1 - nearness) * (nearness < _SAME_IOU)
    # One of another class is false, lies on a label of all places, and the object was overlooked.
    is_on_other = np.isin(np.arange(len(found)), pairs.first[is_on & ~is_alike])
    on_others = _class_shares(is_on_other, found.labels, ~is_confirmed)
    is_learnt = _highest(found.labels, trust, len(table.classes) + 1)[found.labels] >= 0.5
    wrong = (is_learnt * odds / on_others)[renamed.first] * ((1 - support) / rarity)[renamed.second]
    # One of its class is as far off by chance, or else is false beside an overlooked object.
    by_chance = _iou_density(kept.iou, found.labels[kept.first], trust[kept.first] >= 0.5)
    loose = odds[kept.first] / (odds[kept.first] * by_chance + overlooked[kept.second])
    # Without a detection, the model has overlooked the object.
    empty = ((seen < _LEAST_TRUST) * (1 - seen) / rarity)[objects]

    suspects = []
    object_rows = table.object_rows()
    for kind, ratios, firsts, seconds in (
        (MISSED, missed, unmatched, None),
        (WRONG_CLASS, wrong, renamed.first, renamed.second),
        (LOOSE_BOX, loose, kept.first, kept.second),
        (NO_OBJECT, empty, None, objects),
    ):
        scores = 1 - 1 / (1 + _PRIOR_ODDS[kind] * ratios)
        listed = scores >= _LEAST_SCORE
        if kind == MISSED:  # Where many objects lack a label, no detection is trusted much.
            is_sure = (found.scores >= USUAL_THRESHOLD) & (trust >= _LEAST_TRUST)
            listed |= (scores > 0) & is_sure[unmatched]
        for place in np.flatnonzero(listed).tolist():
            score = float(scores[place])
            index = None if seconds is None else int(seconds[place])
            if firsts is None:
                suspect = Suspect(kind, score, row=int(object_rows[index]), index=index)
            else:
                detection = firsts[place]
                suspect = Suspect(
                    kind,
                    score,
                    row=int(rows[detection]),
                    index=index,
                    label=int(found.labels[detection]),
                    box=tuple(found.boxes[detection].tolist()),
                    model_score=float(found.scores[detection]),
                    corners=tuple(detected[detection].ravel().tolist()) if rotated else None,
                )
            suspects.append(suspect)
    return _distinct(sorted(suspects, key=lambda s: (-s.score, -(s.model_score or 0))))


def _gathered(
    dataset: TableDataset, detections: Mapping[int, Detections], rotated: bool
) -> tuple[Indices, Detections, Pairs]:
    """Join the images' usable detections. Return their rows, them, and overlaps with objects."""
    table = dataset.table
    parts = []
    overlaps = []
    count = 0
    for row, found in detections.items():
        span = table.objects(row)
        crowd = table.crowd[span]
        # A box inside a crowd region matches it. VOC's difficult objects are not regions.
        regions = crowd & (not isinstance(dataset, PascalVOCDataset))
        detected = detected_boxes(found, rotated)
        pairs = overlapping(detected, labelled_boxes(table, rotated)[span], _NEAR_IOU, regions)
        is_alike = found.labels[pairs.first] == table.labels[span][pairs.second]
        is_on = pairs.iou >= _SAME_IOU
        is_crowd = crowd[pairs.second]
        on_crowds = pairs.first[is_on & is_crowd & (is_alike | ~regions[pairs.second])]
        usable = np.isfinite(found.scores) & np.isfinite(found.boxes).all(axis=1)
        usable[np.setdiff1d(on_crowds, pairs.first[is_on & ~is_crowd])] = False
        pairs = pairs.where(usable[pairs.first] & ~is_crowd)
        places = count + usable.cumsum() - 1
        overlaps.append((places[pairs.first], span.start + pairs.second, pairs.iou))
        columns = np.full(len(found), row), found.boxes, found.scores, found.labels, detected
        parts.append([column[usable] for column in columns])
        count += int(usable.sum())
    rows, boxes, scores, labels, compared = map(np.concatenate, zip(*parts, strict=True))
    pairs = Pairs(*map(np.concatenate, zip(*overlaps, strict=True)))
    corners = compared if rotated else None
    return rows, Detections(boxes, scores.clip(0, 1), labels, corners=corners), pairs


def _matched(pairs: Pairs, weights: NDArray[np.floating]) -> Pairs:
    """Match detections to objects one to one, first the pairs with the highest weight times IoU."""
    return one_to_one(pairs.where(np.argsort(-weights[pairs.first] * pairs.iou, kind="stable")))


def _covered(pairs: Pairs, first: NDArray[np.floating], second: NDArray[np.floating]) -> Floats:
    """The share of each pair's second box that lies within its first."""
    first_areas = areas(first[pairs.first])
    second_areas = areas(second[pairs.second])
    return pairs.iou * (first_areas + second_areas) / (1 + pairs.iou) / second_areas


def _highest(places: Indices, values: Floats, size: int) -> Floats:
    """An array [size] with the highest of the `values` that go to each place, or else 0."""
    highest = np.zeros(size)
    np.maximum.at(highest, places, values)
    return highest


def _class_shares(flags: NDArray[np.bool_], labels: Indices, among: NDArray[np.bool_]) -> Floats:
    """The share of flagged detections in each detection's class, [D].

    Only those that `among` selects are counted. A rare class leans on the share over all classes.
    """
    general = ((flags & among).sum() + 1) / (among.sum() + 2)
    counts = np.bincount(labels, flags & among)
    totals = np.bincount(labels, among)
    return ((counts + _PRIOR_COUNT * general) / (totals + _PRIOR_COUNT))[labels]


def _calibrated(found: Detections, agrees: NDArray[np.bool_]) -> Floats:
    """Calibrated scores [D]: the share that the labels confirm at each one's class and score.

    It puts all classes and families of models on one scale. A rare class leans on the others.
    """
    bins = np.minimum(found.scores * _BINS, _BINS - 1).astype(np.int64)
    middles = (np.arange(_BINS) + 0.5) / _BINS

    def shares(chosen: slice | NDArray[np.bool_], prior: Floats) -> Floats:
        """The confirmed share of the `chosen` detections in each bin, drawn towards `prior`."""
        confirmed = np.bincount(bins[chosen], agrees[chosen], _BINS) + _PRIOR_COUNT * prior
        return confirmed / (np.bincount(bins[chosen], minlength=_BINS) + _PRIOR_COUNT)

    general = shares(slice(None), middles)
    trust = np.zeros(len(found))
    for label in np.unique(found.labels):
        in_class = found.labels == label
        rising = np.maximum.accumulate(shares(in_class, general))
        top = min(2 * rising[-1] - rising[-2], 1)  # It keeps the highest scores in order.
        trust[in_class] = np.interp(found.scores[in_class], [0, *middles, 1], [0, *rising, top])
    return trust


def _iou_density(iou: Floats, labels: Indices, is_sure: NDArray[np.bool_]) -> Floats:
    """The density of each IoU among sound boxes. That among misplaced boxes is taken to be 1.

    Within a class, the IoU's logit follows Student's t with four degrees of freedom, since a model
    is now and then far off. A box that fits better than the median is sound.
    """
    iou = iou.clip(0.01, 0.99)
    logits = np.log(iou / (1 - iou))
    densities = np.zeros(len(iou))
    usual_logit = np.log(_USUAL_IOU / (1 - _USUAL_IOU))
    general = _middle_and_spread(logits[is_sure], usual_logit, _USUAL_SPREAD)
    for label in np.unique(labels):
        in_class = labels == label
        middle, spread = _middle_and_spread(logits[in_class & is_sure], *general)
        deviations = (logits[in_class] - middle) / spread
        student = 3 / 8 * (1 + deviations**2 / 4) ** -2.5 / spread
        densities[in_class] = np.where(
            deviations < 0, student / (iou[in_class] * (1 - iou[in_class])), _SOUND
        )
    return densities


def _middle_and_spread(values: Floats, middle: float, spread: float) -> tuple[float, float]:
    """The median and a robust standard deviation of `values`, which outliers do not move.

    With few values, the estimates stay near the given `middle` and `spread`.
    """
    if not len(values):
        return middle, spread
    weight = len(values) / (len(values) + _PRIOR_COUNT)
    median = float(np.median(values))
    deviation = 1.4826 * float(np.median(np.abs(values - median)))
    spread += weight * (deviation - spread)
    return middle + weight * (median - middle), max(spread, _LEAST_SPREAD)


def _rarities(support: Floats, labels: Indices) -> tuple[Floats, Floats]:
    """Two shares of each object's class: those with as little `support` or less, and with none."""

    def share(limits: Floats) -> Floats:
        """The share of each object's class whose support is at most that object's limit."""
        general = (np.searchsorted(np.sort(support), limits, "right") + 1) / (len(support) + 2)
        shares = np.zeros(len(support))
        for label in np.unique(labels):
            in_class = labels == label
            counts = np.searchsorted(np.sort(support[in_class]), limits[in_class], "right")
            shares[in_class] = (counts + _PRIOR_COUNT * general[in_class]) / (
                in_class.sum() + _PRIOR_COUNT
            )
        return shares

    return share(support), share(np.zeros_like(support))


def _distinct(ranked: list[Suspect]) -> list[Suspect]:
    """Drop repeats: keep only the first suspect of each label, and of each unlabelled object."""
    missed: dict[int, list[int]] = {}
    repeats = set()
    labels = set()
    for place, suspect in enumerate(ranked):
        if suspect.index is None:
            missed.setdefault(suspect.row, []).append(place)
        elif suspect.index in labels:
            repeats.add(place)
        labels.add(suspect.index)
    for places in missed.values():
        if len(places) == 1:
            continue
        boxes = np.array([ranked[place].compared_box() for place in places])
        pairs = overlapping(boxes, boxes, _SAME_IOU)
        repeats.update(places[later] for later in pairs.second[pairs.first < pairs.second])
    return [suspect for place, suspect in enumerate(ranked) if place not in repeats]
