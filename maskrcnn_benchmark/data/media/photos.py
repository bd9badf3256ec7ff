"""Decode JPEG, PNG and every other image format but TIFF, through Pillow and OpenCV."""

import mmap
from collections.abc import Iterator, Sequence
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.media.faults import FileName, check_count, check_size, naming_faults
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.data.media.orientation import Orientation, Window
from maskrcnn_benchmark.data.media.page import EVERYTHING, Labels, Layout, Page, select_channels

REDUCTIONS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
"""The factors by which a JPEG's decoder can shrink it, with OpenCV's bit for each."""

_JPEG_END = b"\xff\xd9"
_END_MARKERS = {"JPEG": _JPEG_END, "PNG": b"IEND"}
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
"""The formats whose further pictures are frames. In others they are previews, or layers."""
_GREYS = ("1", "L", "LA", "La", "I", "F")


class PhotoPages:
    """The one picture of a file, or the frames of an animation."""

    def __init__(self, file: IO[bytes], path: FileName) -> None:
        """Open the file with Pillow, count its frames, and refuse one that is over the limits."""
        self._file = file
        self._path = path
        self._image = Image.open(file)
        check_size(path, self._image.size)
        is_animation = self._image.format in _ANIMATIONS
        self._count = max(getattr(self._image, "n_frames", 1), 1) if is_animation else 1
        check_count(path, self._count, limits.MAX_PAGES, "pages")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Page]:
        for number in range(self._count):
            with naming_faults(self._path):
                if number:
                    self._image.seek(number)
                # OpenCV would decode the first frame each time.
                page = Photo(self._image, self._path, self._file if self._count == 1 else None)
            yield page


class Photo(Page):
    """A PIL image. With its open `file`, OpenCV decodes what Pillow does slowly or in part."""

    def __init__(self, image: Image.Image, name: FileName, file: IO[bytes] | None = None) -> None:
        """Take the size, orientation, bit depth and channels from the image's header."""
        check_size(name, image.size)
        self._image = image
        self._file = file
        self._header_end = file.tell() if file else 0
        self.name = name
        self.size = image.size
        # Asked for a tag that its header lacks, a PNG decodes itself.
        if "exif" in image.info:
            self.orientation = Orientation.of_tag(image.getexif().get(ExifTags.Base.Orientation))
        self.is_jpeg = image.format in ("JPEG", "MPO")
        self._has_16_bit_colours = file is not None and _has_16_bit_colours(image)
        self.is_high_bit_depth = image.mode[0] in "IF" or self._has_16_bit_colours
        self._has_alpha = image.mode[-1] in "Aa"
        self.channels = 1 if image.mode.partition(";")[0] in _GREYS else 3
        if self._has_alpha:
            self.channels += 1
        self.layout = Layout.WITH_ALPHA if self._has_alpha else Layout.COLOURS

    def read(self, channels: Sequence[int], window: Window = EVERYTHING) -> Values:
        """Decode the image, and return these channels of a window of it."""
        with naming_faults(self.name):
            return select_channels(self._decode()[window], channels)

    def read_reduced(self, factor: int) -> Values:
        """Decode a JPEG as RGB, smaller by a factor of `REDUCTIONS`."""
        with naming_faults(self.name):
            values = self._decode_jpeg(cv2.IMREAD_COLOR_RGB | REDUCTIONS[factor])
            if values is not None:
                return values
            width, height = self.size
            self._image.draft(None, (width // factor, height // factor))
            return np.array(self._image.convert("RGB"))

    def read_labels(self) -> Labels:
        """Decode the page as a mask. One with a palette gives its indices, and the palette."""
        if self._image.mode not in ("P", "1"):
            return super().read_labels()
        with naming_faults(self.name):
            values = np.asarray(self._image).astype(np.uint8)[..., None]
            if self._image.mode == "1":
                return Labels(values)
            # A strip of all the indices gets the image's palette and its transparency.
            strip = self._image.crop((0, 0, 256, 1))
            strip.frombytes(bytes(range(256)))
            colours = np.asarray(strip.convert("RGBA"))[0]
        return Labels(values, colours[:, :3] * (colours[:, 3:] > 0))

    def check_end(self) -> None:
        """Fail if a JPEG or PNG was cut short. Only one without its end marker is decoded."""
        marker = _END_MARKERS.get(self._image.format or "")
        if self._file is None or marker is None:
            return
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # A thumbnail in the header has an end marker of its own.
            has_end = data.rfind(marker, self._header_end) >= 0
        if not has_end:
            self.read([0])

    def _decode(self) -> Values:
        """Decode all channels, [H, W, C], in the file's own bit depth."""
        image = self._image
        if self._has_16_bit_colours:
            return self._decode_16_bit_colours()
        flags = cv2.IMREAD_COLOR_RGB if self.channels == 3 else cv2.IMREAD_GRAYSCALE
        values = self._decode_jpeg(flags)
        if values is not None:
            return np.atleast_3d(values)
        if image.mode[0] in "IF":
            values = np.asarray(image)
            return values.astype(values.dtype.newbyteorder("="))[..., None]
        if image.mode == "P":
            image = image.convert("RGBA")  # Going straight to RGB warns of a transparent palette.
        mode = ("L", "LA", "RGB", "RGBA")[self.channels - 1]
        return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))

    def _decode_jpeg(self, flags: int) -> Values | None:
        """Decode a JPEG in OpenCV, which gives Pillow's pixels without holding the GIL.

        The result is None for a file that is left to Pillow. That includes a JPEG without its end
        marker, so that Pillow says whether it was cut short.
        """
        if not (self._file and self.is_jpeg and self._image.mode in ("RGB", "L")):
            return None
        data = self._content()
        if not data.endswith(_JPEG_END):
            return None
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)

    def _decode_16_bit_colours(self) -> Values:
        """Decode 16-bit RGB or RGBA in OpenCV, since Pillow would keep only the high bytes."""
        values = cv2.imdecode(np.frombuffer(self._content(), np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None or values.shape[1::-1] != self.size:
            raise ValueError("its data is damaged")
        return values.take([2, 1, 0, 3][: self.channels], axis=2)

    def _content(self) -> bytes:
        """All bytes of the open file."""
        assert self._file is not None
        self._file.seek(0)
        return self._file.read()


def _has_16_bit_colours(image: Image.Image) -> bool:
    """Whether a file has 16-bit colours, of which Pillow would keep only the high bytes.

    Pillow must not have decoded it yet.
    """
    if not isinstance(image, ImageFile.ImageFile):
        return False
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    if image.format == "JPEG2000":  # Pillow stretches any depth below 16 bits as it should.
        assert image.fp is not None
        image.fp.seek(0)
        return image.fp.read(256).partition(b"ihdr")[2][10:11] == b"\x0f"
    raw_mode = image.tile[0][3]
    return raw_mode == ("RGB", 65535) or (image.format == "PNG" and ";16" in str(raw_mode))
