"""Every config key, with its default, its documentation and the values that it accepts."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from maskrcnn_benchmark.config.rules import (
    ASSIGNMENT,
    AT_MOST_ONE,
    BOX_LOSS,
    CLASS_COUNT,
    DEVICE,
    FRACTION,
    FRACTION_BELOW_ONE,
    NORM,
    NOT_NEGATIVE,
    OPEN_FRACTION,
    PATH,
    POSITIVE,
    POSITIVE_FRACTION,
    Rule,
    one_of,
    within,
)


class Key(NamedTuple):
    default: Any
    """The default also fixes the key's type."""
    text: str
    rule: Rule | None = None
    """In a list, the rule applies to each item."""
    length: int | None = None
    item: type | None = None
    """The type of a list's items, if not the default's. `object` leaves them as written."""


# The keys of each section, by its dotted name.
_KEYS_IN: dict[str, dict[str, Key]] = {}

_KEYS_IN[""] = {
    "OUTPUT_DIR": Key(".", "The run folder: checkpoints, logs and results.", PATH),
    "IMPORTS": Key(
        (),
        "Your own modules or .py files, which are run first. It adds to the list of a base.",
        PATH,
        item=str,
    ),
    "SEED": Key(
        -1, "Seeds weights, sampling and augmentation. When negative, one is drawn and logged."
    ),
    "DETERMINISTIC": Key(
        False,
        "Use only deterministic algorithms, so that runs on a GPU repeat and resume bit for "
        "bit too.",
    ),
    "RANK_TIMEOUT": Key(
        120.0,
        "Seconds without a sign of life from another rank after which training ends.",
        within(5),
    ),
    "DTYPE": Key(
        "float32",
        'Precision of the network; "auto" is the fastest that the device runs natively.',
        one_of("float32", "float16", "bfloat16", "auto"),
    ),
    "AMP_VERBOSE": Key(False, "An option of apex, without effect."),
    "PATHS_CATALOG": Key(
        str(Path(__file__).with_name("paths_catalog.py")),
        "A Python file that defines DatasetCatalog and ModelCatalog.",
        PATH,
    ),
    "PER_EPOCH_EVAL": Key(
        False, "Evaluate after each epoch, and stop once the MLPERF targets are met."
    ),
    "SAVE_CHECKPOINTS": Key(True, "Write checkpoints."),
    "TRACKERS": Key(
        (),
        'Experiment trackers that get the curves and pictures too: "wandb" and "mlflow".',
        one_of("wandb", "mlflow"),
        item=str,
    ),
}

_KEYS_IN["MLPERF"] = {
    "MIN_BBOX_MAP": Key(0.377, "Box AP target of PER_EPOCH_EVAL, as a fraction.", FRACTION),
    "MIN_SEGM_MAP": Key(0.339, "Mask AP target of PER_EPOCH_EVAL, as a fraction.", FRACTION),
    "MIN_TOP1": Key(
        0.759, "A classifier's top-1 target of PER_EPOCH_EVAL, as a fraction.", FRACTION
    ),
    "EVAL_EPOCHS": Key(
        (1, 1),
        "The first epoch after which PER_EPOCH_EVAL evaluates, and the epochs between evaluations.",
        POSITIVE,
        length=2,
    ),
    "LOG": Key(False, "Time the run by MLPerf's rules, and write mlperf.log."),
    "DIVISION": Key(
        "open", 'The division that the log names: "closed" or "open".', one_of("closed", "open")
    ),
    "ORG": Key("unnamed", "The organisation that the log names."),
    "PLATFORM": Key("unnamed", "The system that the log names."),
    "STATUS": Key(
        "research", "The system's availability.", one_of("cloud", "onprem", "preview", "research")
    ),
    "CACHE_CLEARED": Key(False, "Whether you dropped the system's file cache before the run."),
}

_KEYS_IN["DATASETS"] = {
    "TRAIN": Key((), "Training sets: catalog names, or paths of annotation files.", PATH, item=str),
    "TEST": Key((), "Test sets, each scored on its own.", PATH, item=str),
    "HOLD_OUT": Key(
        0.0,
        "Of an entry in both TRAIN and TEST, the share of images that is only tested on.",
        FRACTION_BELOW_ONE,
    ),
}

