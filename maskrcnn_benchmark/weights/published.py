"""The published weights that `maskrcnn models` lists. Nothing here may import torch.

Each AP is the authors' own, on COCO val2017 without test-time augmentation. Each licence is the one
that they state for the weights, or else that of their repository. A comment names the source.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Task = Literal["boxes", "masks", "person keypoints", "ImageNet backbone"]


@dataclass(frozen=True)
class PublishedModel:
    """Weights whose `name` is a value for MODEL.WEIGHT. An AP is None where none is known."""

    name: str
    task: Task
    licence: str
    box_ap: float | None = None
    mask_ap: float | None = None
    keypoint_ap: float | None = None


def _box_model(name: str, licence: str, box: float) -> PublishedModel:
    """The catalogue entry of a box detector, with its box AP."""
    return PublishedModel(name, "boxes", licence, box_ap=box)


def _mask_model(name: str, licence: str, box: float | None, mask: float) -> PublishedModel:
    """The catalogue entry of a mask model, with its box and mask AP."""
    return PublishedModel(name, "masks", licence, box_ap=box, mask_ap=mask)


def _keypoint_model(name: str, licence: str, box: float, keypoint: float) -> PublishedModel:
    """The catalogue entry of a keypoint model, with its box and keypoint AP."""
    return PublishedModel(name, "person keypoints", licence, box_ap=box, keypoint_ap=keypoint)


def _backbone(name: str, licence: str) -> PublishedModel:
    """The catalogue's entry for an ImageNet backbone."""
    return PublishedModel(name, "ImageNet backbone", licence)


_APACHE = "Apache-2.0"
_BSD = "BSD-3-Clause"
_CC_BY_SA = "CC-BY-SA-3.0"
_DEIMV2 = "DEIMv2 License (non-commercial)"
_DETECTRON = "catalog://Caffe2Detectron/COCO"


def _detectron2_models() -> Iterator[PublishedModel]:
    """The models of detectron2's MODEL_ZOO.md. LVIS, Cityscapes and VOC models have those APs."""
    table = Path(__file__).parents[1] / "config/detectron2/models.json"
    for name, (_, box, mask, keypoint) in json.loads(table.read_bytes()).items():
        task: Task = "boxes"
        if keypoint:
            task = "person keypoints"
        elif mask:
            task = "masks"
        yield PublishedModel(f"detectron2://{name}", task, _CC_BY_SA, box, mask, keypoint)


