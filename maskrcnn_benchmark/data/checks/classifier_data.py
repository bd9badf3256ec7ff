"""Describe and validate a classifier's data, by the tests that its training applies."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import read_labelled_images, unknown_class
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.checks.mirroring import limit_flips
from maskrcnn_benchmark.data.checks.overview import Contents, DataCheck, SetCheck, verdict
from maskrcnn_benchmark.data.checks.validation import Budget, find_near_names
from maskrcnn_benchmark.data.formats.format import LabelledImages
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
    """`folders` are the training and the test folder under `top`."""
    sets, parts = [], []
    for folder, is_train in zip(folders, (True, False), strict=True):
        findings, contents = [], None
        try:
            parts.append(part := read_labelled_images(cfg, str(folder), is_train))
        except InputError as error:
            findings.append(Finding("error", str(error).removesuffix(".")))
        else:
            contents, findings = _examine(folder, part, budget, channels_of(cfg))
            if error_text := unknown_class(str(folder), part, parts[0].names):
                findings.append(Finding("error", error_text.removesuffix(".")))
            findings += find_near_names([*parts[0].names, *part.names])
            findings += limit_flips(cfg, part.names)[1] if is_train else ()
            if absent := sorted(set(parts[0].names) - set(part.names)):
                findings.append(Finding("note", "classes without images", absent))
        name = "train" if is_train else "test" if "test" in folder.name.lower() else "val"
        plain = list(map(asdict, findings))
        sets.append(
            SetCheck(
                name=name, entry=str(folder), training=is_train, contents=contents, findings=plain
            )
        )
    if len(parts) == len(folders):
        sets[0]["findings"] += map(asdict, [*_unused(top, parts), *_copies(parts)])
    return verdict(sets)


def _examine(
    folder: Path, part: LabelledImages, budget: Budget, channels: Channels
) -> tuple[Contents, list[Finding]]:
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


def _size(channels: Channels, item: str | np.ndarray) -> tuple[int, int] | str:
    """An image's width and height, or what is wrong with it."""
    if not isinstance(item, str):
        return item.shape[1], item.shape[0]
    try:
        check_image(item, None, channels)
        return read_size(item)
    except InputError as error:
        return str(error).removesuffix(".")


def _decoding_fault(channels: Channels, item: str | np.ndarray) -> str:
    try:
        if isinstance(item, str):
            read_values(item, None, channels)
    except InputError as error:
        return str(error).removesuffix(".")
    return ""


def _copies(parts: Sequence[LabelledImages]) -> Iterator[Finding]:
    paths = [item for part in parts for item in part.items if isinstance(item, str)]
    if cases := [
        f"{paths[n]} is {paths[first]}" for first, *rest in identical(paths) for n in rest
    ]:
        yield Finding("warning", "image is identical to another", cases)


def _unused(top: Path, parts: Sequence[LabelledImages]) -> Iterator[Finding]:
    used = set(real_paths(item for part in parts for item in part.items if isinstance(item, str)))
    images = list(tree_of(top).paths(*IMAGE_SUFFIXES))
    if rest := [path for path, real in zip(images, real_paths(images)) if real not in used]:
        yield Finding("note", "image is in neither of these two folders, and is not used", rest)
