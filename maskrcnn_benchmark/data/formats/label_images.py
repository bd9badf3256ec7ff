"""Write label images, in which each object's pixels hold its number, for Fiji and napari.

`instance_masks` reads them.
"""

import io
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.data.formats.writing import MOST_PNG_PIXELS, Destination, Instance, Item
from maskrcnn_benchmark.data.rle import Window
from maskrcnn_benchmark.errors import InputError

_NOT_IN_LINES = re.compile(r"[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]")
_TILE = 512

_Layer = tuple[Window, int]
"""A mask, and the value of its pixels."""


def write_label_images(destination: Destination) -> None:
    """Write each split's `images/` and `instances/`, and for several classes its `class_masks/`."""
    items = [item for split in destination.splits.values() for item in split]
    have_masks = {instance.has_mask for item in items for instance in item.instances}
    if have_masks == {False}:
        raise InputError("No object has a mask, so there are no label images. Use --format coco.")
    names = [_NOT_IN_LINES.sub("_", name) for name in destination.classes.names]
    if changed := len(set(destination.classes.names) - set(names)):
        destination.lose("class names had control characters, which became _", changed)
    destination.write("class_names.txt", "".join(f"{name}\n" for name in ["_background_", *names]))
    for split, items in destination.splits.items():
        for item in items:
            destination.add_image(item, f"{split}/images")
            objects = _back_to_front(item, destination)
            windows = [instance.window() for _, instance in objects]
            numbered = [(window, number) for window, (number, _) in zip(windows, objects)]
            areas = _write(destination, f"{split}/instances/{item.stem}", numbered, item.size)
            for window, number in numbered:
                if not areas[number]:
                    destination.lose("masks lie wholly under others, and are left out")
                elif areas[number] < window.mask.sum():
                    destination.lose("masks gave up the pixels that they shared with others")
            if len(names) > 1:
                classes = [(window, one.label) for window, (_, one) in zip(windows, objects)]
                _write(destination, f"{split}/class_masks/{item.stem}", classes, item.size)


def numbered_instances(item: Item) -> list[tuple[int, Instance]]:
    """An image's objects, with their numbers from 1. A detection's is its rank by score."""
    if item.table.scores is None:
        return list(enumerate(item.instances, 1))
    return [(int(item.table.object_ids[one.index]) + 1, one) for one in item.instances]


def _back_to_front(item: Item, destination: Destination) -> list[tuple[int, Instance]]:
    """The numbered objects to paint, in order: the best score, or else the smallest, is last."""
    objects = []
    for number, instance in numbered_instances(item):
        if instance.is_crowd:
            destination.lose("crowds are left out")
        elif not instance.has_mask:
            destination.lose("objects have no mask, and are left out")
        else:
            objects.append((number, instance))
            if instance.keypoints[:, 2].any():
                destination.lose("objects lost their keypoints")
    return sorted(objects, key=lambda pair: (pair[1].score or 0, -item.table.areas[pair[1].index]))


def _write(
    destination: Destination, stem: str, layers: Sequence[_Layer], size: tuple[int, int]
) -> NDArray[np.int64]:
    """Write one label image of (width, height), and return the number of pixels of each value.

    It is a PNG of 16 bits or, if too large for that, a TIFF that is painted in bands.
    """
    width, height = size
    areas = np.zeros(max((value for _, value in layers), default=0) + 1, np.int64)
    dtype = np.uint16 if len(areas) <= 2**16 else np.uint32

    def band(top: int, bottom: int) -> NDArray[np.unsignedinteger]:
        """Paint these rows of the image, and add their pixels to `areas`."""
        values = np.zeros((bottom - top, width), dtype)
        for window, value in layers:
            mask = window.mask[max(top - window.y0, 0) : max(bottom - window.y0, 0)]
            values[Window(mask, window.x0, max(window.y0 - top, 0)).place][mask] = value
        areas[:] += np.bincount(values[values > 0], minlength=len(areas))
        return values

    def tiles() -> Iterator[NDArray[np.unsignedinteger]]:
        for top in range(0, height, _TILE):
            values = band(top, min(top + _TILE, height))
            yield from (values[:, left : left + _TILE] for left in range(0, width, _TILE))

    file = io.BytesIO()
    if width * height <= MOST_PNG_PIXELS and dtype == np.uint16:
        Image.fromarray(band(0, height)).save(file, "PNG")
        destination.write(f"{stem}.png", file.getvalue())
    else:
        import tifffile

        tifffile.imwrite(
            file,
            tiles(),
            shape=(height, width),
            dtype=dtype,
            tile=(_TILE, _TILE),
            compression="zlib",
        )
        destination.write(f"{stem}.tif", file.getvalue())
    return areas
