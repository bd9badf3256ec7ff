"""Recognise a background that was read as an object, as from a mask of black objects on white."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.table import AnnotationTable

_SLACK_PIXELS = 1.5
_MOST = 0.5
_FULL = 0.9999
_PROBES = 256
"""The side of the grid on which polygons are drawn."""


def backgrounds_as_objects(table: AnnotationTable) -> Iterator[Finding]:
    """Yield an error if most images have a mask that is really their background.

    A close-up can look like a background, so a few such images are accepted.
    """
    if table.is_rotated:
        return
    if not are_most(len(np.unique(table.object_rows()[_spans_image(table)])), table):
        return
    found = rows_with_background(table)
    if are_most(len(found), table):
        what = (
            "a mask spans the whole image and surrounds the rest, so it is the background and no "
            "object. Remove it. In images of masks, make the background 0 or black, by inverting "
            "them if it is white"
        )
        yield Finding("error", what, [table.file_names[row] for row in found])


def are_most(count: int, table: AnnotationTable) -> bool:
    """Whether `count` images are more than half of those that have masks."""
    return count > _MOST * len(np.unique(table.object_rows()[table.has_mask()]))


def rows_with_background(table: AnnotationTable) -> list[int]:
    """The images with a mask that reaches all four edges and covers most of the outermost pixels.

    One that fills its image and is alone there surrounds nothing, as in a tile of a large object.
    """
    rows = table.object_rows()
    counts = np.diff(table.object_starts)
    found = set()
    for index in np.flatnonzero(_spans_image(table)).tolist():
        row = int(rows[index])
        border, whole = _covered_shares(table, index, table.size(row))
        if border > _MOST and (whole < _FULL or counts[row] > 1):
            found.add(row)
    return sorted(found)


def _spans_image(table: AnnotationTable) -> NDArray[np.bool_]:
    """Which objects have a mask, and a box that is the whole image, [O]."""
    starts = table.boxes[:, :2]
    ends = starts + table.boxes[:, 2:]
    sizes = table.sizes[table.object_rows()]
    spans = np.all((starts <= _SLACK_PIXELS) & (ends >= sizes - _SLACK_PIXELS), axis=1)
    return np.asarray(spans & table.has_mask() & ~table.crowd)


def _covered_shares(
    table: AnnotationTable, index: int, size: tuple[int, int]
) -> tuple[float, float]:
    """The share of the image's outermost pixels that a mask covers, and the share of all."""
    width, height = size
    ends = table.run_ends[table.run_starts[index] : table.run_starts[index + 1]]
    if not len(ends):
        # The grid leaves out a margin of one pixel, through which traced polygons may run.
        scale = _PROBES / (np.array(size) - 2).clip(min=1)
        shapes = (np.reshape(polygon, (-1, 2)) for polygon in table.polygons(index))
        polygons = [((shape - 1) * scale).ravel().tolist() for shape in shapes]
        mask = rle.rasterise(polygons, (_PROBES, _PROBES)) > 0
        edges = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
        return float(edges.mean()), float(mask.mean())
    top = np.arange(width) * height  # Runs go down the columns.
    left = np.arange(height)
    pixels = np.concatenate([top, top + height - 1, left, left + (width - 1) * height])
    is_inside = np.searchsorted(ends, pixels, side="right") % 2 == 1
    return float(is_inside.mean()), float(table.run_lengths(index)[1::2].sum() / (width * height))
