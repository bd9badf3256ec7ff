"""Images whose pixels say which object, or which class, lies there. 0 is the background."""

import io
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks.limits import MAX_OBJECTS
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.parsing import children, folded, read_lines
from maskrcnn_benchmark.data.media.images import read_labels
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.errors import InputError

Values = NDArray[np.int32]
"""The value of each pixel, [H, W]. That of a colour is 0xRRGGBB, plus `_COLOUR`."""

BORDER = 255
"""VOC's value for the unlabelled pixels around objects."""
OBJECT_MASKS = "SegmentationObject"
"""VOC's folder for the masks with a value for each object."""
CLASS_MASKS = "SegmentationClass"
"""VOC's folder for the masks with a value for each class."""

_COLOUR = 1 << 24
_NAME_LISTS = ("class_names.txt", "labelmap.txt", "classes.txt", "labels.txt")
_SOLID = 0.05
"""A value that fills less of its box than this is scattered."""
_VOID_VALUES = (BORDER, 999, 9_999, 10_000, 2**15 - 1, 2**16 - 1, 2**31 - 1)
_LAST_VALUES = {*range(250, 2**8), *range(65_530, 2**16)}
"""The last few values of 8 and of 16 bits, which data sets also use for unlabelled pixels."""
_LEAST_VOID = 100
_VOID_GAP = 8
_FULL_COUNT = 0.8
"""Values are a count of objects if they have this share of the numbers up to their highest."""
_WIDEST_BORDER = 10
_UNSIGNED_VOID = 2**32 - 1
_BLURRED_VALUES = 16
_MOST_SCATTERED = 0.8
# VOC's palette deals the bits of an index out to red, green and blue, from their highest bit down.
_PALETTE = [
    [sum((n >> (3 * turn + band) & 1) << (7 - turn) for turn in range(3)) for band in range(3)]
    for n in range(256)
]
_INDICES = {_COLOUR | r << 16 | g << 8 | b: n for n, (r, g, b) in enumerate(_PALETTE)}


@dataclass(frozen=True)
class Region:
    """The pixels of one value in a mask image. `box` is x, y, width, height."""

    value: int
    mask: Rle
    box: tuple[int, int, int, int]
    area: int


@dataclass(frozen=True)
class ClassNames:
    """What the values of class masks stand for."""

    by_value: Mapping[int, str]
    file: str = ""
    are_colours: bool = False

    @staticmethod
    def numbered(names: Sequence[str], file: str = "") -> "ClassNames":
        """The classes whose values count from 1 in the order of `names`."""
        return ClassNames(dict(enumerate(names, 1)), file)


def read_values(path: str, as_colours: bool = False) -> Values:
    """Read a mask image as one integer for each pixel, [H, W].

    Colours that are all grey, or all of VOC's palette, become their indices unless `as_colours`.
    """
    stored, palette = read_labels(path)
    if palette is not None and as_colours:
        stored = palette.take(stored[..., 0], axis=0, mode="clip")
    if stored.shape[2] == 1:
        return _as_numbers(stored[..., 0], path)
    red, green, blue = stored.transpose(2, 0, 1)
    if stored.dtype != np.uint8:
        if not ((red == green) & (green == blue)).all():
            raise InputError(f"The mask {path} has deep colours. Save it as grey, or with 8 bits.")
        return _as_numbers(red, path)
    values: Values = _COLOUR | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    values[values == _COLOUR] = 0
    flat = values.ravel()
    colours = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], [0, flat[0]]))
    if as_colours:
        return values
    if all(colour in _INDICES for colour in colours[1:].tolist()):
        indices = np.array([0, *(_INDICES[colour] for colour in colours[1:].tolist())], np.int32)
        return indices[np.searchsorted(colours, values)]
    return values & 0xFF if ((red == green) & (green == blue)).all() else values


