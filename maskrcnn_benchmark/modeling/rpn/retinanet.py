"""RetinaNet's head, losses and decoding. Shapes: N images, A anchors, C classes, K candidates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.layers import native
from maskrcnn_benchmark.layers.convolution import (
    ConvSequence,
    conv2d,
    conv_block,
    is_fusable,
    is_plain,
)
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
from maskrcnn_benchmark.modeling.unlabelled import without_loss
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.image_list import ImageList, padded_size, sizes_of
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath

Levels = tuple[list[Tensor], list[Tensor], list[Tensor]]
"""Each level's anchors [A, 4], logits [N, A, C] and codes [N, A, 4]."""


class RetinaNetHead(nn.Module):
    """Two towers of `depth` convolutions, shared by all levels: one scores, one places boxes.

    `anchors` is their number in a cell, and `prior` the probability that every class starts at.
    """

    def __init__(
        self,
        channels: int,
        anchors: int,
        classes: int,
        depth: int,
        prior: float,
        norm: Callable[[int], nn.Module] | None = None,
    ) -> None:
        """Build the class and box towers, with a class bias that starts every score at `prior`."""
        super().__init__()
        self.cls_tower = ConvSequence()
        self.bbox_tower = ConvSequence()
        for _ in range(depth):
            for tower in (self.cls_tower, self.bbox_tower):
                conv, relu = conv_layers(channels, channels, 3, init=small_normal, relu=True)
                tower.extend([conv, norm(channels), relu] if norm else [conv, relu])
        self.has_norms = norm is not None
        self.cls_logits = conv_unit(channels, anchors * classes, 3, init=small_normal)
        self.bbox_pred = conv_unit(channels, anchors * 4, 3, init=small_normal)
        nn.init.constant_(self.cls_logits.get_parameter("bias"), math.log(prior / (1 - prior)))

    def forward(
        self, x: Sequence[Tensor], biased: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's logits [N, anchors * C, H, W] and box codes [N, anchors * 4, H, W].

        Unless `biased`, the logits lack the bias of their last layer.
        """
        if not self.has_norms:
            return [self.logits(level, biased) for level in x], [self.codes(level) for level in x]
        logits = []
        codes = []
        for number, level in enumerate(x):
            for layer in (*self.cls_tower, *self.bbox_tower):
                if isinstance(layer, LevelNorms):
                    layer.level = number
            logits.append(self.logits(level, biased))
            codes.append(self.codes(level))
        return logits, codes

    def logits(self, level: Tensor, biased: bool = True) -> Tensor:
        """The class logits [N, anchors * C, H, W] of one feature map."""
        hidden = self.cls_tower(level)
        if biased:
            return conv_block(hidden, self.cls_logits)
        last = cast(nn.Conv2d, self.cls_logits)
        padding = cast("tuple[int, ...]", last.padding)
        return conv2d(hidden, last.weight, None, last.stride, padding, last.dilation, last.groups)

    def codes(self, level: Tensor) -> Tensor:
        """The box codes [N, anchors * 4, H, W] of one feature map."""
        return conv_block(self.bbox_tower(level), self.bbox_pred)

    def wanted_codes(self, level: Tensor, wanted: Tensor) -> Tensor:
        """One map's box codes [N, A, 4], which are right only where `wanted` [N, A] is true.

        The tower runs on patches around those anchors, if that costs less than the whole map.
        """
        convs = cast("list[nn.Conv2d]", [*self.bbox_tower[::2], self.bbox_pred])
        by_cell = wanted.unflatten(1, (level.shape[2] * level.shape[3], -1))
        images, cells = by_cell.any(2).nonzero(as_tuple=True)
        cells_per_patch = sum((2 * depth + 1) ** 2 for depth in range(len(convs)))
        if len(cells) * cells_per_patch >= len(convs) * by_cell.shape[:2].numel():
            return by_anchor(self.codes(level), 4)
        found = convolve_at([level], images, cells, convs)
        codes = found.new_zeros(*by_cell.shape[:2], found.shape[1])
        return codes.index_put((images, cells), found).view(len(level), -1, 4)


@dataclass(frozen=True)
class RetinaNetRules:
    """The settings of RetinaNet's losses and of its decoding."""

    thresholds: Thresholds
    coder: BoxCoder
    columns: int
    """How many logits each anchor has."""
    first_label: int
    """The label of the logits' first column."""
    alpha: float
    gamma: float
    box_loss: BoxLoss
    box_divisor: float
    """The box loss is divided by this times the number of positives."""
    per_image: bool
    """Whether losses are divided by each image's positives rather than the batch's."""
    min_score: float
    before_nms: int
    """How many candidates enter NMS, for each pyramid level of each image."""
    suppressor: Suppressor
    padding: str
    """The value of MODEL.ROI_HEADS.PADDING."""
    maps: tuple[int, ...]
    """The indices of the feature maps that the head reads. Empty means all."""
    as_detectron2: bool
    """Losses are divided by a moving mean of the positives, and NMS sees unclipped boxes."""


class DenseDetector(FastPath, nn.Module):
    """RetinaNet without its backbone."""

    fast_path = True

    mean_positives: Tensor

    def __init__(self, anchors: AnchorGenerator, head: nn.Module, rules: RetinaNetRules) -> None:
        super().__init__()
        self.anchor_generator = anchors
        self.head = head
        self.rules = rules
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
        """Whether training on `device` runs the box tower at every anchor, in fixed shapes.

        If not, it runs only around positives, which are all that its loss reads.
        """
        is_sparse = is_plain(self.head, RetinaNetHead) and not self.head.has_norms
        return wants_padding(self.rules.padding, device) or not is_sparse

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether a training step's shapes are independent of the data, so it can be captured."""
        return type(self.head) is RetinaNetHead and self.keeps_padding(device)

    def class_layers(self) -> ClassLayers:
        """Which rows of the classification layer belong to which class."""
        anchors = self.anchor_generator.per_cell
        rows = ClassRows(self.rules.first_label, groups=anchors, background_varies=True)
        return {"head.cls_logits": rows}

    def predict(self, images: ImageList, features: Sequence[Tensor]) -> Levels:
        """Run the head, and give each level's anchors, logits and box codes."""
        logits, codes = self.head(features)
        return (
            self.anchor_generator(features, padded_size(images)),
            [by_anchor(level, self.rules.columns) for level in logits],
            [by_anchor(level, 4) for level in codes],
        )

    def _bias_for_the_loss(self, level: Tensor) -> Tensor | None:
        """The logits' bias [anchors, C], if the focal loss is to add it in place of the head.

        On a GPU that spares a pass over the logits. It needs that no user's code sees them.
        """
        if not (native.takes_gpu_routes(level) and self.keeps_padding(level.device)):
            return None
        if type(self) is not DenseDetector or not is_plain(self.head, RetinaNetHead):
            return None
        last = cast(nn.Conv2d, self.head.cls_logits)
        if not is_fusable(last) or last.bias is None:
            return None
        return last.bias.view(-1, self.rules.columns)

    def _losses(
        self, images: ImageList, features: Sequence[Tensor], truth: Targets
    ) -> dict[str, Tensor]:
        """The focal loss of all anchors, and the box loss of the positive ones."""
        anchors = self.anchor_generator(features, padded_size(images))
        rules = self.rules
        all_anchors = torch.cat(anchors)
        lengths = [len(a) for a in anchors]
        matches = rules.thresholds.match(all_anchors, truth)
        positive = matches >= 0
        slots = matches.clamp(min=0).long()
        bias = self._bias_for_the_loss(features[0])
        if bias is not None:
            logits, codes = self.head(features, biased=False)
            logits = [by_anchor(level, rules.columns) for level in logits]
            codes = [by_anchor(level, 4) for level in codes]
        elif self.keeps_padding(positive.device):
            _, logits, codes = self.predict(images, features)
        else:
            head = self.head
            assert isinstance(head, RetinaNetHead)
            logits = [by_anchor(head.logits(level), rules.columns) for level in features]
            codes = [
                head.wanted_codes(level, wanted)
                for level, wanted in zip(features, positive.split(lengths, 1))
            ]
        if (unlabelled := truth.unlabelled(rules.columns, rules.first_label)) is not None:
            logits = [
                without_loss(level, unlabelled[:, None] & ~is_object[..., None])
                for level, is_object in zip(logits, positive.split(lengths, 1), strict=True)
            ]
        columns = take(truth.labels, slots).int() + (1 - rules.first_label)
        labels = torch.where(positive, columns, matches - BACKGROUND)  # -1 where ignored
        pairs = zip(logits, labels.split(lengths, 1), strict=True)
        # To detectron2, a negative alpha means that positives and negatives both count in full.
        is_unweighted = rules.as_detectron2 and rules.alpha < 0
        alpha = 0.5 if is_unweighted else rules.alpha
        classes = torch.stack(
            [focal_loss(level, wanted, alpha, rules.gamma, bias) for level, wanted in pairs]
        ).sum(0)
        classes = 2 * classes if is_unweighted else classes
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
            class_loss = classes.sum() / mean
            box_loss = boxes.sum() / (mean * rules.box_divisor)
        else:
            class_loss = classes.sum() / (counts.sum() + len(counts))
            box_loss = boxes.sum() / (counts.sum() * rules.box_divisor).clamp(min=1)
        return {"loss_retina_cls": class_loss, "loss_retina_reg": box_loss}

    def candidates(self, images: ImageList, features: Sequence[Tensor]) -> Rois:
        """Each level's best pairs of anchor and class that score enough, before NMS."""
        features = chosen_maps(features, self.rules.maps)
        return self.decode(self.predict(images, features), sizes_of(images))

    def decode(self, levels: Levels, sizes: Tensor) -> Rois:
        """Turn each level's best pairs of anchor and class into boxes with `scores` and `labels`.

        `sizes` [N, 2] are the images' heights and widths. Boxes that score too little are dropped.
        """
        rules = self.rules
        pixels = self.rules.coder.pixels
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
    options = cfg.MODEL.RETINANET
    pixels = Pixels(cfg.MODEL.BOX_CONVENTION)
    steps = options.SCALES_PER_OCTAVE
    factors = [options.OCTAVE ** (step / steps) for step in range(steps)]
    sizes = [np.outer(level, factors) for level in options.ANCHOR_SIZES]
    anchors = AnchorGenerator(
        sizes=sizes,
        ratios=options.ASPECT_RATIOS,
        strides=options.ANCHOR_STRIDES,
        style=cfg.MODEL.ANCHOR_STYLE,
        pixels=pixels,
        offset=cfg.MODEL.ANCHOR_OFFSET,
    )
    first_label = 0 if options.BACKGROUND_CHANNEL else 1
    coder = make_coder(options.BBOX_REG_WEIGHTS, pixels)
    rules = RetinaNetRules(
        thresholds=Thresholds(
            options.BG_IOU_THRESHOLD, options.FG_IOU_THRESHOLD, rescue=True, pixels=pixels
        ),
        coder=coder,
        columns=options.NUM_CLASSES - first_label,
        first_label=first_label,
        alpha=options.LOSS_ALPHA,
        gamma=options.LOSS_GAMMA,
        box_loss=BoxLoss.of(options, coder, options.BBOX_REG_BETA),
        box_divisor=options.BBOX_REG_WEIGHT,
        per_image=options.LOSS_PER_IMAGE,
        min_score=options.INFERENCE_TH,
        before_nms=options.PRE_NMS_TOP_N,
        suppressor=Suppressor(options.NMS_TH, cfg.TEST.DETECTIONS_PER_IMG, follows_detectron2(cfg)),
        padding=cfg.MODEL.ROI_HEADS.PADDING,
        maps=cfg.MODEL.RPN.MAPS,
        as_detectron2=follows_detectron2(cfg),
    )
    norm = section_norm(cfg, "RETINANET")
    tower_norm: Callable[[int], nn.Module] | None = norm
    if norm is not None and options.NORM in ("BN", "SyncBN"):
        tower_norm = partial(LevelNorms, norm, levels=len(sizes))
    head = RetinaNetHead(
        in_channels,
        anchors=anchors.per_cell,
        classes=rules.columns,
        depth=options.NUM_CONVS,
        prior=options.PRIOR_PROB,
        norm=tower_norm,
    )
    return DenseDetector(anchors, head, rules)
