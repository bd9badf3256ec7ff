"""Choose among the readings of a results file by how well its boxes then lie on the objects.

A reading's fit is the number of objects that it finds. As in AP, an object counts by the share of
COCO's IoU thresholds that its box passes, so boxes that overlap by chance add little.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import hotcoco
import numpy as np

from maskrcnn_benchmark.data.checks.findings import examples
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.readings import BoxForm, Key, Reading

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_MOST_OBJECTS = 200
"""How many objects of one image are looked at."""
_BOXES_PER_OBJECT = 2
"""How many of an image's best boxes count, for each object. Many poor boxes would cover any."""

_DECISIVE_FOR_IDS = 3
"""A reading of ids wins if it fits this many times as well as any other."""
_DECISIVE_FOR_BOXES = 1.5
"""The margin by which a box form must win. Corners taken for a size still fit near the origin."""
_DECISIVE_FOR_DOUBT = 2
"""A file is refused if some other numbering of its classes fits this many times as well."""

_LEAST_SHARE = 0.03
_LEAST_OBJECTS = 3
_LEAST_SHARE_OF_FEW = 0.4
"""A fit is beyond chance with `_LEAST_SHARE` of the objects, and `_LEAST_OBJECTS` or this share."""


@dataclass
class Overlap:
    """How a file's boxes lie on the objects, under one reading of its images and one box form."""

    images: Reading
    form: BoxForm
    pairs: dict[tuple[Key, int], float] = field(default_factory=dict)
    """For a class key and a label, the fit of that key's boxes on the objects with that label."""
    possible: int = 0
    """The fit that perfect boxes would have."""

    @property
    def total(self) -> float:
        """The fit, if classes do not count."""
        return sum(self.pairs.values())

    def fit(self, classes: Reading) -> float:
        """The fit, if the class keys are read as `classes` says."""
        return sum(self.pairs.get(pair, 0) for pair in classes.numbers.items())

    def is_beyond_chance(self, fit: float) -> bool:
        """Whether a `fit` is too good to come from boxes that lie on objects by accident."""
        least = min(_LEAST_OBJECTS, _LEAST_SHARE_OF_FEW * self.possible)
        return fit > max(least, _LEAST_SHARE * self.possible)

    def best_numbering(self) -> Reading:
        """The reading of the class keys that fits best, with a label of its own for each key."""
        numbers: dict[Key, int] = {}
        taken = set()
        for (key, label), _ in Counter(self.pairs).most_common():
            if key not in numbers and label not in taken:
                numbers[key] = label
                taken.add(label)
        return Reading(numbers, "another numbering", is_guess=True)


@dataclass(frozen=True)
class Interpretation:
    """One way to understand a results file: its images, its boxes and its classes together."""

    overlap: Overlap
    classes: Reading

    @property
    def fit(self) -> float:
        """How many objects the file's boxes find under this interpretation."""
        return self.overlap.fit(self.classes)

    @property
    def is_guess(self) -> bool:
        """Whether no convention supports its reading of the images or of the classes."""
        return self.overlap.images.is_guess or self.classes.is_guess

    @property
    def is_beyond_chance(self) -> bool:
        """Whether its fit is too good to be an accident."""
        return self.overlap.is_beyond_chance(self.fit)


def best_overlap(
    dataset: TableDataset,
    detections: Sequence[Detections],
    class_keys: Sequence[Key],
    images: Reading,
    forms: Sequence[BoxForm],
) -> Overlap:
    """The overlap in the first of the `forms`, unless another fits far better.

    The `detections` are placed by `images`, and their labels are indices into `class_keys`.
    """

    def measured(form: BoxForm) -> Overlap:
        """The overlap of all images' detections with their labels, in this form."""
        overlap = Overlap(images, form)
        for row, found in zip(dataset.rows, detections, strict=True):
            _add_image(overlap, dataset, row, found, class_keys)
        return overlap

    usual = measured(forms[0])
    enough = _DECISIVE_FOR_BOXES * usual.total
    if enough >= usual.possible:
        return usual
    best = max(map(measured, forms[1:]), key=lambda overlap: overlap.total, default=usual)
    return best if best.total > enough and best.is_beyond_chance(best.total) else usual


