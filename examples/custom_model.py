"""A backbone of one's own, and a RoI head that predicts how much of its box an object fills."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.extend import BACKBONES, ROI_HEADS, ExtraHead
from maskrcnn_benchmark.modeling.backbone.fpn import FPN, LastLevelMaxPool
from maskrcnn_benchmark.modeling.make_layers import conv_with_kaiming_uniform
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.structures.bounding_box import BoxList

CONFIG_KEYS = {"MODEL.PLAIN.WIDTHS": (16, 32, 64, 96, 128), "MODEL.FILL.LOSS_WEIGHT": 1.0}


@BACKBONES.register("Plain-FPN")
class PlainBackbone(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        widths = cfg.MODEL.PLAIN.WIDTHS
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in pairwise((3, *widths))
        )
        self.out_channels = cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS
        convolution = conv_with_kaiming_uniform()
        self.fpn = FPN(widths[1:], self.out_channels, convolution, LastLevelMaxPool())

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        maps = [x := stage(x) for stage in self.stages]
        return self.fpn(maps[1:])


@ROI_HEADS.register("fill")
class FillHead(ExtraHead):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        self.pooler = Pooler(4, cfg.MODEL.ROI_BOX_HEAD.POOLER_SCALES, 2)
        self.linear = nn.Linear(16 * in_channels, 1)
        self.loss_weight = cfg.MODEL.FILL.LOSS_WEIGHT

    def forward(self, features: list[Tensor], boxes: list[BoxList]) -> Tensor:
        return self.linear(self.pooler(features, boxes).flatten(1))[:, 0].float()

    def losses(
        self, features: list[Tensor], samples: list[BoxList], targets: list[BoxList]
    ) -> dict[str, Tensor]:
        positives = [boxes[boxes.get_field("labels") > 0] for boxes in samples]
        goals = [_fill(t)[p.get_field("matched_idxs")] for t, p in zip(targets, positives)]
        logits = self(features, positives)
        total = F.binary_cross_entropy_with_logits(logits, torch.cat(goals), reduction="sum")
        return {"loss_fill": self.loss_weight * total / max(len(logits), 1)}

    def annotate(self, features: list[Tensor], detections: list[BoxList]) -> None:
        fills = self(features, detections).sigmoid().split([len(found) for found in detections])
        for found, fill in zip(detections, fills):
            found.add_field("fill", fill)


def _fill(target: BoxList) -> Tensor:
    areas = [int(mask.get_mask_tensor().sum()) for mask in target.get_field("masks")]
    return (target.bbox.new_tensor(areas) / target.area().clamp(min=1)).clamp(max=1)
