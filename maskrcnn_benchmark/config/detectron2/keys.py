"""detectron2's keys with their defaults, and how their values are written."""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress

from maskrcnn_benchmark.config.files import Setting
from maskrcnn_benchmark.config.values import Unacceptable, convert
from maskrcnn_benchmark.errors import InputError


def _section(name: str, **values: object) -> dict[str, object]:
    """The values by dotted key, under the section `name`."""
    return {f"{name}.{key}".lstrip("."): value for key, value in values.items()}


# A negative WEIGHT_DECAY_BIAS stands for None.
# fmt: off
DEFAULTS: dict[str, object] = {
    **_section("DATALOADER", ASPECT_RATIO_GROUPING=True, FILTER_EMPTY_ANNOTATIONS=True,
        NUM_WORKERS=4, REPEAT_SQRT=True, REPEAT_THRESHOLD=0.0, SAMPLER_TRAIN="TrainingSampler"),
    **_section("DATASETS", TEST=(), TRAIN=()),
    **_section("INPUT.CROP", ENABLED=False, SIZE=(0.9, 0.9), TYPE="relative_range"),
    **_section("INPUT", FORMAT="BGR", MASK_FORMAT="polygon", MAX_SIZE_TEST=1333,
        MAX_SIZE_TRAIN=1333, MIN_SIZE_TEST=800, MIN_SIZE_TRAIN=(800,),
        MIN_SIZE_TRAIN_SAMPLING="choice", RANDOM_FLIP="horizontal"),
    **_section("MODEL.ANCHOR_GENERATOR", ASPECT_RATIOS=((0.5, 1.0, 2.0),),
        NAME="DefaultAnchorGenerator", OFFSET=0.0, SIZES=((32, 64, 128, 256, 512),)),
    **_section("MODEL.BACKBONE", FREEZE_AT=2, NAME="build_resnet_backbone"),
    **_section("MODEL", DEVICE="cuda", KEYPOINT_ON=False, LOAD_PROPOSALS=False, MASK_ON=False,
        META_ARCHITECTURE="GeneralizedRCNN", PIXEL_MEAN=(103.53, 116.28, 123.675),
        PIXEL_STD=(1.0, 1.0, 1.0), WEIGHTS=""),
    **_section("MODEL.FPN", FUSE_TYPE="sum", IN_FEATURES=(), NORM="", OUT_CHANNELS=256),
    **_section("MODEL.PROPOSAL_GENERATOR", MIN_SIZE=0.0, NAME="RPN"),
    **_section("MODEL.RESNETS", DEFORM_MODULATED=False, DEFORM_NUM_GROUPS=1,
        DEFORM_ON_PER_STAGE=(False, False, False, False), DEPTH=50, NORM="FrozenBN", NUM_GROUPS=1,
        OUT_FEATURES=("res4",), RES2_OUT_CHANNELS=256, RES5_DILATION=1, STEM_OUT_CHANNELS=64,
        STRIDE_IN_1X1=True, WIDTH_PER_GROUP=64),
    **_section("MODEL.RETINANET", BBOX_REG_LOSS_TYPE="smooth_l1",
        BBOX_REG_WEIGHTS=(1.0, 1.0, 1.0, 1.0), FOCAL_LOSS_ALPHA=0.25, FOCAL_LOSS_GAMMA=2.0,
        IN_FEATURES=("p3", "p4", "p5", "p6", "p7"), IOU_LABELS=(0, -1, 1),
        IOU_THRESHOLDS=(0.4, 0.5), NMS_THRESH_TEST=0.5, NORM="", NUM_CLASSES=80, NUM_CONVS=4,
        PRIOR_PROB=0.01, SCORE_THRESH_TEST=0.05, SMOOTH_L1_LOSS_BETA=0.1,
        TOPK_CANDIDATES_TEST=1000),
    **_section("MODEL.ROI_BOX_CASCADE_HEAD",
        BBOX_REG_WEIGHTS=((10.0, 10.0, 5.0, 5.0), (20.0, 20.0, 10.0, 10.0),
            (30.0, 30.0, 15.0, 15.0)),
        IOUS=(0.5, 0.6, 0.7)),
    **_section("MODEL.ROI_BOX_HEAD", BBOX_REG_LOSS_TYPE="smooth_l1", BBOX_REG_LOSS_WEIGHT=1.0,
        BBOX_REG_WEIGHTS=(10.0, 10.0, 5.0, 5.0), CLS_AGNOSTIC_BBOX_REG=False, CONV_DIM=256,
        FC_DIM=1024, FED_LOSS_FREQ_WEIGHT_POWER=0.5, FED_LOSS_NUM_CLASSES=50, NAME="", NORM="",
        NUM_CONV=0, NUM_FC=0, POOLER_RESOLUTION=14, POOLER_SAMPLING_RATIO=0,
        POOLER_TYPE="ROIAlignV2", SMOOTH_L1_BETA=0.0, TRAIN_ON_PRED_BOXES=False,
        USE_FED_LOSS=False, USE_SIGMOID_CE=False),
    **_section("MODEL.ROI_HEADS", BATCH_SIZE_PER_IMAGE=512, IN_FEATURES=("res4",),
        IOU_LABELS=(0, 1), IOU_THRESHOLDS=(0.5,), NAME="Res5ROIHeads", NMS_THRESH_TEST=0.5,
        NUM_CLASSES=80, POSITIVE_FRACTION=0.25, PROPOSAL_APPEND_GT=True, SCORE_THRESH_TEST=0.05),
    **_section("MODEL.ROI_KEYPOINT_HEAD", CONV_DIMS=(512,) * 8, LOSS_WEIGHT=1.0,
        MIN_KEYPOINTS_PER_IMAGE=1, NAME="KRCNNConvDeconvUpsampleHead",
        NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS=True, NUM_KEYPOINTS=17, POOLER_RESOLUTION=14,
        POOLER_SAMPLING_RATIO=0, POOLER_TYPE="ROIAlignV2"),
    **_section("MODEL.ROI_MASK_HEAD", CLS_AGNOSTIC_MASK=False, CONV_DIM=256,
        NAME="MaskRCNNConvUpsampleHead", NORM="", NUM_CONV=0, POOLER_RESOLUTION=14,
        POOLER_SAMPLING_RATIO=0, POOLER_TYPE="ROIAlignV2"),
    **_section("MODEL.RPN", BATCH_SIZE_PER_IMAGE=256, BBOX_REG_LOSS_TYPE="smooth_l1",
        BBOX_REG_LOSS_WEIGHT=1.0, BBOX_REG_WEIGHTS=(1.0, 1.0, 1.0, 1.0), BOUNDARY_THRESH=-1,
        CONV_DIMS=(-1,), HEAD_NAME="StandardRPNHead", IN_FEATURES=("res4",), IOU_LABELS=(0, -1, 1),
        IOU_THRESHOLDS=(0.3, 0.7), LOSS_WEIGHT=1.0, NMS_THRESH=0.7, POSITIVE_FRACTION=0.5,
        POST_NMS_TOPK_TEST=1000, POST_NMS_TOPK_TRAIN=2000, PRE_NMS_TOPK_TEST=6000,
        PRE_NMS_TOPK_TRAIN=12000, SMOOTH_L1_BETA=0.0),
    **_section("", OUTPUT_DIR="./output", SEED=-1, VERSION=2),
    **_section("SOLVER.AMP", ENABLED=False),
    **_section("SOLVER", BASE_LR=0.001, BASE_LR_END=0.0, BIAS_LR_FACTOR=1.0,
        CHECKPOINT_PERIOD=5000, GAMMA=0.1, IMS_PER_BATCH=16, LR_SCHEDULER_NAME="WarmupMultiStepLR",
        MAX_ITER=40000, MOMENTUM=0.9, NESTEROV=False, NUM_DECAYS=3, REFERENCE_WORLD_SIZE=0,
        RESCALE_INTERVAL=False, STEPS=(30000,), WARMUP_FACTOR=0.001, WARMUP_ITERS=1000,
        WARMUP_METHOD="linear", WEIGHT_DECAY=0.0001, WEIGHT_DECAY_BIAS=-1.0, WEIGHT_DECAY_NORM=0.0),
    **_section("SOLVER.CLIP_GRADIENTS", CLIP_TYPE="value", CLIP_VALUE=1.0, ENABLED=False,
        NORM_TYPE=2.0),
    **_section("TEST.AUG", ENABLED=False, FLIP=True, MAX_SIZE=4000,
        MIN_SIZES=(400, 500, 600, 700, 800, 900, 1000, 1100, 1200)),
    **_section("TEST", DETECTIONS_PER_IMAGE=100, EVAL_PERIOD=0, EXPECTED_RESULTS=(),
        KEYPOINT_OKS_SIGMAS=()),
    **_section("TEST.PRECISE_BN", ENABLED=False),
}
# fmt: on

