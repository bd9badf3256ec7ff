"""The geometry of rotated boxes in labels. A table keeps each as its four corners in order.

Coordinates have y pointing down, so a positive angle turns a box clockwise on the screen.
"""

import cmath
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.outlines import trace
from maskrcnn_benchmark.data.table import AnnotationTable

Point = tuple[float, float]


class Rectangle(NamedTuple):
    """A rectangle around the centre `x`, `y`, turned clockwise about it by `degrees`."""

    x: float
    y: float
    width: float
    height: float
    degrees: float

    @classmethod
    def fitted(cls, corners: Sequence[Point]) -> Self:
        """The rectangle with the centre and the mean sides of four corners in order.

        Its angle is from 0 to under 360, and its width runs along the first clockwise edge.
        """
        first, second, third, fourth = (complex(*corner) for corner in corners)
        along = (second - first + third - fourth) / 2
        across = (fourth - first + third - second) / 2
        if (along.conjugate() * across).imag < 0:  # The corners go anticlockwise.
            along, across = across, along
        # The longer side says more of the direction.
        direction = along * abs(along) - 1j * across * abs(across)
        degrees = round(math.degrees(cmath.phase(direction)), 6) % 360
        centre = (first + second + third + fourth) / 4
        return cls(centre.real, centre.imag, abs(along), abs(across), degrees)

    def corners(self) -> list[Point]:
        """The four corners, clockwise from the one that was the top left before the turn."""
        turn = cmath.rect(1, math.radians(self.degrees % 360))
        signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
        offsets = [complex(x * self.width, y * self.height) / 2 * turn for x, y in signs]
        return [(self.x + offset.real, self.y + offset.imag) for offset in offsets]


def are_crossed(corners: Sequence[Point]) -> bool:
    """Whether two of the edges between four corners cross, as they do if those are out of order."""
    points = [complex(*corner) for corner in corners]
    edges = [points[n] - points[n - 1] for n in range(4)]
    turns = [(edges[n - 1].conjugate() * edges[n]).imag for n in range(4)]
    return sum(turn > 0 for turn in turns) == sum(turn < 0 for turn in turns) == 2


def corners_around(table: AnnotationTable, index: int, row: int) -> NDArray[np.float64]:
    """An object of the image in `row` as a rotated box, [4, 2].

    That is its own, or the smallest one around its mask, or else its upright box.
    """
    rings = [np.reshape(polygon, (-1, 2)) for polygon in table.polygons(index)]
    if table.is_rotated:
        return rings[0]
    lengths = table.run_lengths(index)
    if len(lengths):
        rings = trace(rle.window_of(lengths.cumsum(), table.size(row)[1]))
    if rings:
        (x, y), sides, degrees = cv2.minAreaRect(np.concatenate(rings).astype(np.float32))
        return np.array(Rectangle(x, y, sides[0], sides[1], degrees).corners())
    x, y, width, height = table.boxes[index]
    return np.array([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])


def as_rotated(
    table: AnnotationTable, is_given: NDArray[np.bool_] | None = None
) -> AnnotationTable:
    """The table with every object as a rotated box, by `corners_around`.

    `is_given` [O] marks the objects whose polygon is such a box already.
    """
    if table.is_rotated:
        return table
    count = len(table.labels)
    if is_given is None:
        is_given = np.zeros(count, bool)
    corners = np.empty((count, 4, 2))
    firsts = table.vertex_starts[table.polygon_starts[:-1][is_given]]
    corners[is_given] = table.vertices[firsts[:, None] + np.arange(4)]
    rows = table.object_rows()
    for index in np.flatnonzero(~is_given).tolist():
        corners[index] = corners_around(table, index, int(rows[index]))
    first, second = (corners[:, 2:] - corners[:, :2]).transpose(1, 0, 2)  # the diagonals
    return replace(
        table,
        is_rotated=True,
        boxes=np.hstack([corners.min(axis=1), np.ptp(corners, axis=1)]),
        areas=np.abs(first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]) / 2,
        polygon_starts=np.arange(count + 1),
        vertex_starts=4 * np.arange(count + 1),
        vertices=corners.reshape(-1, 2),
        run_starts=np.zeros(count + 1, np.int64),
        run_ends=np.zeros(0, np.int32),
    )


def area_within(corners: NDArray[np.float64], window: tuple[int, int, int, int]) -> float:
    """The area of a rotated box [4, 2] that lies in a window of x, y, width and height."""
    x, y, width, height = window
    frame = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    hull = cv2.convexHull((corners - (x, y)).astype(np.float32))
    return float(cv2.intersectConvexConvex(hull, frame)[0])
