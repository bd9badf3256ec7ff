"""ResNet and ResNeXt, with the original's state-dict keys in the original's order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers import native, relu_bits
from maskrcnn_benchmark.layers.convolution import conv_block, is_plain
from maskrcnn_benchmark.layers.deformable import DFConv2d
from maskrcnn_benchmark.layers.max_pooling import halved_by_max
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling.make_layers import fan_in_uniform, initialised, make_norm
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils.fast_path import FastPath

BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
BASIC_DEPTHS = (18, 34)
_NORMS = {
    "STEM_FUNC": {"StemWithFixedBatchNorm": "FrozenBN", "StemWithGN": "GN"},
    "TRANS_FUNC": {"BottleneckWithFixedBatchNorm": "FrozenBN", "BottleneckWithGN": "GN"},
}


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Conv2d:
    """An initialised convolution without a bias, padded so that only its stride shrinks a map."""
    padding = dilation * (size // 2)
    conv = nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)
    return initialised(conv, fan_in_uniform)


def _deformable_conv(
    options: Config, inputs: int, outputs: int, size: int, stride: int, dilation: int, groups: int
) -> DFConv2d:
    """The deformable counterpart of `_conv`. `options` is the section MODEL.RESNETS."""
    return DFConv2d(
        inputs,
        outputs,
        with_modulated_dcn=options.WITH_MODULATED_DCN,
        kernel_size=size,
        stride=stride,
        groups=groups,
        dilation=dilation,
        deformable_groups=options.DEFORMABLE_GROUPS,
    )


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
    """The base of residual blocks. It holds the shortcut."""

    def __init__(self, in_channels: int, stride: int, style: BlockStyle) -> None:
        """Build the shortcut's projection, if the block changes the channels or the stride."""
        super().__init__()
        self.downsample: nn.Sequential | None = None
        if in_channels != style.out_channels or stride != 1:
            projection = _conv(in_channels, style.out_channels, 1, stride)
            self.downsample = nn.Sequential(projection, style.norm(style.out_channels))

    def shortcut(self, x: Tensor, owns_input: bool = False) -> Tensor:
        """The block's input, projected if the block changes its channels or its size.

        `owns_input` says that `x` came from `relu_bits.rectify`, and that nothing else reads it.
        """
        if owns_input:
            x = relu_bits.as_shortcut(x)
        return x if self.downsample is None else conv_block(x, *self.downsample)


class BasicBlock(_Block):
    """The residual block of ResNet-18 and -34: two 3x3 convolutions."""

    def __init__(self, in_channels: int, stride: int, style: BlockStyle) -> None:
        super().__init__(in_channels, stride, style)
        self.conv1 = _conv(in_channels, style.width, 3, stride, style.dilation)
        self.bn1 = style.norm(style.width)
        self.conv2 = style.spatial_conv(
            style.width, style.width, 3, 1, style.dilation, style.groups
        )
        self.bn2 = style.norm(style.width)

    def forward(self, x: Tensor, owns_input: bool = False) -> Tensor:
        y = conv_block(x, self.conv1, self.bn1, relu=True)
        return conv_block(y, self.conv2, self.bn2, residual=self.shortcut(x, owns_input), relu=True)


class Bottleneck(_Block):
    """The residual block of ResNet-50 and deeper: a 1x1, a 3x3 and a 1x1 convolution."""

    def __init__(self, in_channels: int, stride: int, style: BlockStyle) -> None:
        super().__init__(in_channels, stride, style)
        width = style.width
        self.stride = stride
        first, second = self._strides(style.stride_in_1x1)
        self.conv1 = _conv(in_channels, width, 1, first)
        self.bn1 = style.norm(width)
        self.conv2 = style.spatial_conv(width, width, 3, second, style.dilation, style.groups)
        self.bn2 = style.norm(width)
        self.conv3 = _conv(width, style.out_channels, 1)
        self.bn3 = style.norm(style.out_channels)

    def _strides(self, stride_in_1x1: bool) -> tuple[int, int]:
        """The strides of the first and of the second convolution."""
        return (self.stride, 1) if stride_in_1x1 else (1, self.stride)

    def adopt(self, conventions: Mapping[str, object]) -> None:
        """Move the block's stride to the convolution where the loaded weights had it."""
        stride_in_1x1 = conventions.get("MODEL.RESNETS.STRIDE_IN_1X1")
        if stride_in_1x1 is None:
            return
        for conv, stride in zip((self.conv1, self.conv2), self._strides(bool(stride_in_1x1))):
            for part in conv.modules():  # a deformable convolution has two
                if hasattr(part, "stride"):
                    part.stride = (stride, stride)  # type: ignore[assignment]

    def forward(self, x: Tensor, owns_input: bool = False) -> Tensor:
        y = conv_block(x, self.conv1, self.bn1, relu=True)
        y = conv_block(y, self.conv2, self.bn2, relu=True)
        return conv_block(y, self.conv3, self.bn3, residual=self.shortcut(x, owns_input), relu=True)


