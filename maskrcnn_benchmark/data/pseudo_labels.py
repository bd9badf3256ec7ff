"""Pseudo-labels: a model's detections, added to a training table beside people's labels.

They exist only in the memory and the checkpoints of a run, so nothing is ever scored against them.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.rle import decompress
from maskrcnn_benchmark.data.table import AnnotationTable, starts_of
from maskrcnn_benchmark.errors import InputError

PSEUDO_ID = -1
"""The id that marks an object of a table as a model's."""


class PseudoLabel(msgspec.Struct, array_like=True):
    """One detected object, in the pixels of its image."""

    file_name: str
    label: int
    box: tuple[float, float, float, float]  # x, y, width, height
    mask: str = ""
    """COCO's compressed run lengths, if the object has a mask."""
    corners: tuple[float, ...] = ()
    """The x and y of four corners, if it is a rotated box."""


def with_pseudo_labels(table: AnnotationTable, found: Sequence[PseudoLabel]) -> AnnotationTable:
    """The table with these objects after each image's own. They have no labelled keypoints."""
    rows = {name: row for row, name in enumerate(table.file_names)}
    if missing := [one.file_name for one in found if one.file_name not in rows]:
        raise InputError(
            f"The run has labelled {missing[0]} with the classes that it keeps, but {table.source} "
            "no longer has an image of that name. Restore the name, or choose another OUTPUT_DIR."
        )
    found = sorted(found, key=lambda one: rows[one.file_name])
    count = len(found)
    owners = np.array([rows[one.file_name] for one in found], np.int64)
    boxes = np.array([one.box for one in found], np.float64).reshape(count, 4)
    corners = np.array([one.corners for one in found], np.float64).reshape(-1, 2)
    masks = decompress([one.mask for one in found])
    runs = [np.cumsum(() if lengths is None else lengths).astype(np.int32) for lengths in masks]

    def appended(starts: NDArray[np.int64], lengths: Sequence[int] | NDArray) -> NDArray[np.int64]:
        """The `starts` of an array that gets further pieces of these lengths."""
        return np.concatenate([starts, starts[-1] + starts_of(lengths)[1:]])

    # A second copy of each image holds its new objects, and is then put beside the first.
    images = len(table)
    doubled = replace(
        table,
        image_ids=table.image_ids * 2,
        file_names=table.file_names * 2,
        sizes=np.tile(table.sizes, (2, 1)),
        object_starts=appended(table.object_starts, np.bincount(owners, minlength=images)),
        object_ids=np.concatenate([table.object_ids, np.full(count, PSEUDO_ID)]),
        labels=np.concatenate([table.labels, np.array([one.label for one in found], np.int64)]),
        boxes=np.concatenate([table.boxes, boxes]),
        areas=np.concatenate([table.areas, boxes[:, 2:].prod(1)]),
        crowd=np.pad(table.crowd, (0, count)),
        degenerate=np.concatenate([table.degenerate, (boxes[:, 2:] <= 0).any(1)]),
        polygon_starts=appended(table.polygon_starts, [bool(one.corners) for one in found]),
        vertex_starts=appended(table.vertex_starts, [4] * (len(corners) // 4)),
        vertices=np.concatenate([table.vertices, corners]),
        run_starts=appended(table.run_starts, [len(ends) for ends in runs]),
        run_ends=np.concatenate([table.run_ends, *runs]),
        keypoints=np.pad(table.keypoints, ((0, count), (0, 0), (0, 0))),
        scores=None,
    )
    paired = doubled.select(np.arange(2 * images).reshape(2, images).T.ravel())
    return replace(
        paired,
        image_ids=table.image_ids,
        file_names=table.file_names,
        sizes=table.sizes,
        object_starts=paired.object_starts[::2].copy(),
    )
