"""Measure detections: their place, shape and size, and the image's values under them.

The definitions are those of scikit-image's `regionprops`, but coordinates are those of boxes: the
first pixel's centre is at 0.5. Shapes: N detections, C channels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.media.calibration import Calibration, PixelSize
from maskrcnn_benchmark.data.media.images import LargeValues
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.predicting.results import Record, area_of

_SHAPE = ("centroid_x", "centroid_y", "major_axis", "minor_axis", "axis_angle", "perimeter")
_PHYSICAL = ("physical_area", "physical_major_axis", "physical_minor_axis", "physical_perimeter")
_MAP = ("map_x", "map_y")
_UNIT = "unit"
_MEAN = "mean_{}"
_DIGITS = 7
_MAP_DIGITS = 12
_VALUES_AT_ONCE = 2**22
_OPENCV_CHANNELS = 4

_SIDES = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_CORNERS = 1 - _SIDES
_STEP_LENGTHS = np.zeros((5, 5))
"""A border pixel's share of the perimeter, by how many border pixels are at its sides and corners.

This is the estimator of Benkrid and Crookes.
"""
_STEP_LENGTHS[2:4, :3] = 1
_STEP_LENGTHS[0, 2] = _STEP_LENGTHS[1, 3] = math.sqrt(2)
_STEP_LENGTHS[1, 1:3] = (1 + math.sqrt(2)) / 2


class _Ellipse(NamedTuple):
    """The ellipse that has a mask's second moments."""

    major_axis: float = math.nan
    minor_axis: float = math.nan
    angle: float = math.nan
    """The degrees from the x axis to the major axis, clockwise on the screen, from -90 to 90."""


@dataclass(frozen=True, slots=True)
class Measurements:
    """The measurements of one image's detections."""

    names: tuple[str, ...]
    numbers: NDArray[np.float64]
    """[N, len(names)], with NaN for what a detection does not have."""
    unit: str | None = None

    def cells(self, columns: Sequence[str]) -> Iterator[list[object]]:
        """Yield each detection's cells under these columns. What it lacks is None."""
        for numbers in self.numbers.tolist():
            known: dict[str, object] = {_UNIT: self.unit}
            for name, number in zip(self.names, numbers, strict=True):
                if math.isfinite(number):
                    digits = _MAP_DIGITS if name in _MAP else _DIGITS
                    known[name] = float(f"{number:.{digits}g}")
            yield [known.get(column) for column in columns]


NO_MEASUREMENTS = Measurements((), np.zeros((0, 0)))


def columns_for(images: Sequence[Measurements]) -> list[str]:
    """The columns of a table that holds the measurements of all these images."""
    names = {name for image in images for name in image.names}
    channels = len(names.difference(_SHAPE, _PHYSICAL, _MAP))
    columns = [*_SHAPE, *_mean_names(channels)]
    if names.issuperset(_PHYSICAL):
        columns += [_UNIT, *_PHYSICAL]
    if names.issuperset(_MAP):
        columns += _MAP
    return columns


def measure(
    records: Sequence[Record], values: Values | LargeValues, calibration: Calibration
) -> Measurements:
    """Measure the detections `records` in an image whose own `values` are [H, W, C].

    A detection without a mask has its box's centre and means, and no axes or perimeter.
    """
    height, width, channels = values.shape
    pixel = calibration.pixel_size
    names = (*_SHAPE, *_mean_names(channels))
    if pixel:
        names += _PHYSICAL
    if calibration.to_map is not None:
        names += _MAP
    rows = []
    masks = [record["segmentation"]["counts"] for record in records if "segmentation" in record]
    run_lengths = iter(rle.decompress(masks))
    for record in records:
        lengths = next(run_lengths) if "segmentation" in record else None
        window = _window_of(record, lengths, (width, height))
        covariance = None
        perimeter = math.nan
        if "segmentation" in record and window.mask.any():
            centroid, covariance = _moments(window)
            perimeter = _perimeter(window.mask)
        else:
            centroid = _corners_of(record).mean(axis=0)
        row = [*centroid, *_ellipse(covariance), perimeter, *_means(window, values)]
        if pixel:
            row += _physical_sizes(area_of(record), covariance, perimeter, pixel)
        if calibration.to_map is not None:
            row += calibration.on_map(centroid).tolist()
        rows.append(row)
    numbers = np.array(rows, np.float64).reshape(-1, len(names))
    return Measurements(names, numbers, pixel.unit if pixel else None)


