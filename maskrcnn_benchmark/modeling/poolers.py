"""Pool each RoI from the pyramid level that suits its size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.pyramid_pooling import pool
from maskrcnn_benchmark.layers.standard import Size, as_pair
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois, box_sides
from maskrcnn_benchmark.utils.fast_path import FastPath

Regions = Rois | Sequence[BoxList]

_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4


class Pooler(FastPath, nn.Module):
    fast_path = True

    def __init__(self, output_size: Size, scales: Sequence[float], sampling_ratio: int) -> None:
        super().__init__()
        self.output_size, self.scales = tuple(as_pair(output_size)), tuple(map(float, scales))
        self.sampling_ratio = sampling_ratio
        self.aligned = False

    def adopt(self, conventions: dict[str, Any]) -> None:
        self.aligned = conventions.get("MODEL.ROI_ALIGN_ALIGNED", self.aligned)

    def convert_to_roi_format(self, boxes: Sequence[BoxList]) -> Tensor:
        """[R, 5]: the image's index, then the corners."""
        rois = Rois.of(boxes)
        return torch.cat([rois.images[:, None].to(rois.boxes), rois.boxes], dim=1)

    def forward(self, x: Sequence[Tensor], boxes: Regions) -> Tensor:
        """[R, C, *output_size]. Contiguous for BoxLists, since old heads call `view` on it."""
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
        return pooled if rois is boxes else pooled.contiguous()

    def levels(self, sides: Tensor) -> Tensor:
        """The level [R] for boxes of widths and heights `sides` [R, 2]."""
        width, height = sides.unbind(1)
        octaves = torch.log2((width * height).sqrt() / _CANONICAL_SIDE + 1e-6)
        level = (_CANONICAL_LEVEL + octaves).floor() + round(math.log2(self.scales[0]))
        return level.nan_to_num().clamp(0, len(self.scales) - 1).long()


def make_pooler(cfg: Config, head: str) -> Pooler:
    """The pooler of `cfg.MODEL[head]`."""
    options = cfg.MODEL[head]
    pooler = Pooler(options.POOLER_RESOLUTION, options.POOLER_SCALES, options.POOLER_SAMPLING_RATIO)
    pooler.aligned = cfg.MODEL.ROI_ALIGN_ALIGNED
    return pooler
