"""The detector: a backbone, a dense head, and any RoI heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import conventions_of
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.pyramid import share_gradients
from maskrcnn_benchmark.modeling.detector.network import Network
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.modeling.roi_heads.head import RoiHead
from maskrcnn_benchmark.modeling.roi_heads.roi_heads import build_roi_heads
from maskrcnn_benchmark.modeling.rpn.retinanet import RetinaNet
from maskrcnn_benchmark.modeling.rpn.rpn import build_rpn
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageList, to_image_list
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.ownership import is_built_in


@META_ARCHITECTURES.register("GeneralizedRCNN")
class GeneralizedRCNN(Network):
    """Returns named losses in training, and otherwise one BoxList for each image."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.rpn = build_rpn(cfg, self.backbone.out_channels)
        self.roi_heads = build_roi_heads(cfg, self.backbone.out_channels)
        head = "RETINANET" if cfg.MODEL.RETINANET_ON else "ROI_BOX_HEAD"
        self.class_key = f"MODEL.{head}.NUM_CLASSES"
        reads_labels = cfg.MODEL.RETINANET_ON or not cfg.MODEL.RPN_ONLY
        self.num_classes = cfg.MODEL[head].NUM_CLASSES if reads_labels else None
        self.conventions = conventions_of(cfg)
        self.adopt(self.conventions)

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether a training step's shapes follow from the batch's shape alone."""
        heads = [module for module in self.modules() if isinstance(module, RoiHead | RetinaNet)]
        own = all(map(is_built_in, (self, self.backbone, self.rpn, self.rpn.head)))
        own = own and not getattr(self.roi_heads, "extras", ())
        return own and all(head.keeps_padding(device) for head in heads)

    def pack(self, targets: Sequence[BoxList]) -> Targets:
        """Check a script's BoxLists and pack them. The loader's own batches pass through."""
        if isinstance(targets, Targets):
            return targets
        for target in targets:
            self._check(target)
        return Targets.of(targets)

    def _check(self, target: BoxList) -> None:
        for head, field in (("box", "labels"), ("mask", "masks"), ("keypoint", "keypoints")):
            if len(target) and head in self.roi_heads and not target.has_field(field):
                raise InputError(f"The {head} head needs the field {field!r} in every target.")
        if self.num_classes and len(target) and target.has_field("labels"):
            lowest, highest = map(int, torch.as_tensor(target.get_field("labels")).aminmax())
            if lowest < 0 or highest >= self.num_classes:
                raise InputError(
                    f"A target has labels from {lowest} to {highest}, but {self.class_key} is "
                    f"{self.num_classes}. Number the classes from 1, and set it to one more."
                )

    def forward(
        self,
        images: ImageList | Tensor | Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> Any:
        if self.training:
            if targets is None:
                raise ValueError(
                    "A model in training needs targets. To predict, call its `eval()`."
                )
            targets = self.pack(targets)
        images = to_image_list(images)
        features = share_gradients(self.features(images))
        found, losses = self.rpn(images, features, targets)
        if self.roi_heads:
            _, found, head_losses = self.roi_heads(features, found, targets)
            losses = {**head_losses, **losses}
        return losses if self.training else list(found)
