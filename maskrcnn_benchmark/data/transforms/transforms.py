"""Callables from (image, target) to (image, target). The target may be None.

Given no target, `Resize` and `Normalize` return the image alone, so that they also fit into
torchvision's pipelines. Images are PIL's, or tensors [C, H, W] in 0..1 that start with RGB.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.datasets.abstract import Picture
from maskrcnn_benchmark.data.loading.views import Augmentation, augmentation, resized_size
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils.imports import OnFirstUse, torchvision
from maskrcnn_benchmark.utils.registry import Registry

F = OnFirstUse("torchvision.transforms.functional")

Target = TypeVar("Target", bound=BoxList | None)

TRANSFORMS = Registry()
"""Users' transforms by name. An entry is called with the config."""


class Compose:
    """Apply transforms in turn. Each returns an image and its target, or the image alone."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        self.transforms = transforms

    def __call__(self, image: Picture, target: Target) -> tuple[Picture, Target]:
        """Apply the transforms in turn to the image and its target."""
        for transform in self.transforms:
            result = transform(image, target)
            if isinstance(result, tuple | list):
                image, target = result
            else:
                image = result
        return image, target

    def __repr__(self) -> str:
        return f"Compose({', '.join(type(step).__name__ for step in self.transforms)})"


class Resize:
    """Bring the short side to `min_size`, or to a random one of several, within `max_size`."""

    def __init__(self, min_size: int | Sequence[int], max_size: int | None) -> None:
        self.min_size = min_size if isinstance(min_size, Sequence) else (min_size,)
        self.max_size = max_size

    def get_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Draw the new (height, width) for an image of this (width, height)."""
        width, height = resized_size(*image_size, random.choice(self.min_size), self.max_size)
        return height, width

    def __call__(
        self, image: Picture, target: BoxList | None = None
    ) -> Picture | tuple[Picture, BoxList]:
        """Resize the image and its target. Without a target, return the image alone."""
        height, width = self.get_size(tuple(F.get_image_size(image)))
        image = F.resize(image, [height, width])
        return image if target is None else (image, target.resize((width, height)))


class RandomView:
    """Draw a view from an `Augmentation`, and apply it as the loader of annotation tables does."""

    def __init__(self, views: Augmentation) -> None:
        self.views = views

    def __call__(self, image: Picture, target: BoxList | None) -> tuple[Picture, BoxList | None]:
        """Draw a random augmentation, and apply it to the image and its target."""
        rng = np.random.default_rng(random.getrandbits(64))
        view = self.views.draw(tuple(F.get_image_size(image)), rng)
        if isinstance(image, Image.Image) and image.mode == "RGB":
            pixels = np.empty((*view.shape, 3), np.uint8)
            view.render(np.asarray(image), pixels, exact=True)
            image = Image.fromarray(pixels)
        else:
            image = view.planes(image if isinstance(image, Tensor) else F.to_tensor(image))
        return image, None if target is None else view.boxlist(target)


class _RandomFlip:
    """Flip an image and its target by the subclass's `method`, with probability `prob`."""

    method: Image.Transpose

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = prob

    def __call__(self, image: Picture, target: BoxList | None) -> tuple[Picture, BoxList | None]:
        """Flip the image and its target with the probability `prob`."""
        if random.random() >= self.prob:
            return image, target
        flip = F.hflip if self.method is Image.Transpose.FLIP_LEFT_RIGHT else F.vflip
        return flip(image), None if target is None else target.transpose(self.method)


class RandomHorizontalFlip(_RandomFlip):
    method = Image.Transpose.FLIP_LEFT_RIGHT


class RandomVerticalFlip(_RandomFlip):
    method = Image.Transpose.FLIP_TOP_BOTTOM


class ColorJitter:
    """torchvision's colour jitter. None leaves a property alone."""

    def __init__(
        self,
        brightness: float | None = None,
        contrast: float | None = None,
        saturation: float | None = None,
        hue: float | None = None,
    ) -> None:
        self.color_jitter = torchvision.transforms.ColorJitter(
            brightness or 0, contrast or 0, saturation or 0, hue or 0
        )

    def __call__(self, image: Picture, target: BoxList | None) -> tuple[Picture, BoxList | None]:
        """Jitter the colours of the image's first three channels. The target is unchanged."""
        if isinstance(image, Tensor):
            return torch.cat([self.color_jitter(image[:3]), image[3:]]), target
        return self.color_jitter(image), target


class ToTensor:
    """Convert a PIL image to a float32 tensor [C, H, W] in [0, 1]."""

    def __call__(self, image: Picture, target: BoxList | None) -> tuple[Tensor, BoxList | None]:
        return image if isinstance(image, Tensor) else F.to_tensor(image), target


class Normalize:
    """Standardise RGB in [0, 1]; with `to_bgr255`, `mean` and `std` are of BGR in [0, 255]."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], to_bgr255: bool = True) -> None:
        self.mean = mean
        self.std = std
        self.to_bgr255 = to_bgr255

    def __call__(
        self, image: Tensor, target: BoxList | None = None
    ) -> Tensor | tuple[Tensor, BoxList]:
        """Normalise the image, as BGR in 0-255 if asked. Without a target, return it alone."""
        if len(self.mean) not in (1, len(image)):
            raise InputError(
                f"An image has {len(image)} channels, but INPUT.PIXEL_MEAN has {len(self.mean)} "
                "values. Give it and INPUT.PIXEL_STD one for each channel."
            )
        if self.to_bgr255:
            image = image[[2, 1, 0, *range(3, len(image))]] * 255
        image = F.normalize(image, self.mean, self.std)
        return image if target is None else (image, target)


def build_transforms(cfg: Config, is_train: bool = True) -> Compose:
    """Compose the steps from an image and its target to the network's input.

    Only training augments.
    """
    options = cfg.INPUT
    user_transforms = [TRANSFORMS[name](cfg) for name in options.TRANSFORMS] if is_train else []
    form = InputFormat.of(options)
    normalize = Normalize(form.for_each_band(form.mean), form.for_each_band(form.std), form.bgr255)
    return Compose(
        [*user_transforms, RandomView(augmentation(cfg, is_train)), ToTensor(), normalize]
    )
