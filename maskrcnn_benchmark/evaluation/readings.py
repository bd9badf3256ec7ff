"""What the names, ids and boxes in a results file can stand for in a data set."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.structures.classes import Classes

Key = int | str
"""The name or the id by which a results file refers to an image or a class."""

Boxes = NDArray[np.floating]

_SIZES = "x, y, width, height"
_CORNERS = "x1, y1, x2, y2"
_CENTRES = "centre x, centre y, width, height"
_CORNERS_Y_FIRST = "y1, x1, y2, x2"
_SIZES_Y_FIRST = "y, x, height, width"
_UNITS = {"pixels": 0, "fractions": 1, "percent": 100, "thousandths": 1000}
"""How many of each unit span an image."""
_NEARLY_ALL = 0.95
_OVERHANG = 1.1
"""A box that is not clipped reaches up to this share of its image's side."""


@dataclass(frozen=True)
class Reading:
    """One way to understand a file's image keys or class keys."""

    numbers: dict[Key, int]
    """The data set's item for each image key, or its label for each class key."""
    meaning: str
    """What the keys are taken for, as in "the file names"."""
    is_guess: bool = False
    """Whether no convention supports it, so that only the labels can."""


@dataclass(frozen=True)
class BoxForm:
    """What the four numbers of a box stand for. The default is COCO's form."""

    layout: str = _SIZES
    unit: str = "pixels"

    def __str__(self) -> str:
        return f"{self.layout} in {self.unit}"

    def to_coco(self, boxes: Boxes, size: tuple[int, int]) -> Boxes:
        """Turn boxes [N, 4] into x, y, width and height in the pixels of an image of `size`."""
        if self == BoxForm():
            return boxes
        first, second = boxes[:, :2], boxes[:, 2:]
        if self.layout in (_CORNERS_Y_FIRST, _SIZES_Y_FIRST):
            first, second = first[:, ::-1], second[:, ::-1]
        if self.layout == _CENTRES:
            first = first - second / 2
        elif self.layout in (_CORNERS, _CORNERS_Y_FIRST):
            second = second - first
        boxes = np.hstack([first, second])
        if whole := _UNITS[self.unit]:
            boxes = boxes * np.tile(size, 2) / whole
        return boxes.round(9)  # An error in the last bit can move an IoU across a threshold.


