"""Divide one data set into training and validation images, the same way on every machine."""

import dataclasses
import hashlib
import re
import unicodedata
from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import ragged
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

_COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")
"""Roboflow's augmented copies of one image differ in this alone."""


def keep_side(dataset: TableDataset, share: float, is_train: bool) -> None:
    """Reduce a data set to its training images, or to the `share` that is held out."""
    kept = np.flatnonzero(held_out(dataset.table, share) != is_train)
    dataset.table = _select(dataset.table, kept)
    dataset.rows = np.searchsorted(kept, dataset.rows[np.isin(dataset.rows, kept)])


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


def _select(table: AnnotationTable, rows: NDArray[np.int64]) -> AnnotationTable:
    object_starts, objects = ragged.take(table.object_starts, rows)
    polygon_starts, polygons = ragged.take(table.polygon_starts, objects)
    vertex_starts, vertices = ragged.take(table.vertex_starts, polygons)
    run_starts, runs = ragged.take(table.run_starts, objects)
    by_object = ("object_ids", "labels", "boxes", "areas", "crowd", "degenerate", "keypoints")
    return dataclasses.replace(
        table,
        image_ids=[table.image_ids[row] for row in rows.tolist()],
        file_names=[table.file_names[row] for row in rows.tolist()],
        sizes=table.sizes[rows],
        object_starts=object_starts,
        polygon_starts=polygon_starts,
        vertex_starts=vertex_starts,
        vertices=table.vertices[vertices],
        run_starts=run_starts,
        run_ends=table.run_ends[runs],
        **{name: getattr(table, name)[objects] for name in by_object},
    )
