"""Change how transformers' modules run, but not their names or what they compute."""

import re
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d
from maskrcnn_benchmark.modeling.hub.attention import speed_up_attention

FROZEN_EPS = 1e-5
_BOX_HEAD = re.compile(r"bbox_(predictor|embed|head)(\.\d+)?$|\.integral$")
_REFINING_HEAD = re.compile(r"bbox_(embed|head)(\.\d+)?$")


def _conv_layer(layer: Any, x: Tensor) -> Tensor:
    """The fused `forward` of transformers' layers of a convolution, a norm and an activation."""
    activation = getattr(layer, "activation", None)
    is_relu = isinstance(activation, nn.ReLU)
    x = conv_block(x, layer.convolution, layer.normalization, relu=is_relu)
    if activation is not None and not is_relu:
        x = activation(x)
    return layer.lab(x) if hasattr(layer, "lab") else x


def _affine(block: Any, x: Tensor) -> Tensor:
    """The `forward` of HGNetv2's learned scale and shift, which in training keeps bfloat16.

    As vectors of one value, its parameters would widen every map to float32.
    """
    if not (block.training and x.dtype == torch.bfloat16):
        return type(block).forward(block, x)
    return (x * block.scale[0]).add_(block.bias[0])


def _timm_block(block: nn.Module, x: Tensor) -> Tensor:
    """The fused `forward` of a timm ResNet's basic or bottleneck block."""
    shortcut = x
    if isinstance(block.downsample, nn.Sequential):
        projection, projection_norm = block.downsample
        shortcut = conv_block(x, projection, projection_norm)
    numbers = (1, 2, 3) if hasattr(block, "conv3") else (1, 2)
    for number in numbers:
        conv = getattr(block, f"conv{number}")
        norm = getattr(block, f"bn{number}")
        x = conv_block(
            x, conv, norm, residual=shortcut if number == numbers[-1] else None, relu=True
        )
    return x


def _is_plain_timm_block(block: nn.Module) -> bool:
    """Whether `block` is a timm ResNet's, made only of convolutions, frozen norms and ReLUs.

    So it has no attention, blurring, stochastic depth or pooling shortcut.
    """
    if not type(block).__module__.endswith("timm.models.resnet") or not hasattr(block, "conv2"):
        return False
    plain = nn.Conv2d, FrozenBatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential
    _, *parts = block.modules()
    if not all(type(part) in plain for part in parts):
        return False
    shortcut = getattr(block, "downsample", None)
    return shortcut is None or len(shortcut) == 2


def _in_float32(head: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
    """Run a layer that gives box coordinates in float32, even under autocast.

    Half precision would round the coordinates to several pixels.
    """
    if not torch.is_autocast_enabled(x.device.type):
        return type(head).forward(head, x, *more)
    with torch.autocast(x.device.type, enabled=False):
        return type(head).forward(head, x.float(), *more)


def _last_in_float32(head: Any, x: Tensor) -> Tensor:
    """Run a head that refines boxes, in training with only its last layer in float32.

    It gives only offsets from them, which the rounding of its hidden layers hardly moves.
    """
    if not (head.training and torch.is_autocast_enabled(x.device.type)):
        return _in_float32(head, x)
    *hidden, last = head.layers
    for layer in hidden:
        x = layer(x).relu()
    return _in_float32(last, x)


def _float32_anchors(model: Any, *arguments: object, dtype: torch.dtype, **named: object) -> object:
    """RT-DETR's and D-FINE's anchors in at least float32, whatever the maps' precision."""
    in_float32 = torch.promote_types(dtype, torch.float32)
    return type(model).generate_anchors(model, *arguments, dtype=in_float32, **named)


def _float32_proposals(model: Any, maps: Tensor, *rest: object) -> object:
    """LW-DETR's and RF-DETR's grid of proposals in at least float32, like `_float32_anchors`."""
    in_float32 = maps.to(torch.promote_types(maps.dtype, torch.float32))
    return type(model).gen_encoder_output_proposals(model, in_float32, *rest)


def _contiguous(conv: nn.Module, x: Tensor) -> Tensor:
    """Run `conv`, and make its output contiguous.

    Dropout draws in the order of memory, so only this layout gives a seed transformers' losses.
    """
    return type(conv).forward(conv, x).contiguous()


def fuse(network: nn.Module) -> None:
    """Patch `network` in place to run faster, and to keep its boxes in float32.

    Frozen norms are folded into their convolutions, which become channels-last.
    """
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("FrozenBatchNorm2d"):
                norm = FrozenBatchNorm2d(len(child.get_buffer("weight")))
                norm.eps = FROZEN_EPS
                setattr(parent, name, norm)
    speed_up_attention(network)
    for name, module in network.named_modules():
        forward: Callable[..., Tensor] | None = None
        if isinstance(getattr(module, "normalization", None), FrozenBatchNorm2d):
            is_known = re.search(r"(ResNet|HGNetV2)(ConvLayer|ShortCut)$", type(module).__name__)
            forward = _conv_layer if is_known else None
        elif _is_plain_timm_block(module):
            forward = _timm_block
        elif _BOX_HEAD.search(name) and not isinstance(module, nn.ModuleList):
            forward = _last_in_float32 if _REFINING_HEAD.search(name) else _in_float32
        elif type(module).__name__.endswith("LearnableAffineBlock"):
            forward = _affine
        elif name.endswith("input_projection"):
            forward = _contiguous
        if forward:
            module.forward = MethodType(forward, module)
        for method, in_float32 in (
            ("generate_anchors", _float32_anchors),
            ("gen_encoder_output_proposals", _float32_proposals),
        ):
            if hasattr(module, method):
                setattr(module, method, MethodType(in_float32, module))
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
