"""Pool each RoI from the pyramid level that suits its size."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.pyramid_pooling import pool
from maskrcnn_benchmark.layers.standard import Size, as_pair
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois, box_sides
from maskrcnn_benchmark.utils.fast_path import FastPath

Regions = Rois | Sequence[BoxList]

_CANONICAL_SIDE = 224
_CANONICAL_LEVEL = 4
"""As in the FPN paper, a box of 224 x 224 pixels is pooled from level 4."""


class _ScaleContext(Protocol):
    factor: float


class _ScaledGradient(torch.autograd.Function):
    """The identity, whose gradient is multiplied by a factor."""

    @staticmethod
    def forward(ctx: _ScaleContext, x: Tensor, factor: float) -> Tensor:
        """Pass `x` on unchanged, and keep the factor for its gradient."""
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: _ScaleContext, gradient: Tensor) -> tuple[Tensor, None]:
        """Multiply the gradient by the factor."""
        return gradient * ctx.factor, None


class Pooler(FastPath, nn.Module):
    """ROIAlign over a pyramid. `scales` are the levels' sizes relative to the image, fine first."""

    fast_path = True

    def __init__(self, output_size: Size, scales: Sequence[float], sampling_ratio: int) -> None:
        super().__init__()
        self.output_size = tuple(as_pair(output_size))
        self.scales = tuple(map(float, scales))
        self.sampling_ratio = sampling_ratio
        self.aligned = False
        self.has_own_alignment = False  # If true, loaded weights do not change `aligned`.
        self.first_map = 0
        self.gradient_scale = 1.0
        self.level_epsilon = 1e-6

    def adopt(self, conventions: Mapping[str, object]) -> None:
        """Align boxes as the loaded weights expect, unless the config chose a POOLER_TYPE."""
        if not self.has_own_alignment:
            self.aligned = bool(conventions.get("MODEL.ROI_ALIGN_ALIGNED", self.aligned))

    def convert_to_roi_format(self, boxes: Sequence[BoxList]) -> Tensor:
        """All images' boxes as one tensor [R, 5]: the image's index, then the corners."""
        rois = Rois.of(boxes)
        return torch.cat([rois.images[:, None].to(rois.boxes), rois.boxes], dim=1)

    def forward(self, x: Sequence[Tensor], boxes: Regions) -> Tensor:
        """Pool each box from the maps `x`, to [R, C, *output_size].

        The result is contiguous for BoxLists, since old heads call `view` on it.
        """
        x = list(x)[self.first_map :] if self.first_map else x
        if len(x) < len(self.scales):
            raise InputError(
                f"POOLER_SCALES names {len(self.scales)} levels, but the backbone has {len(x)}. "
                "Give one scale for each level that is pooled from."
            )
        rois = Rois.of(boxes)
        has_levels = len(self.scales) > 1
        levels = self.levels(box_sides(rois.boxes.detach(), rois.pixels)) if has_levels else 0
        planes = torch.where(rois.valid, levels * len(x[0]) + rois.images, -1)
        pooled = pool(
            x, rois.boxes, planes, self.scales, self.output_size, self.sampling_ratio, self.aligned
        )
        if self.gradient_scale != 1 and pooled.requires_grad:
            pooled = _ScaledGradient.apply(pooled, self.gradient_scale)
        return pooled if rois is boxes else pooled.contiguous()

    def levels(self, sides: Tensor) -> Tensor:
        """The level [R] for boxes of widths and heights `sides` [R, 2]."""
        width, height = sides.unbind(1)
        octaves = torch.log2((width * height).sqrt() / _CANONICAL_SIDE + self.level_epsilon)
        level = (_CANONICAL_LEVEL + octaves).floor() + round(math.log2(self.scales[0]))
        return level.nan_to_num().clamp(0, len(self.scales) - 1).long()


def make_pooler(cfg: Config, head: str) -> Pooler:
    """The pooler of `cfg.MODEL[head]`."""
    options = cfg.MODEL[head]
    pooler = Pooler(options.POOLER_RESOLUTION, options.POOLER_SCALES, options.POOLER_SAMPLING_RATIO)
    kind = options.get("POOLER_TYPE")
    pooler.first_map = cfg.MODEL.ROI_HEADS.FIRST_MAP
    pooler.has_own_alignment = bool(kind)
    pooler.aligned = kind == "ROIAlignV2" if kind else cfg.MODEL.ROI_ALIGN_ALIGNED
    if follows_detectron2(cfg):
        pooler.level_epsilon = 1e-8
    return pooler
