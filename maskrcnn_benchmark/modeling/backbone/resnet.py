"""ResNet and ResNeXt, with the original's state-dict keys in the original's order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.deformable import DFConv2d
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling.make_layers import fan_in_uniform, initialised, make_norm
from maskrcnn_benchmark.utils.fast_path import FastPath

BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_BASIC_DEPTHS = (18, 34)
_NORMS = {
    "STEM_FUNC": {"StemWithFixedBatchNorm": "FrozenBN", "StemWithGN": "GN"},
    "TRANS_FUNC": {"BottleneckWithFixedBatchNorm": "FrozenBN", "BottleneckWithGN": "GN"},
}


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Conv2d:
    padding = dilation * (size // 2)
    conv = nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)
    return initialised(conv, fan_in_uniform)


def _deformable_conv(options: Config, inputs: int, outputs: int, *geometry: int) -> DFConv2d:
    size, stride, dilation, groups = geometry
    shape = size, stride, groups, dilation, options.DEFORMABLE_GROUPS
    return DFConv2d(inputs, outputs, options.WITH_MODULATED_DCN, *shape)


@dataclass(frozen=True)
class BlockStyle:
    """What all blocks of a stage share."""

    width: int
    out_channels: int
    norm: Norm
    groups: int
    dilation: int
    stride_in_1x1: bool
    spatial_conv: Callable[..., nn.Module]


class _Block(nn.Module):
    def __init__(self, in_channels: int, stride: int, style: BlockStyle) -> None:
        super().__init__()
        self.downsample: nn.Sequential | None = None
        if in_channels != style.out_channels or stride != 1:
            projection = _conv(in_channels, style.out_channels, 1, stride)
            self.downsample = nn.Sequential(projection, style.norm(style.out_channels))

    def shortcut(self, x: Tensor) -> Tensor:
        return x if self.downsample is None else conv_block(x, *self.downsample)


class BasicBlock(_Block):
    def __init__(self, in_channels: int, stride: int, style: BlockStyle) -> None:
        super().__init__(in_channels, stride, style)
        self.conv1 = _conv(in_channels, style.width, 3, stride, style.dilation)
        self.bn1 = style.norm(style.width)
        self.conv2 = style.spatial_conv(
            style.width, style.width, 3, 1, style.dilation, style.groups
        )
        self.bn2 = style.norm(style.width)

    def forward(self, x: Tensor) -> Tensor:
        y = conv_block(x, self.conv1, self.bn1, relu=True)
        return conv_block(y, self.conv2, self.bn2, residual=self.shortcut(x), relu=True)


class Bottleneck(_Block):
    def __init__(self, in_channels: int, stride: int, style: BlockStyle) -> None:
        super().__init__(in_channels, stride, style)
        width, self.stride = style.width, stride
        first, second = self._strides(style.stride_in_1x1)
        self.conv1 = _conv(in_channels, width, 1, first)
        self.bn1 = style.norm(width)
        self.conv2 = style.spatial_conv(width, width, 3, second, style.dilation, style.groups)
        self.bn2 = style.norm(width)
        self.conv3 = _conv(width, style.out_channels, 1)
        self.bn3 = style.norm(style.out_channels)

    def _strides(self, stride_in_1x1: bool) -> tuple[int, int]:
        return (self.stride, 1) if stride_in_1x1 else (1, self.stride)

    def adopt(self, conventions: dict[str, Any]) -> None:
        if (stride_in_1x1 := conventions.get("MODEL.RESNETS.STRIDE_IN_1X1")) is None:
            return
        for conv, stride in zip((self.conv1, self.conv2), self._strides(stride_in_1x1)):
            for part in conv.modules():  # a deformable convolution has two
                if hasattr(part, "stride"):
                    part.stride = (stride, stride)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        y = conv_block(x, self.conv1, self.bn1, relu=True)
        y = conv_block(y, self.conv2, self.bn2, relu=True)
        return conv_block(y, self.conv3, self.bn3, residual=self.shortcut(x), relu=True)


class Stem(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = _conv(in_channels, out_channels, 7, 2)
        self.bn1 = norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(conv_block(x, self.conv1, self.bn1, relu=True), 3, 2, 1)


def _norm(cfg: Config, key: str, frozen: bool) -> Norm:
    options, known = cfg.MODEL.RESNETS, _NORMS[key]
    if options[key] not in known:
        raise InputError(
            f"MODEL.RESNETS.{key} must be one of {', '.join(known)}, but is {options[key]!r}."
        )
    kind = options.NORM or known[options[key]]
    return make_norm(cfg, "FrozenBN" if frozen and kind not in ("GN", "LN") else kind)


def depth_of(cfg: Config) -> int:
    """The depth that CONV_BODY names, as in `R-101-FPN`; 50 if it names none."""
    parts = cfg.MODEL.BACKBONE.CONV_BODY.split("-")
    return next((depth for depth in BLOCK_COUNTS if str(depth) in parts), 50)


def make_stage(
    cfg: Config, index: int, in_channels: int, stride: int, dilation: int = 1, frozen: bool = False
) -> tuple[nn.Sequential, int]:
    """Stage `index`, which counts from 0, and its output channels."""
    options, depth = cfg.MODEL.RESNETS, depth_of(cfg)
    basic = depth in _BASIC_DEPTHS
    width = options.NUM_GROUPS * options.WIDTH_PER_GROUP * 2**index
    style = BlockStyle(
        width,
        width if basic else options.RES2_OUT_CHANNELS * 2**index,
        _norm(cfg, "TRANS_FUNC", frozen),
        options.NUM_GROUPS,
        dilation,
        options.STRIDE_IN_1X1,
        partial(_deformable_conv, options) if options.STAGE_WITH_DCN[index] else _conv,
    )
    block = BasicBlock if basic else Bottleneck
    stage = nn.Sequential(block(in_channels, stride, style))
    stage.extend(block(style.out_channels, 1, style) for _ in range(BLOCK_COUNTS[depth][index] - 1))
    return stage.requires_grad_(not frozen), style.out_channels


class ResNet(FastPath, nn.Module):
    """Returns the last stage for a `-C4` or `-C5` CONV_BODY, and otherwise all four."""

    fast_path = True

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        name, freeze_at = cfg.MODEL.BACKBONE.CONV_BODY, cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT
        channels = cfg.MODEL.RESNETS.STEM_OUT_CHANNELS
        norm = _norm(cfg, "STEM_FUNC", frozen=freeze_at > 0)
        self.stem = Stem(len(cfg.INPUT.PIXEL_MEAN), channels, norm).requires_grad_(freeze_at <= 0)
        self.stages = [f"layer{number}" for number in range(1, 4 if "-C4" in name else 5)]
        self.stage_channels = []
        for index, stage_name in enumerate(self.stages):
            frozen = index + 1 < freeze_at
            dilation = cfg.MODEL.RESNETS.BODY_DILATION if index == 3 else 1
            stride = 2 if index and dilation == 1 else 1
            stage, channels = make_stage(cfg, index, channels, stride, dilation, frozen)
            self.add_module(stage_name, stage)
            self.stage_channels.append(channels)
        self.last_only = "-C4" in name or "-C5" in name

    def forward(self, x: Tensor) -> list[Tensor]:
        x, outputs = self.stem(x), []
        for name in self.stages:
            x = getattr(self, name)(x)
            outputs.append(x)
        return outputs[-1:] if self.last_only else outputs
