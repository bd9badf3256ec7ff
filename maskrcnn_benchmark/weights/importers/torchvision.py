"""torchvision's detectors, in the key layouts of its releases old and new."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import suggest
from maskrcnn_benchmark.weights.downloads import read_torch_hub_url
from maskrcnn_benchmark.weights.importers.imagenet import torch_conventions
from maskrcnn_benchmark.weights.importers.registry import IMPORTERS, SCHEMES, Importer, Rules
from maskrcnn_benchmark.weights.storage import Checkpoint

if TYPE_CHECKING:
    from torchvision.models import WeightsEnum

NAMES = (
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "keypointrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn_v2",
    "retinanet_resnet50_fpn",
)
_TOWERS = {"classification": "cls_tower", "regression": "bbox_tower"}


def published(name: str) -> "WeightsEnum":
    """torchvision's entry for its best weights of this name: `url`, and `meta`."""
    from torchvision.models import get_model_weights

    if name not in NAMES:
        raise InputError(
            f"torchvision://{name} is not one of {', '.join(NAMES)}.{suggest(name, NAMES)}"
        )
    return get_model_weights(name).DEFAULT


@SCHEMES.register("torchvision")
def _fetch(name: str, cfg: Config) -> Checkpoint:
    """Download the weights of `torchvision://name`, and note the name as `published_as`."""
    return read_torch_hub_url(published(name).url) | {"published_as": name}


def _recognises(checkpoint: Checkpoint, cfg: Config) -> bool:
    """Whether the tensors have the names of a detector in torchvision."""
    has_pyramid = any(key.startswith("backbone.fpn.inner_blocks.") for key in checkpoint["model"])
    return has_pyramid or "published_as" in checkpoint


def _renamed(key: str, one_stage: bool, has_norms: bool) -> str:
    """This project's name for one of torchvision's state-dict keys.

    `one_stage` is true for a RetinaNet, and `has_norms` for the v2 models, with norms in all parts.
    """
    first_level = 2 if one_stage else 1

    def part(number: str | None) -> str:
        """The suffix for a part of a unit. Here a convolution without a norm stands alone."""
        return f".{number}" if has_norms else ""

    rules: Rules = {
        r"body\.(conv1|bn1)": r"body.stem.\1",
        r"(inner|layer)_blocks\.(\d)(?:\.(\d))?": (
            lambda m: f"fpn_{m[1]}{int(m[2]) + first_level}{part(m[3])}"
        ),
        r"extra_blocks": "top_blocks",
        r"^rpn\.head\.conv\.(\d)\.0": (
            lambda m: f"rpn.head.more_convs.{int(m[1]) - 1}" if int(m[1]) else "rpn.head.conv"
        ),
        r"box_head\.(\d)\.(\d)": lambda m: f"box_head.xconvs.{3 * int(m[1]) + int(m[2])}",
        r"box_head\.\d": "box_head.fc6",
        r"mask_head\.(\d)\.(\d)": lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}{part(m[2])}",
        r"keypoint_head\.(\d+)": lambda m: f"keypoint_head.conv_fcn{int(m[1]) // 2 + 1}",
        r"^roi_heads\.(\w+)_head": r"roi_heads.\1.feature_extractor",
        r"^roi_heads\.(\w+)_predictor": r"roi_heads.\1.predictor",
        r"^head\.(\w+)_head\.conv\.(\d)(\.0)?": (
            lambda m: f"rpn.head.{_TOWERS[m[1]]}.{int(m[2]) * (2 if m[3] else 1)}"
        ),
        r"^head\.classification_head": "rpn.head",
        r"^head\.regression_head\.bbox_reg": "rpn.head.bbox_pred",
    }
    for pattern, replacement in rules.items():
        key = re.sub(rf"{pattern}(?=\.)", replacement, key)
    return key


def _translate(checkpoint: Checkpoint, cfg: Config) -> Checkpoint:
    """Convert the weights of a torchvision detector into a checkpoint of this package."""
    return import_detector(checkpoint["model"], checkpoint.get("published_as", ""))


def import_detector(state: Mapping[str, Tensor], name: str = "") -> Checkpoint:
    """Translate the state dict of a torchvision detector into a checkpoint of this project.

    Given the `name` of published weights, or outputs that only COCO's have, it names the classes.
    """
    one_stage = any(key.startswith("head.") for key in state)
    has_norms = "backbone.fpn.inner_blocks.0.1.running_var" in state
    conventions = torch_conventions() | {
        "MODEL.ROI_ALIGN_ALIGNED": False,
        "MODEL.BOX_CONVENTION": "continuous",
        "MODEL.ANCHOR_STYLE": "torchvision",
        ORIGINAL_PASTING: True,
    }
    if name and not has_norms:
        conventions["MODEL.FROZEN_BN_EPS"] = 0.0  # as torchvision sets it for these weights
    elif "backbone.body.bn1.num_batches_tracked" not in state:
        del conventions["MODEL.FROZEN_BN_EPS"]  # A frozen norm's state does not show it.
    model = {_renamed(key, one_stage, has_norms): value for key, value in state.items()}
    checkpoint: Checkpoint = {"model": model, "conventions": conventions}
    if not one_stage:
        checkpoint["own_settings"] = _rcnn_settings(model, has_norms)
    name = name or _coco_model_like(model)
    if name:
        names = published(name).meta["categories"][1:]
        ids = list(range(1, len(names) + 1))
        checkpoint["class_ids"] = ids
        checkpoint["class_names"] = [f"N/A {i}" if n == "N/A" else n for i, n in zip(ids, names)]
    return checkpoint


def _rcnn_settings(model: Mapping[str, Tensor], has_norms: bool) -> dict[str, object]:
    """The heads that an R-CNN has, and the layers by which the v2 models differ from the first.

    Their batch norms are frozen. That suits small batches, and lets the step be captured.
    """
    heads = {key.split(".")[1] for key in model if key.startswith("roi_heads.")}
    settings: dict[str, object] = {
        "MODEL.MASK_ON": "mask" in heads,
        "MODEL.KEYPOINT_ON": "keypoint" in heads,
    }
    if has_norms:
        settings["MODEL.FPN.NORM"] = "FrozenBN"
        settings["MODEL.RPN.NUM_CONVS"] = 2
        settings["MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR"] = "FPNXconv1fcFeatureExtractor"
        settings["MODEL.ROI_BOX_HEAD.NORM"] = "FrozenBN"
    if has_norms and "mask" in heads:
        settings["MODEL.ROI_MASK_HEAD.NORM"] = "FrozenBN"
    return settings


def _coco_model_like(model: Mapping[str, Tensor]) -> str:
    """The name of a published model with the same outputs, or "". 91 ids mean COCO's."""
    scores = model.get("roi_heads.box.predictor.cls_score.bias", ())
    points = model.get("roi_heads.keypoint.predictor.kps_score_lowres.bias", ())
    if len(scores) == 91 or len(model.get("rpn.head.cls_logits.bias", ())) == 9 * 91:
        return "fasterrcnn_resnet50_fpn"
    return "keypointrcnn_resnet50_fpn" if (len(scores), len(points)) == (2, 17) else ""


IMPORTERS.register("torchvision", Importer(_recognises, _translate))
