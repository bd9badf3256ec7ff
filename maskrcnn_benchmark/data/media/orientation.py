"""The eight ways in which a stored picture is turned or mirrored for showing, by EXIF's numbers."""

from typing import NamedTuple

import cv2
import numpy as np

from maskrcnn_benchmark.data.media.intensities import Values

Window = tuple[slice, slice]
"""Rows and columns."""


class Turn(NamedTuple):
    """First the axes are swapped, and then the rows and the columns are reversed."""

    swaps: bool = False
    reverses_rows: bool = False
    reverses_columns: bool = False

    @classmethod
    def of_tag(cls, tag: object) -> "Turn":
        """From an EXIF or TIFF orientation. Any other value leaves the picture as it is stored."""
        return _BY_TAG.get(tag, UPRIGHT) if isinstance(tag, int) else UPRIGHT

    @classmethod
    def of_matrix(cls, a: int, b: int, c: int, d: int) -> "Turn":
        """The nearest to a video's display matrix, which shows (x, y) at (ax + cy, bx + dy)."""
        if abs(b) + abs(c) > abs(a) + abs(d):
            return cls(True, reverses_rows=b < 0, reverses_columns=c < 0)
        return cls(False, reverses_rows=d < 0, reverses_columns=a < 0)

    def size(self, stored: tuple[int, int]) -> tuple[int, int]:
        return (stored[1], stored[0]) if self.swaps else stored

    def apply(self, values: Values) -> Values:
        """The upright picture, contiguous."""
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
        """OpenCV is many times as fast as NumPy on RGB bytes."""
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
    start, stop, _ = span.indices(length)
    stop = max(start, stop)
    return slice(length - stop, length - start) if is_reversed else slice(start, stop)


UPRIGHT = Turn()
_BY_TAG = {
    2: Turn(reverses_columns=True),
    3: Turn(reverses_rows=True, reverses_columns=True),
    4: Turn(reverses_rows=True),
    5: Turn(swaps=True),
    6: Turn(swaps=True, reverses_columns=True),
    7: Turn(swaps=True, reverses_rows=True, reverses_columns=True),
    8: Turn(swaps=True, reverses_rows=True),
}
