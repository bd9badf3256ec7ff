"""The feature pyramid."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.modeling.make_layers import conv_unit, fan_in_uniform
from maskrcnn_benchmark.utils.fast_path import FastPath


class LastLevelMaxPool(nn.Module):
    """Adds the level P6 to a pyramid: every second pixel of P5."""

    def forward(self, x: Tensor) -> list[Tensor]:
        """One more pyramid level: every second row and column of the last one."""
        return [x[:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)]


class LastLevelP6P7(nn.Module):
    """RetinaNet's two further levels. They start from P5 if its channels are `in_channels`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        """Build the two stride-2 convolutions. P6 comes from P5 if the channel counts are equal."""
        super().__init__()
        self.p6 = conv_unit(in_channels, out_channels, 3, 2, init=fan_in_uniform)
        self.p7 = conv_unit(out_channels, out_channels, 3, 2, init=fan_in_uniform)
        self.use_P5 = in_channels == out_channels

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        """The levels P6 and P7, computed from P5 or from C5."""
        p6 = conv_block(p5 if self.use_P5 else c5, self.p6)
        return [p6, conv_block(F.relu(p6), self.p7)]


def _enlarged(coarse: Tensor, like: Tensor) -> Tensor:
    """The map `coarse` at the height and width of `like`, by nearest neighbour."""
    # Autocast would do this copy in float32.
    with torch.autocast(coarse.device.type, enabled=False):
        return F.interpolate(coarse, like.shape[2:], mode="nearest")


class FPN(FastPath, nn.Module):
    """A feature pyramid network, which adds each coarser map into the next finer one.

    It takes maps from fine to coarse. A level with 0 in `in_channels_list` is left out.
    `conv_block(in_channels, out_channels, kernel_size)` makes each convolution, and `top_blocks`
    adds coarser levels.
    """

    fast_path = True

    def __init__(
        self,
        in_channels_list: Sequence[int],
        out_channels: int,
        conv_block: Callable[..., nn.Module],
        top_blocks: nn.Module | None = None,
    ) -> None:
        """Build a lateral 1x1 and an output 3x3 convolution for each stage that has channels."""
        super().__init__()
        self.inner_blocks = []
        self.layer_blocks = []
        for number, channels in enumerate(in_channels_list, 1):
            if channels:
                self.inner_blocks.append(f"fpn_inner{number}")
                self.layer_blocks.append(f"fpn_layer{number}")
                self.add_module(self.inner_blocks[-1], conv_block(channels, out_channels, 1))
                self.add_module(self.layer_blocks[-1], conv_block(out_channels, out_channels, 3, 1))
        self.top_blocks = top_blocks
        self.averages = False

    def forward(self, x: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Merge the stages' maps from the top down, and return the pyramid, finest level first."""
        levels: list[Tensor] = []
        merged = None
        for stage, inner, outer in zip(x[::-1], self.inner_blocks[::-1], self.layer_blocks[::-1]):
            above = None if merged is None else _enlarged(merged, stage)
            merged = conv_block(stage, getattr(self, inner), residual=above)
            if self.averages and above is not None:
                merged = merged / 2
            levels.insert(0, conv_block(merged, getattr(self, outer)))
        if isinstance(self.top_blocks, LastLevelP6P7):
            levels += self.top_blocks(x[-1], levels[-1])
        elif self.top_blocks is not None:
            levels += self.top_blocks(levels[-1])
        return tuple(levels)
