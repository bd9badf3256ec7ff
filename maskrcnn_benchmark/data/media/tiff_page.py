"""Convert a TIFF's stored samples to the values that a viewer shows."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.media.calibration import tiff_calibration
from maskrcnn_benchmark.data.media.faults import FileName, check_count, check_size, naming_faults
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.data.media.orientation import Orientation, Window
from maskrcnn_benchmark.data.media.page import EVERYTHING, Labels, Layout, Page, select_channels
from maskrcnn_benchmark.data.media.tiff_planes import Plane, RowPlanes
from maskrcnn_benchmark.errors import InputError

if TYPE_CHECKING:
    import tifffile

# The values of the tag PhotometricInterpretation.
_WHITE_IS_ZERO = 0
_GREY = 1
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
_LAB = 8
_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3, _LAB: 3}
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_ALPHAS = (1, 2)
"""The values of the tag ExtraSamples that mean transparency."""
_NO_DATA_TAG = 42113


class TiffPage(Page):
    """One picture of a TIFF. Several `planes` are its channels, as in ImageJ and OME files."""

    is_windowed = True

    def __init__(
        self,
        path: FileName,
        name: FileName,
        header: "tifffile.TiffPage",
        planes: Sequence[Plane | RowPlanes],
    ) -> None:
        first = planes[0]
        self._path = os.path.abspath(path)
        self.name = name
        self.size = first.width, first.height
        self.orientation = Orientation.of_tag(header.tags.valueof("Orientation"))
        self._planes = planes
        self.calibration = tiff_calibration(header)
        self._samples = first.samples * len(planes)
        check_size(name, self.size, by_window=True)
        check_count(name, self._samples, limits.MAX_CHANNELS, "channels")
        for plane in planes:
            plane.check(name)
        # tifffile stretches samples of unequal depths, such as 5, 6 and 5 bits, to its type.
        is_uneven = isinstance(header.bitspersample, tuple)
        self._bits = 8 * first.dtype.itemsize if is_uneven else header.bitspersample
        self._dtype = first.dtype
        self._space = self._colour_space(header)
        self._palette = _palette(header) if self._space == _PALETTE else None
        self._levels = _full_range_levels(header) if self._space == _YCBCR else None
        self._no_data = _no_data(header)
        self.channels = self._samples
        if self._space in (_PALETTE, _CMYK):
            self.channels += 3 - _COLOUR_SAMPLES[self._space]
        self.calls_last_alpha = any(extra in _ALPHAS for extra in header.extrasamples[-1:])
        self.layout = self._layout()
        is_bytes = self._dtype in (np.uint8, np.bool_)
        self.is_high_bit_depth = not is_bytes and self._palette is None
        if self.is_high_bit_depth and self._dtype == np.uint16 and self._bits < 16:
            self.shown_range = (0.0, 2.0**self._bits)

    def _colour_space(self, header: "tifffile.TiffPage") -> int:
        """The photometric interpretation of the decoded samples. An unsupported one is refused."""
        space = header.photometric
        if "PhotometricInterpretation" not in header.tags:  # tifffile takes zero for white then.
            space = _GREY
        if (
            space == _YCBCR
            and header.compression in _JPEG_COMPRESSIONS
            and header.planarconfig == 1
        ):
            space = _RGB  # The decoder converts it.
        if space == _PALETTE and (len(self._planes) > 1 or header.colormap is None):
            space = _GREY  # The palette of a channel only says in which colour to show it.
        is_known = self._samples >= _COLOUR_SAMPLES.get(space, math.inf)
        if not is_known or (space in (_YCBCR, _LAB) and self._dtype != np.uint8):
            kind = getattr(space, "name", space)
            raise InputError(
                f"The image {self.name} has {self._samples} sample(s) of {self._bits} bits in the "
                f"colour space {kind}, which is not read. Save it as grey or RGB."
            )
        return space

    def _layout(self) -> Layout:
        """Tell whether the page's channels are colours, colours and alpha, or other bands."""
        if len(self._planes) > 1:
            return Layout.BANDS
        is_colour = self._space not in (_WHITE_IS_ZERO, _GREY)
        if (self.channels == 4 and is_colour) or (
            self.channels in (2, 4) and self.calls_last_alpha
        ):
            return Layout.WITH_ALPHA_OR_BAND
        return Layout.COLOURS if self.channels in (1, 3) else Layout.BANDS

    def read(self, channels: Sequence[int], window: Window = EVERYTHING) -> Values:
        """Read these channels of a window as RGB or intensities. Deep no-data values are NaN."""
        with naming_faults(self.name):
            if self._space in (_PALETTE, _CMYK, _YCBCR, _LAB):
                stored = self._stored(range(self._samples), window)
                return select_channels(self._in_rgb(stored), channels)
            stored = self._stored(channels, window)
            values = self._as_intensities(stored, channels)
        if self._no_data is None or not self.is_high_bit_depth:
            return values
        values = values.astype(np.result_type(values, np.float32))
        values[stored == self._no_data] = np.nan
        return values

    def read_labels(self) -> Labels:
        """Decode the page as a mask of its stored numbers, with missing data as background.

        White-is-zero and a palette only say how to show the numbers, and so are not applied.
        """
        if self._samples > 1:
            return super().read_labels()
        with naming_faults(self.name):
            values = self._stored([0], EVERYTHING)
        if self._no_data is not None:
            values[values == self._no_data] = 0
        if values.dtype == np.bool_:
            # Writers of one bit a pixel disagree on whether a set bit is an object or is black.
            edges = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
            is_inverted = self._space == _WHITE_IS_ZERO and edges.mean() > 0.5
            values = (values ^ is_inverted).astype(np.uint8)
        return Labels(values, self._palette)

    def _stored(self, samples: Sequence[int], window: Window) -> Values:
        """Decode some samples of a window as they are stored. One over the limits is refused."""
        width, height = self.size
        pixels = len(range(height)[window[0]]) * len(range(width)[window[1]])
        size = pixels * len(samples) * self._dtype.itemsize
        if pixels > limits.MAX_PIXELS or size > limits.MAX_DECODED_BYTES:
            raise InputError(
                f"The image {self.name} is too large to be decoded whole, so it is only read in "
                "windows. Use it with tiles."
            )
        fill = 0 if self._no_data is None else self._no_data
        with open(self._path, "rb") as file:
            if len(self._planes) == 1:
                return self._planes[0].read(file, samples, window, fill)
            places = [divmod(sample, self._planes[0].samples) for sample in samples]
            parts = [self._planes[n].read(file, [sample], window, fill) for n, sample in places]
        return np.concatenate(parts, axis=2)

    def _as_intensities(self, stored: Values, channels: Sequence[int]) -> Values:
        """Stretch samples of under 8 bits to bytes, and invert a page in which zero is white."""
        values = stored
        if self._bits < 8:
            values = (stored.astype(np.uint16) * 255 // (2**self._bits - 1)).astype(np.uint8)
        if self._space != _WHITE_IS_ZERO:
            return values
        inverted = self._inverted(values)
        if self.layout == Layout.WITH_ALPHA_OR_BAND:  # Transparency is no shade of grey.
            return np.where(np.equal(channels, 0), inverted, values)
        return inverted

    def _inverted(self, values: Values) -> Values:
        """The values with black and white exchanged."""
        if values.dtype.kind == "f":
            return 1 - values.astype(np.float64)
        if values.dtype.kind == "i":
            return ~values
        return 2 ** max(self._bits, 8) - 1 - values

    def _in_rgb(self, stored: Values) -> Values:
        """Convert palette, CMYK, YCbCr or Lab samples to RGB. Further samples follow unchanged."""
        count = _COLOUR_SAMPLES[self._space]
        colours = np.ascontiguousarray(stored[..., :count])
        rgb: Values
        if self._palette is not None:
            rgb = self._palette.take(colours[..., 0].astype(np.uint16), axis=0, mode="clip")
        elif self._space == _CMYK:
            white = 1 if stored.dtype.kind == "f" else np.iinfo(stored.dtype).max
            light = white - colours.astype(np.float32)
            rgb = light[..., :3] * light[..., 3:] / white
            rgb = (rgb if white == 1 else rgb.round()).astype(stored.dtype)
        elif not colours.size:
            rgb = colours
        elif self._space == _YCBCR:
            if self._levels is not None:
                colours = self._levels[colours, np.arange(3)]
            rgb = cv2.cvtColor(colours.take([0, 2, 1], axis=2), cv2.COLOR_YCrCb2RGB)
        else:  # TIFF's a and b are signed, and OpenCV's count from -128.
            rgb = cv2.cvtColor(colours ^ np.array([0, 128, 128], np.uint8), cv2.COLOR_Lab2RGB)
        return np.concatenate([rgb, stored[..., count:].astype(rgb.dtype)], axis=2)


def _palette(header: "tifffile.TiffPage") -> NDArray[np.uint8]:
    """The palette as bytes, [N, 3]. Its colours should have 16 bits, but some writers store 8."""
    colours = np.asarray(header.colormap).reshape(3, -1).T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _full_range_levels(header: "tifffile.TiffPage") -> NDArray[np.uint8] | None:
    """Each stored Y, Cb and Cr on JPEG's full scale, [256, 3], if the file states its own."""
    fractions = header.tags.valueof("ReferenceBlackWhite")
    if fractions is None or len(fractions) != 12 or not all(fractions[1::2]):
        return None
    black, white = np.divide(fractions[::2], fractions[1::2]).reshape(3, 2).T
    if (white <= black).any():
        return None
    levels = (np.arange(256)[:, None] - black) / (white - black) * (255, 127, 127) + (0, 128, 128)
    return np.clip(levels.round(), 0, 255).astype(np.uint8)


def _no_data(header: "tifffile.TiffPage") -> float | None:
    """GDAL's value for missing data, unless no sample can have it."""
    assert header.dtype is not None
    try:
        value = float(str(header.tags.valueof(_NO_DATA_TAG)).replace(",", "."))
    except ValueError:
        return None
    if header.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return header.dtype.type(value)
    if header.dtype.kind == "b" or not value.is_integer():
        return None
    bounds = np.iinfo(header.dtype)
    return int(value) if bounds.min <= value <= bounds.max else None
