"""detectron2's weights: the zoo's pickles, and the checkpoints that its training writes."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.conventions import ADOPTED, follows_detectron2
from maskrcnn_benchmark.config.detectron2 import zoo
from maskrcnn_benchmark.config.detectron2.reading import is_detectron2s
from maskrcnn_benchmark.config.detectron2.translation import CONVENTIONS
from maskrcnn_benchmark.config.files import read_settings
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.weights.downloads import read_url
from maskrcnn_benchmark.weights.importers.imagenet import torch_conventions
from maskrcnn_benchmark.weights.importers.registry import (
    IMPORTERS,
    SCHEMES,
    Conventions,
    Importer,
    Rules,
    apply_first_rule,
)
from maskrcnn_benchmark.weights.storage import Checkpoint, read_checkpoint

logger = logging.getLogger(__name__)

ORIGIN = "detectron2"
"""An imported checkpoint's `origin`."""

_MARK = re.compile(r"(backbone\.(bottom_up\.)?)?(stem\.conv1\.norm|res2\.0\.conv1)\.weight")
_IGNORED = re.compile(r"cell_anchors|^pixel_(mean|std)$")
_BODY = r"^(?:backbone\.(?:bottom_up\.)?)?"


@SCHEMES.register("detectron2")
def _fetch(name: str, cfg: Config) -> Checkpoint:
    """Download a model of detectron2's zoo, or from the mirror in MASKRCNN_DETECTRON2_URL."""
    home = os.environ.get("MASKRCNN_DETECTRON2_URL", zoo.HOME)
    return read_url(f"{home.rstrip('/')}/{zoo.path_in_zoo(name)}", apart=True)


def backbone_conventions(source: str) -> Conventions:
    """The conventions of the zoo's ImageNet weights, by their folder. Other sources have none."""
    if not (found := re.match(rf"{zoo.SCHEME}ImageNetPretrained/(MSRA|FAIR|torchvision)/", source)):
        return {}
    if found[1] == "torchvision":
        return torch_conventions()
    return {
        "INPUT.TO_BGR255": True,
        "INPUT.PIXEL_MEAN": [103.53, 116.28, 123.675],
        "INPUT.PIXEL_STD": [1.0] * 3 if found[1] == "MSRA" else [57.375, 57.12, 58.395],
        "MODEL.RESNETS.STRIDE_IN_1X1": found[1] == "MSRA",
    }


def recognises(checkpoint: Checkpoint, cfg: Config) -> bool:
    """Whether the tensors have the names of a ResNet in detectron2."""
    return any(map(_MARK.fullmatch, checkpoint["model"]))


