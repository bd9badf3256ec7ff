"""Read and write video files, one RGB frame at a time. PyAV is imported only when one is opened."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.errors import InputError

_USUAL_RATE = Fraction(25)
_WHOLE = 0.9
"""Headers only estimate a video's length. One that ends before this share of it is damaged."""
_BT601 = 6
"""FFmpeg's number for the colour matrix that it converts RGB with. Players guess without it."""


class Video:
    """`rate` is the frames in a second. `length` is the header's estimate of all frames, or 0."""

    def __init__(self, path: Path) -> None:
        av = _import_av(path)
        self.path = path
        with self._opened() as (container, stream):
            rates = stream.average_rate, stream.guessed_rate
            self.rate = next((rate for rate in rates if rate and rate <= 1000), _USUAL_RATE)
            if container.format.name == "avi":  # FFmpeg fits the duration of a cut one to its size.
                self._seconds = float(stream.frames * stream.time_base)
            elif stream.duration:
                self._seconds = float(stream.duration * stream.time_base)
            else:
                self._seconds = (container.duration or 0) / av.time_base
        self.length = round(self._seconds * self.rate)

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        """Upright frames. A damaged video gives those that it has before the error."""
        av = _import_av(self.path)
        count, lost, reached = 0, 0, 0.0
        with self._opened() as (container, stream):
            # All streams count towards the end, since the header may give the sound's length.
            for packet in container.demux():
                if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (start + (packet.duration or 0)) * packet.time_base
                    reached = max(reached, float(end))
                if packet.stream.index != stream.index:
                    continue
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    lost += count > 0  # A recording may start between two key frames.
                    continue
                for frame in frames:
                    count += 1
                    pixels = frame.to_ndarray(format="rgb24")
                    yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
        remedy = "Copy it again, or convert it to H.264."
        if not count or reached + 1 / self.rate < _WHOLE * self._seconds:
            raise InputError(
                f"The video {self.path} breaks off after {count} of {self.length} frames. {remedy}"
            )
        if lost:
            raise InputError(f"{lost} frame(s) of the video {self.path} are damaged. {remedy}")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        av = _import_av(self.path)
        try:
            with av.open(_for_ffmpeg(self.path), metadata_errors="replace") as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise InputError(f"{self.path} has no pictures that can be read. Leave it out.")
                yield container, stream
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path} is cut short, or is not a video ({error.strerror}). Replace it."
            ) from error


@contextmanager
def writing_video(path: Path, rate: Fraction) -> Iterator[Callable[[NDArray[np.uint8]], None]]:
    """Yields a function that adds a frame to an H.264 MP4. Without frames, no file is made.

    The file is written in fragments of a second, so it plays even if it cannot be finished.
    """
    av = _import_av(path)
    flags = {"movflags": "hybrid_fragmented+frag_keyframe", "flush_packets": "1"}
    container = av.open(_for_ffmpeg(path), "w", "mp4", container_options=flags)
    options = {"preset": "veryfast", "tune": "zerolatency", "crf": "20", "g": str(int(rate) + 1)}
    stream: Any = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
    stream.pix_fmt, stream.codec_context.colorspace = "yuv420p", _BT601

    def add(pixels: NDArray[np.uint8]) -> None:
        height, width = pixels.shape[:2]
        even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if not stream.codec_context.is_open:
            stream.height, stream.width = even.shape[:2]
        container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))

    def finish() -> None:
        with container:
            if stream.codec_context.is_open:
                container.mux(stream.encode())

    try:
        yield add
    except BaseException:
        with suppress(av.FFmpegError):  # The first error is the one to report.
            finish()
        raise
    finish()


def _import_av(video: Path) -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise InputError(f"The video {video} needs PyAV ({error}). Run: pip install av") from error
    return av


def _for_ffmpeg(path: Path) -> str:
    """Absolute, since FFmpeg reads a name with a colon as a URL."""
    return os.path.abspath(path)
