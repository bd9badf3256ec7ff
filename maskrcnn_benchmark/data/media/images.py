"""Decode images to upright RGB, from files and from the PIL images and arrays that users give."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS, MAX_TIFF_PIXELS
from maskrcnn_benchmark.data.media import tiff
from maskrcnn_benchmark.data.media.channels import Channels, choose_channels, has_plain_alpha
from maskrcnn_benchmark.data.media.faults import FileName, naming_faults
from maskrcnn_benchmark.data.media.intensities import Range, Values, misfit, to_bytes
from maskrcnn_benchmark.data.media.orientation import UPRIGHT, Turn, Window
from maskrcnn_benchmark.data.media.page import ArrayPage, Labels, Layout, Page, Pages
from maskrcnn_benchmark.data.media.photos import Photo, PhotoPages
from maskrcnn_benchmark.errors import InputError

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", *tiff.SUFFIXES, ".jfif", ".avif", ".gif"),
    *(".jp2", ".ppm", ".pgm", ".heic", ".heif"),
)
GivenImage = FileName | Image.Image | NDArray[Any]

_READ_WHOLE = 2**24
"""A TIFF of more pixels is read by window."""
_PATCHES, _PATCH_SIDE = 6, 192


@dataclass(frozen=True)
class LargeValues:
    """Some channels of a large page, upright. Only slices `[top:bottom, left:right]` are read."""

    page: Page
    turn: Turn
    channels: Sequence[int]

    @property
    def shape(self) -> tuple[int, int, int]:
        width, height = self.turn.size(self.page.size)
        return height, width, len(self.channels)

    def __getitem__(self, window: Window) -> Values:
        stored = self.turn.stored_window(window, self.page.size)
        return self.turn.apply(self.page.read(self.channels, stored))


@dataclass(frozen=True)
class Windows:
    """A large TIFF as an RGB array, of which only slices `[top:bottom, left:right]` are read."""

    values: LargeValues
    limits: Range

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.values.shape[:2], 3

    def __getitem__(self, window: Window) -> NDArray[np.uint8]:
        return to_bytes(self.values[window], self.limits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.uint8]:
        return self[:, :]


Raster = NDArray[np.uint8] | Windows
"""RGB [H, W, 3], in memory or on disk."""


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
    with open_pages(path) as pages:
        yield next(iter(pages))


@contextmanager
def _only_page(path: FileName) -> Iterator[Page]:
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
    """A page as a model sees it. With `vet`, a deep one must fit the `limits`.

    `size` is the annotated (width, height). The page's orientation is applied unless only the
    stored pixels have that size.
    """
    values = _upright_values(page, size, choose_channels(page, channels))
    if page.shown_range and not limits:
        limits = page.shown_range
    elif vet and page.is_deep and (problem := misfit(patches(values), limits)):
        raise InputError(f"The image {page.name} {problem}.")
    return Windows(values, limits) if isinstance(values, LargeValues) else to_bytes(values, limits)


def _upright_values(
    page: Page, size: tuple[int, int] | None, channels: Sequence[int]
) -> Values | LargeValues:
    turn = _turn(page, size)
    if page.is_windowed and page.size[0] * page.size[1] > _READ_WHOLE:
        return LargeValues(page, turn, channels)
    return turn.apply(page.read(channels))


def _turn(page: Page, size: tuple[int, int] | None) -> Turn:
    if size is None:
        return page.turn
    for turn in (page.turn, UPRIGHT):
        if turn.size(page.size) == tuple(size):
            return turn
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
    """The one page of a file, as `raster_of` gives it."""
    with _only_page(path) as page:
        return raster_of(page, size, limits, channels, vet)


def read_image(
    path: FileName, size: tuple[int, int] | None = None, limits: Range = (), channels: Channels = ()
) -> NDArray[np.uint8]:
    """Decode a whole file to contiguous RGB, [H, W, 3]."""
    return np.asarray(open_image(path, size, limits, channels))


def open_reduced(path: FileName, size: tuple[int, int], factor: int) -> Reduced | None:
    """Decode a JPEG smaller by a `factor` of `photos.REDUCTIONS`. Any other file gives None.

    So does a JPEG with a side below the factor. `size` is as in `raster_of`.
    """
    with _first_page(path) as page:
        if not (isinstance(page, Photo) and page.is_jpeg) or min(size) < factor:
            return None
        turn = _turn(page, size)
        values = page.read_reduced(factor)
    left = -(-size[0] % factor) if turn.reverses_columns else 0
    top = -(-size[1] % factor) if turn.reverses_rows else 0
    return Reduced(turn.apply(values), factor, (left, top))


def read_values(
    path: FileName, size: tuple[int, int] | None = None, channels: Channels = ()
) -> Values | LargeValues:
    """What `open_image` maps to bytes: one to three channels in the file's own depth."""
    with _only_page(path) as page:
        return _upright_values(page, size, choose_channels(page, channels))