def _mean_names(channels: int) -> list[str]:
    return [_MEAN.format(number) for number in range(1, channels + 1)]


def _corners_of(record: Record) -> NDArray[np.float64]:
    """The corners [4, 2] of a detection's rotated box, or else of its upright one."""
    x, y, width, height = record["bbox"]
    upright = [x, y, x + width, y, x + width, y + height, x, y + height]
    return np.array(record.get("obb", upright), np.float64).reshape(4, 2)


def _window_of(
    record: Record, lengths: NDArray[np.int64] | None, size: tuple[int, int]
) -> rle.Window:
    """The pixels of a mask's run `lengths`, or else of the box, in an image of (width, height)."""
    if lengths is not None:
        return rle.window_of(lengths.cumsum(), size[1])
    corners = _corners_of(record)
    if "obb" in record:
        lengths = rle.polygon_lengths([corners.ravel().tolist()], size)
        return rle.window_of(lengths.cumsum(), size[1])
    (left, top), (right, bottom) = corners[::2].round().clip(0, size).astype(int).tolist()
    shape = max(bottom - top, 0), max(right - left, 0)
    return rle.Window(np.broadcast_to(np.True_, shape), left, top)


def _moments(window: rle.Window) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean [2] and the covariance [2, 2] of the x and y of a mask's pixels."""
    moments = cv2.moments(window.mask.view(np.uint8))
    area = moments["m00"]
    centroid = np.array([moments["m10"], moments["m01"]]) / area + (window.x0, window.y0) + 0.5
    central = [[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]
    return centroid, np.array(central) / area


def _ellipse(covariance: NDArray[np.float64] | None) -> _Ellipse:
    """The ellipse with this covariance of x and y. Without one, all its numbers are NaN."""
    if covariance is None:
        return _Ellipse()
    minor, major = 4 * np.sqrt(np.linalg.eigvalsh(covariance).clip(min=0))
    (xx, xy), (_, yy) = covariance.round(9) + 0.0  # Noise, or -0.0, would turn 90 into -90.
    return _Ellipse(major, minor, math.degrees(math.atan2(2 * xy, xx - yy) / 2))


def _perimeter(mask: NDArray[np.bool_]) -> float:
    """The length of the lines through the centres of a mask's border pixels, around holes too."""
    padded = np.pad(mask, 1).view(np.uint8)
    border = padded - cv2.erode(padded, _SIDES)
    is_border = border > 0
    at_sides = cv2.filter2D(border, -1, _SIDES)[is_border].astype(int) - 1  # Not the pixel itself.
    at_corners = cv2.filter2D(border, -1, _CORNERS)[is_border].astype(int)
    return float(_STEP_LENGTHS[at_sides, at_corners].sum())


def _means(window: rle.Window, values: Values | LargeValues) -> NDArray[np.float64]:
    """The mean [C] of each channel under a mask, without missing data. NaN if nothing is left."""
    channels = values.shape[2]
    sums = np.zeros(channels)
    counts = np.zeros(channels)
    rows, columns = window.place
    step = max(_VALUES_AT_ONCE // max(window.mask.shape[1] * channels, 1), 1)
    for top in range(rows.start, rows.stop if window.mask.size else 0, step):
        mask = window.mask[top - rows.start :][:step]
        band = values[top : top + len(mask), columns]
        if band.dtype == np.uint8 and channels <= _OPENCV_CHANNELS:  # Bytes have no missing data.
            count = np.count_nonzero(mask)
            means = cv2.mean(np.ascontiguousarray(band), mask.astype(np.uint8))[:channels]
            sums += np.rint(np.multiply(means, count))
            counts += count
            continue
        for channel in range(channels):
            inside = band[..., channel][mask]
            inside = inside[np.isfinite(inside)]
            sums[channel] += inside.sum(dtype=np.float64)
            counts[channel] += len(inside)
    return sums / np.where(counts > 0, counts, np.nan)


def _physical_sizes(
    area: float, covariance: NDArray[np.float64] | None, perimeter: float, pixel: PixelSize
) -> list[float]:
    """The numbers under `_PHYSICAL`. The perimeter's estimator holds for square pixels only."""
    sides = np.array([pixel.width, pixel.height])
    ellipse = _ellipse(None if covariance is None else covariance * np.outer(sides, sides))
    is_square = math.isclose(pixel.width, pixel.height, rel_tol=1e-3)
    length = perimeter * sides.mean() if is_square else math.nan
    return [area * sides.prod(), ellipse.major_axis, ellipse.minor_axis, length]
