"""Read windows of a TIFF file through tifffile, decoding only the tiles or strips under them."""

import functools
import itertools
import os
import threading
from collections import OrderedDict
from importlib.util import find_spec
from typing import Any

import numpy as np

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.errors import InputError

SUFFIXES = (".tif", ".tiff")
INSTALL = 'pip install "maskrcnn-benchmark[tiff]"'
PAGES_SEARCHED = 32
"""Past these, a file is not searched for a page that is more than a smaller copy of the first."""
_KEPT_BYTES = 2**27
_GREY, _RGB, _YCBCR, _JPEG, _NO_DATA = 1, 2, 6, 7, 42113
_ROWS_OF_RAW = 16


@functools.cache
def is_installed() -> bool:
    return all(map(find_spec, ("tifffile", "imagecodecs")))


class _Recent:
    """The segments that were last decoded, of all files together."""

    def __init__(self) -> None:
        self._segments, self._bytes = OrderedDict[Any, Values](), 0
        self._lock = threading.Lock()

    def get(self, key: Any) -> Values | None:
        with self._lock:
            if key in self._segments:
                self._segments.move_to_end(key)
            return self._segments.get(key)

    def keep(self, key: Any, segment: Values) -> None:
        with self._lock:
            self._bytes += segment.nbytes * (key not in self._segments)
            self._segments[key] = segment
            while self._bytes > _KEPT_BYTES and len(self._segments) > 1:
                self._bytes -= self._segments.popitem(last=False)[1].nbytes


_recent = _Recent()


class Tiff:
    """The first page, as an array [H, W, 1 or 3] that can be sliced. It holds no file open."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import tifffile

        tifffile.logger().disabled = True  # Its lines name no file. Faults are raised here.
        self.path, status = path, os.stat(path)
        self._identity = os.path.abspath(path), status.st_mtime_ns, status.st_size
        with tifffile.TiffFile(path) as file:
            if not file.pages:
                raise ValueError("it has no pages")
            page: Any = file.pages.first
            others: Any = itertools.islice(file.pages, 1, PAGES_SEARCHED)
            self.has_pages = any(not (other.is_reduced or other.is_mask) for other in others)
            self.has_pages |= (file.imagej_metadata or {}).get(
                "images", 1
            ) > 1 or page.imagedepth > 1
            self._decode, self._tables = page.decode, page.jpegtables
            self._places = np.array([page.dataoffsets, page.databytecounts], np.int64).T
            self._no_data = page.nodata if _NO_DATA in page.tags else None
            self.dtype, self._order = page.dtype, file.byteorder
            is_upright = page.tags.valueof("Orientation", 1) == 1
            self._is_raw = page.is_final
        self._planes, depth, height, width, self._samples = page.shaped
        self.channels = self._planes * self._samples
        self.size, self.shape = (width, height), (height, width, 3 if self.channels >= 3 else 1)
        is_jpeg = (page.photometric, page.compression) == (_YCBCR, _JPEG)
        self.is_plain = (
            (is_upright and depth == 1 and page.bitspersample >= 8)
            and (is_jpeg or page.photometric in (_GREY, _RGB))
            and (self.dtype is not None and self.dtype.kind in "uif")
        )
        """Whether its values are intensities, in the order in which they are shown."""
        self.is_cut_short = bool((self._places.sum(1) > status.st_size).any())
        self._piece = (_ROWS_OF_RAW if self._is_raw else page.rowsperstrip or height), width
        if page.is_tiled and not self._is_raw:
            self._piece = page.tilelength, page.tilewidth
        if min(self._piece[0], height) * self._piece[1] > MAX_PIXELS:
            raise InputError(
                f"The image {path} is compressed in pieces of over {MAX_PIXELS:,} pixels. "
                "Save it as a tiled TIFF."
            )

    def __getitem__(self, window: tuple[slice, slice]) -> Values:
        (top, bottom, _), (left, right, _) = map(slice.indices, window, self.shape)
        shape = max(bottom - top, 0), max(right - left, 0), self.shape[2]
        out, (high, wide) = np.zeros(shape, self.dtype), self._piece
        planes = range(min(self._planes, self.shape[2]) if out.size else 0)
        rows = range(top // high, -(-bottom // high))
        columns = range(left // wide, -(-right // wide))
        with open(self.path, "rb") as file:
            for plane, row, column in itertools.product(planes, rows, columns):
                y, x = row * high, column * wide
                part = self._segment(file, plane, row, column)[..., : self.shape[2]]
                part = part[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                target = out[max(y - top, 0) :, max(x - left, 0) :, plane:]
                target[tuple(map(slice, part.shape))] = part
        if self._no_data is None or self.dtype == np.uint8:
            return out
        if self.dtype.kind == "u":
            return out * (out != self._no_data)
        return np.where(out == self._no_data, np.nan, out.astype(np.result_type(out, np.float32)))

    def _segment(self, file: Any, plane: int, row: int, column: int) -> Values:
        if (segment := _recent.get(key := (self._identity, plane, row, column))) is not None:
            return segment
        (height, width, _), (high, wide) = self.shape, self._piece
        if self._is_raw:
            line, lines = width * self._samples, min(high, height - row * high)
            start = (plane * height + row * high) * line * self.dtype.itemsize
            file.seek(self._places[0, 0] + start)
            segment = np.fromfile(file, self.dtype.newbyteorder(self._order), lines * line)
            segment = segment.reshape(lines, width, self._samples)
        else:
            index = (plane * -(-height // high) + row) * -(-width // wide) + column
            offset, length = self._places[index].tolist()
            file.seek(offset)
            data = file.read(length) if offset and length else None
            decoded, _, shape = self._decode(data, index, jpegtables=self._tables)
            segment = (np.zeros(shape, self.dtype) if decoded is None else decoded)[0]
        _recent.keep(key, segment)
        return segment
