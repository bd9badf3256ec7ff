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
_COMMON = 1 / 3
_LARGE_PIECE = 0.2
_MANY_VALUES = 20
"""No semantic mask has this many classes with each in one piece."""
_MOSTLY = 0.8
_PER_CLASS = 1000
_FIRST_NUMBERS = 50
_ALL_NUMBERS = 500
"""Where a value is 1000 times a class plus a number, the numbers start and end below these."""


@dataclass(frozen=True)
class MaskEncoding:
    """What the pixel values of a data set's masks stand for."""

    is_binary: bool
    """Whether the masks only tell objects from the background."""
    values: frozenset[int] = frozenset()
    """The values in the sample. One that is rare in a mask may be part of a count in the set."""


def connected_regions(mask: NDArray[np.bool_]) -> Values:
    """Number the connected regions of a binary mask from 1, [H, W]. The background is 0."""
    return np.asarray(cv2.connectedComponents(mask.view(np.uint8))[1], np.int32)


@once
def names_near(folder: Path, top: Path) -> ClassNames | None:
    """Find the nearest list of class names, in `folder` or above it up to `top`.

    If `top` is a split's folder, the folder above it is searched too.
    """
    last = top.parent if split_named(top.name) else top
    for above in (folder, *folder.parents):
        if above.is_relative_to(last):
            names = class_names_in(above)
            if names:
                return names
    return None


@once
def mask_encoding_of(top: Path) -> MaskEncoding:
    """Infer what the values of the masks under `top` stand for, from a sample of all splits.

    Masks whose values are not just objects, such as semantic masks, are refused.
    """
    pairs = pair_masks(top)
    paths = list(pairs.images)
    if len(set(pairs.images.values())) < len(paths):  # Each file is one object.
        return MaskEncoding(is_binary=False)
    folder = os.path.dirname(paths[0])
    sample = {path: _region_areas(path) for path in paths[:: len(paths) // _SAMPLE + 1]}
    every = frozenset().union(*sample.values()) - {0}
    values = every - void_values(every, paths[0])
    if _are_classes_and_numbers(values) and not _has_class_masks(paths[0], pairs):
        raise InputError(
            f"The masks in {folder} have values such as {max(values)}, which look like 1000 times "
            "a class plus an object's number, as in MOTS. Give the objects' numbers in one folder "
            "of masks, and their classes in a second, named `class_masks`."
        )
    if pairs.kinds.get(paths[0]) == "objects":
        return MaskEncoding(is_binary=values == {255}, values=every)
    if len(values) < 2:
        return MaskEncoding(is_binary=True, values=every)
    sample = {
        path: {value: sizes for value, sizes in areas.items() if value in values or not value}
        for path, areas in sample.items()
    }
    if sign := _why_semantic(sample, pairs):
        raise InputError(
            f"The masks in {folder} look semantic, with a value for each class and not for each "
            f"object: {sign}. Export instance masks. If these are such, name their folder "
            "`instances`."
        )
    return MaskEncoding(is_binary=False, values=every)


def _region_areas(path: str) -> dict[int, list[int]]:
    """The areas of the connected regions of each value in a mask file, the largest first.

    The value 0 has only its total.
    """
    values = read_values(path)
    areas = {0: [int((values == 0).sum())]}
    for region in regions_in(values, path):
        x, y, width, height = region.box
        numbered = connected_regions(values[y : y + height, x : x + width] == region.value)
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
        and all(
            min(group) < _FIRST_NUMBERS and max(group) < _ALL_NUMBERS for group in numbers.values()
        )
    )


def _has_class_masks(mask: str, pairs: MaskPairs) -> bool:
    """Whether the image of `mask` has a further mask whose name says what its values are."""
    return any(pairs.kinds.get(path) for path in pairs.companions[pairs.images[mask]])


def _why_semantic(sample: Mapping[str, Mapping[int, list[int]]], pairs: MaskPairs) -> str:
    """Say why the masks look semantic, with a value for each class. Empty if they do not.

    `sample` has the result of `_region_areas` for each sampled mask file.
    """
    first = next(iter(sample))
    if pairs.kinds.get(first) == "classes":
        return "their name says so"
    names = names_near(Path(first).parent, pairs.top)
    if names and len(set(names.by_value.values())) > 1 and not _has_class_masks(first, pairs):
        return f"{names.file} names several classes, which no other masks give"
    if all(areas[0] == [0] for areas in sample.values()):
        return "none has a background of 0"
    regions = [sizes for areas in sample.values() for value, sizes in areas.items() if value]
    broken = sum(len(sizes) > 1 and sizes[1] >= _LARGE_PIECE * sizes[0] for sizes in regions)
    if broken > max(_COMMON * len(regions), 2):
        return "many values cover several separate regions"
    found = {path: set(areas) - {0} for path, areas in sample.items() if len(areas) > 1}
    if median(map(len, found.values())) >= _MANY_VALUES or _are_tracks(found):
        return ""
    # Objects are numbered, so a mask that has a rare value has the commoner ones too.
    counts = Counter(value for values in found.values() for value in values)
    common = [value for value, _ in counts.most_common()]
    gapped = sum(values != set(common[: len(values)]) for values in found.values())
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
    total = sum(len(before) for before, _ in steps)
    are_higher = [min(after - before) > max(before) for before, after in steps if after - before]
    return (
        median(map(len, found.values())) > 1
        and total > 0
        and 2 * kept >= total
        and sum(are_higher) >= _MOSTLY * len(are_higher)
    )
