"""Images of different sizes, padded into one tensor."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class ImageList:
    """`tensors` [N, C, H, W], and each image's (height, width) before it was padded."""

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
