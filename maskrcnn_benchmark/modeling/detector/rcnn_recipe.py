"""The recipes of R-CNN, which `train --data` uses unless it is given another model."""

import re

from maskrcnn_benchmark.config.node import Values
from maskrcnn_benchmark.modeling.detector.recipe import Recipe

_NOT_ARCHITECTURE = (
    "MODEL.WEIGHT",
    "MODEL.FALLBACK_WEIGHT",
    "MODEL.DEVICE",
    "MODEL.SKIP_WEIGHTS",
    "MODEL.FREEZE",
    "MODEL.UNFREEZE_AT",
)
_TRAINING_KEYS = re.compile(
    r"NMS|_TOP_N|BATCH_SIZE|BOX_LOSS|_BETA|SCORE_THRESH|INFERENCE_TH|FREEZE|MATCH_WEIGHTS|FEDERATED"
)
"""Keys under MODEL that say how a model trains and filters, which fine-tuning chooses anew."""


class RcnnRecipe(Recipe):
    """Fine-tunes a ResNet-50 where there are weights for one, and else a ResNet-18."""

    gpu_weights = "torchvision://maskrcnn_resnet50_fpn_v2"
    """The start on a GPU, where its larger box head costs little. It serves for boxes alone too,
    since its box AP is above that of the Faster R-CNN with the same layers."""
    keypoint_weights = "torchvision://keypointrcnn_resnet50_fpn"
    """The start for keypoints, which has no second version."""
    muon_config = "finetune/mask_rcnn_R_18_FPN_muon_cpu"
    """The quickest recipe for a CPU. Its body's rate suits only weights with large kernels."""
    muon_needs = (
        "SOLVER.OPTIMIZER",
        "MODEL.BACKBONE.CONV_BODY",
        "MODEL.BACKBONE.FREEZE_CONV_BODY_AT",
    )
    """The keys that the rates and the frozen stage of `muon_config` were tuned for."""
    large_kernels = 0.1
    """The root mean square above which kernels are large. timm's `a1` ResNets have 0.23 or so,
    and torchvision's 0.03 or less."""
    from_scratch: Values = {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0, "MODEL.RESNETS.NORM": "BN"}

    def config(self, on_cpu: bool, is_small: bool) -> str:
        """The config for this kind of device, with a ResNet-18 if `is_small`."""
        body = "R_18" if is_small else "R_50"
        return f"finetune/mask_rcnn_{body}_FPN" + ("_cpu" if on_cpu else "")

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