def box_forms(boxes: Boxes) -> list[BoxForm]:
    """The forms that nearly all of these boxes [N, 4] could have, with COCO's first."""
    if not len(boxes):
        return [BoxForm()]
    layouts = [_SIZES, _CENTRES, _SIZES_Y_FIRST]
    if (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() >= _NEARLY_ALL:
        layouts += [_CORNERS, _CORNERS_Y_FIRST]
    reach = np.quantile(boxes.max(axis=1), _NEARLY_ALL)
    units = [unit for unit, whole in _UNITS.items() if not whole or reach <= _OVERHANG * whole]
    return [BoxForm(layout, unit) for unit in units for layout in layouts]


def count_outside(boxes: Boxes, size: tuple[int, int]) -> int:
    """How many boxes [N, 4] in COCO's form end far outside an image of `size`."""
    ends = boxes[:, :2] + boxes[:, 2:]
    return int((ends > np.multiply(size, _OVERHANG)).any(axis=1).sum())


def are_fractions(coordinates: Iterable[float]) -> bool:
    """Whether points are given as shares of the image's sides, and not in pixels."""
    has_fraction = False
    for value in coordinates:
        if value > _OVERHANG:
            return False
        has_fraction |= 0 < value < 1
    return has_fraction


def images_by_name(names: Iterable[Key], dataset: TableDataset) -> tuple[Reading, int]:
    """Match image paths with the data set's items, and count the path parts that agree.

    A path names the image whose own path shares the longest ending with it, if only one does.
    """
    paths = _paths(dataset)
    endings = _grouped(
        ("/".join(path[start:]), item)
        for item, path in enumerate(paths)
        for start in range(len(path))
    )
    items: dict[Key, int] = {}
    agreement = 0
    for name in names:
        parts = _parts(str(name))
        own_endings = ("/".join(parts[start:]) for start in range(len(parts)))
        matches = next(filter(None, map(endings.get, own_endings)), [])
        if len(matches) == 1 and (depth := _shared_depth(parts, paths[matches[0]])):
            items[name] = matches[0]
            agreement += depth
    return Reading(items, "the file names"), agreement


def images_by_id(ids: Sequence[Key], dataset: TableDataset) -> list[Reading]:
    """Every way to read image ids, the data set's own first. A reading may lack some of the ids.

    An id may also be a file's name, or its stem, which Ultralytics makes a number if it can.
    """
    paths = _paths(dataset)
    own_ids = [dataset.table.image_ids[row] for row in dataset.rows]
    by_id = _grouped((str(id), item) for item, id in enumerate(own_ids))
    by_stem = _grouped(_stems(paths))
    readings = [
        Reading(_unique({id: by_id[str(id)] for id in ids}), "the data's ids"),
        Reading(_unique({id: by_stem[id] for id in ids}), "the file names without suffixes"),
        images_by_name(ids, dataset)[0],
    ]
    orders = {
        "the data's order": range(len(paths)),
        "the order of the file names": sorted(range(len(paths)), key=paths.__getitem__),
    }
    for order, items in orders.items():
        for first in (0, 1):
            numbers = _restricted(dict(enumerate(items, first)), ids)
            readings.append(Reading(numbers, f"places in {order}, from {first}", is_guess=True))
    return _distinct(readings)


def classes_by_id(ids: Sequence[Key], dataset: TableDataset) -> list[Reading]:
    """Every way to read category ids, the data set's own first. A reading may lack some ids."""
    by_id = {id: label for label, id in dataset.category_ids.items()}
    readings = [Reading(_restricted(by_id, ids), "the data's ids")]
    for first in (0, 1):
        numbers = _restricted(dict(enumerate(dataset.category_ids, first)), ids)
        readings.append(Reading(numbers, f"places in the data's order, from {first}"))
    for shift, meaning in ((-1, "the data's ids minus 1"), (1, "the data's ids plus 1")):
        numbers = _restricted({id + shift: label for id, label in by_id.items()}, ids)
        readings.append(Reading(numbers, meaning, is_guess=True))
    return _distinct(readings)


def labels_by_name(names: Sequence[str], dataset: TableDataset) -> dict[str, int]:
    """The labels of those `names` that the data set has, in any spelling.

    A data set without objects first takes on all the names.
    """
    named = Classes(tuple(names), tuple(range(1, len(names) + 1)))
    respelled = dataset.respelled(named)
    if not dataset.has_objects():
        dataset.use_classes(Classes.union([dataset.table.classes, respelled]))
    labels = {dataset.table.classes.names[label - 1]: label for label in dataset.category_ids}
    return {
        name: labels[spelling]
        for name, spelling in zip(names, respelled.names)
        if spelling in labels
    }


def _paths(dataset: TableDataset) -> list[tuple[str, ...]]:
    """The parts of each item's absolute path."""
    return [_parts(str(dataset.table.image_path(row).absolute())) for row in dataset.rows]


def _parts(path: str) -> tuple[str, ...]:
    """The folders and the file name in a path of any system."""
    return PurePosixPath(path.replace("\\", "/")).parts or ("",)


def _stems(paths: Sequence[Sequence[str]]) -> Iterator[tuple[Key, int]]:
    """Pairs of a file's stem and its item. A stem of digits is also given as a number."""
    for item, path in enumerate(paths):
        stem = PurePosixPath(path[-1]).stem
        yield stem, item
        if stem.isdecimal():
            yield int(stem), item


def _shared_depth(first: Sequence[str], second: Sequence[str]) -> int:
    """How many parts two paths share at their ends, or 0 if they lie in different splits."""
    for depth, (one, other) in enumerate(zip(reversed(first), reversed(second))):
        if one != other:
            splits = {split_named(one), split_named(other)}
            return 0 if len(splits) == 2 and all(splits) else depth
    return min(len(first), len(second))


def _grouped(pairs: Iterable[tuple[Key, int]]) -> defaultdict[Key, list[int]]:
    """The items of each key, from pairs of a key and an item."""
    groups: defaultdict[Key, list[int]] = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups


def _unique(matches: Mapping[Key, Sequence[int]]) -> dict[Key, int]:
    """The item of each key that matches exactly one."""
    return {key: items[0] for key, items in matches.items() if len(items) == 1}


def _restricted(numbers: Mapping[int, int], keys: Iterable[Key]) -> dict[Key, int]:
    """The entries of `numbers` for those `keys` that it has."""
    return {key: numbers[key] for key in keys if isinstance(key, int) and key in numbers}


def _distinct(readings: Sequence[Reading]) -> list[Reading]:
    """The readings without those that map every key as an earlier one does."""
    distinct: list[Reading] = []
    for reading in readings:
        if all(reading.numbers != earlier.numbers for earlier in distinct):
            distinct.append(reading)
    return distinct
