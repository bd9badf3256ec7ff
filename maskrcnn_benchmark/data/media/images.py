"""Decode images to upright RGB, from files and from the PIL images and arrays that users give."""

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".jfif", ".avif", ".gif"),
    *(".jp2", ".ppm", ".pgm", ".heic", ".heif"),
)
GivenImage = str | os.PathLike[str] | Image.Image | NDArray[Any]

_JPEG_END = b"\xff\xd9"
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


def read_image(
    path: str | os.PathLike[str], size: tuple[int, int] | None = None
) -> NDArray[np.uint8]:
    """Decode a file to contiguous RGB, [H, W, 3].

    `size` is the annotated (width, height). The EXIF orientation is applied unless only the
    stored pixels have that size. Alpha is dropped, and 16-bit values keep their high byte.
    """
    with naming_faults(path):
        data = Path(path).read_bytes()
        with Image.open(io.BytesIO(data)) as image:
            swap, row_step, column_step = _TURNS[_orientation(image, size, path)]
            pixels = _decode_plain_jpeg(image, data)
            if pixels is None:
                pixels = decode(image, path)
    if swap:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def read_size(path: str | os.PathLike[str], size: tuple[int, int] | None = None) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, from the file's header."""
    with naming_faults(path), Image.open(path) as image:
        return _turned_size(image, _orientation(image, size, path))


def turned_size(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """The upright size of an image whose EXIF tag swaps its sides. None for any other file."""
    with suppress(InputError), naming_faults(path), Image.open(path) as image:
        if (size := _turned_size(image, _orientation(image, None, path))) != image.size:
            return size
    return None


def check_image(path: str | os.PathLike[str], size: tuple[int, int] | None = None) -> None:
    """Refuse a file of another size, or a JPEG or PNG that was cut short, decoding no sound one."""
    with naming_faults(path), open(path, "rb") as file, Image.open(file) as image:
        header_end = file.tell()  # a thumbnail in the header has an end marker of its own
        _orientation(image, size, path)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            marker = _END_MARKERS.get(image.format or "")
            suspect = marker is not None and data.rfind(marker, header_end) < 0
    if suspect:
        read_image(path, size)


def to_rgb(image: GivenImage) -> NDArray[np.uint8]:
    """Upright RGB pixels [H, W, 3] that share no memory with `image`."""
    if isinstance(image, str | os.PathLike):
        if os.path.isdir(path := os.path.expanduser(image)):
            raise InputError(f"{path} is a folder. Give a list of its images.")
        return read_image(path)
    if isinstance(image, np.ndarray):
        image = _from_array(image)
    if not isinstance(image, Image.Image):
        raise InputError(
            f"An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}."
        )
    name = getattr(image, "filename", "") or "in memory"
    if 0 in image.size:
        raise InputError(f"The image {name} has no pixels.")
    with naming_faults(name):
        return decode(ImageOps.exif_transpose(image) or image, name)


@contextmanager
def naming_faults(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a decoder's failure into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"The image {path} does not exist.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image of a known format. Replace it.") from None
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"The image {path} cannot be read ({error}). Replace it.") from error


def _too_large(path: str | os.PathLike[str]) -> InputError:
    return InputError(f"The image {path} has over {MAX_PIXELS:,} pixels. Cut it into tiles.")


def _orientation(
    image: Image.Image, size: tuple[int, int] | None, path: str | os.PathLike[str]
) -> int:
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
    raise InputError(
        f"The image {path} is {image.width}x{image.height}, but its annotations say "
        f"{size[0]}x{size[1]}. Use the image that was labelled, or correct the annotations."
    )


def _turned_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    return (image.height, image.width) if _TURNS[orientation][0] else image.size


def _decode_plain_jpeg(image: Image.Image, data: bytes) -> NDArray[np.uint8] | None:
    """Decode to the same pixels as Pillow, but without the GIL. None leaves the file to Pillow.

    A file without its end marker goes to Pillow, which says whether it was cut short.
    """
    if image.format != "JPEG" or image.mode not in ("RGB", "L") or not data.endswith(_JPEG_END):
        return None
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    return None if pixels is None else np.asarray(pixels, np.uint8)


def decode(image: Image.Image, path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise InputError(
                f"The image {path} has 32-bit values, whose range is unknown. "
                "Save it with 8 or 16 bits."
            )
        image = Image.fromarray((values >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # going straight to RGB warns of a transparent palette
    return np.array(image.convert("RGB"))


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (2,), (3,), (4,)) or not array.size:
        raise InputError(
            f"An image array is [H, W], [H, W, 3] or [H, W, 4], but this one is "
            f"{list(array.shape)}. Put the channels last, and give several images as a list."
        )
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InputError(
            f"The range of an image array of {array.dtype} is unknown. "
            "Scale it to 0-255 and convert it with astype('uint8')."
        )
    return Image.fromarray((array >> 8).astype(np.uint8) if array.itemsize == 2 else array)
