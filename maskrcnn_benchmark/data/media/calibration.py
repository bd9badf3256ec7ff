"""What a TIFF states about the size of its pixels, and about their place on a map."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.orientation import Orientation

if TYPE_CHECKING:
    import tifffile

_MICROMETRE = "µm"
_MICROMETRES = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "meter": 1e6}
_MICROMETRES |= dict.fromkeys(["um", "µm", "μm", r"\u00B5m", "&#181;m", "micron", "microns"], 1.0)
"""The length of each unit, in the spellings of OME and ImageJ."""
_RESOLUTION_UNITS = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
"""The micrometres in each value of the tag ResolutionUnit."""
_FINEST_PRINT = 10
"""A bare resolution with pixels of this many micrometres or more is a print size, like 300 dpi."""
_OME_PIXELS = re.compile(r"<(?:\w+:)?Pixels\b[^>]*>")
_OME_ATTRIBUTE = re.compile(r"""\bPhysicalSize(\w+)\s*=\s*["']([^"']*)""")
_APERIO_SIZE = re.compile(r"\|\s*MPP\s*=\s*([\d.]+)")

# GeoTIFF's keys, and some of their values.
_MODEL_TYPE = 1024
_RASTER_TYPE = 1025
_GEOGRAPHIC_SYSTEM = 2048
_PROJECTED_SYSTEM = 3072
_LINEAR_UNIT = 3076
_IS_GEOGRAPHIC = 2
_PIXEL_IS_POINT = 2
_USER_DEFINED = 32767
_METRE = 9001
_METRES = {_METRE: 1.0, 9002: 0.3048, 9003: 1200 / 3937}
_UTM_ZONES = {*range(32601, 32661), *range(32701, 32761)}
_UTM_ZONES |= {*range(25828, 25839), *range(26901, 26924)}
"""The EPSG codes of UTM on WGS 84, ETRS89 and NAD83. They imply metres, so a file need not say."""
_WORLD_MAPS = (3857, 3395, 3785, 4087)
"""The EPSG codes of world maps, such as Web Mercator, whose metres are not those on the ground."""


class PixelSize(NamedTuple):
    """The sides of a pixel, in µm or, on a map, in m."""

    width: float
    height: float
    unit: str


@dataclass(frozen=True, eq=False)
class Calibration:
    """How an image relates to the world. What its file does not state is None."""

    pixel_size: PixelSize | None = None
    to_map: NDArray[np.float64] | None = None
    """The matrix [2, 3] that takes x, y, 1 to the map. The image's corner is at x = y = 0."""
    epsg: int | None = None
    """The EPSG code of the map's coordinate system."""

    def on_map(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert points [..., 2] from pixels to map coordinates. Without a map they stay."""
        if self.to_map is None:
            return points
        return points @ self.to_map[:, :2].T + self.to_map[:, 2]

    def turned(self, orientation: Orientation, stored: tuple[int, int]) -> "Calibration":
        """The calibration of the upright picture, which is stored with this (width, height)."""
        size = self.pixel_size
        if size and orientation.swaps:
            size = PixelSize(size.height, size.width, size.unit)
        if self.to_map is None:
            return Calibration(size)
        width, height = orientation.size(stored)
        to_stored = np.eye(3)
        if orientation.reverses_columns:
            to_stored[0] = -1, 0, width
        if orientation.reverses_rows:
            to_stored[1] = 0, -1, height
        if orientation.swaps:
            to_stored = to_stored[[1, 0, 2]]
        return Calibration(size, self.to_map @ to_stored, self.epsg)


def tiff_calibration(header: "tifffile.TiffPage") -> Calibration:
    """Read the calibration of a directory of an open TIFF. Damaged metadata states nothing."""
    try:
        return _map_calibration(header) or Calibration(_microscope_pixel_size(header))
    except (ValueError, TypeError, LookupError, ZeroDivisionError):
        return Calibration()


def _map_calibration(header: "tifffile.TiffPage") -> Calibration | None:
    """Read a GeoTIFF's transformation and coordinate system, or return None if it has none."""
    matrix = header.tags.valueof("ModelTransformationTag")
    scale = header.tags.valueof("ModelPixelScaleTag")
    tie_point = header.tags.valueof("ModelTiepointTag")
    if scale is not None and tie_point is not None:
        column, row, _, x, y = np.ravel(tie_point)[:5]
        # GDAL, and so QGIS, takes north for up whatever the sign of the second scale.
        across, down = scale[0], -abs(scale[1])
        to_map = np.array([[across, 0, x - column * across], [0, down, y - row * down]], float)
    elif matrix is not None:
        to_map = np.array(matrix, float).reshape(4, 4)[:2, [0, 1, 3]]
    else:
        return None
    if not np.isfinite(to_map).all() or not np.linalg.det(to_map[:, :2]):
        return None
    entries = np.reshape(header.tags.valueof("GeoKeyDirectoryTag", ()), (-1, 4))[1:].tolist()
    keys = {key: value for key, other_tag, _, value in entries if not other_tag}
    if keys.get(_RASTER_TYPE) == _PIXEL_IS_POINT:  # The file places the first pixel's centre.
        to_map[:, 2] -= to_map[:, :2].sum(axis=1) / 2
    is_geographic = keys.get(_MODEL_TYPE) == _IS_GEOGRAPHIC
    epsg = keys.get(_GEOGRAPHIC_SYSTEM if is_geographic else _PROJECTED_SYSTEM)
    if epsg in (0, _USER_DEFINED):
        epsg = None
    metres = _METRES.get(keys.get(_LINEAR_UNIT, _METRE if epsg in _UTM_ZONES else 0))
    width, height = np.linalg.norm(to_map[:, :2], axis=0).tolist()
    is_rectangle = math.isclose(width * height, abs(np.linalg.det(to_map[:, :2])), rel_tol=1e-6)
    if is_geographic or epsg in _WORLD_MAPS or not metres or not is_rectangle:
        return Calibration(None, to_map, epsg)
    return Calibration(PixelSize(width * metres, height * metres, "m"), to_map, epsg)


def _microscope_pixel_size(header: "tifffile.TiffPage") -> PixelSize | None:
    """Read the pixel size from OME's, Aperio's or ImageJ's metadata, or from the resolution."""
    if ome := header.parent.ome_metadata:
        return _common_ome_size(ome)
    if stated := _APERIO_SIZE.search(header.description):
        return _in_micrometres(float(stated[1]), float(stated[1]))
    fractions = [header.tags.valueof(name) for name in ("XResolution", "YResolution")]
    if None in fractions:
        return None
    width, height = (length / pixels for pixels, length in fractions)
    imagej = header.parent.imagej_metadata or {}
    if imagej.get("unit") in _MICROMETRES:
        across = _MICROMETRES[imagej["unit"]]
        down = _MICROMETRES[imagej.get("yunit", imagej["unit"])]
        return _in_micrometres(width * across, height * down)
    unit = _RESOLUTION_UNITS.get(header.resolutionunit, math.inf)
    if max(width, height) * unit >= _FINEST_PRINT:
        return None
    return _in_micrometres(width * unit, height * unit)


@lru_cache(1)  # Each page of a stack asks for it.
def _common_ome_size(metadata: str) -> PixelSize | None:
    """The pixel size of all images in OME's metadata, or None if they differ."""
    sizes = set(map(_ome_pixel_size, _OME_PIXELS.findall(metadata)))
    return sizes.pop() if len(sizes) == 1 else None


def _ome_pixel_size(element: str) -> PixelSize | None:
    """Read the pixel size from the opening tag of one of OME's `Pixels` elements."""
    stated = dict(_OME_ATTRIBUTE.findall(element))
    width, height = (
        float(stated.get(axis, 0)) * _MICROMETRES.get(stated.get(f"{axis}Unit", _MICROMETRE), 0)
        for axis in "XY"
    )
    return _in_micrometres(width, height)


def _in_micrometres(width: float, height: float) -> PixelSize | None:
    """A pixel size with these sides, or None unless both are positive and finite."""
    is_sound = 0 < width < math.inf and 0 < height < math.inf
    return PixelSize(width, height, _MICROMETRE) if is_sound else None