def read_leading_channels(
    path: FileName, size: tuple[int, int] | None = None
) -> Values | LargeValues:
    """One channel or three, which tell an image from others whichever of them a model sees."""
    with _first_page(path) as page:
        return _upright_values(page, size, range(3 if page.channels >= 3 else 1))


def read_all_channels(path: FileName, size: tuple[int, int] | None = None) -> Values:
    """The whole upright image, [H, W, C], in the file's own depth."""
    with _only_page(path) as page:
        return _turn(page, size).apply(page.read(range(page.channels)))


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
    return Labels(page.turn.apply(values), palette)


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
        return _turn(page, size).size(page.size)


def is_deep(path: FileName) -> bool:
    """Whether the file's values are anything but bytes, by its header."""
    if os.fspath(path).lower().endswith(JPEG_SUFFIXES):
        return False
    with _first_page(path) as page:
        return page.is_deep


def turned_size(path: FileName) -> tuple[int, int] | None:
    """The upright size of an image whose orientation swaps its sides. None for any other file."""
    with suppress(InputError), _first_page(path) as page:
        if (size := page.turn.size(page.size)) != page.size:
            return size
    return None


def check_image(
    path: FileName, size: tuple[int, int] | None = None, channels: Channels = ()
) -> None:
    """Refuse what `open_image` would for its header, or for being cut short."""
    with _only_page(path) as page:
        _turn(page, size)
        choose_channels(page, channels)
        page.check_end()


def most_pixels(path: FileName) -> int:
    return MAX_TIFF_PIXELS if os.fspath(path).lower().endswith(tiff.SUFFIXES) else MAX_PIXELS


def to_rgb(image: GivenImage | Windows, limits: Range = (), channels: Channels = ()) -> Raster:
    """Upright RGB pixels that share no memory with `image`."""
    if isinstance(image, Windows):
        return image
    if isinstance(image, str | os.PathLike):
        if os.path.isdir(path := os.path.expanduser(image)):
            raise InputError(f"{path} is a folder. Give a list of its images.")
        return open_image(path, None, limits, channels)
    if isinstance(image, np.ndarray):
        return raster_of(ArrayPage(image, "array"), None, limits, channels)
    if not isinstance(image, Image.Image):
        raise InputError(
            f"An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}."
        )
    name = getattr(image, "filename", "") or "in memory"
    if _is_shallow_copy(image):
        return open_image(name, None, limits, channels)
    with naming_faults(name):
        page = Photo(ImageOps.exif_transpose(image) or image, name)
    return raster_of(page, None, limits, channels)


def _is_shallow_copy(image: Image.Image) -> bool:
    """Whether it is an unchanged file of deep colours, of which Pillow keeps the high bytes."""
    name = getattr(image, "filename", "")
    with suppress(InputError):
        if image.mode[:3] == "RGB" and name and is_deep(name):
            values = read_values(name, None, (1, 2, 3))[:, :]
            with naming_faults(name):
                shown = np.asarray(image.convert("RGB"))
            return shown.shape == values.shape and np.abs(values / 257 - shown).max() <= 1
    return False


def left_out_of(image: object, channels: Channels) -> str:
    """What `to_rgb` passes over in an image in memory, where its caller may not mean that."""
    is_rgba = isinstance(image, np.ndarray) and image.shape[2:] == (4,)
    if is_rgba and not channels and np.ptp(np.asarray(image)[..., 3]):
        return "its fourth channel, taken for alpha. INPUT.CHANNELS chooses channels"
    if not isinstance(image, Image.Image) or image.format == "MPO":
        return ""
    if getattr(image, "is_animated", False) and image.tell() == 0:
        return "its further pages. `stream` reads all pages of a file"
    return ""
