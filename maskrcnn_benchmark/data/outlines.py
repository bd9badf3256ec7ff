"""Turn masks into polygons, for formats that hold nothing else. A ring is [V, 2], x and y."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.rle import Window

Ring = NDArray[np.float64]


def trace(window: Window) -> list[Ring]:
    """The rings along the edges of a mask's pixels. Those of holes run the other way."""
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


def simplified(ring: Ring, tolerance: float) -> Ring:
    """A traced ring with fewer vertices, within `tolerance` of the middles of its pixels' edges.

    A ring that is too small for that is kept.
    """
    closed = np.concatenate([ring, ring[:1]])
    along = np.concatenate([[0], np.abs(np.diff(closed, axis=0)).max(axis=1).cumsum()])
    middles = [np.interp(np.arange(0.5, along[-1]), along, axis) for axis in closed.T]
    fewer = cv2.approxPolyDP(np.stack(middles, 1, dtype=np.float32), tolerance, closed=True)[:, 0]
    return fewer.astype(float) if len(fewer) > 3 else ring


def clockwise(ring: Ring) -> Ring:
    x, y = ring.T
    return ring if x @ np.roll(y, -1) >= y @ np.roll(x, -1) else ring[::-1]


def bridged(rings: Sequence[Ring]) -> Ring:
    """One ring that visits the others along lines of no width, and so encloses the same pixels."""
    whole, *others = sorted(rings, key=len, reverse=True)
    for ring in others:
        here = _nearest(whole, ring.mean(axis=0))
        there = _nearest(ring, whole[here])
        whole = np.concatenate([whole[: here + 1], ring[there:], ring[: there + 1], whole[here:]])
    return whole


def _nearest(ring: Ring, point: NDArray[np.float64]) -> int:
    return int(np.square(ring - point).sum(axis=1).argmin())
