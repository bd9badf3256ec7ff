"""FBNet's backbone and heads, as a config describes them."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.modeling.backbone import Backbone
from maskrcnn_benchmark.modeling.blocks import conv_unit, make_norm, small_normal
from maskrcnn_benchmark.modeling.fbnet.blocks import Style, chain
from maskrcnn_benchmark.modeling.fbnet.table import Table, read_table
from maskrcnn_benchmark.modeling.poolers import make_pooler
from maskrcnn_benchmark.modeling.roi_heads.box_head.extractors import PooledNetwork
from maskrcnn_benchmark.utils.fast_path import FastPath

_NORMS = {"bn": "BN", "syncbn": "SyncBN", "af": "FrozenBN", "gn": "GN"}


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
    backbone = Backbone(OrderedDict(body=Trunk(first, stages)))
    backbone.out_channels = channels
    return backbone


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
