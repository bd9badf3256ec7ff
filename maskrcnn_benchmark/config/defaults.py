"""Every config key, with its default, its documentation and the values that it accepts."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from maskrcnn_benchmark.utils.run_files import BEST


class Rule(NamedTuple):
    """A test of a key's value, and the words that complete "The key must be ..."."""

    accepts: Callable[[Any], object]
    description: str


def one_of(*choices: str) -> Rule:
    """The rule that a value is one of the `choices`."""
    return Rule(choices.__contains__, "one of " + ", ".join(map(repr, choices)))


def within(low: float, high: float = math.inf) -> Rule:
    """The rule that a number lies from `low` to `high`, both included."""
    description = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return Rule(lambda value: low <= value <= high, description)


NOT_NEGATIVE = within(0)
POSITIVE = Rule(lambda value: value > 0, "above 0")
AT_MOST_ONE = Rule(lambda value: value <= 1, "at most 1")
FRACTION = within(0, 1)
OPEN_FRACTION = Rule(lambda value: 0 < value < 1, "above 0 and below 1")
POSITIVE_FRACTION = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
FRACTION_BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
CLASS_COUNT = Rule(lambda value: value >= 2, "at least 2, as it counts the background")
NORM = one_of("", "FrozenBN", "BN", "SyncBN", "GN", "LN")
BOX_LOSS = one_of("smooth_l1", "l1", "giou", "diou", "ciou")
POOLER_TYPE = one_of("", "ROIAlign", "ROIAlignV2")
ASSIGNMENT = Rule(re.compile(r"\s*\w+\s*=.+").fullmatch, "a list of name=value")
LAYER_FACTOR = Rule(
    re.compile(r"[^=]+=\s*(\d+\.?\d*|\.\d+)(e-?\d+)?\s*").fullmatch, "a list of layer=number"
)
DEVICE = Rule(
    re.compile(r"(cpu|cuda|mps|xpu|meta)(:\d+)?").fullmatch,
    "a device such as 'cpu', 'cuda' or 'cuda:1'",
)
# Inside quotes, a Windows path's backslashes become escapes such as a tab or a line break.
PATH = Rule(
    re.compile(r"[^\x00-\x1f]*").fullmatch,
    "free of control characters (write paths with forward slashes)",
)


class Key(NamedTuple):
    """The definition of one config key: its default, its text in the manual, and its checks."""

    default: object
    """The default also fixes the key's type."""
    text: str
    rule: Rule | None = None
    """In a list, the rule applies to each item."""
    length: int | None = None
    """The number of items that a list must have."""
    item: type | None = None
    """The type of a list's items, if not the default's. `object` leaves them as written."""


