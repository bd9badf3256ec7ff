"""Operators: each has a native kernel, a plain PyTorch twin, and its autograd rule."""

from torch.nn.functional import interpolate

# Imported for their kernels, so that `operator_status` knows them all.
from maskrcnn_benchmark.layers import (  # noqa: F401
    assignment,
    deformable_attention,
    mask_encoding,
    mask_targets,
    matching,
    rotated_overlap,
)
from maskrcnn_benchmark.layers.deformable import DeformConv, DFConv2d, ModulatedDeformConv
from maskrcnn_benchmark.layers.focal_loss import SigmoidFocalLoss
from maskrcnn_benchmark.layers.nms import nms
from maskrcnn_benchmark.layers.norm import FrozenBatchNorm2d
from maskrcnn_benchmark.layers.standard import (
    BatchNorm2d,
    Conv2d,
    ConvTranspose2d,
    ROIAlign,
    ROIPool,
    roi_align,
    roi_pool,
    smooth_l1_loss,
)

__all__ = [
    "BatchNorm2d",
    "Conv2d",
    "ConvTranspose2d",
    "DFConv2d",
    "DeformConv",
    "FrozenBatchNorm2d",
    "ModulatedDeformConv",
    "ROIAlign",
    "ROIPool",
    "SigmoidFocalLoss",
    "interpolate",
    "nms",
    "roi_align",
    "roi_pool",
    "smooth_l1_loss",
]
