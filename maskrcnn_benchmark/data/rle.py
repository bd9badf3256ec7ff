"""COCO's run-length masks: lengths of alternating runs, background first, in column-major order.

An image's `size` is (width, height), except inside COCO's own records.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, TypedDict

import hotcoco
import msgspec
import numpy as np
from numpy.typing import NDArray

# A compressed count is a signed little-endian number, five bits to a character from "0" on.
_MORE = 0x20
_SIGN = 0x10
_DIGIT = 0x1F
_MAX_CHARACTERS = 7
_Count = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Rle(msgspec.Struct, gc=False):
    """A COCO run-length mask, compressed or not."""

    counts: str | list[_Count]
    size: tuple[int, int]
    """Height, width."""


class PlainRle(TypedDict):
    """An uncompressed run-length mask as COCO's files hold it. `size` is height and width."""

    size: list[int]
    counts: list[int]


class Window(NamedTuple):
    """The part of a mask that holds all its pixels, [h, w], and that part's place in the image."""

    mask: NDArray[np.bool_]
    x0: int
    y0: int

    @property
    def place(self) -> tuple[slice, slice]:
        """The index of the window in an image [H, W]."""
        height, width = self.mask.shape
        return slice(self.y0, self.y0 + height), slice(self.x0, self.x0 + width)


def compress(mask: NDArray[np.bool_ | np.uint8]) -> str:
    """The compressed counts of a mask [H, W]."""
    counts: bytes = hotcoco.mask.encode(np.asfortranarray(mask, np.uint8))["counts"]
    return counts.decode()


def compress_lengths(lengths: NDArray[np.integer], size: tuple[int, int]) -> str:
    """The compressed counts of run lengths. `size` is (width, height)."""
    plain = {"size": [size[1], size[0]], "counts": lengths.tolist()}
    counts: bytes = hotcoco.mask.frPyObjects([plain], size[1], size[0])[0]["counts"]
    return counts.decode()


def lengths_of(window: Window, size: tuple[int, int]) -> NDArray[np.int64]:
    """The run lengths of a window's mask in an image of `size`. The image is never drawn."""
    width, height = size
    x, y = np.nonzero(np.diff(window.mask.T, prepend=False, append=False))
    edges, times = np.unique((x + window.x0) * height + y + window.y0, return_counts=True)
    # An edge comes twice where a run goes on in the next column.
    edges = edges[(times == 1) & (edges < width * height)]
    return np.diff(edges, prepend=0, append=width * height)


def window_of(run_ends: NDArray[np.integer], height: int) -> Window:
    """Decode a mask from its runs' running sums, but only within its bounding box.

    `height` is the image's. An empty mask gives a window without pixels.
    """
    left, top, columns, rows = bounding_box(run_ends, height)
    first, last = run_ends[:-1:2], run_ends[1::2] - 1
    x, y = np.divmod(np.stack([first, last], 1)[last >= first], height)
    edges = ((x - left) * rows + y - top + (0, 1)).ravel()
    lengths = np.diff(edges, prepend=0, append=columns * rows)
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return Window(np.ascontiguousarray(pixels.reshape(columns, rows).T), left, top)


def polygon_lengths(
    polygons: Sequence[Sequence[float]], size: tuple[int, int]
) -> NDArray[np.int64]:
    """The run lengths of the union of polygons, each x, y, x, y, ... The image is never drawn."""
    width, height = size
    if not polygons:
        return np.array([width * height])
    (lengths,) = decompress([_union_of(polygons, size)["counts"].decode()])
    assert lengths is not None
    return lengths


def rasterise(
    segmentation: Mapping[str, object] | list[list[float]], size: tuple[int, int]
) -> NDArray[np.uint8]:
    """Draw a COCO RLE or list of polygons as a whole image, [H, W]. `size` is (width, height)."""
    width, height = size
    if not segmentation:
        return np.zeros((height, width), np.uint8)
    if isinstance(segmentation, list):
        segmentation = _union_of(segmentation, size)
    mask: NDArray[np.uint8] = hotcoco.mask.decode(dict(segmentation))
    return mask


def _union_of(polygons: Sequence[Sequence[float]], size: tuple[int, int]) -> dict[str, Any]:
    """The compressed RLE of the union of polygons, filled by COCO's rule."""
    width, height = size
    parts = [hotcoco.mask.fr_poly(list(polygon), height, width) for polygon in polygons]
    merged: dict[str, Any] = hotcoco.mask.merge(parts)
    return merged


def decompress(texts: Sequence[str]) -> list[NDArray[np.int64] | None]:
    """The run lengths in each compressed string, or None for a malformed one."""
    # A closing "0" keeps a string that stops within a number from running into the next string.
    joined = "0".join([*texts, ""]).encode("ascii", "replace")
    codes = np.frombuffer(joined, np.uint8) - np.uint8(ord("0"))
    text_ends = np.cumsum([len(text) + 1 for text in texts], dtype=np.int64)

    last = np.flatnonzero(codes & _MORE == 0)
    lengths = np.diff(last, prepend=-1)
    values = (codes[last] & _DIGIT).astype(np.int64) - 2 * (codes[last] & _SIGN)
    for back in range(1, _MAX_CHARACTERS):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] * 32 + (codes[last[longer] - back] & _DIGIT)

    ends = np.searchsorted(last, text_ends)
    faults = np.concatenate([np.flatnonzero(codes > 63), last[lengths > _MAX_CHARACTERS]])
    is_valid = lengths[ends - 1] == 1
    is_valid[np.searchsorted(text_ends, faults, side="right")] = False

    decoded: list[NDArray[np.int64] | None] = []
    for text, is_text_valid, (start, end) in zip(
        texts, is_valid, pairwise([0, *ends]), strict=True
    ):
        counts = values[start : end - 1]
        # From the fourth on, a count is stored as its difference from the one two before it.
        counts[1::2] = counts[1::2].cumsum()
        counts[2::2] = counts[2::2].cumsum()
        decoded.append(counts if is_text_valid and text.isascii() else None)
    return decoded


def unite(first: NDArray[np.int32], second: NDArray[np.int32]) -> NDArray[np.int32]:
    """The union of two masks of one size. All three are given as the running sums of their runs."""
    ends = np.union1d(first, second)
    ends = ends[ends > 0]
    filled = (np.searchsorted(first, ends) | np.searchsorted(second, ends)) & 1
    changes = np.flatnonzero(np.diff(filled, prepend=0))
    return np.concatenate([[0], ends], dtype=np.int32)[[*changes, -1]]


def bounding_box(run_ends: NDArray[np.integer], height: int) -> tuple[int, int, int, int]:
    """The x, y, width and height of a mask, from its running sums. Zeros if it is empty."""
    first, last = run_ends[:-1:2], run_ends[1::2] - 1
    first, last = first[last >= first], last[last >= first]
    if not len(first):
        return 0, 0, 0, 0
    left, right = int(first[0] // height), int(last[-1] // height)
    top, bottom = int((first % height).min()), int((last % height).max())
    if (first // height != last // height).any():
        top, bottom = 0, height - 1
    return left, top, right - left + 1, bottom - top + 1
