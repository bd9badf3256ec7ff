"""A family of one's own: FCOS (Tian et al., 2019), which has no anchors.

Each cell of each map scores the classes, measures its distances to the four sides of a box, and
says how central it is in that box. Shapes: N images, A cells, G objects, C classes.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.extend import (
    META_ARCHITECTURES,
    ClassRows,
    DetectionNetwork,
    Outputs,
    Targets,
)
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.make_layers import make_conv3x3
from maskrcnn_benchmark.structures.image_list import ImageList

CONFIG_KEYS = {
    "MODEL.FCOS.NUM_CLASSES": 81,  # with the background
    "MODEL.FCOS.NUM_CONVS": 4,
    "MODEL.FCOS.CENTRE_RADIUS": 1.5,  # in strides
}
PRIOR = 0.01
REACH = 8
"""A level learns the objects whose farthest side is from half to all of this many strides away."""


@META_ARCHITECTURES.register("FCOS")
class FCOS(DetectionNetwork):
    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        return Outputs(class_key="MODEL.FCOS.NUM_CLASSES")

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        options = cfg.MODEL.FCOS
        self.backbone = build_backbone(cfg)
        self.strides, self.radius = self.backbone.strides, options.CENTRE_RADIUS
        width = self.backbone.out_channels
        self.class_tower = _tower(width, options.NUM_CONVS)
        self.box_tower = _tower(width, options.NUM_CONVS)
        self.classes = make_conv3x3(width, options.NUM_CLASSES - 1, kaiming_init=False)
        self.geometry = make_conv3x3(width, 5, kaiming_init=False)
        nn.init.constant_(self.classes.bias, math.log(PRIOR / (1 - PRIOR)))

    def class_layers(self) -> dict[str, ClassRows]:
        return {"classes": ClassRows(first_label=1)}

    def losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        features = self.features(images)
        cells = self._cells(features)
        logits, boxes, centre_logits = self._predict(features, cells)
        positive, labels, objects = self._assign(cells, targets)
        goals = F.one_hot(labels, logits.shape[2] + 1)[..., 1:].float()
        centreness = _centreness(_distances(cells, objects)[positive])
        box_losses = generalized_box_iou_loss(boxes[positive], objects[positive])
        centre_loss = F.binary_cross_entropy_with_logits(
            centre_logits[positive], centreness, reduction="sum"
        )
        class_losses = sigmoid_focal_loss(logits, goals)
        if (unlabelled := targets.unlabelled(logits.shape[2])) is not None:
            # The image is no background for the classes that its data set does not label.
            class_losses = class_losses * (positive[..., None] | ~unlabelled[:, None])
        count = positive.sum().clamp(min=1)
        return {
            "loss_class": class_losses.sum() / count,
            "loss_box": (box_losses * centreness).sum() / centreness.sum().clamp(min=1e-6),
            "loss_centreness": centre_loss / count,
        }

    def candidates(self, images: ImageList, features: Sequence[Tensor]):
        logits, boxes, centre_logits = self._predict(features, self._cells(features))
        scores = (logits.sigmoid() * centre_logits.sigmoid()[..., None]).sqrt()
        return self.select(images, boxes, scores)

    def _cells(self, features: Sequence[Tensor]) -> Tensor:
        """[A, 3]: each cell's x, y and stride."""
        cells = []
        for level, stride in zip(features, self.strides, strict=True):
            y, x = (torch.arange(side, device=level.device) + 0.5 for side in level.shape[2:])
            y, x = torch.meshgrid(y, x, indexing="ij")
            cells.append(stride * torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1))
        return torch.cat(cells)

    def _predict(self, features: Sequence[Tensor], cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Class logits [N, A, C], boxes [N, A, 4] and centreness logits [N, A]."""
        logits = _by_cell([self.classes(self.class_tower(level)) for level in features])
        geometry = _by_cell([self.geometry(self.box_tower(level)) for level in features])
        distances = geometry[..., :4].clamp(max=8).exp() * cells[:, 2:] * REACH / 2
        corners = cells[:, :2] - distances[..., :2], cells[:, :2] + distances[..., 2:]
        return logits, torch.cat(corners, 2), geometry[..., 4]

    def _assign(self, cells: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """Which cells [N, A] are positive, with their labels [N, A] and objects [N, A, 4].

        A cell learns the smallest object of its level near whose centre it lies.
        """
        boxes, stride = targets.boxes[:, :, None], cells[:, 2]
        distances = _distances(cells, boxes)  # [N, G, A, 4]
        offset = (cells[:, :2] - (boxes[..., :2] + boxes[..., 2:]) / 2).abs().amax(3)
        reach = distances.amax(3) / stride
        fits = (distances.amin(3) > 0) & (offset < self.radius * stride)
        fits &= (reach > REACH / 2) | (stride == self.strides[0])
        fits &= (reach <= REACH) | (stride == self.strides[-1])
        areas = (boxes[..., 2:] - boxes[..., :2]).prod(3)
        smallest, slots = torch.where(fits & targets.valid[..., None], areas, torch.inf).min(1)
        positive = smallest.isfinite()
        objects = targets.boxes.gather(1, slots[..., None].expand(-1, -1, 4))
        return positive, targets.labels.gather(1, slots) * positive, objects


def _tower(width: int, depth: int) -> nn.Module:
    convs = (make_conv3x3(width, width, use_gn=True, use_relu=True) for _ in range(depth))
    return nn.Sequential(*convs)


def _by_cell(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.flatten(2) for level in maps], 2).transpose(1, 2).float()


def _distances(cells: Tensor, boxes: Tensor) -> Tensor:
    """[..., A, 4]: from each cell to the left, top, right and bottom of `boxes` [..., A, 4]."""
    return torch.cat([cells[:, :2] - boxes[..., :2], boxes[..., 2:] - cells[:, :2]], -1)


def _centreness(distances: Tensor) -> Tensor:
    before, after = distances.chunk(2, -1)
    return (before.minimum(after) / before.maximum(after)).prod(-1).sqrt()