def _renamed(key: str, keys: Collection[str]) -> str:
    """This project's name for one of detectron2's state-dict keys, given all `keys` of the file."""
    layer, _, leaf = key.rpartition(".")
    is_norm = layer.endswith(".norm")
    layer = layer.removesuffix(".norm")
    has_norm = f"{layer}.norm.weight" in keys
    unit = f".{int(is_norm)}" if has_norm else ""
    kind = "bn" if is_norm else "conv"
    inner = ".conv" if f"{layer}_offset.weight" in keys and not is_norm else ""

    def box(match: re.Match[str]) -> str:
        """The path of the box head, or of a cascade's later stage."""
        stage = int(match["stage"] or 0)
        return f"roi_heads.box.later.{stage - 1}" if stage else "roi_heads.box"

    def block(match: re.Match[str]) -> str:
        """The path of a layer in a ResNet block, in the body or in a C4 head."""
        owner = "roi_heads.box.feature_extractor.head" if match["head"] else "backbone.body"
        parts = {"shortcut": f"downsample.{int(is_norm)}", "conv2_offset": "conv2.offset"}
        part = parts.get(match["part"], f"{kind}{match['part'][-1]}{inner}")
        return f"{owner}.layer{int(match['res']) - 1}.{match['block']}.{part}"

    shares_res5 = "mask_fcn" in key and any(other.startswith("roi_heads.res5.") for other in keys)
    stride = 3 if has_norm else 2  # The modules for each convolution of the box head.
    stage = r"(?:\.(?P<stage>\d+))?"
    rules: Rules = {
        rf"{_BODY}stem\.conv1": f"backbone.body.stem.{kind}1",
        rf"(?:{_BODY}|(?P<head>roi_heads\.))res(?P<res>\d)\.(?P<block>\d+)\.(?P<part>\w+)": block,
        r"backbone\.fpn_lateral(\d)": lambda m: f"backbone.fpn.fpn_inner{int(m[1]) - 1}{unit}",
        r"backbone\.fpn_output(\d)": lambda m: f"backbone.fpn.fpn_layer{int(m[1]) - 1}{unit}",
        r"backbone\.top_block\.(p\d)": r"backbone.fpn.top_blocks.\1",
        r"proposal_generator\.rpn_head\.conv(\.conv0)?": "rpn.head.conv",
        r"proposal_generator\.rpn_head\.conv\.conv(\d+)": lambda m: (
            f"rpn.head.more_convs.{int(m[1]) - 1}"
        ),
        r"proposal_generator\.rpn_head\.objectness_logits|head\.cls_score": "rpn.head.cls_logits",
        r"proposal_generator\.rpn_head\.anchor_deltas|head\.bbox_pred": "rpn.head.bbox_pred",
        r"head\.(cls|bbox)_subnet\.(.+)": r"rpn.head.\1_tower.\2",
        rf"roi_heads\.box_head{stage}\.conv(\d+)": lambda m: (
            f"{box(m)}.feature_extractor.xconvs.{stride * (int(m[2]) - 1) + int(is_norm)}"
        ),
        rf"roi_heads\.box_head{stage}\.fc(\d+)": lambda m: (
            f"{box(m)}.feature_extractor.fc{int(m[2]) + 5}"
        ),
        rf"roi_heads\.box_predictor{stage}\.(\w+)": lambda m: f"{box(m)}.predictor.{m[2]}",
        r"roi_heads\.mask_head\.mask_fcn(\d+)": lambda m: (
            f"roi_heads.mask.predictor.convs.{int(m[1]) - 1}.{int(is_norm)}"
            if shares_res5
            else f"roi_heads.mask.feature_extractor.mask_fcn{m[1]}{unit}"
        ),
        r"roi_heads\.mask_head\.deconv": "roi_heads.mask.predictor.conv5_mask",
        r"roi_heads\.mask_head\.predictor": "roi_heads.mask.predictor.mask_fcn_logits",
        r"roi_heads\.keypoint_head\.(conv_fcn\d+)": r"roi_heads.keypoint.feature_extractor.\1",
        r"roi_heads\.keypoint_head\.score_lowres": "roi_heads.keypoint.predictor.kps_score_lowres",
    }
    renamed = apply_first_rule(rules, layer)
    return key if renamed is None else f"{renamed}.{leaf}"


def _with_background_first(name: str, rows: Tensor) -> Tensor:
    """A class layer's rows with the background's first. Every other tensor stays as it is.

    detectron2 scores the background last, and has no box and no mask for it, so those are zeros.
    """
    if ".predictor.cls_score." in name:
        return rows.roll(1, 0)
    if ".predictor.bbox_pred." in name:
        return torch.cat([rows.new_zeros(4, *rows.shape[1:]), rows])
    if ".mask_fcn_logits." in name:
        return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
    return rows


