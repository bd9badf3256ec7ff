"""Small seeded detectors of each family, and their ONNX models."""

from functools import cache
from pathlib import Path

import torch
from tiny import tiny_config
from torch import nn

from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.export.onnx_file import detector_graph
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer

MASK, RETINANET = "e2e_mask_rcnn_R_18_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"
NAMES = ["007", "größe", 'a "b"', "猫"]
OWN_SIZE = {"INPUT.MIN_SIZE_TEST": 235}
"""The short side of the images that are compared, so that both sides see the same pixels."""
MODERN = {
    "MODEL.BOX_CONVENTION": "continuous",
    "MODEL.ROI_ALIGN_ALIGNED": True,
    "MODEL.ANCHOR_STYLE": "torchvision",
}
FAMILIES = {
    "mask_c4": (
        "e2e_mask_rcnn_R_50_C4_1x",
        {"MODEL.BACKBONE.CONV_BODY": "R-18-C4", "MODEL.RPN.POST_NMS_TOP_N_TEST": 12},
    ),
    "keypoints_and_masks": (
        MASK,
        MODERN
        | {
            "MODEL.KEYPOINT_ON": True,
            "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
            "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": 3,
            "MODEL.ROI_KEYPOINT_HEAD.RESOLUTION": 56,
            "MODEL.RPN.MIN_SIZE": 6.0,
            "MODEL.RPN.ANCHOR_SIZES": (32, 128, 256, 384, 512),
        },
    ),
    "subclass_gn": (
        "gn_baselines/e2e_faster_rcnn_R_50_FPN_Xconv1fc_1x_gn",
        {
            "MODEL.BACKBONE.CONV_BODY": "R-18-FPN",
            "MODEL.META_ARCHITECTURE": "Halving",
            "MODEL.CLS_AGNOSTIC_BBOX_REG": True,
            "MODEL.ROI_HEADS.MIN_SIZE": 12.0,
            "MODEL.RPN.NMS_THRESH": 0.0,
            "DATALOADER.SIZE_DIVISIBILITY": 0,
        },
    ),
    "retinanet": (
        RETINANET,
        {
            "MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET",
            "MODEL.RETINANET.NUM_CONVS": 1,
            "MODEL.RETINANET.PRE_NMS_TOP_N": 60,
        },
    ),
    "fcos_vit": (
        str(Path(__file__).parents[1] / "examples/fcos.yaml"),
        {
            "MODEL.BACKBONE.CONV_BODY": "timm/vit_tiny_patch16_224",
            "MODEL.TIMM.OPTIONS": ("depth=1", "embed_dim=24", "out_indices=1"),
            "MODEL.RETINANET_ON": True,
            "MODEL.FCOS.NUM_CLASSES": 5,
            "MODEL.FCOS.NUM_CONVS": 1,
        },
    ),
    "plain": (MASK, {"MODEL.META_ARCHITECTURE": "Plain", "MODEL.MASK_ON": False}),
}


def detector(name=MASK, settings=None):
    """Seeded weights whose scores and boxes vary, and that find nothing where the input is zero."""
    black_is_zero = {"INPUT.PIXEL_MEAN": [0.0] * 3, "INPUT.PIXEL_STD": [100.0, 120.0, 140.0]}
    cfg = tiny_config(name, black_is_zero | (settings or {}))
    torch.manual_seed(0)
    model = build_detection_model(cfg).eval()
    for key, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=1)
            if key.endswith("bbox_pred"):
                layer.weight.data *= 0.3
        if key.endswith("cls_score"):
            layer.weight.data *= 3
            layer.bias.data[0] = 3.0
    model.class_names, model.class_ids = NAMES, [3, 5, 8, 13]
    return cfg, model


def saved(folder, cfg, model):
    DetectronCheckpointer(cfg, model, save_dir=folder).save("model")
    return folder / "model.pth"


@cache
def exported(family):
    name, settings = FAMILIES[family]
    cfg, model = detector(name, settings | OWN_SIZE)
    return cfg, model, detector_graph(cfg, model)


@torch.no_grad()
def eager(cfg, model, image):
    form, multiple = InputFormat.of(cfg.INPUT), cfg.DATALOADER.SIZE_DIVISIBILITY
    return model(augmentation(cfg, False).batch(image, form, multiple))[0]