def _add_image(
    overlap: Overlap, dataset: TableDataset, row: int, found: Detections, class_keys: Sequence[Key]
) -> None:
    """Add one image to `overlap`. An object counts for the class of the best-scored box on it."""
    table = dataset.table
    span = table.objects(row)
    count = span.stop - span.start
    if not count or not len(found):
        return
    objects = np.arange(span.start, span.stop, -(-count // _MOST_OBJECTS))
    ranked = np.argsort(-found.scores, kind="stable")[: _BOXES_PER_OBJECT * count]
    boxes = overlap.form.to_coco(found.boxes[ranked], table.size(row))
    ious = np.asarray(hotcoco.mask.bbox_iou(boxes, table.boxes[objects], [False] * len(objects)))
    ious = np.nan_to_num(ious)
    first = (ious >= _IOU_THRESHOLDS[0]).argmax(axis=0)
    fits = (ious[first, np.arange(len(objects)), None] >= _IOU_THRESHOLDS).mean(axis=1)
    overlap.possible += min(len(objects), len(found))
    for index in np.flatnonzero(fits):
        pair = class_keys[found.labels[ranked[first[index]]]], int(table.labels[objects[index]])
        overlap.pairs[pair] = overlap.pairs.get(pair, 0) + float(fits[index])


def choose(file: Path, candidates: Sequence[Interpretation], prefers_first: bool) -> Interpretation:
    """The interpretation to score a file by. Raises InputError if the labels leave it open.

    With `prefers_first`, the first needs no support, and gives way only to one that fits far
    better. Otherwise the same holds for whichever is clearly the best of those that are no guess.
    """
    ranked = sorted(candidates, key=lambda candidate: -candidate.fit)
    conventional = [candidate for candidate in ranked if not candidate.is_guess]
    if prefers_first:
        conventional = [candidates[0]]
    best = ranked[0]
    if best.is_beyond_chance and best.fit > _DECISIVE_FOR_IDS * conventional[0].fit:
        return _clear_winner(file, ranked)
    return _clear_winner(file, conventional)


def _clear_winner(file: Path, ranked: Sequence[Interpretation]) -> Interpretation:
    """The first of the `ranked` interpretations. It is an InputError if the second comes close."""
    best = ranked[0]
    if len(ranked) == 1 or best.fit > _DECISIVE_FOR_IDS * ranked[1].fit:
        return best
    rival = ranked[1]
    if best.overlap is not rival.overlap:
        raise InputError(
            f"{file} does not show whether its image ids are {best.overlap.images.meaning} or "
            f"{rival.overlap.images.meaning}. Give each detection a file_name."
        )
    raise InputError(
        f"{file} does not show whether its category ids are {best.classes.meaning} or "
        f"{rival.classes.meaning}. Give each detection a category_name."
    )


def refuse_other_numbering(
    file: Path, chosen: Interpretation, overlaps: Sequence[Overlap], names: Sequence[str]
) -> None:
    """Refuse category ids that count the classes, which have these `names`, in an unknown order."""
    for overlap in overlaps:
        other = Interpretation(overlap, overlap.best_numbering())
        if other.is_beyond_chance and other.fit > _DECISIVE_FOR_DOUBT * chosen.fit:
            pairs = [
                f"{key} on {names[label - 1]}, not {names[chosen.classes.numbers[key] - 1]}"
                for key, label in other.classes.numbers.items()
                if label != chosen.classes.numbers[key]
            ]
            if pairs:
                raise InputError(
                    f"{file} seems to number the classes in its own way: the boxes of its category "
                    f"ids lie on objects of other classes ({examples(pairs)}). Give each detection "
                    "a category_name."
                )
