"""detectron2's published models and its names of data sets.

`models.json` has each model's file and its published box, mask and keypoint AP, and `classes.json`
the classes of each data set in the order of the models' outputs.
"""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import suggest

SCHEME = "detectron2://"
HOME = "https://dl.fbaipublicfiles.com/detectron2/"
NOT_IN_COCO = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
"""The category ids up to 90 that no object of COCO has."""

_STAGES = ("res2", "res3", "res4", "res5")
_LEVELS = ("p2", "p3", "p4", "p5", "p6")
_IMAGENET = f"{SCHEME}ImageNetPretrained/"
_STD = (57.375, 57.12, 58.395)
_RESNEXT = {"RESNETS.NUM_GROUPS": 32, "RESNETS.WIDTH_PER_GROUP": 8, "RESNETS.STRIDE_IN_1X1": False}


def _schedule(length: int, *steps: int, **more: object) -> dict[str, object]:
    """The SOLVER settings for `length` steps, in which the rate drops at `steps`."""
    return {f"/SOLVER.{k}": v for k, v in {"MAX_ITER": length, "STEPS": steps, **more}.items()}


def _data(train: str, test: str, classes: int) -> dict[str, object]:
    """The settings for these data sets. `train` may hold several names, with spaces between."""
    return {
        "/DATASETS.TRAIN": tuple(train.split()),
        "/DATASETS.TEST": (test,),
        "ROI_HEADS.NUM_CLASSES": classes,
    }


def _norms(kind: str, *parts: str) -> dict[str, object]:
    """The settings that put this kind of norm into the `parts` and into convolutional RoI heads."""
    heads = {f"{part}.NORM": kind for part in (*parts, "ROI_BOX_HEAD", "ROI_MASK_HEAD")}
    return {**heads, "ROI_BOX_HEAD.NUM_CONV": 4, "ROI_BOX_HEAD.NUM_FC": 1}


