"""Decode images to upright RGB, from files and from the PIL images and arrays that users give."""

import io
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS, MAX_SIDE, MAX_TIFF_PIXELS
from maskrcnn_benchmark.data.media import tiff
from maskrcnn_benchmark.data.media.intensities import Range, Values, misfit, to_bytes
from maskrcnn_benchmark.data.media.tiff import Tiff
from maskrcnn_benchmark.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".jfif", ".avif", ".gif"),
    *(".jp2", ".ppm", ".pgm", ".heic", ".heif"),
)
FileName = str | os.PathLike[str]
GivenImage = FileName | Image.Image | NDArray[Any]

REDUCTIONS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
"""The factors by which a JPEG's decoder can shrink it, with OpenCV's bit for each."""
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")

_READ_WHOLE = 2**24
"""A TIFF of more pixels is read by window."""
_PATCHES, _PATCH_SIDE = 6, 192
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_END_MARKERS = {"JPEG": _JPEG_END, "PNG": b"IEND"}
_UPRIGHT = 1
# EXIF orientation -> (swap the axes, then step of the rows, step of the columns)
_TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Windows:
    """A large TIFF as an RGB array, of which only slices `[top:bottom, left:right]` are read."""

    file: Tiff
    limits: Range

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.file.shape[:2], 3

    def __getitem__(self, window: tuple[slice, slice]) -> NDArray[np.uint8]:
        with naming_faults(self.file.path):
            return to_bytes(self.file[window], self.limits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.uint8]:
        if self.shape[0] * self.shape[1] > MAX_PIXELS:
            raise InputError(
                f"The image {self.file.path} has over {MAX_PIXELS:,} pixels, so it is only read in "
                "windows. Use it with tiles."
            )
        return self[:, :]


Raster = NDArray[np.uint8] | Windows
"""RGB [H, W, 3], in memory or on disk."""


class Reduced(NamedTuple):
    """An upright image, each of whose `pixels` is the mean of a square with a side of `factor`."""

    pixels: Raster
    factor: int = 1
    origin: tuple[int, int] = (0, 0)
    """The first square's corner in the full image. A turn can put a partial square first."""


class Header(NamedTuple):
    is_deep: bool
    dropped: str
    """What the file holds and is not read, such as "further pages"."""


def open_image(
    path: FileName, size: tuple[int, int] | None = None, limits: Range = (), vet: bool = True
) -> Raster:
    """`size` is as in `read_values`. With `vet`, a deep image must fit the `limits`."""
    return _as_raster(read_values(path, size), limits, path if vet else None)


def read_image(
    path: FileName, size: tuple[int, int] | None = None, limits: Range = ()
) -> NDArray[np.uint8]:
    """Decode a whole file to contiguous RGB, [H, W, 3]."""
    return np.asarray(open_image(path, size, limits))


