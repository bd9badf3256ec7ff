"""The functions of the original's compiled extension that scripts call directly."""

import torch
from torch import Tensor

from maskrcnn_benchmark.layers import nms, roi_align

__all__ = ["nms", "roi_align_backward", "roi_align_forward"]


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
) -> Tensor:
    """Pool `rois` [R, 5] from `input` [N, C, H, W], outside autograd."""
    size = pooled_height, pooled_width
    return roi_align(input.detach(), rois.detach(), size, spatial_scale, sampling_ratio)


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    """The gradient of ROIAlign's input [N, C, H, W], from `grad`, that of the pooled features."""
    # Pooling is linear, so its gradient is the same at any input.
    input = grad.new_zeros(batch_size, channels, height, width, requires_grad=True)
    with torch.enable_grad():
        size = pooled_height, pooled_width
        pooled = roi_align(input, rois.detach(), size, spatial_scale, sampling_ratio)
    return torch.autograd.grad(pooled, input, grad)[0].contiguous()
