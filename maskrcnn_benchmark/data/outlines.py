"""Turn masks into polygons, for formats that hold nothing else. A ring is [V, 2], x and y."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.rle import Window

Ring = NDArray[np.float64]

_TOLERANCE = 0.5
"""How far the middles of a mask's edges may be from the chords that replace them, in pixels."""
_LEAST_KEPT = 0.5
"""A ring is not simplified if that leaves less than this share of its area, as of a thin line."""
_AREA_ERROR = 0.003
"""The share by which a simplified ring's area may differ."""
_CENTRE_ERROR = 0.03
_FITTING_STEPS = 12
_DECIMALS = 2
"""CVAT exports this many, so a polygon that nobody edited comes back unchanged."""


def trace(window: Window) -> list[Ring]:
    """Trace the rings along the edges of a mask's pixels. The ring of a hole runs the other way."""
    mask = np.ascontiguousarray(window.mask).view(np.uint8)
    left, top, width, height = cv2.boundingRect(mask)
    if not width:
        return []
    # A contour runs through pixel centres. On a doubled mask, it rounds to the pixels' corners.
    doubled = mask[top : top + height, left : left + width].repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    origin = window.x0 + left, window.y0 + top
    rings = [((contour[:, 0] + 1) // 2 + origin).astype(float) for contour in contours]
    return [ring[(ring != np.roll(ring, 1, 0)).any(1)] for ring in rings]


def as_polygons(rings: Sequence[Ring]) -> list[Ring]:
    """Convert traced rings to polygons whose union is their mask.

    If the mask has a hole, all its rings are bridged into one polygon.
    """
    has_hole = len({_area(ring) > 0 for ring in rings}) > 1
    return [bridged(rings)] if has_hole else list(rings)


def simplified(ring: Ring) -> Ring:
    """A traced ring with few enough vertices to be edited by hand, and the same area and centre.

    It stays within a pixel of the ring. A ring that is too small or too plain for that is kept.
    """
    closed = np.concatenate([ring, ring[:1]])
    along = np.concatenate([[0], np.abs(np.diff(closed, axis=0)).max(axis=1).cumsum()])
    middles = [np.interp(np.arange(0.5, along[-1]), along, axis) for axis in closed.T]
    fewer = cv2.approxPolyDP(np.stack(middles, 1, dtype=np.float32), _TOLERANCE, closed=True)
    polygon = fewer[:, 0].astype(float)
    if not 3 < len(polygon) < len(ring) or _area(polygon) / _area(ring) < _LEAST_KEPT:
        return ring
    fitted = _fitted(polygon, ring)
    return ring if fitted is None else fitted


def _fitted(polygon: Ring, ring: Ring) -> Ring | None:
    """Move a polygon's vertices until it has the ring's centre and area.

    Returns None if the ring's bounds leave no room for that. Dropping vertices cuts corners off,
    which takes up to a tenth of a small object's area.
    """
    area = _area(ring)
    centre = _centre(ring)
    for _ in range(_FITTING_STEPS):
        missing = area - _area(polygon)
        shift = centre - _centre(polygon)
        if abs(missing / area) < _AREA_ERROR and np.abs(shift).max() < _CENTRE_ERROR:
            return polygon
        chords = np.roll(polygon, -1, axis=0) - np.roll(polygon, 1, axis=0)
        lengths = np.linalg.norm(chords, axis=1, keepdims=True)
        normals = chords[:, ::-1] * (1, -1) / lengths.clip(min=1e-9)
        # A vertex that moves by one along its normal adds half its chord's length to the area.
        moved = polygon + normals * missing / (lengths.sum() / 2) + shift
        polygon = moved.clip(ring.min(axis=0), ring.max(axis=0)).round(_DECIMALS)
    return None


def _cross_products(ring: Ring) -> NDArray[np.float64]:
    """Twice the signed area of the triangle between each edge and the first vertex, [V]."""
    x, y = (ring - ring[0]).T
    products: NDArray[np.float64] = x * np.roll(y, -1) - y * np.roll(x, -1)
    return products


def _area(ring: Ring) -> float:
    """The enclosed area, which is positive if the ring runs clockwise on the screen."""
    return float(_cross_products(ring).sum() / 2)


def _centre(ring: Ring) -> NDArray[np.float64]:
    """The x and y of the enclosed area's centre of mass."""
    triangle_centres = (ring[0] + ring + np.roll(ring, -1, axis=0)) / 3
    centre: NDArray[np.float64] = np.average(triangle_centres, 0, _cross_products(ring))
    return centre


def clockwise(ring: Ring) -> Ring:
    """The ring, reversed if need be so that it runs clockwise on the screen."""
    return ring if _area(ring) >= 0 else ring[::-1]


def bridged(rings: Sequence[Ring]) -> Ring:
    """Join rings into one along lines of no width, so that it encloses the same pixels.

    Each half of the rings is joined first, which keeps the lines short and the work near linear.
    """
    if len(rings) == 1:
        return rings[0]
    places = np.array([ring[0] for ring in rings])
    order = places[:, np.ptp(places, axis=0).argmax()].argsort(kind="stable")
    first, second = (bridged([rings[n] for n in half]) for half in np.array_split(order, 2))
    here = _nearest(first, second.mean(axis=0))
    there = _nearest(second, first[here])
    here = _nearest(first, second[there])
    return np.concatenate([first[: here + 1], second[there:], second[: there + 1], first[here:]])


def _nearest(ring: Ring, point: NDArray[np.float64]) -> int:
    """The index of the ring's vertex that is nearest to a point."""
    return int(np.square(ring - point).sum(axis=1).argmin())