class Stage(nn.Sequential):
    """A sequence of blocks, which tells each whether it is the only reader of its input."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not (
            native.takes_gpu_routes(x) and torch.is_grad_enabled() and self._hides_maps()
        ):
            return super().forward(x)
        for number, block in enumerate(self):
            x = block(x, owns_input=number > 0 and relu_bits.is_rectified(x))
        return x

    def _hides_maps(self) -> bool:
        """Whether no code of a user's can see the maps between the blocks."""
        for block in self:
            if type(block) not in (BasicBlock, Bottleneck) or "forward" in vars(block):
                return False
            first = block.get_submodule("conv1")
            if not (is_plain(first, nn.Conv2d) and is_plain(block, type(block))):
                return False
            if block._backward_hooks or block._backward_pre_hooks:
                return False
        return not torch.nn.modules.module._has_any_global_hook()


class Stem(nn.Module):
    """ResNet's first layers, a 7x7 convolution and max pooling, which give a stride of 4."""

    def __init__(self, in_channels: int, out_channels: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = _conv(in_channels, out_channels, 7, 2)
        self.bn1 = norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the 7x7 convolution, norm, ReLU and max pooling, which reach a stride of 4."""
        return halved_by_max(conv_block(x, self.conv1, self.bn1, relu=True))


def _norm(cfg: Config, key: str, frozen: bool) -> Norm:
    """The factory of norm layers for the stem or the blocks: `key` is STEM_FUNC or TRANS_FUNC.

    In a `frozen` stage, any batch norm is frozen too.
    """
    options = cfg.MODEL.RESNETS
    known = _NORMS[key]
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
    """Build ResNet's stage `index`, which counts from 0. Returns it and its output channels."""
    options = cfg.MODEL.RESNETS
    depth = depth_of(cfg)
    basic = depth in BASIC_DEPTHS
    width = options.NUM_GROUPS * options.WIDTH_PER_GROUP * 2**index
    style = BlockStyle(
        width=width,
        out_channels=width if basic else options.RES2_OUT_CHANNELS * 2**index,
        norm=_norm(cfg, "TRANS_FUNC", frozen),
        groups=options.NUM_GROUPS,
        dilation=dilation,
        stride_in_1x1=options.STRIDE_IN_1X1,
        spatial_conv=partial(_deformable_conv, options) if options.STAGE_WITH_DCN[index] else _conv,
    )
    block = BasicBlock if basic else Bottleneck
    stage = Stage(block(in_channels, stride, style))
    stage.extend(block(style.out_channels, 1, style) for _ in range(BLOCK_COUNTS[depth][index] - 1))
    return stage.requires_grad_(not frozen), style.out_channels


class ResNet(FastPath, nn.Module):
    """The ResNet or ResNeXt body that the config describes.

    It returns the last stage's map for a `-C4` or `-C5` CONV_BODY, and otherwise all four stages'.
    """

    fast_path = True

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        name = cfg.MODEL.BACKBONE.CONV_BODY
        freeze_at = cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT
        channels = cfg.MODEL.RESNETS.STEM_OUT_CHANNELS
        norm = _norm(cfg, "STEM_FUNC", frozen=freeze_at > 0)
        input_format = InputFormat.of(cfg.INPUT)
        self.stem = Stem(input_format.channels, channels, norm).requires_grad_(freeze_at <= 0)
        if input_format.bands:  # No pretrained weights know what the bands mean.
            self.stem.conv1.requires_grad_(True)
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
        """The feature map of each stage, finest first, or only the last if `last_only`."""
        x = self.stem(x)
        outputs = []
        for name in self.stages:
            x = getattr(self, name)(x)
            outputs.append(x)
        return outputs[-1:] if self.last_only else outputs
