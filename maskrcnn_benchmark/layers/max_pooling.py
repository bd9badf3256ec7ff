"""The max pooling of ResNet's stem. torch's CPU kernel also finds indices, for a gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES, Field, Kernel, ceil_div, launch
from maskrcnn_benchmark.layers.operators import operator
from maskrcnn_benchmark.layers.prepared import is_preparing


def _native(x: Tensor) -> Tensor:
    """`halved_by_max` of channels-last maps, by the native kernel."""
    count, channels, height, width = x.shape
    y = x.new_empty(count, ceil_div(height, 2), ceil_div(width, 2), channels).permute(0, 3, 1, 2)
    fields: list[Field] = [x, y, count, height, width, channels]
    launch("max_pooling", f"max_pooling_{TYPE_SUFFIXES[x.dtype]}", fields)
    return y


def _twin(x: Tensor) -> Tensor:
    """`halved_by_max` by torch's operator."""
    return F.max_pool2d(x, 3, 2, 1)


KERNEL = Kernel("max_pooling", _native, _twin)


@operator("max_pooling")
def _without_indices(x: Tensor) -> Tensor:
    return KERNEL(x)


def halved_by_max(x: Tensor) -> Tensor:
    """The maxima of `x` [N, C, H, W] in 3x3 windows, with a stride of 2 and a padding of 1.

    `x` is the output of a ReLU.
    """
    is_native = is_preparing() and x.is_cpu and x.is_contiguous(memory_format=torch.channels_last)
    return _without_indices(x) if is_native else _twin(x)
