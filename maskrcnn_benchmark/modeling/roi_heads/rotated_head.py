"""The head that turns an upright box into a rotated one. Shapes: R RoIs.

A box is coded as seven numbers, none of which jumps as the box turns or becomes a square:

    0, 1   the offset of its centre from the RoI's, in units of the RoI's longer side
    2      the logarithm of its root area, in the same units
    3, 4   the cosine and sine of twice its angle, times the logarithm of its width over its height
    5, 6   the cosine and sine of four times its angle, which still tell how a square lies
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers.rotated_overlap import rotated_nms
from maskrcnn_benchmark.modeling.assignment import masked_mean
from maskrcnn_benchmark.modeling.make_layers import linear_unit
from maskrcnn_benchmark.modeling.roi_heads.extractors import ConvExtractor
from maskrcnn_benchmark.modeling.roi_heads.head import Host, InstanceHead
from maskrcnn_benchmark.modeling.roi_heads.rotated_refiner import RotatedRefiner
from maskrcnn_benchmark.structures.box_batch import Rois, box_sides
from maskrcnn_benchmark.structures.fields import LABELS, SCORES
from maskrcnn_benchmark.structures.rotated_boxes import corners_of, side_vectors
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath

_CODE_WEIGHTS = (2.0, 2.0, 1.0, 0.5, 0.5, 0.25, 0.25)
"""The weight of each number in the loss, roughly by what an error in it costs in IoU."""
_CONTEXT = 1.2
"""The side of the square that is pooled, over the RoI's longer side. A square keeps angles true."""
_HIDDEN = 256
_TINY = 1e-6


def encode(corners: Tensor, centres: Tensor, units: Tensor) -> Tensor:
    """The codes [R, 7] of boxes [R, 4, 2], for RoIs with `centres` [R, 2] and longer sides [R]."""
    first, second = side_vectors(corners)
    width, height = (side.norm(dim=1).clamp(min=_TINY) for side in (first, second))
    # The sides of a stretched box are not at right angles, so both count towards its direction.
    twice = F.normalize(_doubled(first) - _doubled(second), dim=1)
    offset = (corners.mean(1) - centres) / units[:, None]
    size = ((width * height).sqrt() / units).log()
    elongation = twice * (width / height).log()[:, None]
    return torch.cat([offset, size[:, None], elongation, _doubled(twice)], 1)


def decode(codes: Tensor, centres: Tensor, units: Tensor) -> Tensor:
    """The corners [R, 4, 2] of the boxes that `encode` gives these codes for."""
    offset, size, elongation, fourfold = codes.split([2, 1, 2, 2], 1)
    # The longer a box is, the more its elongation says about its angle.
    fourfold = fourfold + _doubled(elongation)
    angles = torch.atan2(fourfold[:, 1], fourfold[:, 0]) / 4
    twice = torch.stack([(2 * angles).cos(), (2 * angles).sin()], 1)
    log_ratio = (elongation * twice).sum(1, keepdim=True)
    log_sides = (size + torch.cat([log_ratio, -log_ratio], 1) / 2).clamp(max=1)
    return corners_of(centres + offset * units[:, None], log_sides.exp() * units[:, None], angles)


def _doubled(vectors: Tensor) -> Tensor:
    """The `vectors` [R, 2] squared as complex numbers, which doubles their angles."""
    x, y = vectors.unbind(1)
    return torch.stack([x * x - y * y, 2 * x * y], 1)


class RotatedPredictor(FastPath, nn.Module):
    """Codes [R, 7] from pooled maps, and from the shape of the RoI, which tells it from others."""

    fast_path = True

    def __init__(self, pooled_values: int) -> None:
        super().__init__()
        self.from_maps = linear_unit(pooled_values, _HIDDEN)
        self.from_shape = nn.Linear(1, _HIDDEN, bias=False)
        self.norm = nn.LayerNorm(_HIDDEN)
        self.hidden = linear_unit(_HIDDEN, _HIDDEN)
        self.codes = nn.Linear(_HIDDEN, len(_CODE_WEIGHTS))
        nn.init.normal_(self.codes.weight, std=0.001)
        nn.init.zeros_(self.codes.bias)

    def forward(self, x: Tensor, log_aspects: Tensor) -> Tensor:
        pooled = self.norm(self.from_maps(x.flatten(1)))
        hidden = F.relu(pooled + self.from_shape(log_aspects[:, None]))
        return self.codes(F.relu(self.hidden(hidden))).float()


class RotatedHead(InstanceHead):
    """Learns each object's polygon of four corners. `threshold` is the IoU of its suppression."""

    weights: Tensor

    def __init__(
        self, extractor: ConvExtractor, refiner: RotatedRefiner, host: Host, threshold: float
    ) -> None:
        height, width = extractor.pooler.output_size
        predictor = RotatedPredictor(extractor.out_channels * height * width)
        super().__init__(extractor, predictor, host, host.most_positives)
        self.threshold = threshold
        self.refiner = refiner
        self.register_buffer("weights", torch.tensor(_CODE_WEIGHTS), persistent=False)

    def losses(
        self,
        features: Sequence[Tensor],
        box_features: Tensor | None,
        samples: Rois,
        targets: Targets,
    ) -> dict[str, Tensor]:
        """The losses of both stages, for the positive samples whose objects are rotated."""
        has_corners = targets.corners(samples.images, samples.fields["matched_idxs"])[1]
        rois, _ = self.select(samples, (samples.fields[LABELS] > 0) & has_corners)
        corners, _ = targets.corners(rois.images, rois.fields["matched_idxs"])
        codes, centres, units = self._predict(features, rois)
        wanted = torch.where(rois.valid[:, None], encode(corners, centres, units), 0)
        errors = F.smooth_l1_loss(codes, wanted, reduction="none", beta=0.02)
        guesses = decode(codes.detach(), centres, units)
        return {
            "loss_obb": masked_mean((errors * self.weights).sum(1), rois.valid),
            "loss_obb_stage2": self.refiner.loss(features, guesses, corners, rois),
        }

    def detect(self, features: Sequence[Tensor], rois: Rois) -> tuple[Tensor, Tensor]:
        """The corners [R, 4, 2] of detections, and which of them [R] survive rotated NMS."""
        corners = self.refiner(features, decode(*self._predict(features, rois)), rois.images)
        groups = rois.fields[LABELS] * len(rois.sizes) + rois.images
        return corners, rotated_nms(corners, rois.fields[SCORES].float(), groups, self.threshold)

    def _predict(self, features: Sequence[Tensor], rois: Rois) -> tuple[Tensor, Tensor, Tensor]:
        """The codes [R, 7], and the centres [R, 2] and longer sides [R] that they refer to."""
        sides = box_sides(rois.boxes, rois.pixels).clamp(min=1)
        centres = rois.boxes[:, :2] + sides / 2
        units = sides.amax(1)
        reach = units[:, None] * (_CONTEXT / 2)
        squares = replace(rois, boxes=torch.cat([centres - reach, centres + reach], 1))
        codes = self.predictor(self.extract(features, squares), (sides[:, 0] / sides[:, 1]).log())
        return codes, centres, units
