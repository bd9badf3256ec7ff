"""RetinaNet's head, losses and decoding. Shapes: N images, A anchors, C classes, K candidates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.layers.convolution import ConvSequence, conv_block, is_plain
from maskrcnn_benchmark.layers.focal_loss import focal_loss
from maskrcnn_benchmark.layers.matching import BACKGROUND
from maskrcnn_benchmark.layers.norm import LevelNorms
from maskrcnn_benchmark.modeling.assignment import Thresholds, wants_padding
from maskrcnn_benchmark.modeling.box_coder import BoxCoder, BoxLoss, make_coder
from maskrcnn_benchmark.modeling.class_layers import ClassLayers, ClassRows
from maskrcnn_benchmark.modeling.make_layers import (
    conv_layers,
    conv_unit,
    section_norm,
    small_normal,
)
from maskrcnn_benchmark.modeling.rpn.anchors import AnchorGenerator, by_anchor, chosen_maps
from maskrcnn_benchmark.modeling.rpn.patches import convolve_at
from maskrcnn_benchmark.modeling.suppression import Suppressor, best_pairs, candidates_factor
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.image_list import ImageList, padded_size, sizes_of
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath

Levels = tuple[list[Tensor], list[Tensor], list[Tensor]]
"""Each level's anchors [A, 4], logits [N, A, C] and codes [N, A, 4]."""


