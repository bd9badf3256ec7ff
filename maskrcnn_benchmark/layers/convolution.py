"""Convolution with its bias, residual and ReLU in one pass, and frozen norms folded in."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers import epilogue, native, relu_bits, winograd
from maskrcnn_benchmark.layers.folding import can_fold, fold
from maskrcnn_benchmark.layers.native import AutogradContext
from maskrcnn_benchmark.layers.norm import (
    SYNCHRONISED,
    FrozenBatchNorm2d,
    LevelNorms,
    scale_and_shift,
)
from maskrcnn_benchmark.layers.operators import operator
from maskrcnn_benchmark.layers.prepared import is_preparing, prepared

Geometry = tuple[list[int], list[int], list[int], int]  # stride, padding, dilation, groups
FixedNorm = FrozenBatchNorm2d | nn.BatchNorm2d
"""A batch norm that is frozen, or that uses its running statistics while a model predicts."""

_USUAL_SIDE = 64
"""The side of the maps for which weights are packed. oneDNN repacks them if others need that."""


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


def _suits_onednn(x: Tensor, residual: Tensor | None, groups: int) -> bool:
    """Whether oneDNN's fused convolution takes these inputs."""
    # With groups or one channel, torch adds the residual by a route that lacks bfloat16.
    # With one pixel, whose layout is ambiguous, torch 2.11 fails on it.
    fusable = residual is None or (groups == 1 and min(x.shape[1], residual.shape[2:].numel()) > 1)
    return x.is_cpu and _onednn_supports(x.dtype) and fusable


def _is_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry
) -> bool:
    """Whether this is a 1x1 convolution that a GPU computes as a product, with its bias and ReLU.

    In float32 it does not, since products may lack the TF32 that convolutions have.
    """
    if not native.takes_gpu_routes(x) or bias is None or residual is not None:
        return False
    stride, padding, _, groups = geometry
    is_pointwise = weight.shape[2:] == (1, 1) and max(stride) == groups == 1 and not any(padding)
    return is_pointwise and x.dtype in (torch.float16, torch.bfloat16)


def _as_product(x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    """A 1x1 convolution as the product of its pixels [N H W, C] and its weights."""
    shape = len(x), len(weight), *x.shape[2:]
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2)
    product = torch._addmm_activation if relu else torch.addmm
    product(bias, pixels, weight.flatten(1).T, out=y.permute(0, 2, 3, 1).view(-1, len(weight)))
    return y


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

    The routes are Winograd's kernel, one matrix product, oneDNN's fused convolution, and torch's
    convolution with our epilogue.
    """
    geometry: Geometry = stride, padding, dilation, groups
    if winograd.takes(x, weight, *geometry):
        y = winograd.FORWARD(x, weight, bias, residual, relu, False)
    elif bias is not None and _is_product(x, weight, bias, residual, geometry):
        y = _as_product(x, weight, bias, relu)
    elif _suits_onednn(x, residual, groups):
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
    is_overhanging = stride[1] > 1 and x.shape[3] < weight.shape[3]
    is_depthwise = groups > 1 and weight.shape[1] == 1
    is_slow = is_depthwise and (stride[1] > 1 or weight.shape[3] > 3)
    if x.is_cpu and x.dtype == torch.bfloat16 and (is_overhanging or is_slow):
        # For a strided kernel wider than its map, oneDNN's bfloat16 weight gradient is garbage.
        # For a strided or wide depthwise one, its bfloat16 gradients take thrice float32's time.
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
    norm: FixedNorm | None = None,
) -> Tensor:
    """`relu(norm(conv2d(x)) + residual)`, channels-last."""
    geometry: Geometry = list(stride), list(padding), list(dilation), groups
    dtype = compute_dtype(x)
    if _is_traced() or x.shape[0] == 0:
        if norm is not None:
            weight, bias = _with_norm(weight, bias, norm)
        return _unfused(x, weight, bias, residual, relu, geometry)
    if x.is_cpu and x.shape[1] < 16 and weight.shape[2:] == (1, 1) and not any(padding):
        # Given a stride and so few channels, oneDNN's weight gradient writes past its buffer.
        x = x[:, :, :: stride[0], :: stride[1]]
        geometry = ([1, 1], *geometry[1:])

    x = _cast(x, dtype)
    residual = None if residual is None else _cast(residual, dtype)
    extra = 0
    if norm is None and residual is None:
        extra = winograd.missing_outputs(x, weight, *geometry)
    is_winograd = extra > 0 or winograd.suits(x, weight, *geometry)
    form = _WeightForm(torch.float32 if is_winograd else dtype, is_winograd, extra)
    if is_preparing():
        is_onednn = _suits_onednn(x, residual, groups) and not native.takes_gpu_routes(x)
        packs = is_onednn and not is_winograd and groups == 1
        packing = (tuple(padding), tuple(geometry[0]), tuple(dilation)) if packs else None
        eps = None if norm is None else norm.eps
        weight, bias = _prepared_weights(weight, bias, norm, eps, form, packing)
    else:
        weight, bias = _weights_in(form, weight, bias, norm)
    if x.is_cuda and torch.compiler.is_compiling():  # The compiler fuses what it can see.
        return _unfused(x, weight, bias, residual, relu, geometry)
    if relu and not is_winograd and _keeps_bits(x, weight, bias, residual, geometry):
        y = _fused_conv2d(x, weight, None, None, False, *geometry)
        return relu_bits.rectify(y, residual, bias)
    y = _fused_conv2d(x, weight, bias, residual, relu, *geometry)
    return channels_last(y[:, :-extra]) if extra else y


def _keeps_bits(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry
) -> bool:
    """Whether a ReLU after this convolution is a pass of its own, and will be differentiated."""
    if not (native.takes_gpu_routes(x) and torch.is_grad_enabled()):
        return False
    is_trained = any(t is not None and t.requires_grad for t in (x, weight, bias, residual))
    fills_bytes = len(weight) % relu_bits.CHANNELS_A_BYTE == 0
    return is_trained and fills_bytes and not _is_product(x, weight, bias, residual, geometry)


class _WeightForm(NamedTuple):
    """How the route that computes a convolution takes its weights."""

    dtype: torch.dtype
    is_winograd: bool
    extra_outputs: int
    """How many outputs of zeros to add."""


def _with_norm(weight: Tensor, bias: Tensor | None, norm: FixedNorm) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a convolution that includes the `norm` after it."""
    statistics = norm.weight, norm.bias, norm.running_mean, norm.running_var
    scale, shift = scale_and_shift(cast("Sequence[Tensor]", statistics), norm.eps)
    return weight * scale[:, None, None, None], shift if bias is None else shift + bias * scale


