"""The mask head's last layers, loss and predictions. Shapes: R RoIs, M pixels a side."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import cast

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
from maskrcnn_benchmark.modeling.roi_heads.extractors import ConvExtractor
from maskrcnn_benchmark.modeling.roi_heads.head import Host, InstanceHead, check_resolution
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.modeling.roi_heads.mask_head.refiner import MaskRefiner
from maskrcnn_benchmark.modeling.roi_heads.used_slots import on_used_slots
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois, take
from maskrcnn_benchmark.structures.fields import EXACT, REFINED, WIDENED
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath


class MaskPredictor(FastPath, nn.Module):
    """The mask head's last layers: a 1x1 convolution to a mask for each class.

    With a `hidden` width, a transposed convolution first doubles the resolution.
    """

    fast_path = True

    def __init__(self, in_channels: int, hidden: int | None, classes: int) -> None:
        """Build the 1x1 mask layer, after a 2x upsampling layer if `hidden` is given."""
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


class _ConvsMaskPredictor(MaskPredictor):
    """A `MaskPredictor` that runs `convs` first, for features that the box head shares."""

    fast_path = True

    def __init__(self, convs: nn.Sequential, in_channels: int, hidden: int, classes: int) -> None:
        super().__init__(in_channels, hidden, classes)
        self.convs = convs

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolutions, then predict the mask logits."""
        return super().forward(self.convs(x))


def _mask_channels(cfg: Config) -> int:
    """How many masks the predictor gives for each RoI, the background's included."""
    return 2 if cfg.MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC else cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES


@ROI_MASK_PREDICTOR.register("MaskRCNNC4Predictor")
def _build_upsampling_predictor(cfg: Config, in_channels: int) -> MaskPredictor:
    options = cfg.MODEL.ROI_MASK_HEAD
    hidden = options.UPSAMPLED_CHANNELS or (in_channels, *options.CONV_LAYERS)[-1]
    return MaskPredictor(in_channels, hidden, _mask_channels(cfg))


@ROI_MASK_PREDICTOR.register("MaskRCNNConvsPredictor")
def _build_convs_predictor(cfg: Config, in_channels: int) -> MaskPredictor:
    options = cfg.MODEL.ROI_MASK_HEAD
    norm = section_norm(cfg, "ROI_MASK_HEAD")
    widths = (in_channels, *options.CONV_LAYERS)
    convs = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        convs.append(conv_unit(inputs, outputs, 3, init=fan_out_normal, norm=norm, relu=True))
    return _ConvsMaskPredictor(
        convs, widths[-1], options.UPSAMPLED_CHANNELS or widths[-1], _mask_channels(cfg)
    )


@ROI_MASK_PREDICTOR.register("MaskRCNNConv1x1Predictor")
def _build_1x1_predictor(cfg: Config, in_channels: int) -> MaskPredictor:
    return MaskPredictor(in_channels, None, _mask_channels(cfg))


