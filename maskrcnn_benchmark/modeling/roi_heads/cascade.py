"""Cascade R-CNN: further box heads, each of which refines the boxes of the one before."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.matching import match_boxes
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.modeling.roi_heads.box_head import BoxHead, build_box_head
from maskrcnn_benchmark.structures.box_batch import Rois, box_sides, clip_boxes
from maskrcnn_benchmark.structures.targets import Targets


class CascadeHead(BoxHead):
    """A box head followed by `later` ones, each trained at a higher IoU.

    It is its own first stage, so that a plain model's weights fit it.
    """

    def __init__(self, first: BoxHead, later: Sequence[BoxHead]) -> None:
        """Chain the box heads, and divide each one's gradient to the maps by the stage count."""
        super().__init__(first.feature_extractor, first.predictor, first.padding, first.rules)
        self.later = cast(Sequence[BoxHead], nn.ModuleList(later))
        for module in self.modules():
            if isinstance(module, Pooler):
                module.gradient_scale = 1 / (1 + len(later))

    def losses_and_codes(
        self, features: Sequence[Tensor], x: Tensor, samples: Rois, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses of all stages, and the first stage's box codes [R, 4]."""
        losses, codes = super().losses_and_codes(features, x, samples, targets)
        stage: BoxHead = self
        stage_codes = codes
        rois = samples
        for number, following in enumerate(self.later, 2):
            rois = _matched(following, _refined(stage, stage_codes, rois), targets)
            stage_features = following.extract(features, rois)
            stage_losses, stage_codes = following.losses_and_codes(
                features, stage_features, rois, targets
            )
            losses |= {f"{name}_stage{number}": loss for name, loss in stage_losses.items()}
            stage = following
        return losses, codes

    def predict(self, features: Sequence[Tensor], rois: Rois) -> tuple[Tensor, Tensor, Tensor]:
        """The mean of the stages' scores, with the last stage's codes and what they refer to."""
        stage: BoxHead = self
        scores, codes, _ = super().predict(features, rois)
        for following in self.later:
            rois = _refined(stage, codes[:, 4:], rois)
            stage_scores, codes, _ = following.predict(features, rois)
            scores = scores + stage_scores
            stage = following
        return scores / (1 + len(self.later)), codes, rois.boxes

    def last_stage(self) -> BoxHead:
        return self.later[-1] if self.later else self


def _refined(stage: BoxHead, codes: Tensor, rois: Rois) -> Rois:
    """The RoIs moved by the `codes` [R, 4] that `stage` predicted, and clipped to their images."""
    boxes = stage.rules.coder.decode(codes.detach(), rois.boxes)
    return replace(rois, boxes=clip_boxes(boxes, rois.sizes[rois.images], rois.pixels))


def _matched(stage: BoxHead, rois: Rois, targets: Targets) -> Rois:
    """The RoIs that have an area, labelled anew at the stage's IoU. None are sampled or added."""
    iou = stage.rules.thresholds.high
    truth = targets.boxes[rois.images]
    counts = targets.counts[rois.images]
    matches = match_boxes(
        rois.boxes[:, None],
        truth,
        counts,
        low=iou,
        high=iou,
        rescue=False,
        extent=rois.pixels.extent,
    )[:, 0]
    valid = rois.valid & (box_sides(rois.boxes, rois.pixels) > 0).all(1)
    slots = matches.clamp(min=0).long()
    labels = torch.where(valid & (matches >= 0), targets.labels[rois.images, slots], 0)
    rois = replace(rois, valid=valid, fields={"labels": labels, "matched_idxs": slots})
    return rois if stage.keeps_padding(valid.device) else rois.select(valid, None)[0]


def build_cascade(cfg: Config, in_channels: int) -> CascadeHead:
    ious = cfg.MODEL.CASCADE.IOUS
    weights = cfg.MODEL.CASCADE.BBOX_REG_WEIGHTS
    widths = [len(row) if isinstance(row, Sequence) else 0 for row in weights]
    if not ious or widths != [4] * len(ious):
        raise InputError(
            f"MODEL.CASCADE.IOUS has {len(ious)} stages, but MODEL.CASCADE.BBOX_REG_WEIGHTS is "
            f"{weights}. Give each stage one IoU and four weights."
        )
    stages = []
    for iou, scales in zip(ious, weights, strict=True):
        of_stage = {
            "MODEL.CLS_AGNOSTIC_BBOX_REG": True,
            "MODEL.ROI_HEADS.FG_IOU_THRESHOLD": iou,
            "MODEL.ROI_HEADS.BG_IOU_THRESHOLD": iou,
            "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": tuple(scales),
        }
        stages.append(build_box_head(cfg.replaced(of_stage), in_channels))
    return CascadeHead(stages[0], stages[1:])