_KEYS_IN["DATALOADER"] = {
    "NUM_WORKERS": Key(
        4,
        "Loader threads per rank (processes for a user's Dataset); 0 loads in the main thread.",
        NOT_NEGATIVE,
    ),
    "ON_DEVICE": Key(
        False, "For a classifier: decode all images once, and keep them on the device."
    ),
    "SIZE_DIVISIBILITY": Key(
        0, "Pad batches to a multiple of this many pixels; 0 adds no such padding.", NOT_NEGATIVE
    ),
    "ASPECT_RATIO_GROUPING": Key(
        True, "Batch wide images apart from tall ones, which saves padding."
    ),
    "KEEP_EMPTY_IMAGES": Key(False, "Also train on images without objects."),
    "KEEP_CROWDS": Key(False, "Train on crowd annotations as ordinary objects."),
    "REPEAT_THRESHOLD": Key(
        0.0,
        "Repeat the images of classes that are in a smaller share of all images than this.",
        FRACTION,
    ),
    "STRICT": Key(False, "Refuse annotations that would otherwise be repaired."),
    "EPOCH_ROUNDING": Key(
        "up",
        'Steps of an epoch: rounded "up", "down" (dropping the rest), or down plus one for '
        '"mlperf".',
        one_of("up", "down", "mlperf"),
    ),
}

_KEYS_IN["INPUT"] = {
    "MIN_SIZE_TRAIN": Key(
        (800,), "Short sides of training images; one is drawn for each image.", POSITIVE
    ),
    "MAX_SIZE_TRAIN": Key(1333, "Cap on the long side of training images.", POSITIVE),
    "MIN_SIZE_TEST": Key(800, "Short side of test images.", POSITIVE),
    "MAX_SIZE_TEST": Key(1333, "Cap on the long side of test images.", POSITIVE),
    "FIXED_SIZE": Key(
        (),
        "Stretch every image to this (width, height), in place of the four sizes above.",
        POSITIVE,
        item=int,
    ),
    "SCALE_JITTER": Key(
        (1.0, 1.0),
        "Training images are scaled once more, by a factor in this range, and cropped at random.",
        POSITIVE,
        length=2,
    ),
    "CROP_SIZE": Key(
        (),
        "The (width, height) that they are cropped to; empty is their size before SCALE_JITTER.",
        POSITIVE,
        item=int,
    ),
    "LEAST_SHOWN": Key(
        0.4, "An object counts in a crop if this share of its box is inside.", FRACTION
    ),
    "COPY_PASTE_PROB_TRAIN": Key(
        0.0,
        "Chance of pasting some objects of another image, by their masks, onto a training image.",
        FRACTION,
    ),
    "ANTIALIAS": Key(True, "Average over pixels when shrinking an image."),
    "TO_BGR255": Key(True, "Feed the network BGR in 0..255 instead of RGB in 0..1."),
    "PIXEL_MEAN": Key(
        [102.9801, 115.9465, 122.7717], "Subtracted from each channel, after TO_BGR255."
    ),
    "PIXEL_STD": Key(
        [1.0, 1.0, 1.0], "Divides each channel, after the mean is subtracted.", POSITIVE
    ),
    "HORIZONTAL_FLIP_PROB_TRAIN": Key(
        0.5, "Chance of mirroring a training image left to right.", FRACTION
    ),
    "VERTICAL_FLIP_PROB_TRAIN": Key(
        0.0, "Chance of mirroring a training image top to bottom.", FRACTION
    ),
    "BRIGHTNESS": Key(
        0.0, "Brightness is scaled by a factor within this distance of 1.", NOT_NEGATIVE
    ),
    "CONTRAST": Key(0.0, "Contrast is scaled by a factor within this distance of 1.", NOT_NEGATIVE),
    "SATURATION": Key(
        0.0, "Saturation is scaled by a factor within this distance of 1.", NOT_NEGATIVE
    ),
    "HUE": Key(0.0, "Hue is shifted by up to this fraction of the colour circle.", within(0, 0.5)),
    "TRANSFORMS": Key(
        (),
        "Names in the TRANSFORMS registry, applied to training images before all of the above.",
        item=str,
    ),
    "CROP_AREA": Key(
        (1.0, 1.0),
        "For a classifier: a training crop covers a share of the image's area in this range.",
        POSITIVE_FRACTION,
        length=2,
    ),
    "CROP_RATIO": Key(
        (1.0, 1.0), "The range of those crops' widths over heights.", POSITIVE, length=2
    ),
    "PAD_AND_CROP": Key(
        0,
        "For a classifier: reflect this many pixels at each edge, and crop back at random.",
        NOT_NEGATIVE,
    ),
    "CUTMIX_SIZE": Key(
        0,
        "For a classifier: a square of this side, and its share of the label, is another image's.",
        NOT_NEGATIVE,
    ),
    "CUTMIX_START": Key(0.0, "The share of the run after which CutMix starts.", FRACTION),
}

