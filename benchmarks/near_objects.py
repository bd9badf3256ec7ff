"""Add proposals near the objects, which fill an untrained mask head as a trained RPN's do."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import MaskRCNN

from maskrcnn_benchmark.modeling.detector import GeneralizedRCNN
from maskrcnn_benchmark.modeling.rpn.rpn import RPN
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.image_list import ImageList, sizes_of
from maskrcnn_benchmark.structures.targets import Targets

_COUNT = 256
"""How many proposals are added to each image."""
_REACH = 0.25
"""Each side of an object's box moves by at most this share of the box's width or height."""


class _NearObjectsRPN(RPN):
    """An RPN for training that also proposes random objects' boxes, with their sides moved."""

    fast_path = True  # Its shapes stay fixed, so the step can still be captured.

    def forward(
        self, images: ImageList, features: Sequence[Tensor], targets: Sequence[BoxList]
    ) -> tuple[Sequence[BoxList], dict[str, Tensor]]:
        proposals, losses = super().forward(images, features, targets)
        truth = Targets.of(targets)
        sizes = sizes_of(images)
        draws = torch.rand(len(sizes), _COUNT, 5, device=sizes.device)
        slots = (draws[..., 4] * truth.counts[:, None]).long().clamp(max=truth.boxes.shape[1] - 1)
        boxes = take(truth.boxes, slots)
        reach = _REACH * box_sides(boxes, truth.pixels).repeat(1, 1, 2)
        boxes = clip_boxes(boxes + (2 * draws[..., :4] - 1) * reach, sizes[:, None], truth.pixels)
        more = replace(
            proposals,
            boxes=torch.cat([proposals.boxes, boxes], 1),
            valid=torch.cat([proposals.valid, take(truth.valid, slots)], 1),
            fields={"objectness": F.pad(proposals.fields["objectness"], (0, _COUNT), value=1.0)},
        )
        return more, losses


def add_to_ours(model: GeneralizedRCNN) -> None:
    model.rpn.__class__ = _NearObjectsRPN


def add_to_torchvision(model: MaskRCNN) -> None:
    add_truth = model.roi_heads.add_gt_proposals

    def with_near_boxes(boxes: Tensor) -> Tensor:
        chosen = boxes[torch.randint(len(boxes), (_COUNT,))] if len(boxes) else boxes
        reach = _REACH * (chosen[:, 2:] - chosen[:, :2]).repeat(1, 2)
        return torch.cat([boxes, chosen + (2 * torch.rand_like(chosen) - 1) * reach])

    def add_both(proposals: list[Tensor], truth: list[Tensor]) -> list[Tensor]:
        return add_truth(proposals, [with_near_boxes(boxes) for boxes in truth])

    model.roi_heads.add_gt_proposals = add_both
