"""Every config key with its default. The comment above a key is its documentation.

A default also fixes its key's type. Accepted values are in `rules.py`.
"""

from pathlib import Path
from typing import Any

import torch

DEFAULTS: dict[str, Any] = {
    # The run folder: checkpoints, logs and results.
    "OUTPUT_DIR": ".",
    # Your own modules or .py files, which are run first. It adds to the list of a base.
    "IMPORTS": (),
    # Seeds weights, sampling and augmentation. When negative, one is drawn and logged.
    "SEED": -1,
    # Use only deterministic algorithms, so that runs on a GPU repeat and resume bit for bit too.
    "DETERMINISTIC": False,
    # Seconds without a sign of life from another rank after which training ends.
    "RANK_TIMEOUT": 120.0,
    # Precision of the network; "auto" is the fastest that the device runs natively.
    "DTYPE": "float32",
    # An option of apex, without effect.
    "AMP_VERBOSE": False,
    # A Python file that defines DatasetCatalog and ModelCatalog.
    "PATHS_CATALOG": str(Path(__file__).with_name("paths_catalog.py")),
    # Evaluate after each epoch, and stop once the MLPERF targets are met.
    "PER_EPOCH_EVAL": False,
    # Write checkpoints.
    "SAVE_CHECKPOINTS": True,
    # Experiment trackers that get the curves and pictures too: "wandb" and "mlflow".
    "TRACKERS": (),
    # Box AP target of PER_EPOCH_EVAL, as a fraction.
    "MLPERF.MIN_BBOX_MAP": 0.377,
    # Mask AP target of PER_EPOCH_EVAL, as a fraction.
    "MLPERF.MIN_SEGM_MAP": 0.339,
    # A classifier's top-1 target of PER_EPOCH_EVAL, as a fraction.
    "MLPERF.MIN_TOP1": 0.759,
    # The first epoch after which PER_EPOCH_EVAL evaluates, and the epochs between evaluations.
    "MLPERF.EVAL_EPOCHS": (1, 1),
    # Time the run by MLPerf's rules, and write mlperf.log.
    "MLPERF.LOG": False,
    # The division that the log names: "closed" or "open".
    "MLPERF.DIVISION": "open",
    # The organisation that the log names.
    "MLPERF.ORG": "unnamed",
    # The system that the log names.
    "MLPERF.PLATFORM": "unnamed",
    # The system's availability.
    "MLPERF.STATUS": "research",
    # Whether you dropped the system's file cache before the run.
    "MLPERF.CACHE_CLEARED": False,
    # Training sets: catalog names, or paths of annotation files.
    "DATASETS.TRAIN": (),
    # Test sets, each scored on its own.
    "DATASETS.TEST": (),
    # Of an entry in both TRAIN and TEST, the share of images that is only tested on.
    "DATASETS.HOLD_OUT": 0.0,
    # Loader threads per rank (processes for a user's Dataset); 0 loads in the main thread.
    "DATALOADER.NUM_WORKERS": 4,
    # For a classifier: decode all images once, and keep them on the device.
    "DATALOADER.ON_DEVICE": False,
    # Pad batches to a multiple of this many pixels; 0 adds no such padding.
    "DATALOADER.SIZE_DIVISIBILITY": 0,
    # Batch wide images apart from tall ones, which saves padding.
    "DATALOADER.ASPECT_RATIO_GROUPING": True,
    # Also train on images without objects.
    "DATALOADER.KEEP_EMPTY_IMAGES": False,
    # Train on crowd annotations as ordinary objects.
    "DATALOADER.KEEP_CROWDS": False,
    # Repeat the images of classes that are in a smaller share of all images than this.
    "DATALOADER.REPEAT_THRESHOLD": 0.0,
    # Refuse annotations that would otherwise be repaired.
    "DATALOADER.STRICT": False,
    # Steps of an epoch: rounded "up", "down" (dropping the rest), or down plus one for "mlperf".
    "DATALOADER.EPOCH_ROUNDING": "up",
    # Short sides of training images; one is drawn for each image.
    "INPUT.MIN_SIZE_TRAIN": (800,),
    # Cap on the long side of training images.
    "INPUT.MAX_SIZE_TRAIN": 1333,
    # Short side of test images.
    "INPUT.MIN_SIZE_TEST": 800,
    # Cap on the long side of test images.
    "INPUT.MAX_SIZE_TEST": 1333,
    # Stretch every image to this (width, height), in place of the four sizes above.
    "INPUT.FIXED_SIZE": (),
    # Training images are scaled once more, by a factor in this range, and cropped at random.
    "INPUT.SCALE_JITTER": (1.0, 1.0),
    # The (width, height) that they are cropped to; empty is their size before SCALE_JITTER.
    "INPUT.CROP_SIZE": (),
    # An object counts in a crop if this share of its box is inside.
    "INPUT.LEAST_SHOWN": 0.4,
    # Chance of pasting some objects of another image, by their masks, onto a training image.
    "INPUT.COPY_PASTE_PROB_TRAIN": 0.0,
    # Average over pixels when shrinking an image.
    "INPUT.ANTIALIAS": True,
    # Feed the network BGR in 0..255 instead of RGB in 0..1.
    "INPUT.TO_BGR255": True,
    # Subtracted from each channel, after TO_BGR255.
    "INPUT.PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
    # Divides each channel, after the mean is subtracted.
    "INPUT.PIXEL_STD": [1.0, 1.0, 1.0],
    # Chance of mirroring a training image left to right.
    "INPUT.HORIZONTAL_FLIP_PROB_TRAIN": 0.5,
    # Chance of mirroring a training image top to bottom.
    "INPUT.VERTICAL_FLIP_PROB_TRAIN": 0.0,
    # Brightness is scaled by a factor within this distance of 1.
    "INPUT.BRIGHTNESS": 0.0,
    # Contrast is scaled by a factor within this distance of 1.
    "INPUT.CONTRAST": 0.0,
    # Saturation is scaled by a factor within this distance of 1.
    "INPUT.SATURATION": 0.0,
    # Hue is shifted by up to this fraction of the colour circle.
    "INPUT.HUE": 0.0,
    # Names in the TRANSFORMS registry, applied to training images before all of the above.
    "INPUT.TRANSFORMS": (),
    # For a classifier: a training crop covers a share of the image's area in this range.
    "INPUT.CROP_AREA": (1.0, 1.0),
    # The range of those crops' widths over heights.
    "INPUT.CROP_RATIO": (1.0, 1.0),
    # For a classifier: reflect this many pixels at each edge, and crop back at random.
    "INPUT.PAD_AND_CROP": 0,
    # For a classifier: a square of this side, and its share of the label, is another image's.
    "INPUT.CUTMIX_SIZE": 0,
    # The share of the run after which CutMix starts.
    "INPUT.CUTMIX_START": 0.0,
    # The kind of model: "GeneralizedRCNN", "Classifier", or a name in META_ARCHITECTURES.
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    # A torch device name: "cuda" where present, else "cpu".
    "MODEL.DEVICE": "cuda" if torch.cuda.is_available() else "cpu",
    # Starting weights: a file, a URL, or a catalog://, hf:// or torchvision:// name. Empty is none.
    "MODEL.WEIGHT": "",
    # Start from these weights, with a warning, if MODEL.WEIGHT cannot be downloaded.
    "MODEL.FALLBACK_WEIGHT": "",
    # Take BOX_CONVENTION and ANCHOR_STYLE from the weights, if they bring any.
    "MODEL.MATCH_WEIGHTS": False,
    # Layers that a new run does not load from MODEL.WEIGHT, by name or shell-style pattern.
    "MODEL.SKIP_WEIGHTS": (),
    # Layers that are not trained, by name or shell-style pattern.
    "MODEL.FREEZE": (),
    # The step after which those layers are trained too; 0 is never.
    "MODEL.UNFREEZE_AT": 0,
    # With several ranks, let a step leave parameters without a gradient, at some cost in speed.
    "MODEL.ALLOW_UNUSED_PARAMETERS": False,
    # Add the mask head.
    "MODEL.MASK_ON": False,
    # Add the keypoint head.
    "MODEL.KEYPOINT_ON": False,
    # Put RetinaNet in the RPN's place.
    "MODEL.RETINANET_ON": False,
    # Leave out the RoI heads.
    "MODEL.RPN_ONLY": False,
    # Regress one box for all classes instead of one per class.
    "MODEL.CLS_AGNOSTIC_BBOX_REG": False,
    # A box's width is x2 - x1 + 1 when "inclusive", and x2 - x1 when "continuous".
    "MODEL.BOX_CONVENTION": "inclusive",
    # Shift RoIs by half a pixel in ROIAlign, so that samples fall on pixel centres.
    "MODEL.ROI_ALIGN_ALIGNED": False,
    # Added to the variance in frozen batch norms.
    "MODEL.FROZEN_BN_EPS": 0.0,
    # Whose rounding and centring the anchors follow.
    "MODEL.ANCHOR_STYLE": "detectron",
    # A name in the BACKBONES registry, or "timm/" and the name of a timm model.
    "MODEL.BACKBONE.CONV_BODY": "R-50-C4",
    # n freezes a ResNet's stem and its first n - 1 stages; 0 trains everything.
    "MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 2,
    # What a timm model's batch norms become.
    "MODEL.TIMM.NORM": "BN",
    # Arguments of timm.create_model, such as "drop_path_rate=0.1".
    "MODEL.TIMM.OPTIONS": (),
    # Channels of the SpeedyNet backbone: of its 1x1 convolution, then of each group.
    "MODEL.SPEEDY.WIDTHS": (32, 64, 256, 512),
    # Classes of a classifier, which has no background.
    "MODEL.CLASSIFIER.NUM_CLASSES": 1000,
    # How a feature map becomes a vector.
    "MODEL.CLASSIFIER.POOLING": "average",
    # The linear layer has a bias.
    "MODEL.CLASSIFIER.BIAS": True,
    # Multiplies that layer's output.
    "MODEL.CLASSIFIER.LOGIT_SCALE": 1.0,
    # The share of each label that is spread over all classes.
    "MODEL.CLASSIFIER.LABEL_SMOOTHING": 0.0,
    # Sum the loss over the images of a step, on all ranks, instead of averaging it.
    "MODEL.CLASSIFIER.SUM_LOSS": False,
    # Channels of the feature maps that the heads receive.
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 1024,
    # Channels of the stem.
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
    # Channels of the first stage; each later stage doubles them.
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 256,
    # Groups of the 3x3 convolutions; more than 1 makes a ResNeXt.
    "MODEL.RESNETS.NUM_GROUPS": 1,
    # Channels of each group in the first stage.
    "MODEL.RESNETS.WIDTH_PER_GROUP": 64,
    # Put a block's stride on its first 1x1 convolution instead of the 3x3.
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
    # Dilation of the C4 head's stage; above 1 it replaces the stride.
    "MODEL.RESNETS.RES5_DILATION": 1,
    # The kind of stem.
    "MODEL.RESNETS.STEM_FUNC": "StemWithFixedBatchNorm",
    # The kind of residual block.
    "MODEL.RESNETS.TRANS_FUNC": "BottleneckWithFixedBatchNorm",
    # Normalisation in the ResNet; empty follows TRANS_FUNC.
    "MODEL.RESNETS.NORM": "",
    # For each of the four stages, whether its 3x3 convolutions are deformable.
    "MODEL.RESNETS.STAGE_WITH_DCN": (False, False, False, False),
    # Deformable convolutions also weight each sample.
    "MODEL.RESNETS.WITH_MODULATED_DCN": False,
    # Groups of channels that have offsets of their own.
    "MODEL.RESNETS.DEFORMABLE_GROUPS": 1,
    # Group norm after the pyramid's convolutions.
    "MODEL.FPN.USE_GN": False,
    # Normalisation in the pyramid; empty follows USE_GN.
    "MODEL.FPN.NORM": "",
    # ReLU after the pyramid's convolutions.
    "MODEL.FPN.USE_RELU": False,
    # Groups of each group norm; -1 when DIM_PER_GP is set.
    "MODEL.GROUP_NORM.NUM_GROUPS": 32,
    # Channels of each group; -1 when NUM_GROUPS is set.
    "MODEL.GROUP_NORM.DIM_PER_GP": -1,
    # Added to the variance in group norms.
    "MODEL.GROUP_NORM.EPSILON": 1e-5,
    # A name in the RPN_HEADS registry.
    "MODEL.RPN.RPN_HEAD": "SingleConvRPNHead",
    # 3x3 convolutions before the RPN's predictors.
    "MODEL.RPN.NUM_CONVS": 1,
    # Propose from every level of a pyramid.
    "MODEL.RPN.USE_FPN": False,
    # Anchor sides in input pixels; with a pyramid, one entry per level.
    "MODEL.RPN.ANCHOR_SIZES": (32, 64, 128, 256, 512),
    # Stride of each feature map, in input pixels.
    "MODEL.RPN.ANCHOR_STRIDE": (16,),
    # Anchor heights over widths.
    "MODEL.RPN.ASPECT_RATIOS": (0.5, 1.0, 2.0),
    # The loss ignores anchors that leave the image by more pixels than this; -1 keeps all.
    "MODEL.RPN.STRADDLE_THRESH": 0,
    # Anchors with at least this IoU are positive.
    "MODEL.RPN.FG_IOU_THRESHOLD": 0.7,
    # Anchors below this IoU are negative.
    "MODEL.RPN.BG_IOU_THRESHOLD": 0.3,
    # Anchors sampled from each image for the loss.
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 256,
    # Largest share of positives among them.
    "MODEL.RPN.POSITIVE_FRACTION": 0.5,
    # The loss of box regression.
    "MODEL.RPN.BOX_LOSS": "smooth_l1",
    # Multiplies that loss.
    "MODEL.RPN.BOX_LOSS_WEIGHT": 1.0,
    # Proposals per level and image that enter NMS in training.
    "MODEL.RPN.PRE_NMS_TOP_N_TRAIN": 12000,
    # Proposals per level and image that enter NMS in testing.
    "MODEL.RPN.PRE_NMS_TOP_N_TEST": 6000,
    # Proposals per level and image kept after NMS in training.
    "MODEL.RPN.POST_NMS_TOP_N_TRAIN": 2000,
    # Proposals per level and image kept after NMS in testing.
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 1000,
    # Proposals kept over all levels in training.
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 2000,
    # Proposals per image kept over all levels in testing.
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 2000,
    # FPN_POST_NMS_TOP_N_TRAIN counts a device's whole batch instead of each image.
    "MODEL.RPN.FPN_POST_NMS_PER_BATCH": True,
    # IoU at which a proposal suppresses a weaker one.
    "MODEL.RPN.NMS_THRESH": 0.7,
    # Smallest side of a proposal, in input pixels.
    "MODEL.RPN.MIN_SIZE": 0.0,
    # The heads pool from a pyramid.
    "MODEL.ROI_HEADS.USE_FPN": False,
    # Further heads, as names in the ROI_HEADS registry.
    "MODEL.ROI_HEADS.EXTRA": (),
    # Proposals with at least this IoU are positive.
    "MODEL.ROI_HEADS.FG_IOU_THRESHOLD": 0.5,
    # Proposals below this IoU are background.
    "MODEL.ROI_HEADS.BG_IOU_THRESHOLD": 0.5,
    # Proposals sampled from each image for the loss.
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 512,
    # Largest share of positives among them.
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.25,
    # Scales of the regression targets: x, y, width, height.
    "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0),
    # Whether the heads "keep" fixed shapes or "drop" unused work; "auto" keeps them on CUDA.
    "MODEL.ROI_HEADS.PADDING": "auto",
    # Detections must score above this.
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.05,
    # Smallest side of a detection, in input pixels.
    "MODEL.ROI_HEADS.MIN_SIZE": 0.0,
    # IoU at which a detection suppresses a weaker one of its class.
    "MODEL.ROI_HEADS.NMS": 0.5,
    # Most detections of an R-CNN in one image.
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 100,
    # Object classes, plus one for the background.
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 81,
    # A name in the ROI_BOX_FEATURE_EXTRACTORS registry.
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "ResNet50Conv5ROIFeatureExtractor",
    # A name in the ROI_BOX_PREDICTOR registry.
    "MODEL.ROI_BOX_HEAD.PREDICTOR": "FastRCNNPredictor",
    # The loss of box regression.
    "MODEL.ROI_BOX_HEAD.BOX_LOSS": "smooth_l1",
    # Multiplies that loss.
    "MODEL.ROI_BOX_HEAD.BOX_LOSS_WEIGHT": 1.0,
    # Side of the pooled features.
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 14,
    # Samples along each side of a bin; 0 adapts to the RoI's size.
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    # One over the stride of each level that is pooled from.
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": (0.0625,),
    # Width of the hidden linear layers.
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 1024,
    # Convolutions of FPNXconv1fcFeatureExtractor.
    "MODEL.ROI_BOX_HEAD.NUM_STACKED_CONVS": 4,
    # Channels of those convolutions.
    "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": 256,
    # Dilation of those convolutions.
    "MODEL.ROI_BOX_HEAD.DILATION": 1,
    # Group norm in the hidden layers.
    "MODEL.ROI_BOX_HEAD.USE_GN": False,
    # Normalisation in the hidden layers; empty follows USE_GN.
    "MODEL.ROI_BOX_HEAD.NORM": "",
    # A name in the ROI_MASK_FEATURE_EXTRACTORS registry.
    "MODEL.ROI_MASK_HEAD.FEATURE_EXTRACTOR": "ResNet50Conv5ROIFeatureExtractor",
    # A name in the ROI_MASK_PREDICTOR registry.
    "MODEL.ROI_MASK_HEAD.PREDICTOR": "MaskRCNNC4Predictor",
    # Use the box head's feature extractor.
    "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": True,
    # Side of the pooled features.
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 14,
    # Samples along each side of a bin; 0 adapts to the RoI's size.
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 0,
    # One over the stride of each level that is pooled from.
    "MODEL.ROI_MASK_HEAD.POOLER_SCALES": (0.0625,),
    # Channels of each hidden convolution.
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": (256, 256, 256, 256),
    # Dilation of those convolutions.
    "MODEL.ROI_MASK_HEAD.DILATION": 1,
    # Width of hidden linear layers; the built-in mask heads have none.
    "MODEL.ROI_MASK_HEAD.MLP_HEAD_DIM": 1024,
    # Group norm in the hidden layers.
    "MODEL.ROI_MASK_HEAD.USE_GN": False,
    # Normalisation in the hidden layers; empty follows USE_GN.
    "MODEL.ROI_MASK_HEAD.NORM": "",
    # Side of the predicted masks and of their targets.
    "MODEL.ROI_MASK_HEAD.RESOLUTION": 14,
    # Training RoIs per image that the head has room for, shared by a batch; 0 is the worst case.
    "MODEL.ROI_MASK_HEAD.SLOTS_PER_IMAGE": 0,
    # The model returns masks pasted into the image instead of probabilities per box.
    "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS": False,
    # Probability above which a pasted pixel is set; negative keeps the probabilities.
    "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD": 0.5,
    # Keypoints of each object.
    "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": 17,
    # A name in the ROI_KEYPOINT_FEATURE_EXTRACTORS registry.
    "MODEL.ROI_KEYPOINT_HEAD.FEATURE_EXTRACTOR": "KeypointRCNNFeatureExtractor",
    # A name in the ROI_KEYPOINT_PREDICTOR registry.
    "MODEL.ROI_KEYPOINT_HEAD.PREDICTOR": "KeypointRCNNPredictor",
    # Use the box head's feature extractor.
    "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": True,
    # Side of the pooled features.
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION": 14,
    # Samples along each side of a bin; 0 adapts to the RoI's size.
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_SAMPLING_RATIO": 0,
    # One over the stride of each level that is pooled from.
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_SCALES": (0.0625,),
    # Channels of each hidden convolution.
    "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": (512,) * 8,
    # Normalisation in the hidden layers; empty is none.
    "MODEL.ROI_KEYPOINT_HEAD.NORM": "",
    # Width of hidden linear layers; the built-in keypoint heads have none.
    "MODEL.ROI_KEYPOINT_HEAD.MLP_HEAD_DIM": 1024,
    # Side of the heat maps.
    "MODEL.ROI_KEYPOINT_HEAD.RESOLUTION": 14,
    # Object classes, plus one for the background.
    "MODEL.RETINANET.NUM_CLASSES": 81,
    # Keep an output for label 0, as torchvision's weights have.
    "MODEL.RETINANET.BACKGROUND_CHANNEL": False,
    # Smallest anchor side of each level, in input pixels.
    "MODEL.RETINANET.ANCHOR_SIZES": (32, 64, 128, 256, 512),
    # Stride of each level, in input pixels.
    "MODEL.RETINANET.ANCHOR_STRIDES": (8, 16, 32, 64, 128),
    # Anchor heights over widths.
    "MODEL.RETINANET.ASPECT_RATIOS": (0.5, 1.0, 2.0),
    # The factor that one level's anchor sizes span.
    "MODEL.RETINANET.OCTAVE": 2.0,
    # Anchor sizes of each level.
    "MODEL.RETINANET.SCALES_PER_OCTAVE": 3,
    # Without effect: RetinaNet's loss uses every anchor.
    "MODEL.RETINANET.STRADDLE_THRESH": 0,
    # Compute P6 from C5 instead of P5.
    "MODEL.RETINANET.USE_C5": True,
    # Convolutions in each of the two towers.
    "MODEL.RETINANET.NUM_CONVS": 4,
    # The score that every class starts with.
    "MODEL.RETINANET.PRIOR_PROB": 0.01,
    # Anchors with at least this IoU are positive.
    "MODEL.RETINANET.FG_IOU_THRESHOLD": 0.5,
    # Anchors below this IoU are negative.
    "MODEL.RETINANET.BG_IOU_THRESHOLD": 0.4,
    # The focal loss's weight of positives; negatives get the rest of 1.
    "MODEL.RETINANET.LOSS_ALPHA": 0.25,
    # The focal loss's exponent.
    "MODEL.RETINANET.LOSS_GAMMA": 2.0,
    # The loss of box regression.
    "MODEL.RETINANET.BOX_LOSS": "smooth_l1",
    # Multiplies that loss.
    "MODEL.RETINANET.BOX_LOSS_WEIGHT": 1.0,
    # The error at which the box loss turns from quadratic to linear.
    "MODEL.RETINANET.BBOX_REG_BETA": 0.11,
    # The box loss is divided by this times the number of positives.
    "MODEL.RETINANET.BBOX_REG_WEIGHT": 4.0,
    # Scales of the regression targets: x, y, width, height.
    "MODEL.RETINANET.BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0),
    # Divide each image's losses by its own positives instead of the batch's.
    "MODEL.RETINANET.LOSS_PER_IMAGE": False,
    # Detections must score above this.
    "MODEL.RETINANET.INFERENCE_TH": 0.05,
    # Candidates per level and image that enter NMS.
    "MODEL.RETINANET.PRE_NMS_TOP_N": 1000,
    # IoU at which a detection suppresses a weaker one of its class.
    "MODEL.RETINANET.NMS_TH": 0.4,
    # Name of a built-in table of blocks.
    "MODEL.FBNET.ARCH": "default",
    # A table of blocks as JSON, in place of ARCH.
    "MODEL.FBNET.ARCH_DEF": "",
    # Normalisation: "bn" is batch norm, "syncbn" that over all ranks, "af" frozen, "gn" group norm.
    "MODEL.FBNET.BN_TYPE": "bn",
    # Multiplies every width.
    "MODEL.FBNET.SCALE_FACTOR": 1.0,
    # Widths are rounded to a multiple of this.
    "MODEL.FBNET.WIDTH_DIVISOR": 1,
    # No norm after depthwise convolutions.
    "MODEL.FBNET.DW_CONV_SKIP_BN": True,
    # No ReLU after depthwise convolutions.
    "MODEL.FBNET.DW_CONV_SKIP_RELU": True,
    # Keep only this many of the RPN's last blocks; 0 keeps all.
    "MODEL.FBNET.RPN_HEAD_BLOCKS": 0,
    # Normalisation in the RPN; empty follows BN_TYPE.
    "MODEL.FBNET.RPN_BN_TYPE": "",
    # Indices of the box head's blocks to keep; empty keeps all.
    "MODEL.FBNET.DET_HEAD_BLOCKS": [],
    # Replaces the box head's first stride, unless 0.
    "MODEL.FBNET.DET_HEAD_STRIDE": 0,
    # Width of a last 1x1 layer: a multiple of the table's, or if negative of the head's; 0 is none.
    "MODEL.FBNET.DET_HEAD_LAST_SCALE": 1.0,
    # Indices of the mask head's blocks to keep; empty keeps all.
    "MODEL.FBNET.MASK_HEAD_BLOCKS": [],
    # Replaces the mask head's first stride, unless 0.
    "MODEL.FBNET.MASK_HEAD_STRIDE": 0,
    # As DET_HEAD_LAST_SCALE, for the mask head.
    "MODEL.FBNET.MASK_HEAD_LAST_SCALE": 0.0,
    # Indices of the keypoint head's blocks to keep; empty keeps all.
    "MODEL.FBNET.KPTS_HEAD_BLOCKS": [],
    # Replaces the keypoint head's first stride, unless 0.
    "MODEL.FBNET.KPTS_HEAD_STRIDE": 0,
    # As DET_HEAD_LAST_SCALE, for the keypoint head.
    "MODEL.FBNET.KPTS_HEAD_LAST_SCALE": 0.0,
    # Images of one step, over all ranks.
    "SOLVER.IMS_PER_BATCH": 16,
    # The batch size that rates and steps were chosen for; if set, they follow IMS_PER_BATCH.
    "SOLVER.REFERENCE_BATCH": 0,
    # Steps to train for.
    "SOLVER.MAX_ITER": 40000,
    # If positive, replaces MAX_ITER by this many epochs.
    "SOLVER.MAX_EPOCHS": 0.0,
    # If positive, the schedule is shortened to fit into this much time.
    "SOLVER.MAX_MINUTES": 0.0,
    # The update rule.
    "SOLVER.OPTIMIZER": "sgd",
    # Learning rate after warm-up and before any decay.
    "SOLVER.BASE_LR": 0.001,
    # Multiplies the learning rate of biases.
    "SOLVER.BIAS_LR_FACTOR": 2.0,
    # Multiplies the learning rate of the backbone's body.
    "SOLVER.BACKBONE_LR_FACTOR": 1.0,
    # Momentum of SGD and LARS.
    "SOLVER.MOMENTUM": 0.9,
    # SGD uses Nesterov's momentum.
    "SOLVER.NESTEROV": False,
    # The trust coefficient of LARS.
    "SOLVER.LARS_TRUST": 0.001,
    # Weight decay of everything but biases.
    "SOLVER.WEIGHT_DECAY": 0.0005,
    # Weight decay of biases.
    "SOLVER.WEIGHT_DECAY_BIAS": 0.0,
    # How the learning rate decays.
    "SOLVER.LR_SCHEDULE": "multistep",
    # Steps at which "multistep" multiplies the rate by GAMMA.
    "SOLVER.STEPS": (30000,),
    # The factor of each such drop.
    "SOLVER.GAMMA": 0.1,
    # The exponent of "polynomial" decay.
    "SOLVER.POLY_POWER": 2.0,
    # The rate that "polynomial" falls to.
    "SOLVER.END_LR": 0.0001,
    # The share of the run over which "one_cycle" rises from zero. It has no other warm-up.
    "SOLVER.PEAK_AT": 0.23,
    # The share of the peak that "one_cycle" falls to.
    "SOLVER.END_LR_FACTOR": 0.025,
    # How the rate rises during warm-up.
    "SOLVER.WARMUP_METHOD": "linear",
    # Steps of warm-up.
    "SOLVER.WARMUP_ITERS": 500,
    # If positive, replaces WARMUP_ITERS by this many epochs.
    "SOLVER.WARMUP_EPOCHS": 0.0,
    # The share of the rate that warm-up starts from; for "mlperf_linear", the rise per step.
    "SOLVER.WARMUP_FACTOR": 1 / 3,
    # Cap on the gradient's norm. 0 is none; negative is 5 for hf://timm weights, otherwise none.
    "SOLVER.CLIP_GRAD_NORM": -1.0,
    # If positive, score and save a moving average of the weights, with at most this decay.
    "SOLVER.EMA_DECAY": 0.0,
    # Steps between updates of that average.
    "SOLVER.EMA_PERIOD": 1,
    # The share of the run after which averaging starts.
    "SOLVER.EMA_START": 0.0,
    # Split each batch into this many passes, to save memory.
    "SOLVER.ACCUMULATE_STEPS": 1,
    # False ignores ACCUMULATE_STEPS.
    "SOLVER.ACCUMULATE_GRAD": True,
    # Steps without overflow after which float16's loss scale doubles.
    "SOLVER.LOSS_SCALE_WINDOW": 1000,
    # Compile the training step with torch.compile.
    "SOLVER.COMPILE": False,
    # A name in the STEPS registry, to replace the training step.
    "SOLVER.STEP": "",
    # Names in the HOOKS registry.
    "SOLVER.HOOKS": (),
    # On CUDA, capture the training step as a graph.
    "SOLVER.CUDA_GRAPHS": True,
    # Lengths that each side of a compiled or captured batch may be padded to.
    "SOLVER.GRAPH_SHAPES": 4,
    # Steps between log lines and metrics rows.
    "SOLVER.LOG_PERIOD": 20,
    # Write a profiler trace of this many steps to OUTPUT_DIR.
    "SOLVER.PROFILE_STEPS": 0,
    # Steps between checkpoints.
    "SOLVER.CHECKPOINT_PERIOD": 2500,
    # Keep only this many of the newest numbered checkpoints; 0 keeps all.
    "SOLVER.KEEP_CHECKPOINTS": 0,
    # With evaluation during training, keep the weights that scored best as model_best.pth.
    "SOLVER.KEEP_BEST": True,
    # Steps between evaluations during training; 0 is never.
    "SOLVER.TEST_PERIOD": 0,
    # Evaluate this many times, evenly spread over the run.
    "SOLVER.EVALUATIONS": 0,
    # Stop after this many evaluations in a row below the best; 0 never stops.
    "SOLVER.PATIENCE": 0,
    # Images of one test batch, over all ranks.
    "TEST.IMS_PER_BATCH": 8,
    # Most detections of RetinaNet in one image.
    "TEST.DETECTIONS_PER_IMG": 100,
    # The library that computes COCO's metrics.
    "TEST.SCORER": "hotcoco",
    # During training, score in the background. A run that meets its target goes back to that step.
    "TEST.BACKGROUND": False,
    # A classifier averages its logits of each test image and of its mirror image.
    "TEST.FLIP_AVERAGE": False,
    # The scorer's limit on detections per image and class.
    "TEST.MAX_DETECTIONS": 100,
    # Score crowd annotations and difficult objects as ordinary objects.
    "TEST.KEEP_CROWDS": False,
    # Scores to check the results against, each as (task, metric, (mean, deviation)).
    "TEST.EXPECTED_RESULTS": [],
    # Deviations by which a result may miss its expected mean.
    "TEST.EXPECTED_RESULTS_SIGMA_TOL": 4.0,
    # Merge the detections of several views of each test image.
    "TEST.BBOX_AUG.ENABLED": False,
    # Add the mirrored image as a view.
    "TEST.BBOX_AUG.H_FLIP": False,
    # Short sides of further views.
    "TEST.BBOX_AUG.SCALES": (),
    # Cap on the long side of those views.
    "TEST.BBOX_AUG.MAX_SIZE": 4000,
    # Also mirror each of those views.
    "TEST.BBOX_AUG.SCALE_H_FLIP": False,
}