_KEYS_IN["MODEL"] = {
    "META_ARCHITECTURE": Key(
        "GeneralizedRCNN",
        'The model family: "GeneralizedRCNN", "Classifier", or a name in META_ARCHITECTURES.',
    ),
    "DEVICE": Key(
        "cuda" if torch.cuda.is_available() else "cpu",
        'A torch device name: "cuda" where present, else "cpu".',
        DEVICE,
    ),
    "WEIGHT": Key(
        "",
        "Starting weights: a file, a URL, or a catalog://, hf:// or torchvision:// name. "
        "Empty is none.",
        PATH,
    ),
    "FALLBACK_WEIGHT": Key(
        "", "Start from these weights, with a warning, if MODEL.WEIGHT cannot be downloaded.", PATH
    ),
    "MATCH_WEIGHTS": Key(
        False, "Take BOX_CONVENTION and ANCHOR_STYLE from the weights, if they record them."
    ),
    "SKIP_WEIGHTS": Key(
        (),
        "Layers that a new run does not load from MODEL.WEIGHT, by name or shell-style pattern.",
        item=str,
    ),
    "FREEZE": Key((), "Layers that are not trained, by name or shell-style pattern.", item=str),
    "UNFREEZE_AT": Key(
        0, "The step after which those layers are trained too; 0 is never.", NOT_NEGATIVE
    ),
    "ALLOW_UNUSED_PARAMETERS": Key(
        False,
        "With several ranks, let a step leave parameters without a gradient, at some cost in "
        "speed.",
    ),
    "MASK_ON": Key(False, "Add the mask head."),
    "KEYPOINT_ON": Key(False, "Add the keypoint head."),
    "RETINANET_ON": Key(False, "Put RetinaNet in the RPN's place."),
    "RPN_ONLY": Key(False, "Leave out the RoI heads."),
    "CLS_AGNOSTIC_BBOX_REG": Key(
        False, "Regress one box for all classes instead of one per class."
    ),
    "BOX_CONVENTION": Key(
        "inclusive",
        'A box\'s width is x2 - x1 + 1 when "inclusive", and x2 - x1 when "continuous".',
        one_of("inclusive", "continuous"),
    ),
    "ROI_ALIGN_ALIGNED": Key(
        False, "Shift RoIs by half a pixel in ROIAlign, so that samples fall on pixel centres."
    ),
    "FROZEN_BN_EPS": Key(0.0, "Added to the variance in frozen batch norms.", NOT_NEGATIVE),
    "ANCHOR_STYLE": Key(
        "detectron",
        "Whose rounding and centring the anchors follow.",
        one_of("detectron", "torchvision"),
    ),
}

_KEYS_IN["MODEL.BACKBONE"] = {
    "CONV_BODY": Key(
        "R-50-C4", 'A name in the BACKBONES registry, or "timm/" and the name of a timm model.'
    ),
    "FREEZE_CONV_BODY_AT": Key(
        2, "n freezes a ResNet's stem and its first n - 1 stages; 0 trains everything."
    ),
}

_KEYS_IN["MODEL.TIMM"] = {
    "NORM": Key(
        "BN", "What a timm model's batch norms become.", one_of("FrozenBN", "BN", "SyncBN")
    ),
    "OPTIONS": Key(
        (), 'Arguments of timm.create_model, such as "drop_path_rate=0.1".', ASSIGNMENT, item=str
    ),
}

_KEYS_IN["MODEL.SPEEDY"] = {
    "WIDTHS": Key(
        (32, 64, 256, 512),
        "Channels of the SpeedyNet backbone: of its 1x1 convolution, then of each group.",
        POSITIVE,
    ),
}

_KEYS_IN["MODEL.CLASSIFIER"] = {
    "NUM_CLASSES": Key(1000, "Classes of a classifier, which has no background.", POSITIVE),
    "POOLING": Key("average", "How a feature map becomes a vector.", one_of("average", "max")),
    "BIAS": Key(True, "The linear layer has a bias."),
    "LOGIT_SCALE": Key(1.0, "Multiplies that layer's output.", POSITIVE),
    "LABEL_SMOOTHING": Key(
        0.0, "The share of each label that is spread over all classes.", FRACTION
    ),
    "SUM_LOSS": Key(
        False, "Sum the loss over the images of a step, on all ranks, instead of averaging it."
    ),
}

_KEYS_IN["MODEL.RESNETS"] = {
    "BACKBONE_OUT_CHANNELS": Key(
        1024, "Channels of the feature maps that the heads receive.", POSITIVE
    ),
    "STEM_OUT_CHANNELS": Key(64, "Channels of the stem.", POSITIVE),
    "RES2_OUT_CHANNELS": Key(
        256, "Channels of the first stage; each later stage doubles them.", POSITIVE
    ),
    "NUM_GROUPS": Key(1, "Groups of the 3x3 convolutions; more than 1 makes a ResNeXt.", POSITIVE),
    "WIDTH_PER_GROUP": Key(64, "Channels of each group in the first stage.", POSITIVE),
    "STRIDE_IN_1X1": Key(
        True, "Put a block's stride on its first 1x1 convolution instead of the 3x3."
    ),
    "RES5_DILATION": Key(
        1, "Dilation of the C4 head's stage; above 1 it replaces the stride.", POSITIVE
    ),
    "STEM_FUNC": Key("StemWithFixedBatchNorm", "The kind of stem."),
    "TRANS_FUNC": Key("BottleneckWithFixedBatchNorm", "The kind of residual block."),
    "NORM": Key("", "Normalisation in the ResNet; empty follows TRANS_FUNC.", NORM),
    "STAGE_WITH_DCN": Key(
        (False, False, False, False),
        "For each of the four stages, whether its 3x3 convolutions are deformable.",
        length=4,
    ),
    "WITH_MODULATED_DCN": Key(False, "Deformable convolutions also weight each sample."),
    "DEFORMABLE_GROUPS": Key(1, "Groups of channels that have offsets of their own.", POSITIVE),
}

