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
from maskrcnn_benchmark.modeling.suppression import Suppressor, best_pairs
from maskrcnn_benchmark.modeling.unlabelled import cross_entropy, without_loss
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.symbols import shapes_are_fixed

_ROIS_AT_ONCE = 256
_PAIRS_PER_PROPOSAL = 4
"""Where shapes are fixed, the best pairs of proposal and class enter NMS: this many a proposal."""


@dataclass(frozen=True)
class BoxRules:
    """The settings by which a box head samples proposals, learns, and keeps detections."""

    thresholds: Thresholds
    sampler: Sampler
    coder: BoxCoder
    box_loss: BoxLoss
    class_agnostic: bool
    """Whether all classes share one predicted box."""
    min_score: float
    min_size: float
    suppressor: Suppressor
    sigmoid: bool = False
    """Whether each class is scored on its own. The background's logit is then unused."""
    federated_classes: int = 0
    """How many classes a step's federated loss covers. With 0, the loss covers all."""
    federated_power: float = 0.0
    """Absent classes are drawn into the federated loss by this power of their frequency."""


class BoxHead(RoiHead):
    """Classifies each proposal and refines its box."""

    class_images: Tensor | None

    def __init__(
        self, feature_extractor: nn.Module, last_layers: nn.Module, padding: str, rules: BoxRules
    ) -> None:
        super().__init__(feature_extractor, last_layers, padding)
        self.rules = rules
        self.register_buffer("class_images", None, persistent=False)

    def count_classes(self, images: Tensor) -> None:
        """Store the number of training `images` [C] of each label, for the federated loss."""
        self.class_images = images

    def class_layers(self) -> ClassLayers:
        """Which rows of the predictor's layers belong to which class."""
        boxes = None if self.rules.class_agnostic else ClassRows(0, width=4)
        return {"predictor.cls_score": ClassRows(0), "predictor.bbox_pred": boxes}

    def sample(self, proposals: BoxBatch, targets: Targets) -> Rois:
        """Match the proposals to objects, and draw those that the heads train on.

        The RoIs have `labels`, 0 for negatives, and their objects' slots in `matched_idxs`.
        """
        matches = self.rules.thresholds.match(proposals.boxes, targets)
        index, valid, positive = self.rules.sampler(
            proposals.valid & (matches >= 0), proposals.valid & (matches == BACKGROUND)
        )
        chosen = proposals.take(index)
        slots = take(matches, index).clamp(min=0).long()
        labels = take(targets.labels, slots) * positive
        fields = {**chosen.fields, "labels": labels, "matched_idxs": slots}
        rois = replace(chosen, valid=valid, fields=fields).flatten()
        return rois if self.keeps_padding(valid.device) else rois.select(rois.valid, None)[0]

    def losses_and_codes(
        self, features: Sequence[Tensor], x: Tensor, samples: Rois, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The class and box losses, and each sample's box codes [R, 4] for its true class.

        `x` holds the samples' extracted features.
        """
        logits, codes = self.predictor(x)
        labels = samples.fields["labels"]
        objects = targets.boxes[samples.images, samples.fields["matched_idxs"]]
        codes = take(
            codes.unflatten(1, (codes.shape[1] // 4, 4)), self._box_columns(labels)[:, None]
        )
        box_losses = self.rules.box_loss(codes[:, 0], samples.boxes, objects, labels > 0)
        unknown = targets.unlabelled(logits.shape[1], first_label=0)
        if unknown is not None:
            unknown = unknown[samples.images] & (labels == 0)[:, None]
        losses = {
            "loss_classifier": masked_mean(
                self._class_losses(logits.float(), labels, unknown), samples.valid
            ),
            "loss_box_reg": masked_mean(box_losses, samples.valid),
        }
        return losses, codes[:, 0]

    def _class_losses(self, logits: Tensor, labels: Tensor, unknown: Tensor | None) -> Tensor:
        """Each RoI's classification loss [R]: cross-entropy, or a sum of sigmoid losses.

        `unknown` [R, C] marks the classes that a negative may still be of.
        """
        if not self.rules.sigmoid:
            return cross_entropy(logits, labels, unknown)
        logits = without_loss(logits, unknown)
        one_hot = torch.zeros_like(logits).scatter(1, labels[:, None], 1)
        losses = F.binary_cross_entropy_with_logits(logits, one_hot, reduction="none")
        count = self.rules.federated_classes
        power = self.rules.federated_power
        if count:
            present = one_hot.sum(0) > 0
            known = self.class_images if self.class_images is not None else torch.ones_like(present)
            keys = known.float() ** power / -torch.rand_like(known, dtype=torch.float32).log()
            drawn = keys.masked_fill(present, torch.inf).topk(min(count, len(keys))).indices
            losses = losses * present.index_fill(0, drawn, True)
        return losses[:, 1:].sum(1)

    def predict(self, features: Sequence[Tensor], rois: Rois) -> tuple[Tensor, Tensor, Tensor]:
        """Each RoI's scores [R, C - 1], its box codes, and the box [R, 4] that those refer to.

        The codes are [R, 4 C], or [R, 8] if all classes share a box.
        """
        logits, codes = self.predictor(self.extract(features, rois))
        scores = logits.float().sigmoid() if self.rules.sigmoid else logits.float().softmax(1)
        return scores[:, 1:], codes, rois.boxes

    def last_stage(self) -> "BoxHead":
        """The head whose codes `predict` gives."""
        return self

    def candidates(self, features: Sequence[Tensor], proposals: Rois) -> Rois:
        """Every pair of proposal and class that scores enough, decoded to a box, before NMS."""
        outputs = [self.predict(features, part) for part in self._chunks(proposals)]
        scores, codes, sources = map(torch.cat, zip(*outputs, strict=True))
        return self.decoded(proposals, scores, codes, sources)

    def decoded(self, proposals: Rois, scores: Tensor, codes: Tensor, sources: Tensor) -> Rois:
        """The `candidates` among what `predict` gave for the `proposals`, which may be padded."""
        scores = scores.masked_fill(~proposals.valid[:, None], -1)
        if shapes_are_fixed():
            best = best_pairs(scores[None], _PAIRS_PER_PROPOSAL * len(scores))
            rows, columns, _ = (values[0] for values in best)
        else:
            rows, columns = (scores > self.rules.min_score).nonzero(as_tuple=True)
        found = proposals.take(rows)
        labels = columns + 1
        codes = codes.unflatten(1, (codes.shape[1] // 4, 4))[rows, self._box_columns(labels)]
        boxes = self.last_stage().rules.coder.decode(codes, sources[rows])
        boxes = clip_boxes(boxes, found.sizes[found.images], found.pixels)
        valid = (box_sides(boxes, found.pixels) >= self.rules.min_size).all(1)
        fields = {"scores": scores[rows, columns], "labels": labels}
        if shapes_are_fixed():
            valid = valid & (fields["scores"] > self.rules.min_score)
        return replace(found, boxes=boxes, valid=valid, fields=fields)

    def _chunks(self, rois: Rois) -> list[Rois]:
        """Split the RoIs into chunks to predict one after another.

        On a CPU, a few RoIs at a time need no large blocks, which the system would zero anew.
        """
        if torch.compiler.is_compiling() or not (self.has_fast_parts and rois.boxes.is_cpu):
            return [rois]
        return [rois.take(rows) for rows in torch.arange(len(rois.boxes)).split(_ROIS_AT_ONCE)]

    def _box_columns(self, labels: Tensor) -> Tensor:
        """Which of the predictor's boxes each label reads."""
        return torch.ones_like(labels) if self.rules.class_agnostic else labels


def build_box_head(cfg: Config, in_channels: int) -> BoxHead:
    options = cfg.MODEL.ROI_HEADS
    pixels = Pixels(cfg.MODEL.BOX_CONVENTION)
    box_options = cfg.MODEL.ROI_BOX_HEAD
    extractor = ROI_BOX_FEATURE_EXTRACTORS[box_options.FEATURE_EXTRACTOR](cfg, in_channels)
    last_layers = ROI_BOX_PREDICTOR[box_options.PREDICTOR](cfg, extractor.out_channels)
    coder = make_coder(options.BBOX_REG_WEIGHTS, pixels)
    rules = BoxRules(
        thresholds=Thresholds(
            options.BG_IOU_THRESHOLD, options.FG_IOU_THRESHOLD, rescue=False, pixels=pixels
        ),
        sampler=Sampler(options.BATCH_SIZE_PER_IMAGE, options.POSITIVE_FRACTION),
        coder=coder,
        box_loss=BoxLoss.of(box_options, coder, box_options.SMOOTH_L1_BETA),
        class_agnostic=cfg.MODEL.CLS_AGNOSTIC_BBOX_REG,
        min_score=options.SCORE_THRESH,
        min_size=options.MIN_SIZE,
        suppressor=Suppressor(
            options.NMS, options.DETECTIONS_PER_IMG, follows_detectron2(cfg), options.BOX_VOTING
        ),
        sigmoid=box_options.SIGMOID,
        federated_classes=box_options.FEDERATED_CLASSES,
        federated_power=box_options.FEDERATED_POWER,
    )
    return BoxHead(extractor, last_layers, options.PADDING, rules)