WITHOUT_EFFECT = (
    "CUDNN_BENCHMARK",
    "FLOAT32_PRECISION",
    "GLOBAL.",
    "VIS_PERIOD",
    "TEST.PRECISE_BN.NUM_ITER",
    "MODEL.PANOPTIC_FPN.",
    "MODEL.SEM_SEG_HEAD.",
    "MODEL.ANCHOR_GENERATOR.ANGLES",
    "DATASETS.PRECOMPUTED_PROPOSAL_",
    "DATASETS.PROPOSAL_FILES_",
)
"""Prefixes of the keys that tune detectron2's speed and logging, or belong to refused models."""

_IF_NONE = {
    "SOLVER.WEIGHT_DECAY_BIAS": -1.0,
    "SOLVER.WEIGHT_DECAY_NORM": -1.0,
    "SOLVER.BIAS_LR_FACTOR": 1.0,
}
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_LONGEST_EXPRESSION = 300

Computed = float | tuple["Computed", ...]
"""A number, or tuples of numbers to any depth."""


def value_of(setting: Setting) -> object:
    """Convert a setting of one of detectron2's keys to the type of that key's default."""
    key, written = setting.key, setting.written
    try:
        if key in _IF_NONE and written in (None, "None"):
            return _IF_NONE[key]
        if key.endswith(".NORM_TYPE") and str(written).lstrip(".").lower() == "inf":
            return -1.0
        if key == "MODEL.ANCHOR_GENERATOR.SIZES" and " for " in str(written):
            return _anchor_sizes(written)
        return convert(f"detectron2's {key}", written, DEFAULTS[key])
    except Unacceptable as wanted:
        raise InputError(f"{setting.place}{key} must be {wanted}, but is {written!r}.") from None