_KEYS_IN["MODEL.FPN"] = {
    "USE_GN": Key(False, "Group norm after the pyramid's convolutions."),
    "NORM": Key("", "Normalisation in the pyramid; empty follows USE_GN.", NORM),
    "USE_RELU": Key(False, "ReLU after the pyramid's convolutions."),
}

_KEYS_IN["MODEL.GROUP_NORM"] = {
    "NUM_GROUPS": Key(32, "Groups of each group norm; -1 when DIM_PER_GP is set."),
    "DIM_PER_GP": Key(-1, "Channels of each group; -1 when NUM_GROUPS is set."),
    "EPSILON": Key(1e-5, "Added to the variance in group norms.", NOT_NEGATIVE),
}

_KEYS_IN["MODEL.RPN"] = {
    "RPN_HEAD": Key("SingleConvRPNHead", "A name in the RPN_HEADS registry."),
    "NUM_CONVS": Key(1, "3x3 convolutions before the RPN's predictors.", POSITIVE),
    "USE_FPN": Key(False, "Propose from every level of a pyramid."),
    "ANCHOR_SIZES": Key(
        (32, 64, 128, 256, 512),
        "Anchor sides in input pixels; with a pyramid, one entry per level.",
        POSITIVE,
        item=object,
    ),
    "ANCHOR_STRIDE": Key((16,), "Stride of each feature map, in input pixels.", POSITIVE),
    "ASPECT_RATIOS": Key((0.5, 1.0, 2.0), "Anchor heights over widths.", POSITIVE),
    "STRADDLE_THRESH": Key(
        0, "The loss ignores anchors that leave the image by more pixels than this; -1 keeps all."
    ),
    "FG_IOU_THRESHOLD": Key(0.7, "Anchors with at least this IoU are positive.", FRACTION),
    "BG_IOU_THRESHOLD": Key(0.3, "Anchors below this IoU are negative.", FRACTION),
    "BATCH_SIZE_PER_IMAGE": Key(256, "Anchors sampled from each image for the loss.", POSITIVE),
    "POSITIVE_FRACTION": Key(0.5, "Largest share of positives among them.", FRACTION),
    "BOX_LOSS": Key("smooth_l1", "The loss of box regression.", BOX_LOSS),
    "BOX_LOSS_WEIGHT": Key(1.0, "Multiplies that loss.", NOT_NEGATIVE),
    "PRE_NMS_TOP_N_TRAIN": Key(
        12000, "Proposals per level and image that enter NMS in training.", POSITIVE
    ),
    "PRE_NMS_TOP_N_TEST": Key(
        6000, "Proposals per level and image that enter NMS in testing.", POSITIVE
    ),
    "POST_NMS_TOP_N_TRAIN": Key(
        2000, "Proposals per level and image kept after NMS in training.", POSITIVE
    ),
    "POST_NMS_TOP_N_TEST": Key(
        1000, "Proposals per level and image kept after NMS in testing.", POSITIVE
    ),
    "FPN_POST_NMS_TOP_N_TRAIN": Key(2000, "Proposals kept over all levels in training.", POSITIVE),
    "FPN_POST_NMS_TOP_N_TEST": Key(
        2000, "Proposals per image kept over all levels in testing.", POSITIVE
    ),
    "FPN_POST_NMS_PER_BATCH": Key(
        True, "FPN_POST_NMS_TOP_N_TRAIN counts a device's whole batch instead of each image."
    ),
    "NMS_THRESH": Key(0.7, "IoU at which a proposal suppresses a weaker one.", AT_MOST_ONE),
    "MIN_SIZE": Key(0.0, "Smallest side of a proposal, in input pixels.", NOT_NEGATIVE),
}

