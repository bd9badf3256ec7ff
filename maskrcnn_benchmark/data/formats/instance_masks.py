"""Read a mask for each image, with a value for each object, as Penn-Fudan has them.

A second mask with a value for each class, as from labelme2voc and CVAT, gives the objects' classes.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.mask_images import (
    ClassNames,
    Region,
    Values,
    class_names_in,
    classes_under,
    read_values,
    regions_in,
    regions_of,
)
from maskrcnn_benchmark.data.formats.mask_pairing import MaskPairs, pair_masks
from maskrcnn_benchmark.data.formats.pairing import LabelFiles
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.threads import thread_map

_UNNAMED = "object"
_THREADS, _SAMPLE = 4, 100
_COMMON, _LARGE_PIECE = 1 / 3, 0.2


def read_instance_masks(top: Path, split: str | None) -> AnnotationTable:
    """An image without a mask is left out, and one whose mask is empty is background."""
    every = pair_masks(top)
    pairs, masks = every.of_split(split), defaultdict(list)
    for mask, image in pairs.images.items():
        masks[image].append(mask)
    if not masks:
        raise InputError(f"The masks in {top} have no images. Name each after its image.")
    is_binary = _are_binary(top)
    lists = {image: _names_near(Path(own[0]).parent, top) for image, own in masks.items()}

    def read(image: str) -> list[tuple[tuple[int, ...], list[tuple[str, Region]], list[str]]]:
        companions = [*every.companions[image], *(masks[image] if lists[image] else ())]
        classes = next((path for path in companions if every.kinds.get(path) == "classes"), "")
        return [_read(mask, classes, lists[image], is_binary) for mask in masks[image]]

    contents = dict(zip(masks, thread_map(read, masks, _THREADS), strict=True))
    root = Path(os.path.commonpath({os.path.dirname(image) for image in masks}))
    builder = TableBuilder(top, root)
    used = {name for files in contents.values() for _, found, _ in files for name, _ in found}
    listed = [name for names in lists.values() if names for name in names.by_value.values()]
    names = listed if listed and used <= set(listed) else sorted(used, key=lambda n: (len(n), n))
    labels = {name: label for label, name in enumerate(dict.fromkeys(names or [_UNNAMED]), 1)}
    for name, label in labels.items():
        builder.add_class(label, name)
    for image, files in contents.items():
        id, (height, width) = os.path.relpath(image, root), files[0][0]
        builder.add_image(id, id, width, height)
        for repair in (repair for *_, repairs in files for repair in repairs):
            builder.add_repair(repair)
        for number, (name, one) in enumerate((o for _, found, _ in files for o in found), 1):
            builder.add_object(
                id, labels[name], id=number, box=one.box, area=one.area, mask=one.mask
            )
    others = [path for image in masks for path in every.companions[image]]
    others += {names.file for names in lists.values() if names}
    accounts = Accounts(list(pairs.images), others + every.lists, pairs.lone)
    return replace(builder.build(), accounts=accounts)


def _read(
    path: str, class_mask: str, names: ClassNames | None, is_binary: bool
) -> tuple[tuple[int, ...], list[tuple[str, Region]], list[str]]:
    """A mask's shape, its objects with their classes, and the repairs."""
    values, repairs = read_values(path), []
    regions = regions_in(values, path)
    if is_binary and len(regions) == 1:
        values = _pieces(values == regions[0].value)
        if len(regions := regions_of(values, path)) > 1:
            repairs.append(f"mask is binary, so each connected region is one object: {path}")
    if not class_mask:
        only = set(names.by_value.values()) if names else set()
        name = only.pop() if len(only) == 1 else _UNNAMED
        return values.shape, [(name, region) for region in regions], repairs
    found = list(zip(classes_under(regions, values, class_mask, names), regions, strict=True))
    repairs += [
        f"object has no class in its class mask, left out: {path}, value {region.value}"
        for name, region in found
        if not name
    ]
    return values.shape, [(name, region) for name, region in found if name], repairs


def _pieces(mask: np.ndarray) -> Values:
    return np.asarray(cv2.connectedComponents(mask.view(np.uint8))[1], np.int32)


@once
def _names_near(folder: Path, top: Path) -> ClassNames | None:
    """The nearest list of classes, up to the top, or up to the folder above a split's."""
    last = top.parent if split_named(top.name) else top
    above = (up for up in (folder, *folder.parents) if up.is_relative_to(last))
    return next(filter(None, map(class_names_in, above)), None)


@once
def _are_binary(top: Path) -> bool:
    """Whether the masks only tell objects from the background. Semantic masks are refused.

    A sample of all splits decides, unless names say that the values are objects.
    """
    pairs = pair_masks(top)
    paths = list(pairs.images)
    if len(set(pairs.images.values())) < len(paths):  # Each file is one object.
        return False
    sample = {path: _areas(path) for path in paths[:: len(paths) // _SAMPLE + 1]}
    found = [set(areas) - {0} for areas in sample.values()]
    values = set().union(*found)
    if pairs.kinds.get(paths[0]) == "objects":
        return values == {255}
    if len(values) < 2:
        return True
    if sign := _semantic_sign(sample, found, pairs):
        raise InputError(
            f"The masks in {os.path.dirname(paths[0])} look semantic, with a value for each class "
            f"and not for each object: {sign}. Export instance masks. If these are such, name "
            "their folder `instances`."
        )
    return False


def _areas(path: str) -> dict[int, list[int]]:
    """The areas of the connected regions of each value, the largest first. 0 has its total."""
    values = read_values(path)
    areas = {0: [int((values == 0).sum())]}
    for region in regions_in(values, path):
        x, y, width, height = region.box
        pieces = _pieces(values[y : y + height, x : x + width] == region.value)
        areas[region.value] = sorted(np.bincount(pieces.ravel())[1:].tolist(), reverse=True)
    return areas


def _semantic_sign(
    sample: dict[str, dict[int, list[int]]], found: Sequence[set[int]], pairs: MaskPairs
) -> str:
    first = next(iter(sample))
    if pairs.kinds.get(first) == "classes":
        return "their name says so"
    names = _names_near(Path(first).parent, pairs.top)
    has_classes = any(pairs.kinds.get(p) for p in pairs.companions[pairs.images[first]])
    if names and len(set(names.by_value.values())) > 1 and not has_classes:
        return f"{names.file} names several classes, which no other masks give"
    if all(areas[0] == [0] for areas in sample.values()):
        return "none has a background of 0"
    regions = [own for areas in sample.values() for value, own in areas.items() if value]
    broken = sum(len(own) > 1 and own[1] >= _LARGE_PIECE * own[0] for own in regions)
    if broken > max(_COMMON * len(regions), 2):
        return "many values cover several separate regions"
    # Objects are numbered, so a mask that has a rare value has the commoner ones too.
    counts = Counter(value for own in found for value in own)
    common = [value for value, _ in counts.most_common()]
    gapped = sum(own != set(common[: len(own)]) for own in found)
    if gapped > _COMMON * sum(map(bool, found)) and counts.total() >= 2 * len(counts):
        return "the same few values recur, and are not a count from 1 in each mask"
    return ""


FORMAT = Format(
    "instance masks",
    read=read_instance_masks,
    label_files=LabelFiles(".png", lambda path: True, pair=pair_masks),
    is_last_resort=True,
)
