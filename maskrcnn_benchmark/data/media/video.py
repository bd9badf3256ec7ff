"""Read and write video files, one RGB frame at a time."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.errors import InputError

_USUAL_RATE = 25.0
_WHOLE = 0.9
"""Headers only estimate a video's length. One that ends before this share of it is damaged."""


class Video:
    """`length` is the header's number of frames, or 0, and `rate` the frames in a second."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as capture:
            self.length = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
            rate = capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else _USUAL_RATE

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        """A video that breaks off gives its sound frames before the error."""
        count, seconds = 0, 0.0
        with self._opened() as capture:
            while (frame := capture.read()[1]) is not None:
                count, seconds = count + 1, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield np.ascontiguousarray(frame[..., ::-1])
        if not count or max(count, seconds * self.rate) + 1 < _WHOLE * self.length:
            raise InputError(
                f"The video {self.path} breaks off after {count} of {self.length} frames. "
                "Copy it again, or convert it to H.264."
            )

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        capture = cv2.VideoCapture(_for_opencv(self.path), cv2.CAP_FFMPEG)
        try:
            if not capture.isOpened():
                raise InputError(f"{self.path} is cut short, or is not a video. Replace it.")
            yield capture
        finally:
            capture.release()


@contextmanager
def writing_video(path: Path, rate: float) -> Iterator[Callable[[NDArray[np.uint8]], None]]:
    """Yields a function that adds a frame. The MP4 replaces `path` when the block has ended."""
    temporary = path.with_name(f".{secrets.token_hex(6)}.mp4")
    writer, count = cv2.VideoWriter(), 0
    failure = OSError(f"The video {path} cannot be written. Check the space and the permissions.")

    def add(frame: NDArray[np.uint8]) -> None:
        nonlocal count
        codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
        if not count and not writer.open(_for_opencv(temporary), cv2.CAP_FFMPEG, codec, rate, size):
            raise failure
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
        count += 1

    try:
        yield add
        writer.release()
        if count:
            # OpenCV does not report a failed write.
            written = cv2.VideoCapture(_for_opencv(temporary), cv2.CAP_FFMPEG)
            length = written.get(cv2.CAP_PROP_FRAME_COUNT)
            written.release()
            if length != count:
                raise failure
            os.replace(temporary, path)
    finally:
        writer.release()
        temporary.unlink(missing_ok=True)


def _for_opencv(path: Path) -> str:
    """Absolute, since FFmpeg reads a name with a colon as a URL."""
    name = os.path.abspath(path)
    if name.encode(errors="replace").decode() != name:
        raise InputError(f"The path of the video {name!a} is not UTF-8. Rename it.")
    return name
