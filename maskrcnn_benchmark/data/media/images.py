"""Decode images to upright bytes, from files and from the PIL images and arrays that users give."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image, ImageOps

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS, MAX_TIFF_PIXELS
from maskrcnn_benchmark.data.media import tiff
from maskrcnn_benchmark.data.media.calibration import Calibration
from maskrcnn_benchmark.data.media.channels import (
    Channels,
    choose_channels,
    has_plain_alpha,
    raster_channels,
)
from maskrcnn_benchmark.data.media.faults import FileName, naming_faults
from maskrcnn_benchmark.data.media.intensities import Range, Values, misfit, to_bytes
from maskrcnn_benchmark.data.media.orientation import UPRIGHT, Orientation, Window
from maskrcnn_benchmark.data.media.page import ArrayPage, Labels, Layout, Page, Pages
from maskrcnn_benchmark.data.media.photos import Photo, PhotoPages
from maskrcnn_benchmark.errors import InputError

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".webp",
    *tiff.SUFFIXES,
    ".jfif",
    ".avif",
    ".gif",
    ".jp2",
    ".ppm",
    ".pgm",
    ".heic",
    ".heif",
)
GivenImage = FileName | Image.Image | Values

_READ_WHOLE = 2**24
"""A TIFF of more pixels is read by window."""
_MOST_VALUES = 2**27
"""A TIFF with more values in all its channels is measured by window."""
_PATCHES = 6
_PATCH_SIDE = 192


@dataclass(frozen=True)
class LargeValues:
    """Some channels of a large page, upright. Only slices `[top:bottom, left:right]` are read."""

    page: Page
    orientation: Orientation
    channels: Sequence[int]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channel count of the image as it is shown upright."""
        width, height = self.orientation.size(self.page.size)
        return height, width, len(self.channels)

    def __getitem__(self, window: Window) -> Values:
        """Read a window of the upright image from its file."""
        stored = self.orientation.stored_window(window, self.page.size)
        return self.orientation.apply(self.page.read(self.channels, stored))


@dataclass(frozen=True)
class Windows:
    """A large TIFF as bytes, of which only slices `[top:bottom, left:right]` are read."""

    values: LargeValues
    limits: Range

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width, _ = self.values.shape
        return height, width, raster_channels(self.values.channels)

    def __getitem__(self, window: Window) -> NDArray[np.uint8]:
        """Read a window of the image, scaled to 8 bits."""
        return to_bytes(self.values[window], self.limits)

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[np.uint8]:
        """Read the whole image, scaled to 8 bits."""
        return self[:, :]


Raster = NDArray[np.uint8] | Windows
"""Bytes [H, W, C], in memory or on disk: RGB, or the bands that were chosen if they are more."""


class Reduced(NamedTuple):
    """An upright image, each of whose `pixels` is the mean of a square with a side of `factor`."""

    pixels: Raster
    factor: int = 1
    origin: tuple[int, int] = (0, 0)
    """The first square's corner in the full image. A turn can put a partial square first."""


@contextmanager
def open_pages(path: FileName) -> Iterator[Pages]:
    """The pages of an image file. Its content chooses the decoder, whatever its suffix is."""
    with ExitStack() as stack:
        with naming_faults(path):
            file = stack.enter_context(open(path, "rb"))
            is_tiff = file.read(2) in tiff.SIGNATURES
            file.seek(0)
            pages = tiff.TiffPages(file, path) if is_tiff else PhotoPages(file, path)
        yield pages


@contextmanager
def _first_page(path: FileName) -> Iterator[Page]:
    """Open an image file, and give its first page whether or not it has more."""
    with open_pages(path) as pages:
        yield next(iter(pages))


@contextmanager
def _only_page(path: FileName) -> Iterator[Page]:
    """Open an image file, and give its page. A file of several pages is refused."""
    with open_pages(path) as pages:
        if len(pages) > 1:
            raise InputError(
                f"{path} has {len(pages)} pages, where one image is needed. Save each page as a "
                "file of its own or, if they are channels, as an ImageJ or OME file that says so. "
                "`predict` and `Detector.stream` take every page of a stack."
            )
        yield next(iter(pages))


def raster_of(
    page: Page,
    size: tuple[int, int] | None = None,
    limits: Range = (),
    channels: Channels = (),
    vet: bool = True,
) -> Raster:
    """Convert a page to upright bytes, as a model sees it. A large TIFF stays on disk.

    `size` is the annotated (width, height). The page's orientation is applied unless only the
    stored pixels have that size.

    `limits` are the values that become black and white in a page of more than 8 bits. With `vet`, a
    page whose values do not fit them is refused.
    """
    values = _upright_values(page, size, choose_channels(page, channels))
    if page.shown_range and not limits:
        limits = page.shown_range
    elif vet and page.is_high_bit_depth:
        problem = misfit(patches(values), limits)
        if problem:
            raise InputError(f"The image {page.name} {problem}.")
    return Windows(values, limits) if isinstance(values, LargeValues) else to_bytes(values, limits)