MODELS = (
    # The README and documentation of github.com/roboflow/rf-detr
    _box_model("hf://Roboflow/rf-detr-nano", _APACHE, 48.4),
    _box_model("hf://Roboflow/rf-detr-small", _APACHE, 53.0),
    _box_model("hf://Roboflow/rf-detr-base", _APACHE, 53.3),
    _box_model("hf://Roboflow/rf-detr-medium", _APACHE, 54.7),
    _box_model("hf://Roboflow/rf-detr-large", _APACHE, 56.5),
    _mask_model("hf://Roboflow/rf-detr-seg-nano", _APACHE, None, 40.3),
    _mask_model("hf://Roboflow/rf-detr-seg-small", _APACHE, None, 43.1),
    _mask_model("hf://Roboflow/rf-detr-seg-medium", _APACHE, None, 45.3),
    _mask_model("hf://Roboflow/rf-detr-seg-large", _APACHE, None, 47.1),
    _mask_model("hf://Roboflow/rf-detr-seg-xlarge", _APACHE, None, 48.8),
    _mask_model("hf://Roboflow/rf-detr-seg-xxlarge", _APACHE, None, 49.9),
    # The README of github.com/Peterande/D-FINE
    _box_model("hf://ustc-community/dfine-nano-coco", _APACHE, 42.8),
    _box_model("hf://ustc-community/dfine-small-coco", _APACHE, 48.5),
    _box_model("hf://ustc-community/dfine-medium-coco", _APACHE, 52.3),
    _box_model("hf://ustc-community/dfine-large-coco", _APACHE, 54.0),
    _box_model("hf://ustc-community/dfine-xlarge-coco", _APACHE, 55.8),
    _box_model("hf://ustc-community/dfine-small-obj2coco", _APACHE, 50.7),
    _box_model("hf://ustc-community/dfine-medium-obj2coco", _APACHE, 55.1),
    _box_model("hf://ustc-community/dfine-large-obj2coco-e25", _APACHE, 57.3),
    _box_model("hf://ustc-community/dfine-xlarge-obj2coco", _APACHE, 59.3),
    # The README of github.com/Intellindust-AI-Lab/DEIMv2. These are conversions, since the authors'
    # own Hub repositories are not in transformers' format.
    _box_model("hf://harshaljanjani/DEIMv2_HGNetv2_PICO_COCO_Transformers", _DEIMV2, 38.5),
    _box_model("hf://harshaljanjani/DEIMv2_HGNetv2_N_COCO_Transformers", _DEIMV2, 43.0),
    _box_model("hf://harshaljanjani/DEIMv2_DINOv3_S_COCO_Transformers", _DEIMV2, 50.9),
    # The README of github.com/Atten4Vis/LW-DETR
    _box_model("hf://AnnaZhang/lwdetr_tiny_60e_coco", _APACHE, 42.6),
    _box_model("hf://AnnaZhang/lwdetr_small_60e_coco", _APACHE, 48.0),
    _box_model("hf://AnnaZhang/lwdetr_medium_60e_coco", _APACHE, 52.5),
    _box_model("hf://AnnaZhang/lwdetr_large_60e_coco", _APACHE, 56.1),
    _box_model("hf://AnnaZhang/lwdetr_xlarge_60e_coco", _APACHE, 58.3),
    # The README of github.com/lyuwenyu/RT-DETR
    _box_model("hf://PekingU/rtdetr_v2_r18vd", _APACHE, 48.1),
    _box_model("hf://PekingU/rtdetr_v2_r34vd", _APACHE, 49.9),
    _box_model("hf://PekingU/rtdetr_v2_r50vd", _APACHE, 53.4),
    _box_model("hf://PekingU/rtdetr_v2_r101vd", _APACHE, 54.3),
    _box_model("hf://PekingU/rtdetr_r18vd", _APACHE, 46.5),
    _box_model("hf://PekingU/rtdetr_r34vd", _APACHE, 48.9),
    _box_model("hf://PekingU/rtdetr_r50vd", _APACHE, 53.1),
    _box_model("hf://PekingU/rtdetr_r101vd", _APACHE, 54.3),
    _box_model("hf://PekingU/rtdetr_r18vd_coco_o365", _APACHE, 49.2),
    _box_model("hf://PekingU/rtdetr_r50vd_coco_o365", _APACHE, 55.3),
    _box_model("hf://PekingU/rtdetr_r101vd_coco_o365", _APACHE, 56.2),
    # The README of github.com/facebookresearch/detr
    _box_model("hf://facebook/detr-resnet-50", _APACHE, 42.0),
    _box_model("hf://facebook/detr-resnet-101", _APACHE, 43.5),
    _box_model("hf://facebook/detr-resnet-101-dc5", _APACHE, 44.9),
    # The `meta` of torchvision's weights
    _box_model("torchvision://fasterrcnn_resnet50_fpn", _BSD, 37.0),
    _box_model("torchvision://fasterrcnn_resnet50_fpn_v2", _BSD, 46.7),
    _box_model("torchvision://retinanet_resnet50_fpn", _BSD, 36.4),
    _mask_model("torchvision://maskrcnn_resnet50_fpn", _BSD, 37.9, 34.6),
    _mask_model("torchvision://maskrcnn_resnet50_fpn_v2", _BSD, 47.4, 41.8),
    _keypoint_model("torchvision://keypointrcnn_resnet50_fpn", _BSD, 54.6, 65.0),
    *_detectron2_models(),
    # MODEL_ZOO.md of github.com/facebookresearch/Detectron
    _box_model(f"{_DETECTRON}/35857197/e2e_faster_rcnn_R-50-C4_1x", _CC_BY_SA, 34.8),
    _box_model(f"{_DETECTRON}/35857345/e2e_faster_rcnn_R-50-FPN_1x", _CC_BY_SA, 36.7),
    _box_model(f"{_DETECTRON}/35857890/e2e_faster_rcnn_R-101-FPN_1x", _CC_BY_SA, 39.4),
    _box_model(f"{_DETECTRON}/36761737/e2e_faster_rcnn_X-101-32x8d-FPN_1x", _CC_BY_SA, 41.3),
    _mask_model(f"{_DETECTRON}/35858791/e2e_mask_rcnn_R-50-C4_1x", _CC_BY_SA, 35.8, 31.4),
    _mask_model(f"{_DETECTRON}/35858933/e2e_mask_rcnn_R-50-FPN_1x", _CC_BY_SA, 37.7, 33.9),
    _mask_model(f"{_DETECTRON}/35861795/e2e_mask_rcnn_R-101-FPN_1x", _CC_BY_SA, 40.0, 35.9),
    _mask_model(f"{_DETECTRON}/36761843/e2e_mask_rcnn_X-101-32x8d-FPN_1x", _CC_BY_SA, 42.1, 37.3),
    _mask_model(
        f"{_DETECTRON}/37129812/e2e_mask_rcnn_X-152-32x8d-FPN-IN5k_1.44x", _CC_BY_SA, 45.2, 39.7
    ),
    _keypoint_model(f"{_DETECTRON}/37697547/e2e_keypoint_rcnn_R-50-FPN_1x", _CC_BY_SA, 53.6, 64.2),
    _backbone("catalog://ImageNetPretrained/MSRA/R-50", _CC_BY_SA),
    _backbone("catalog://ImageNetPretrained/MSRA/R-101", _CC_BY_SA),
    _backbone("catalog://ImageNetPretrained/FAIR/20171220/X-101-32x8d", _CC_BY_SA),
    # Detectron's projects/GN, which states no licence of its own
    _backbone("catalog://ImageNetPretrained/MSRA/R-50-GN", _APACHE),
    _backbone("catalog://ImageNetPretrained/MSRA/R-101-GN", _APACHE),
    # timm's `pretrained_cfg`
    _backbone("hf://timm/resnet18.a1_in1k", _APACHE),
    _backbone("hf://timm/resnet50.a1_in1k", _APACHE),
    _backbone("hf://timm/resnext50_32x4d.tv_in1k", _BSD),
    _backbone("hf://timm/convnext_tiny.fb_in1k", _APACHE),
)
