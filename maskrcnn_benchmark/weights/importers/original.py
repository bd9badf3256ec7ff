"""Checkpoints of the original maskrcnn-benchmark, whose layers have this project's names."""

import re

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.weights.importers.registry import IMPORTERS, Checkpoint, Importer

ANCHORS = "cell_anchors."
"""Marks the anchors, which it saves although they follow from the config."""

CLASS_LAYERS = re.compile(
    r"(^|\.)(predictor\.(cls_score|bbox_pred|mask_fcn_logits|kps_score_lowres)|head\.cls_logits)\."
)
"""Its layers that follow the classes. Users' modules that were written for it declare none."""

_CONVENTIONS = {
    "MODEL.BOX_CONVENTION": "inclusive",
    "MODEL.ANCHOR_STYLE": "detectron",
    "MODEL.ROI_ALIGN_ALIGNED": False,
}


def _recognises(checkpoint: Checkpoint, cfg: Config) -> bool:
    """A bare state dict may be of either project, so only a whole checkpoint counts."""
    has_anchors = any(ANCHORS in key for key in checkpoint["model"])
    return has_anchors and "optimizer" in checkpoint and "format_version" not in checkpoint


def _translate(checkpoint: Checkpoint, cfg: Config) -> Checkpoint:
    return {"conventions": _CONVENTIONS} | checkpoint


IMPORTERS.register("maskrcnn-benchmark", Importer(_recognises, _translate))
