"""Backbones map images to a sequence of feature maps, each of `out_channels` channels."""

import math
from collections import OrderedDict
from functools import partial
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.backbone.fpn import FPN, LastLevelMaxPool, LastLevelP6P7
from maskrcnn_benchmark.modeling.backbone.resnet import BLOCK_COUNTS, ResNet
from maskrcnn_benchmark.modeling.backbone.speedy import SpeedyNet
from maskrcnn_benchmark.modeling.backbone.timm_body import TimmBody
from maskrcnn_benchmark.modeling.make_layers import (
    building,
    conv_unit,
    fan_in_uniform,
    section_norm,
)
from maskrcnn_benchmark.modeling.registry import BACKBONES
from maskrcnn_benchmark.utils.fast_path import FastPath


class Backbone(FastPath, nn.Sequential):
    fast_path = True

    out_channels: int
    strides: tuple[int, ...]
    """Of a pyramid's maps."""


def backbone_of(out_channels: int, **parts: nn.Module) -> Backbone:
    backbone = Backbone(OrderedDict(parts))
    backbone.out_channels = out_channels
    return backbone


def _resnet(name: str, cfg: Config) -> Backbone:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.BACKBONE.CONV_BODY = name
    body = ResNet(cfg)
    if body.last_only:
        return backbone_of(body.stage_channels[-1], body=body)
    return _with_pyramid(cfg, body, name.endswith("RETINANET"))


def _with_pyramid(cfg: Config, body: Any, for_retinanet: bool) -> Backbone:
    channels, out_channels = list(body.stage_channels), cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS
    top: Any = LastLevelMaxPool()
    skipped = (cfg.MODEL.FPN.FIRST_STAGE or 1 + for_retinanet) - 1
    channels[:skipped] = [0] * skipped
    if for_retinanet:
        top = LastLevelP6P7(
            channels[-1] if cfg.MODEL.RETINANET.USE_C5 else out_channels, out_channels
        )
        top.use_P5 &= not (cfg.MODEL.RETINANET.USE_C5 and follows_detectron2(cfg))
    norm, relu = section_norm(cfg, "FPN"), cfg.MODEL.FPN.USE_RELU
    make_conv = partial(conv_unit, init=fan_in_uniform, norm=norm, relu=relu)
    fpn = FPN(channels, out_channels, make_conv, top)
    fpn.averages = cfg.MODEL.FPN.FUSE_TYPE == "avg"
    backbone = backbone_of(out_channels, body=body, fpn=fpn)
    backbone.strides = (4, 8, 16, 32, 64, 128)[skipped : 5 + for_retinanet]
    return backbone


for _depth in BLOCK_COUNTS:
    for _kind in ("C4", "C5", "FPN", "FPN-RETINANET"):
        BACKBONES.register(f"R-{_depth}-{_kind}", partial(_resnet, f"R-{_depth}-{_kind}"))


@BACKBONES.register("SpeedyNet")
def _speedy(cfg: Config) -> Backbone:
    if len(widths := cfg.MODEL.SPEEDY.WIDTHS) < 2:
        raise InputError(f"MODEL.SPEEDY.WIDTHS is {widths}. Give two widths or more.")
    if min(cfg.INPUT.FIXED_SIZE, default=math.inf) <= (shrinkage := 2 ** (len(widths) - 1)):
        raise InputError(
            f"MODEL.SPEEDY.WIDTHS {widths} needs images of over {shrinkage} pixels a side. "
            "Give fewer widths, or raise INPUT.FIXED_SIZE."
        )
    return backbone_of(widths[-1], body=SpeedyNet(len(cfg.INPUT.PIXEL_MEAN), widths))


def _timm(name: str, cfg: Config, last_map: bool) -> Backbone:
    if cfg.MODEL.RPN.USE_FPN or cfg.MODEL.RETINANET_ON:
        return _with_pyramid(cfg, TimmBody(cfg, name, (4, 8, 16, 32)), cfg.MODEL.RETINANET_ON)
    body = TimmBody(cfg, name, () if last_map else cfg.MODEL.RPN.ANCHOR_STRIDE[:1])
    return backbone_of(body.stage_channels[-1], body=body)


def build_backbone(cfg: Config, last_map: bool = False) -> nn.Module:
    """With `last_map`, a timm body without a pyramid gives its last map, whatever the anchors."""
    name = cfg.MODEL.BACKBONE.CONV_BODY
    if name.startswith("timm/") and name not in BACKBONES:
        return _timm(name.removeprefix("timm/"), cfg, last_map)
    with building(cfg):
        return BACKBONES[name](cfg)
