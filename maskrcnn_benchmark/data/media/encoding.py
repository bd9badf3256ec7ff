"""Write videos, stacks and copies of single pages."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.data.media.video import import_av
from maskrcnn_benchmark.errors import InputError

if TYPE_CHECKING:
    import tifffile
    from av import VideoFrame, VideoStream

PICTURE_QUALITY = 90
"""The quality of a drawn picture that is saved as a JPEG."""
_ENCODERS = {
    "libx264": {"preset": "ultrafast", "tune": "zerolatency", "crf": "20"},
    "libopenh264": {"qmax": "26"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "crf": "28"},
    "mpeg4": {"qmin": "3", "qmax": "3"},
}
"""The encoders by preference, with options. Browsers play all but the last, which is built in."""
_TICK = Fraction(1, 60_000)
"""The unit of time stamps. MPEG-4 allows none under 1/65,535."""
_LONGEST_PAUSE = 3_000 / _TICK
"""The longest time between two frames, in ticks, which are counted in 31 bits."""
_BT601 = 6
"""FFmpeg's number for the colour matrix that it converts RGB with. Players guess without it."""
_CLASSIC_TIFF_BYTES = 2**31
"""A stack that may come near 4 GB is a BigTIFF, which fewer programs open."""


class VideoWriter:
    """Adds RGB frames to an MP4. Use `writing_video`."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        """Open a fragmented MP4 file at `rate` frames a second, with an available encoder."""
        self._av = import_av(path)
        self._rate = Fraction(rate).limit_denominator(1001)
        encoder = next((name for name in _ENCODERS if name in self._av.codecs_available), None)
        if encoder is None:
            raise InputError(f"PyAV has no encoder for {path}. Add --no-pictures.")
        flags = {"movflags": "hybrid_fragmented+frag_keyframe", "flush_packets": "1"}
        self._container = self._av.open(path, "w", "mp4", container_options=flags)
        options = _ENCODERS[encoder] | {"g": str(int(rate) + 1)}
        self._stream: VideoStream = self._container.add_stream(encoder, self._rate, options)
        self._stream.codec_context.pix_fmt = "yuv420p"
        self._stream.codec_context.colorspace = _BT601
        self._stream.codec_context.time_base = _TICK
        self._time: Fraction | None = None
        self._stamp = 0
        self._durations: dict[int, int] = {}

    def __call__(
        self,
        pixels: NDArray[np.uint8],
        time: Fraction | None = None,
        duration: Fraction | None = None,
    ) -> None:
        """Add an RGB frame that is shown at `time` for `duration`, both in seconds.

        Without them, frames follow each other at the video's rate. An odd side is padded by a
        pixel.
        """
        height, width = pixels.shape[:2]
        even = pixels
        if height % 2 or width % 2:
            even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._time is None:
            encoder = self._stream.codec_context
            encoder.height, encoder.width = even.shape[:2]
            self._time = time or Fraction(0)
        else:
            if time is None:
                time = self._time + 1 / self._rate
            self._stamp += _clamp_ticks(round(time / _TICK) - round(self._time / _TICK))
            self._time = time
        frame = self._av.VideoFrame.from_ndarray(even, "rgb24")
        frame.pts = self._stamp
        frame.time_base = _TICK
        self._durations[self._stamp] = _clamp_ticks(round((duration or 1 / self._rate) / _TICK))
        self._write(frame)

    def _write(self, frame: "VideoFrame | None") -> None:
        """Encode a frame and write the packets that are ready. None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = 0 if packet.pts is None else self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def close(self) -> None:
        """Flush the encoder and close the file."""
        with self._container:
            if self._stream.codec_context.is_open:
                self._write(None)


def _clamp_ticks(ticks: int) -> int:
    """Clamp a time between frames to at least one tick and at most `_LONGEST_PAUSE`."""
    return min(max(ticks, 1), int(_LONGEST_PAUSE))


@contextmanager
def writing_video(path: Path, rate: Fraction) -> Iterator[VideoWriter]:
    """Yields a function that adds a frame to an MP4. Without frames, no file is made.

    The file is written in fragments of about a second, so it plays even if it cannot be finished.
    """
    writer = VideoWriter(path, rate)
    try:
        yield writer
    except BaseException:
        with suppress(import_av(path).FFmpegError):  # The first error is the one to report.
            writer.close()
        raise
    writer.close()


class StackWriter:
    """Adds RGB pages to a TIFF, which will have about `count`. Without pages, no file is made."""

    def __init__(self, path: Path, count: int) -> None:
        self._path = path
        self._count = count
        self._file: tifffile.TiffWriter | None = None

    def __call__(self, pixels: NDArray[np.uint8]) -> None:
        """Append an RGB picture to the TIFF file as a page. The first call opens the file."""
        import tifffile

        if self._file is None:
            is_big = self._count * pixels.nbytes > _CLASSIC_TIFF_BYTES
            self._file = tifffile.TiffWriter(self._path, bigtiff=is_big)
        self._file.write(pixels, photometric="rgb", compression="zlib", metadata=None)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def encode_picture(pixels: NDArray[np.uint8], suffix: str) -> bytes:
    """Compress an RGB picture for a file with this suffix, a JPEG's or a PNG's.

    OpenCV lets other threads run meanwhile, and makes a PNG many times as fast as Pillow does.
    """
    options = [] if suffix.lower() == ".png" else [cv2.IMWRITE_JPEG_QUALITY, PICTURE_QUALITY]
    is_done, content = cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
    if not is_done:
        raise ValueError(f"a {suffix} file cannot hold {pixels.shape[1]}x{pixels.shape[0]} pixels")
    return content.tobytes()


def write_values(path: Path, values: Values) -> None:
    """Save an image [H, W, C] without loss, as a TIFF or a PNG."""
    if path.suffix.lower() == ".png":
        if values.dtype != np.uint8:
            values = _to_uint16(values, path.name)
        order = [2, 1, 0, 3][: values.shape[2]] if values.shape[2] >= 3 else [0]
        cv2.imencode(".png", values.take(order, axis=2))[1].tofile(path)
        return
    import tifffile

    if values.shape[2] == 1:
        tifffile.imwrite(path, values[..., 0], compression="zlib")
    else:
        kind = "rgb" if values.shape[2] == 3 else "minisblack"
        tifffile.imwrite(path, values, photometric=kind, planarconfig="contig", compression="zlib")


def _to_uint16(values: Values, name: str) -> Values:
    """Convert values to uint16, or refuse the image `name` if that would change any of them."""
    stored = np.nan_to_num(values).clip(0, 2**16 - 1).astype(np.uint16)
    if not np.array_equal(stored, values):
        raise InputError(
            f"The image for {name} has {values.dtype} values that a PNG cannot hold, and other "
            "tools do not find an image of its kind. Save it as a TIFF that ends in .tif."
        )
    return stored


def fits_png(values: Values) -> bool:
    """Whether a PNG holds these values as they are: one channel or three, of 8 or 16 bits."""
    return values.dtype in (np.uint8, np.uint16) and values.shape[2] in (1, 3)
