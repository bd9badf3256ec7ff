"""Pool each RoI from the pyramid level that suits its size."""

import math
from collections.abc import Sequence
from typing import Any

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

_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, share: float) -> Tensor:
        ctx.share = share
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.share, None


class Pooler(FastPath, nn.Module):
    fast_path = True

    def __init__(self, output_size: Size, scales: Sequence[float], sampling_ratio: int) -> None:
        super().__init__()
        self.output_size, self.scales = tuple(as_pair(output_size)), tuple(map(float, scales))
        self.sampling_ratio = sampling_ratio
        self.aligned = self.has_own_alignment = False
        self.first_map, self.gradient_share, self.nudge = 0, 1.0, 1e-6

    def adopt(self, conventions: dict[str, Any]) -> None:
        if not self.has_own_alignment:
            self.aligned = conventions.get("MODEL.ROI_ALIGN_ALIGNED", self.aligned)

    def convert_to_roi_format(self, boxes: Sequence[BoxList]) -> Tensor:
        """[R, 5]: the image's index, then the corners."""
        rois = Rois.of(boxes)
        return torch.cat([rois.images[:, None].to(rois.boxes), rois.boxes], dim=1)

    def forward(self, x: Sequence[Tensor], boxes: Regions) -> Tensor:
        """[R, C, *output_size]. Contiguous for BoxLists, since old heads call `view` on it."""
        x = list(x)[self.first_map :] if self.first_map else x
        if len(x) < len(self.scales):
            raise InputError(
                f"POOLER_SCALES names {len(self.scales)} levels, but the backbone has {len(x)}. "
                "Give one scale for each level that is pooled from."
            )
        rois, several = Rois.of(boxes), len(self.scales) > 1
        levels = self.levels(box_sides(rois.boxes.detach(), rois.pixels)) if several else 0
        planes = torch.where(rois.valid, levels * len(x[0]) + rois.images, -1)
        settings = self.scales, self.output_size, self.sampling_ratio, self.aligned
        pooled = pool(x, rois.boxes, planes, *settings)
        if self.gradient_share != 1 and pooled.requires_grad:
            pooled = _ScaledGradient.apply(pooled, self.gradient_share)
        return pooled if rois is boxes else pooled.contiguous()

    def levels(self, sides: Tensor) -> Tensor:
        """The level [R] for boxes of widths and heights `sides` [R, 2]."""
        width, height = sides.unbind(1)
        octaves = torch.log2((width * height).sqrt() / _CANONICAL_SIDE + self.nudge)
        level = (_CANONICAL_LEVEL + octaves).floor() + round(math.log2(self.scales[0]))
        return level.nan_to_num().clamp(0, len(self.scales) - 1).long()


def make_pooler(cfg: Config, head: str) -> Pooler:
    """The pooler of `cfg.MODEL[head]`."""
    options = cfg.MODEL[head]
    pooler = Pooler(options.POOLER_RESOLUTION, options.POOLER_SCALES, options.POOLER_SAMPLING_RATIO)
    kind, pooler.first_map = options.get("POOLER_TYPE"), cfg.MODEL.ROI_HEADS.FIRST_MAP
    pooler.has_own_alignment = bool(kind)
    pooler.aligned = kind == "ROIAlignV2" if kind else cfg.MODEL.ROI_ALIGN_ALIGNED
    pooler.nudge = 1e-8 if follows_detectron2(cfg) else pooler.nudge
    return pooler
