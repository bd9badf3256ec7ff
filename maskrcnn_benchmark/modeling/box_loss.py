"""How far predicted boxes are from their objects."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.box_coder import BoxCoder


@dataclass(frozen=True)
class BoxLoss:
    coder: BoxCoder
    kind: str
    beta: float
    """The error at which smooth L1 turns from quadratic to linear."""
    weight: float = 1.0

    @staticmethod
    def of(options: Config, coder: BoxCoder, beta: float) -> "BoxLoss":
        """From a head's section of the config."""
        beta = 0.0 if options.BOX_LOSS == "l1" else beta
        return BoxLoss(coder, options.BOX_LOSS, beta, options.BOX_LOSS_WEIGHT)

    def __call__(self, codes: Tensor, sources: Tensor, objects: Tensor, positive: Tensor) -> Tensor:
        """For `codes` [..., 4] of `sources`: each positive's loss, and zero for the others."""
        if self.kind == "giou":
            boxes = self.coder.decode(torch.where(positive[..., None], codes, 0), sources)
            losses = 1 - generalised_iou(boxes, objects, self.coder.pixels.extent)
        else:
            goals = torch.where(positive[..., None], self.coder.encode(objects, sources), 0)
            errors = F.smooth_l1_loss(
                codes.to(goals.dtype), goals, reduction="none", beta=self.beta
            )
            losses = errors.sum(-1)
        return torch.where(positive, losses * self.weight, 0)


def generalised_iou(first: Tensor, second: Tensor, extent: float) -> Tensor:
    """Of boxes [..., 4], pair by pair: the IoU, less the uncovered share of their hull."""

    def area(start: Tensor, end: Tensor) -> Tensor:
        width, height = (end - start + extent).clamp(min=0).unbind(-1)
        return width * height

    (start, end), (other_start, other_end) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(start.maximum(other_start), end.minimum(other_end))
    hull = area(start.minimum(other_start), end.maximum(other_end)).clamp(min=1e-7)
    union = (area(start, end) + area(other_start, other_end) - shared).clamp(min=1e-7)
    return shared / union - (hull - union) / hull
