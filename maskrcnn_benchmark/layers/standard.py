"""Standard layers under the original's signatures. RoIs are [R, 5]: image, x1, y1, x2, y2."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers.pyramid_pooling import pool
from maskrcnn_benchmark.utils.imports import torchvision

Size = int | Sequence[int]


class Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        return super().forward(x, output_size)


class BatchNorm2d(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def smooth_l1_loss(
    input: Tensor, target: Tensor, beta: float = 1 / 9, size_average: bool = True
) -> Tensor:
    """The smooth L1 loss, in at least float32: its mean with `size_average`, or else its sum."""
    dtype = torch.promote_types(torch.result_type(input, target), torch.float32)
    input = input.to(dtype)
    target = target.to(dtype)
    return F.smooth_l1_loss(input, target, beta=beta, reduction="mean" if size_average else "sum")


def as_pair(size: Size) -> list[int]:
    """A height and a width, from a pair or from one number for both."""
    return [size, size] if isinstance(size, int) else list(size)


def roi_align(
    input: Tensor, roi: Tensor, output_size: Size, spatial_scale: float, sampling_ratio: int, /
) -> Tensor:
    """ROIAlign without the half-pixel shift. Contiguous, since old heads call `view` on it."""
    size = as_pair(output_size)
    planes = roi[:, 0].long()
    pooled = pool([input], roi[:, 1:], planes, [spatial_scale], size, sampling_ratio, False)
    return pooled.contiguous()


def roi_pool(input: Tensor, roi: Tensor, output_size: Size, spatial_scale: float, /) -> Tensor:
    """Max-pool each RoI from `input` [N, C, H, W], to [R, C, *output_size]."""
    pooled = torchvision.ops.roi_pool(input.float(), roi.float(), output_size, spatial_scale)
    return pooled.to(input.dtype)


class ROIAlign(nn.Module):
    """`roi_align` as a module."""

    def __init__(self, output_size: Size, spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class ROIPool(nn.Module):
    """`roi_pool` as a module."""

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)
