"""Recognise boxes that are written in another form than their format's."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.table import AnnotationTable

_MOST_FRACTION = 1.05
_MANY_FRACTIONS = 0.1
_NEARLY_ALL = 0.98
_MANY_OUTSIDE = 1 / 3
"""The share of suspect boxes that is many. Read as sizes, 3 in 4 random corners reach outside."""
_ENOUGH = 3
_SLACK_PIXELS = 1.5
_SLACK_SHARE = 0.02


def normalised_boxes(table: AnnotationTable) -> Iterator[Finding]:
    """Report boxes that are fractions of the image and not pixels: an error if there are many."""
    boxes = table.boxes
    are_small = np.all(np.abs(boxes) <= _MOST_FRACTION, axis=1)
    found = are_small & np.all(boxes[:, 2:] > 0, axis=1) & np.any(boxes % 1 > 0, axis=1)
    if found.any():
        what = (
            "boxes are normalised, as fractions of the image from 0 to 1, but must be in pixels. "
            "Multiply them by the image's width and height"
        )
        are_many = found.mean() > _MANY_FRACTIONS
        yield Finding("error" if are_many else "warning", what, _cases(table, found))


def corner_boxes(table: AnnotationTable) -> Iterator[Finding]:
    """Report COCO boxes that look like x1, y1, x2, y2 in place of x, y, width, height.

    The evidence is the images' edges, the stated areas, and the polygons.
    """
    near = table.boxes[:, :2]
    far = table.boxes[:, 2:]
    sizes = table.sizes[table.object_rows()]
    slack = np.maximum(_SLACK_PIXELS, _SLACK_SHARE * sizes)
    possible = ((near <= far) & (far <= sizes + slack)).all(axis=1)
    if possible.sum() < max(1, _NEARLY_ALL * len(possible)):
        return
    outside = (near + far > sizes + slack).any(axis=1)
    matching = np.isclose(table.areas, (far - near).prod(axis=1), rtol=0.001)
    starts = table.vertex_starts[table.polygon_starts]
    outlined = np.diff(starts) > 0
    ends = np.maximum.reduceat(table.vertices, starts[:-1][outlined])
    matching[outlined] = (np.abs(ends - far[outlined]) <= _SLACK_PIXELS).all(axis=1)
    matching &= (near > slack).any(axis=1)  # At the origin, the two forms are the same.
    found = possible & (matching | outside & ~outlined)
    if (found & outside).any() or found.mean() > _MANY_OUTSIDE:
        what = (
            "boxes look like corners (x1, y1, x2, y2), but COCO's are x, y, width, height. "
            "Subtract x1 from x2 and y1 from y2, or if they are right, clip them to the image"
        )
        is_sure = found.sum() >= _ENOUGH and found.mean() > _MANY_OUTSIDE
        yield Finding("error" if is_sure else "warning", what, _cases(table, found))


def _cases(table: AnnotationTable, objects: NDArray[np.bool_]) -> list[str]:
    """Name each object that the mask `objects` [O] selects, by its image and annotation id."""
    places = zip(table.object_rows()[objects], table.object_ids[objects], strict=True)
    return [f"{table.file_names[row]}, annotation {id}" for row, id in places]
