"""Whole models: which family a config selects, what that family outputs, and its network."""

from dataclasses import replace
from typing import cast

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.modeling.detector import classifier, hub  # noqa: F401  (they register)
from maskrcnn_benchmark.modeling.detector.family import BOXES, DetectionNetwork, Network, Outputs
from maskrcnn_benchmark.modeling.detector.generalized_rcnn import GeneralizedRCNN
from maskrcnn_benchmark.modeling.detector.recipe import Recipe
from maskrcnn_benchmark.modeling.detector.retinanet import RetinaNet
from maskrcnn_benchmark.modeling.make_layers import building
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.modeling.roi_heads.attached import KEYPOINT, MASK, OBB
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.model_info import info_of, set_info
from maskrcnn_benchmark.utils.wrappers import bare_key, unwrap


def describe(cfg: Config) -> Outputs:
    """What the config's model outputs.

    An entry of META_ARCHITECTURES without `describe` is taken to follow an R-CNN's keys. It may
    count its classes with either family's key, or with a NUM_CLASSES that its module adds.
    """
    family = META_ARCHITECTURES.get(cfg.MODEL.META_ARCHITECTURE)
    if family is not None and hasattr(family, "describe"):
        outputs = family.describe(cfg)
        return _with_attached_heads(outputs, cfg) if _takes_heads(family, outputs) else outputs
    added = [key for key in flatten(cfg) if key.endswith(".NUM_CLASSES") and key not in DEFAULTS]
    guessed = ("MODEL.ROI_BOX_HEAD.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES", *added)
    return replace(GeneralizedRCNN.describe(cfg), guessed_class_keys=guessed)


def _takes_heads(family: object, outputs: Outputs) -> bool:
    """Whether heads can be attached: the family finds boxes, and leaves `forward` to its base."""
    is_family = isinstance(family, type) and issubclass(family, DetectionNetwork)
    has_base_forward = getattr(family, "forward", None) is DetectionNetwork.forward
    return is_family and has_base_forward and outputs.task == BOXES


def _with_attached_heads(outputs: Outputs, cfg: Config) -> Outputs:
    """A family's `outputs`, with a head for each task that the config asks for and they lack."""
    model = cfg.MODEL
    if model.HEADS.ATTACH and model.MASK_ON and not outputs.masks:
        outputs = replace(outputs, masks=True, attached=(*outputs.attached, MASK))
    if model.HEADS.ATTACH and model.KEYPOINT_ON and not outputs.keypoints:
        count = model.ROI_KEYPOINT_HEAD.NUM_CLASSES
        outputs = replace(outputs, keypoints=count, attached=(*outputs.attached, KEYPOINT))
    if model.ROTATED_ON and not outputs.rotated:
        outputs = replace(outputs, rotated=True, attached=(*outputs.attached, OBB))
    return outputs


def merging_threshold(cfg: Config) -> float:
    """The IoU at which detections from several tiles or views suppress each other.

    It is that of the rotated boxes if the model gives them.
    """
    outputs = describe(cfg)
    return float(cfg.value("MODEL.HEADS.ROTATED_NMS" if outputs.rotated else outputs.nms_key))


def recipe_of(meta_architecture: str) -> Recipe:
    """How the family of this name is fine-tuned."""
    family = META_ARCHITECTURES.get(meta_architecture)
    return family.recipe if isinstance(family, type) and issubclass(family, Network) else Recipe()


def build_detection_model(cfg: Config) -> nn.Module:
    """Build the model that `cfg` describes, with fresh weights."""
    family = META_ARCHITECTURES[cfg.MODEL.META_ARCHITECTURE]
    if family is GeneralizedRCNN and cfg.MODEL.RETINANET_ON:
        family = RetinaNet
    with building(cfg):
        model = family(cfg)
        if isinstance(model, DetectionNetwork) and (outputs := describe(cfg)).attached:
            model.attach_heads(cfg, outputs)
    if isinstance(model, Network):
        model.adopt(model.conventions)
    return model


def classes_of_model(model: nn.Module) -> Classes | None:
    """What the labels of any module mean, if training or its weights have said."""
    classes = info_of(model).classes
    return classes if classes.names and classes.ids else None


def name_classes(model: nn.Module, classes: Classes) -> None:
    """Record on any module what its labels mean."""
    set_info(model, classes=classes)


def depth_in_body(model: nn.Module, parameter_name: str) -> int | None:
    """A parameter's power of SOLVER.LAYER_DECAY, or None if it is outside the pretrained body.

    This is `Network.depth_in_body` for any module, wrapped or not.
    """
    bare = unwrap(model)
    name = bare_key(parameter_name)
    if isinstance(bare, Network):
        return bare.depth_in_body(name)
    return Network.depth_in_body(cast(Network, bare), name)
