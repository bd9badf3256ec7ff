"""Map images of more than 8 bits a value to bytes, through an intensity range."""

import functools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.errors import InputError

Values = NDArray[Any]
"""An image [H, W, C] as its file holds it. NaN is no data."""
Range = tuple[float, ...]
"""The values that become black and white: one pair for all channels, or a pair for each in turn.

Without any, 16 bits keep their high byte.
"""

_HIGH_BYTE = (0.0, 65536.0)
_DIM = 2**14
"""16-bit values that stay below this are nearly black in their high byte."""
_FLAT = 2**12
"""16-bit values that span less than this are nearly uniform in their high byte."""
_DARK = 16
_SAMPLED_SIDE = 512
_BACKGROUND = 0.005
"""The share of an image's pixels that a range may clip at each end."""
_OBJECTS = 0.001
"""The share of its objects' pixels that a range may clip at each end."""
_IMAGES = 0.02
"""The share of all images whose own span a range may cut short at each end."""


def range_of_each(limits: Range, channels: int) -> list[Range]:
    """The black and white of each of this many channels. Another number of pairs is refused."""
    if len(limits) <= 2:
        return [limits] * channels
    if len(limits) != 2 * channels:
        raise InputError(
            f"INPUT.INTENSITY_RANGE has ranges for {len(limits) // 2} channels, but {channels} are "
            "read. Give one range for all, or one for each channel in INPUT.CHANNELS."
        )
    return list(zip(limits[::2], limits[1::2]))


def to_bytes(values: Values, limits: Range) -> NDArray[np.uint8]:
    """Convert values to bytes of at least three channels, with `limits` as black and white.

    One channel is grey, and two have no blue. Values that are bytes already are not scaled.
    """
    if values.dtype != np.uint8 and len(limits) > 2:
        ranges = enumerate(range_of_each(limits, values.shape[2]))
        values = np.dstack([_levels(values[..., index], own) for index, own in ranges])
    elif values.dtype != np.uint8:
        values = _levels(values, limits or _HIGH_BYTE)
    if values.shape[2] == 1:
        return values.repeat(3, 2)
    if values.shape[2] == 2:
        return np.pad(values, ((0, 0), (0, 0), (0, 1)))
    return values


def _levels(values: Values, limits: Range) -> NDArray[np.uint8]:
    """Map values of more than 8 bits to bytes by one pair of limits."""
    if values.dtype == np.uint16:
        return _lookup_table(limits).take(values)
    return _scaled(values, limits)


@functools.lru_cache(maxsize=64)
def _lookup_table(limits: Range) -> NDArray[np.uint8]:
    """A lookup table from each 16-bit value to its byte."""
    return _scaled(np.arange(2**16, dtype=np.float32), limits)


def _scaled(values: Values, limits: Range) -> NDArray[np.uint8]:
    """Map values linearly from `limits` to 0 to 255, with clipping. NaN becomes 0."""
    low, high = limits
    with np.errstate(over="ignore"):
        levels = np.subtract(values, low, dtype=np.result_type(values, np.float32))
        levels *= 256 / (high - low)
    return np.nan_to_num(levels, copy=False).clip(0, 255).astype(np.uint8)


def misfit(values: Values, limits: Range) -> str:
    """Say why `to_bytes` would not show this image well, with a remedy. Empty if it would.

    The text completes a sentence that starts with the image's name.
    """
    if values.dtype == np.uint8:
        return ""
    if len(limits) > 2:
        # One stain may well be absent from an image, so it takes most of the channels.
        ranges = enumerate(range_of_each(limits, values.shape[2]))
        problems = [misfit(values[..., index, None], own) for index, own in ranges]
        found = list(filter(None, problems))
        return found[0] if 2 * len(found) > len(problems) else ""
    least, most = _extremes(values)
    if limits:
        low, high = limits
        usual = float(np.median(_sample(values))) if least < most else least
        # An empty frame is dark too, but lies at the lower end of a measured range.
        is_dark = most < low + (high - low) / _DARK and (usual < low or (low <= 0 and usual > 0))
        if least == most or limits == _HIGH_BYTE or not (is_dark or usual > high):
            return ""
        problem = (
            f"which the range {low:g} to {high:g} leaves mostly {'black' if is_dark else 'white'}"
        )
    elif not _fits_sixteen_bits(values):
        problem = f"whose range is unknown, as they are {values.dtype}"
    else:
        is_stretched_from_bytes = not (np.nan_to_num(values) % np.int32(257)).any()
        if is_stretched_from_bytes or (most >= _DIM and not 0 < most - least < _FLAT):
            return ""
        problem = f"which their high byte leaves nearly {'black' if most < _DIM else 'flat'}"
    return (
        f"has values from {least:g} to {most:g}, {problem}. Set INPUT.INTENSITY_RANGE to the "
        'values of black and white, such as "(0, 4095)" for 12 bits or "(0, 1)", or'
        " convert it to uint8"
    )


def _fits_sixteen_bits(values: Values) -> bool:
    """Whether the values can be taken for unsigned 16-bit integers.

    Floats can if they are whole numbers and exceed 255, since integers with missing data are read
    as floats.
    """
    known = np.nan_to_num(values)
    if known.min() < 0 or float(known.max()) >= 2**16:
        return False
    return values.dtype.kind != "f" or (known.max() > 255 and not (known % 1).any())


def _extremes(values: Values) -> tuple[float, float]:
    """The lowest and highest value, other than those of lone hot and dead pixels."""
    if min(values.shape[:2]) > 2:
        kind = np.uint16 if values.dtype == np.uint16 else np.float32
        with np.errstate(over="ignore"):
            values = cv2.medianBlur(np.ascontiguousarray(values, kind), 3)
    known = values[_is_known(values)] if values.dtype.kind == "f" else values
    return (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)


def _is_known(values: Values) -> NDArray[np.bool_]:
    """Which values are data. Rasters mark missing data with NaN, or with the largest floats."""
    return np.abs(values) < np.float32(1e30)


def _sample(values: Values) -> NDArray[np.float64]:
    """The known values on an even grid of at most `_SAMPLED_SIDE` a side, flattened."""
    rows, columns = (-(-side // _SAMPLED_SIDE) for side in values.shape[:2])
    spaced = values[::rows, ::columns]
    return spaced[_is_known(spaced)].astype(np.float64)


def span_of(image: Values, objects: Sequence[Values]) -> Range:
    """The low and high value between which nearly all of an image lies, and of its `objects`.

    The objects count however few their pixels are. The span is empty if no value is known.
    """
    inside = np.concatenate([np.empty(0), *map(_sample, objects)])
    parts = (_sample(image), _BACKGROUND), (inside, _OBJECTS)
    ends = [np.quantile(part, (share, 1 - share)) for part, share in parts if part.size]
    return (float(np.min(ends)), float(np.max(ends))) if ends else ()


def range_of(spans: Sequence[Range]) -> Range:
    """The intensity range that covers nearly all of these images' spans, rounded."""
    lows, highs = np.array(spans).T
    low = float(np.quantile(lows, _IMAGES, method="lower"))
    high = float(np.quantile(highs, 1 - _IMAGES, method="higher"))
    high = high if high > low else low + max(abs(low), 1)
    digits = 4 - int(np.floor(np.log10(high - low)))
    return round(low, digits), round(high, digits)