def _anchor_sizes(written: object) -> Computed:
    """Compute anchor sizes that are written as a Python expression, in a list of one text.

    RetinaNet's base config has them under a tag that calls `eval`. Here only arithmetic is allowed.
    """
    match written:
        case [str() as text] if len(text) <= _LONGEST_EXPRESSION and text.count(" for ") <= 2:
            with suppress(ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):
                return _computed(ast.parse(text.strip(), mode="eval").body, {})
    raise Unacceptable("lists of numbers, or short arithmetic on them")


def _computed(node: ast.expr, names: dict[str, Computed]) -> Computed:
    """Evaluate numbers, arithmetic, lists and list comprehensions. `names` are loop variables."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=name):
            return names[name]
        case ast.BinOp(left, operation, right):
            first = _computed(left, names)
            second = _computed(right, names)
            if isinstance(first, float) and isinstance(second, float):
                return float(_OPERATORS[type(operation)](first, second))
        case ast.List(items) | ast.Tuple(items):
            return tuple(_computed(item, names) for item in items)
        case ast.ListComp(item, [ast.comprehension(ast.Name(id=name), values, [], _)]):
            sequence = _computed(values, names)
            if isinstance(sequence, tuple):
                return tuple(_computed(item, names | {name: value}) for value in sequence)
    raise ValueError(node)
