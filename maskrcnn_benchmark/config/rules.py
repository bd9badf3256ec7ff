"""The values that keys accept. Patterns are shell-style; for a list, they apply to each item."""

import math
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from maskrcnn_benchmark.config.defaults import DEFAULTS


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    description: str


def _one_of(*choices: str) -> Rule:
    return Rule(choices.__contains__, "one of " + ", ".join(map(repr, choices)))


def _within(low: float, high: float = math.inf) -> Rule:
    description = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return Rule(lambda value: low <= value <= high, description)


_DEVICE = Rule(
    re.compile(r"(cpu|cuda|mps|xpu|meta)(:\d+)?").fullmatch,
    "a device such as 'cpu', 'cuda' or 'cuda:1'",
)

# Inside quotes, a Windows path's backslashes become escapes such as a tab or a line break.
_PATH = Rule(
    re.compile(r"[^\x00-\x1f]*").fullmatch,
    "free of control characters (write paths with forward slashes)",
)

_RULES: dict[Rule, str] = {
    _one_of("float32", "float16", "bfloat16", "auto"): "DTYPE",
    _one_of("inclusive", "continuous"): "MODEL.BOX_CONVENTION",
    _one_of("detectron", "torchvision"): "MODEL.ANCHOR_STYLE",
    _one_of("", "FrozenBN", "BN", "SyncBN", "GN"): "*.NORM",
    _one_of("FrozenBN", "BN", "SyncBN"): "MODEL.TIMM.NORM",
    Rule(re.compile(r"\s*\w+\s*=.+").fullmatch, "a list of name=value"): "MODEL.TIMM.OPTIONS",
    _one_of("average", "max"): "MODEL.CLASSIFIER.POOLING",
    _one_of("smooth_l1", "l1", "giou"): "*.BOX_LOSS",
    _one_of("auto", "keep", "drop"): "MODEL.ROI_HEADS.PADDING",
    _one_of("bn", "syncbn", "af", "gn"): "MODEL.FBNET.BN_TYPE",
    _one_of("", "bn", "syncbn", "af", "gn"): "MODEL.FBNET.RPN_BN_TYPE",
    _one_of("sgd", "adam", "adamw", "lars"): "SOLVER.OPTIMIZER",
    _one_of("multistep", "cosine", "polynomial", "one_cycle"): "SOLVER.LR_SCHEDULE",
    _one_of("linear", "constant", "mlperf_linear"): "SOLVER.WARMUP_METHOD",
    _one_of("hotcoco", "pycocotools"): "TEST.SCORER",
    _one_of("wandb", "mlflow"): "TRACKERS",
    _one_of("closed", "open"): "MLPERF.DIVISION",
    _one_of("cloud", "onprem", "preview", "research"): "MLPERF.STATUS",
    _one_of("up", "down", "mlperf"): "DATALOADER.EPOCH_ROUNDING",
    _DEVICE: "MODEL.DEVICE",
    _PATH: """
        OUTPUT_DIR PATHS_CATALOG IMPORTS MODEL.WEIGHT MODEL.FALLBACK_WEIGHT DATASETS.TRAIN
        DATASETS.TEST
    """,
    _within(5): "RANK_TIMEOUT",
    _within(0, 0.5): "INPUT.HUE",
    Rule(lambda value: 0 <= value < 1, "at least 0 and below 1"): "DATASETS.HOLD_OUT",
    _within(0, 1): """
        *_PROB_TRAIN *_IOU_THRESHOLD *.POSITIVE_FRACTION MLPERF.MIN_* SOLVER.MOMENTUM
        SOLVER.EMA_DECAY SOLVER.EMA_START INPUT.LEAST_SHOWN DATALOADER.REPEAT_THRESHOLD
        INPUT.CUTMIX_START *.LABEL_SMOOTHING SOLVER.END_LR_FACTOR
    """,
    Rule(lambda value: value <= 1, "at most 1"): """
        *.NMS *.NMS_TH *.NMS_THRESH *.SCORE_THRESH *.INFERENCE_TH *_MASKS_THRESHOLD *.LOSS_ALPHA
    """,
    Rule(lambda value: 0 < value < 1, "above 0 and below 1"): "*.PRIOR_PROB SOLVER.PEAK_AT",
    Rule(lambda value: 0 < value <= 1, "above 0 and at most 1"): "INPUT.CROP_AREA",
    Rule(lambda value: value > 0, "above 0"): """
        INPUT.M??_SIZE_* INPUT.FIXED_SIZE INPUT.SCALE_JITTER INPUT.CROP_SIZE
        SOLVER.EMA_PERIOD SOLVER.LARS_TRUST SOLVER.POLY_POWER INPUT.CROP_RATIO MLPERF.EVAL_EPOCHS
        MODEL.SPEEDY.WIDTHS MODEL.CLASSIFIER.NUM_CLASSES MODEL.CLASSIFIER.LOGIT_SCALE
        INPUT.PIXEL_STD *.ANCHOR_SIZES *.ANCHOR_STRIDE* *.ASPECT_RATIOS *OCTAVE
        *.POOLER_SCALES *RESOLUTION *_CHANNELS *_DIM *.CONV_LAYERS *DILATION *_TOP_N*
        *.BATCH_SIZE_PER_IMAGE *.BBOX_REG_WEIGHTS *.IMS_PER_BATCH *.SCALE_FACTOR *.WIDTH_*
        MODEL.RESNETS.*_GROUPS MODEL.RPN.NUM_CONVS MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES
        SOLVER.LOG_PERIOD SOLVER.ACCUMULATE_STEPS SOLVER.LOSS_SCALE_WINDOW SOLVER.GRAPH_SHAPES
        TEST.MAX_DETECTIONS TEST.BBOX_AUG.SCALES TEST.BBOX_AUG.MAX_SIZE
    """,
    Rule(lambda value: value >= 2, "at least 2, as it counts the background"): """
        MODEL.ROI_BOX_HEAD.NUM_CLASSES MODEL.RETINANET.NUM_CLASSES
    """,
    _within(0): """
        INPUT.BRIGHTNESS INPUT.CONTRAST INPUT.SATURATION *.NUM_WORKERS *.SIZE_DIVISIBILITY
        *_EPS *.EPSILON *.MIN_SIZE *_SAMPLING_RATIO *.SLOTS_PER_IMAGE *.NUM_STACKED_CONVS
        MODEL.RETINANET.NUM_CONVS *.LOSS_GAMMA *.BBOX_REG_BETA *.BBOX_REG_WEIGHT *_SIGMA_TOL
        SOLVER.*LR SOLVER.BIAS_LR_FACTOR SOLVER.WEIGHT_DECAY* SOLVER.MAX_ITER SOLVER.STEPS
        SOLVER.GAMMA SOLVER.WARMUP_ITERS SOLVER.WARMUP_FACTOR SOLVER.CHECKPOINT_PERIOD
        SOLVER.TEST_PERIOD SOLVER.PROFILE_STEPS SOLVER.*_EPOCHS SOLVER.KEEP_CHECKPOINTS
        SOLVER.REFERENCE_BATCH SOLVER.MAX_MINUTES SOLVER.EVALUATIONS SOLVER.PATIENCE
        SOLVER.BACKBONE_LR_FACTOR MODEL.UNFREEZE_AT *.BOX_LOSS_WEIGHT INPUT.PAD_AND_CROP
        INPUT.CUTMIX_SIZE
    """,
}

