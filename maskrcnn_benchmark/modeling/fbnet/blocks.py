"""FBNet's layers, with the original's state-dict keys."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.convolution import ConvSequence, conv_block
from maskrcnn_benchmark.modeling.blocks import fan_out_normal, initialised
from maskrcnn_benchmark.modeling.fbnet.table import Block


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
