"""FBNet's layers, backbone and heads, with the original's state-dict keys."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.convolution import ConvSequence, conv_block
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.modeling.backbone import Backbone, backbone_of
from maskrcnn_benchmark.modeling.fbnet.table import Block, Table, read_table
from maskrcnn_benchmark.modeling.make_layers import (
    conv_unit,
    fan_out_normal,
    initialised,
    make_norm,
    small_normal,
)
from maskrcnn_benchmark.modeling.poolers import make_pooler
from maskrcnn_benchmark.modeling.roi_heads.extractors import PooledNetwork
from maskrcnn_benchmark.utils.fast_path import FastPath

_NORMS = {"bn": "BN", "syncbn": "SyncBN", "af": "FrozenBN", "gn": "GN"}


@dataclass(frozen=True)
class Style:
    """What all blocks of a network share."""

    norm: Callable[[int], nn.Module]
    scale: float
    divisor: int
    depthwise_norm: bool
    depthwise_relu: bool

    def rounded(self, channels: float) -> int:
        """To the nearest multiple of `divisor`. As in the original, too few become its square."""
        whole, step = int(channels), self.divisor
        if step <= 0 or whole == 0:
            return whole
        return ((2 * whole + step) // (2 * step) or step) * step

    def width(self, channels: int) -> int:
        return self.rounded(channels * self.scale)

    def unit(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        *,
        norm: bool = True,
        relu: bool = True,
    ) -> ConvSequence:
        if min(inputs, outputs) < 1 or inputs % groups or outputs % groups:
            raise InputError(
                f"An FBNet layer would have {inputs} inputs and {outputs} outputs in {groups} "
                "groups. Raise MODEL.FBNET.SCALE_FACTOR, or set MODEL.FBNET.WIDTH_DIVISOR to 8."
            )
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        unit = ConvSequence(OrderedDict(conv=initialised(conv, fan_out_normal)))
        if norm:
            unit.add_module("bn", self.norm(outputs))
        if relu:
            unit.add_module("relu", nn.ReLU(inplace=True))
        return unit


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 4, 8)
        self.op = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            initialised(nn.Conv2d(channels, hidden, 1), fan_out_normal),
            nn.ReLU(inplace=True),
            initialised(nn.Conv2d(hidden, channels, 1), fan_out_normal),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.op(x)


def _depthwise(channels: int, stride: int, block: Block, style: Style) -> nn.Module:
    if block.kernel == 1:
        return nn.Identity()
    shape = channels, channels, block.kernel
    ending = {"norm": style.depthwise_norm, "relu": style.depthwise_relu}
    if not block.double_depthwise:
        return style.unit(*shape, stride, channels, **ending)
    first, second = style.unit(*shape, stride, channels), style.unit(*shape, 1, channels, **ending)
    return nn.Sequential(OrderedDict(dw1=first, dw2=second))


class InvertedResidual(nn.Module):
    """Widens, filters each channel alone, and narrows."""

    def __init__(self, in_channels: int, block: Block, style: Style) -> None:
        super().__init__()
        hidden, stride = style.rounded(in_channels * block.expansion), max(block.stride, 1)
        self.out_channels = style.width(block.channels)
        self.groups, self.enlargement = block.groups, max(-block.stride, 1)
        self.residual = block.stride == 1 and in_channels == self.out_channels
        self.pw = style.unit(
            in_channels, hidden, 1, stride if block.kernel == 1 else 1, self.groups
        )
        self.dw = _depthwise(hidden, stride, block, style)
        self.pwl = style.unit(hidden, self.out_channels, groups=self.groups, relu=False)
        self.se4 = SqueezeExcite(self.out_channels) if block.squeeze_excite else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.pw(x)
        if self.groups > 1:
            y = y.unflatten(1, (self.groups, y.shape[1] // self.groups)).transpose(1, 2)
            y = y.flatten(1, 2)
        if self.enlargement > 1:
            # Autocast would do this copy in float32.
            with torch.autocast(y.device.type, enabled=False):
                y = F.interpolate(y, scale_factor=self.enlargement, mode="nearest")
        return self.se4(conv_block(self.dw(y), *self.pwl, residual=x if self.residual else None))


def chain(channels: int, blocks: Sequence[Block], style: Style) -> tuple[nn.Sequential, int]:
    """`blocks` in a row on an input of `channels`, and their output channels."""
    network = nn.Sequential()
    for block in blocks:
        layer = InvertedResidual(channels, block, style)
        network.add_module(f"xif{block.stage}_{block.index}", layer)
        channels = layer.out_channels
    return network, channels


class Trunk(nn.Module):
    def __init__(self, first: nn.Module, stages: nn.Module) -> None:
        super().__init__()
        self.first, self.stages = first, stages

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.stages(self.first(x))]


class EachLevel(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, x: Sequence[Tensor]) -> list[Tensor]:
        return [self.head(level) for level in x]


class AnchorPredictor(nn.Module):
    def __init__(self, channels: int, num_anchors: int) -> None:
        super().__init__()
        self.cls_logits = conv_unit(channels, num_anchors, 1, init=small_normal)
        self.bbox_pred = conv_unit(channels, 4 * num_anchors, 1, init=small_normal)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits = [conv_block(level, self.cls_logits) for level in x]
        return logits, [conv_block(level, self.bbox_pred) for level in x]


class ProposalHead(FastPath, nn.Sequential):
    """Blocks, then predictors."""

    fast_path = True


def _fitted(norm: Norm, channels: int) -> nn.Module:
    """No one group count divides all of a table's widths, so each takes a common divisor."""
    size = math.gcd(norm.channels_per_group, channels) if norm.channels_per_group > 0 else -1
    return replace(norm, groups=math.gcd(norm.groups, channels), channels_per_group=size)(channels)