_KEYS_IN["MODEL.ROI_HEADS"] = {
    "USE_FPN": Key(False, "Without effect: each head's POOLER_SCALES choose its levels."),
    "EXTRA": Key((), "Further heads, as names in the ROI_HEADS registry.", item=str),
    "FG_IOU_THRESHOLD": Key(0.5, "Proposals with at least this IoU are positive.", FRACTION),
    "BG_IOU_THRESHOLD": Key(0.5, "Proposals below this IoU are background.", FRACTION),
    "BATCH_SIZE_PER_IMAGE": Key(512, "Proposals sampled from each image for the loss.", POSITIVE),
    "POSITIVE_FRACTION": Key(0.25, "Largest share of positives among them.", FRACTION),
    "BBOX_REG_WEIGHTS": Key(
        (10.0, 10.0, 5.0, 5.0),
        "Scales of the regression targets: x, y, width, height.",
        POSITIVE,
        length=4,
    ),
    "PADDING": Key(
        "auto",
        'Whether the heads "keep" fixed shapes or "drop" unused work; "auto" keeps them on CUDA.',
        one_of("auto", "keep", "drop"),
    ),
    "SCORE_THRESH": Key(0.05, "Detections must score above this.", AT_MOST_ONE),
    "MIN_SIZE": Key(0.0, "Smallest side of a detection, in input pixels.", NOT_NEGATIVE),
    "NMS": Key(0.5, "IoU at which a detection suppresses a weaker one of its class.", AT_MOST_ONE),
    "DETECTIONS_PER_IMG": Key(100, "Most detections of an R-CNN in one image."),
}

_KEYS_IN["MODEL.ROI_BOX_HEAD"] = {
    "NUM_CLASSES": Key(81, "Object classes, plus one for the background.", CLASS_COUNT),
    "FEATURE_EXTRACTOR": Key(
        "ResNet50Conv5ROIFeatureExtractor", "A name in the ROI_BOX_FEATURE_EXTRACTORS registry."
    ),
    "PREDICTOR": Key("FastRCNNPredictor", "A name in the ROI_BOX_PREDICTOR registry."),
    "BOX_LOSS": Key("smooth_l1", "The loss of box regression.", BOX_LOSS),
    "BOX_LOSS_WEIGHT": Key(1.0, "Multiplies that loss.", NOT_NEGATIVE),
    "POOLER_RESOLUTION": Key(14, "Side of the pooled features.", POSITIVE),
    "POOLER_SAMPLING_RATIO": Key(
        0, "Samples along each side of a bin; 0 adapts to the RoI's size.", NOT_NEGATIVE
    ),
    "POOLER_SCALES": Key(
        (0.0625,), "One over the stride of each level that is pooled from.", POSITIVE
    ),
    "MLP_HEAD_DIM": Key(1024, "Width of the hidden linear layers.", POSITIVE),
    "NUM_STACKED_CONVS": Key(4, "Convolutions of FPNXconv1fcFeatureExtractor.", NOT_NEGATIVE),
    "CONV_HEAD_DIM": Key(256, "Channels of those convolutions.", POSITIVE),
    "DILATION": Key(1, "Dilation of those convolutions.", POSITIVE),
    "USE_GN": Key(False, "Group norm in the hidden layers."),
    "NORM": Key("", "Normalisation in the hidden layers; empty follows USE_GN.", NORM),
}

_KEYS_IN["MODEL.ROI_MASK_HEAD"] = {
    "FEATURE_EXTRACTOR": Key(
        "ResNet50Conv5ROIFeatureExtractor", "A name in the ROI_MASK_FEATURE_EXTRACTORS registry."
    ),
    "PREDICTOR": Key("MaskRCNNC4Predictor", "A name in the ROI_MASK_PREDICTOR registry."),
    "SHARE_BOX_FEATURE_EXTRACTOR": Key(True, "Use the box head's feature extractor."),
    "POOLER_RESOLUTION": Key(14, "Side of the pooled features.", POSITIVE),
    "POOLER_SAMPLING_RATIO": Key(
        0, "Samples along each side of a bin; 0 adapts to the RoI's size.", NOT_NEGATIVE
    ),
    "POOLER_SCALES": Key(
        (0.0625,), "One over the stride of each level that is pooled from.", POSITIVE
    ),
    "CONV_LAYERS": Key((256, 256, 256, 256), "Channels of each hidden convolution.", POSITIVE),
    "DILATION": Key(1, "Dilation of those convolutions.", POSITIVE),
    "MLP_HEAD_DIM": Key(1024, "Without effect on the built-in heads.", POSITIVE),
    "USE_GN": Key(False, "Group norm in the hidden layers."),
    "NORM": Key("", "Normalisation in the hidden layers; empty follows USE_GN.", NORM),
    "RESOLUTION": Key(14, "Side of the predicted masks and of their targets.", POSITIVE),
    "SLOTS_PER_IMAGE": Key(
        0,
        "Training RoIs per image that the head has room for, shared by a batch; 0 is the "
        "worst case.",
        NOT_NEGATIVE,
    ),
    "POSTPROCESS_MASKS": Key(
        False, "The model returns masks pasted into the image instead of probabilities per box."
    ),
    "POSTPROCESS_MASKS_THRESHOLD": Key(
        0.5,
        "Probability above which a pasted pixel is set; negative keeps the probabilities.",
        AT_MOST_ONE,
    ),
}

