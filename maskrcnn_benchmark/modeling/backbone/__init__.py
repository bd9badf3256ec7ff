"""Backbones map images to a sequence of feature maps, each of `out_channels` channels."""

import math
from collections import OrderedDict
from functools import partial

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
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils.fast_path import FastPath


class Backbone(FastPath, nn.Sequential):
    """A body, and any pyramid after it. Its output is a sequence of feature maps."""

    fast_path = True

    out_channels: int
    strides: tuple[int, ...]
    """The stride of each map, in pixels of the image. Only a backbone with a pyramid has it."""


def backbone_of(out_channels: int, **parts: nn.Module) -> Backbone:
    """A `Backbone` that runs the named `parts` in their order."""
    backbone = Backbone(OrderedDict(parts))
    backbone.out_channels = out_channels
    return backbone


def _build_resnet(name: str, cfg: Config) -> Backbone:
    """The ResNet backbone called `name`, such as `R-50-FPN`, with a pyramid if the name says so."""
    cfg = cfg.replaced({"MODEL.BACKBONE.CONV_BODY": name})
    body = ResNet(cfg)
    if body.last_only:
        return backbone_of(body.stage_channels[-1], body=body)
    return _with_pyramid(cfg, body, name.endswith("RETINANET"))


def _with_pyramid(cfg: Config, body: ResNet | TimmBody, for_retinanet: bool) -> Backbone:
    """A backbone of `body` and an FPN, which ends at P6, or for RetinaNet at P7."""
    channels = list(body.stage_channels)
    out_channels = cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS
    top: LastLevelMaxPool | LastLevelP6P7 = LastLevelMaxPool()
    first_stage = cfg.MODEL.FPN.FIRST_STAGE or (2 if for_retinanet else 1)
    skipped = first_stage - 1
    channels[:skipped] = [0] * skipped
    if for_retinanet:
        top = LastLevelP6P7(
            channels[-1] if cfg.MODEL.RETINANET.USE_C5 else out_channels, out_channels
        )
        if cfg.MODEL.RETINANET.USE_C5 and follows_detectron2(cfg):
            top.use_P5 = False
    norm = section_norm(cfg, "FPN")
    relu = cfg.MODEL.FPN.USE_RELU
    make_conv = partial(conv_unit, init=fan_in_uniform, norm=norm, relu=relu)
    fpn = FPN(channels, out_channels, make_conv, top)
    fpn.averages = cfg.MODEL.FPN.FUSE_TYPE == "avg"
    backbone = backbone_of(out_channels, body=body, fpn=fpn)
    strides = (4, 8, 16, 32, 64, 128) if for_retinanet else (4, 8, 16, 32, 64)
    backbone.strides = strides[skipped:]
    return backbone


for _depth in BLOCK_COUNTS:
    for _kind in ("C4", "C5", "FPN", "FPN-RETINANET"):
        BACKBONES.register(f"R-{_depth}-{_kind}", partial(_build_resnet, f"R-{_depth}-{_kind}"))


@BACKBONES.register("SpeedyNet")
def _build_speedy_net(cfg: Config) -> Backbone:
    widths = cfg.MODEL.SPEEDY.WIDTHS
    if len(widths) < 2:
        raise InputError(f"MODEL.SPEEDY.WIDTHS is {widths}. Give two widths or more.")
    shrinkage = 2 ** (len(widths) - 1)
    if min(cfg.INPUT.FIXED_SIZE, default=math.inf) <= shrinkage:
        raise InputError(
            f"MODEL.SPEEDY.WIDTHS {widths} needs images of over {shrinkage} pixels a side. "
            "Give fewer widths, or raise INPUT.FIXED_SIZE."
        )
    return backbone_of(widths[-1], body=SpeedyNet(InputFormat.of(cfg.INPUT).channels, widths))


def _build_timm(name: str, cfg: Config, last_map: bool) -> Backbone:
    """A backbone around timm's model `name`, with a pyramid if the detector uses one."""
    if cfg.MODEL.RPN.USE_FPN or cfg.MODEL.RETINANET_ON:
        return _with_pyramid(cfg, TimmBody(cfg, name, (4, 8, 16, 32)), cfg.MODEL.RETINANET_ON)
    body = TimmBody(cfg, name, () if last_map else cfg.MODEL.RPN.ANCHOR_STRIDE[:1])
    return backbone_of(body.stage_channels[-1], body=body)


def build_backbone(cfg: Config, last_map: bool = False) -> nn.Module:
    """The backbone that MODEL.BACKBONE.CONV_BODY names.

    With `last_map`, a timm body without a pyramid gives its last map, whatever the anchors.
    """
    name = cfg.MODEL.BACKBONE.CONV_BODY
    if name.startswith("timm/") and name not in BACKBONES:
        return _build_timm(name.removeprefix("timm/"), cfg, last_map)
    with building(cfg):
        return BACKBONES[name](cfg)
