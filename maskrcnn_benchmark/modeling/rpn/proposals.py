"""From scored anchors to proposals, in shapes that do not depend on the scores.

Shapes: N images, L levels, A anchors of a level, K candidates of a level.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.layers.nms import batched_nms
from maskrcnn_benchmark.modeling.box_coder import BoxCoder
from maskrcnn_benchmark.modeling.rpn.anchors import by_anchor
from maskrcnn_benchmark.structures.box_batch import BoxBatch, box_sides, clip_boxes
from maskrcnn_benchmark.structures.targets import Targets


@dataclass(frozen=True)
class ProposalSelector:
    coder: BoxCoder
    before_nms: int
    """Of each level and image."""
    after_nms: int
    """Of each level and image."""
    over_levels: int
    per_batch: bool
    """Whether `over_levels` counts the whole batch rather than each image."""
    nms_threshold: float
    min_size: float

    def __call__(
        self,
        anchors: Sequence[Tensor],
        logits: Sequence[Tensor],
        codes: Sequence[Tensor],
        sizes: Tensor,
    ) -> BoxBatch:
        """Takes the head's maps. The proposals have the field `objectness`."""
        pixels = self.coder.pixels
        lengths: list[Any] = [level.shape[0] for level in anchors]  # symbols, in an export
        count: Any = torch.sym_min(self.before_nms, reduce(torch.sym_max, lengths))
        levels = [_best(*level, count) for level in zip(anchors, logits, codes, strict=True)]
        best = torch.stack(levels, dim=1)  # [N, L, K, 9]
        scores = best[..., 0]
        boxes = self.coder.decode(best[..., 1:5], best[..., 5:])
        boxes = clip_boxes(boxes, sizes[:, None, None], pixels)
        valid = (scores > -torch.inf) & (box_sides(boxes, pixels) >= self.min_size).all(-1)
        if self.nms_threshold > 0:
            settings = self.nms_threshold, pixels.extent, self.after_nms
            valid = batched_nms(boxes.flatten(0, 1), valid.flatten(0, 1), None, *settings)
        valid = valid.reshape(len(sizes), -1)
        # Ranked by logit, which still tells apart what a sigmoid rounds to 1.
        found = BoxBatch(boxes.flatten(1, 2), valid, {"logit": scores.flatten(1)}, sizes, pixels)
        if len(anchors) == 1:
            found = found.best("logit", self.after_nms if self.nms_threshold > 0 else count)
        elif self.per_batch:
            keys = found.fields["logit"].masked_fill(~valid, -torch.inf).flatten()
            top = keys.topk(min(self.over_levels, len(keys)), sorted=False).indices
            chosen = torch.zeros_like(keys, dtype=torch.bool).index_fill(0, top, True)
            found = replace(found, valid=valid & chosen.view_as(valid))
        else:
            found = found.best("logit", self.over_levels)
        return replace(found, fields={"objectness": found.fields["logit"].sigmoid()})


def _best(anchors: Tensor, logits: Tensor, codes: Tensor, count: int) -> Tensor:
    """A level's best anchors [N, count, 9]: logit, code and box. Padding has the logit -inf."""
    scores = by_anchor(logits, 1)[..., 0].float()
    scores, index = scores.topk(torch.sym_min(count, scores.shape[1]))
    per_cell, width = logits.shape[1], logits.shape[3]
    cells, images = index // per_cell, torch.arange(len(index), device=index.device)[:, None]
    codes = codes.unflatten(1, (per_cell, 4))
    chosen = codes[images, index % per_cell, :, cells // width, cells % width].float()
    spare = count - index.shape[1]
    scores = F.pad(scores, (0, spare), value=-torch.inf)
    rest = F.pad(torch.cat([chosen, anchors[index]], dim=2), (0, 0, 0, spare))
    return torch.cat([scores[..., None], rest], dim=2)


def with_truth(proposals: BoxBatch, targets: Targets) -> BoxBatch:
    """Append the objects themselves, so that the heads have positives from the first step."""
    objectness = F.pad(proposals.fields["objectness"], (0, targets.boxes.shape[1]), value=1.0)
    return replace(
        proposals,
        boxes=torch.cat([proposals.boxes, targets.boxes], dim=1),
        valid=torch.cat([proposals.valid, targets.valid], dim=1),
        fields={"objectness": objectness},
    )
