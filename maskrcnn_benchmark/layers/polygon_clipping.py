"""Keep a polygon within reach of COCO's rasterisers, which store every step along its edges."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MARGIN = 2**16
"""Cutting an edge can move its pixels by one, so polygons that stay this near are left alone."""
_FAR = 1e12


def within_reach(polygon: ArrayLike, width: int, height: int) -> list[float]:
    """The part of x, y, x, y, ... that lies near an image. Empty if it has under three points."""
    points = np.nan_to_num(np.asarray(polygon, np.float64).reshape(-1, 2), nan=-_FAR)
    points = points.clip(-_FAR, _FAR)
    for axis, side in enumerate((width, height)):
        points = _cut(points, points[:, axis] + _MARGIN)
        points = _cut(points, side + _MARGIN - points[:, axis])
    return points.ravel().tolist() if len(points) >= 3 else []


def _cut(points: NDArray[np.float64], depth: NDArray[np.float64]) -> NDArray[np.float64]:
    """What lies on the side of a line where `depth` [V], the distance from it, is not negative."""
    inside = depth >= 0
    if inside.all():
        return points
    crosses = inside != np.roll(inside, -1)
    share = depth / np.where(crosses, depth - np.roll(depth, -1), np.inf)
    crossings = points + share[:, None] * (np.roll(points, -1, axis=0) - points)
    return np.stack([points, crossings], axis=1)[np.stack([inside, crosses], axis=1)]
