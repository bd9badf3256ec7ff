"""Detectron's Caffe2 blobs, under this project's names."""

import re
from collections.abc import Mapping

import numpy as np
import torch

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.weights.importers import detectron2
from maskrcnn_benchmark.weights.importers.registry import (
    IMPORTERS,
    Conventions,
    Importer,
    Rules,
    apply_first_rule,
)
from maskrcnn_benchmark.weights.storage import Checkpoint

_BLOB = re.compile(r"(.+?)(?:_(bn|gn))?_(w|s|b|gamma|beta|rm|riv|running_mean|running_var)")
_LEAVES = {"w": "weight", "s": "weight", "gamma": "weight", "b": "bias", "beta": "bias"}
_LEAVES |= {"rm": "running_mean", "riv": "running_var"}
"""A tensor's name here, for the suffix of a blob's name."""
_STAGE = r"res(\d)_(\d+)"
_MSRA = re.compile(r"ImageNetPretrained/MSRA/R-\d+|Caffe2Detectron/COCO/\d+/\w+_R-\d+-(C4|FPN)_\w+")


def _module_of(name: str, is_norm: bool, has_group_norm: bool) -> str | None:
    """The end of the path of the module that takes a Caffe2 layer's blobs, or None if none does.

    With `is_norm`, the blobs are those of the norm that follows the layer.
    """
    kind = "bn" if is_norm else "conv"
    part = f".{int(is_norm)}" if has_group_norm or is_norm else ""
    step = 3 if has_group_norm else 2
    rules: Rules = {
        r"(res_)?conv1": f"stem.{kind}1",
        rf"{_STAGE}_branch1": lambda m: f"layer{int(m[1]) - 1}.{m[2]}.downsample.{int(is_norm)}",
        rf"{_STAGE}_branch2([abc])": (
            lambda m: f"layer{int(m[1]) - 1}.{m[2]}.{kind}{'abc'.index(m[3]) + 1}"
        ),
        rf"fpn_inner_{_STAGE}_sum(_lateral)?": lambda m: f"fpn_inner{int(m[1]) - 1}{part}",
        rf"fpn_{_STAGE}_sum": lambda m: f"fpn_layer{int(m[1]) - 1}{part}",
        r"conv_rpn(_fpn2)?": "rpn.head.conv",
        r"rpn_(cls_logits|bbox_pred)(_fpn2)?": r"rpn.head.\1",
        r"head_conv(\d+)": lambda m: f"xconvs.{step * (int(m[1]) - 1) + is_norm}",
        r"_\[mask\]_fcn(\d+)": rf"mask_fcn\1{part}",
        r"(fc[67]|conv_fcn\d+)": rf"feature_extractor.\1{part}",
        r"(cls_score|bbox_pred|conv5_mask|mask_fcn_logits|kps_score_lowres)": r"predictor.\1",
    }
    return apply_first_rule(rules, name)


def _recognises(checkpoint: Checkpoint, cfg: Config) -> bool:
    """Whether the file holds Caffe2 blobs: NumPy arrays, under other names than detectron2's."""
    has_tensors = any(map(torch.is_tensor, checkpoint["model"].values()))
    return not (has_tensors or detectron2.recognises(checkpoint, cfg))


def import_blobs(blobs: Mapping[str, object]) -> Checkpoint:
    """Translate Detectron's blobs into a checkpoint with this project's names.

    A blob that has no place here keeps its name, and so shows up as skipped.
    """
    model = {}
    conventions = {}
    for name, value in blobs.items():
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            continue
        if name.endswith("_momentum"):
            continue
        tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
        match = _BLOB.fullmatch(name)
        if not match:
            model[name] = tensor
            continue
        stem, norm, suffix = match.groups()
        layer = _module_of(stem, is_norm=bool(norm), has_group_norm=f"{stem}_gn_s" in blobs)
        if not layer:
            model[name] = tensor
            continue
        leaf = _LEAVES.get(suffix, suffix)
        model[f"{layer}.{leaf}"] = tensor
        if norm != "bn" or leaf != "weight":
            continue
        if any(f"{stem}_bn_{variance}" in blobs for variance in ("riv", "running_var")):
            conventions["MODEL.FROZEN_BN_EPS"] = 1e-5
        else:  # The statistics and the epsilon are folded into it.
            model[f"{layer}.running_mean"] = torch.zeros_like(tensor)
            model[f"{layer}.running_var"] = torch.ones_like(tensor)
            conventions["MODEL.FROZEN_BN_EPS"] = 0.0
    return {"model": model, "conventions": conventions}


def catalog_conventions(name: str) -> Conventions:
    """The conventions of a `catalog://` name that stands for one of MSRA's ResNets.

    The blobs themselves cannot show them. Every other name has none.
    """
    if not _MSRA.fullmatch(name):
        return {}
    return {
        "INPUT.TO_BGR255": True,
        "INPUT.PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
        "INPUT.PIXEL_STD": [1.0, 1.0, 1.0],
        "MODEL.RESNETS.STRIDE_IN_1X1": True,
    }


IMPORTERS.register("Detectron", Importer(_recognises, lambda read, _: import_blobs(read["model"])))
