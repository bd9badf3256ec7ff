"""Backbones map images to a sequence of feature maps, each of `out_channels` channels."""

from collections import OrderedDict
from functools import partial

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.backbone.fpn import FPN, LastLevelMaxPool, LastLevelP6P7
from maskrcnn_benchmark.modeling.backbone.resnet import BLOCK_COUNTS, ResNet
from maskrcnn_benchmark.modeling.blocks import conv_unit, fan_in_uniform, section_norm
from maskrcnn_benchmark.modeling.registry import BACKBONES

__all__ = ["build_backbone"]


class Backbone(nn.Sequential):
    out_channels: int


def _chain(out_channels: int, **parts: nn.Module) -> Backbone:
    backbone = Backbone(OrderedDict(parts))
    backbone.out_channels = out_channels
    return backbone


def _resnet(name: str, cfg: Config) -> Backbone:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.BACKBONE.CONV_BODY = name
    body = ResNet(cfg)
    if body.last_only:
        return _chain(body.stage_channels[-1], body=body)

    channels, out_channels = list(body.stage_channels), cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS
    top: nn.Module = LastLevelMaxPool()
    if name.endswith("RETINANET"):
        channels[0] = 0
        top = LastLevelP6P7(
            channels[-1] if cfg.MODEL.RETINANET.USE_C5 else out_channels, out_channels
        )
    norm, relu = section_norm(cfg, "FPN"), cfg.MODEL.FPN.USE_RELU
    make_conv = partial(conv_unit, init=fan_in_uniform, norm=norm, relu=relu)
    return _chain(out_channels, body=body, fpn=FPN(channels, out_channels, make_conv, top))


for _depth in BLOCK_COUNTS:
    for _kind in ("C4", "C5", "FPN", "FPN-RETINANET"):
        BACKBONES.register(f"R-{_depth}-{_kind}", partial(_resnet, f"R-{_depth}-{_kind}"))


def build_backbone(cfg: Config) -> nn.Module:
    return BACKBONES[cfg.MODEL.BACKBONE.CONV_BODY](cfg)