def _translate(checkpoint: Checkpoint, cfg: Config) -> Checkpoint:
    """Translate detectron2's detector or ImageNet backbone into this project's names.

    A tensor that has no place here keeps its name, and so shows up as skipped.
    """
    state = checkpoint["model"]
    model = {}
    for key, value in state.items():
        if isinstance(value, Tensor | np.ndarray) and not _IGNORED.search(key):
            name = _renamed(key, state)
            rows = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
            model[name] = _with_background_first(name, rows)
    if "roi_heads.mask.predictor.conv5_mask.weight" in model:  # The mask head shares res5.
        res5 = [name for name in model if name.startswith("roi_heads.box.feature_extractor.head.")]
        model |= {name.replace(".box.", ".mask.", 1): model[name] for name in res5}
    if all(key.startswith(("stem.", "res", "linear.")) for key in state):
        return {"model": model, "conventions": {"MODEL.FROZEN_BN_EPS": 1e-5}}
    return {"model": model, "conventions": dict(CONVENTIONS), "origin": ORIGIN}


def own_config(source: str) -> str | None:
    """The name or path of detectron2's config for these weights, or None if they are not its.

    A model of the zoo has its own, and a checkpoint that detectron2 wrote has one beside it.
    """
    if zoo.model_named(source):
        return _config_of(source)
    path = Path(source).expanduser()
    file = max(path.glob(run_files.ANY_CHECKPOINT), default=path) if path.is_dir() else path
    if file.suffix == ".onnx" or not (file.is_file() and file.with_name("config.yaml").is_file()):
        return None
    if not any(map(_MARK.fullmatch, read_checkpoint(file)["model"])):
        return None
    if config := _config_of(str(file)):
        return config
    raise InputError(
        f"{file} is a checkpoint of detectron2, but {file.with_name('config.yaml')} is not that "
        "project's config, or has keys of this one such as MODEL.WEIGHT. Remove those keys, or "
        "name the config with --config-file."
    )


def _config_of(source: str) -> str | None:
    """The zoo's config of this name, or else detectron2's `config.yaml` beside the file."""
    if name := zoo.model_named(source):
        return zoo.SCHEME + name
    file = Path(source).expanduser().with_name("config.yaml")
    return str(file) if file.is_file() and is_detectron2s(read_settings(file)) else None


def with_own_config(checkpoint: Checkpoint, source: str, cfg: Config) -> Checkpoint:
    """Add the settings, conventions and class names from the config of detectron2's weights.

    The weights do not hold those. A `cfg` that is detectron2's takes the place of their config.
    """
    name = zoo.model_named(source)
    is_described = follows_detectron2(cfg)
    file = _config_of(source) if name or not is_described else None
    their_cfg = load_config(file) if file else cfg
    if file and not is_described:
        settings = flatten(their_cfg)
        checkpoint["own_settings"] = settings
        checkpoint["conventions"] |= {key: settings[key] for key in ADOPTED}
    elif not is_described:
        logger.warning(
            "No config.yaml of detectron2 lies beside %s, so INPUT, MODEL.RESNETS.STRIDE_IN_1X1 "
            "and MODEL.ROI_ALIGN_ALIGNED must say how it was trained.",
            source,
        )
    if not follows_detectron2(their_cfg):
        return checkpoint
    known = zoo.classes_in("".join(their_cfg.DATASETS.TRAIN[:1]))
    if known and _class_count(checkpoint["model"], their_cfg) == len(known[0]):
        checkpoint["class_names"], checkpoint["class_ids"] = known
    return checkpoint


def _class_count(model: Mapping[str, Tensor], cfg: Config) -> int:
    """How many foreground classes the translated tensors score, or 0 if they score none."""
    if "roi_heads.box.predictor.cls_score.bias" in model:
        return len(model["roi_heads.box.predictor.cls_score.bias"]) - 1
    scores = len(model.get("rpn.head.cls_logits.bias", ()))
    codes = len(model.get("rpn.head.bbox_pred.bias", ()))  # 4 for each anchor
    return 4 * scores // max(codes, 1) if cfg.MODEL.RETINANET_ON else 0


IMPORTERS.register(ORIGIN, Importer(recognises, _translate))