RULES: dict[str, Rule] = {
    key: rule
    for rule, patterns in _RULES.items()
    for pattern in patterns.split()
    for key in DEFAULTS
    if fnmatchcase(key, pattern)
}

LENGTHS = {
    "INPUT.SCALE_JITTER": 2,
    "INPUT.CROP_AREA": 2,
    "INPUT.CROP_RATIO": 2,
    "MLPERF.EVAL_EPOCHS": 2,
    "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": 4,
    "MODEL.RETINANET.BBOX_REG_WEIGHTS": 4,
    "MODEL.RESNETS.STAGE_WITH_DCN": 4,
}

# Item types that the default does not show. None leaves numbers and nested lists as written.
ITEM_TYPES: dict[str, type | None] = {
    "DATASETS.TRAIN": str,
    "DATASETS.TEST": str,
    "MODEL.RPN.ANCHOR_SIZES": None,
    "MODEL.RETINANET.ANCHOR_SIZES": None,
    "MODEL.FBNET.DET_HEAD_BLOCKS": int,
    "MODEL.FBNET.MASK_HEAD_BLOCKS": int,
    "MODEL.FBNET.KPTS_HEAD_BLOCKS": int,
    "TEST.BBOX_AUG.SCALES": int,
    "INPUT.FIXED_SIZE": int,
    "INPUT.CROP_SIZE": int,
    "MODEL.SKIP_WEIGHTS": str,
    "MODEL.FREEZE": str,
    "TRACKERS": str,
    "IMPORTS": str,
    "MODEL.TIMM.OPTIONS": str,
    "INPUT.TRANSFORMS": str,
    "MODEL.ROI_HEADS.EXTRA": str,
    "SOLVER.HOOKS": str,
}
