"""The mask head's last layers, loss and predictions. Shapes: R RoIs, M pixels a side."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING, follows_detectron2
from maskrcnn_benchmark.layers.convolution import conv2d, is_plain
from maskrcnn_benchmark.modeling.assignment import masked_mean
from maskrcnn_benchmark.modeling.class_layers import ClassLayers, ClassRows
from maskrcnn_benchmark.modeling.make_layers import (
    conv_unit,
    fan_out_normal,
    initialised,
    section_norm,
)
from maskrcnn_benchmark.modeling.poolers import make_pooler
from maskrcnn_benchmark.modeling.registry import ROI_MASK_FEATURE_EXTRACTORS, ROI_MASK_PREDICTOR
from maskrcnn_benchmark.modeling.roi_heads.box_head import BoxHead
from maskrcnn_benchmark.modeling.roi_heads.extractors import ConvExtractor
from maskrcnn_benchmark.modeling.roi_heads.head import InstanceHead, check_resolution
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois, take
from maskrcnn_benchmark.structures.fields import EXACT, WIDENED
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath


class MaskPredictor(FastPath, nn.Module):
    """A 1x1 convolution to the classes; with a `hidden` width, it follows a 2x enlargement."""

    fast_path = True

    def __init__(self, in_channels: int, hidden: int | None, classes: int) -> None:
        super().__init__()
        self.conv5_mask: nn.ConvTranspose2d | None = None
        if hidden:
            enlarge = nn.ConvTranspose2d(in_channels, hidden, 2, 2)
            self.conv5_mask = initialised(enlarge, fan_out_normal)
        last = nn.Conv2d(hidden or in_channels, classes, 1)
        self.mask_fcn_logits = initialised(last, fan_out_normal)

    def forward(self, x: Tensor) -> Tensor:
        """The logits of all classes, [R, classes, M, M]."""
        return self.mask_fcn_logits(x if self.conv5_mask is None else F.relu(self.conv5_mask(x)))

    def of_classes(self, x: Tensor, labels: Tensor) -> Tensor:
        """What `forward` gives for each RoI's own class, [R, M, M]."""
        count, _, height, width = x.shape
        last = self.mask_fcn_logits
        factor = 1
        if (enlarge := self.conv5_mask) is not None:
            # Its windows do not overlap, so it is a 1x1 convolution to four pixels' channels.
            assert enlarge.bias is not None
            weight = enlarge.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]
            x = conv2d(x, weight, enlarge.bias.repeat(4), relu=True)
            factor = 2
        assert last.bias is not None
        hidden = x.permute(0, 2, 3, 1).reshape(count, height * width * factor**2, last.in_channels)
        rows = last.weight.flatten(1).index_select(0, labels)
        logits = (
            torch.bmm(hidden, rows[:, :, None]) + last.bias.index_select(0, labels)[:, None, None]
        )
        logits = logits.view(count, height, width, factor, factor).transpose(2, 3)
        return logits.reshape(count, height * factor, width * factor)


class _DeepMaskPredictor(MaskPredictor):
    """With convolutions of its own, for features that the box head shares."""

    fast_path = True

    def __init__(self, convs: nn.Sequential, *shape: Any) -> None:
        super().__init__(*shape)
        self.convs = convs

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.convs(x))


def _rows(cfg: Config) -> int:
    return 2 if cfg.MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC else cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES


@ROI_MASK_PREDICTOR.register("MaskRCNNC4Predictor")
def _enlarging(cfg: Config, in_channels: int) -> MaskPredictor:
    options = cfg.MODEL.ROI_MASK_HEAD
    hidden = options.UPSAMPLED_CHANNELS or (in_channels, *options.CONV_LAYERS)[-1]
    return MaskPredictor(in_channels, hidden, _rows(cfg))


@ROI_MASK_PREDICTOR.register("MaskRCNNConvsPredictor")
def _deep(cfg: Config, in_channels: int) -> MaskPredictor:
    options = cfg.MODEL.ROI_MASK_HEAD
    norm = section_norm(cfg, "ROI_MASK_HEAD")
    widths = (in_channels, *options.CONV_LAYERS)
    convs = nn.Sequential()
    for pair in pairwise(widths):
        convs.append(conv_unit(*pair, 3, init=fan_out_normal, norm=norm, relu=True))
    return _DeepMaskPredictor(
        convs, widths[-1], options.UPSAMPLED_CHANNELS or widths[-1], _rows(cfg)
    )


