"""The poolers of a traced model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.export import operators
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.structures.box_batch import box_sides
from maskrcnn_benchmark.structures.pixels import Pixels


class TracedPooler(nn.Module):
    """What `pooler` gives for one image's boxes [R, 4], by one RoiAlign for each level."""

    def __init__(self, pooler: Pooler, pixels: Pixels) -> None:
        super().__init__()
        self.pooler, self.pixels = pooler, pixels

    def forward(self, x: Sequence[Tensor], boxes: Tensor) -> Tensor:
        pooler = self.pooler
        settings = pooler.output_size, pooler.sampling_ratio, pooler.aligned
        if len(pooler.scales) == 1:
            return operators.roi_align(x[0], boxes, pooler.scales[0], *settings)
        levels = pooler.levels(box_sides(boxes, self.pixels))
        members = [(levels == level).nonzero()[:, 0] for level in range(len(pooler.scales))]
        pooled = [
            operators.roi_align(level, boxes[rows], scale, *settings)
            for level, rows, scale in zip(x, members, pooler.scales)
        ]
        return torch.cat(pooled)[torch.cat(members).argsort()]