def _upright_values(
    page: Page, size: tuple[int, int] | None, channels: Sequence[int]
) -> Values | LargeValues:
    """Some channels of a page, upright and in its own bit depth. A large TIFF is read lazily."""
    orientation = _orientation_for(page, size)
    if page.is_windowed and page.size[0] * page.size[1] > _READ_WHOLE:
        return LargeValues(page, orientation, channels)
    return orientation.apply(page.read(channels))


def _orientation_for(page: Page, size: tuple[int, int] | None) -> Orientation:
    """The orientation, the page's own or none, that gives it the annotated `size` (width, height).

    Without a size it is the page's own. A page that fits neither way is refused.
    """
    if size is None:
        return page.orientation
    for orientation in (page.orientation, UPRIGHT):
        if orientation.size(page.size) == tuple(size):
            return orientation
    raise InputError(
        f"The image {page.name} is {page.size[0]}x{page.size[1]}, but its annotations say "
        f"{size[0]}x{size[1]}. Use the image that was labelled, or correct the annotations."
    )


def open_image(
    path: FileName,
    size: tuple[int, int] | None = None,
    limits: Range = (),
    channels: Channels = (),
    vet: bool = True,
) -> Raster:
    """Open a file of one page as a `Raster`. The arguments are those of `raster_of`."""
    with _only_page(path) as page:
        return raster_of(page, size, limits, channels, vet)


def read_image(
    path: FileName, size: tuple[int, int] | None = None, limits: Range = (), channels: Channels = ()
) -> NDArray[np.uint8]:
    """Decode a whole file to contiguous bytes, [H, W, C]."""
    return np.asarray(open_image(path, size, limits, channels))


def open_reduced(path: FileName, size: tuple[int, int], factor: int) -> Reduced | None:
    """Decode a JPEG smaller by a `factor` of `photos.REDUCTIONS`. Any other file gives None.

    So does a JPEG with a side below the factor. `size` is as in `raster_of`.
    """
    with _first_page(path) as page:
        if not (isinstance(page, Photo) and page.is_jpeg) or min(size) < factor:
            return None
        orientation = _orientation_for(page, size)
        values = page.read_reduced(factor)
    left = -(-size[0] % factor) if orientation.reverses_columns else 0
    top = -(-size[1] % factor) if orientation.reverses_rows else 0
    return Reduced(orientation.apply(values), factor, (left, top))


def read_values(
    path: FileName, size: tuple[int, int] | None = None, channels: Channels = ()
) -> Values | LargeValues:
    """Read the channels that a model sees, upright and in the file's own bit depth."""
    with _only_page(path) as page:
        return _upright_values(page, size, choose_channels(page, channels))


def read_leading_channels(
    path: FileName, size: tuple[int, int] | None = None
) -> Values | LargeValues:
    """Read the first three channels, or else the first one, upright and in the file's bit depth.

    They tell an image from others, whichever channels a model sees.
    """
    with _first_page(path) as page:
        return _upright_values(page, size, range(3 if page.channels >= 3 else 1))


def read_all_channels(path: FileName, size: tuple[int, int] | None = None) -> Values:
    """The whole upright image, [H, W, C], in the file's own depth."""
    with _only_page(path) as page:
        return _orientation_for(page, size).apply(page.read(range(page.channels)))


def read_labels(path: FileName) -> Labels:
    """The numbers or colours of a mask image, upright."""
    with _only_page(path) as page:
        if isinstance(page, Photo) and page.is_jpeg:
            raise InputError(
                f"{path} is a JPEG, whose compression changes a mask's values. Export the masks "
                "as PNG."
            )
        if page.layout != Layout.COLOURS and not has_plain_alpha(page):
            raise InputError(
                f"The mask image {path} has {page.channels} channels. Save it with one, in which "
                "each object has a number."
            )
        values, palette = page.read_labels()
    return Labels(page.orientation.apply(values), palette)


def patches(values: Values | LargeValues) -> Values:
    """An array that stands for the whole image: itself, or patches from all over a large TIFF."""
    if not isinstance(values, LargeValues):
        return values
    high, wide = (min(side, _PATCH_SIDE) for side in values.shape[:2])
    tops = np.linspace(0, values.shape[0] - high, _PATCHES, dtype=int).tolist()
    lefts = np.linspace(0, values.shape[1] - wide, _PATCHES, dtype=int).tolist()
    return np.vstack([values[y : y + high, x : x + wide] for y in tops for x in lefts])


def read_size(path: FileName, size: tuple[int, int] | None = None) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, from the file's header."""
    with _first_page(path) as page:
        return _orientation_for(page, size).size(page.size)


def calibration_of(page: Page, size: tuple[int, int]) -> Calibration:
    """The calibration of a page's upright picture, which has this (width, height)."""
    return page.calibration.turned(_orientation_for(page, size), page.size)