_KEYS_IN["MODEL.ROI_KEYPOINT_HEAD"] = {
    "NUM_CLASSES": Key(17, "Keypoints of each object.", POSITIVE),
    "FEATURE_EXTRACTOR": Key(
        "KeypointRCNNFeatureExtractor", "A name in the ROI_KEYPOINT_FEATURE_EXTRACTORS registry."
    ),
    "PREDICTOR": Key("KeypointRCNNPredictor", "A name in the ROI_KEYPOINT_PREDICTOR registry."),
    "SHARE_BOX_FEATURE_EXTRACTOR": Key(True, "Use the box head's feature extractor."),
    "POOLER_RESOLUTION": Key(14, "Side of the pooled features.", POSITIVE),
    "POOLER_SAMPLING_RATIO": Key(
        0, "Samples along each side of a bin; 0 adapts to the RoI's size.", NOT_NEGATIVE
    ),
    "POOLER_SCALES": Key(
        (0.0625,), "One over the stride of each level that is pooled from.", POSITIVE
    ),
    "CONV_LAYERS": Key((512,) * 8, "Channels of each hidden convolution.", POSITIVE),
    "NORM": Key("", "Normalisation in the hidden layers; empty is none.", NORM),
    "MLP_HEAD_DIM": Key(1024, "Without effect on the built-in heads.", POSITIVE),
    "RESOLUTION": Key(14, "Side of the heat maps.", POSITIVE),
}

_KEYS_IN["MODEL.RETINANET"] = {
    "NUM_CLASSES": Key(81, "Object classes, plus one for the background.", CLASS_COUNT),
    "BACKGROUND_CHANNEL": Key(False, "Keep an output for label 0, as torchvision's weights have."),
    "ANCHOR_SIZES": Key(
        (32, 64, 128, 256, 512),
        "Smallest anchor side of each level, in input pixels.",
        POSITIVE,
        item=object,
    ),
    "ANCHOR_STRIDES": Key((8, 16, 32, 64, 128), "Stride of each level, in input pixels.", POSITIVE),
    "ASPECT_RATIOS": Key((0.5, 1.0, 2.0), "Anchor heights over widths.", POSITIVE),
    "OCTAVE": Key(2.0, "The factor that one level's anchor sizes span.", POSITIVE),
    "SCALES_PER_OCTAVE": Key(3, "Anchor sizes of each level.", POSITIVE),
    "STRADDLE_THRESH": Key(0, "Without effect: RetinaNet's loss uses every anchor."),
    "USE_C5": Key(True, "Compute P6 from C5 instead of P5."),
    "NUM_CONVS": Key(4, "Convolutions in each of the two towers.", NOT_NEGATIVE),
    "PRIOR_PROB": Key(0.01, "The score that every class starts with.", OPEN_FRACTION),
    "FG_IOU_THRESHOLD": Key(0.5, "Anchors with at least this IoU are positive.", FRACTION),
    "BG_IOU_THRESHOLD": Key(0.4, "Anchors below this IoU are negative.", FRACTION),
    "LOSS_ALPHA": Key(
        0.25, "The focal loss's weight of positives; negatives get the rest of 1.", AT_MOST_ONE
    ),
    "LOSS_GAMMA": Key(2.0, "The focal loss's exponent.", NOT_NEGATIVE),
    "BOX_LOSS": Key("smooth_l1", "The loss of box regression.", BOX_LOSS),
    "BOX_LOSS_WEIGHT": Key(1.0, "Multiplies that loss.", NOT_NEGATIVE),
    "BBOX_REG_BETA": Key(
        0.11, "The error at which the box loss turns from quadratic to linear.", NOT_NEGATIVE
    ),
    "BBOX_REG_WEIGHT": Key(
        4.0, "The box loss is divided by this times the number of positives.", NOT_NEGATIVE
    ),
    "BBOX_REG_WEIGHTS": Key(
        (10.0, 10.0, 5.0, 5.0),
        "Scales of the regression targets: x, y, width, height.",
        POSITIVE,
        length=4,
    ),
    "LOSS_PER_IMAGE": Key(
        False, "Divide each image's losses by its own positives instead of the batch's."
    ),
    "INFERENCE_TH": Key(0.05, "Detections must score above this.", AT_MOST_ONE),
    "PRE_NMS_TOP_N": Key(1000, "Candidates per level and image that enter NMS.", POSITIVE),
    "NMS_TH": Key(
        0.4, "IoU at which a detection suppresses a weaker one of its class.", AT_MOST_ONE
    ),
}

