"""What every decoder gives: one picture, whose header is known before any of it is decoded."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.calibration import Calibration
from maskrcnn_benchmark.data.media.faults import FileName, check_size
from maskrcnn_benchmark.data.media.intensities import Range, Values
from maskrcnn_benchmark.data.media.orientation import UPRIGHT, Orientation, Window
from maskrcnn_benchmark.errors import InputError

EVERYTHING: Window = (slice(None), slice(None))
MOST_ARRAY_CHANNELS = 16
"""An array with a longer last axis more likely has its channels first."""


class Layout(Enum):
    """What a page's channels are."""

    COLOURS = auto()
    """Grey, or red, green and blue."""
    WITH_ALPHA = auto()
    """The colours, and then their transparency."""
    WITH_ALPHA_OR_BAND = auto()
    """The colours, and then one more channel. TIFF writers call any fourth alpha, infrared too."""
    BANDS = auto()
    """Measurements, which are not the colours of a picture."""


_ARRAY_LAYOUTS = {
    1: Layout.COLOURS,
    2: Layout.WITH_ALPHA_OR_BAND,
    3: Layout.COLOURS,
    4: Layout.WITH_ALPHA,
}


class Labels(NamedTuple):
    """The stored numbers of a mask image."""

    values: Values
    """[H, W, 1], or colours [H, W, 3], which are black where they are transparent."""
    palette: NDArray[np.uint8] | None = None
    """The colour of each value, [N, 3], if the file has them."""


class Page(ABC):
    """An image, a page of a stack or a frame of a video. Its size is within the limits."""

    name: FileName
    """The page's name in messages."""
    size: tuple[int, int]
    """The stored width and height."""
    orientation: Orientation = UPRIGHT
    channels: int
    layout: Layout
    calls_last_alpha = False
    """Whether the file says that its last channel is transparency, which may not be true."""
    is_high_bit_depth: bool
    """Whether the page's values are anything but unsigned bytes."""
    shown_range: Range = ()
    """The values of black and white if the file states them, as it does for 10 or 12 bits."""
    calibration: Calibration = Calibration()
    """The size of the stored pixels and their place on a map, if the file states them."""
    is_windowed = False
    """Whether a window costs only its own pixels, and can be read after the file is closed."""

    @abstractmethod
    def read(self, channels: Sequence[int], window: Window = EVERYTHING) -> Values:
        """Decode some channels, counted from 0, of a window, [H, W, C].

        The values have the stored orientation and the file's own bit depth.
        """

    def read_labels(self) -> Labels:
        """Decode the page as a mask: its numbers or colours, with 0 where it is transparent."""
        colours = range(3 if self.channels >= 3 else 1)
        if self.layout == Layout.COLOURS:
            return Labels(self.read(colours))
        values = self.read(range(self.channels))
        return Labels(values[..., :-1] * (values[..., -1:] > 0))

    def check_end(self) -> None:  # noqa: B027  (a page in memory has no end to check)
        """Fail if the file was cut short, without decoding a sound one."""


class Pages(Protocol):
    """The pages of an open image file. There is at least one."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Page]: ...


class ArrayPage(Page):
    """Values in memory, [H, W] or [H, W, C]. What is read shares no memory with them."""

    def __init__(self, values: Values, name: FileName) -> None:
        """Wrap an array [H, W] or [H, W, C] of numbers, and refuse any other."""
        has_channels_last = values.ndim == 3 and values.shape[2] <= MOST_ARRAY_CHANNELS
        if not (values.ndim == 2 or has_channels_last) or not values.size:
            raise InputError(
                f"An image array is [H, W] or [H, W, C], but this one is {list(values.shape)}. "
                "Put the channels last, and give several images as a list."
            )
        if values.dtype.kind not in "uif":
            raise InputError(
                f"An image array holds numbers, not {values.dtype}. Use astype('uint8')."
            )
        self._values = np.atleast_3d(values)
        height, width, self.channels = self._values.shape
        self.name = name
        self.size = width, height
        self.is_high_bit_depth = values.dtype != np.uint8
        self.layout = _ARRAY_LAYOUTS.get(self.channels, Layout.BANDS)
        check_size(name, self.size)

    def read(self, channels: Sequence[int], window: Window = EVERYTHING) -> Values:
        """Copy these channels of a window of the array, in native byte order."""
        values = select_channels(self._values[window], channels)
        return np.array(values, values.dtype.newbyteorder("="), order="C")


def select_channels(values: Values, channels: Sequence[int]) -> Values:
    """Take some channels of [H, W, C]. If they are all, in order, the array is not copied."""
    if list(channels) == list(range(values.shape[2])):
        return values
    return values.take(channels, axis=2)
