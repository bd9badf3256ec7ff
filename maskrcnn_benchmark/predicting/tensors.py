"""Images that are given as tensors, in torchvision's layout."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.data.media.page import MOST_ARRAY_CHANNELS
from maskrcnn_benchmark.errors import InputError

_ROUNDING = 0.5 / 255


def channels_last(image: Tensor, is_deep: bool = False) -> NDArray[Any]:
    """The array [H, W, C] of a tensor [C, H, W] or [H, W].

    Floats from 0 to 1 become bytes, unless they are for a model of deep images.
    """
    planes = image[None] if image.ndim == 2 else image
    if planes.ndim != 3 or not 1 <= len(planes) <= MOST_ARRAY_CHANNELS or not planes.numel():
        raise InputError(
            f"An image tensor is [C, H, W] with 1 to {MOST_ARRAY_CHANNELS} channels, but this one "
            f"is {list(image.shape)}. Put the channels first."
        )
    if planes.is_floating_point() and is_deep:
        planes = planes.double() if planes.dtype == torch.float64 else planes.float()
    elif planes.is_floating_point():
        low, high = map(float, planes.detach().aminmax())
        if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
            raise InputError(
                f"An image tensor of floats goes from 0 to 1, but this one from {low:.3g} to "
                f"{high:.3g}. Leave out any normalisation, or convert it to torch.uint8."
            )
        planes = (planes.float() * 255).round().clamp(0, 255).to(torch.uint8)
    return planes.permute(1, 2, 0).numpy(force=True)