def _as_numbers(stored: NDArray[np.number], path: str) -> Values:
    """Convert a mask's pixels to int32, and refuse fractions. `path` names it in the error.

    Numbers that need more than 32 bits are exchanged for unused ones.
    """
    if stored.dtype.kind == "f":
        stored = np.nan_to_num(stored, nan=0, posinf=0, neginf=0)
        if (stored % 1).any():
            raise InputError(
                f"The mask {path} has fractions, as a map of probabilities does. Save it with a "
                "whole number for each object."
            )
    bounds = np.iinfo(np.int32)
    if bounds.min <= int(stored.min()) and int(stored.max()) <= bounds.max:
        return stored.astype(np.int32)
    found, places = np.unique(stored, return_inverse=True)
    taken = set(found.tolist())
    unused = (number for number in itertools.count(1) if number not in taken)
    numbers = []
    for value in map(int, found.tolist()):
        if value < 0 or value == _UNSIGNED_VOID:
            numbers.append(-1)
        else:
            numbers.append(value if value <= bounds.max else next(unused))
    return np.array(numbers, np.int32)[places].reshape(stored.shape)


def encode_values(values: Values) -> bytes:
    """Encode a mask as a PNG: with VOC's palette, or of 16 bits if a value reaches `BORDER`."""
    if values.max() < BORDER:
        image = Image.fromarray(values.astype(np.uint8))
        image.putpalette(np.asarray(_PALETTE, np.uint8).tobytes())
    else:
        image = Image.fromarray(values.astype(np.uint16))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def instance_runs(ids: Values) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each value in `ids`, with the cumulative run lengths of its mask in column order."""
    flat = ids.ravel("F")
    edges = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]])
    order = np.argsort(flat[edges[:-1]], kind="stable")
    values, starts = np.unique(flat[edges[order]], return_index=True)
    for value, runs in zip(values.tolist(), np.split(order, starts[1:]), strict=True):
        ends = np.column_stack([edges[runs], edges[runs + 1]]).ravel()
        yield value, ends if ends[-1] == flat.size else np.append(ends, flat.size)


def regions_of(values: Values, path: str) -> list[Region]:
    """A region for each value of a mask other than 0. `path` names the file in errors."""
    height, width = values.shape
    regions = []
    for value, ends in instance_runs(values):
        if value:
            counts = np.diff(ends, prepend=0)
            mask = Rle(counts.tolist(), (height, width))
            area = int(counts[1::2].sum())
            regions.append(Region(value, mask, rle.bounding_box(ends, height), area))
        if len(regions) > MAX_OBJECTS:
            raise InputError(f"{path} has over {MAX_OBJECTS:,} objects. Cut the image into tiles.")
    return regions


def regions_in(values: Values, path: str) -> list[Region]:
    """Like `regions_of`, but refuse a mask that was blurred by smoothing or compression."""
    regions = regions_of(values, path)
    scattered = sum(r.area < max(_SOLID * r.box[2] * r.box[3], 2) for r in regions)
    if scattered > max(_BLURRED_VALUES, _MOST_SCATTERED * len(regions)):
        raise InputError(
            f"{path} has {len(regions)} values, most of them in scattered pixels, as after "
            "smoothing or compression. Export the masks again, and resize them only by nearest "
            "neighbour."
        )
    return regions


def void_values(found: Collection[int], path: str, has_zeros: bool = True) -> set[int]:
    """Which of the values `found` in masks mark unlabelled pixels. `path` is one of those masks.

    Such a value is negative, or stands far above the objects' numbers. In a mask without zeros,
    an unusual one is more likely the background, which validation then refuses.
    """
    counted = sorted(value for value in found if value > 0)
    if not counted:
        return set()
    void = {value for value in found if value < 0}
    if has_zeros:
        void |= _values_beyond_count(counted)
    *others, top = counted
    if top not in _VOID_VALUES:
        return void
    is_vocs = folded(os.path.basename(os.path.dirname(path))) == folded(OBJECT_MASKS)
    is_count = bool(others) and (others[0] < _VOID_GAP or 1 in np.diff(others))
    if top == BORDER:
        is_void = (is_vocs or is_count) and max(others, default=0) < BORDER - _VOID_GAP
    else:
        is_void = bool(others) and 3 * others[-1] < top
    return void | {top} if is_void else void


def _values_beyond_count(counted: Sequence[int]) -> set[int]:
    """The one or two marks, such as 254, that follow a count of objects from 1 after a wide gap.

    `counted` is sorted. Numbers with many gaps, as in a part of a larger mask, show no such mark.
    """
    gaps = np.flatnonzero(np.diff([0, *counted]) > _VOID_GAP)
    count = int(gaps[0]) if len(gaps) else 0
    if not count or count < _FULL_COUNT * counted[count - 1]:
        return set()
    beyond = set(counted[count:])
    if len(beyond) <= 2 and beyond <= _LAST_VALUES:
        return beyond
    is_high_byte = max(_LEAST_VOID, 3 * count) <= counted[-1] <= BORDER
    return beyond if len(beyond) == 1 and is_high_byte else set()


def hides_objects(values: Values, void: Collection[int]) -> bool:
    """Whether the unlabelled pixels are more than thin borders around the objects."""
    is_void = np.isin(values, list(void))
    if not is_void.any():
        return False
    is_outside = is_void | (values == 0)
    distances = cv2.distanceTransform(is_outside.view(np.uint8), cv2.DIST_C, 3)[is_void]
    count, pieces = cv2.connectedComponents(is_void.view(np.uint8))
    touching = np.unique(pieces[is_void][distances <= 1])
    return bool(distances.max() > _WIDEST_BORDER or len(touching) < count - 1)


@once
def class_names_in(folder: Path) -> ClassNames | None:
    """Read the list of classes in a folder, or return None if it has none.

    That is labelme's `class_names.txt`, CVAT's `labelmap.txt`, or a plain list of names.
    """
    files = {folded(path.name): path for path in children(folder)}
    file = next((files[name] for name in _NAME_LISTS if name in files), None)
    if file is None:
        return None
    lines = read_lines(file)
    if folded(file.name) != "labelmap.txt":
        names = lines[1:] if lines[:1] == ["__ignore__"] else lines
        if names and folded(names[0]).strip("_") == "background":
            names = names[1:]
        return ClassNames.numbered(names, str(file))
    by_value = {}
    for index, line in enumerate(line for line in lines if not line.startswith("#")):
        try:
            name, colour = line.rsplit(":", 3)[:2]
            red, green, blue = map(int, colour.split(",")) if colour else _PALETTE[index]
        except (ValueError, IndexError) as error:
            raise InputError(f"{file}: {line!r} is not NAME:R,G,B::. Correct it.") from error
        if folded(name) != "background":
            by_value[_COLOUR | red << 16 | green << 8 | blue] = name
            by_value[index] = name
    return ClassNames(by_value, str(file), are_colours=True)


def classes_under(
    regions: Sequence[Region], values: Values, path: str, names: ClassNames | None
) -> list[str]:
    """The class that the class mask at `path` gives to most of each region, "" for background.

    `values` is the object mask that the regions are from.
    """
    classes = read_values(path, bool(names and names.are_colours))
    if classes.shape != values.shape:
        raise InputError(f"{path} is not of the size of its object mask. Export both again.")
    found = []
    for region in regions:
        x, y, width, height = region.box
        window = np.s_[y : y + height, x : x + width]
        options, counts = np.unique(
            classes[window][values[window] == region.value], return_counts=True
        )
        value = int(options[counts.argmax()])
        text = f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)
        if names and value in names.by_value:
            found.append(names.by_value[value])
        elif value in (0, BORDER):
            found.append("")
        elif names:
            raise InputError(
                f"{path} has the class {text}, which {names.file or 'the data set'} does not name. "
                "List the classes in class_names.txt, in the order of their values."
            )
        else:
            found.append(text)
    return found
