"""Describe and validate a classifier's data, by the tests that its training applies."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import read_labelled_images, unknown_class
from maskrcnn_benchmark.data.checks.findings import Finding, as_json
from maskrcnn_benchmark.data.checks.mirroring import limit_flips
from maskrcnn_benchmark.data.checks.overview import Contents, DataCheck, SetCheck, verdict
from maskrcnn_benchmark.data.checks.validation import Budget, find_near_names
from maskrcnn_benchmark.data.formats.format import ImageItem, LabelledImages
from maskrcnn_benchmark.data.formats.pairing import real_paths, tree_of
from maskrcnn_benchmark.data.identical import identical
from maskrcnn_benchmark.data.media.channels import Channels, channels_of
from maskrcnn_benchmark.data.media.images import (
    IMAGE_SUFFIXES,
    check_image,
    read_size,
    read_values,
)
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.threads import thread_map

_THREADS = 4


def check_classifier_data(
    top: Path, folders: tuple[Path, Path], cfg: Config, budget: Budget
) -> DataCheck:
    """Describe and validate a classifier's `folders`: the training and the test one under `top`."""
    sets = []
    parts = []
    for folder, is_train in zip(folders, (True, False), strict=True):
        findings: list[Finding] = []
        contents = None
        try:
            part = read_labelled_images(cfg, str(folder), is_train)
        except InputError as error:
            findings.append(Finding("error", str(error).removesuffix(".")))
        else:
            parts.append(part)
            contents, findings = _examine(folder, part, budget, channels_of(cfg))
            if error_text := unknown_class(str(folder), part, parts[0].names):
                findings.append(Finding("error", error_text.removesuffix(".")))
            findings += find_near_names([*parts[0].names, *part.names])
            if is_train:
                findings += limit_flips(cfg, part.names)[1]
            if absent := sorted(set(parts[0].names) - set(part.names)):
                findings.append(Finding("note", "classes without images", absent))
        if is_train:
            name = "train"
        elif "test" in folder.name.lower():
            name = "test"
        else:
            name = "val"
        sets.append(
            SetCheck(
                name=name,
                entry=str(folder),
                training=is_train,
                contents=contents,
                findings=as_json(findings),
            )
        )
    if len(parts) == len(folders):
        sets[0]["findings"] += as_json([*_unused(top, parts), *_copies(parts)])
    return verdict(sets)


def _examine(
    folder: Path, part: LabelledImages, budget: Budget, channels: Channels
) -> tuple[Contents, list[Finding]]:
    """Count one split's classes and sizes, and report the unusable images in a sample of it."""
    opened = part.items[:: int(max(np.ceil(len(part) / budget.images), 1))]
    sizes = list(thread_map(partial(_size, channels), opened, _THREADS))
    sound = [item for item, size in zip(opened, sizes, strict=True) if not isinstance(size, str)]
    sides = np.array([size for size in sizes if not isinstance(size, str)]).reshape(-1, 2)
    decoded = sound[:: int(max(np.ceil(sides.prod(axis=1).sum() / budget.pixels), 1))]
    faults = [size for size in sizes if isinstance(size, str)]
    faults += filter(None, thread_map(partial(_decoding_fault, channels), decoded, _THREADS))
    counts = np.bincount(part.labels, minlength=len(part.names)).tolist()
    contents = Contents(
        image_folder=str(folder),
        images=len(part),
        images_used=len(part),
        images_opened=len(opened),
        images_decoded=len(decoded),
        objects=0,
        crowds=0,
        masks=0,
        keypoints=0,
        most_objects=0,
        classes={name: {"images": n} for name, n in zip(part.names, counts, strict=True)},
        sizes={
            name: [round(value) for value in np.quantile(values, (0, 0.5, 1)).tolist()]
            for name, values in zip(("image width", "image height"), sides.T, strict=True)
            if len(values)
        },
    )
    return contents, [Finding("error", "images cannot be used", faults)] if faults else []


def _size(channels: Channels, item: ImageItem) -> tuple[int, int] | str:
    """An image's width and height, or what is wrong with it."""
    if not isinstance(item, str):
        assert isinstance(item, np.ndarray)  # A folder holds no data set of a user's own.
        return item.shape[1], item.shape[0]
    try:
        check_image(item, None, channels)
        return read_size(item)
    except InputError as error:
        return str(error).removesuffix(".")


def _decoding_fault(channels: Channels, item: ImageItem) -> str:
    """Decode an image file, and return the error's message, or "" if there is none."""
    try:
        if isinstance(item, str):
            read_values(item, None, channels)
    except InputError as error:
        return str(error).removesuffix(".")
    return ""


def _copies(parts: Sequence[LabelledImages]) -> Iterator[Finding]:
    """Warn of image files with identical content, within a split or across splits."""
    paths = [item for part in parts for item in part.items if isinstance(item, str)]
    cases = [f"{paths[n]} is {paths[first]}" for first, *rest in identical(paths) for n in rest]
    if cases:
        yield Finding("warning", "image is identical to another", cases)


def _unused(top: Path, parts: Sequence[LabelledImages]) -> Iterator[Finding]:
    """Note the images under `top` that are in none of the splits."""
    used = set(real_paths(item for part in parts for item in part.items if isinstance(item, str)))
    images = list(tree_of(top).paths(*IMAGE_SUFFIXES))
    rest = [path for path, real in zip(images, real_paths(images)) if real not in used]
    if rest:
        yield Finding("note", "image is in neither of these two folders, and is not used", rest)
