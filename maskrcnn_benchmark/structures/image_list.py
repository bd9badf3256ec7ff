"""Images of different sizes, padded into one tensor.

The loader sends them as bytes, which are normalised where the model runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskrcnn_benchmark.config import Config


class FeatureMaps(NamedTuple):
    """A backbone's input `pixels` [N, C, H, W], and its `maps` of the same area, fine first."""

    pixels: Tensor
    maps: Sequence[Tensor]


class ImageList:
    """`tensors` [N, C, H, W], and each image's (height, width) before it was padded."""

    seen: FeatureMaps | None = None
    """During a call of a model with attached heads, what its backbone made of these images."""

    def __init__(self, tensors: Tensor, image_sizes: Sequence[Sequence[int]]) -> None:
        self.tensors = tensors
        self.image_sizes = image_sizes

    def to(self, *args: Any, **kwargs: Any) -> "ImageList":
        return ImageList(self.tensors.to(*args, **kwargs), self.image_sizes)


def to_image_list(
    tensors: ImageList | Tensor | Sequence[Tensor], size_divisible: int = 0
) -> ImageList:
    """Batch one image [C, H, W], a stack of them or a sequence. An `ImageList` passes through.

    Zeros are added right and below, up to a multiple of `size_divisible` if that is positive.
    """
    if isinstance(tensors, ImageList):
        return tensors
    if isinstance(tensors, Tensor):
        stack = tensors[None] if tensors.ndim == 3 else tensors
        if stack.ndim != 4:
            raise ValueError(f"Images are [C, H, W] or [N, C, H, W], not {list(tensors.shape)}.")
        if size_divisible <= 0:
            return ImageList(stack, [stack.shape[-2:]] * len(stack))
        tensors = stack.unbind()
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"Images are tensors or a list of tensors, not {type(tensors).__name__}.")

    sizes = [image.shape[-2:] for image in tensors]
    multiple = max(size_divisible, 1)
    height, width = (-(-max(sides) // multiple) * multiple for sides in zip(*sizes, strict=True))
    batch = tensors[0].new_zeros(len(tensors), tensors[0].shape[0], height, width)
    for row, image in enumerate(tensors):
        batch[row, :, : image.shape[1], : image.shape[2]] = image
    return ImageList(batch, sizes)


@dataclass(frozen=True)
class InputFormat:
    """What a network's input is: BGR in 0..255 or RGB in 0..1, less `mean`, over `std`."""

    bgr255: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bands: int = 0
    """The number of INPUT.CHANNELS, if they are more than three."""

    @staticmethod
    def of(options: Config) -> "InputFormat":
        """The format that a config's INPUT section describes."""
        mean = tuple(options.PIXEL_MEAN)
        std = tuple(options.PIXEL_STD)
        chosen = len(options.CHANNELS)
        return InputFormat(options.TO_BGR255, mean, std, bands=chosen if chosen > 3 else 0)

    @property
    def channels(self) -> int:
        """How many channels the network takes."""
        return max(self.bands, len(self.mean))

    def for_each_band(self, values: tuple[float, ...]) -> tuple[float, ...]:
        """The `mean` or the `std`, with its average for each band that it has no value for."""
        return values + (sum(values) / len(values),) * (self.bands - len(values))

    def padding_colour(self) -> Tensor:
        """The bytes [C] that come nearest to the zeros that a network pads its input with."""
        mean = torch.tensor(self.for_each_band(self.mean)).expand(max(self.channels, 3))
        colour = torch.cat([mean[:3].flip(0), mean[3:]]) if self.bgr255 else 255 * mean
        return colour.round().clamp(0, 255).to(torch.uint8)

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """The factors and offsets [C] that turn bytes into input, in the input's channel order."""
        mean = torch.tensor(self.for_each_band(self.mean), dtype=torch.float64)
        std = torch.tensor(self.for_each_band(self.std), dtype=torch.float64)
        byte_value = 1 if self.bgr255 else 1 / 255
        return (byte_value / std).float(), (-mean / std).float()


def rescale(pixels: Tensor, sizes: Tensor, scale: Tensor, shift: Tensor, flip: bool) -> Tensor:
    """Normalise bytes `pixels` [N, H, W, C] to a network's input [N, C, H, W], channels-last.

    Each value is multiplied by `scale` [C], and `shift` [C] is added. `flip` first turns RGB into
    BGR. Beyond each image's height and width in `sizes` [N, 2], the result is zero.
    """
    _, height, width, channels = pixels.shape
    rows = torch.arange(height, device=pixels.device)[:, None] < sizes[:, 0, None, None]
    columns = torch.arange(width, device=pixels.device)[:, None] < sizes[:, 1, None, None]
    # Whole rows at a time: an innermost axis of three would defeat vector instructions.
    scale, shift = ((values * columns).flatten(1)[:, None] for values in (scale, shift))
    if flip:
        pixels = pixels.flip(3) if channels == 3 else pixels[..., [2, 1, 0, *range(3, channels)]]
    values = pixels.flatten(2)
    result = (values.to(scale.dtype) * scale).add_(shift).mul_(rows)
    return result.unflatten(2, (width, channels)).permute(0, 3, 1, 2)


class ImageBatch(ImageList):
    """An `ImageList` of bytes that are not normalised yet, as the loader sends them.

    It has `pixels` [N, H, W, C] in uint8, and heights and widths in `sizes` [N, 2]. Bytes
    beyond an image's size mean nothing. `tensors` is computed only if someone asks for it, and from
    then on is what the model reads.
    """

    def __init__(
        self,
        pixels: Tensor,
        sizes: Tensor,
        image_sizes: Sequence[Sequence[int]],
        input_format: InputFormat,
    ) -> None:
        self.pixels = pixels
        self.sizes = sizes
        self.image_sizes = image_sizes
        self.input_format = input_format
        self.normalised: Tensor | None = None

    @property
    def tensors(self) -> Tensor:
        """The normalised images [N, C, H, W], computed on first use."""
        if self.normalised is None:
            scale, shift = (v.to(self.pixels.device) for v in self.input_format.scale_and_shift())
            flip = self.input_format.bgr255
            self.normalised = rescale(self.pixels, self.sizes, scale, shift, flip).contiguous()
        return self.normalised

    @tensors.setter
    def tensors(self, value: Tensor) -> None:
        self.normalised = value

    def to(self, *args: Any, **kwargs: Any) -> ImageList:
        """Move the bytes to a device. Asked for another dtype, it gives normalised images."""
        sizes = self.sizes.to(*args, **kwargs)
        if self.normalised is not None or sizes.dtype != self.sizes.dtype:
            return super().to(*args, **kwargs)
        pixels = self.pixels.to(sizes.device, non_blocking=kwargs.get("non_blocking", False))
        return ImageBatch(pixels, sizes, self.image_sizes, self.input_format)


def sizes_of(images: ImageList) -> Tensor:
    """Each image's height and width before padding, [N, 2], on the images' device."""
    if isinstance(images, ImageBatch) and images.normalised is None:
        return images.sizes
    sizes = [[int(side) for side in size] for size in images.image_sizes]
    return torch.tensor(sizes, dtype=torch.float32, device=images.tensors.device)


def padded_size(images: ImageList) -> tuple[int, int]:
    """The batch's height and width."""
    if isinstance(images, ImageBatch) and images.normalised is None:
        return images.pixels.shape[1], images.pixels.shape[2]
    return images.tensors.shape[2], images.tensors.shape[3]


def slice_images(images: ImageList, rows: slice) -> ImageList:
    """The images at `rows` of the batch. Bytes stay bytes."""
    if isinstance(images, ImageBatch) and images.normalised is None:
        return ImageBatch(
            images.pixels[rows], images.sizes[rows], images.image_sizes[rows], images.input_format
        )
    return ImageList(images.tensors[rows], images.image_sizes[rows])
