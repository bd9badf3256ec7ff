"""The published weights that `maskrcnn models` lists. Nothing here may import torch.

Each AP is the authors' own, on COCO val2017 without test-time augmentation. Each licence is the one
that they state for the weights, or else that of their repository. A comment names the source.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class PublishedModel:
    """A value for MODEL.WEIGHT. An AP is None where none is known."""

    name: str
    task: Literal["boxes", "masks", "person keypoints", "ImageNet backbone"]
    licence: str
    box_ap: float | None = None
    mask_ap: float | None = None
    keypoint_ap: float | None = None


def _boxes(name: str, licence: str, box: float) -> PublishedModel:
    return PublishedModel(name, "boxes", licence, box_ap=box)


def _masks(name: str, licence: str, box: float | None, mask: float) -> PublishedModel:
    return PublishedModel(name, "masks", licence, box_ap=box, mask_ap=mask)


def _keypoints(name: str, licence: str, box: float, keypoint: float) -> PublishedModel:
    return PublishedModel(name, "person keypoints", licence, box_ap=box, keypoint_ap=keypoint)


def _backbone(name: str, licence: str) -> PublishedModel:
    return PublishedModel(name, "ImageNet backbone", licence)


_APACHE, _BSD, _CC_BY_SA = "Apache-2.0", "BSD-3-Clause", "CC-BY-SA-3.0"
_DEIMV2 = "DEIMv2 License (non-commercial)"
_DETECTRON = "catalog://Caffe2Detectron/COCO"


def _detectron2() -> Iterator[PublishedModel]:
    """From its MODEL_ZOO.md. Its LVIS, Cityscapes and VOC models are scored on those."""
    table = Path(__file__).parents[1] / "config/detectron2/models.json"
    for name, (_, box, mask, keypoint) in json.loads(table.read_bytes()).items():
        task: Any = "person keypoints" if keypoint else "masks" if mask else "boxes"
        yield PublishedModel(f"detectron2://{name}", task, _CC_BY_SA, box, mask, keypoint)


MODELS = (
    # The README and documentation of github.com/roboflow/rf-detr
    _boxes("hf://Roboflow/rf-detr-nano", _APACHE, 48.4),
    _boxes("hf://Roboflow/rf-detr-small", _APACHE, 53.0),
    _boxes("hf://Roboflow/rf-detr-base", _APACHE, 53.3),
    _boxes("hf://Roboflow/rf-detr-medium", _APACHE, 54.7),
    _boxes("hf://Roboflow/rf-detr-large", _APACHE, 56.5),
    _masks("hf://Roboflow/rf-detr-seg-nano", _APACHE, None, 40.3),
    _masks("hf://Roboflow/rf-detr-seg-small", _APACHE, None, 43.1),
    _masks("hf://Roboflow/rf-detr-seg-medium", _APACHE, None, 45.3),
    _masks("hf://Roboflow/rf-detr-seg-large", _APACHE, None, 47.1),
    _masks("hf://Roboflow/rf-detr-seg-xlarge", _APACHE, None, 48.8),
    _masks("hf://Roboflow/rf-detr-seg-xxlarge", _APACHE, None, 49.9),
    # The README of github.com/Peterande/D-FINE
    _boxes("hf://ustc-community/dfine-nano-coco", _APACHE, 42.8),
    _boxes("hf://ustc-community/dfine-small-coco", _APACHE, 48.5),
    _boxes("hf://ustc-community/dfine-medium-coco", _APACHE, 52.3),
    _boxes("hf://ustc-community/dfine-large-coco", _APACHE, 54.0),
    _boxes("hf://ustc-community/dfine-xlarge-coco", _APACHE, 55.8),
    _boxes("hf://ustc-community/dfine-small-obj2coco", _APACHE, 50.7),
    _boxes("hf://ustc-community/dfine-medium-obj2coco", _APACHE, 55.1),
    _boxes("hf://ustc-community/dfine-large-obj2coco-e25", _APACHE, 57.3),
    _boxes("hf://ustc-community/dfine-xlarge-obj2coco", _APACHE, 59.3),
    # The README of github.com/Intellindust-AI-Lab/DEIMv2. These are conversions, since the authors'
    # own Hub repositories are not in transformers' format.
    _boxes("hf://harshaljanjani/DEIMv2_HGNetv2_PICO_COCO_Transformers", _DEIMV2, 38.5),
    _boxes("hf://harshaljanjani/DEIMv2_HGNetv2_N_COCO_Transformers", _DEIMV2, 43.0),
    _boxes("hf://harshaljanjani/DEIMv2_DINOv3_S_COCO_Transformers", _DEIMV2, 50.9),
    # The README of github.com/Atten4Vis/LW-DETR
    _boxes("hf://AnnaZhang/lwdetr_tiny_60e_coco", _APACHE, 42.6),
    _boxes("hf://AnnaZhang/lwdetr_small_60e_coco", _APACHE, 48.0),
    _boxes("hf://AnnaZhang/lwdetr_medium_60e_coco", _APACHE, 52.5),
    _boxes("hf://AnnaZhang/lwdetr_large_60e_coco", _APACHE, 56.1),
    _boxes("hf://AnnaZhang/lwdetr_xlarge_60e_coco", _APACHE, 58.3),
    # The README of github.com/lyuwenyu/RT-DETR
    _boxes("hf://PekingU/rtdetr_v2_r18vd", _APACHE, 48.1),
    _boxes("hf://PekingU/rtdetr_v2_r34vd", _APACHE, 49.9),
    _boxes("hf://PekingU/rtdetr_v2_r50vd", _APACHE, 53.4),
    _boxes("hf://PekingU/rtdetr_v2_r101vd", _APACHE, 54.3),
    _boxes("hf://PekingU/rtdetr_r18vd", _APACHE, 46.5),
    _boxes("hf://PekingU/rtdetr_r34vd", _APACHE, 48.9),
    _boxes("hf://PekingU/rtdetr_r50vd", _APACHE, 53.1),
    _boxes("hf://PekingU/rtdetr_r101vd", _APACHE, 54.3),
    _boxes("hf://PekingU/rtdetr_r18vd_coco_o365", _APACHE, 49.2),
    _boxes("hf://PekingU/rtdetr_r50vd_coco_o365", _APACHE, 55.3),
    _boxes("hf://PekingU/rtdetr_r101vd_coco_o365", _APACHE, 56.2),
    # The README of github.com/facebookresearch/detr
    _boxes("hf://facebook/detr-resnet-50", _APACHE, 42.0),
    _boxes("hf://facebook/detr-resnet-101", _APACHE, 43.5),
    _boxes("hf://facebook/detr-resnet-101-dc5", _APACHE, 44.9),
    # The `meta` of torchvision's weights
    _boxes("torchvision://fasterrcnn_resnet50_fpn", _BSD, 37.0),
    _boxes("torchvision://fasterrcnn_resnet50_fpn_v2", _BSD, 46.7),
    _boxes("torchvision://retinanet_resnet50_fpn", _BSD, 36.4),
    _masks("torchvision://maskrcnn_resnet50_fpn", _BSD, 37.9, 34.6),
    _masks("torchvision://maskrcnn_resnet50_fpn_v2", _BSD, 47.4, 41.8),
    _keypoints("torchvision://keypointrcnn_resnet50_fpn", _BSD, 54.6, 65.0),
    *_detectron2(),
    # MODEL_ZOO.md of github.com/facebookresearch/Detectron
    _boxes(f"{_DETECTRON}/35857197/e2e_faster_rcnn_R-50-C4_1x", _CC_BY_SA, 34.8),
    _boxes(f"{_DETECTRON}/35857345/e2e_faster_rcnn_R-50-FPN_1x", _CC_BY_SA, 36.7),
    _boxes(f"{_DETECTRON}/35857890/e2e_faster_rcnn_R-101-FPN_1x", _CC_BY_SA, 39.4),
    _boxes(f"{_DETECTRON}/36761737/e2e_faster_rcnn_X-101-32x8d-FPN_1x", _CC_BY_SA, 41.3),
    _masks(f"{_DETECTRON}/35858791/e2e_mask_rcnn_R-50-C4_1x", _CC_BY_SA, 35.8, 31.4),
    _masks(f"{_DETECTRON}/35858933/e2e_mask_rcnn_R-50-FPN_1x", _CC_BY_SA, 37.7, 33.9),
    _masks(f"{_DETECTRON}/35861795/e2e_mask_rcnn_R-101-FPN_1x", _CC_BY_SA, 40.0, 35.9),
    _masks(f"{_DETECTRON}/36761843/e2e_mask_rcnn_X-101-32x8d-FPN_1x", _CC_BY_SA, 42.1, 37.3),
    _masks(
        f"{_DETECTRON}/37129812/e2e_mask_rcnn_X-152-32x8d-FPN-IN5k_1.44x", _CC_BY_SA, 45.2, 39.7
    ),
    _keypoints(f"{_DETECTRON}/37697547/e2e_keypoint_rcnn_R-50-FPN_1x", _CC_BY_SA, 53.6, 64.2),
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
