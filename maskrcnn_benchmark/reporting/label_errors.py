"""Rank the places where a model's detections suggest that the labels are wrong.

Each disagreement has two explanations: the label is wrong, or the model is. Suspects are ranked by
how much likelier the first is. What the model gets wrong, and how often, is estimated from the
rest of the set, so that all kinds of error, classes and models share one scale.

Shapes: D detections and O objects of all the images that are looked at.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import PascalVOCDataset, TableDataset
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.results import USUAL_THRESHOLD
from maskrcnn_benchmark.reporting.overlaps import Pairs, one_to_one, overlapping

MISSED, WRONG_CLASS, LOOSE_BOX, NO_OBJECT = "missed", "wrong_class", "loose_box", "no_object"

_LEAST_SCORE = 0.2
_SAME_IOU, _NEAR_IOU = 0.5, 0.1
_PRIOR_ODDS = {MISSED: 0.1, WRONG_CLASS: 0.1, LOOSE_BOX: 0.1, NO_OBJECT: 0.025}
"""People seldom draw a box around nothing. No other kind of error is favoured."""
_LEAST_TRUST, _MOST_TRUST = 0.2, 0.995
_PRIOR_COUNT = 10
"""How many observations a general estimate is worth, beside those of one class."""
_BINS, _SOUND = 10, 1e6
_USUAL_IOU, _USUAL_SPREAD, _LEAST_SPREAD = 0.8, 0.6, 0.4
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


def rank_label_errors(dataset: TableDataset, detections: Mapping[int, Detections]) -> list[Suspect]:
    """The suspects, the likeliest first.

    `detections` maps table rows to results, low scores included. A label or a detection is in at
    most one suspect. Crowds, difficult objects and the detections on them are in none.
    """
    if not detections:
        return []
    table = dataset.table
    rows, found, pairs = _gathered(dataset, detections)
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
    renamed, kept = matched.where(is_renamed), matched.where(~is_renamed)
    unmatched = np.setdiff1d(np.arange(len(found)), matched.first)
    nearness = _highest(pairs.first, pairs.iou, len(found))[unmatched]
    # A model may give touching objects one box, and then still sees something under each label.
    covering = pairs.where(is_alike & (_covered(pairs, found.boxes, table.boxes) >= _SAME_IOU))
    seen = _highest(matched.second, trust[matched.first], len(table.labels))
    seen = np.maximum(seen, _highest(covering.second, trust[covering.first], len(table.labels)))

    # If the label is right, a detection apart from all labels is false.
    missed = odds[unmatched] * (1 - nearness) * (nearness < _SAME_IOU)
    # One of another class is false, lies on a label of all places, and the object was overlooked.
    is_on_other = np.isin(np.arange(len(found)), pairs.first[is_on & ~is_alike])
    on_others = _shares(is_on_other, found.labels, ~is_confirmed)
    is_learnt = _highest(found.labels, trust, len(table.classes) + 1)[found.labels] >= 0.5
    wrong = (is_learnt * odds / on_others)[renamed.first] * ((1 - support) / rarity)[renamed.second]
    # One of its class is as far off by chance, or else is false beside an overlooked object.
    by_chance = _iou_density(kept.iou, found.labels[kept.first], trust[kept.first] >= 0.5)
    loose = odds[kept.first] / (odds[kept.first] * by_chance + overlooked[kept.second])
    # Without a detection, the model has overlooked the object.
    empty = ((seen < _LEAST_TRUST) * (1 - seen) / rarity)[objects]

    suspects, owners = [], table.object_rows()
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
            score, index = float(scores[place]), None if seconds is None else int(seconds[place])
            if firsts is None:
                suspects.append(Suspect(kind, score, int(owners[index]), index))
            else:
                one = firsts[place]
                label, box = int(found.labels[one]), tuple(found.boxes[one].tolist())
                own_score = float(found.scores[one])
                suspects.append(Suspect(kind, score, int(rows[one]), index, label, box, own_score))
    return _distinct(sorted(suspects, key=lambda s: (-s.score, -(s.model_score or 0))))


def _gathered(
    dataset: TableDataset, detections: Mapping[int, Detections]
) -> tuple[Indices, Detections, Pairs]:
    """All usable detections with their rows, and their overlaps with the table's objects."""
    table, parts, overlaps, count = dataset.table, [], [], 0
    for row, found in detections.items():
        span = table.objects(row)
        crowd = table.crowd[span]
        # Any box within a crowd is on it, but VOC's difficult objects are single ones.
        regions = crowd & (not isinstance(dataset, PascalVOCDataset))
        pairs = overlapping(found.boxes, table.boxes[span], _NEAR_IOU, regions)
        is_alike = found.labels[pairs.first] == table.labels[span][pairs.second]
        is_on, is_crowd = pairs.iou >= _SAME_IOU, crowd[pairs.second]
        on_crowds = pairs.first[is_on & is_crowd & (is_alike | ~regions[pairs.second])]
        usable = np.isfinite(found.scores) & np.isfinite(found.boxes).all(axis=1)
        usable[np.setdiff1d(on_crowds, pairs.first[is_on & ~is_crowd])] = False
        pairs = pairs.where(usable[pairs.first] & ~is_crowd)
        places = count + usable.cumsum() - 1
        overlaps.append((places[pairs.first], span.start + pairs.second, pairs.iou))
        columns = np.full(len(found), row), found.boxes, found.scores, found.labels
        parts.append([column[usable] for column in columns])
        count += int(usable.sum())
    rows, boxes, scores, labels = map(np.concatenate, zip(*parts, strict=True))
    pairs = Pairs(*map(np.concatenate, zip(*overlaps, strict=True)))
    return rows, Detections(boxes, scores.clip(0, 1), labels), pairs


