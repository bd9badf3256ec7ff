"""Notice a results file whose boxes are in the pixels of resized copies of the images.

Each pair of a box and an object in one image votes for the resizing that would put one on the
other. The resizing with the most votes is then tried on the whole file.

Shapes: P pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.evidence import Overlap, best_overlap
from maskrcnn_benchmark.evaluation.readings import BoxForm, Key

Floats = NDArray[np.floating]

_VOTING_IMAGES = 60
_VOTING_BOXES = 10
_VOTING_OBJECTS = 100
_SIZE_ERROR = 0.2
"""A pair votes if the logarithms of its sides differ by less than this after the resizing."""
_STEP = 0.04
"""Votes whose logarithms differ by less than this are for the same resizing."""
_DECISIVE = 1.5
_LEAST_GAIN = 4
_LEAST_GAINED_SHARE = 0.1
"""A resizing must find `_DECISIVE` times the objects, and beyond that this many and this share."""

_FACTOR, _STRETCHED, _LONG, _SHORT, _PADDED = _RULES = (
    "resized by a factor of about {x:.2f}",
    "resized to about {x:.0f}x{y:.0f} pixels",
    "resized to a long side of about {x:.0f} pixels",
    "resized to a short side of about {x:.0f} pixels",
    "padded to squares, and resized to about {x:.0f} pixels",
)


@dataclass(frozen=True)
class _Resizing:
    """One of the `_RULES`, its `target` [2] for x and y, and the form of the file's boxes."""

    rule: str
    target: Floats
    form: BoxForm
    votes: int

    def undone(self, boxes: Floats, size: tuple[int, int]) -> Floats:
        """The file's boxes [N, 4] in COCO's form, on an image of its own `size`."""
        units, margins = _frame(self.rule, np.array([size], np.float64))
        boxes = self.form.to_coco(boxes, size) * np.tile(units / self.target, 2)
        return boxes - np.pad(margins, ((0, 0), (0, 2)))


def refuse_resized_boxes(
    file: Path,
    dataset: TableDataset,
    placed: Sequence[Detections],
    class_keys: Sequence[Key],
    forms: Sequence[BoxForm],
    chosen: Overlap,
) -> None:
    """Refuse boxes that fit far better than in the `chosen` reading if a resizing is undone.

    `placed` has each item's boxes as written. The votes give the sizes too roughly to score by.
    """
    gain = max(_LEAST_GAIN, _LEAST_GAINED_SHARE * chosen.possible)
    needed = _DECISIVE * chosen.total + gain
    if needed > chosen.possible:
        return
    boxes, objects, sizes = _pairs(dataset, placed)
    in_pixels = [form for form in forms if form.unit == BoxForm().unit]
    voted = [_vote(rule, form, boxes, objects, sizes) for form, rule in product(in_pixels, _RULES)]
    best = max(voted, key=lambda resizing: resizing.votes)
    if not best.votes:
        return
    undone = [
        replace(found, boxes=best.undone(found.boxes, dataset.table.size(row)))
        for row, found in zip(dataset.rows, placed, strict=True)
    ]
    if best_overlap(dataset, undone, class_keys, chosen.images, [BoxForm()]).total >= needed:
        how = best.rule.format(x=best.target[0], y=best.target[1])
        raise InputError(
            f"The boxes of {file} seem to be for images that were {how}. Give x, y, width and "
            "height in the pixels of each image's file, not of a resized copy."
        )


def _frame(rule: str, sizes: Floats) -> tuple[Floats, Floats]:
    """For images of `sizes` [P, 2], the lengths that become a rule's target, and the margins."""
    long = sizes.max(axis=1, keepdims=True).repeat(2, axis=1)
    short = sizes.min(axis=1, keepdims=True).repeat(2, axis=1)
    units = {_FACTOR: np.ones_like(sizes), _STRETCHED: sizes, _SHORT: short}.get(rule, long)
    margins = (long - sizes) / 2 if rule == _PADDED else np.zeros_like(sizes)
    return units, margins


def _pairs(dataset: TableDataset, placed: Sequence[Detections]) -> tuple[Floats, Floats, Floats]:
    """The box [P, 4], the object [P, 4] and the image's size [P, 2] of a sample of the pairs."""
    table = dataset.table
    images = [(row, found) for row, found in zip(dataset.rows, placed, strict=True) if len(found)]
    boxes = []
    objects = []
    sizes = []
    for row, found in images[:: len(images) // _VOTING_IMAGES + 1]:
        best = found.boxes[np.argsort(-found.scores, kind="stable")[:_VOTING_BOXES]]
        labelled = table.boxes[table.objects(row)][:_VOTING_OBJECTS]
        boxes.append(best.repeat(len(labelled), axis=0))
        objects.append(np.tile(labelled, (len(best), 1)))
        sizes.append(np.full((len(best) * len(labelled), 2), table.size(row), np.float64))
    return np.concatenate(boxes), np.concatenate(objects), np.concatenate(sizes)


def _vote(rule: str, form: BoxForm, boxes: Floats, objects: Floats, sizes: Floats) -> _Resizing:
    """The target that most pairs agree on under a rule. A pair's far corners give its own."""
    boxes = form.to_coco(boxes, (1, 1))
    units, margins = _frame(rule, sizes)
    with np.errstate(all="ignore"):
        scales = (boxes[:, :2] + boxes[:, 2:]) / (objects[:, :2] + objects[:, 2:] + margins)
        errors = np.abs(np.log(boxes[:, 2:] / (objects[:, 2:] * scales)))
        votes = np.log(scales * units)
    votes = votes[(errors < _SIZE_ERROR).all(axis=1) & np.isfinite(votes).all(axis=1)]
    if rule != _STRETCHED:  # The other rules keep an image's shape.
        votes = votes[np.ptp(votes, axis=1) < _STEP].mean(axis=1, keepdims=True).repeat(2, axis=1)
    if not len(votes):
        return _Resizing(rule, np.ones(2), form, votes=0)
    cells, counts = np.unique((votes / _STEP).round(), axis=0, return_counts=True)
    near = votes[(np.abs(votes - cells[counts.argmax()] * _STEP) < _STEP).all(axis=1)]
    return _Resizing(rule, np.exp(np.median(near, axis=0)), form, len(near))
