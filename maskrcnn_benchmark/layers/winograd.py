"""Winograd's 3x3 convolution for x86 CPUs. Maps may be bfloat16; weights are float32."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES, Kernel, ceil_div, cpu_library, launch
from maskrcnn_benchmark.layers.prepared import is_preparing, is_reused, prepared

_LEAST_CHANNELS = 32
_LEAST_TILES = 12
"""With fewer, the transforms outweigh the gain."""
_WORTH_PADDING = 256
"""A layer with this many outputs gains from the kernel even if it must be padded to suit it."""
# As in csrc/cpu/winograd_tiles.h.
_FEW_TILES = 96
_PIECE = 48
_SKEW = 16


@functools.cache
def lanes_for(dtype: torch.dtype) -> int:
    """How many products of `dtype` one instruction of this CPU makes in the kernel.

    It is 0 where the kernel is missing, or where oneDNN is faster, as with matrix units.
    """
    is_half = dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported()
    if not (dtype == torch.float32 or is_half) or FORWARD.fallback_cause(torch.device("cpu")):
        return 0
    return min(int(cpu_library().winograd_lanes()), 64 // dtype.itemsize)


def suits(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> bool:
    """Whether the kernel can compute this convolution of a channels-last `x`, and is the faster."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    if not (x.is_cpu and weight.shape[2:] == (3, 3)):
        return False
    panel = min(2 * lanes_for(x.dtype), 32)
    if not panel:
        return False
    count, _, height, width = x.shape
    tiles = _tile_count(x)
    return (
        all(list(pair) == [1, 1] for pair in (stride, padding, dilation))
        and groups == 1
        and all(n % panel == 0 and n >= _LEAST_CHANNELS for n in weight.shape[:2])
        and tiles >= _LEAST_TILES
        and 2 * count * height * width >= 16 * tiles
    )


def missing_outputs(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> int:
    """How many outputs to add to a wide layer, such as one of classes, so that it `suits`.

    It is 0 if the layer suits already, or if padding would not help.
    """
    missing = -len(weight) % _LEAST_CHANNELS
    if (
        not missing
        or len(weight) < _WORTH_PADDING
        or suits(x, weight, stride, padding, dilation, groups)
    ):
        return 0
    if suits(x, weight[:_LEAST_CHANNELS], stride, padding, dilation, groups):
        return missing
    return 0


def takes(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> bool:
    """Whether the convolution `suits` the kernel, and its weights are still float32.

    A traced call's weights are not.
    """
    return weight.dtype == torch.float32 and suits(x, weight, stride, padding, dilation, groups)


def _launch(
    entry: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    flipped: bool,
    relu: bool,
    points: Tensor | None = None,
) -> None:
    """Run the kernel `entry`. `y` is the convolution's output, or the gradient of that."""
    outputs, inputs = weight.shape[:2]
    shape = len(x), *x.shape[2:], inputs, outputs, *weight.stride()
    # The forward pass of training is spared the rounding of 32 lanes.
    may_round = flipped or entry == "winograd_weight_gradient" or is_preparing()
    lanes = min(lanes_for(x.dtype), 32 if may_round else 16)
    fields = [x, weight, bias, residual, y, *shape, int(flipped), int(relu), lanes, points]
    launch("winograd", f"{entry}_{TYPE_SUFFIXES[x.dtype]}", fields)


def _native_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, flip: bool
) -> Tensor:
    """`relu(conv2d(x) + bias + residual)`. With `flip`, the filters are turned by 180 degrees."""
    y = x.new_empty(len(x), *x.shape[2:], len(weight)).permute(0, 3, 1, 2)
    points = None
    if is_reused(weight) and not flip:
        if _tile_count(x) <= _FEW_TILES:
            points = _points_of(weight, lanes_for(x.dtype))
        else:
            weight = _outputs_last(weight)
    _launch("winograd_forward", x, weight, bias, residual, y, flip, relu, points)
    return y


@prepared
def _points_of(weight: Tensor, lanes: int) -> Tensor:
    """The weights' transform, which takes as long as the products if there are few tiles.

    It has four times as many numbers. The kernel gives the same bits with it as without.
    """
    outputs, inputs = weight.shape[:2]
    panel = min(2 * lanes, 32)
    words = inputs // 2 if lanes == 32 else inputs
    points = weight.new_empty(outputs // panel, ceil_div(words, _PIECE), 36, _PIECE * panel + _SKEW)
    shape = 0, 0, 0, inputs, outputs, *weight.stride()
    launch(
        "winograd", "winograd_points", [None, weight, None, None, None, *shape, 0, 0, lanes, points]
    )
    return points


@prepared
def _outputs_last(weight: Tensor) -> Tensor:
    """The same weights, with neighbouring outputs side by side, as the transform reads them."""
    return weight.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)


def _tile_count(x: Tensor) -> int:
    count, _, height, width = x.shape
    return count * ceil_div(height, 4) * ceil_div(width, 4)


def _twin_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, flip: bool
) -> Tensor:
    """`_native_forward` in plain PyTorch."""
    y = F.conv2d(x.float(), weight.flip(2, 3) if flip else weight, bias, padding=1)
    y = y if residual is None else y + residual
    return (y.relu() if relu else y).to(x.dtype)


def _native_weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    """The gradient of `weight`, from the input `x` and the output's `gradient`."""
    result = torch.empty_like(weight)
    _launch("winograd_weight_gradient", x, result, None, None, gradient, False, False)
    return result


def _twin_weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    """`_native_weight_gradient` in plain PyTorch."""
    return conv2d_weight(x.float(), weight.shape, gradient.float(), padding=1)


FORWARD = Kernel("winograd", _native_forward, _twin_forward)
WEIGHT_GRADIENT = Kernel("winograd_weight_gradient", _native_weight_gradient, _twin_weight_gradient)


@torch.library.custom_op("maskrcnn::winograd_gradient", mutates_args=())
def _gradient(gradient: Tensor, x: Tensor, weight: Tensor, of_weight: bool) -> Tensor:
    """The gradient of the weight if `of_weight`, and otherwise that of the input `x`."""
    if of_weight:
        return WEIGHT_GRADIENT(x, gradient, weight)
    return FORWARD(gradient, weight.transpose(0, 1), None, None, False, True)


def gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of the input, the weight and the bias, each in its own layout.

    Each is None unless it is `wanted`.
    """
    of_input = _gradient(gradient, x, weight, False) if wanted[0] else None
    of_weight = _gradient(gradient, x, weight, True) if wanted[1] else None
    of_bias = gradient.sum((0, 2, 3)) if wanted[2] else None
    return [of_input, of_weight, of_bias]