_KEYS_IN["MODEL.FBNET"] = {
    "ARCH": Key("default", "Name of a built-in table of blocks."),
    "ARCH_DEF": Key("", "A table of blocks as JSON, in place of ARCH."),
    "BN_TYPE": Key(
        "bn",
        'Normalisation: "bn" is batch norm, "syncbn" that over all ranks, "af" frozen, "gn" '
        "group norm.",
        one_of("bn", "syncbn", "af", "gn"),
    ),
    "SCALE_FACTOR": Key(1.0, "Multiplies every width.", POSITIVE),
    "WIDTH_DIVISOR": Key(1, "Widths are rounded to a multiple of this.", POSITIVE),
    "DW_CONV_SKIP_BN": Key(True, "No norm after depthwise convolutions."),
    "DW_CONV_SKIP_RELU": Key(True, "No ReLU after depthwise convolutions."),
    "RPN_HEAD_BLOCKS": Key(0, "Keep only this many of the RPN's last blocks; 0 keeps all."),
    "RPN_BN_TYPE": Key(
        "",
        "Normalisation in the RPN; empty follows BN_TYPE.",
        one_of("", "bn", "syncbn", "af", "gn"),
    ),
    "DET_HEAD_BLOCKS": Key(
        [], "Indices of the box head's blocks to keep; empty keeps all.", item=int
    ),
    "DET_HEAD_STRIDE": Key(0, "Replaces the box head's first stride, unless 0."),
    "DET_HEAD_LAST_SCALE": Key(
        1.0,
        "Width of a last 1x1 layer: a multiple of the table's, or if negative of the head's; "
        "0 is none.",
    ),
    "MASK_HEAD_BLOCKS": Key(
        [], "Indices of the mask head's blocks to keep; empty keeps all.", item=int
    ),
    "MASK_HEAD_STRIDE": Key(0, "Replaces the mask head's first stride, unless 0."),
    "MASK_HEAD_LAST_SCALE": Key(0.0, "As DET_HEAD_LAST_SCALE, for the mask head."),
    "KPTS_HEAD_BLOCKS": Key(
        [], "Indices of the keypoint head's blocks to keep; empty keeps all.", item=int
    ),
    "KPTS_HEAD_STRIDE": Key(0, "Replaces the keypoint head's first stride, unless 0."),
    "KPTS_HEAD_LAST_SCALE": Key(0.0, "As DET_HEAD_LAST_SCALE, for the keypoint head."),
}

