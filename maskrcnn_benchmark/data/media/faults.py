"""The errors of a file that is damaged, or over the limits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.input_paths import missing_image

FileName = str | os.PathLike[str]


@contextmanager
def naming_faults(path: FileName) -> Iterator[None]:
    """Turn a decoder's failure into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise missing_image(path) from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image of a known format. Replace it.") from None
    except Image.DecompressionBombError:
        raise InputError(
            f"The image {path} has over {limits.MAX_PIXELS:,} pixels. Cut it up, or save it as a "
            "tiled TIFF, which is read by window."
        ) from None
    except Exception as error:  # A damaged header makes a decoder fail in any way.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"The image {path} cannot be read ({cause}). Replace it.") from error


def check_size(path: FileName, size: tuple[int, int], by_window: bool = False) -> None:
    """Refuse a picture whose (width, height) is empty or over the limits.

    The limit is higher for a file that can be read `by_window`.
    """
    width, height = size
    if min(size) <= 0:
        raise InputError(f"The image {path} has no pixels. Replace it.")
    most = limits.MAX_TIFF_PIXELS if by_window else limits.MAX_PIXELS
    if width * height <= most and max(size) <= limits.MAX_SIDE:
        return
    remedy = "Cut it up"
    if width * height <= limits.MAX_TIFF_PIXELS and max(size) <= limits.MAX_SIDE:
        remedy += ", or save it as a tiled TIFF, which is read by window"
    raise InputError(
        f"{path} is {width}x{height}, and the limit is {most:,} pixels and "
        f"{limits.MAX_SIDE:,} a side. {remedy}."
    )


def check_count(path: FileName, count: int, most: int, what: str) -> None:
    """Refuse a file with too many of `what`, such as "channels"."""
    if count > most:
        raise InputError(f"{path} has {count:,} {what}, and the limit is {most:,}. Split it.")
