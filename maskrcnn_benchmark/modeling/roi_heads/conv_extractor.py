"""The feature extractor of the mask and keypoint heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling.blocks import conv_unit, fan_out_normal
from maskrcnn_benchmark.modeling.poolers import Pooler, Regions
from maskrcnn_benchmark.utils.fast_path import FastPath


class ConvExtractor(FastPath, nn.Module):
    """3x3 convolutions with ReLU, named `<prefix>1`, `<prefix>2` and so on."""

    fast_path = True

    def __init__(
        self,
        pooler: Pooler,
        prefix: str,
        in_channels: int,
        widths: Sequence[int],
        dilation: int = 1,
        norm: Norm | None = None,
    ) -> None:
        super().__init__()
        self.pooler = pooler
        self.blocks = [f"{prefix}{number}" for number in range(1, len(widths) + 1)]
        for name, width in zip(self.blocks, widths, strict=True):
            unit = conv_unit(in_channels, width, 3, 1, dilation, init=fan_out_normal, norm=norm)
            self.add_module(name, unit)
            in_channels = width
        self.out_channels = in_channels

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        hidden = self.pooler(x, proposals)
        for name in self.blocks:
            hidden = conv_block(hidden, getattr(self, name), relu=True)
        return hidden
