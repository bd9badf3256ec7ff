"""Read windows of a TIFF's stored samples, decoding only the tiles or strips under them."""

import io
import itertools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.media.faults import FileName
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.data.media.orientation import Window
from maskrcnn_benchmark.errors import InputError

if TYPE_CHECKING:
    from tifffile import TiffFrame, TiffPage

_KEPT_BYTES = 2**27
_ROWS_OF_RAW = 16
_USUAL_SEGMENT_PIXELS = 2048**2
"""A tile may be this large however small its image is."""
_PICTURE_FORMATS = ("JPEG", "JPEG2000", "PNG", "WEBP")
"""Segments in these formats state a size of their own, by which their decoder allocates."""
_YCBCR = 6


class _SegmentCache:
    """A thread-safe LRU cache of decoded tiles and strips, which all files share."""

    def __init__(self) -> None:
        self._segments = OrderedDict[Hashable, Values]()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Values | None:
        """The cached segment, now marked as the most recently used, or None."""
        with self._lock:
            if key in self._segments:
                self._segments.move_to_end(key)
            return self._segments.get(key)

    def keep(self, key: Hashable, segment: Values) -> None:
        """Store a segment, and evict the least recently used ones beyond `_KEPT_BYTES`."""
        with self._lock:
            if key not in self._segments:
                self._bytes += segment.nbytes
            self._segments[key] = segment
            while self._bytes > _KEPT_BYTES and len(self._segments) > 1:
                self._bytes -= self._segments.popitem(last=False)[1].nbytes


_segment_cache = _SegmentCache()


class FileVersion(NamedTuple):
    """Tells a file from others, and from what it was before a change."""

    path: str
    modified: int
    size: int

    @classmethod
    def of(cls, path: FileName) -> "FileVersion":
        """The file's current version: its absolute path, modification time and size."""
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_mtime_ns, status.st_size)


