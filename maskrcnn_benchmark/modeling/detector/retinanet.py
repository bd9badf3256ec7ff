"""RetinaNet, and what it shares with an R-CNN: a backbone under a dense head with anchors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.detector.family import DetectionNetwork, Outputs
from maskrcnn_benchmark.modeling.rpn.rpn import build_rpn
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois
from maskrcnn_benchmark.structures.image_list import FeatureMaps, ImageList
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import has_fast_path, overridden
from maskrcnn_benchmark.utils.symbols import fixing_shapes


class FixedPart(NamedTuple):
    """What a detector computes from a batch before any shape depends on the data."""

    features: Sequence[Tensor]
    seen: FeatureMaps | None
    """The maps for any attached heads."""
    rois: Rois
    """The proposals, or without RoI heads the candidates, with their padding."""
    predicted: tuple[Tensor, ...]
    """What the box head predicts for the proposals."""

    def tensors(self) -> list[Tensor]:
        rois = self.rois
        return [*self.features, rois.boxes, rois.valid, *rois.fields.values(), *self.predicted]


class AnchorNetwork(DetectionNetwork):
    """A backbone under a dense head with anchors, and any RoI heads.

    The dense head is `rpn` in checkpoints, whether it proposes regions or detects objects.
    """

    def __init__(self, cfg: Config) -> None:
        """Build the backbone and the RPN or dense head, with no RoI heads."""
        super().__init__(cfg)
        self.backbone = build_backbone(cfg)
        self.rpn: Any = build_rpn(cfg, self.backbone.out_channels)
        self.roi_heads: Any = []

    def losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """The dense head's losses, by name."""
        return self.rpn(images, self.features(images), targets)[1]

    def detect(self, images: ImageList) -> list[BoxList]:
        """Each image's detections.

        The parts are called as modules, so that their own `forward` and hooks run.
        """
        if overridden(self, AnchorNetwork) & {"candidates", "finish"}:
            return super().detect(images)
        features = self.features(images)
        found = self.rpn(images, features)[0]
        return list(self.roi_heads(features, found)[1] if self.roi_heads else found)

    def fixed_part(self, images: ImageList) -> FixedPart:
        """The first part of a call in evaluation mode. It reads nothing back from the device."""
        features = self.features(images)
        seen = None if self.attached is None else self._take_maps(images)
        if not self.roi_heads:
            with fixing_shapes():
                return FixedPart(features, seen, self.rpn.candidates(images, features), ())
        proposals = BoxBatch.of(self.rpn(images, features)[0]).flatten()
        return FixedPart(features, seen, proposals, self.roi_heads.box.predict(features, proposals))

    def detect_from(self, part: FixedPart) -> list[BoxList]:
        """The rest of that call, which gives each image's detections."""
        if self.roi_heads:
            candidates = self.roi_heads.box.decoded(part.rois, *part.predicted)
            found = self.roi_heads.finish(part.features, candidates)
        else:
            found = self.rpn.rules.suppressor(part.rois).boxlists()
        if self.attached is None or part.seen is None:
            return found
        return self.attached.annotate(part.seen, found)

    def candidates(self, images: ImageList, features: Sequence[Tensor]) -> Rois:
        """The scored boxes before NMS: the RoI heads', or without those the dense head's."""
        if self.roi_heads:
            return self.roi_heads.candidates(features, self.rpn(images, features)[0])
        return self.rpn.candidates(images, features)

    def finish(self, features: Sequence[Tensor], candidates: Rois) -> list[BoxList]:
        """Each image's detections among the `candidates`, with any masks and keypoints."""
        if self.roi_heads:
            return self.roi_heads.finish(features, candidates)
        return super().finish(features, candidates)

    def offers_candidates(self) -> bool:
        """Whether `candidates` and `finish` do all that a call of the model does."""
        is_whole = not overridden(self, AnchorNetwork) & {"forward", "detect"}
        return is_whole and self.attached is None and has_fast_path(self.roi_heads or self.rpn)

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether the training step may be compiled and captured on `device`."""
        is_known = super().has_fixed_shapes(device) and has_fast_path(self.rpn)
        return is_known and self.rpn.has_fixed_shapes(device)


class RetinaNet(AnchorNetwork):
    """The family that MODEL.RETINANET_ON selects."""

    fast_path = True

    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        """What RetinaNet outputs, and the config keys that filter its detections."""
        if cfg.MODEL.ROI_HEADS.EXTRA:
            raise InputError("RetinaNet has no RoI heads, so MODEL.ROI_HEADS.EXTRA must be empty.")
        if cfg.MODEL.CASCADE_ON:
            raise InputError("RetinaNet has no RoI heads, so MODEL.CASCADE_ON must be False.")
        return Outputs(
            "MODEL.RETINANET.NUM_CLASSES",
            threshold_key="MODEL.RETINANET.INFERENCE_TH",
            nms_key="MODEL.RETINANET.NMS_TH",
            limit_key="TEST.DETECTIONS_PER_IMG",
            candidates_keys=("MODEL.RETINANET.PRE_NMS_TOP_N",),
        )