def _weights_in(
    form: _WeightForm, weight: Tensor, bias: Tensor | None, norm: FixedNorm | None
) -> tuple[Tensor, Tensor | None]:
    """A convolution's weight and bias in this `form`, with any `norm` folded in."""
    dtype = form.dtype
    if form.extra_outputs:
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, form.extra_outputs))
        bias = None if bias is None else F.pad(bias, (0, form.extra_outputs))
    if isinstance(norm, FrozenBatchNorm2d) and bias is None and can_fold(weight, dtype, norm):
        return fold(weight, dtype, norm)
    if norm is not None:
        weight, bias = _with_norm(weight, bias, norm)
    if weight.dtype != dtype or not form.is_winograd:
        weight = _channels_last_weight(weight, dtype)
    return weight, None if bias is None else bias.to(dtype).contiguous()


@prepared
def _prepared_weights(
    weight: Tensor,
    bias: Tensor | None,
    norm: FixedNorm | None,
    eps: float | None,
    form: _WeightForm,
    packing: tuple[tuple[int, ...], ...] | None,
) -> tuple[Tensor, Tensor | None]:
    """`_weights_in`, for prediction.

    With `packing`, which is the padding, stride and dilation, they get oneDNN's order of memory.
    `eps` is the norm's, so that another value gives another result.
    """
    weight, bias = _weights_in(form, weight, bias, norm)
    if packing:
        usual_input = [1, weight.shape[1], _USUAL_SIDE, _USUAL_SIDE]
        weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *packing, 1, usual_input)
    return weight, bias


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
    keeps_weight = not (torch.is_grad_enabled() or is_preparing())
    if _is_traced() or (keeps_weight and len(x) < len(weight)):  # A trace cannot read `len(x)`.
        return F.linear(x.flatten(1), weight.flatten(1), bias)
    weight = _weight_for_maps(weight, x.shape[1:], compute_dtype(x))
    return F.linear(x.permute(0, 2, 3, 1).flatten(1), weight, bias)


@prepared
def _weight_for_maps(weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A linear layer's weight in `dtype`, for flattened channels-last maps of `shape` (C, H, W)."""
    weight = _channels_last_weight(weight.reshape(len(weight), *shape), dtype)
    return weight.permute(0, 2, 3, 1).flatten(1)


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether `module` is exactly a `kind` and has no hooks, so that calling it can be bypassed."""
    return type(module) is kind and not module._forward_hooks and not module._forward_pre_hooks


def is_fusable(conv: nn.Module) -> bool:
    """Whether `conv2d` with the weights and the geometry of `conv` can replace a call of it."""
    if not is_plain(conv, nn.Conv2d):
        return False
    return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _is_fixed(norm: nn.Module) -> bool:
    """Whether `norm` is a `FixedNorm`, which can be folded into the convolution before it."""
    if is_plain(norm, FrozenBatchNorm2d):
        return True
    is_batch_norm = any(is_plain(norm, kind) for kind in (nn.BatchNorm2d, *SYNCHRONISED))
    if not (is_batch_norm and is_preparing()) or norm.training:
        return False
    return all(x is not None for x in (norm.weight, norm.bias, norm.running_mean))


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
    if not is_fusable(conv):
        x = conv(x)
    else:
        weight, bias = layer.weight, layer.bias
        padding = cast("tuple[int, ...]", layer.padding)
        geometry = layer.stride, padding, layer.dilation, layer.groups
        if norm is None or _is_fixed(norm):
            fixed = cast("FixedNorm | None", norm)
            return conv2d(x, weight, bias, *geometry, residual=residual, relu=relu, norm=fixed)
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
