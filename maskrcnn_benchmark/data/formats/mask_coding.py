"""Tell from a sample of a data set's masks what their values stand for."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.mask_images import (
    ClassNames,
    Values,
    class_names_in,
    read_values,
    regions_in,
    void_values,
)
from maskrcnn_benchmark.data.formats.mask_pairing import MaskPairs, pair_masks
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.errors import InputError

_SAMPLE = 100
_COMMON, _LARGE_PIECE = 1 / 3, 0.2
_MANY_VALUES = 20
"""No semantic mask has this many classes with each in one piece."""
_MOSTLY = 0.8
_PER_CLASS = 1000
_FIRST_NUMBERS, _ALL_NUMBERS = 50, 500
"""Where a value is 1000 times a class plus a number, the numbers start and end below these."""


@dataclass(frozen=True)
class Coding:
    is_binary: bool
    """Whether the masks only tell objects from the background."""
    values: frozenset[int] = frozenset()
    """Those of the sample. A value that is rare in one mask may be one of a count in the set."""


def pieces(mask: NDArray[np.bool_]) -> Values:
    """A value for each connected region."""
    return np.asarray(cv2.connectedComponents(mask.view(np.uint8))[1], np.int32)


@once
def names_near(folder: Path, top: Path) -> ClassNames | None:
    """The nearest list of classes, up to the top, or up to the folder above a split's."""
    last = top.parent if split_named(top.name) else top
    above = (up for up in (folder, *folder.parents) if up.is_relative_to(last))
    return next(filter(None, map(class_names_in, above)), None)


@once
def coding_of(top: Path) -> Coding:
    """A sample of all splits decides. Masks whose values are not just objects are refused."""
    pairs = pair_masks(top)
    paths = list(pairs.images)
    if len(set(pairs.images.values())) < len(paths):  # Each file is one object.
        return Coding(is_binary=False)
    folder = os.path.dirname(paths[0])
    sample = {path: _areas(path) for path in paths[:: len(paths) // _SAMPLE + 1]}
    every = frozenset().union(*sample.values()) - {0}
    values = every - void_values(every, paths[0])
    if _are_classes_and_numbers(values) and not _has_class_masks(paths[0], pairs):
        raise InputError(
            f"The masks in {folder} have values such as {max(values)}, which look like 1000 times "
            "a class plus an object's number, as in MOTS. Give the objects' numbers in one folder "
            "of masks, and their classes in a second, named `class_masks`."
        )
    if pairs.kinds.get(paths[0]) == "objects":
        return Coding(values == {255}, every)
    if len(values) < 2:
        return Coding(True, every)
    sample = {
        path: {value: own for value, own in areas.items() if value in values or not value}
        for path, areas in sample.items()
    }
    if sign := _semantic_sign(sample, pairs):
        raise InputError(
            f"The masks in {folder} look semantic, with a value for each class and not for each "
            f"object: {sign}. Export instance masks. If these are such, name their folder "
            "`instances`."
        )
    return Coding(False, every)


def _areas(path: str) -> dict[int, list[int]]:
    """The areas of the connected regions of each value, the largest first. 0 has its total."""
    values = read_values(path)
    areas = {0: [int((values == 0).sum())]}
    for region in regions_in(values, path):
        x, y, width, height = region.box
        numbered = pieces(values[y : y + height, x : x + width] == region.value)
        areas[region.value] = sorted(np.bincount(numbered.ravel())[1:].tolist(), reverse=True)
    return areas


def _are_classes_and_numbers(values: Collection[int]) -> bool:
    """Whether values such as 1001, 1002 and 2001 count the objects of several classes."""
    numbers = defaultdict(list)
    for value in values:
        numbers[value // _PER_CLASS].append(value % _PER_CLASS)
    return (
        len(numbers.keys() - {0}) > 1
        and max(values) < 2**16
        and any(value % _PER_CLASS for value in values)
        and all(min(own) < _FIRST_NUMBERS and max(own) < _ALL_NUMBERS for own in numbers.values())
    )


def _has_class_masks(mask: str, pairs: MaskPairs) -> bool:
    return any(pairs.kinds.get(path) for path in pairs.companions[pairs.images[mask]])


def _semantic_sign(sample: Mapping[str, Mapping[int, list[int]]], pairs: MaskPairs) -> str:
    first = next(iter(sample))
    if pairs.kinds.get(first) == "classes":
        return "their name says so"
    names = names_near(Path(first).parent, pairs.top)
    if names and len(set(names.by_value.values())) > 1 and not _has_class_masks(first, pairs):
        return f"{names.file} names several classes, which no other masks give"
    if all(areas[0] == [0] for areas in sample.values()):
        return "none has a background of 0"
    regions = [own for areas in sample.values() for value, own in areas.items() if value]
    broken = sum(len(own) > 1 and own[1] >= _LARGE_PIECE * own[0] for own in regions)
    if broken > max(_COMMON * len(regions), 2):
        return "many values cover several separate regions"
    found = {path: set(areas) - {0} for path, areas in sample.items() if len(areas) > 1}
    if median(map(len, found.values())) >= _MANY_VALUES or _are_tracks(found):
        return ""
    # Objects are numbered, so a mask that has a rare value has the commoner ones too.
    counts = Counter(value for own in found.values() for value in own)
    common = [value for value, _ in counts.most_common()]
    gapped = sum(own != set(common[: len(own)]) for own in found.values())
    if gapped > _COMMON * len(found) and counts.total() >= 2 * len(counts):
        return "the same few values recur, and are not a count from 1 in each mask"
    return ""


def _are_tracks(found: Mapping[str, set[int]]) -> bool:
    """Whether the masks are the frames of a time-lapse, in which each object keeps its value.

    Most values then go on to the next frame, and an object that appears gets a new, higher one.
    """
    frames = sorted(found, key=lambda path: (os.path.dirname(path), len(path), path))
    steps = [
        (found[earlier], found[later])
        for earlier, later in pairwise(frames)
        if os.path.dirname(earlier) == os.path.dirname(later)
    ]
    kept = sum(len(before & after) for before, after in steps)
    are_higher = [min(after - before) > max(before) for before, after in steps if after - before]
    return (
        median(map(len, found.values())) > 1
        and 2 * kept >= sum(len(before) for before, _ in steps) > 0
        and sum(are_higher) >= _MOSTLY * len(are_higher)
    )