def _matched(pairs: Pairs, weights: NDArray[Any]) -> Pairs:
    """Each object with one detection at most, the surest and closest pairs first."""
    return one_to_one(pairs.where(np.argsort(-weights[pairs.first] * pairs.iou, kind="stable")))


def _covered(pairs: Pairs, first: NDArray[Any], second: Floats) -> Floats:
    """The share of each pair's second box that lies within its first."""
    areas = first[pairs.first, 2:].prod(axis=1), second[pairs.second, 2:].prod(axis=1)
    return pairs.iou * (areas[0] + areas[1]) / (1 + pairs.iou) / areas[1]


def _highest(places: Indices, values: Floats, size: int) -> Floats:
    highest = np.zeros(size)
    np.maximum.at(highest, places, values)
    return highest


def _shares(is_so: NDArray[np.bool_], labels: Indices, among: NDArray[np.bool_]) -> Floats:
    """For each detection, the share of those of its class `among` some for which a thing is so."""
    general = ((is_so & among).sum() + 1) / (among.sum() + 2)
    counts, totals = np.bincount(labels, is_so & among), np.bincount(labels, among)
    return ((counts + _PRIOR_COUNT * general) / (totals + _PRIOR_COUNT))[labels]


def _calibrated(found: Detections, agrees: NDArray[np.bool_]) -> Floats:
    """The share of detections with such a class and score that the labels confirm, [D].

    It puts all classes and families of models on one scale. A rare class leans on the others.
    """
    bins = np.minimum(found.scores * _BINS, _BINS - 1).astype(np.int64)
    middles = (np.arange(_BINS) + 0.5) / _BINS

    def shares(chosen: Any, prior: Floats) -> Floats:
        confirmed = np.bincount(bins[chosen], agrees[chosen], _BINS) + _PRIOR_COUNT * prior
        return confirmed / (np.bincount(bins[chosen], minlength=_BINS) + _PRIOR_COUNT)

    general, trust = shares(slice(None), middles), np.zeros(len(found))
    for label in np.unique(found.labels):
        own = found.labels == label
        rising = np.maximum.accumulate(shares(own, general))
        top = min(2 * rising[-1] - rising[-2], 1)  # It keeps the highest scores in order.
        trust[own] = np.interp(found.scores[own], [0, *middles, 1], [0, *rising, top])
    return trust


def _iou_density(iou: Floats, labels: Indices, is_sure: NDArray[np.bool_]) -> Floats:
    """The density of each IoU among sound boxes. That among misplaced boxes is taken to be 1.

    Within a class, the IoU's logit follows Student's t with four degrees of freedom, since a model
    is now and then far off. A box that fits better than the median is sound.
    """
    iou = iou.clip(0.01, 0.99)
    logits, densities = _logit(iou), np.zeros(len(iou))
    general = _middle_and_spread(logits[is_sure], _logit(_USUAL_IOU), _USUAL_SPREAD)
    for label in np.unique(labels):
        own = labels == label
        middle, spread = _middle_and_spread(logits[own & is_sure], *general)
        deviations = (logits[own] - middle) / spread
        student = 3 / 8 * (1 + deviations**2 / 4) ** -2.5 / spread
        densities[own] = np.where(deviations < 0, student / (iou[own] * (1 - iou[own])), _SOUND)
    return densities


def _logit(share: Any) -> Any:
    return np.log(share / (1 - share))


def _middle_and_spread(values: Floats, middle: float, spread: float) -> tuple[float, float]:
    """Estimates that outliers do not move. With few values they stay near the given ones."""
    if not len(values):
        return middle, spread
    weight, median = len(values) / (len(values) + _PRIOR_COUNT), float(np.median(values))
    deviation = 1.4826 * float(np.median(np.abs(values - median)))
    spread += weight * (deviation - spread)
    return middle + weight * (median - middle), max(spread, _LEAST_SPREAD)


def _rarities(support: Floats, labels: Indices) -> tuple[Floats, Floats]:
    """For each label, the shares of its class with as little `support` or less, and with none."""

    def share(limits: Floats) -> Floats:
        general = (np.searchsorted(np.sort(support), limits, "right") + 1) / (len(support) + 2)
        shares = np.zeros(len(support))
        for label in np.unique(labels):
            own = labels == label
            counts = np.searchsorted(np.sort(support[own]), limits[own], "right")
            shares[own] = (counts + _PRIOR_COUNT * general[own]) / (own.sum() + _PRIOR_COUNT)
        return shares

    return share(support), share(np.zeros_like(support))


def _distinct(ranked: list[Suspect]) -> list[Suspect]:
    """Only the first suspect of each label, and of each unlabelled object."""
    missed: dict[int, list[int]] = {}
    repeats, labels = set(), set()
    for place, suspect in enumerate(ranked):
        if suspect.index is None:
            missed.setdefault(suspect.row, []).append(place)
        elif suspect.index in labels:
            repeats.add(place)
        labels.add(suspect.index)
    for places in (places for places in missed.values() if len(places) > 1):
        boxes = np.array([ranked[place].box for place in places])
        pairs = overlapping(boxes, boxes, _SAME_IOU)
        repeats.update(places[later] for later in pairs.second[pairs.first < pairs.second])
    return [suspect for place, suspect in enumerate(ranked) if place not in repeats]
