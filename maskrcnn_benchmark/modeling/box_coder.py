"""Boxes as offsets from other boxes, in at least float32 whatever the network's precision."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from maskrcnn_benchmark.structures.box_batch import box_sides
from maskrcnn_benchmark.structures.pixels import Pixels


class BoxCoder:
    """Codes are centre shifts in widths, then log size ratios, each times its weight."""

    pixels = Pixels.INCLUSIVE

    def __init__(
        self, weights: Sequence[float], bbox_xform_clip: float = math.log(1000 / 16)
    ) -> None:
        self.weights, self.bbox_xform_clip = tuple(weights), bbox_xform_clip

    def encode(self, reference_boxes: Tensor, proposals: Tensor) -> Tensor:
        """The codes [..., 4] that turn `proposals` into `reference_boxes`."""
        (centre, sides), (goal, goal_sides) = map(self._centred, (proposals, reference_boxes))
        codes = torch.cat([(goal - centre) / sides, torch.log(goal_sides / sides)], dim=-1)
        return torch.stack([w * c for w, c in zip(self.weights, codes.unbind(-1))], dim=-1)

    def decode(self, rel_codes: Tensor, boxes: Tensor) -> Tensor:
        """Apply `rel_codes` [..., 4k] to `boxes` [..., 4], which gives k boxes for each."""
        codes = rel_codes.to(torch.promote_types(rel_codes.dtype, torch.float32))
        codes = codes.unflatten(-1, (codes.shape[-1] // 4, 4))
        codes = torch.stack([c / w for w, c in zip(self.weights, codes.unbind(-1))], dim=-1)
        centre, sides = self._centred(boxes.to(codes.dtype)[..., None, :])
        centre = codes[..., :2] * sides + centre
        reach = 0.5 * sides * codes[..., 2:].clamp(max=self.bbox_xform_clip).exp()
        return torch.cat([centre - reach, centre + reach - self.pixels.extent], dim=-1).flatten(-2)

    def _centred(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
        sides = box_sides(boxes, self.pixels)
        return boxes[..., :2] + 0.5 * sides, sides


def make_coder(weights: Sequence[float], pixels: Pixels) -> BoxCoder:
    coder = BoxCoder(weights)
    coder.pixels = pixels
    return coder
