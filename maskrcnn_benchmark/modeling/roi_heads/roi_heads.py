"""The box head, followed by the heads that work on its output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.make_layers import building
from maskrcnn_benchmark.modeling.registry import ROI_HEADS
from maskrcnn_benchmark.modeling.roi_heads.box_head import BoxHead, build_box_head
from maskrcnn_benchmark.modeling.roi_heads.cascade import build_cascade
from maskrcnn_benchmark.modeling.roi_heads.head import ExtraHead, Host, InstanceHead
from maskrcnn_benchmark.modeling.roi_heads.keypoint_head import build_keypoint_head
from maskrcnn_benchmark.modeling.roi_heads.mask_head.mask_head import build_mask_head
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath


class RoiHeads(FastPath, nn.ModuleDict):
    """The second stage of an R-CNN: the heads `box`, `mask`, `keypoint` and users', by name."""

    fast_path = True

    box: BoxHead
    trains_on_predicted_boxes = False
    """Whether masks and keypoints are learned in the boxes that the box head predicts."""

    def _instance_heads(self) -> list[InstanceHead]:
        """The mask and keypoint heads, as far as the model has them."""
        # The box head is told by name: tracing wraps a module that shares layers at each access.
        heads = [
            head for name, head in self.items() if name != "box" and not isinstance(head, ExtraHead)
        ]
        return cast("list[InstanceHead]", heads)

    @property
    def extras(self) -> list[ExtraHead]:
        """The heads that a user added."""
        return [head for head in self.values() if isinstance(head, ExtraHead)]

    def forward(
        self,
        features: Sequence[Tensor],
        proposals: Sequence[BoxList],
        targets: Sequence[BoxList] | None = None,
    ) -> tuple[Tensor | None, Rois | list[BoxList], dict[str, Tensor]]:
        """Run all heads on the proposals.

        Training returns the box features, their RoIs and the losses. Evaluation returns None, the
        detections and no losses.
        """
        if not self.training:
            return None, self.finish(features, self.candidates(features, proposals)), {}
        assert targets is not None
        truth = Targets.of(targets)
        samples = self.box.sample(BoxBatch.of(proposals), truth)
        x = self.box.extract(features, samples)
        losses, codes = self.box.losses_and_codes(features, x, samples, truth)
        if self.trains_on_predicted_boxes:
            samples = replace(
                samples, boxes=self.box.rules.coder.decode(codes.detach(), samples.boxes)
            )
        for head in self._instance_heads():
            losses.update(head.losses(features, x, samples, truth))
        if extras := self.extras:
            maps = [level.contiguous() for level in features]
            unpadded = samples.select(samples.valid, None)[0]
            for extra in extras:
                losses.update(extra.losses(maps, unpadded.boxlists(), truth))
        return x, samples, losses

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether a training step's shapes are independent of the data, so it can be captured."""
        heads = self.box, *self._instance_heads()
        return not self.extras and all(head.keeps_padding(device) for head in heads)

    def box_features(self, features: Sequence[Tensor], rois: Rois) -> Tensor:
        """Each RoI's features, as the box head classifies them."""
        return self.box.extract(features, rois)

    def candidates(self, features: Sequence[Tensor], proposals: Sequence[BoxList]) -> Rois:
        """The box head's scored and refined boxes, before NMS."""
        return self.box.candidates(features, Rois.of(proposals))

    def finish(self, features: Sequence[Tensor], candidates: Rois) -> list[BoxList]:
        """Each image's detections among the `candidates`, with their masks and keypoints."""
        detections = self.box.rules.suppressor(candidates)
        found = detections.boxlists()
        for head in self._instance_heads():
            head.annotate(features, detections, found)
        if extras := self.extras:
            maps = [level.contiguous() for level in features]
            for extra in extras:
                extra.annotate(maps, found)
        return found


def build_roi_heads(cfg: Config, in_channels: int) -> RoiHeads | list[nn.Module]:
    """The RoI heads that `cfg` describes. As in the original, a model without any gets `[]`."""
    if cfg.MODEL.RETINANET_ON or cfg.MODEL.RPN_ONLY:
        if cfg.MODEL.CASCADE_ON:
            raise InputError("This model has no RoI heads, so MODEL.CASCADE_ON must be False.")
        if cfg.MODEL.ROI_HEADS.EXTRA:
            raise InputError("This model has no RoI heads, so MODEL.ROI_HEADS.EXTRA must be empty.")
        return []
    with building(cfg):
        build = build_cascade if cfg.MODEL.CASCADE_ON else build_box_head
        heads = RoiHeads({"box": build(cfg, in_channels)})
        heads.trains_on_predicted_boxes = cfg.MODEL.ROI_HEADS.TRAIN_ON_PRED_BOXES
        box = heads.box
        host = Host(box.padding, box.rules.sampler.most_positives, box.feature_extractor)
        if cfg.MODEL.MASK_ON:
            heads["mask"] = build_mask_head(cfg, in_channels, host)
        if cfg.MODEL.KEYPOINT_ON:
            heads["keypoint"] = build_keypoint_head(cfg, in_channels, host)
        for name in cfg.MODEL.ROI_HEADS.EXTRA:
            head = ROI_HEADS[name](cfg, in_channels)
            if not isinstance(head, ExtraHead) or name in ("box", "mask", "keypoint"):
                raise InputError(
                    f"The RoI head {name!r} must derive from ExtraHead, and have a name other "
                    "than box, mask and keypoint."
                )
            heads[name] = head
    return heads
