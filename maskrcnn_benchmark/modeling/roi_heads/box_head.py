"""Sampling, losses and decoding of the box head. Shapes: R RoIs, C classes with the background."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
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
    sigmoid: bool = False
    """Whether each class is scored on its own. The background's logit is then unused."""
    federated: tuple[int, float] = (0, 0.0)
    """The classes in a step's loss, and the power of their frequency by which they are drawn."""


class BoxHead(RoiHead):
    class_images: Tensor | None

    def __init__(
        self, feature_extractor: nn.Module, last_layers: nn.Module, padding: str, rules: BoxRules
    ) -> None:
        super().__init__(feature_extractor, last_layers, padding)
        self.rules = rules
        self.register_buffer("class_images", None, persistent=False)

    def count_classes(self, images: Tensor) -> None:
        """Told the number of training images [C] of each label."""
        self.class_images = images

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

    def learn(
        self, features: Sequence[Tensor], x: Tensor, samples: Rois, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses, and each sample's codes [R, 4] for its own class."""
        logits, codes = self.predictor(x)
        labels = samples.fields["labels"]
        objects = targets.boxes[samples.images, samples.fields["matched_idxs"]]
        codes = take(codes.unflatten(1, (codes.shape[1] // 4, 4)), self._columns(labels)[:, None])
        box_losses = self.rules.box_loss(codes[:, 0], samples.boxes, objects, labels > 0)
        losses = {
            "loss_classifier": masked_mean(
                self._class_losses(logits.float(), labels), samples.valid
            ),
            "loss_box_reg": masked_mean(box_losses, samples.valid),
        }
        return losses, codes[:, 0]

    def _class_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.rules.sigmoid:
            return F.cross_entropy(logits, labels, reduction="none")
        goals = torch.zeros_like(logits).scatter(1, labels[:, None], 1)
        losses = F.binary_cross_entropy_with_logits(logits, goals, reduction="none")
        count, power = self.rules.federated
        if count:
            present = goals.sum(0) > 0
            known = self.class_images if self.class_images is not None else torch.ones_like(present)
            keys = known.float() ** power / -torch.rand_like(known, dtype=torch.float32).log()
            drawn = keys.masked_fill(present, torch.inf).topk(min(count, len(keys))).indices
            losses = losses * present.index_fill(0, drawn, True)
        return losses[:, 1:].sum(1)

    def predict(self, features: Sequence[Tensor], rois: Rois) -> tuple[Tensor, Tensor, Tensor]:
        """Scores [R, C - 1], codes [R, 4 C] or [R, 8], and the boxes [R, 4] that those refer to."""
        logits, codes = self.predictor(self.extract(features, rois))
        scores = logits.float().sigmoid() if self.rules.sigmoid else logits.float().softmax(1)
        return scores[:, 1:], codes, rois.boxes

    def last_stage(self) -> "BoxHead":
        """The head whose codes `predict` gives."""
        return self

    def candidates(self, features: Sequence[Tensor], proposals: Rois) -> Rois:
        """Every proposal and class that scores enough, before NMS. Only those are decoded."""
        outputs = [self.predict(features, part) for part in self._parts(proposals)]
        scores, codes, sources = map(torch.cat, zip(*outputs, strict=True))
        rows, columns = (scores > self.rules.min_score).nonzero(as_tuple=True)
        found, labels = proposals.take(rows), columns + 1
        codes = codes.unflatten(1, (codes.shape[1] // 4, 4))[rows, self._columns(labels)]
        boxes = self.last_stage().rules.coder.decode(codes, sources[rows])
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
        BoxLoss.of(names, coder, names.SMOOTH_L1_BETA),
        cfg.MODEL.CLS_AGNOSTIC_BBOX_REG,
        options.SCORE_THRESH,
        options.MIN_SIZE,
        Suppressor(options.NMS, options.DETECTIONS_PER_IMG, follows_detectron2(cfg)),
        names.SIGMOID,
        (names.FEDERATED_CLASSES, names.FEDERATED_POWER),
    )
    return BoxHead(extractor, last_layers, options.PADDING, rules)
