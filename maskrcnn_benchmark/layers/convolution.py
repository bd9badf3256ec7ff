"""Convolution with its bias, residual and ReLU in one pass, and frozen norms folded in."""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers import epilogue, winograd
from maskrcnn_benchmark.layers.folding import can_fold, fold
from maskrcnn_benchmark.layers.native import AutogradContext
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d, LevelNorms
from maskrcnn_benchmark.layers.operators import operator

Geometry = tuple[list[int], list[int], list[int], int]  # stride, padding, dilation, groups


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _unfused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    geometry: Geometry,
) -> Tensor:
    """`relu(conv2d(x) + residual)` by torch's standard operators."""
    return epilogue.twin_forward(F.conv2d(x, weight, bias, *geometry), residual, None, relu)


def _is_traced() -> bool:
    """Whether the model is being exported or traced.

    Such a graph gets standard operators, and leaves layouts and fusion to its runtime.
    """
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN is enabled, and can convolve in `dtype` on this CPU."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


@operator("fused_conv2d")
def _fused_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """`relu(conv2d(x) + residual)`, channels-last, by the fastest route that takes the input.

    The routes are Winograd's kernel, oneDNN's fused convolution, and torch's with our epilogue.
    """
    geometry: Geometry = stride, padding, dilation, groups
    # With groups or one channel, torch adds the residual by a route that lacks bfloat16.
    # With one pixel, whose layout is ambiguous, torch 2.11 fails on it.
    fusable = residual is None or (groups == 1 and min(x.shape[1], residual.shape[2:].numel()) > 1)
    if winograd.takes(x, weight, *geometry):
        y = winograd.FORWARD(x, weight, bias, residual, relu, False)
    elif x.device.type == "cpu" and _onednn_supports(x.dtype) and fusable:
        pointwise = torch.ops.mkldnn._convolution_pointwise
        if residual is None:
            activation = "relu" if relu else "none"
            y = pointwise(x, weight, bias, padding, stride, dilation, groups, activation, [], None)
        else:
            y = pointwise.binary(
                x,
                residual,
                weight,
                bias,
                padding,
                stride,
                dilation,
                groups,
                "add",
                None,
                "relu" if relu else None,
                [],
                None,
            )
    else:
        y = channels_last(F.conv2d(x, weight, None, *geometry))
        if relu or bias is not None or residual is not None:
            y = epilogue.FORWARD(y, residual, bias, relu)
    return channels_last(y)


@torch.library.register_fake("maskrcnn::fused_conv2d")
def _fake_fused_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    shape = F.conv2d(x, weight.to(x.dtype), None, stride, padding, dilation, groups).shape
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


_Inputs = tuple[
    Tensor, Tensor, Tensor | None, Tensor | None, bool, list[int], list[int], list[int], int
]
"""The arguments of `_fused_conv2d`."""


class _Context(AutogradContext, Protocol):
    """What `_fused_conv2d` keeps for its backward pass."""

    geometry: Geometry


def _save_for_backward(ctx: _Context, inputs: _Inputs, output: Tensor) -> None:
    """Save the input, the weight, the geometry and, after a ReLU, the output for backward."""
    x, weight, _, _, relu, stride, padding, dilation, groups = inputs
    ctx.geometry = stride, padding, dilation, groups
    ctx.save_for_backward(x, weight, output if relu else None)