class RetinaNetHead(nn.Module):
    def __init__(
        self,
        channels: int,
        anchors: int,
        classes: int,
        depth: int,
        prior: float,
        norm: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.cls_tower, self.bbox_tower = ConvSequence(), ConvSequence()
        for tower in (self.cls_tower, self.bbox_tower) * depth:
            conv, relu = conv_layers(channels, channels, 3, init=small_normal, relu=True)
            tower.extend([conv, norm(channels), relu] if norm else [conv, relu])
        self.has_norms = norm is not None
        self.cls_logits = conv_unit(channels, anchors * classes, 3, init=small_normal)
        self.bbox_pred = conv_unit(channels, anchors * 4, 3, init=small_normal)
        nn.init.constant_(self.cls_logits.get_parameter("bias"), math.log(prior / (1 - prior)))

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's logits [N, anchors * C, H, W] and box codes [N, anchors * 4, H, W]."""
        if not self.has_norms:
            return [self.logits(level) for level in x], [self.codes(level) for level in x]
        logits, codes = [], []
        for number, level in enumerate(x):
            for layer in (*self.cls_tower, *self.bbox_tower):
                if isinstance(layer, LevelNorms):
                    layer.level = number
            logits.append(self.logits(level))
            codes.append(self.codes(level))
        return logits, codes

    def logits(self, level: Tensor) -> Tensor:
        return conv_block(self.cls_tower(level), self.cls_logits)

    def codes(self, level: Tensor) -> Tensor:
        return conv_block(self.bbox_tower(level), self.bbox_pred)

    def wanted_codes(self, level: Tensor, wanted: Tensor) -> Tensor:
        """Codes [N, A, 4] that are right where `wanted` [N, A]: by patches, if those cost less."""
        convs = [*self.bbox_tower[::2], self.bbox_pred]
        by_cell = wanted.unflatten(1, (level.shape[2] * level.shape[3], -1))
        images, cells = by_cell.any(2).nonzero(as_tuple=True)
        patch = sum((2 * depth + 1) ** 2 for depth in range(len(convs)))
        if len(cells) * patch >= len(convs) * by_cell.shape[:2].numel():
            return by_anchor(self.codes(level), 4)
        found = convolve_at([level], images, cells, convs)
        codes = found.new_zeros(*by_cell.shape[:2], found.shape[1])
        return codes.index_put((images, cells), found).view(len(level), -1, 4)


@dataclass(frozen=True)
class RetinaNetRules:
    thresholds: Thresholds
    coder: BoxCoder
    columns: int
    first_label: int
    """The label of the logits' first column."""
    alpha: float
    gamma: float
    box_loss: BoxLoss
    box_divisor: float
    per_image: bool
    """Whether losses are divided by each image's positives rather than the batch's."""
    min_score: float
    before_nms: int
    suppressor: Suppressor
    padding: str
    maps: tuple[int, ...]
    as_detectron2: bool
    """Losses are divided by a moving mean of the positives, and NMS sees unclipped boxes."""


class DenseDetector(FastPath, nn.Module):
    """RetinaNet without its backbone."""

    fast_path = True

    mean_positives: Tensor

    def __init__(self, anchors: AnchorGenerator, head: nn.Module, rules: RetinaNetRules) -> None:
        super().__init__()
        self.anchor_generator, self.head, self.rules = anchors, head, rules
        self.register_buffer("mean_positives", torch.tensor(100.0), persistent=rules.as_detectron2)

    def forward(
        self,
        images: ImageList,
        features: Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> tuple[Sequence[BoxList], dict[str, Tensor]]:
        """The detections or, in training, the losses."""
        if not self.training:
            return self.rules.suppressor(self.candidates(images, features)).boxlists(), {}
        assert targets is not None
        return [], self._losses(images, chosen_maps(features, self.rules.maps), Targets.of(targets))

    def keeps_padding(self, device: torch.device) -> bool:
        """If not, the box tower runs only around positives, which are all that its loss reads."""
        is_sparse = is_plain(self.head, RetinaNetHead) and not self.head.has_norms
        return wants_padding(self.rules.padding, device) or not is_sparse

    def has_fixed_shapes(self, device: torch.device) -> bool:
        return type(self.head) is RetinaNetHead and self.keeps_padding(device)

    def class_layers(self) -> ClassLayers:
        anchors = self.anchor_generator.per_cell
        rows = ClassRows(self.rules.first_label, groups=anchors, background_varies=True)
        return {"head.cls_logits": rows}

    def predict(self, images: ImageList, features: Sequence[Tensor]) -> Levels:
        logits, codes = self.head(features)
        return (
            self.anchor_generator(features, padded_size(images)),
            [by_anchor(level, self.rules.columns) for level in logits],
            [by_anchor(level, 4) for level in codes],
        )

    def _losses(
        self, images: ImageList, features: Sequence[Tensor], truth: Targets
    ) -> dict[str, Tensor]:
        anchors = self.anchor_generator(features, padded_size(images))
        rules, all_anchors, lengths = self.rules, torch.cat(anchors), [len(a) for a in anchors]
        matches = rules.thresholds.match(all_anchors, truth)
        positive, slots = matches >= 0, matches.clamp(min=0).long()
        if self.keeps_padding(positive.device):
            _, logits, codes = self.predict(images, features)
        else:
            head: Any = self.head
            logits = [by_anchor(head.logits(level), rules.columns) for level in features]
            codes = [head.wanted_codes(*pair) for pair in zip(features, positive.split(lengths, 1))]
        columns = take(truth.labels, slots).int() + (1 - rules.first_label)
        labels = torch.where(positive, columns, matches - BACKGROUND)  # -1 where ignored
        pairs = zip(logits, labels.split(lengths, 1), strict=True)
        is_even = rules.as_detectron2 and rules.alpha < 0  # Then both sides count in full.
        alpha = 0.5 if is_even else rules.alpha
        classes = torch.stack([focal_loss(*p, alpha, rules.gamma) for p in pairs]).sum(0)
        classes = 2 * classes if is_even else classes
        objects = take(truth.boxes, slots)
        boxes = rules.box_loss(torch.cat(codes, 1), all_anchors, objects, positive).sum(1)
        counts = positive.sum(1)
        if rules.per_image:
            class_loss = (classes / counts.clamp(min=1)).mean()
            box_loss = (boxes / (counts * rules.box_divisor).clamp(min=1)).mean()
        elif rules.as_detectron2:
            mean = self.mean_positives.lerp(counts.sum().clamp(min=1).float(), 0.1)
            if torch.is_grad_enabled():
                self.mean_positives.copy_(mean)
            class_loss, box_loss = classes.sum() / mean, boxes.sum() / (mean * rules.box_divisor)
        else:
            class_loss = classes.sum() / (counts.sum() + len(counts))
            box_loss = boxes.sum() / (counts.sum() * rules.box_divisor).clamp(min=1)
        return {"loss_retina_cls": class_loss, "loss_retina_reg": box_loss}

    def candidates(self, images: ImageList, features: Sequence[Tensor]) -> Rois:
        """Each level's best pairs of anchor and class that score enough, before NMS."""
        features = chosen_maps(features, self.rules.maps)
        return self.decode(self.predict(images, features), sizes_of(images))

    def decode(self, levels: Levels, sizes: Tensor) -> Rois:
        rules, pixels = self.rules, self.rules.coder.pixels
        most = rules.before_nms * candidates_factor()
        best = []
        for anchors, logits, codes in zip(*levels):
            rows, columns, scores = best_pairs(logits, most)  # each [N, K]
            best.append((anchors[rows], scores, take(codes, rows), columns))
        chosen, scores, offsets, columns = (torch.cat(parts, 1) for parts in zip(*best))
        boxes = rules.coder.decode(offsets, chosen)
        boxes = boxes if rules.as_detectron2 else clip_boxes(boxes, sizes[:, None], pixels)
        fields = {"scores": scores.sigmoid(), "labels": columns + rules.first_label}
        valid = (fields["scores"] > rules.min_score) & (box_sides(boxes, pixels) >= 0).all(-1)
        found = BoxBatch(boxes, valid, fields, sizes, pixels).flatten()
        return found.select(found.valid, None)[0]


def build_retinanet(cfg: Config, in_channels: int) -> DenseDetector:
    options, pixels = cfg.MODEL.RETINANET, Pixels(cfg.MODEL.BOX_CONVENTION)
    steps = options.SCALES_PER_OCTAVE
    factors = [options.OCTAVE ** (step / steps) for step in range(steps)]
    sizes = [np.outer(level, factors) for level in options.ANCHOR_SIZES]
    shapes = sizes, options.ASPECT_RATIOS, options.ANCHOR_STRIDES
    anchors = AnchorGenerator(*shapes, cfg.MODEL.ANCHOR_STYLE, pixels, cfg.MODEL.ANCHOR_OFFSET)
    first_label = 0 if options.BACKGROUND_CHANNEL else 1
    coder = make_coder(options.BBOX_REG_WEIGHTS, pixels)
    rules = RetinaNetRules(
        Thresholds(options.BG_IOU_THRESHOLD, options.FG_IOU_THRESHOLD, True, pixels),
        coder,
        options.NUM_CLASSES - first_label,
        first_label,
        options.LOSS_ALPHA,
        options.LOSS_GAMMA,
        BoxLoss.of(options, coder, options.BBOX_REG_BETA),
        options.BBOX_REG_WEIGHT,
        options.LOSS_PER_IMAGE,
        options.INFERENCE_TH,
        options.PRE_NMS_TOP_N,
        Suppressor(options.NMS_TH, cfg.TEST.DETECTIONS_PER_IMG, follows_detectron2(cfg)),
        cfg.MODEL.ROI_HEADS.PADDING,
        cfg.MODEL.RPN.MAPS,
        follows_detectron2(cfg),
    )
    norm: Any = section_norm(cfg, "RETINANET")
    if options.NORM in ("BN", "SyncBN"):
        norm = partial(LevelNorms, norm, levels=len(sizes))
    layout = anchors.per_cell, rules.columns, options.NUM_CONVS, options.PRIOR_PROB
    return DenseDetector(anchors, RetinaNetHead(in_channels, *layout, norm), rules)
