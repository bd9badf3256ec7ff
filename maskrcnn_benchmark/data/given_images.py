"""An image as a caller has it, converted by the rules for image files."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from maskrcnn_benchmark.data.images import decode, naming_faults, read_image
from maskrcnn_benchmark.errors import InputError

GivenImage = str | os.PathLike[str] | Image.Image | NDArray[Any]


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