def open_reduced(path: FileName, size: tuple[int, int], factor: int) -> Reduced | None:
    """Decode a JPEG smaller by a `factor` of `REDUCTIONS`. Any other file gives None.

    So does a JPEG with a side below the factor. `size` is as in `read_values`.
    """
    with naming_faults(path):
        data = Path(path).read_bytes()
        if not data.startswith(_JPEG_START) or min(size) < factor:
            return None
        with Image.open(io.BytesIO(data)) as image:
            orientation = _orientation(image, size, path)
            values = _decode_in_opencv(image, data, path, factor)
            if values is None:
                image.draft(None, (image.width // factor, image.height // factor))
                values = _decode(image)
    _, row_step, column_step = _TURNS[orientation]
    left = -(-size[0] % factor) if column_step < 0 else 0
    top = -(-size[1] % factor) if row_step < 0 else 0
    return Reduced(_turned(values, orientation), factor, (left, top))


def read_values(path: FileName, size: tuple[int, int] | None = None) -> Values | Tiff:
    """The first page's colours or grey values, [H, W, 3 or 1], in the file's own depth.

    `size` is the annotated (width, height). The EXIF orientation is applied unless only the
    stored pixels have that size.
    """
    with naming_faults(path):
        if file := _for_tifffile(path, size):
            return file if file.size[0] * file.size[1] > _READ_WHOLE else file[:, :]
        data = Path(path).read_bytes()
        with Image.open(io.BytesIO(data)) as image:
            orientation = _orientation(image, size, path)
            values = _decode_in_opencv(image, data, path)
            if values is None:
                values = _decode(image)
    return _turned(values, orientation)


def _turned(values: Values, orientation: int) -> Values:
    swap, row_step, column_step = _TURNS[orientation]
    if values.dtype == np.uint8 and values.shape[2] == 3:  # OpenCV is many times as fast on these.
        values = cv2.transpose(values) if swap else values
        if row_step < 0 or column_step < 0:
            values = cv2.flip(values, -1 if row_step == column_step else int(column_step < 0))
        return values
    if swap:
        values = values.swapaxes(0, 1)
    return np.ascontiguousarray(values[::row_step, ::column_step])


def patches(values: Values | Tiff) -> Values:
    """An array that stands for the whole image: itself, or patches from all over a large TIFF."""
    if not isinstance(values, Tiff):
        return values
    high, wide = (min(side, _PATCH_SIDE) for side in values.shape[:2])
    tops = np.linspace(0, values.shape[0] - high, _PATCHES, dtype=int).tolist()
    lefts = np.linspace(0, values.shape[1] - wide, _PATCHES, dtype=int).tolist()
    with naming_faults(values.path):
        return np.vstack([values[y : y + high, x : x + wide] for y in tops for x in lefts])


def _as_raster(values: Values | Tiff, limits: Range, vetted: FileName | None) -> Raster:
    if vetted and values.dtype != np.uint8 and (problem := misfit(patches(values), limits)):
        raise InputError(f"The image {vetted} {problem}.")
    return Windows(values, limits) if isinstance(values, Tiff) else to_bytes(values, limits)


def read_size(path: FileName, size: tuple[int, int] | None = None) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, from the file's header."""
    with naming_faults(path):
        if file := _for_tifffile(path, size):
            return file.size
        with Image.open(path) as image:
            return _turned_size(image, _orientation(image, size, path))


def read_header(path: FileName) -> Header:
    if os.fspath(path).lower().endswith((".jpg", ".jpeg")):
        return Header(False, "")
    with naming_faults(path):
        if (file := _as_tiff(path)) and (file.is_plain or file.has_pages):
            return Header(
                file.is_plain and file.dtype != np.uint8, _dropped(file.has_pages, file.channels)
            )
        with Image.open(path) as image:
            return _header(image)


def _header(image: Any) -> Header:
    is_deep = image.mode[0] in "IF" or _has_deep_colours(image)
    if image.format != "TIFF":
        return Header(is_deep, _dropped(getattr(image, "is_animated", False), 1))
    extra = len(image.tag_v2.get(ExifTags.Base.ExtraSamples, ()))
    channels, has_pages = (1 if image.mode[0] in "LIF" else 3) + extra, False
    with suppress(EOFError):
        for page in range(1, tiff.PAGES_SEARCHED):
            image.seek(page)
            has_pages |= not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101
    return Header(is_deep, _dropped(has_pages, channels))


def _dropped(has_pages: bool, channels: int) -> str:
    unread = channels - (3 if channels >= 3 else 1)
    parts = ["further pages"] * has_pages + [f"{unread} of its {channels} channels"] * bool(unread)
    return " and ".join(parts)


def turned_size(path: FileName) -> tuple[int, int] | None:
    """The upright size of an image whose EXIF tag swaps its sides. None for any other file."""
    with suppress(InputError), naming_faults(path):
        if not _for_tifffile(path, None):
            with Image.open(path) as image:
                if (size := _turned_size(image, _orientation(image, None, path))) != image.size:
                    return size
    return None


def check_image(path: FileName, size: tuple[int, int] | None = None) -> None:
    """Refuse a file of another size, or one that was cut short, decoding no sound one."""
    with naming_faults(path):
        if _for_tifffile(path, size):
            return
        with open(path, "rb") as file, Image.open(file) as image:
            header_end = file.tell()  # a thumbnail in the header has an end marker of its own
            _orientation(image, size, path)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                marker = _END_MARKERS.get(image.format or "")
                suspect = marker is not None and data.rfind(marker, header_end) < 0
    if suspect:
        read_values(path, size)


def most_pixels(path: FileName) -> int:
    return MAX_TIFF_PIXELS if _is_tiff(path) else MAX_PIXELS


def to_rgb(image: GivenImage | Windows, limits: Range = ()) -> Raster:
    """Upright RGB pixels that share no memory with `image`."""
    if isinstance(image, Windows):
        return image
    if isinstance(image, str | os.PathLike):
        if os.path.isdir(path := os.path.expanduser(image)):
            raise InputError(f"{path} is a folder. Give a list of its images.")
        return open_image(path, None, limits)
    if isinstance(image, np.ndarray):
        return _as_raster(_from_array(image), limits, "array")
    if not isinstance(image, Image.Image):
        raise InputError(
            f"An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}."
        )
    name = getattr(image, "filename", "") or "in memory"
    if (values := _deep_original(image)) is not None:
        return _as_raster(values, limits, name)
    if 0 in image.size:
        raise InputError(f"The image {name} has no pixels.")
    with naming_faults(name):
        return _as_raster(_decode(ImageOps.exif_transpose(image) or image), limits, name)


def dropped_from(image: GivenImage | Windows) -> str:
    """What `to_rgb` leaves out. An array's last channel does not count if it is constant."""
    if isinstance(image, str | os.PathLike):
        return read_header(os.path.expanduser(image)).dropped
    if isinstance(image, np.ndarray) and image.shape[2:] in ((2,), (4,)):
        return _dropped(False, image.shape[2]) * bool(np.ptp(image[..., -1]))
    has_pages = getattr(image, "is_animated", False) and getattr(image, "format", "") != "MPO"
    return _dropped(has_pages and isinstance(image, Image.Image) and not image.tell(), 1)


def _deep_original(image: Any) -> Values | None:
    """The values of an unchanged image's file, if Pillow keeps only their high bytes."""
    with suppress(InputError):
        if image.mode[:3] == "RGB" and (name := getattr(image, "filename", "")):
            if not read_header(name).is_deep:
                return None
            values = read_values(name)[:, :]
            with naming_faults(name):
                shown = _decode(image)
            is_same = shown.shape == values.shape and np.abs(values / 257 - shown).max() <= 1
            return values if is_same else None
    return None


@contextmanager
def naming_faults(path: FileName) -> Iterator[None]:
    """Turn a decoder's failure into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"The image {path} does not exist.") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image of a known format. Replace it{_or_install(path)}."
        ) from None
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, SyntaxError, ValueError, RuntimeError, LookupError, struct.error) as error:
        raise InputError(f"The image {path} cannot be read ({error}). Replace it.") from error


def _is_tiff(path: FileName) -> bool:
    return os.fspath(path).lower().endswith(tiff.SUFFIXES)


def _or_install(path: FileName) -> str:
    return f", or {tiff.INSTALL}" * (_is_tiff(path) and not tiff.is_installed())


def _too_large(path: FileName) -> InputError:
    return InputError(
        f"The image {path} has over {MAX_PIXELS:,} pixels. Cut it up, or save it as a tiled TIFF, "
        f"which is read by window after {tiff.INSTALL}."
    )


def _as_tiff(path: FileName) -> Tiff | None:
    if not (_is_tiff(path) and tiff.is_installed()):
        return None
    with open(path, "rb") as stream:
        return Tiff(path) if stream.read(2) in (b"II", b"MM") else None


def _for_tifffile(path: FileName, size: tuple[int, int] | None) -> Tiff | None:
    """A TIFF that is large or deep, or has several channels. Any other file is left to Pillow."""
    if not (file := _as_tiff(path)):
        return None
    width, height = file.size
    is_usual = file.dtype == np.uint8 and file.channels == 1 and width * height <= _READ_WHOLE
    if is_usual or not file.is_plain:
        return None
    if file.is_cut_short:
        raise ValueError("it was cut short")
    if width * height > MAX_TIFF_PIXELS or max(file.size) > MAX_SIDE:
        raise InputError(
            f"The image {path} is {width}x{height}, and the limit is {MAX_TIFF_PIXELS:,} pixels "
            f"and {MAX_SIDE:,} a side. Cut it up."
        )
    if size is not None and tuple(size) != file.size:
        raise _other_size(path, file.size, size)
    return file


def _orientation(image: Image.Image, size: tuple[int, int] | None, path: FileName) -> int:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(path)
    # Asked for a tag that its header lacks, a PNG decodes itself. Pillow turns a TIFF unasked.
    tag = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    tagged = tag if tag in _TURNS else _UPRIGHT
    if size is None:
        return tagged
    for orientation in (tagged, _UPRIGHT):
        if _turned_size(image, orientation) == tuple(size):
            return orientation
    raise _other_size(path, image.size, size)


def _other_size(path: FileName, stored: tuple[int, int], stated: tuple[int, int]) -> InputError:
    return InputError(
        f"The image {path} is {stored[0]}x{stored[1]}, but its annotations say "
        f"{stated[0]}x{stated[1]}. Use the image that was labelled, or correct the annotations."
    )


def _turned_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    return (image.height, image.width) if _TURNS[orientation][0] else image.size


def _has_deep_colours(image: Any) -> bool:
    """Whether Pillow, which has yet to decode this file, would keep only its high bytes."""
    if image.mode not in ("RGB", "RGBA", "RGBX") or not getattr(image, "tile", None):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))) > 8
    if image.format == "JPEG2000":  # Pillow stretches any depth below 16 bits as it should.
        image.fp.seek(0)
        return image.fp.read(256).partition(b"ihdr")[2][10:11] == b"\x0f"
    raw_mode = image.tile[0][3]
    return raw_mode == ("RGB", 65535) or (image.format == "PNG" and ";16" in raw_mode)


def _decode_in_opencv(image: Any, data: bytes, path: FileName, factor: int = 1) -> Values | None:
    """Deep colours, and a JPEG to Pillow's pixels but without the GIL. None is left to Pillow.

    That is also a JPEG without its end marker, so that Pillow says whether it was cut short.
    """
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | REDUCTIONS[factor]
    if image.format == "JPEG" and image.mode in ("RGB", "L") and data.endswith(_JPEG_END):
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if not _has_deep_colours(image):
        return None
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    has_planes = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    if has_planes or values is None or values.shape[1::-1] != image.size:
        raise InputError(f"The image {path} cannot be decoded. Replace it{_or_install(path)}.")
    return values[..., 2::-1]


def _decode(image: Image.Image) -> Values:
    if image.mode[0] in "IF":
        return _from_array(np.asarray(image))
    if image.mode == "P":
        image = image.convert("RGBA")  # going straight to RGB warns of a transparent palette
    return np.array(image.convert("RGB"))


def _from_array(array: NDArray[Any]) -> Values:
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)) or not array.size:
        raise InputError(
            f"An image array is [H, W], [H, W, 3] or [H, W, 4], but this one is "
            f"{list(array.shape)}. Put the channels last, and give several images as a list."
        )
    if array.dtype.kind not in "uif":
        raise InputError(f"An image array holds numbers, not {array.dtype}. Use astype('uint8').")
    array = np.atleast_3d(array)
    shown = array[..., : 3 if array.shape[2] >= 3 else 1]
    return np.array(shown, array.dtype.newbyteorder("="), order="C")
