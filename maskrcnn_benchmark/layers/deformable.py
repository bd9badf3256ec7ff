"""Deformable convolutions under the original's names, over torchvision's operator."""

import math

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import compute_dtype, conv_block
from maskrcnn_benchmark.layers.standard import Size, as_pair
from maskrcnn_benchmark.utils.imports import torchvision


class Deformable(nn.Module):
    """The base of both deformable convolutions, with the original's arguments and first weights."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{in_channels} and {out_channels} channels make no {groups} groups")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = tuple(as_pair(kernel_size))
        self.stride = tuple(as_pair(stride))
        self.padding = tuple(as_pair(padding))
        self.dilation = tuple(as_pair(dilation))
        self.groups = groups
        self.deformable_groups = deformable_groups
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights uniformly within 1 / sqrt(fan-in), and zero the bias."""
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        """The deformable convolution of `x`, sampled at `offset` and weighted by any `mask`.

        It runs in at least float32, since half precision cannot tell sampling positions apart.
        """
        dtype = torch.promote_types(x.dtype, torch.float32)

        def widened(tensor: Tensor | None) -> Tensor | None:
            """The tensor, contiguous and in the precision that the operator runs in."""
            return None if tensor is None else tensor.to(dtype).contiguous()

        y = torchvision.ops.deform_conv2d(
            widened(x),
            widened(offset),
            widened(self.weight),
            widened(self.bias),
            self.stride,
            self.padding,
            self.dilation,
            widened(mask),
        )
        return y.to(compute_dtype(x))


class DeformConv(Deformable):
    """A convolution whose sampling positions are moved by a given `offset` (DCNv1)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            deformable_groups,
            bias,
        )

    def forward(self, input: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(input, offset, None)


class ModulatedDeformConv(Deformable):
    """A deformable convolution whose samples are also weighted by a given `mask` (DCNv2)."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(input, offset, mask)


class DFConv2d(nn.Module):
    """A size-preserving deformable convolution, with the plain one that predicts its offsets."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        with_modulated_dcn: bool = True,
        kernel_size: Size = 3,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        deformable_groups: int = 1,
        bias: bool = False,
    ) -> None:
        """Build a deformable convolution, and the plain one that predicts its offsets."""
        super().__init__()
        height, width = as_pair(kernel_size)
        padding = dilation * (height - 1) // 2, dilation * (width - 1) // 2
        geometry = (height, width), stride, padding, dilation
        self.with_modulated_dcn = with_modulated_dcn
        self.taps = deformable_groups * height * width
        values_per_tap = (
            3 if with_modulated_dcn else 2
        )  # an offset in y and x, and perhaps a weight
        self.offset = nn.Conv2d(in_channels, values_per_tap * self.taps, *geometry)
        nn.init.kaiming_uniform_(self.offset.weight, a=1)
        nn.init.zeros_(self.offset.get_parameter("bias"))
        kind = ModulatedDeformConv if with_modulated_dcn else DeformConv
        self.conv = kind(in_channels, out_channels, *geometry, groups, deformable_groups, bias)

    def forward(self, x: Tensor) -> Tensor:
        """Predict the offsets, and the mask if modulated, then apply the deformable convolution."""
        predicted = conv_block(x, self.offset)
        if not self.with_modulated_dcn:
            return self.conv(x, predicted)
        return self.conv(x, predicted[:, : 2 * self.taps], predicted[:, 2 * self.taps :].sigmoid())
