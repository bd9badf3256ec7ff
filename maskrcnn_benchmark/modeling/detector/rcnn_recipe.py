"""The recipes of R-CNN, which `train --data` uses unless it is given another model."""

import re

from maskrcnn_benchmark.config.node import Values
from maskrcnn_benchmark.modeling.detector.recipe import Recipe

_NOT_ARCHITECTURE = (
    "MODEL.WEIGHT",
    "MODEL.FALLBACK_WEIGHT",
    "MODEL.DEVICE",
    "MODEL.SKIP_WEIGHTS",
    "MODEL.KEEP_CLASSES",
    "MODEL.FREEZE",
    "MODEL.UNFREEZE_AT",
    "MODEL.HEADS.FIT_BOXES",
    "MODEL.HEADS.TRAIN_MAPS",
    "MODEL.ROI_HEADS.BOX_VOTING",
    "MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE",
)
_TRAINING_KEYS = re.compile(
    r"NMS|_TOP_N|BATCH_SIZE|BOX_LOSS|_BETA|SCORE_THRESH|INFERENCE_TH|FREEZE|MATCH_WEIGHTS|FEDERATED"
)
"""Keys under MODEL that say how a model trains and filters, which fine-tuning chooses anew."""


class RcnnRecipe(Recipe):
    """Fine-tunes a published detector with AdamW, and teaches fresh heads with Muon."""

    gpu_weights = "torchvision://maskrcnn_resnet50_fpn_v2"
    """The start on a GPU, where its larger box head costs little. It serves for boxes alone too,
    since its box AP is above that of the Faster R-CNN with the same layers."""
    keypoint_weights = "torchvision://keypointrcnn_resnet50_fpn"
    """The start for keypoints, which has no second version."""
    large_kernels = 0.2
    """The root mean square of the weights that can take Muon's full rate. timm's `a1` ResNets have
    0.23 or more, and torchvision's about 0.03."""
    from_scratch: Values = {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0, "MODEL.RESNETS.NORM": "BN"}

    def config(self, on_cpu: bool, is_small: bool) -> str:
        """The config with AdamW for this kind of device. Only a CPU has one that `is_small`."""
        if not on_cpu:
            return "finetune/mask_rcnn_R_50_FPN"
        return f"finetune/mask_rcnn_{'R_18' if is_small else 'R_50'}_FPN_cpu"

    def muon_config(self, on_cpu: bool, is_small: bool) -> str:
        """The config with Muon for this kind of device. On a CPU, its heads are always thin."""
        if on_cpu:
            return "finetune/mask_rcnn_R_18_FPN_muon_cpu"
        return "finetune/mask_rcnn_R_18_FPN" if is_small else "finetune/mask_rcnn_R_50_FPN_muon"

    def imported_architecture(self, imported: Values) -> dict[str, object]:
        """The settings of another project's model that fine-tuning must take over."""
        return {
            key: value
            for key, value in imported.items()
            if _is_of_model(key) and not _TRAINING_KEYS.search(key)
        }

    def stored_architecture(self, stored: Values) -> dict[str, object]:
        """The settings of a model trained here that training on from it takes over."""
        unused = []
        if not stored["MODEL.KEYPOINT_ON"]:
            unused.append("MODEL.ROI_KEYPOINT")
        if not stored["MODEL.MASK_ON"]:
            unused.append("MODEL.ROI_MASK")
        return {
            key: value
            for key, value in stored.items()
            if _is_of_model(key) and not key.startswith(tuple(unused))
        }


def _is_of_model(key: str) -> bool:
    """Whether a config key describes the model's architecture."""
    return key.startswith("MODEL.") and key not in _NOT_ARCHITECTURE