def _plan(cfg: Config, norm: str = "") -> tuple[Table, Style]:
    options = cfg.MODEL.FBNET
    style = Style(
        partial(_fitted, make_norm(cfg, _NORMS[norm or options.BN_TYPE])),
        options.SCALE_FACTOR,
        options.WIDTH_DIVISOR,
        depthwise_norm=not options.DW_CONV_SKIP_BN,
        depthwise_relu=not options.DW_CONV_SKIP_RELU,
    )
    return read_table(options.ARCH, options.ARCH_DEF), style


@registry.BACKBONES.register("FBNet")
def _backbone(cfg: Config) -> Backbone:
    table, style = _plan(cfg)
    width = style.width(table.first_channels)
    first = style.unit(len(cfg.INPUT.PIXEL_MEAN), width, table.first_kernel, table.first_stride)
    stages, channels = chain(width, table.blocks_of("backbone"), style)
    return backbone_of(channels, body=Trunk(first, stages))


@registry.RPN_HEADS.register("FBNet.rpn_head")
def _rpn_head(cfg: Config, in_channels: int, num_anchors: int) -> ProposalHead:
    table, style = _plan(cfg, cfg.MODEL.FBNET.RPN_BN_TYPE)
    blocks, count = table.blocks_of("rpn"), max(cfg.MODEL.FBNET.RPN_HEAD_BLOCKS, 0)
    if count > len(blocks):
        raise InputError(
            f"MODEL.FBNET.RPN_HEAD_BLOCKS is {count}, but the table's RPN has {len(blocks)} "
            "blocks. Lower it, or set it to 0 for all."
        )
    network, channels = chain(in_channels, blocks[-count:], style)
    return ProposalHead(EachLevel(network), AnchorPredictor(channels, num_anchors))


def _roi_head(part: str, prefix: str, section: str, cfg: Config, in_channels: int) -> PooledNetwork:
    table, style = _plan(cfg)
    kept, stride, scale = (
        cfg.MODEL.FBNET[f"{prefix}_HEAD_{key}"] for key in ("BLOCKS", "STRIDE", "LAST_SCALE")
    )
    blocks = [block for block in table.blocks_of(part) if not kept or block.index in kept]
    if not blocks:
        raise InputError(
            f"MODEL.FBNET.{prefix}_HEAD_BLOCKS is {kept}, which names none of the head's blocks. "
            "Count them from 0, or leave it empty for all."
        )
    blocks[0] = replace(blocks[0], stride=stride or blocks[0].stride)
    network, channels = chain(in_channels, blocks, style)
    head = nn.Sequential(OrderedDict(blocks=network))
    # As in the original, SCALE_FACTOR only ever widens the table's last layer.
    base = int(table.last_channels * max(style.scale, 1)) if scale > 0 else channels
    if width := style.rounded(base * abs(scale)):
        head.add_module("last", style.unit(channels, width))
    return PooledNetwork(make_pooler(cfg, section), head, width or channels)


registry.ROI_BOX_FEATURE_EXTRACTORS.register(
    "FBNet.roi_head", partial(_roi_head, "bbox", "DET", "ROI_BOX_HEAD")
)
registry.ROI_MASK_FEATURE_EXTRACTORS.register(
    "FBNet.roi_head_mask", partial(_roi_head, "mask", "MASK", "ROI_MASK_HEAD")
)
registry.ROI_KEYPOINT_FEATURE_EXTRACTORS.register(
    "FBNet.roi_head_keypoints", partial(_roi_head, "kpts", "KPTS", "ROI_KEYPOINT_HEAD")
)
