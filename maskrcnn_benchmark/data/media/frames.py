"""Every picture of a file, be it an image, a stack of pages or a video."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data.media.channels import Channels
from maskrcnn_benchmark.data.media.encoding import (
    StackWriter,
    fits_png,
    write_values,
    writing_video,
)
from maskrcnn_benchmark.data.media.finding import is_video
from maskrcnn_benchmark.data.media.images import JPEG_SUFFIXES, Raster, open_pages, raster_of
from maskrcnn_benchmark.data.media.intensities import Range
from maskrcnn_benchmark.data.media.page import ArrayPage, Layout, Page
from maskrcnn_benchmark.data.media.video import Video
from maskrcnn_benchmark.errors import InputError

FRAME_COMMENT = b"video frame"
"""The JPEG comment of the frames that are saved as images."""
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Frame:
    """One picture as a model sees it."""

    pixels: Raster
    page: Page
    """The page that the pixels are from. A single image's can be read while its file is open."""
    number: int | None = None
    """The frame's index in a video or a stack, from 0. A single image has none."""
    time: Fraction | None = None
    """In a video, the seconds since the first frame."""
    duration: Fraction | None = None

    @property
    def seconds(self) -> float | None:
        """The `time` as results state it, to a microsecond."""
        return None if self.time is None else round(float(self.time), 6)

    def save_original(self, folder: Path, stem: str) -> Path:
        """Write a numbered image with the page's own channels and depth, and give its path."""
        page = self.page
        count = page.channels - 1 if page.layout == Layout.WITH_ALPHA else page.channels
        values = page.orientation.apply(page.read(range(count)))
        folder.mkdir(parents=True, exist_ok=True)
        if self.time is not None and not page.is_high_bit_depth:
            path = folder / f"{stem}_{self.number:06d}.jpg"
            image = Image.fromarray(values[..., 0] if count == 1 else values)
            image.save(path, quality=_JPEG_QUALITY, comment=FRAME_COMMENT)
        else:
            suffix = ".png" if fits_png(values) else ".tif"
            path = folder / f"{stem}_page_{self.number:06d}{suffix}"
            write_values(path, values)
        return path


def read_frames(
    path: Path,
    size: tuple[int, int] | None = None,
    limits: Range = (),
    channels: Channels = (),
    every: int = 1,
) -> Generator[Frame, None, None]:
    """Yield each frame of a video or page of an image file, decoding it when its turn comes.

    With `every`, only the frames 0, `every`, 2 * `every` and so on are read. The other arguments
    are those of `images.raster_of`.
    """
    if is_video(path):
        for index, (page, time, duration) in enumerate(Video(path, every)):
            pixels = raster_of(page, None, limits, channels)
            yield Frame(pixels, page, index * every, time, duration)
        return
    with open_pages(path) as pages:
        for number, page in islice(enumerate(pages), 0, None, every):
            if len(pages) > 1 and not page.is_windowed:  # An animation moves on to its next frame.
                page = _in_memory(page)
            pixels = raster_of(page, size, limits, channels)
            yield Frame(pixels, page, number if len(pages) > 1 else None)


def _in_memory(page: Page) -> Page:
    """Decode a page, into one that no longer needs its file."""
    decoded = ArrayPage(page.read(range(page.channels)), page.name)
    decoded.layout = page.layout
    decoded.orientation = page.orientation
    return decoded


def count_pages(path: Path) -> int:
    """Count the pages of an image file. A video counts as one.

    So does a file that cannot be read, which fails later, when it is decoded.
    """
    if is_video(path) or path.suffix.lower() in JPEG_SUFFIXES:
        return 1
    try:
        with open_pages(path) as pages:
            return len(pages)
    except InputError:
        return 1


def count_frames(path: Path, every: int = 1) -> int:
    """How many `read_frames` will give: an estimate for a video, and 0 if even that is unknown."""
    if not is_video(path):
        return len(range(0, count_pages(path), every))
    try:
        return Video(path, every).length
    except InputError:
        return 0


@contextmanager
def writing_frames(
    path: Path, source: Path, every: int = 1
) -> Iterator[Callable[[NDArray[np.uint8], Frame], None]]:
    """Yields a function that adds the picture of a frame of `source` to a drawn copy of it.

    That is an MP4 with the same times for a video, and a TIFF for a stack. `every` is what
    `read_frames` was given.
    """
    if is_video(source):
        with writing_video(path, Video(source, every).rate) as add_frame:
            yield lambda picture, frame: add_frame(picture, frame.time, frame.duration)
    else:
        with closing(StackWriter(path, count_frames(source, every))) as add_page:
            yield lambda picture, frame: add_page(picture)
