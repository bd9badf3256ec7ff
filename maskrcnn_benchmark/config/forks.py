"""Keys of the original's older releases, and of its MLPerf and NVIDIA forks."""

import logging
from collections.abc import Container

from maskrcnn_benchmark.config.values import convert

logger = logging.getLogger(__name__)

RENAMED = {
    "MODEL.BACKBONE.OUT_CHANNELS": "MODEL.RESNETS.BACKBONE_OUT_CHANNELS",
    "MIN_BBOX_MAP": "MLPERF.MIN_BBOX_MAP",
    "MIN_MASK_MAP": "MLPERF.MIN_SEGM_MAP",
    "SAVE_CHECKPOINT": "SAVE_CHECKPOINTS",
    "DYNAMIC_LOSS_SCALE_WINDOW": "SOLVER.LOSS_SCALE_WINDOW",
    "USE_CUDA_GRAPH": "SOLVER.CUDA_GRAPHS",
    "CUDA_GRAPH_NUM_SHAPES_PER_ORIENTATION": "SOLVER.GRAPH_SHAPES",
}

SPEED_ONLY = frozenset(
    {
        "NHWC",
        "USE_TORCH_DDP",
        "DISABLE_REDUCED_LOGGING",
        "DISABLE_LOSS_LOGGING",
        "EVAL_SEGM_NUMPROCS",
        "EVAL_MASK_VIRTUAL_PASTE",
        "DEDICATED_EVALUATION_RANKS",
        "PRECOMPUTE_RPN_CONSTANT_TENSORS",
        "DATALOADER.HYBRID",
        "DATALOADER.DALI",
        "DATALOADER.DALI_ON_GPU",
        "DATALOADER.CACHE_EVAL_IMAGES",
        "MODEL.BACKBONE.INCLUDE_RPN_HEAD",
        "MODEL.BACKBONE.DONT_RECOMPUTE_SCALE_AND_BIAS",
        "MODEL.RESNETS.FIRST_TRANS_FUNC",
    }
)

# Each section in which a fork has keys, by a key that only this section holds.
_SECTIONS = {
    "PATHS_CATALOG": "",
    "ASPECT_RATIO_GROUPING": "DATALOADER.",
    "FREEZE_CONV_BODY_AT": "MODEL.BACKBONE.",
    "STRIDE_IN_1X1": "MODEL.RESNETS.",
}


def dotted_key(section: Container[str], name: str) -> str:
    """The full key of `name` in `section`, or "" if no fork has keys in that section."""
    return next((prefix + name for marker, prefix in _SECTIONS.items() if marker in section), "")


def translate(key: str, written: object) -> tuple[str, object] | None:
    """A fork's setting in this project's terms, or None if it asks for nothing.

    A setting that is not a fork's is returned as it is.
    """
    match key:
        case "MODEL.RPN.FPN_POST_NMS_TOP_N_PER_IMAGE":
            return "MODEL.RPN.FPN_POST_NMS_PER_BATCH", not convert(key, written, False)
        case "MODEL.BACKBONE.USE_GN":
            return ("MODEL.RESNETS.NORM", "GN") if convert(key, written, False) else None
        case "NUM_ITERATION_TO_RUN_EVAL":
            period = convert(key, written, 0)
            return ("SOLVER.TEST_PERIOD", period) if period >= 0 else None
        case "MODEL.ROI_HEADS.NEAR_TRUTH":  # Stored runs list this key, which served a benchmark.
            if convert(key, written, 0):
                logger.warning("%s no longer exists, and is ignored.", key)
            return None
        case "MODEL.RESNETS.TRANS_FUNC" if written == "SpatialBottleneckWithFixedBatchNorm":
            return key, "BottleneckWithFixedBatchNorm"
    return RENAMED.get(key, key), written