class MaskHead(InstanceHead):
    """Predicts a mask of `resolution` cells a side within each detection's box.

    With a `masker`, predictions are pasted into the image. With `agnostic`, all classes share one
    mask. `pasting_field` is the field, if any, by which detections ask for another project's
    pasting. A `refiner` makes the masks finer than `resolution`. With a `sample_size`, a batch
    trains on no more RoIs than that many an image.
    """

    def __init__(
        self,
        extractor: nn.Module,
        predictor: nn.Module,
        host: Host,
        slots: int,
        *,
        resolution: int,
        masker: Masker | None,
        agnostic: bool,
        pasting_field: str,
        refiner: MaskRefiner | None,
        sample_size: int,
    ) -> None:
        super().__init__(extractor, predictor, host, slots)
        self.resolution = resolution
        self.masker = masker
        self.agnostic = agnostic
        self.pasting_field = pasting_field
        self.refiner = refiner
        self.sample_size = sample_size

    def adopt(self, conventions: Mapping[str, object]) -> None:
        """Paste masks by the original's rule, if the loaded weights expect that."""
        if conventions.get(ORIGINAL_PASTING):
            self.pasting_field = WIDENED

    def class_layers(self) -> ClassLayers:
        """Which rows of the predictor's last layer belong to which class."""
        return {"predictor.mask_fcn_logits": None if self.agnostic else ClassRows(0)}

    def losses(
        self,
        features: Sequence[Tensor],
        box_features: Tensor | None,
        samples: Rois,
        targets: Targets,
    ) -> dict[str, Tensor]:
        """The mean binary cross-entropy of the masks of positive samples whose objects have one."""
        has_mask = targets.has_mask(samples.images, samples.fields["matched_idxs"])
        selected = (samples.fields["labels"] > 0) & has_mask
        if self.sample_size:  # Each image's positives are in a random order.
            _, rows = samples.select(selected, self.sample_size * len(targets))
            selected = selected & torch.zeros_like(selected).index_fill(0, rows, True)
        x, rois = self.extract_selected(features, box_features, samples, selected)
        logits = on_used_slots(self.logits, self.predictor, rois.valid, x, rois.fields["labels"])
        check_resolution("ROI_MASK_HEAD", self.resolution, logits)
        slots = rois.fields["matched_idxs"]
        target_masks = targets.draw_masks(rois.images, slots, rois.boxes, self.resolution)
        losses = F.binary_cross_entropy_with_logits(logits, target_masks, reduction="none")
        named = {"loss_mask": masked_mean(losses.mean((1, 2)), rois.valid)}
        if self.refiner is not None:
            named["loss_outline"] = self.refiner.loss(features, x, logits, rois, targets)
        return named

    def annotate_all(self, features: Sequence[Tensor], rois: Rois, found: list[BoxList]) -> None:
        """Give the detections the field `mask`, [R, 1, M, M]."""
        x = self.extract(features, rois)
        logits = self.logits(x, rois.fields["labels"])
        flags = [self.pasting_field] if self.pasting_field else []
        if self.refiner is not None:
            logits = self.refiner(features, x, logits, rois)
            flags.append(REFINED)
        for boxes, (part,) in zip(found, rois.by_image(logits.sigmoid()[:, None]), strict=True):
            for flag in flags:
                boxes.add_field(flag, torch.ones_like(part[:, 0, 0, 0], dtype=torch.bool))
            pasted = self.masker.forward_single_image(part, boxes) if self.masker else part
            boxes.add_field("mask", pasted)

    def logits(self, x: Tensor, labels: Tensor) -> Tensor:
        """Each RoI's mask logits [R, M, M] for its own label, from its features `x`."""
        labels = torch.ones_like(labels) if self.agnostic else labels
        if isinstance(self.predictor, MaskPredictor) and is_plain(self.predictor, MaskPredictor):
            return self.predictor.of_classes(x, labels).float()
        return take(self.predictor(x), labels[:, None])[:, 0].float()


@ROI_MASK_FEATURE_EXTRACTORS.register("MaskRCNNFPNFeatureExtractor")
def _build_mask_extractor(cfg: Config, in_channels: int) -> ConvExtractor:
    options = cfg.MODEL.ROI_MASK_HEAD
    pooler = make_pooler(cfg, "ROI_MASK_HEAD")
    norm = section_norm(cfg, "ROI_MASK_HEAD")
    return ConvExtractor(
        pooler, "mask_fcn", in_channels, options.CONV_LAYERS, options.DILATION, norm
    )


def build_mask_head(cfg: Config, in_channels: int, host: Host) -> MaskHead:
    options = cfg.MODEL.ROI_MASK_HEAD
    extractor = host.extractor
    worst_case = min(options.BATCH_SIZE_PER_IMAGE or host.most_positives, host.most_positives)
    if extractor is None or not options.SHARE_BOX_FEATURE_EXTRACTOR:
        extractor = ROI_MASK_FEATURE_EXTRACTORS[options.FEATURE_EXTRACTOR](cfg, in_channels)
    predictor = ROI_MASK_PREDICTOR[options.PREDICTOR](cfg, extractor.out_channels)
    slots = min(options.SLOTS_PER_IMAGE or worst_case, worst_case)
    masker = Masker(options.POSTPROCESS_MASKS_THRESHOLD) if options.POSTPROCESS_MASKS else None
    as_detectron2 = follows_detectron2(cfg)
    if (as_detectron2 or options.START_AT_CHANCE) and isinstance(predictor, MaskPredictor):
        nn.init.normal_(predictor.mask_fcn_logits.weight, std=0.001)
    pasting_field = EXACT if as_detectron2 else ""
    refiner = None
    if options.REFINEMENT:
        head_channels = cast(int, extractor.out_channels)
        refiner = MaskRefiner(cfg, in_channels, head_channels, options.REFINEMENT)
    return MaskHead(
        extractor,
        predictor,
        host,
        slots,
        resolution=options.RESOLUTION,
        masker=masker,
        agnostic=options.CLS_AGNOSTIC,
        pasting_field=WIDENED if options.ORIGINAL_PASTING else pasting_field,
        refiner=refiner,
        sample_size=options.BATCH_SIZE_PER_IMAGE,
    )
