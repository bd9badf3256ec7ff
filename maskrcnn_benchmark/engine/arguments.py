"""What users give to `Detector` and `fit`: images of any kind, thresholds and overrides."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Literal, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.media.images import GivenImage
from maskrcnn_benchmark.data.media.page import MOST_ARRAY_CHANNELS
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import Inputs

logger = logging.getLogger(__name__)

Overrides = Mapping[str, object] | Iterable[object]
"""Config values by key, or `KEY, VALUE, KEY, VALUE, ...`."""
Threshold = float | Literal["auto"] | Mapping[str, float]
"""The lowest score: one for all classes, those stored with the model, or by class name."""
OneImage = GivenImage | torch.Tensor

_HALF_LEVEL = 0.5 / 255
"""How far a tensor of floats may lie outside 0 to 1, and still round to a byte."""


def is_one_image(images: object) -> bool:
    """Whether a user gave a single image or path, as opposed to a collection or a batch."""
    if isinstance(images, torch.Tensor):
        return images.ndim != 4
    is_one = isinstance(images, str | bytes) or hasattr(images, "shape")
    return is_one or not isinstance(images, Iterable)


def files_and_images(inputs: Iterable[OneImage], every: int) -> Iterator[Inputs | OneImage]:
    """Yield the files that each path stands for, and every `every`th of the images in memory."""
    numbers = count()
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            yield Inputs([os.fspath(given)], _refuse, logger.warning, every)
        elif next(numbers) % every == 0:
            yield given


def channels_last(image: torch.Tensor, keeps_floats: bool) -> NDArray[np.generic]:
    """Convert a tensor in torchvision's layout, [C, H, W] or [H, W], to an array [H, W, C].

    Floats from 0 to 1 become bytes, unless `keeps_floats`, as for a model of more than 8 bits.
    """
    planes = image[None] if image.ndim == 2 else image
    if planes.ndim != 3 or not 1 <= len(planes) <= MOST_ARRAY_CHANNELS or not planes.numel():
        raise InputError(
            f"An image tensor is [C, H, W] with 1 to {MOST_ARRAY_CHANNELS} channels, but this one "
            f"is {list(image.shape)}. Put the channels first."
        )
    if planes.is_floating_point() and keeps_floats:
        planes = planes.double() if planes.dtype == torch.float64 else planes.float()
    elif planes.is_floating_point():
        low, high = map(float, planes.detach().aminmax())
        if not (low >= -_HALF_LEVEL and high <= 1 + _HALF_LEVEL):  # NaN fails too.
            raise InputError(
                f"An image tensor of floats goes from 0 to 1, but this one from {low:.3g} to "
                f"{high:.3g}. Leave out any normalisation, or convert it to torch.uint8."
            )
        planes = (planes.float() * 255).round().clamp(0, 255).to(torch.uint8)
    return planes.permute(1, 2, 0).numpy(force=True)


def _refuse(message: str) -> NoReturn:
    """Raise the message as an InputError."""
    raise InputError(message)


def as_words(overrides: Overrides) -> list[object]:
    """Return overrides of either form as the list `[KEY, VALUE, ...]`, with paths as text."""
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides {overrides!r} as a dictionary, {{KEY: VALUE}}.")
    if isinstance(overrides, Mapping):
        overrides = [word for pair in flatten(overrides).items() for word in pair]
    return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in overrides]


def check_every(every: int) -> None:
    """Raise an InputError unless this is a step from one frame to another."""
    if not isinstance(every, int | np.integer) or every < 1:
        raise InputError(f"`every` is {every!r}. Give 1 to read all frames, or a higher integer.")


def check_threshold(threshold: float | str) -> None:
    """Raise an InputError unless the threshold is a number from 0 to 1."""
    if isinstance(threshold, str):
        raise InputError(f"The threshold is {threshold!r}. Give a number from 0 to 1, or auto.")
    if not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold}, but scores go from 0 to 1.")
