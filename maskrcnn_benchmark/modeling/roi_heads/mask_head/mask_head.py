"""The mask head's loss and predictions. Shapes: R RoIs, M pixels a side."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.convolution import is_plain
from maskrcnn_benchmark.modeling.assignment import masked_mean
from maskrcnn_benchmark.modeling.blocks import section_norm
from maskrcnn_benchmark.modeling.class_layers import ClassLayers, ClassRows
from maskrcnn_benchmark.modeling.poolers import make_pooler
from maskrcnn_benchmark.modeling.registry import ROI_MASK_FEATURE_EXTRACTORS, ROI_MASK_PREDICTOR
from maskrcnn_benchmark.modeling.roi_heads.box_head.box_head import BoxHead
from maskrcnn_benchmark.modeling.roi_heads.conv_extractor import ConvExtractor
from maskrcnn_benchmark.modeling.roi_heads.head import InstanceHead, check_resolution
from maskrcnn_benchmark.modeling.roi_heads.mask_head.predictor import MaskPredictor
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois, take
from maskrcnn_benchmark.structures.masker import Masker
from maskrcnn_benchmark.structures.targets import Targets


class MaskHead(InstanceHead):
    def __init__(self, *args: Any, resolution: int, masker: Masker | None) -> None:
        """With a `masker`, predictions are pasted into the image."""
        super().__init__(*args)
        self.resolution, self.masker = resolution, masker

    def class_layers(self) -> ClassLayers:
        return {"predictor.mask_fcn_logits": ClassRows(0)}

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
            pasted = self.masker.forward_single_image(part, boxes) if self.masker else part
            boxes.add_field("mask", pasted)

    def _logits(self, x: Tensor, labels: Tensor) -> Tensor:
        if isinstance(self.predictor, MaskPredictor) and is_plain(self.predictor, MaskPredictor):
            return self.predictor.of_classes(x, labels).float()
        return take(self.predictor(x), labels[:, None])[:, 0].float()


@ROI_MASK_FEATURE_EXTRACTORS.register("MaskRCNNFPNFeatureExtractor")
def _convolutions(cfg: Config, in_channels: int) -> ConvExtractor:
    options, pooler = cfg.MODEL.ROI_MASK_HEAD, make_pooler(cfg, "ROI_MASK_HEAD")
    layers = options.CONV_LAYERS, options.DILATION, section_norm(cfg, "ROI_MASK_HEAD")
    return ConvExtractor(pooler, "mask_fcn", in_channels, *layers)


def build_mask_head(cfg: Config, in_channels: int, box: BoxHead) -> MaskHead:
    options = cfg.MODEL.ROI_MASK_HEAD
    shared, extractor = options.SHARE_BOX_FEATURE_EXTRACTOR, box.feature_extractor
    if not shared:
        extractor = ROI_MASK_FEATURE_EXTRACTORS[options.FEATURE_EXTRACTOR](cfg, in_channels)
    worst_case = box.rules.sampler.most_positives
    return MaskHead(
        extractor,
        ROI_MASK_PREDICTOR[options.PREDICTOR](cfg, extractor.out_channels),
        box.padding,
        shared,
        min(options.SLOTS_PER_IMAGE or worst_case, worst_case),
        resolution=options.RESOLUTION,
        masker=Masker(options.POSTPROCESS_MASKS_THRESHOLD) if options.POSTPROCESS_MASKS else None,
    )
