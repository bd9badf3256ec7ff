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
from maskrcnn_benchmark.structures.image_list import InputFormat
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
        """Round `channels` to the nearest multiple of `divisor`.

        As in the original, a number that would round to zero becomes the divisor's square.
        """
        whole = int(channels)
        step = self.divisor
        if step <= 0 or whole == 0:
            return whole
        return ((2 * whole + step) // (2 * step) or step) * step

    def width(self, channels: int) -> int:
        """The real width of a layer that the table gives `channels`: scaled, then rounded."""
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
        """An initialised convolution, followed by a norm and a ReLU unless those are turned off."""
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
    """Squeeze-and-excitation: scales each channel by a gate computed from the channels' means."""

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
        """Scale each channel by a gate that is computed from the map's global average."""
        return x * self.op(x)


def _depthwise(channels: int, stride: int, block: Block, style: Style) -> nn.Module:
    """The block's depthwise convolutions: one, two, or none if its kernel is 1x1."""
    if block.kernel == 1:
        return nn.Identity()

    def depthwise_unit(stride: int, norm: bool, relu: bool) -> nn.Module:
        """A depthwise convolution with the block's kernel, and an optional norm and ReLU."""
        return style.unit(channels, channels, block.kernel, stride, channels, norm=norm, relu=relu)

    if not block.double_depthwise:
        return depthwise_unit(stride, norm=style.depthwise_norm, relu=style.depthwise_relu)
    first = depthwise_unit(stride, norm=True, relu=True)
    second = depthwise_unit(1, norm=style.depthwise_norm, relu=style.depthwise_relu)
    return nn.Sequential(OrderedDict(dw1=first, dw2=second))


class InvertedResidual(nn.Module):
    """MobileNetV2's block, which widens, filters each channel alone, and narrows."""

    def __init__(self, in_channels: int, block: Block, style: Style) -> None:
        super().__init__()
        hidden = style.rounded(in_channels * block.expansion)
        stride = max(block.stride, 1)
        self.out_channels = style.width(block.channels)
        self.groups = block.groups
        self.enlargement = max(-block.stride, 1)
        self.residual = block.stride == 1 and in_channels == self.out_channels
        self.pw = style.unit(
            in_channels, hidden, 1, stride if block.kernel == 1 else 1, self.groups
        )
        self.dw = _depthwise(hidden, stride, block, style)
        self.pwl = style.unit(hidden, self.out_channels, groups=self.groups, relu=False)
        self.se4 = SqueezeExcite(self.out_channels) if block.squeeze_excite else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Expand, convolve depthwise and project, with the block's shuffle, upsampling and skip."""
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
    """Build the `blocks` in a row on an input of `channels`. Returns them and their width."""
    network = nn.Sequential()
    for block in blocks:
        layer = InvertedResidual(channels, block, style)
        network.add_module(f"xif{block.stage}_{block.index}", layer)
        channels = layer.out_channels
    return network, channels


class Trunk(nn.Module):
    """FBNet's body: a first convolution, then its stages. It gives one feature map."""

    def __init__(self, first: nn.Module, stages: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.stages = stages

    def forward(self, x: Tensor) -> list[Tensor]:
        """The last stage's feature map, as a list of one."""
        return [self.stages(self.first(x))]


class EachLevel(nn.Module):
    """Applies one `head` to each map of a sequence."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, x: Sequence[Tensor]) -> list[Tensor]:
        """Apply the same head to each pyramid level."""
        return [self.head(level) for level in x]


class AnchorPredictor(nn.Module):
    """The 1x1 convolutions that give each level's objectness logits and box codes."""

    def __init__(self, channels: int, num_anchors: int) -> None:
        super().__init__()
        self.cls_logits = conv_unit(channels, num_anchors, 1, init=small_normal)
        self.bbox_pred = conv_unit(channels, 4 * num_anchors, 1, init=small_normal)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The objectness logits and the box deltas of each level."""
        logits = [conv_block(level, self.cls_logits) for level in x]
        return logits, [conv_block(level, self.bbox_pred) for level in x]


class ProposalHead(FastPath, nn.Sequential):
    """FBNet's RPN head: `EachLevel` of blocks, then an `AnchorPredictor`."""

    fast_path = True


def _norm_for_width(norm: Norm, channels: int) -> nn.Module:
    """A norm layer for `channels`, whose groups are adjusted to divide them.

    No one group count divides all of a table's widths, so each takes a common divisor.
    """
    size = math.gcd(norm.channels_per_group, channels) if norm.channels_per_group > 0 else -1
    return replace(norm, groups=math.gcd(norm.groups, channels), channels_per_group=size)(channels)


def _table_and_style(cfg: Config, norm: str = "") -> tuple[Table, Style]:
    """The table and the style that MODEL.FBNET describes. `norm` overrides its BN_TYPE."""
    options = cfg.MODEL.FBNET
    style = Style(
        partial(_norm_for_width, make_norm(cfg, _NORMS[norm or options.BN_TYPE])),
        options.SCALE_FACTOR,
        options.WIDTH_DIVISOR,
        depthwise_norm=not options.DW_CONV_SKIP_BN,
        depthwise_relu=not options.DW_CONV_SKIP_RELU,
    )
    return read_table(options.ARCH, options.ARCH_DEF), style


@registry.BACKBONES.register("FBNet")
def _build_backbone(cfg: Config) -> Backbone:
    table, style = _table_and_style(cfg)
    width = style.width(table.first_channels)
    first = style.unit(
        InputFormat.of(cfg.INPUT).channels, width, table.first_kernel, table.first_stride
    )
    stages, channels = chain(width, table.blocks_of("backbone"), style)
    return backbone_of(channels, body=Trunk(first, stages))


@registry.RPN_HEADS.register("FBNet.rpn_head")
def _build_rpn_head(cfg: Config, in_channels: int, num_anchors: int) -> ProposalHead:
    table, style = _table_and_style(cfg, cfg.MODEL.FBNET.RPN_BN_TYPE)
    blocks = table.blocks_of("rpn")
    count = max(cfg.MODEL.FBNET.RPN_HEAD_BLOCKS, 0)
    if count > len(blocks):
        raise InputError(
            f"MODEL.FBNET.RPN_HEAD_BLOCKS is {count}, but the table's RPN has {len(blocks)} "
            "blocks. Lower it, or set it to 0 for all."
        )
    network, channels = chain(in_channels, blocks[-count:], style)
    return ProposalHead(EachLevel(network), AnchorPredictor(channels, num_anchors))


def _build_roi_extractor(
    part: str, prefix: str, section: str, cfg: Config, in_channels: int
) -> PooledNetwork:
    """Build an RoI head's feature extractor from the table's blocks for `part`.

    `prefix` starts the head's keys in MODEL.FBNET, and `section` is the one with its pooler's keys.
    """
    table, style = _table_and_style(cfg)
    kept = cfg.MODEL.FBNET[f"{prefix}_HEAD_BLOCKS"]
    stride = cfg.MODEL.FBNET[f"{prefix}_HEAD_STRIDE"]
    scale = cfg.MODEL.FBNET[f"{prefix}_HEAD_LAST_SCALE"]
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
    "FBNet.roi_head", partial(_build_roi_extractor, "bbox", "DET", "ROI_BOX_HEAD")
)
registry.ROI_MASK_FEATURE_EXTRACTORS.register(
    "FBNet.roi_head_mask", partial(_build_roi_extractor, "mask", "MASK", "ROI_MASK_HEAD")
)
registry.ROI_KEYPOINT_FEATURE_EXTRACTORS.register(
    "FBNet.roi_head_keypoints", partial(_build_roi_extractor, "kpts", "KPTS", "ROI_KEYPOINT_HEAD")
)
