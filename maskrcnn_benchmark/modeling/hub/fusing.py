"""Change how transformers' modules run, but not their names or what they compute."""

import re
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d

FROZEN_EPS = 1e-5
_BOX_HEAD = re.compile(r"bbox_(predictor|embed|head)(\.\d+)?$|\.integral$")


def _conv_layer(layer: Any, x: Tensor) -> Tensor:
    activation = getattr(layer, "activation", None)
    is_relu = isinstance(activation, nn.ReLU)
    x = conv_block(x, layer.convolution, layer.normalization, relu=is_relu)
    x = x if is_relu or activation is None else activation(x)
    return layer.lab(x) if hasattr(layer, "lab") else x


def _timm_block(block: Any, x: Tensor) -> Tensor:
    shortcut = x if block.downsample is None else conv_block(x, *block.downsample)
    *firsts, last = (
        (getattr(block, f"conv{n}"), getattr(block, f"bn{n}"))
        for n in (1, 2, 3)
        if hasattr(block, f"conv{n}")
    )
    for conv, norm in firsts:
        x = conv_block(x, conv, norm, relu=True)
    return conv_block(x, *last, residual=shortcut, relu=True)


def _is_plain_timm_block(block: Any) -> bool:
    """Without attention, blurring, stochastic depth or a pooling shortcut."""
    if not type(block).__module__.endswith("timm.models.resnet") or not hasattr(block, "conv2"):
        return False
    plain = nn.Conv2d, FrozenBatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential
    _, *parts = block.modules()
    return all(type(part) in plain for part in parts) and len(block.downsample or "ab") == 2


def _in_float32(head: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
    """Run a layer that gives box coordinates. Half precision would round them to several pixels."""
    if not torch.is_autocast_enabled(x.device.type):
        return type(head).forward(head, x, *more)
    with torch.autocast(x.device.type, enabled=False):
        return type(head).forward(head, x.float(), *more)


def _exact_anchors(model: Any, *arguments: Any, dtype: torch.dtype, **named: Any) -> Any:
    """RT-DETR's and D-FINE's anchors in at least float32, whatever the maps' precision."""
    exact = torch.promote_types(dtype, torch.float32)
    return type(model).generate_anchors(model, *arguments, dtype=exact, **named)


def _exact_proposals(model: Any, maps: Tensor, *rest: Any) -> Any:
    """LW-DETR's and RF-DETR's grid of proposals in at least float32, like `_exact_anchors`."""
    exact = maps.to(torch.promote_types(maps.dtype, torch.float32))
    return type(model).gen_encoder_output_proposals(model, exact, *rest)


def _contiguous(conv: nn.Module, x: Tensor) -> Tensor:
    """Dropout draws in the order of memory, so this layout gives a seed transformers' losses."""
    return type(conv).forward(conv, x).contiguous()


def fuse(network: nn.Module) -> None:
    """Fold frozen norms into their convolutions, channels-last, and keep boxes in float32."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("FrozenBatchNorm2d"):
                setattr(parent, name, norm := FrozenBatchNorm2d(len(child.get_buffer("weight"))))
                norm.eps = FROZEN_EPS
    for name, module in network.named_modules():
        forward: Callable[..., Tensor] | None = None
        if isinstance(getattr(module, "normalization", None), FrozenBatchNorm2d):
            is_known = re.search(r"(ResNet|HGNetV2)(ConvLayer|ShortCut)$", type(module).__name__)
            forward = _conv_layer if is_known else None
        elif _is_plain_timm_block(module):
            forward = _timm_block
        elif _BOX_HEAD.search(name) and not isinstance(module, nn.ModuleList):
            forward = _in_float32
        elif name.endswith("input_projection"):
            forward = _contiguous
        if forward:
            module.forward = MethodType(forward, module)
        for method, exact in (
            ("generate_anchors", _exact_anchors),
            ("gen_encoder_output_proposals", _exact_proposals),
        ):
            if hasattr(module, method):
                setattr(module, method, MethodType(exact, module))
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
