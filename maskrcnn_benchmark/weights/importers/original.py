"""Checkpoints of the original maskrcnn-benchmark, whose layers have this project's names."""

import re

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.weights.importers.registry import IMPORTERS, Importer
from maskrcnn_benchmark.weights.storage import Checkpoint

ANCHORS = "cell_anchors."
"""The mark of the anchors' keys. The original saves them although they follow from the config."""

CLASS_LAYERS = re.compile(
    r"(^|\.)(predictor\.(cls_score|bbox_pred|mask_fcn_logits|kps_score_lowres)|head\.cls_logits)\."
)
"""The original's layers whose size follows the classes. Modules written for it declare none."""

_CONVENTIONS = {
    "MODEL.BOX_CONVENTION": "inclusive",
    "MODEL.ANCHOR_STYLE": "detectron",
    "MODEL.ROI_ALIGN_ALIGNED": False,
}


def _recognises(checkpoint: Checkpoint, cfg: Config) -> bool:
    """Whether the original wrote this checkpoint. A bare state dict may be of either project."""
    has_anchors = any(ANCHORS in key for key in checkpoint["model"])
    return has_anchors and "optimizer" in checkpoint and "format_version" not in checkpoint


def _translate(checkpoint: Checkpoint, cfg: Config) -> Checkpoint:
    """Add the original's conventions. The tensors keep their names."""
    return {"conventions": _CONVENTIONS} | checkpoint


IMPORTERS.register("maskrcnn-benchmark", Importer(_recognises, _translate))
