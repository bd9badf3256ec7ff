"""Tell splits by their names, and hold images out where a data set has no validation split."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

SPLITS = ("train", "val", "test")
HOLD_OUT = 0.2
"""The share of images that validates a data set without a validation split."""

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?))"
    r"(?![a-z])"
)
_COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")
"""Roboflow's augmented copies of one image differ in this alone."""


def split_in(name: str) -> str | None:
    """The split that a name mentions: "val" for `instances_valid2017`."""
    match = _WORD.search(name.lower())
    return match.lastgroup if match else None


def split_named(name: str) -> str | None:
    """The split that is the whole name."""
    match = _WORD.fullmatch(name.lower())
    return match.lastgroup if match else None


def split_of(source: Path, top: Path) -> str | None:
    """The split that the source's name mentions, or else its nearest folder's name under `top`.

    `top` counts only if it is named for nothing else: "pump test" is a data set, not a split.
    """
    mentioned = map(split_in, reversed(source.relative_to(top).parts))
    return next(filter(None, mentioned), split_named(top.name))


def held_out(table: AnnotationTable, share: float) -> NDArray[np.bool_]:
    """Which images are for validation, [I]: those whose names have the lowest hashes.

    Both sides get labelled images, and where it can be, every class stays in training.
    """
    copies = defaultdict(list)
    for row, name in enumerate(table.file_names):
        original = unicodedata.normalize("NFC", _COPY_SUFFIX.sub("", name))
        copies[hashlib.sha256(original.encode(errors="replace")).digest()].append(row)
    groups = [copies[key] for key in sorted(copies)]
    labels = [{n for row in g for n in table.labels[table.objects(row)].tolist()} for g in groups]
    labelled = [index for index, own in enumerate(labels) if own]
    empty = [index for index, own in enumerate(labels) if not own]
    if not labelled:
        raise InputError(f"{table.source} has no labelled images. Export it with its labels.")
    if len(labelled) < 2:
        raise InputError(
            f"{table.source} has one labelled image, too few to hold some out for validation. "
            "Label more, or set DATASETS.HOLD_OUT 0."
        )
    wanted = min(max(round(share * len(labelled)), 1), len(labelled) - 1)
    left = Counter(label for own in labels for label in own)
    chosen: list[int] = []
    for index in labelled:
        if len(chosen) < wanted and all(left[label] > 1 for label in labels[index]):
            chosen.append(index)
            left.subtract(labels[index])
    held = np.zeros(len(table), bool)
    for index in (chosen or labelled[:1]) + empty[: round(share * len(empty))]:
        held[groups[index]] = True
    return held