@ROI_MASK_PREDICTOR.register("MaskRCNNConv1x1Predictor")
def _plain(cfg: Config, in_channels: int) -> MaskPredictor:
    return MaskPredictor(in_channels, None, _rows(cfg))


class MaskHead(InstanceHead):
    def __init__(
        self, *args: Any, resolution: int, masker: Masker | None, agnostic: bool, mark: str
    ) -> None:
        """With a `masker`, predictions are pasted into the image.

        `mark` is the field, if any, by which detections ask for another project's pasting.
        """
        super().__init__(*args)
        self.resolution = resolution
        self.masker = masker
        self.agnostic = agnostic
        self.mark = mark

    def adopt(self, conventions: dict[str, Any]) -> None:
        if conventions.get(ORIGINAL_PASTING):
            self.mark = WIDENED

    def class_layers(self) -> ClassLayers:
        return {"predictor.mask_fcn_logits": None if self.agnostic else ClassRows(0)}

    def losses(
        self, features: Sequence[Tensor], box_features: Tensor, samples: Rois, targets: Targets
    ) -> dict[str, Tensor]:
        has_mask = targets.has_mask(samples.images, samples.fields["matched_idxs"])
        wanted = (samples.fields["labels"] > 0) & has_mask
        x, rois = self.extract_wanted(features, box_features, samples, wanted)
        logits = self._logits(x, rois.fields["labels"])
        check_resolution("ROI_MASK_HEAD", self.resolution, logits)
        slots = rois.fields["matched_idxs"]
        goals = targets.draw_masks(rois.images, slots, rois.boxes, self.resolution)
        losses = F.binary_cross_entropy_with_logits(logits, goals, reduction="none")
        return {"loss_mask": masked_mean(losses.mean((1, 2)), rois.valid)}

    def annotate(self, features: Sequence[Tensor], rois: Rois, found: list[BoxList]) -> None:
        """Give the detections the field `mask`, [R, 1, M, M]."""
        masks = self._logits(self.extract(features, rois), rois.fields["labels"]).sigmoid()
        for boxes, (part,) in zip(found, rois.by_image(masks[:, None]), strict=True):
            if self.mark:
                boxes.add_field(self.mark, torch.ones_like(part[:, 0, 0, 0], dtype=torch.bool))
            pasted = self.masker.forward_single_image(part, boxes) if self.masker else part
            boxes.add_field("mask", pasted)

    def _logits(self, x: Tensor, labels: Tensor) -> Tensor:
        labels = torch.ones_like(labels) if self.agnostic else labels
        if isinstance(self.predictor, MaskPredictor) and is_plain(self.predictor, MaskPredictor):
            return self.predictor.of_classes(x, labels).float()
        return take(self.predictor(x), labels[:, None])[:, 0].float()


@ROI_MASK_FEATURE_EXTRACTORS.register("MaskRCNNFPNFeatureExtractor")
def _convolutions(cfg: Config, in_channels: int) -> ConvExtractor:
    options = cfg.MODEL.ROI_MASK_HEAD
    pooler = make_pooler(cfg, "ROI_MASK_HEAD")
    layers = options.CONV_LAYERS, options.DILATION, section_norm(cfg, "ROI_MASK_HEAD")
    return ConvExtractor(pooler, "mask_fcn", in_channels, *layers)


def build_mask_head(cfg: Config, in_channels: int, box: BoxHead) -> MaskHead:
    options = cfg.MODEL.ROI_MASK_HEAD
    extractor = box.feature_extractor
    worst_case = box.rules.sampler.most_positives
    if not options.SHARE_BOX_FEATURE_EXTRACTOR:
        extractor = ROI_MASK_FEATURE_EXTRACTORS[options.FEATURE_EXTRACTOR](cfg, in_channels)
    predictor = ROI_MASK_PREDICTOR[options.PREDICTOR](cfg, extractor.out_channels)
    slots = min(options.SLOTS_PER_IMAGE or worst_case, worst_case)
    masker = Masker(options.POSTPROCESS_MASKS_THRESHOLD) if options.POSTPROCESS_MASKS else None
    as_detectron2 = follows_detectron2(cfg)
    if (as_detectron2 or options.START_AT_CHANCE) and isinstance(predictor, MaskPredictor):
        nn.init.normal_(predictor.mask_fcn_logits.weight, std=0.001)
    mark = EXACT if as_detectron2 else ""
    return MaskHead(
        extractor,
        predictor,
        box,
        slots,
        resolution=options.RESOLUTION,
        masker=masker,
        agnostic=options.CLS_AGNOSTIC,
        mark=WIDENED if options.ORIGINAL_PASTING else mark,
    )