def _backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the input, weight, bias and residual of `_fused_conv2d`."""
    x, weight, output = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.geometry
    needed = [*ctx.needs_input_grad, False, False][:4]
    wanted = needed[:3]  # what is left for the convolution's own backward to give
    gradient = channels_last(gradient)
    of_bias: list[Tensor] = []
    is_final = not torch.is_grad_enabled()  # The kernels have no derivatives of their own.
    if output is not None:
        gate = epilogue.gate if is_final else epilogue.twin_backward
        gradient, *of_bias = gate(gradient, output, wanted[2])
        wanted[2] = False
    if x.is_cpu and x.dtype == torch.bfloat16 and stride[1] > 1 and x.shape[3] < weight.shape[3]:
        # For a strided kernel wider than its map, oneDNN's bfloat16 weight gradient is garbage.
        gradient = gradient.float()
        x = x.float()
        weight = weight.float()
    if winograd.takes(x, weight, *ctx.geometry) and is_final:
        gradients = winograd.gradients(gradient, x, weight, wanted)
    else:
        gradients = torch.ops.aten.convolution_backward(
            gradient, x, weight.to(x.dtype), weight.shape[:1], stride, padding, dilation, False,
            [0, 0], groups, wanted,
        )  # fmt: skip
    gradients = [*gradients[:2], *(of_bias or gradients[2:]), gradient]
    gradients = [found if need else None for found, need in zip(gradients, needed, strict=True)]
    if gradients[1] is not None and weight.shape[2:] == (1, 1):
        # The same memory with the parameter's strides, which DDP compares literally.
        gradients[1] = gradients[1].flatten(1)[:, :, None, None]
    return *gradients, None, None, None, None, None


torch.library.register_autograd(
    "maskrcnn::fused_conv2d", _backward, setup_context=_save_for_backward
)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a convolution of `x` runs here, autocast considered."""
    if x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
    norm: FrozenBatchNorm2d | None = None,
) -> Tensor:
    """`relu(norm(conv2d(x)) + residual)`, channels-last."""
    geometry: Geometry = list(stride), list(padding), list(dilation), groups
    dtype = compute_dtype(x)
    is_unfused = _is_traced() or x.shape[0] == 0
    if norm is not None and (is_unfused or bias is not None or not can_fold(weight, dtype, norm)):
        scale, shift = norm.scale_and_shift()
        weight = weight * scale[:, None, None, None]
        bias = shift if bias is None else shift + bias * scale
        norm = None
    if is_unfused:
        return _unfused(x, weight, bias, residual, relu, geometry)
    if x.is_cpu and x.shape[1] < 16 and weight.shape[2:] == (1, 1) and not any(padding):
        # Given a stride and so few channels, oneDNN's weight gradient writes past its buffer.
        x = x[:, :, :: stride[0], :: stride[1]]
        geometry = ([1, 1], *geometry[1:])

    x = _cast(x, dtype)
    residual = None if residual is None else _cast(residual, dtype)
    if norm is None and residual is None:
        extra = winograd.missing_outputs(x, weight, *geometry)
        if extra:
            weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, extra))
            bias = None if bias is None else F.pad(bias, (0, extra))
            return channels_last(conv2d(x, weight, bias, *geometry, relu=relu)[:, :-extra])
    is_winograd = winograd.suits(x, weight, *geometry)
    dtype = torch.float32 if is_winograd else dtype
    if norm is not None:
        weight, bias = fold(weight, dtype, norm)
    elif weight.dtype != dtype or not is_winograd:
        weight = _channels_last_weight(weight, dtype)
    bias = None if bias is None else bias.to(dtype).contiguous()
    if x.is_cuda and torch.compiler.is_compiling():  # The compiler fuses what it can see.
        return _unfused(x, weight, bias, residual, relu, geometry)
    return _fused_conv2d(x, weight, bias, residual, relu, *geometry)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, channels-last."""
    return channels_last(tensor.to(dtype, memory_format=torch.channels_last))


def _channels_last_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A convolution's `weight` in `dtype`, channels-last.

    Its gradient comes back in the parameter's own layout.
    """
    needs_reordering = weight.shape[2:] != (1, 1) and weight.is_contiguous()
    if needs_reordering and can_fold(weight, dtype, None):
        return fold(weight, dtype, None)[0]
    return _cast(weight, dtype)


def linear_of_maps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear(x.flatten(1))` for channels-last `x`. It reorders the weight, or a small `x`."""
    if _is_traced() or (not torch.is_grad_enabled() and len(x) < len(weight)):
        return F.linear(x.flatten(1), weight.flatten(1), bias)
    weight = _channels_last_weight(weight.reshape(len(weight), *x.shape[1:]), compute_dtype(x))
    x, weight = (tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (x, weight))
    return F.linear(x, weight, bias)


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether `module` is exactly a `kind` and has no hooks, so that calling it can be bypassed."""
    return type(module) is kind and not module._forward_hooks and not module._forward_pre_hooks


def conv_block(
    x: Tensor,
    conv: nn.Module,
    norm: nn.Module | None = None,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(norm(conv(x)) + residual)` in as few passes as the two modules allow."""
    layer = cast(nn.Conv2d, conv)
    fusable = is_plain(layer, nn.Conv2d) and layer.padding_mode == "zeros"
    if not fusable or isinstance(layer.padding, str):
        x = conv(x)
    else:
        weight, bias = layer.weight, layer.bias
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        if norm is None or is_plain(norm, FrozenBatchNorm2d):
            frozen = cast("FrozenBatchNorm2d | None", norm)
            return conv2d(x, weight, bias, *geometry, residual=residual, relu=relu, norm=frozen)
        x = conv2d(x, weight, bias, *geometry)
    x = x if norm is None else norm(x)
    x = x if residual is None else x + residual
    return F.relu(x) if relu else x


_NORMS = (
    FrozenBatchNorm2d,
    LevelNorms,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.modules.batchnorm._BatchNorm,
)


class ConvSequence(nn.Sequential):
    """An `nn.Sequential` that runs each convolution together with its norm and ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        """Run the layers in order, fusing each convolution with the norm and ReLU after it."""
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if not isinstance(layer, nn.Conv2d):
                x = layer(x)
                continue
            norm = layers.pop(0) if layers and isinstance(layers[0], _NORMS) else None
            relu = len(layers) > 0 and is_plain(layers[0], nn.ReLU)
            x = conv_block(x, layer, norm, relu=relu)
            if relu:
                layers.pop(0)
        return x