class Plane:
    """The samples of one directory of a TIFF, [H, W, S]. It holds no file open.

    `depth` picks a slice of a volume. `following` picks one of the uncompressed planes that follow
    the directory's own, which is how ImageJ stores a large stack.
    """

    def __init__(
        self,
        version: FileVersion,
        directory: "TiffPage | TiffFrame",
        depth: int = 0,
        following: int = 0,
    ) -> None:
        """Note where the plane's strips or tiles lie and how to decode them. No pixels are read."""
        import tifffile

        header = directory.keyframe
        assert header is not None and header.dtype is not None
        self._holds_pictures = header.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
        if header.photometric != _YCBCR and not self._holds_pictures:
            header.subsampling = None  # Converters copy this tag into files that it is not for.
        self._chroma_block = None if self._holds_pictures else _chroma_block(header)
        self._compression = header.compression
        self._version = version
        self._depth = depth
        self._separate, self._depths, self.height, self.width, self._interleaved = header.shaped
        self.samples = self._separate * self._interleaved
        self.dtype = header.dtype
        self._stored_dtype = header.dtype.newbyteorder(header.parent.byteorder)
        self._is_raw = header.is_final
        self._offsets = directory.dataoffsets
        self._lengths = directory.databytecounts
        self._start = self._offsets[0] + following * header.nbytes
        self._bytes = header.nbytes
        self._decode = header.decode
        self._jpeg = {"jpegtables": directory.jpegtables, "jpegheader": header.jpegheader}
        if self._is_raw:
            self._segment_shape = 1, _ROWS_OF_RAW, self.width
        elif header.is_tiled:
            self._segment_shape = header.tiledepth, header.tilelength, header.tilewidth
        else:
            self._segment_shape = 1, min(header.rowsperstrip, self.height), self.width
        if min(self._segment_shape) <= 0:
            raise ValueError("its tiles or strips have no size")
        sides = self._depths, self.height, self.width
        counts = (-(-side // step) for side, step in zip(sides, self._segment_shape))
        self._grid = (self._separate, *counts)

    def check(self, name: FileName) -> None:
        """Refuse segments that are too large, missing, or past the end of the file."""
        depth, high, wide = self._segment_shape
        pixels = depth * high * wide
        # A tile that reaches far past its image would cost memory for nothing.
        needed = max(_USUAL_SEGMENT_PIXELS, 4 * self._depths * self.height * self.width)
        size = pixels * self._interleaved * self.dtype.itemsize
        if pixels > min(needed, limits.MAX_PIXELS) or size > limits.MAX_DECODED_BYTES:
            raise InputError(
                f"The image {name} is stored in pieces of {wide}x{high} pixels, which are too "
                "large to decode. Save it with tiles of 512x512."
            )
        if self._is_raw:
            end = self._start + self._bytes
        elif min(len(self._offsets), len(self._lengths)) < math.prod(self._grid):
            raise ValueError("some of its tiles or strips are missing")
        else:
            end = max(map(sum, zip(self._offsets, self._lengths)))
        if end > self._version.size:
            raise ValueError("it was cut short")

    def read(self, file: IO[bytes], samples: Sequence[int], window: Window, fill: float) -> Values:
        """Decode some samples of a window, [h, w, S], from the open `file`.

        `fill` is the value in the segments that a sparse file leaves out.
        """
        top, bottom, _ = window[0].indices(self.height)
        left, right, _ = window[1].indices(self.width)
        out = np.full((bottom - top, right - left, len(samples)), fill, self.dtype)
        if not out.size:
            return out
        _, high, wide = self._segment_shape
        rows = range(top // high, -(-bottom // high))
        columns = range(left // wide, -(-right // wide))
        for row, column in itertools.product(rows, columns):
            y = row * high
            x = column * wide
            inside = np.s_[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            target = out[max(y - top, 0) : y + high - top, max(x - left, 0) : x + wide - left]
            if self._separate > 1:
                for channel, sample in enumerate(samples):
                    segment = self._segment(file, sample, row, column)
                    if segment is not None:
                        target[..., channel] = segment[inside][..., 0]
            else:
                segment = self._segment(file, 0, row, column)
                if segment is not None:
                    is_all = list(samples) == list(range(self.samples))
                    target[:] = segment[inside] if is_all else segment[inside][..., samples]
        return out

    def _segment(self, file: IO[bytes], sample: int, row: int, column: int) -> Values | None:
        """Decode one tile or strip, [h, w, S], or take it from the cache. None if the file omits
        it.

        `sample` counts only where samples are stored apart.
        """
        layer, depth = divmod(self._depth, self._segment_shape[0])
        _, layers, rows, columns = self._grid
        index = ((sample * layers + layer) * rows + row) * columns + column
        start = self._start if self._is_raw else self._offsets[index]
        key = self._version, start, index, self._segment_shape
        segment = _segment_cache.get(key)
        if segment is None:
            if self._is_raw:
                segment = self._read_raw(file, sample, row)
            else:
                segment = self._unpack(file, index)
            if segment is None:
                return None
            _segment_cache.keep(key, segment)
        return segment[depth]

    def _read_raw(self, file: IO[bytes], sample: int, row: int) -> Values:
        """Read band number `row` of an uncompressed plane, in bands of `_ROWS_OF_RAW` rows."""
        top = row * _ROWS_OF_RAW
        row_bytes = self.width * self._interleaved * self.dtype.itemsize
        rows_before = (sample * self._depths + self._depth) * self.height + top
        file.seek(self._start + rows_before * row_bytes)
        rows = min(_ROWS_OF_RAW, self.height - top)
        values = np.frombuffer(file.read(rows * row_bytes), self._stored_dtype)
        return values.reshape(1, rows, self.width, self._interleaved)

    def _unpack(self, file: IO[bytes], index: int) -> Values | None:
        """Read and decompress the tile or strip at `index`. None if a sparse file leaves it out."""
        if not (self._offsets[index] and self._lengths[index]):
            return None
        file.seek(self._offsets[index])
        data = file.read(self._lengths[index])
        if self._holds_pictures:
            self._check_stated_size(data)
        if self._chroma_block:
            return self._upsample(data, *self._chroma_block)
        return self._decode(data, index, **self._jpeg)[0]

    def _upsample(self, data: bytes, across: int, down: int) -> Values:
        """Decode YCbCr that is stored in blocks: each pixel's Y, and then one Cb and one Cr."""
        import tifffile

        _, high, wide = self._segment_shape
        columns = -(-wide // across)
        block_bytes = across * down + 2
        most = -(-high // down) * columns * block_bytes
        data = tifffile.TIFF.DECOMPRESSORS[self._compression](data, out=most)
        blocks = np.frombuffer(data, np.uint8)[:most].reshape(-1, columns, block_bytes)
        luma = blocks[..., :-2].reshape(-1, columns, down, across).swapaxes(1, 2)
        chroma = blocks[..., -2:].repeat(down, axis=0).repeat(across, axis=1)
        return np.dstack([luma.reshape(chroma.shape[:2]), chroma])[None, :high, :wide]

    def _check_stated_size(self, data: bytes) -> None:
        """Refuse a segment in a format such as JPEG whose own header claims too many pixels."""
        most = max(_USUAL_SEGMENT_PIXELS, math.prod(self._segment_shape))
        with suppress(UnidentifiedImageError):
            width, height = Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS).size
            if width * height > most:
                raise ValueError(f"one of its tiles or strips claims to be {width}x{height}")


def _chroma_block(header: "TiffPage") -> tuple[int, int] | None:
    """The width and height of the pixels that share their chroma, which tifffile cannot decode."""
    is_plain = header.planarconfig == header.predictor == header.fillorder == 1
    if not (header.is_subsampled and is_plain and header.samplesperpixel == 3):
        return None
    across, down = header.subsampling or (2, 2)
    if not {across, down} <= {1, 2, 4} or header.bitspersample != 8:
        raise ValueError("its chroma is subsampled in an unknown way")
    return across, down


class RowPlanes:
    """An array [H, W, C] that was saved as H pages of W by C, as tifffile does by default."""

    def __init__(self, rows: Sequence[Plane]) -> None:
        """Present planes that each hold one row of an image as a single plane."""
        self._rows = rows
        self.height = len(rows)
        self.width = rows[0].height
        self.samples = rows[0].width
        self.dtype = rows[0].dtype

    def check(self, name: FileName) -> None:
        """Do `Plane.check` for the page of each row."""
        for row in self._rows:
            row.check(name)

    def read(self, file: IO[bytes], samples: Sequence[int], window: Window, fill: float) -> Values:
        """Decode some channels of a window, [h, w, C], as `Plane.read` does."""
        columns = len(range(self.width)[window[1]])
        rows = self._rows[window[0]]
        out = np.empty((len(rows), columns, len(samples)), self.dtype)
        for target, row in zip(out, rows):
            target[:] = row.read(file, [0], (window[1], slice(None)), fill)[:, samples, 0]
        return out