# What each part of a name stands for; later ones win. Keys are in MODEL unless they start with /.
# fmt: off
_PARTS: dict[str, dict[str, object]] = {
    "": {"WEIGHTS": f"{_IMAGENET}MSRA/R-50.pkl", "/INPUT.MIN_SIZE_TRAIN": (*range(640, 801, 32),),
        **_data("coco_2017_train", "coco_2017_val", 80),
        **_schedule(90_000, 60_000, 80_000, BASE_LR=0.02)},
    "_3x": _schedule(270_000, 210_000, 250_000),
    "mask_rcnn": {"MASK_ON": True},
    "R_101": {"RESNETS.DEPTH": 101, "WEIGHTS": f"{_IMAGENET}MSRA/R-101.pkl"},
    "X_101": {"RESNETS.DEPTH": 101, "WEIGHTS": f"{_IMAGENET}FAIR/X-101-32x8d.pkl", **_RESNEXT,
        "PIXEL_STD": _STD},
    "rcnn.*(DC5|FPN)": {"ROI_HEADS.NAME": "StandardROIHeads", "ROI_MASK_HEAD.NUM_CONV": 4,
        "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead", "ROI_BOX_HEAD.NUM_FC": 2,
        "ROI_BOX_HEAD.POOLER_RESOLUTION": 7},
    "DC5": {"RESNETS.RES5_DILATION": 2,
        **dict.fromkeys(("RESNETS.OUT_FEATURES", "RPN.IN_FEATURES", "ROI_HEADS.IN_FEATURES"),
            ("res5",))},
    "rcnn.*FPN": {"BACKBONE.NAME": "build_resnet_fpn_backbone", "FPN.IN_FEATURES": _STAGES,
        "RESNETS.OUT_FEATURES": _STAGES, "RPN.IN_FEATURES": _LEVELS,
        "ROI_HEADS.IN_FEATURES": _LEVELS[:4],
        "ANCHOR_GENERATOR.SIZES": tuple((32 << level,) for level in range(5)),
        "RPN.PRE_NMS_TOPK_TRAIN": 2000, "RPN.PRE_NMS_TOPK_TEST": 1000,
        "RPN.POST_NMS_TOPK_TRAIN": 1000},
    "retinanet": {"META_ARCHITECTURE": "RetinaNet", "/SOLVER.BASE_LR": 0.01,
        "BACKBONE.NAME": "build_retinanet_resnet_fpn_backbone", "FPN.IN_FEATURES": _STAGES[1:],
        "RESNETS.OUT_FEATURES": _STAGES[1:], "RETINANET.SMOOTH_L1_LOSS_BETA": 0.0,
        "ANCHOR_GENERATOR.SIZES": tuple(
            tuple((32 << level) * 2 ** (step / 3) for step in range(3)) for level in range(5))},
    "keypoint": {"KEYPOINT_ON": True, "ROI_BOX_HEAD.SMOOTH_L1_BETA": 0.5,
        "RPN.POST_NMS_TOPK_TRAIN": 1500,
        **_data("keypoints_coco_2017_train", "keypoints_coco_2017_val", 1)},
    "LVIS": {"/DATALOADER.SAMPLER_TRAIN": "RepeatFactorTrainingSampler",
        "/DATALOADER.REPEAT_THRESHOLD": 0.001, "ROI_HEADS.SCORE_THRESH_TEST": 0.0001,
        "/TEST.DETECTIONS_PER_IMAGE": 300, **_data("lvis_v0.5_train", "lvis_v0.5_val", 1230)},
    "Cityscapes": {"/INPUT.MIN_SIZE_TRAIN": (*range(800, 1025, 32),), "/INPUT.MIN_SIZE_TEST": 1024,
        "/INPUT.MAX_SIZE_TRAIN": 2048, "/INPUT.MAX_SIZE_TEST": 2048, "/TEST.EVAL_PERIOD": 8000,
        "WEIGHTS": f"{SCHEME}COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/"
            "model_final_f10217.pkl",
        **_data("cityscapes_fine_instance_seg_train", "cityscapes_fine_instance_seg_val", 8),
        **_schedule(24_000, 18_000, BASE_LR=0.01, IMS_PER_BATCH=8)},
    "PascalVOC": {"/INPUT.MIN_SIZE_TRAIN": (*range(480, 801, 32),),
        **_data("voc_2007_trainval voc_2012_trainval", "voc_2007_test", 20),
        **_schedule(18_000, 12_000, 16_000, WARMUP_ITERS=100)},
    "dconv": {"RESNETS.DEFORM_ON_PER_STAGE": (False, True, True, True)},
    "cascade": {"ROI_HEADS.NAME": "CascadeROIHeads", "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
        "RPN.POST_NMS_TOPK_TRAIN": 2000},
    "_gn$": {"WEIGHTS": "catalog://ImageNetPretrained/FAIR/R-50-GN",
        "RESNETS.STRIDE_IN_1X1": False, **_norms("GN", "RESNETS", "FPN")},
    "syncbn": {"/TEST.PRECISE_BN.ENABLED": True, **_norms("SyncBN", "RESNETS", "FPN")},
    "scratch|LSJ": {"WEIGHTS": "", "BACKBONE.FREEZE_AT": 0},
    "_9x": {"PIXEL_STD": _STD, "RESNETS.STRIDE_IN_1X1": False, "/TEST.EVAL_PERIOD": 2500,
        **_schedule(202_500, 187_500, 197_500, BASE_LR=0.08, IMS_PER_BATCH=64)},
    "X_152": {"RESNETS.DEPTH": 152, "ROI_MASK_HEAD.NUM_CONV": 8, **_RESNEXT, **_norms("GN"),
        "WEIGHTS": "catalog://ImageNetPretrained/FAIR/X-152-32x8d-IN5k", "/TEST.EVAL_PERIOD": 2500,
        "/INPUT.MIN_SIZE_TRAIN": (640, 864), "/INPUT.MIN_SIZE_TRAIN_SAMPLING": "range",
        "/INPUT.MAX_SIZE_TRAIN": 1440, "/INPUT.CROP.ENABLED": True,
        **_schedule(50_000, 35_000, 45_000, BASE_LR=0.16, IMS_PER_BATCH=128)},
    "LSJ": {"RESNETS.NORM": "SyncBN", "FPN.NORM": "SyncBN", **_norms("naiveSyncBN_N"),
        "RPN.CONV_DIMS": (-1, -1), "/SOLVER.AMP.ENABLED": True,
        "/INPUT.MIN_SIZE_TRAIN": (1024,), "/INPUT.MAX_SIZE_TRAIN": 1024,
        "/INPUT.SCALE_JITTER": (0.1, 2.0), "/INPUT.CROP_SIZE": (1024, 1024),
        **_schedule(184_375, 163_889, 177_546, BASE_LR=0.1, IMS_PER_BATCH=64, WARMUP_FACTOR=0.067,
            WEIGHT_DECAY=4e-5)},
    "100ep": {"/SOLVER.WARMUP_ITERS": 500},
    "200ep": _schedule(368_750, 327_778, 355_092),
    "400ep": _schedule(737_500, 655_556, 710_184, WARMUP_ITERS=2000),
}
# fmt: on