# The formatter would give each argument of a long entry a line of its own.
# fmt: off
KEYS: dict[str, Key] = {
    "OUTPUT_DIR": Key(".",
        "The run's folder, which holds its checkpoints, logs and results.", PATH),
    "IMPORTS": Key((),
        "Your own modules or .py files, which are run first. They are added to those of a base "
        "config.", PATH, item=str),
    "SEED": Key(-1,
        "The seed of weights, sampling and augmentation. If it is negative, one is drawn and "
        "logged."),
    "DETERMINISTIC": Key(False,
        "Use only deterministic algorithms, so that runs on a GPU repeat and resume bit for "
        "bit too."),
    "RANK_TIMEOUT": Key(120.0,
        "How many seconds another rank may give no sign of life before training ends.", within(5)),
    "DTYPE": Key("float32",
        'The precision of the network; "auto" is the fastest that the device runs natively.',
        one_of("float32", "float16", "bfloat16", "auto")),
    "AMP_VERBOSE": Key(False, "This option of apex has no effect."),
    "PATHS_CATALOG": Key(str(Path(__file__).with_name("paths_catalog.py")),
        "A Python file that defines DatasetCatalog and ModelCatalog.", PATH),
    "PER_EPOCH_EVAL": Key(False,
        "Evaluate after each epoch, and stop once the MLPERF targets are met."),
    "SAVE_CHECKPOINTS": Key(True, "Write checkpoints."),
    "TRACKERS": Key((),
        "The experiment trackers that also get the run's curves and pictures.",
        one_of("wandb", "mlflow"), item=str),
    "MLPERF.MIN_BBOX_MAP": Key(0.377,
        "The box AP that PER_EPOCH_EVAL must reach, as a fraction.", FRACTION),
    "MLPERF.MIN_SEGM_MAP": Key(0.339,
        "The mask AP that PER_EPOCH_EVAL must reach, as a fraction.", FRACTION),
    "MLPERF.MIN_TOP1": Key(0.759,
        "The top-1 accuracy that a classifier must reach under PER_EPOCH_EVAL, as a fraction.",
        FRACTION),
    "MLPERF.EVAL_EPOCHS": Key((1, 1),
        "The first epoch after which PER_EPOCH_EVAL evaluates, and the epochs between evaluations.",
        POSITIVE, length=2),
    "MLPERF.LOG": Key(False, "Time the run by MLPerf's rules, and write mlperf.log."),
    "MLPERF.DIVISION": Key("open",
        "The division that MLPerf's log names.", one_of("closed", "open")),
    "MLPERF.ORG": Key("unnamed", "The organisation that MLPerf's log names."),
    "MLPERF.PLATFORM": Key("unnamed", "The system that MLPerf's log names."),
    "MLPERF.STATUS": Key("research",
        "The availability of the system, as MLPerf's log states it.",
        one_of("cloud", "onprem", "preview", "research")),
    "MLPERF.CACHE_CLEARED": Key(False,
        "Whether you dropped the system's file cache before the run."),
    "DATASETS.TRAIN": Key((),
        "The training sets, as catalog names or paths of annotation files.", PATH, item=str),
    "DATASETS.TEST": Key((), "The test sets, each of which is scored on its own.", PATH, item=str),
    "DATASETS.HOLD_OUT": Key(0.0,
        "The share of images that is only tested on, in a data set that is in both TRAIN and "
        "TEST.", FRACTION_BELOW_ONE),
    "DATASETS.FINAL_TEST": Key((),
        "The test sets on which the best model is scored once, at the end. They have no part in "
        "choosing it.", PATH, item=str),
    "DATASETS.RESERVED": Key((),
        "Annotation files or folders whose images are never trained on, under any name.", PATH,
        item=str),
    "DATASETS.TRUST_PRELABELS": Key(False,
        "Score against a model's pre-labels too. Set this once a person has checked the "
        "unchanged ones."),
    "DATASETS.MAX_UNREAD": Key(0.1,
        "The share of label files that may stay unread before the data is refused.", FRACTION),
    "DATASETS.KEEP_INCOMPLETE_IMAGES": Key(False,
        "Also use images that have an unusable object or a region to ignore, and take that for "
        "background."),
    "DATASETS.UNLABELLED_AS_BACKGROUND": Key(False,
        "Take images without labels for background, even where the labelling looks unfinished."),
    "DATASETS.PREDICTIONS_AS_LABELS": Key(False,
        "Accept a folder's annotations as labels even if all of them have scores, as predictions "
        "do."),
    "DATALOADER.NUM_WORKERS": Key(4,
        "How many threads load data on each rank, or processes for a Dataset of your own; 0 "
        "loads in the main thread.", NOT_NEGATIVE),
    "DATALOADER.CACHE_MEGABYTES": Key(0,
        "How many megabytes of decoded training images to keep in memory, over all ranks of a "
        "machine.", NOT_NEGATIVE),
    "DATALOADER.ON_DEVICE": Key(False,
        "Decode all of a classifier's images once, and keep them on the device."),
    "DATALOADER.SIZE_DIVISIBILITY": Key(0,
        "Pad batches to a multiple of this many pixels; 0 adds no such padding.", NOT_NEGATIVE),
    "DATALOADER.ASPECT_RATIO_GROUPING": Key(True,
        "Batch wide images apart from tall ones, which saves padding."),
    "DATALOADER.KEEP_EMPTY_IMAGES": Key(False, "Also train on images without objects."),
    "DATALOADER.MIN_KEYPOINTS": Key(-1,
        "How many labelled keypoints an image needs to be trained on; a negative value means 10 "
        "for people, and else 1."),
    "DATALOADER.KEEP_CROWDS": Key(False, "Train on crowd annotations as ordinary objects."),
    "DATALOADER.REPEAT_THRESHOLD": Key(0.0,
        "Repeat the images of rare classes: those that appear in less than this share of all "
        "images.", FRACTION),
    "DATALOADER.REPEAT_POWER": Key(0.5,
        "How strongly a rare class's images are repeated: REPEAT_THRESHOLD over the class's "
        "share of images is raised to this power.", POSITIVE),
    "DATALOADER.STRICT": Key(False, "Refuse annotations that would otherwise be repaired."),
    "DATALOADER.EPOCH_ROUNDING": Key("up",
        'How the number of steps in an epoch is rounded: "up", "down" (dropping the rest), or '
        'down plus one for "mlperf".', one_of("up", "down", "mlperf")),
    "INPUT.MIN_SIZE_TRAIN": Key((800,),
        "The lengths that a training image's short side is resized to; one is drawn for each "
        "image.", POSITIVE),
    "INPUT.MAX_SIZE_TRAIN": Key(1333,
        "The most pixels that a resized training image may have on its long side.", POSITIVE),
    "INPUT.MIN_SIZE_TEST": Key(800,
        "The length that a test image's short side is resized to.", POSITIVE),
    "INPUT.MAX_SIZE_TEST": Key(1333,
        "The most pixels that a resized test image may have on its long side.", POSITIVE),
    "INPUT.FIXED_SIZE": Key((),
        "Stretch every image to this (width, height), in place of the MIN_SIZE and MAX_SIZE "
        "keys.", POSITIVE, item=int),
    "INPUT.TILE_SCALE": Key(0.0,
        "Scale every image by this factor in place of resizing it, train on crops of it, and "
        "detect in tiles of the test size; 0 is off.", within(0, 16)),
    "INPUT.INTENSITY_RANGE": Key((),
        "The values of black and white in images of more than 8 bits: one pair, or a pair for "
        "each of CHANNELS in turn. If empty, a new run measures them.", item=float),
    "INPUT.CHANNELS": Key((),
        "The channels that the model sees, counted from 1: one as grey, up to three as red, "
        "green and blue, or up to 16 bands. If empty, `train --data` takes all bands, and "
        "otherwise an image that is not just grey or RGB is refused.", POSITIVE, item=int),
    "INPUT.SHOWN_CHANNELS": Key((),
        "The one to three of CHANNELS that pictures show; empty is the first three.", POSITIVE,
        item=int),
    "INPUT.CHANNEL_SHARES": Key((),
        "How much each of more than three CHANNELS counts at the start of a run from RGB weights; "
        "empty is equally. `train --data` measures them.", POSITIVE, item=float),
    "INPUT.SCALE_JITTER": Key((1.0, 1.0),
        "After resizing, scale each training image by a random factor in this range, and crop it "
        "at random.", POSITIVE, length=2),
    "INPUT.CROP_SIZE": Key((),
        "The (width, height) that training images are cropped to after SCALE_JITTER; empty is "
        "their size before it.", POSITIVE, item=int),
    "INPUT.WINDOW_TYPE": Key("", "Train on a random window of each image, cut before resizing.",
        one_of("", "relative", "relative_range", "absolute", "absolute_range")),
    "INPUT.WINDOW_SIZE": Key((0.9, 0.9),
        'The (height, width) of the window that WINDOW_TYPE cuts. For "relative_range" it is the '
        'least size, and for "absolute_range" the bounds of both sides.', POSITIVE, length=2),
    "INPUT.LEAST_SHOWN": Key(0.4,
        "The share of an object's box that must lie inside a crop for the object to count there.",
        FRACTION),
    "INPUT.CROP_AT_OBJECTS": Key(0.0,
        "The share of training crops that are laid over an object. With tiles, it is at least a "
        "half.", FRACTION),
    "INPUT.COPY_PASTE_PROB_TRAIN": Key(0.0,
        "The chance of pasting some objects of another image, by their masks, onto a training "
        "image.", FRACTION),
    "INPUT.ANTIALIAS": Key(True, "Average over pixels when shrinking an image."),
    "INPUT.FAST_TRAIN": Key(False,
        "Decode a detector's training JPEGs at reduced size, and resize and jitter in OpenCV. "
        "Pixels differ slightly."),
    "INPUT.TO_BGR255": Key(True, "Feed the network BGR in 0..255 instead of RGB in 0..1."),
    "INPUT.PIXEL_MEAN": Key([102.9801, 115.9465, 122.7717],
        "The values that are subtracted from an image's channels, after TO_BGR255."),
    "INPUT.PIXEL_STD": Key([1.0, 1.0, 1.0],
        "The values that an image's channels are divided by, after PIXEL_MEAN is subtracted.",
        POSITIVE),
    "INPUT.HORIZONTAL_FLIP_PROB_TRAIN": Key(0.5,
        "The chance of mirroring a training image left to right.", FRACTION),
    "INPUT.VERTICAL_FLIP_PROB_TRAIN": Key(0.0,
        "The chance of mirroring a training image top to bottom.", FRACTION),
    "INPUT.QUARTER_TURNS": Key(False,
        "Turn each training image by none, one, two or three right angles."),
    "INPUT.TURN_PROB_TRAIN": Key(0.0,
        "The chance of turning a training image by a random angle.", FRACTION),
    "INPUT.TURN_DEGREES": Key(45.0,
        "The largest such angle, in either direction.", within(0, 180)),
    "INPUT.SAFE_FLIPS": Key(True,
        "Turn off flips, turns and mirrored test views that would mislabel classes or keypoints."),
    "INPUT.BRIGHTNESS": Key(0.0,
        "Scale a training image's brightness by a random factor within this distance of 1.",
        NOT_NEGATIVE),
    "INPUT.CONTRAST": Key(0.0,
        "Scale a training image's contrast by a random factor within this distance of 1.",
        NOT_NEGATIVE),
    "INPUT.SATURATION": Key(0.0,
        "Scale a training image's saturation by a random factor within this distance of 1.",
        NOT_NEGATIVE),
    "INPUT.HUE": Key(0.0,
        "Shift a training image's hue by up to this fraction of the colour circle.",
        within(0, 0.5)),
    "INPUT.TRANSFORMS": Key((),
        "Your own transforms, as names in the TRANSFORMS registry. They change training images "
        "before the built-in augmentation does.", item=str),
    "INPUT.CROP_AREA": Key((1.0, 1.0),
        "The range of the share of an image's area that a classifier's training crop covers.",
        POSITIVE_FRACTION, length=2),
    "INPUT.CROP_RATIO": Key((1.0, 1.0),
        "The range of width over height of a classifier's training crops.", POSITIVE, length=2),
    "INPUT.PAD_AND_CROP": Key(0,
        "Pad a classifier's training images by reflecting this many pixels at each edge, and "
        "crop them back at random.", NOT_NEGATIVE),
    "INPUT.CUTMIX_SIZE": Key(0,
        "The side of the square that CutMix takes from another of a classifier's training "
        "images, with its share of the label.", NOT_NEGATIVE),
    "INPUT.CUTMIX_START": Key(0.0, "The share of the run after which CutMix starts.", FRACTION),
    "MODEL.META_ARCHITECTURE": Key("GeneralizedRCNN",
        'The model family: "GeneralizedRCNN", "HubDetector", "Classifier", or a name in '
        "META_ARCHITECTURES."),
    "MODEL.DEVICE": Key("cpu",
        'The torch device that the model runs on. The default is "cuda" where present, else '
        '"cpu".', DEVICE),
    "MODEL.WEIGHT": Key("",
        "Starting weights: a file, a Hub folder, a URL, or a catalog://, detectron2://, hf:// or "
        "torchvision:// name. Empty is none.", PATH),
    "MODEL.FALLBACK_WEIGHT": Key("",
        "Start from these weights, with a warning, if MODEL.WEIGHT cannot be downloaded.", PATH),
    "MODEL.MATCH_WEIGHTS": Key(False,
        "Take BOX_CONVENTION, ANCHOR_STYLE and RULES from the weights, if they record them. "
        "Unless you override it, also whether classes share a box and a mask."),
    "MODEL.CLASS_NAMES": Key((),
        "The classes of weights that name none: a list in order, or the path of data that has "
        "them.", item=str),
    "MODEL.SKIP_WEIGHTS": Key((),
        "The layers that a new run does not load from MODEL.WEIGHT, by name or shell-style "
        "pattern.", item=str),
    "MODEL.KEEP_CLASSES": Key(False,
        "Keep the classes of MODEL.WEIGHT that the data does not label, beside the data's own."),
    "MODEL.FREEZE": Key((),
        "The layers that are not trained, by name or shell-style pattern.", item=str),
    "MODEL.UNFREEZE_AT": Key(0,
        "The step after which the layers in MODEL.FREEZE are trained too; 0 is never.",
        NOT_NEGATIVE),
    "MODEL.ALLOW_UNUSED_PARAMETERS": Key(False,
        "With several ranks, let a step leave parameters without a gradient, at some cost in "
        "speed."),
    "MODEL.MASK_ON": Key(False, "Add the mask head."),
    "MODEL.KEYPOINT_ON": Key(False, "Add the keypoint head."),
    "MODEL.ROTATED_ON": Key(False, "Add the head for rotated boxes."),
    "MODEL.HEADS.ATTACH": Key(True,
        "Whether MODEL.MASK_ON and MODEL.KEYPOINT_ON attach heads to a detector that has none."),
    "MODEL.HEADS.CHANNELS": Key(64, "The channels of the attached heads' layers.", POSITIVE),
    "MODEL.HEADS.ROIS_PER_IMAGE": Key(32,
        "The most boxes of an image that the attached heads learn from in a step.", POSITIVE),
    "MODEL.HEADS.MASK_RESOLUTION": Key(28, "The side of an attached head's masks.", within(2)),
    "MODEL.HEADS.FIT_BOXES": Key(0.0,
        "The most input pixels by which each edge of a detection's box moves to meet the mask of "
        "an attached head.", NOT_NEGATIVE),
    "MODEL.HEADS.TRAIN_MAPS": Key(False,
        "Let the attached heads' losses train the detector's maps too, which suits a detector "
        "that starts fresh."),
    "MODEL.HEADS.ROTATED_NMS": Key(0.3,
        "The IoU above which a rotated box suppresses a weaker one of its class.", FRACTION),
    "MODEL.CASCADE_ON": Key(False, "Refine boxes in stages, each with a box head of its own."),
    "MODEL.RETINANET_ON": Key(False, "Put RetinaNet in the RPN's place."),
    "MODEL.RPN_ONLY": Key(False,
        "Leave out the RoI heads, so that the model's output is that of its RPN."),
    "MODEL.CLS_AGNOSTIC_BBOX_REG": Key(False,
        "Regress one box for all classes instead of one per class."),
    "MODEL.BOX_CONVENTION": Key("inclusive",
        'A box\'s width is x2 - x1 + 1 when "inclusive", and x2 - x1 when "continuous".',
        one_of("inclusive", "continuous")),
    "MODEL.ROI_ALIGN_ALIGNED": Key(False,
        "Shift RoIs by half a pixel in ROIAlign, so that samples fall on pixel centres."),
    "MODEL.FROZEN_BN_EPS": Key(0.0,
        "The number that frozen batch norms add to the variance.", NOT_NEGATIVE),
    "MODEL.ANCHOR_STYLE": Key("detectron",
        "The project whose rounding and centring the anchors follow.",
        one_of("detectron", "torchvision", "detectron2")),
    "MODEL.ANCHOR_OFFSET": Key(0.0,
        "Where in its cell an anchor is centred, as a share of the stride, if ANCHOR_STYLE is "
        '"detectron2".', FRACTION_BELOW_ONE),
    "MODEL.RULES": Key("original",
        "The project whose rules hold for resizing, ties, empty boxes, pasting masks and "
        "dividing losses.", one_of("original", "detectron2")),
    "MODEL.CASCADE.IOUS": Key((0.5, 0.6, 0.7),
        "The IoU that a proposal needs to be positive, in each stage of the cascade.", FRACTION),
    "MODEL.CASCADE.BBOX_REG_WEIGHTS": Key(
        ((10.0, 10.0, 5.0, 5.0), (20.0, 20.0, 10.0, 10.0), (30.0, 30.0, 15.0, 15.0)),
        "The scales of the box regression targets, in each stage of the cascade.",
        POSITIVE, item=object),
    "MODEL.BACKBONE.CONV_BODY": Key("R-50-C4",
        'The backbone: a name in the BACKBONES registry, or "timm/" and the name of a timm '
        "model."),
    "MODEL.BACKBONE.FREEZE_CONV_BODY_AT": Key(2,
        "How much of a ResNet is frozen: n freezes its stem and its first n - 1 stages, and 0 "
        "nothing."),
    "MODEL.TIMM.NORM": Key("BN",
        "The kind of norm that a timm model's batch norms become.",
        one_of("FrozenBN", "BN", "SyncBN")),
    "MODEL.TIMM.OPTIONS": Key((),
        'Further arguments of timm.create_model, such as "drop_path_rate=0.1".',
        ASSIGNMENT, item=str),
    "MODEL.HUB.CONFIG": Key("",
        "A Hub detector's config for transformers, as JSON. It is taken from MODEL.WEIGHT."),
    "MODEL.HUB.OPTIONS": Key((),
        'Changes to a Hub detector\'s config for transformers, such as "dropout=0.0".',
        ASSIGNMENT, item=str),
    "MODEL.HUB.NUM_CLASSES": Key(81,
        "The number of object classes that a Hub detector tells apart, plus one for the "
        "background.", CLASS_COUNT),
    "MODEL.HUB.PAD_TO": Key((),
        "Pad every image to this (width, height). The network then takes the padding for a part "
        "of the image.", POSITIVE, item=int),
    "MODEL.HUB.SCORE_THRESH": Key(0.0,
        "The score that a Hub detector's detections must exceed.", AT_MOST_ONE),
    "MODEL.HUB.DETECTIONS_PER_IMG": Key(0,
        "The most detections of a Hub detector in one image; 0 is as many as it has queries.",
        NOT_NEGATIVE),
    "MODEL.HUB.MERGING_NMS": Key(0.7,
        "The IoU at which NMS merges a Hub detector's test-time views. One view needs no NMS.",
        AT_MOST_ONE),
    "MODEL.SPEEDY.WIDTHS": Key((32, 64, 256, 512),
        "The channels of the SpeedyNet backbone: of its 1x1 convolution, then of each group.",
        POSITIVE),
    "MODEL.CLASSIFIER.NUM_CLASSES": Key(1000,
        "The number of a classifier's classes, which include no background.", POSITIVE),
    "MODEL.CLASSIFIER.POOLING": Key("average",
        "How a classifier reduces its feature map to a vector.", one_of("average", "max")),
    "MODEL.CLASSIFIER.BIAS": Key(True, "Give a classifier's linear layer a bias."),
    "MODEL.CLASSIFIER.LOGIT_SCALE": Key(1.0,
        "The factor that a classifier's logits are multiplied by.", POSITIVE),
    "MODEL.CLASSIFIER.LABEL_SMOOTHING": Key(0.0,
        "The share of each label that is spread over all classes.", FRACTION),
    "MODEL.CLASSIFIER.SUM_LOSS": Key(False,
        "Sum the loss over the images of a step, on all ranks, instead of averaging it."),
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": Key(1024,
        "The channels of the feature maps that the heads receive.", POSITIVE),
    "MODEL.RESNETS.STEM_OUT_CHANNELS": Key(64, "The channels of the ResNet's stem.", POSITIVE),
    "MODEL.RESNETS.RES2_OUT_CHANNELS": Key(256,
        "The channels of the ResNet's first stage; each later stage doubles them.", POSITIVE),
    "MODEL.RESNETS.NUM_GROUPS": Key(1,
        "The number of groups in the ResNet's 3x3 convolutions; more than 1 makes a ResNeXt.",
        POSITIVE),
    "MODEL.RESNETS.WIDTH_PER_GROUP": Key(64,
        "The channels of each group of a 3x3 convolution, in the ResNet's first stage.", POSITIVE),
    "MODEL.RESNETS.STRIDE_IN_1X1": Key(True,
        "Put a block's stride on its first 1x1 convolution instead of the 3x3."),
    "MODEL.RESNETS.RES5_DILATION": Key(1,
        "The dilation of the ResNet stage that is a C4 model's head; above 1 it replaces the "
        "stride.", POSITIVE),
    "MODEL.RESNETS.BODY_DILATION": Key(1,
        "The dilation of a C5 body's last stage; above 1 it replaces the stride, which makes a "
        "DC5 body.", POSITIVE),
    "MODEL.RESNETS.STEM_FUNC": Key("StemWithFixedBatchNorm",
        "The kind of stem that the ResNet starts with."),
    "MODEL.RESNETS.TRANS_FUNC": Key("BottleneckWithFixedBatchNorm",
        "The kind of residual block that the ResNet is made of."),
    "MODEL.RESNETS.NORM": Key("", "The norm in the ResNet; empty follows TRANS_FUNC.", NORM),
    "MODEL.RESNETS.STAGE_WITH_DCN": Key((False, False, False, False),
        "Whether the 3x3 convolutions are deformable, in each of the ResNet's four stages.",
        length=4),
    "MODEL.RESNETS.WITH_MODULATED_DCN": Key(False,
        "Have deformable convolutions also learn a weight for each sample."),
    "MODEL.RESNETS.DEFORMABLE_GROUPS": Key(1,
        "How many groups of channels have offsets of their own in a deformable convolution.",
        POSITIVE),
    "MODEL.FPN.USE_GN": Key(False, "Put a group norm after the pyramid's convolutions."),
    "MODEL.FPN.NORM": Key("", "The norm in the pyramid; empty follows USE_GN.", NORM),
    "MODEL.FPN.USE_RELU": Key(False, "Put a ReLU after the pyramid's convolutions."),
    "MODEL.FPN.FUSE_TYPE": Key("sum",
        "How a pyramid level is joined with the one above.", one_of("sum", "avg")),
    "MODEL.FPN.FIRST_STAGE": Key(0,
        "The body's first stage that gets a pyramid level, counted from 1; 0 means 1, or 2 for "
        "RetinaNet.", within(0, 4)),
    "MODEL.GROUP_NORM.NUM_GROUPS": Key(32,
        "The number of groups in each group norm; -1 when DIM_PER_GP is set."),
    "MODEL.GROUP_NORM.DIM_PER_GP": Key(-1,
        "The channels in each group of a group norm; -1 when NUM_GROUPS is set."),
    "MODEL.GROUP_NORM.EPSILON": Key(1e-5,
        "The number that group norms add to the variance.", NOT_NEGATIVE),
    "MODEL.RPN.RPN_HEAD": Key("SingleConvRPNHead",
        "The RPN's head, as a name in the RPN_HEADS registry."),
    "MODEL.RPN.NUM_CONVS": Key(1,
        "How many 3x3 convolutions come before the RPN's predictors.", POSITIVE),
    "MODEL.RPN.CONV_WIDTHS": Key((),
        "The channels of each 3x3 convolution of the RPN, in place of NUM_CONVS; -1 is the "
        "backbone's.", Rule(lambda value: value > 0 or value == -1, "above 0, or -1"), item=int),
    "MODEL.RPN.MAPS": Key((),
        "The backbone's feature maps that have anchors, counted from 0; empty is all. RetinaNet "
        "follows this too.", NOT_NEGATIVE, item=int),
    "MODEL.RPN.USE_FPN": Key(False, "Make proposals from every level of a pyramid."),
    "MODEL.RPN.ANCHOR_SIZES": Key((32, 64, 128, 256, 512),
        "The sides of the RPN's anchors, in input pixels. A pyramid has one entry for each "
        "level.", POSITIVE, item=object),
    "MODEL.RPN.ANCHOR_STRIDE": Key((16,),
        "The stride of each of the RPN's feature maps, in input pixels.", POSITIVE),
    "MODEL.RPN.ASPECT_RATIOS": Key((0.5, 1.0, 2.0),
        "The heights over widths of the RPN's anchors, or a list of them for each level.",
        POSITIVE, item=object),
    "MODEL.RPN.STRADDLE_THRESH": Key(0,
        "The RPN's loss ignores anchors that leave the image by more pixels than this; -1 keeps "
        "all."),
    "MODEL.RPN.FG_IOU_THRESHOLD": Key(0.7,
        "An anchor of the RPN is positive if its IoU with an object is at least this.", FRACTION),
    "MODEL.RPN.BG_IOU_THRESHOLD": Key(0.3,
        "An anchor of the RPN is negative if its IoU with every object is below this.", FRACTION),
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": Key(256,
        "How many anchors are sampled from each image for the RPN's loss.", POSITIVE),
    "MODEL.RPN.POSITIVE_FRACTION": Key(0.5,
        "The largest share of positives among the anchors that are sampled for the RPN's loss.",
        FRACTION),
    "MODEL.RPN.BOX_LOSS": Key("smooth_l1", "The loss of the RPN's box regression.", BOX_LOSS),
    "MODEL.RPN.BOX_LOSS_WEIGHT": Key(1.0,
        "The factor that the RPN's box loss is multiplied by.", NOT_NEGATIVE),
    "MODEL.RPN.SMOOTH_L1_BETA": Key(1 / 9,
        "The error at which the RPN's smooth L1 loss turns from quadratic to linear.",
        NOT_NEGATIVE),
    "MODEL.RPN.OBJECTNESS_WEIGHT": Key(1.0,
        "The factor that the RPN's objectness loss is multiplied by.", NOT_NEGATIVE),
    "MODEL.RPN.BBOX_REG_WEIGHTS": Key((1.0, 1.0, 1.0, 1.0),
        "The scales of the RPN's regression targets: x, y, width, height.", POSITIVE, length=4),
    "MODEL.RPN.PRE_NMS_TOP_N_TRAIN": Key(12000,
        "How many proposals enter NMS in training, for each level of each image.", POSITIVE),
    "MODEL.RPN.PRE_NMS_TOP_N_TEST": Key(6000,
        "How many proposals enter NMS in testing, for each level of each image.", POSITIVE),
    "MODEL.RPN.POST_NMS_TOP_N_TRAIN": Key(2000,
        "How many proposals are kept after NMS in training, for each level of each image.",
        POSITIVE),
    "MODEL.RPN.POST_NMS_TOP_N_TEST": Key(1000,
        "How many proposals are kept after NMS in testing, for each level of each image.",
        POSITIVE),
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": Key(2000,
        "How many proposals are kept over all pyramid levels in training.", POSITIVE),
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": Key(2000,
        "How many proposals of each image are kept over all pyramid levels in testing.", POSITIVE),
    "MODEL.RPN.FPN_POST_NMS_PER_BATCH": Key(True,
        "Have FPN_POST_NMS_TOP_N_TRAIN count a device's whole batch instead of each image."),
    "MODEL.RPN.NMS_THRESH": Key(0.7,
        "The IoU at which a proposal suppresses a weaker one.", AT_MOST_ONE),
    "MODEL.RPN.MIN_SIZE": Key(0.0,
        "The smallest side that a proposal may have, in input pixels.", NOT_NEGATIVE),
    "MODEL.ROI_HEADS.USE_FPN": Key(False,
        "This key has no effect, since each head's POOLER_SCALES choose its levels."),
    "MODEL.ROI_HEADS.FIRST_MAP": Key(0,
        "The first of the backbone's feature maps that the RoI heads pool from, counted from 0.",
        NOT_NEGATIVE),
    "MODEL.ROI_HEADS.APPEND_TRUTH": Key(True,
        "Add the ground-truth boxes to the proposals in training."),
    "MODEL.ROI_HEADS.TRAIN_ON_PRED_BOXES": Key(False,
        "Learn masks and keypoints in the box head's boxes instead of in the proposals."),
    "MODEL.ROI_HEADS.EXTRA": Key((),
        "Further RoI heads, as names in the ROI_HEADS registry.", item=str),
    "MODEL.ROI_HEADS.FG_IOU_THRESHOLD": Key(0.5,
        "A proposal is positive if its IoU with an object is at least this.", FRACTION),
    "MODEL.ROI_HEADS.BG_IOU_THRESHOLD": Key(0.5,
        "A proposal is background if its IoU with every object is below this.", FRACTION),
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": Key(512,
        "How many proposals are sampled from each image for the RoI heads' losses.", POSITIVE),
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": Key(0.25,
        "The largest share of positives among the proposals that are sampled for the RoI heads.",
        FRACTION),
    "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": Key((10.0, 10.0, 5.0, 5.0),
        "The scales of the box head's regression targets: x, y, width, height.",
        POSITIVE, length=4),
    "MODEL.ROI_HEADS.PADDING": Key("auto",
        'Whether the RoI heads "keep" fixed shapes or "drop" the work on padding; "auto" keeps '
        "them on CUDA.", one_of("auto", "keep", "drop")),
    "MODEL.ROI_HEADS.SCORE_THRESH": Key(0.05,
        "The score that an R-CNN's detections must exceed.", AT_MOST_ONE),
    "MODEL.ROI_HEADS.MIN_SIZE": Key(0.0,
        "The smallest side that a detection may have, in input pixels.", NOT_NEGATIVE),
    "MODEL.ROI_HEADS.NMS": Key(0.5,
        "The IoU at which an R-CNN's detection suppresses a weaker one of its class.", AT_MOST_ONE),
    "MODEL.ROI_HEADS.BOX_VOTING": Key(False,
        "Give each detection the weighted mean of its box and those that it suppresses."),
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": Key(100, "The most detections of an R-CNN in one image."),
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": Key(81,
        "The number of object classes that the box head tells apart, plus one for the "
        "background.", CLASS_COUNT),
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": Key("ResNet50Conv5ROIFeatureExtractor",
        "The hidden layers of the box head, as a name in the ROI_BOX_FEATURE_EXTRACTORS "
        "registry."),
    "MODEL.ROI_BOX_HEAD.PREDICTOR": Key("FastRCNNPredictor",
        "The output layers of the box head, as a name in the ROI_BOX_PREDICTOR registry."),
    "MODEL.ROI_BOX_HEAD.BOX_LOSS": Key("smooth_l1",
        "The loss of the box head's box regression.", BOX_LOSS),
    "MODEL.ROI_BOX_HEAD.BOX_LOSS_WEIGHT": Key(1.0,
        "The factor that the box head's box loss is multiplied by.", NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA": Key(1.0,
        "The error at which the box head's smooth L1 loss turns from quadratic to linear.",
        NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.SIGMOID": Key(False,
        "Score each class on its own with a sigmoid, in place of a softmax."),
    "MODEL.ROI_BOX_HEAD.FEDERATED_CLASSES": Key(0,
        "How many classes the federated loss covers in a step: those in the batch, and others "
        "drawn up to this number. It needs SIGMOID.", NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.FEDERATED_POWER": Key(0.5,
        "The federated loss draws classes in proportion to this power of their number of images.",
        NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": Key(14,
        "The side of the features that the box head pools from each RoI.", POSITIVE),
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": Key("",
        'The ROIAlign of the box head: "ROIAlignV2" is aligned, and empty follows '
        "MODEL.ROI_ALIGN_ALIGNED.", POOLER_TYPE),
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": Key(0,
        "How many samples the box head's ROIAlign takes along each side of a bin; 0 adapts to "
        "the RoI's size.", NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": Key((0.0625,),
        "The scale, or one over the stride, of each level that the box head pools from.", POSITIVE),
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": Key(1024,
        "The width of the box head's hidden linear layers.", POSITIVE),
    "MODEL.ROI_BOX_HEAD.NUM_STACKED_CONVS": Key(4,
        "How many convolutions FPNXconv1fcFeatureExtractor has.", NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.NUM_FCS": Key(1,
        "How many linear layers follow the convolutions of FPNXconv1fcFeatureExtractor.",
        NOT_NEGATIVE),
    "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": Key(256,
        "The channels of FPNXconv1fcFeatureExtractor's convolutions.", POSITIVE),
    "MODEL.ROI_BOX_HEAD.DILATION": Key(1,
        "The dilation of FPNXconv1fcFeatureExtractor's convolutions.", POSITIVE),
    "MODEL.ROI_BOX_HEAD.USE_GN": Key(False, "Put group norms into the box head's hidden layers."),
    "MODEL.ROI_BOX_HEAD.NORM": Key("",
        "The norm in the box head's hidden layers; empty follows USE_GN.", NORM),
    "MODEL.ROI_MASK_HEAD.FEATURE_EXTRACTOR": Key("ResNet50Conv5ROIFeatureExtractor",
        "The hidden layers of the mask head, as a name in the ROI_MASK_FEATURE_EXTRACTORS "
        "registry."),
    "MODEL.ROI_MASK_HEAD.PREDICTOR": Key("MaskRCNNC4Predictor",
        "The output layers of the mask head, as a name in the ROI_MASK_PREDICTOR registry."),
    "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": Key(True,
        "Have the mask head use the box head's feature extractor."),
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": Key(14,
        "The side of the features that the mask head pools from each RoI.", POSITIVE),
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": Key("",
        'The ROIAlign of the mask head: "ROIAlignV2" is aligned, and empty follows '
        "MODEL.ROI_ALIGN_ALIGNED.", POOLER_TYPE),
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": Key(0,
        "How many samples the mask head's ROIAlign takes along each side of a bin; 0 adapts to "
        "the RoI's size.", NOT_NEGATIVE),
    "MODEL.ROI_MASK_HEAD.POOLER_SCALES": Key((0.0625,),
        "The scale, or one over the stride, of each level that the mask head pools from.",
        POSITIVE),
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": Key((256, 256, 256, 256),
        "The channels of each of the mask head's hidden convolutions.", POSITIVE),
    "MODEL.ROI_MASK_HEAD.UPSAMPLED_CHANNELS": Key(0,
        "The channels after the mask head's upsampling; 0 is the last of CONV_LAYERS.",
        NOT_NEGATIVE),
    "MODEL.ROI_MASK_HEAD.START_AT_CHANCE": Key(False,
        "Start the mask head's last layer near zero, so that the first masks are undecided, not "
        "wrong."),
    "MODEL.ROI_MASK_HEAD.REFINEMENT": Key(0,
        "Redraw the cells along each mask's outline with this many points a side, from the "
        "image's pixels; 0 is off.", within(0, 32)),
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC": Key(False, "Predict one mask for all classes."),
    "MODEL.ROI_MASK_HEAD.DILATION": Key(1,
        "The dilation of the mask head's hidden convolutions.", POSITIVE),
    "MODEL.ROI_MASK_HEAD.MLP_HEAD_DIM": Key(1024,
        "This key has no effect on the built-in heads.", POSITIVE),
    "MODEL.ROI_MASK_HEAD.USE_GN": Key(False, "Put group norms into the mask head's hidden layers."),
    "MODEL.ROI_MASK_HEAD.NORM": Key("",
        "The norm in the mask head's hidden layers; empty follows USE_GN.", NORM),
    "MODEL.ROI_MASK_HEAD.RESOLUTION": Key(14,
        "The side of the predicted masks and of their targets.", POSITIVE),
    "MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE": Key(0,
        "Learn masks from a random sample of the positive RoIs, of this many per image. A batch "
        "shares that number, and 0 takes all.", NOT_NEGATIVE),
    "MODEL.ROI_MASK_HEAD.SLOTS_PER_IMAGE": Key(0,
        "How many training RoIs per image the mask head has room for. A batch shares that room, "
        "and 0 allows for the worst case.", NOT_NEGATIVE),
    "MODEL.ROI_MASK_HEAD.ORIGINAL_PASTING": Key(False,
        "Paste the masks of continuous boxes by the original's rule, about a pixel too wide. "
        "torchvision's own weights do so by themselves."),
    "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS": Key(False,
        "Have the model return masks that are pasted into the image, instead of probabilities in "
        "each box."),
    "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD": Key(0.5,
        "The probability above which a pixel of a pasted mask is set; a negative value keeps the "
        "probabilities.", AT_MOST_ONE),
    "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": Key(17, "How many keypoints each object has.", POSITIVE),
    "MODEL.ROI_KEYPOINT_HEAD.FEATURE_EXTRACTOR": Key("KeypointRCNNFeatureExtractor",
        "The hidden layers of the keypoint head, as a name in the "
        "ROI_KEYPOINT_FEATURE_EXTRACTORS registry."),
    "MODEL.ROI_KEYPOINT_HEAD.PREDICTOR": Key("KeypointRCNNPredictor",
        "The output layers of the keypoint head, as a name in the ROI_KEYPOINT_PREDICTOR "
        "registry."),
    "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": Key(True,
        "Have the keypoint head use the box head's feature extractor."),
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION": Key(14,
        "The side of the features that the keypoint head pools from each RoI.", POSITIVE),
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_TYPE": Key("",
        'The ROIAlign of the keypoint head: "ROIAlignV2" is aligned, and empty follows '
        "MODEL.ROI_ALIGN_ALIGNED.", POOLER_TYPE),
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_SAMPLING_RATIO": Key(0,
        "How many samples the keypoint head's ROIAlign takes along each side of a bin; 0 adapts "
        "to the RoI's size.", NOT_NEGATIVE),
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_SCALES": Key((0.0625,),
        "The scale, or one over the stride, of each level that the keypoint head pools from.",
        POSITIVE),
    "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": Key((512,) * 8,
        "The channels of each of the keypoint head's hidden convolutions.", POSITIVE),
    "MODEL.ROI_KEYPOINT_HEAD.NORM": Key("",
        "The norm in the keypoint head's hidden layers; empty is none.", NORM),
    "MODEL.ROI_KEYPOINT_HEAD.MLP_HEAD_DIM": Key(1024,
        "This key has no effect on the built-in heads.", POSITIVE),
    "MODEL.ROI_KEYPOINT_HEAD.LOSS_WEIGHT": Key(1.0,
        "The factor that the keypoint loss is multiplied by.", NOT_NEGATIVE),
    "MODEL.ROI_KEYPOINT_HEAD.MEAN_OVER_VISIBLE": Key(True,
        "Divide the keypoint loss by the number of visible keypoints, instead of by the most "
        "there can be."),
    "MODEL.ROI_KEYPOINT_HEAD.RESOLUTION": Key(14,
        "The side of the keypoints' heat maps.", POSITIVE),
    "MODEL.RETINANET.NUM_CLASSES": Key(81,
        "The number of object classes that RetinaNet tells apart, plus one for the background.",
        CLASS_COUNT),
    "MODEL.RETINANET.BACKGROUND_CHANNEL": Key(False,
        "Keep an output for label 0, as torchvision's weights have."),
    "MODEL.RETINANET.ANCHOR_SIZES": Key((32, 64, 128, 256, 512),
        "The side of RetinaNet's smallest anchors on each level, in input pixels.",
        POSITIVE, item=object),
    "MODEL.RETINANET.ANCHOR_STRIDES": Key((8, 16, 32, 64, 128),
        "The stride of each of RetinaNet's levels, in input pixels.", POSITIVE),
    "MODEL.RETINANET.ASPECT_RATIOS": Key((0.5, 1.0, 2.0),
        "The heights over widths of RetinaNet's anchors, or a list of them for each level.",
        POSITIVE, item=object),
    "MODEL.RETINANET.OCTAVE": Key(2.0, "The factor that one level's anchor sizes span.", POSITIVE),
    "MODEL.RETINANET.SCALES_PER_OCTAVE": Key(3,
        "How many sizes of anchor each of RetinaNet's levels has.", POSITIVE),
    "MODEL.RETINANET.STRADDLE_THRESH": Key(0,
        "This key has no effect, since RetinaNet's loss uses every anchor."),
    "MODEL.RETINANET.USE_C5": Key(True,
        "Compute the pyramid level P6 from the backbone's C5 instead of from P5."),
    "MODEL.RETINANET.NUM_CONVS": Key(4,
        "How many convolutions RetinaNet's class tower and box tower each have.", NOT_NEGATIVE),
    "MODEL.RETINANET.NORM": Key("", "The norm in RetinaNet's towers; empty is none.", NORM),
    "MODEL.RETINANET.PRIOR_PROB": Key(0.01,
        "The score that an untrained RetinaNet gives every class.", OPEN_FRACTION),
    "MODEL.RETINANET.FG_IOU_THRESHOLD": Key(0.5,
        "An anchor of RetinaNet is positive if its IoU with an object is at least this.", FRACTION),
    "MODEL.RETINANET.BG_IOU_THRESHOLD": Key(0.4,
        "An anchor of RetinaNet is negative if its IoU with every object is below this.", FRACTION),
    "MODEL.RETINANET.LOSS_ALPHA": Key(0.25,
        "The focal loss's weight of positives; negatives get the rest of 1.", AT_MOST_ONE),
    "MODEL.RETINANET.LOSS_GAMMA": Key(2.0, "The focal loss's exponent.", NOT_NEGATIVE),
    "MODEL.RETINANET.BOX_LOSS": Key("smooth_l1",
        "The loss of RetinaNet's box regression.", BOX_LOSS),
    "MODEL.RETINANET.BOX_LOSS_WEIGHT": Key(1.0,
        "The factor that RetinaNet's box loss is multiplied by.", NOT_NEGATIVE),
    "MODEL.RETINANET.BBOX_REG_BETA": Key(0.11,
        "The error at which RetinaNet's box loss turns from quadratic to linear.", NOT_NEGATIVE),
    "MODEL.RETINANET.BBOX_REG_WEIGHT": Key(4.0,
        "RetinaNet's box loss is divided by this times the number of positive anchors.",
        NOT_NEGATIVE),
    "MODEL.RETINANET.BBOX_REG_WEIGHTS": Key((10.0, 10.0, 5.0, 5.0),
        "The scales of RetinaNet's regression targets: x, y, width, height.", POSITIVE, length=4),
    "MODEL.RETINANET.LOSS_PER_IMAGE": Key(False,
        "Divide each image's losses by its own positives instead of the batch's."),
    "MODEL.RETINANET.INFERENCE_TH": Key(0.05,
        "The score that RetinaNet's detections must exceed.", AT_MOST_ONE),
    "MODEL.RETINANET.PRE_NMS_TOP_N": Key(1000,
        "How many of RetinaNet's candidates enter NMS, for each level of each image.", POSITIVE),
    "MODEL.RETINANET.NMS_TH": Key(0.4,
        "The IoU at which a detection of RetinaNet suppresses a weaker one of its class.",
        AT_MOST_ONE),
    "MODEL.FBNET.ARCH": Key("default",
        "The FBNet's architecture, as the name of a built-in table of blocks."),
    "MODEL.FBNET.ARCH_DEF": Key("", "The FBNet's table of blocks as JSON, in place of ARCH."),
    "MODEL.FBNET.BN_TYPE": Key("bn",
        'The FBNet\'s norm: "bn" is batch norm, "syncbn" batch norm over all ranks, "af" frozen '
        'batch norm, and "gn" group norm.', one_of("bn", "syncbn", "af", "gn")),
    "MODEL.FBNET.SCALE_FACTOR": Key(1.0,
        "The factor that the channels of every FBNet layer are multiplied by.", POSITIVE),
    "MODEL.FBNET.WIDTH_DIVISOR": Key(1,
        "The FBNet's channels are rounded to a multiple of this.", POSITIVE),
    "MODEL.FBNET.DW_CONV_SKIP_BN": Key(True, "Leave out the norm after depthwise convolutions."),
    "MODEL.FBNET.DW_CONV_SKIP_RELU": Key(True, "Leave out the ReLU after depthwise convolutions."),
    "MODEL.FBNET.RPN_HEAD_BLOCKS": Key(0,
        "Keep only this many of the RPN's last blocks; 0 keeps all."),
    "MODEL.FBNET.RPN_BN_TYPE": Key("",
        "The norm in the FBNet's RPN; empty follows BN_TYPE.",
        one_of("", "bn", "syncbn", "af", "gn")),
    "MODEL.FBNET.DET_HEAD_BLOCKS": Key([],
        "The indices of the box head's blocks to keep; empty keeps all.", item=int),
    "MODEL.FBNET.DET_HEAD_STRIDE": Key(0,
        "The stride of the box head's first block; 0 keeps the table's."),
    "MODEL.FBNET.DET_HEAD_LAST_SCALE": Key(1.0,
        "The width of a last 1x1 layer in the box head, as a multiple of the table's, or if "
        "negative of the head's; 0 adds none."),
    "MODEL.FBNET.MASK_HEAD_BLOCKS": Key([],
        "The indices of the mask head's blocks to keep; empty keeps all.", item=int),
    "MODEL.FBNET.MASK_HEAD_STRIDE": Key(0,
        "The stride of the mask head's first block; 0 keeps the table's."),
    "MODEL.FBNET.MASK_HEAD_LAST_SCALE": Key(0.0,
        "The width of a last 1x1 layer in the mask head, as a multiple of the table's, or if "
        "negative of the head's; 0 adds none."),
    "MODEL.FBNET.KPTS_HEAD_BLOCKS": Key([],
        "The indices of the keypoint head's blocks to keep; empty keeps all.", item=int),
    "MODEL.FBNET.KPTS_HEAD_STRIDE": Key(0,
        "The stride of the keypoint head's first block; 0 keeps the table's."),
    "MODEL.FBNET.KPTS_HEAD_LAST_SCALE": Key(0.0,
        "The width of a last 1x1 layer in the keypoint head, as a multiple of the table's, or if "
        "negative of the head's; 0 adds none."),
    "SOLVER.IMS_PER_BATCH": Key(16,
        "How many images one training step takes, over all ranks.", POSITIVE),
    "SOLVER.REFERENCE_BATCH": Key(0,
        "The batch size that the learning rate and the numbers of steps were chosen for. If it "
        "is set, they are rescaled to IMS_PER_BATCH.", NOT_NEGATIVE),
    "SOLVER.MAX_ITER": Key(40000, "How many steps to train for.", NOT_NEGATIVE),
    "SOLVER.MAX_EPOCHS": Key(0.0,
        "How many epochs to train for, in place of MAX_ITER; 0 leaves it to MAX_ITER.",
        NOT_NEGATIVE),
    "SOLVER.MAX_MINUTES": Key(0.0,
        "The time that the schedule is shortened to fit into; 0 sets no limit.", NOT_NEGATIVE),
    "SOLVER.OPTIMIZER": Key("sgd",
        'The optimizer. "muon" updates the weights of hidden layers, and leaves the rest to '
        "AdamW.", one_of("sgd", "adam", "adamw", "lars", "muon")),
    "SOLVER.BASE_LR": Key(0.001,
        "The learning rate after warm-up and before any decay.", NOT_NEGATIVE),
    "SOLVER.BIAS_LR_FACTOR": Key(2.0,
        "The factor that the learning rate of biases is multiplied by.", NOT_NEGATIVE),
    "SOLVER.BACKBONE_LR_FACTOR": Key(1.0,
        "The factor that the learning rate of the backbone's body is multiplied by.", NOT_NEGATIVE),
    "SOLVER.LAYER_DECAY": Key(1.0,
        "In a Hub detector's ViT, the backbone's learning rate is multiplied by this once more "
        "for each block from the top.", POSITIVE_FRACTION),
    "SOLVER.HEADS_LR": Key(0.001,
        "With Adam, AdamW or Muon, the least rate of the layers that no published weights have: "
        "attached heads, and the refinement of masks.", NOT_NEGATIVE),
    "SOLVER.MUON_LAYERS": Key("all",
        'The hidden layers that Muon updates: "all", or only the "added" ones of SOLVER.HEADS_LR.',
        one_of("all", "added")),
    "SOLVER.SHARED_STEPS": Key(75,
        "With MODEL.KEEP_CLASSES, the layers that all classes share learn only as much as in this "
        "many steps. More serves the data's classes, and fewer the kept ones.", NOT_NEGATIVE),
    "SOLVER.LR_FACTORS": Key((),
        "Factors for the learning rates of layers, by name or shell-style pattern, as in "
        '"decoder=0.7".', LAYER_FACTOR, item=str),
    "SOLVER.MOMENTUM": Key(0.9, "The momentum of SGD and LARS.", FRACTION),
    "SOLVER.NESTEROV": Key(False, "Have SGD use Nesterov's momentum."),
    "SOLVER.LARS_TRUST": Key(0.001, "The trust coefficient of LARS.", POSITIVE),
    "SOLVER.WEIGHT_DECAY": Key(0.0005, "The weight decay of everything but biases.", NOT_NEGATIVE),
    "SOLVER.WEIGHT_DECAY_BIAS": Key(0.0, "The weight decay of biases.", NOT_NEGATIVE),
    "SOLVER.WEIGHT_DECAY_NORM": Key(-1.0,
        "The weight decay in norm layers; a negative value treats them like other layers."),
    "SOLVER.LR_SCHEDULE": Key("multistep", "How the learning rate decays.",
        one_of("multistep", "cosine", "polynomial", "one_cycle")),
    "SOLVER.STEPS": Key((30000,),
        'The steps at which the "multistep" schedule multiplies the learning rate by GAMMA.',
        NOT_NEGATIVE),
    "SOLVER.GAMMA": Key(0.1,
        'The factor that the "multistep" schedule multiplies the learning rate by at each of '
        "STEPS.", NOT_NEGATIVE),
    "SOLVER.POLY_POWER": Key(2.0, 'The exponent of the "polynomial" schedule.', POSITIVE),
    "SOLVER.END_LR": Key(0.0001,
        'The learning rate that the "polynomial" schedule falls to.', NOT_NEGATIVE),
    "SOLVER.COSINE_END": Key(0.0,
        'The share of the learning rate that the "cosine" schedule falls to.', FRACTION),
    "SOLVER.PEAK_AT": Key(0.23,
        'The share of the run over which the "one_cycle" schedule rises from zero. It has no '
        "other warm-up.", OPEN_FRACTION),
    "SOLVER.END_LR_FACTOR": Key(0.025,
        'The share of the peak learning rate that the "one_cycle" schedule falls to.', FRACTION),
    "SOLVER.WARMUP_METHOD": Key("linear",
        "How the learning rate rises during warm-up.",
        one_of("linear", "constant", "mlperf_linear")),
    "SOLVER.WARMUP_ITERS": Key(500,
        "How many steps the learning rate's warm-up takes.", NOT_NEGATIVE),
    "SOLVER.WARMUP_EPOCHS": Key(0.0,
        "How many epochs the warm-up takes, in place of WARMUP_ITERS; 0 leaves it to "
        "WARMUP_ITERS.", NOT_NEGATIVE),
    "SOLVER.WARMUP_FACTOR": Key(1 / 3,
        'The share of the learning rate that warm-up starts from. For "mlperf_linear", it is the '
        "rise in each step.", NOT_NEGATIVE),
    "SOLVER.CLIP_GRAD_NORM": Key(-1.0,
        "The cap on the norm of the whole gradient; 0 is none. A negative value means 5 for "
        "timm's weights, and else none."),
    "SOLVER.CLIP_EACH": Key(0.0, "The cap on each tensor's gradient; 0 is none.", NOT_NEGATIVE),
    "SOLVER.CLIP_EACH_NORM": Key(0.0,
        "The order of the norm that CLIP_EACH caps; 0 clips each value, and a negative order is "
        "the maximum norm."),
    "SOLVER.EMA_DECAY": Key(0.0,
        "Score and save a moving average of the weights, with at most this decay; 0 is off.",
        FRACTION),
    "SOLVER.EMA_PERIOD": Key(1,
        "How many steps lie between updates of the weights' moving average.", POSITIVE),
    "SOLVER.EMA_START": Key(0.0,
        "The share of the run after which the weights' moving average starts.", FRACTION),
    "SOLVER.ACCUMULATE_STEPS": Key(1, "Split each batch into this many passes, to save memory.",
        POSITIVE),
    "SOLVER.ACCUMULATE_GRAD": Key(True,
        "Accumulate gradients as ACCUMULATE_STEPS says; False ignores that key."),
    "SOLVER.LOSS_SCALE_WINDOW": Key(1000,
        "How many steps must pass without overflow before float16's loss scale doubles.", POSITIVE),
    "SOLVER.COMPILE": Key(False, "Compile the training step with torch.compile."),
    "SOLVER.STEP": Key("", "A training step of your own, as a name in the STEPS registry."),
    "SOLVER.HOOKS": Key((),
        "Hooks of your own for the training loop, as names in the HOOKS registry.", item=str),
    "SOLVER.CUDA_GRAPHS": Key(True, "On CUDA, capture the training step as a graph."),
    "SOLVER.GRAPH_SHAPES": Key(4,
        "The most shapes that a compiled or captured batch of each orientation is padded to.",
        POSITIVE),
    "SOLVER.CUDNN_SEARCH": Key("auto",
        'When cuDNN times its kernels on each shape to pick the fastest: "auto" does so in runs '
        "that are long enough to gain.", one_of("auto", "always", "never")),
    "SOLVER.LOG_PERIOD": Key(20,
        "How many steps lie between lines of the log, and between rows of metrics.", POSITIVE),
    "SOLVER.PROFILE_STEPS": Key(0, "Write a profiler trace of this many steps to OUTPUT_DIR.",
        NOT_NEGATIVE),
    "SOLVER.CHECKPOINT_PERIOD": Key(2500, "How many steps lie between checkpoints.", NOT_NEGATIVE),
    "SOLVER.KEEP_CHECKPOINTS": Key(0,
        "Keep only this many of the newest numbered checkpoints; 0 keeps all.", NOT_NEGATIVE),
    "SOLVER.KEEP_BEST": Key(True,
        f"With evaluation during training, keep the weights that scored best as {BEST}.pth."),
    "SOLVER.BEST_BY_MEAN": Key(False,
        "Choose the best model, and stop early, by the mean score of all test sets instead of by "
        "the first set's."),
    "SOLVER.TEST_PERIOD": Key(0,
        "How many steps lie between evaluations during training; 0 is never.", NOT_NEGATIVE),
    "SOLVER.EVALUATIONS": Key(0, "Evaluate this many times, evenly spread over the run.",
        NOT_NEGATIVE),
    "SOLVER.PATIENCE": Key(0,
        "Stop after this many evaluations in a row that score below the best; 0 never stops.",
        NOT_NEGATIVE),
    "TEST.IMS_PER_BATCH": Key(8, "How many images one test batch has, over all ranks.", POSITIVE),
    "TEST.DETECTIONS_PER_IMG": Key(100, "The most detections of RetinaNet in one image."),
    "TEST.TILES": Key("auto",
        'When to detect in tiles: "auto" does so where the scale that the model was trained at '
        "asks for it.", one_of("auto", "always", "never")),
    "TEST.TILE_SCALE": Key(0.0,
        "Scale each test image by this factor, and detect in tiles of it; 0 leaves that to the "
        "model.", within(0, 16)),
    "TEST.SCORER": Key("hotcoco", "The library that computes COCO's metrics.",
        one_of("hotcoco", "pycocotools")),
    "TEST.BACKGROUND": Key(False,
        "During training, score in the background. A run that meets its target goes back to "
        "that step."),
    "TEST.FLIP_AVERAGE": Key(False,
        "Average a classifier's logits of each test image and of its mirror image."),
    "TEST.MAX_DETECTIONS": Key(100,
        "The most detections of one class in one image that are scored.", POSITIVE),
    "TEST.GROWING_LIMITS": Key(("scoring",),
        "The limits that grow for a crowded image: on proposals or other candidates, on "
        "detections, and on the detections that are scored. A limit that you set leaves this "
        "list.", one_of("candidates", "detections", "scoring"), item=str),
    "TEST.SKIP_TRAINED": Key(False,
        "Leave the images that the weights were trained on out of the test sets."),
    "TEST.KEEP_CROWDS": Key(False,
        "Score crowd annotations and difficult objects as ordinary objects."),
    "TEST.EXPECTED_RESULTS": Key([],
        "The scores to check the results against, each as (task, metric, (mean, deviation)).",
        item=object),
    "TEST.EXPECTED_RESULTS_SIGMA_TOL": Key(4.0,
        "By how many deviations a result may miss its mean in EXPECTED_RESULTS.", NOT_NEGATIVE),
    "TEST.BBOX_AUG.ENABLED": Key(False,
        "Merge the detections of several views of each test image."),
    "TEST.BBOX_AUG.H_FLIP": Key(False, "Add the mirrored test image as a view."),
    "TEST.BBOX_AUG.SCALES": Key((),
        "The short sides of further views of each test image.", POSITIVE, item=int),
    "TEST.BBOX_AUG.MAX_SIZE": Key(4000,
        "The most pixels that a view from SCALES may have on its long side.", POSITIVE),
    "TEST.BBOX_AUG.SCALE_H_FLIP": Key(False, "Also add the mirror image of each view from SCALES."),
}
# fmt: on


@functools.cache
def _default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


class _Defaults(Mapping[str, Any]):
    """The default of each key. Only reading that of MODEL.DEVICE loads torch, which is slow."""

    def __getitem__(self, key: str) -> Any:
        """The default value of a dotted key. That of MODEL.DEVICE depends on the machine."""
        return _default_device() if key == "MODEL.DEVICE" else KEYS[key].default

    def __contains__(self, key: object) -> bool:
        return key in KEYS

    def __iter__(self) -> Iterator[str]:
        return iter(KEYS)

    def __len__(self) -> int:
        return len(KEYS)


DEFAULTS: Mapping[str, Any] = _Defaults()
