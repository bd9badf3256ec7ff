"""Boxes as offsets from other boxes, and their loss, in at least float32 whatever the precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.box_batch import box_sides


class BoxCoder:
    """Converts between boxes and their codes, which are offsets from source boxes.

    A code is the centre's shift in widths and heights, then the log ratios of the sides, each times
    its weight. `bbox_xform_clip` caps a log ratio in decoding.
    """

    pixels = Pixels.INCLUSIVE

    def __init__(
        self, weights: Sequence[float], bbox_xform_clip: float = math.log(1000 / 16)
    ) -> None:
        self.weights = tuple(weights)
        self.bbox_xform_clip = bbox_xform_clip

    def encode(self, reference_boxes: Tensor, proposals: Tensor) -> Tensor:
        """The codes [..., 4] that turn `proposals` into `reference_boxes`."""
        centre, sides = self._centres_and_sides(proposals)
        target_centre, target_sides = self._centres_and_sides(reference_boxes)
        codes = torch.cat(
            [(target_centre - centre) / sides, torch.log(target_sides / sides)], dim=-1
        )
        return torch.stack([w * c for w, c in zip(self.weights, codes.unbind(-1))], dim=-1)

    def decode(self, rel_codes: Tensor, boxes: Tensor) -> Tensor:
        """Apply `rel_codes` [..., 4k] to `boxes` [..., 4], which gives k boxes for each."""
        codes = rel_codes.to(torch.promote_types(rel_codes.dtype, torch.float32))
        codes = codes.unflatten(-1, (codes.shape[-1] // 4, 4))
        codes = torch.stack([c / w for w, c in zip(self.weights, codes.unbind(-1))], dim=-1)
        centre, sides = self._centres_and_sides(boxes.to(codes.dtype)[..., None, :])
        centre = codes[..., :2] * sides + centre
        half_sides = 0.5 * sides * codes[..., 2:].clamp(max=self.bbox_xform_clip).exp()
        return torch.cat(
            [centre - half_sides, centre + half_sides - self.pixels.extent], dim=-1
        ).flatten(-2)

    def _centres_and_sides(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
        sides = box_sides(boxes, self.pixels)
        return boxes[..., :2] + 0.5 * sides, sides


def make_coder(weights: Sequence[float], pixels: Pixels) -> BoxCoder:
    """A `BoxCoder` that follows the pixel convention `pixels`."""
    coder = BoxCoder(weights)
    coder.pixels = pixels
    return coder


@dataclass(frozen=True)
class BoxLoss:
    """A head's box regression loss. `kind` is its BOX_LOSS: L1, smooth L1 or an IoU loss."""

    coder: BoxCoder
    kind: str
    beta: float
    """The error at which smooth L1 turns from quadratic to linear."""
    weight: float = 1.0

    @staticmethod
    def of(options: Config, coder: BoxCoder, beta: float) -> "BoxLoss":
        """The loss that a head's section of the config asks for."""
        beta = 0.0 if options.BOX_LOSS == "l1" else beta
        return BoxLoss(coder, options.BOX_LOSS, beta, options.BOX_LOSS_WEIGHT)

    def __call__(self, codes: Tensor, sources: Tensor, objects: Tensor, positive: Tensor) -> Tensor:
        """Each positive's loss, and zero for the others.

        `codes` [..., 4] are predicted from the boxes `sources`, and should lead to the boxes
        `objects`.
        """
        if self.kind.endswith("iou"):
            boxes = self.coder.decode(torch.where(positive[..., None], codes, 0), sources)
            losses = 1 - generalised_iou(boxes, objects, self.coder.pixels.extent, self.kind)
        else:
            target_codes = torch.where(positive[..., None], self.coder.encode(objects, sources), 0)
            errors = F.smooth_l1_loss(
                codes.to(target_codes.dtype), target_codes, reduction="none", beta=self.beta
            )
            losses = errors.sum(-1)
        return torch.where(positive, losses * self.weight, 0)


def generalised_iou(first: Tensor, second: Tensor, extent: float, kind: str = "giou") -> Tensor:
    """The GIoU, DIoU or CIoU of boxes [..., 4], pair by pair.

    "giou" is the IoU less the uncovered share of the boxes' hull. "diou" takes off the distance of
    their centres instead, and "ciou" that of their shapes too.
    """

    def area(start: Tensor, end: Tensor) -> Tensor:
        """The area of the boxes with these corners, or 0 where they are inverted."""
        width, height = (end - start + extent).clamp(min=0).unbind(-1)
        return width * height

    (start, end) = first.chunk(2, -1)
    (other_start, other_end) = second.chunk(2, -1)
    shared = area(start.maximum(other_start), end.minimum(other_end))
    hull = area(start.minimum(other_start), end.maximum(other_end)).clamp(min=1e-7)
    union = (area(start, end) + area(other_start, other_end) - shared).clamp(min=1e-7)
    iou = shared / union
    if kind == "giou":
        return iou - (hull - union) / hull
    diagonal = (end.maximum(other_end) - start.minimum(other_start) + extent).square().sum(-1)
    distance = ((start + end - other_start - other_end) / 2).square().sum(-1) / (diagonal + 1e-7)
    if kind == "diou":
        return iou - distance
    sides = torch.stack([end - start, other_end - other_start]).add(extent).clamp(min=1e-7)
    gap = (torch.atan2(*sides.unbind(-1)).diff(dim=0)[0] * 2 / math.pi).square()
    return iou - distance - gap * (gap / (1 - iou + gap + 1e-7)).detach()