def read_calibration(path: FileName, size: tuple[int, int]) -> Calibration:
    """The `calibration_of` a file's first page, from its header."""
    with _first_page(path) as page:
        return calibration_of(page, size)


def is_high_bit_depth(path: FileName) -> bool:
    """Whether the file's values are anything but bytes, by its header."""
    if os.fspath(path).lower().endswith(JPEG_SUFFIXES):
        return False
    with _first_page(path) as page:
        return page.is_high_bit_depth


def turned_size(path: FileName) -> tuple[int, int] | None:
    """The upright size of an image whose orientation swaps its sides. None for any other file."""
    with suppress(InputError), _first_page(path) as page:
        size = page.orientation.size(page.size)
        if size != page.size:
            return size
    return None


def check_image(
    path: FileName, size: tuple[int, int] | None = None, channels: Channels = ()
) -> None:
    """Refuse an image that `open_image` would refuse for its header, or for being cut short."""
    with _only_page(path) as page:
        _orientation_for(page, size)
        choose_channels(page, channels)
        page.check_end()


def most_pixels(path: FileName) -> int:
    """The most pixels that an image with this file name may have. A TIFF may have more."""
    return MAX_TIFF_PIXELS if os.fspath(path).lower().endswith(tiff.SUFFIXES) else MAX_PIXELS


def to_rgb(image: GivenImage | Windows, limits: Range = (), channels: Channels = ()) -> Raster:
    """Convert a path, a PIL image or an array to a `Raster` that shares no memory with it."""
    if isinstance(image, Windows):
        return image
    if isinstance(image, str | os.PathLike):
        path = os.path.expanduser(image)
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder. Give a list of its images.")
        return open_image(path, None, limits, channels)
    if isinstance(image, np.ndarray):
        return raster_of(ArrayPage(image, "array"), None, limits, channels)
    if not isinstance(image, Image.Image):
        raise InputError(
            f"An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}."
        )
    name = getattr(image, "filename", "") or "in memory"
    if _is_8_bit_copy(image):
        return open_image(name, None, limits, channels)
    with naming_faults(name):
        page = Photo(ImageOps.exif_transpose(image) or image, name)
    return raster_of(page, None, limits, channels)


def original_values(page: Page, pixels: Raster, channels: Channels) -> Values | LargeValues:
    """All of a page's channels but transparency, upright and in the file's own values.

    `pixels` is what `raster_of` made of the page with these `channels`. A plain picture's values
    are those, and so it is not decoded again.
    """
    count = page.channels
    if page.layout == Layout.WITH_ALPHA and count not in channels:
        count -= 1
    is_picture = page.layout in (Layout.COLOURS, Layout.WITH_ALPHA) and not page.is_high_bit_depth
    if is_picture and not channels and isinstance(pixels, np.ndarray):
        return pixels[..., :count]
    height, width = pixels.shape[:2]
    if page.is_windowed and width * height * count > _MOST_VALUES:
        return LargeValues(page, _orientation_for(page, (width, height)), range(count))
    return _upright_values(page, (width, height), range(count))


def given_values(
    image: GivenImage | Windows, pixels: Raster, channels: Channels
) -> Values | LargeValues:
    """The `original_values` of an image from which `to_rgb` made `pixels`."""
    if isinstance(image, Windows):
        return original_values(image.values.page, pixels, channels)
    if isinstance(image, np.ndarray):
        return original_values(ArrayPage(image, "array"), pixels, channels)
    if isinstance(image, Image.Image) and not _is_8_bit_copy(image):
        photo = Photo(ImageOps.exif_transpose(image) or image, "in memory")
        return original_values(photo, pixels, channels)
    path = getattr(image, "filename", "") if isinstance(image, Image.Image) else image
    with _only_page(os.path.expanduser(path)) as page:
        return original_values(page, pixels, channels)


def _is_8_bit_copy(image: Image.Image) -> bool:
    """Whether a PIL image is the unedited 8-bit copy that Pillow makes of a 16-bit colour file."""
    name = getattr(image, "filename", "")
    with suppress(InputError):
        if image.mode[:3] == "RGB" and name and is_high_bit_depth(name):
            values = read_values(name, None, (1, 2, 3))[:, :]
            with naming_faults(name):
                shown = np.asarray(image.convert("RGB"))
            return shown.shape == values.shape and np.abs(values / 257 - shown).max() <= 1
    return False


def left_out_of(image: object, channels: Channels) -> str:
    """Describe what `to_rgb` ignores in an image in memory, for a warning. Empty if nothing.

    That is an array's varying fourth channel, or the further pages of an animation.
    """
    is_rgba = isinstance(image, np.ndarray) and image.shape[2:] == (4,)
    if is_rgba and not channels and np.ptp(np.asarray(image)[..., 3]):
        return "its fourth channel, taken for alpha. INPUT.CHANNELS chooses channels"
    if not isinstance(image, Image.Image) or image.format == "MPO":
        return ""
    if getattr(image, "is_animated", False) and image.tell() == 0:
        return "its further pages. `stream` reads all pages of a file"
    return ""
