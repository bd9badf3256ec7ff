"""Decode a video's frames as a player shows them. PyAV is imported only when a video is opened."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.media.faults import check_size
from maskrcnn_benchmark.data.media.intensities import Range, Values
from maskrcnn_benchmark.data.media.orientation import UPRIGHT, Orientation
from maskrcnn_benchmark.data.media.page import ArrayPage, Page
from maskrcnn_benchmark.data.media.video_timeline import Clock, DamageDetector
from maskrcnn_benchmark.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer
    from av.rational import AVRational

_USUAL_RATE = Fraction(25)
_WHOLE = 0.9
"""Headers only estimate a video's length. One that ends before this share of it is damaged."""


class TimedPage(NamedTuple):
    """A video's frame, with when and how long it is shown."""

    page: Page
    time: Fraction
    """The seconds since the first frame."""
    duration: Fraction
    """The seconds for which the frame is shown, if no frame follows."""


class Video:
    """A video file, whose frames are decoded by iterating over it.

    Only every `every`th frame is given, starting with the first. The others are decoded, since
    later frames depend on them, but are not converted. `rate` is how many frames are given for a
    second of the video. `length` is the header's estimate of how many are given in all, or 0.
    """

    def __init__(self, path: Path, every: int = 1) -> None:
        """Read the video's frame rate, and estimate its frame count from its stated duration."""
        self.path = path
        self._every = every
        with self._opened() as (container, stream):
            rates = _exact(stream.average_rate), _exact(stream.guessed_rate)
            self._rate = next((rate for rate in rates if 0 < rate <= 1000), _USUAL_RATE)
            self._seconds = _stated_seconds(container, stream)
        self._length = round(self._seconds * self._rate)
        self.rate = self._rate / every
        self.length = len(range(0, self._length, every))

    def __iter__(self) -> Iterator[TimedPage]:
        """Decode the frames in order. A damaged video gives those it has, and then an error."""
        av = import_av(self.path)
        count = 0
        period = 1 / self._rate
        with self._opened() as (container, stream):
            aspect = _exact(stream.sample_aspect_ratio) or Fraction(1)
            damage = DamageDetector(container.format.name)
            clock = Clock(container.format.name, _exact(stream.time_base) or period, period)
            # All streams count towards the end, since the header may give the sound's length.
            for packet in container.demux():
                damage.note_packet(packet)
                if packet.stream_index != stream.index:
                    continue
                try:
                    frames = stream.codec_context.decode(packet)
                except av.InvalidDataError:
                    frames = None
                if count:  # A recording may start between two key frames, which is no damage.
                    damage.note_decoded(packet, frames)
                for frame in frames or ():
                    time, duration = clock.place(frame)
                    if count % self._every == 0:
                        page = _page_of(frame, aspect, f"{self.path}, frame {count},")
                        yield TimedPage(page, time, duration * self._every)
                    count += 1
        remedy = "Copy it again, or convert it to H.264."
        if not count or damage.reached + period < _WHOLE * self._seconds:
            raise InputError(
                f"The video {self.path} breaks off after {count} of {self._length} frames. {remedy}"
            )
        if damage.has_lost_frames(clock.has_gaps, is_short=count < self._length):
            raise InputError(
                f"Some frames of the video {self.path} are damaged or lost, so the numbers of the "
                f"{count} that were read may be too low. {remedy}"
            )

    @contextmanager
    def _opened(self) -> Iterator[tuple["InputContainer", "VideoStream"]]:
        """Open the file and its best video stream. FFmpeg's errors become an `InputError`."""
        av = import_av(self.path)
        # Opening decodes a frame. With this option, no decoder allocates one over the limit.
        options = {"max_pixels": str(limits.MAX_PIXELS)}
        try:
            with av.open(self.path, options=options) as file:
                stream = file.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise InputError(f"{self.path} has no pictures that can be read. Leave it out.")
                size = stream.codec_context.width, stream.codec_context.height
                if all(size):
                    check_size(self.path, size)
                stream.codec_context.options = options
                yield file, stream
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"The video {self.path} cannot be read ({error.strerror}).") from None
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path} is cut short, has frames of over {limits.MAX_PIXELS:,} pixels, or is "
                f"not a video ({error.strerror}). Replace it."
            ) from error


def _exact(ratio: "AVRational") -> Fraction:
    """One of FFmpeg's ratios, whose own arithmetic rounds to 32 bits. An unknown one is 0."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


def _stated_seconds(container: "InputContainer", stream: "VideoStream") -> float:
    """The video's length in seconds according to its header, or 0 if that gives none."""
    unit = _exact(stream.time_base)
    if container.format.name == "avi":  # FFmpeg fits the duration of a cut one to its size.
        return float(stream.frames * unit)
    if stream.duration:
        return float(stream.duration * unit)
    return (container.duration or 0) / 1e6


def _page_of(frame: "VideoFrame", aspect: Fraction, name: str) -> Page:
    """Convert a decoded frame to a page. `aspect` is the width of a pixel over its height.

    Pixels that are not square become so: the side on which they are longer is stretched.
    """
    if aspect >= 1:
        size = round(frame.width * aspect), frame.height
    else:
        size = frame.width, round(frame.height / aspect)
    check_size(name, size)
    values, shown_range = _values_of(frame)
    if size != (frame.width, frame.height):
        values = cv2.resize(values, size, interpolation=cv2.INTER_LINEAR)
    page = ArrayPage(values, name)
    page.orientation = _orientation_of(frame)
    page.shown_range = shown_range
    return page


def _values_of(frame: "VideoFrame") -> tuple[Values, Range]:
    """Grey or RGB in the frame's own depth, and the range that players show if that is certain."""
    form = frame.format
    bits = max(component.bits for component in form.components)
    is_grey = form.name.startswith(("gray", "ya", "mono"))
    if bits <= 8:
        return frame.to_ndarray(format="gray" if is_grey else "rgb24"), ()
    values = frame.to_ndarray(format="gray16le" if is_grey else "rgb48le")
    if bits >= 16:
        return values, ()
    if is_grey or form.is_rgb:  # FFmpeg has stretched the camera's own numbers to 16 bits.
        native = np.rint(values * np.float32((2**bits - 1) / (2**16 - 1))).astype(np.uint16)
        return native, (0.0, 2.0**bits)
    return values, (0.0, 2.0**16)


def _orientation_of(frame: "VideoFrame") -> Orientation:
    """The orientation in which a frame is shown, from its display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return Orientation.of_matrix(a, b, c, d)


def import_av(video: Path) -> ModuleType:
    """Import PyAV, or raise an error that says how to install it for this `video`."""
    try:
        import av
    except ImportError as error:
        raise InputError(f"The video {video} needs PyAV ({error}). Run: pip install av") from error
    return av
