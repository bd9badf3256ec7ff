"""Count the bands of a file, and show an image of many bands as a picture."""

import os
from collections.abc import Sequence
from dataclasses import replace

from maskrcnn_benchmark.data.media import tiff
from maskrcnn_benchmark.data.media.channels import count_bands
from maskrcnn_benchmark.data.media.faults import FileName
from maskrcnn_benchmark.data.media.images import Raster, Windows, open_pages
from maskrcnn_benchmark.data.media.intensities import range_of_each, to_bytes


def bands_in(path: FileName) -> int:
    """How many bands the file has that are not a picture's colours. Only a TIFF can have any."""
    if not os.fspath(path).lower().endswith(tiff.SUFFIXES):
        return 0
    with open_pages(path) as pages:
        return count_bands(next(iter(pages)))


def picture_of(image: Raster, shown: Sequence[int] = ()) -> Raster:
    """An image as RGB for people to look at: the channels at the indices `shown`, or its first."""
    if not shown and image.shape[2] == 3:
        return image
    shown = shown or range(3)
    if not isinstance(image, Windows):
        return to_bytes(image.take(shown, axis=2), ())
    channels = image.values.channels
    ranges = range_of_each(image.limits, len(channels))
    shown = [index if len(channels) > 1 else 0 for index in shown]  # Grey is read as one channel.
    values = replace(image.values, channels=[channels[index] for index in shown])
    return Windows(values, tuple(limit for index in shown for limit in ranges[index]))
