"""Faster, Mask and Keypoint R-CNN: RoI heads refine what the dense head proposes."""

import torch
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.pyramid_pooling import share_gradients
from maskrcnn_benchmark.modeling.detector.family import PROPOSALS, Outputs
from maskrcnn_benchmark.modeling.detector.rcnn_recipe import RcnnRecipe
from maskrcnn_benchmark.modeling.detector.retinanet import AnchorNetwork, RetinaNet
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.modeling.roi_heads.roi_heads import build_roi_heads
from maskrcnn_benchmark.structures.image_list import ImageList
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import has_fast_path


@META_ARCHITECTURES.register("GeneralizedRCNN")
class GeneralizedRCNN(AnchorNetwork):
    """A two-stage detector: a backbone, a region proposal network and RoI heads.

    As in the original, it has no RoI heads with MODEL.RPN_ONLY or MODEL.RETINANET_ON.
    """

    fast_path = True
    recipe: RcnnRecipe = RcnnRecipe()

    @classmethod
    def describe(cls, cfg: Config) -> Outputs:
        """What the config's model outputs: boxes with any masks and keypoints, or proposals."""
        model = cfg.MODEL
        if model.RETINANET_ON:
            return RetinaNet.describe(cfg)
        if model.RPN_ONLY:
            return Outputs(None, PROPOSALS)
        keypoints = model.ROI_KEYPOINT_HEAD.NUM_CLASSES if model.KEYPOINT_ON else 0
        stages = ("FPN_POST", "POST", "PRE") if model.RPN.USE_FPN else ("POST", "PRE")
        return Outputs(
            "MODEL.ROI_BOX_HEAD.NUM_CLASSES",
            masks=model.MASK_ON,
            keypoints=keypoints,
            candidates_keys=tuple(f"MODEL.RPN.{stage}_NMS_TOP_N_TEST" for stage in stages),
        )

    def __init__(self, cfg: Config) -> None:
        """Build the backbone, the RPN and the RoI heads, and apply the config's conventions."""
        super().__init__(cfg)
        self.roi_heads = build_roi_heads(cfg, self.backbone.out_channels)
        self.heads_read_pixels = cfg.MODEL.MASK_ON and cfg.MODEL.ROI_MASK_HEAD.REFINEMENT > 0
        self.adopt(self.conventions)

    def losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """The losses of the proposal network and of all RoI heads, by name."""
        features = share_gradients(self.features(images))
        proposals, losses = self.rpn(images, features, targets)
        if not self.roi_heads:
            return losses
        _, _, head_losses = self.roi_heads(features, proposals, targets)
        return {**head_losses, **losses}

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether the training step may be compiled and captured on `device`."""
        heads = self.roi_heads
        keeps_padding = not heads or (has_fast_path(heads) and heads.has_fixed_shapes(device))
        return keeps_padding and super().has_fixed_shapes(device)

    def export_obstacle(self) -> str:
        """Why the model cannot become an ONNX file, followed by a remedy. Empty if it can."""
        if self.outputs.task == PROPOSALS:
            return "it only proposes regions. Train one without MODEL.RPN_ONLY"
        if getattr(self.roi_heads, "extras", ()):
            return 'it has your own RoI heads. Add MODEL.ROI_HEADS.EXTRA "()" to leave them out'
        return ""

    def advice(self, cfg: Config, images: int) -> str:
        """A warning if this many `images` on one device share too few proposals, or else "".

        The original's cap on proposals counts a device's batch, so few devices get too few.
        """
        rpn = cfg.MODEL.RPN
        sampled = cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE
        is_shared = self.roi_heads and rpn.USE_FPN and rpn.FPN_POST_NMS_PER_BATCH
        if not is_shared or images <= 2 or images * sampled <= rpn.FPN_POST_NMS_TOP_N_TRAIN:
            return ""
        return (
            f"{images} images share {rpn.FPN_POST_NMS_TOP_N_TRAIN} proposals, fewer than the RoI "
            "heads would sample, which costs AP. Set MODEL.RPN.FPN_POST_NMS_PER_BATCH False, or "
            f"raise MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN to {1000 * images}."
        )