@cache
def _table(name: str) -> dict[str, Any]:
    """The content of `models.json` or `classes.json`, by the file's stem."""
    return json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())


def model_named(source: str) -> str | None:
    """The published model that a name, a path in the zoo, its URL or its file's name stands for."""
    name = source.removeprefix(SCHEME).removesuffix(".yaml")
    if source.startswith(SCHEME) and name in _table("models"):
        return name
    file = f"/{Path(source).name}"
    return next((model for model, row in _table("models").items() if row[0].endswith(file)), None)


def path_in_zoo(name: str) -> str:
    """The path of a named model's weights under HOME. A path of a file is returned as it is."""
    if name.endswith((".pkl", ".pth")):
        return name
    name = _supported_model(name)
    return f"{name}/{_table('models')[name][0]}"


def _supported_model(name: str) -> str:
    """The zoo's name for this model. An unknown or unsupported one is an InputError."""
    if found := model_named(SCHEME + name):
        return found
    if "regnet" in name:
        raise InputError(f"{SCHEME}{name} has a RegNet backbone, which is not supported.")
    if re.search("panoptic|semantic|fast_rcnn", name, re.IGNORECASE):
        raise InputError(
            f"{SCHEME}{name} is a panoptic, semantic or Fast R-CNN model, which is not supported."
        )
    raise InputError(
        f"{SCHEME}{name} is no supported model of the zoo.{suggest(name, _table('models'))} "
        "`maskrcnn models detectron2` lists them."
    )


def settings_of(name: str) -> dict[str, object]:
    """A model's config, as far as it differs from detectron2's defaults."""
    name = _supported_model(name)
    parts = (part for pattern, part in _PARTS.items() if re.search(pattern, name))
    values = {key: value for part in parts for key, value in part.items()}
    settings: dict[str, object] = {"VERSION": 2}
    for key, value in values.items():
        full_key = key.removeprefix("/") if key.startswith("/") else f"MODEL.{key}"
        settings[full_key] = value
    return settings


def classes_in(dataset: str) -> tuple[list[str], list[int]] | None:
    """The names and ids of the classes of one of detectron2's own data sets."""
    found = re.match(r"(coco|keypoints_coco|voc)_20\d\d_|(cityscapes)_fine_|(lvis_v0\.5)_", dataset)
    if not found:
        return None
    kind = found[found.lastindex or 0]
    names = _table("classes")[kind]
    ids = [
        n for n in range(1, len(names) + len(NOT_IN_COCO)) if kind != "coco" or n not in NOT_IN_COCO
    ]
    return names, ids[: len(names)]


def dataset_named(name: str) -> dict[str, Any]:
    """The class and arguments of one of detectron2's data sets, as `DatasetCatalog.get` gives them.

    Its files are sought in detectron2's layout, under DETECTRON2_DATASETS.
    """
    root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()
    coco = r"(keypoints_)?coco_(2014|2017)_(train|val|minival|valminusminival)(_100)?"
    args: dict[str, str]
    if found := re.fullmatch(coco, name):
        keypoints, year, split, few = found.groups("")
        file = f"annotations/{'person_keypoints' if keypoints else 'instances'}_{split}{year}{few}"
        folder = f"{'train' if split == 'train' else 'val'}{year}"
        args = {"ann_file": str(root / f"coco/{file}.json"), "root": str(root / "coco" / folder)}
        return {"factory": "COCODataset", "args": args}
    if found := re.fullmatch(r"voc_(2007|2012)_(trainval|train|val|test)", name):
        args = {"data_dir": str(root / f"VOC{found[1]}"), "split": found[2]}
        return {"factory": "PascalVOCDataset", "args": args}
    if found := re.fullmatch(r"cityscapes_fine_instance_seg_(train|val|test)", name):
        args = {"img_dir": str(root / "cityscapes/leftImg8bit"), "split": found[1]}
        args |= {"ann_dir": str(root / "cityscapes/gtFine"), "mode": "poly"}
        return {"factory": "CityScapesDataset", "args": args}
    raise InputError(
        f"The data set {name!r} is not one of detectron2's COCO, VOC or Cityscapes sets, so "
        "its files are unknown here. If your code registered it, name its folder with --data."
    )
