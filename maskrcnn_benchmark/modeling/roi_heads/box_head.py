"""Sampling, losses and decoding of the box head. Shapes: R RoIs, C classes with the background."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.matching import BACKGROUND
from maskrcnn_benchmark.modeling.assignment import Sampler, Thresholds, masked_mean
from maskrcnn_benchmark.modeling.box_coder import BoxCoder, BoxLoss, make_coder
from maskrcnn_benchmark.modeling.class_layers import ClassLayers, ClassRows
from maskrcnn_benchmark.modeling.registry import ROI_BOX_FEATURE_EXTRACTORS, ROI_BOX_PREDICTOR
from maskrcnn_benchmark.modeling.roi_heads import extractors  # noqa: F401  (it registers)
from maskrcnn_benchmark.modeling.roi_heads.head import RoiHead
from maskrcnn_benchmark.modeling.suppression import Suppressor
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.targets import Targets

_ROIS_AT_ONCE = 256


@dataclass(frozen=True)
class BoxRules:
    thresholds: Thresholds
    sampler: Sampler
    coder: BoxCoder
    box_loss: BoxLoss
    class_agnostic: bool
    min_score: float
    min_size: float
    suppressor: Suppressor


class BoxHead(RoiHead):
    def __init__(
        self, feature_extractor: nn.Module, last_layers: nn.Module, padding: str, rules: BoxRules
    ) -> None:
        super().__init__(feature_extractor, last_layers, padding)
        self.rules = rules

    def class_layers(self) -> ClassLayers:
        boxes = None if self.rules.class_agnostic else ClassRows(0, width=4)
        return {"predictor.cls_score": ClassRows(0), "predictor.bbox_pred": boxes}

    def sample(self, proposals: BoxBatch, targets: Targets) -> Rois:
        """RoIs with `labels`, 0 for negatives, and their objects' slots in `matched_idxs`."""
        matches = self.rules.thresholds.match(proposals.boxes, targets)
        index, valid, positive = self.rules.sampler(
            proposals.valid & (matches >= 0), proposals.valid & (matches == BACKGROUND)
        )
        chosen, slots = proposals.take(index), take(matches, index).clamp(min=0).long()
        labels = take(targets.labels, slots) * positive
        fields = {**chosen.fields, "labels": labels, "matched_idxs": slots}
        rois = replace(chosen, valid=valid, fields=fields).flatten()
        return rois if self.keeps_padding(valid.device) else rois.select(rois.valid, None)[0]

    def losses(self, x: Tensor, samples: Rois, targets: Targets) -> dict[str, Tensor]:
        logits, codes = self.predictor(x)
        labels = samples.fields["labels"]
        objects = targets.boxes[samples.images, samples.fields["matched_idxs"]]
        codes = take(codes.unflatten(1, (codes.shape[1] // 4, 4)), self._columns(labels)[:, None])
        box_losses = self.rules.box_loss(codes[:, 0], samples.boxes, objects, labels > 0)
        class_losses = F.cross_entropy(logits.float(), labels, reduction="none")
        return {
            "loss_classifier": masked_mean(class_losses, samples.valid),
            "loss_box_reg": masked_mean(box_losses, samples.valid),
        }

    def candidates(self, features: Sequence[Tensor], proposals: Rois) -> Rois:
        """Every proposal and class that scores enough, before NMS. Only those are decoded."""
        outputs = [self.predictor(self.extract(features, p)) for p in self._parts(proposals)]
        logits, codes = map(torch.cat, zip(*outputs, strict=True))
        scores = logits.float().softmax(1)[:, 1:]
        rows, columns = (scores > self.rules.min_score).nonzero(as_tuple=True)
        found, labels = proposals.take(rows), columns + 1
        codes = codes.unflatten(1, (codes.shape[1] // 4, 4))[rows, self._columns(labels)]
        boxes = self.rules.coder.decode(codes, found.boxes)
        boxes = clip_boxes(boxes, found.sizes[found.images], found.pixels)
        valid = (box_sides(boxes, found.pixels) >= self.rules.min_size).all(1)
        fields = {"scores": scores[rows, columns], "labels": labels}
        return replace(found, boxes=boxes, valid=valid, fields=fields)

    def _parts(self, rois: Rois) -> list[Rois]:
        """On a CPU, a few RoIs at a time need no large blocks, which the system would zero anew."""
        if torch.compiler.is_compiling() or not (self.standard and rois.boxes.is_cpu):
            return [rois]
        return [rois.take(rows) for rows in torch.arange(len(rois.boxes)).split(_ROIS_AT_ONCE)]

    def _columns(self, labels: Tensor) -> Tensor:
        """Which of the predictor's boxes each label reads."""
        return torch.ones_like(labels) if self.rules.class_agnostic else labels


def build_box_head(cfg: Config, in_channels: int) -> BoxHead:
    options, pixels = cfg.MODEL.ROI_HEADS, Pixels(cfg.MODEL.BOX_CONVENTION)
    names = cfg.MODEL.ROI_BOX_HEAD
    extractor = ROI_BOX_FEATURE_EXTRACTORS[names.FEATURE_EXTRACTOR](cfg, in_channels)
    last_layers = ROI_BOX_PREDICTOR[names.PREDICTOR](cfg, extractor.out_channels)
    coder = make_coder(options.BBOX_REG_WEIGHTS, pixels)
    rules = BoxRules(
        Thresholds(options.BG_IOU_THRESHOLD, options.FG_IOU_THRESHOLD, False, pixels),
        Sampler(options.BATCH_SIZE_PER_IMAGE, options.POSITIVE_FRACTION),
        coder,
        BoxLoss.of(names, coder, 1.0),
        cfg.MODEL.CLS_AGNOSTIC_BBOX_REG,
        options.SCORE_THRESH,
        options.MIN_SIZE,
        Suppressor(options.NMS, options.DETECTIONS_PER_IMG),
    )
    return BoxHead(extractor, last_layers, options.PADDING, rules)
