"""The eight ways in which a stored picture is turned or mirrored for showing, by EXIF's numbers."""

from typing import NamedTuple

import cv2
import numpy as np

from maskrcnn_benchmark.data.media.intensities import Values

Window = tuple[slice, slice]
"""Rows and columns."""


class Orientation(NamedTuple):
    """How to show a stored picture: swap its axes, then reverse its rows and its columns."""

    swaps: bool = False
    reverses_rows: bool = False
    reverses_columns: bool = False

    @classmethod
    def of_tag(cls, tag: object) -> "Orientation":
        """The orientation that an EXIF or TIFF tag stands for. An unknown value means upright."""
        return _BY_TAG.get(tag, UPRIGHT) if isinstance(tag, int) else UPRIGHT

    @classmethod
    def of_matrix(cls, a: int, b: int, c: int, d: int) -> "Orientation":
        """The orientation nearest to a video's display matrix.

        That matrix shows the point (x, y) at (ax + cy, bx + dy).
        """
        if abs(b) + abs(c) > abs(a) + abs(d):
            return cls(True, reverses_rows=b < 0, reverses_columns=c < 0)
        return cls(False, reverses_rows=d < 0, reverses_columns=a < 0)

    def size(self, stored: tuple[int, int]) -> tuple[int, int]:
        """The upright (width, height) of a picture that is stored with this size."""
        return (stored[1], stored[0]) if self.swaps else stored

    def apply(self, values: Values) -> Values:
        """Turn stored values [H, W, C] upright, as a contiguous array."""
        if values.dtype == np.uint8 and values.shape[2] == 3 and values.size:
            return self._apply_in_opencv(np.ascontiguousarray(values))
        if self.swaps:
            values = values.swapaxes(0, 1)
        if self.reverses_rows:
            values = values[::-1]
        if self.reverses_columns:
            values = values[:, ::-1]
        return np.ascontiguousarray(values)

    def _apply_in_opencv(self, values: Values) -> Values:
        """Do `apply` for RGB bytes, on which OpenCV is many times as fast as NumPy."""
        if self.swaps:
            values = cv2.transpose(values)
        if self.reverses_rows and self.reverses_columns:
            return cv2.flip(values, -1)
        if self.reverses_rows or self.reverses_columns:
            return cv2.flip(values, int(self.reverses_columns))
        return values

    def stored_window(self, window: Window, stored: tuple[int, int]) -> Window:
        """Where a window of the upright picture lies in the stored one, of this (width, height)."""
        width, height = self.size(stored)
        rows = _within(window[0], height, self.reverses_rows)
        columns = _within(window[1], width, self.reverses_columns)
        return (columns, rows) if self.swaps else (rows, columns)


def _within(span: slice, length: int, is_reversed: bool) -> slice:
    """A slice clipped to an axis of `length`, and mirrored if that axis is reversed."""
    start, stop, _ = span.indices(length)
    stop = max(start, stop)
    return slice(length - stop, length - start) if is_reversed else slice(start, stop)


UPRIGHT = Orientation()
_BY_TAG = {
    2: Orientation(reverses_columns=True),
    3: Orientation(reverses_rows=True, reverses_columns=True),
    4: Orientation(reverses_rows=True),
    5: Orientation(swaps=True),
    6: Orientation(swaps=True, reverses_columns=True),
    7: Orientation(swaps=True, reverses_rows=True, reverses_columns=True),
    8: Orientation(swaps=True, reverses_rows=True),
}
