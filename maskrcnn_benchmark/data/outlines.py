"""Turn masks into polygons, for formats that hold nothing else. A ring is [V, 2], x and y."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

Ring = NDArray[np.float64]


def trace(mask: NDArray[np.uint8]) -> list[Ring]:
    """The rings along the edges of a mask's pixels, [H, W]. Those of holes run the other way."""
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask))
    if not width:
        return []
    # A contour runs through pixel centres. On a doubled mask, it rounds to the pixels' corners.
    doubled = mask[top : top + height, left : left + width].repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = [((contour[:, 0] + 1) // 2 + (left, top)).astype(float) for contour in contours]
    return [ring[(ring != np.roll(ring, 1, 0)).any(1)] for ring in rings]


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