_KEYS_IN["SOLVER"] = {
    "IMS_PER_BATCH": Key(16, "Images of one step, over all ranks.", POSITIVE),
    "REFERENCE_BATCH": Key(
        0,
        "The batch size that rates and steps were chosen for; if set, they follow IMS_PER_BATCH.",
        NOT_NEGATIVE,
    ),
    "MAX_ITER": Key(40000, "Steps to train for.", NOT_NEGATIVE),
    "MAX_EPOCHS": Key(0.0, "If positive, replaces MAX_ITER by this many epochs.", NOT_NEGATIVE),
    "MAX_MINUTES": Key(
        0.0, "If positive, the schedule is shortened to fit into this much time.", NOT_NEGATIVE
    ),
    "OPTIMIZER": Key("sgd", "The update rule.", one_of("sgd", "adam", "adamw", "lars")),
    "BASE_LR": Key(0.001, "Learning rate after warm-up and before any decay.", NOT_NEGATIVE),
    "BIAS_LR_FACTOR": Key(2.0, "Multiplies the learning rate of biases.", NOT_NEGATIVE),
    "BACKBONE_LR_FACTOR": Key(
        1.0, "Multiplies the learning rate of the backbone's body.", NOT_NEGATIVE
    ),
    "MOMENTUM": Key(0.9, "Momentum of SGD and LARS.", FRACTION),
    "NESTEROV": Key(False, "SGD uses Nesterov's momentum."),
    "LARS_TRUST": Key(0.001, "The trust coefficient of LARS.", POSITIVE),
    "WEIGHT_DECAY": Key(0.0005, "Weight decay of everything but biases.", NOT_NEGATIVE),
    "WEIGHT_DECAY_BIAS": Key(0.0, "Weight decay of biases.", NOT_NEGATIVE),
    "LR_SCHEDULE": Key(
        "multistep",
        "How the learning rate decays.",
        one_of("multistep", "cosine", "polynomial", "one_cycle"),
    ),
    "STEPS": Key(
        (30000,), 'Steps at which "multistep" multiplies the rate by GAMMA.', NOT_NEGATIVE
    ),
    "GAMMA": Key(0.1, "The factor of each such drop.", NOT_NEGATIVE),
    "POLY_POWER": Key(2.0, 'The exponent of "polynomial" decay.', POSITIVE),
    "END_LR": Key(0.0001, 'The rate that "polynomial" falls to.', NOT_NEGATIVE),
    "PEAK_AT": Key(
        0.23,
        'The share of the run over which "one_cycle" rises from zero. It has no other warm-up.',
        OPEN_FRACTION,
    ),
    "END_LR_FACTOR": Key(0.025, 'The share of the peak that "one_cycle" falls to.', FRACTION),
    "WARMUP_METHOD": Key(
        "linear",
        "How the rate rises during warm-up.",
        one_of("linear", "constant", "mlperf_linear"),
    ),
    "WARMUP_ITERS": Key(500, "Steps of warm-up.", NOT_NEGATIVE),
    "WARMUP_EPOCHS": Key(
        0.0, "If positive, replaces WARMUP_ITERS by this many epochs.", NOT_NEGATIVE
    ),
    "WARMUP_FACTOR": Key(
        1 / 3,
        'The share of the rate that warm-up starts from; for "mlperf_linear", the rise per step.',
        NOT_NEGATIVE,
    ),
    "CLIP_GRAD_NORM": Key(
        -1.0,
        "Cap on the gradient's norm. 0 is none; negative is 5 for hf://timm weights, "
        "otherwise none.",
    ),
    "EMA_DECAY": Key(
        0.0,
        "If positive, score and save a moving average of the weights, with at most this decay.",
        FRACTION,
    ),
    "EMA_PERIOD": Key(1, "Steps between updates of that average.", POSITIVE),
    "EMA_START": Key(0.0, "The share of the run after which averaging starts.", FRACTION),
    "ACCUMULATE_STEPS": Key(1, "Split each batch into this many passes, to save memory.", POSITIVE),
    "ACCUMULATE_GRAD": Key(True, "False ignores ACCUMULATE_STEPS."),
    "LOSS_SCALE_WINDOW": Key(
        1000, "Steps without overflow after which float16's loss scale doubles.", POSITIVE
    ),
    "COMPILE": Key(False, "Compile the training step with torch.compile."),
    "STEP": Key("", "A name in the STEPS registry, to replace the training step."),
    "HOOKS": Key((), "Names in the HOOKS registry.", item=str),
    "CUDA_GRAPHS": Key(True, "On CUDA, capture the training step as a graph."),
    "GRAPH_SHAPES": Key(
        4, "Lengths that each side of a compiled or captured batch may be padded to.", POSITIVE
    ),
    "LOG_PERIOD": Key(20, "Steps between log lines and metrics rows.", POSITIVE),
    "PROFILE_STEPS": Key(
        0, "Write a profiler trace of this many steps to OUTPUT_DIR.", NOT_NEGATIVE
    ),
    "CHECKPOINT_PERIOD": Key(2500, "Steps between checkpoints.", NOT_NEGATIVE),
    "KEEP_CHECKPOINTS": Key(
        0, "Keep only this many of the newest numbered checkpoints; 0 keeps all.", NOT_NEGATIVE
    ),
    "KEEP_BEST": Key(
        True,
        "With evaluation during training, keep the weights that scored best as model_best.pth.",
    ),
    "TEST_PERIOD": Key(0, "Steps between evaluations during training; 0 is never.", NOT_NEGATIVE),
    "EVALUATIONS": Key(0, "Evaluate this many times, evenly spread over the run.", NOT_NEGATIVE),
    "PATIENCE": Key(
        0, "Stop after this many evaluations in a row below the best; 0 never stops.", NOT_NEGATIVE
    ),
}

_KEYS_IN["TEST"] = {
    "IMS_PER_BATCH": Key(8, "Images of one test batch, over all ranks.", POSITIVE),
    "DETECTIONS_PER_IMG": Key(100, "Most detections of RetinaNet in one image."),
    "SCORER": Key(
        "hotcoco", "The library that computes COCO's metrics.", one_of("hotcoco", "pycocotools")
    ),
    "BACKGROUND": Key(
        False,
        "During training, score in the background. A run that meets its target goes back to "
        "that step.",
    ),
    "FLIP_AVERAGE": Key(
        False, "A classifier averages its logits of each test image and of its mirror image."
    ),
    "MAX_DETECTIONS": Key(100, "The scorer's limit on detections per image and class.", POSITIVE),
    "KEEP_CROWDS": Key(False, "Score crowd annotations and difficult objects as ordinary objects."),
    "EXPECTED_RESULTS": Key(
        [],
        "Scores to check the results against, each as (task, metric, (mean, deviation)).",
        item=object,
    ),
    "EXPECTED_RESULTS_SIGMA_TOL": Key(
        4.0, "Deviations by which a result may miss its expected mean.", NOT_NEGATIVE
    ),
}

_KEYS_IN["TEST.BBOX_AUG"] = {
    "ENABLED": Key(False, "Merge the detections of several views of each test image."),
    "H_FLIP": Key(False, "Add the mirrored image as a view."),
    "SCALES": Key((), "Short sides of further views.", POSITIVE, item=int),
    "MAX_SIZE": Key(4000, "Cap on the long side of those views.", POSITIVE),
    "SCALE_H_FLIP": Key(False, "Also mirror each of those views."),
}

KEYS: dict[str, Key] = {
    f"{section}.{name}".lstrip("."): key
    for section, keys in _KEYS_IN.items()
    for name, key in keys.items()
}
DEFAULTS: dict[str, Any] = {name: key.default for name, key in KEYS.items()}
