"""The settings that belong to a set of weights, and that a resumed run cannot change."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from maskrcnn_benchmark.config.node import Config, flatten
from maskrcnn_benchmark.errors import InputError

ADOPTED = (
    "INPUT.TO_BGR255",
    "INPUT.PIXEL_MEAN",
    "INPUT.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.FROZEN_BN_EPS",
    "MODEL.ROI_ALIGN_ALIGNED",
)
"""A built model takes these over from the weights that it loads."""

FIXED = ("MODEL.BOX_CONVENTION", "MODEL.ANCHOR_STYLE", "MODEL.RULES")
"""The data depends on these too, so the config decides, and a mismatch is reported."""

ORIGINAL_PASTING = "MODEL.ROI_MASK_HEAD.ORIGINAL_PASTING"
"""torchvision's weights ask for this. A model adopts it only to predict, so training ends it."""

_BUILT_INTO_WEIGHTS = (
    *ADOPTED,
    *FIXED,
    "INPUT.CHANNELS",
    "*.ANCHOR_SIZES",
    "*.ANCHOR_STRIDE*",
    "*.ASPECT_RATIOS",
    "*OCTAVE",
    "*.ANCHOR_OFFSET",
    "*.BODY_DILATION",
    "*.FUSE_TYPE",
    "*.POOLER_TYPE",
    "*.BBOX_REG_WEIGHTS",
)
_FITTED = ("INPUT.CHANNELS", "INPUT.INTENSITY_RANGE", "INPUT.TILE_SCALE")
_PATHS = ("OUTPUT_DIR", "PATHS_CATALOG")


def follows_detectron2(cfg: Config) -> bool:
    return cfg.MODEL.RULES == "detectron2"


def has_torchvisions_classes(class_names: Sequence[str]) -> bool:
    """Whether a model still has the classes of torchvision's COCO weights, with their gaps.

    That tells an untouched model in the files that were exported before ORIGINAL_PASTING was.
    """
    return "N/A 12" in class_names


def intensity_range_of(cfg: Config) -> tuple[float, ...]:
    limits = tuple(map(float, cfg.INPUT.INTENSITY_RANGE))
    if limits and not (len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf):
        raise InputError(
            f"INPUT.INTENSITY_RANGE is {limits}. Give the value of black, then a higher one of "
            'white, such as "(0, 4095)".'
        )
    return limits


def fitted_input(cfg: Config, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The `saved` settings that were fitted to the training data, where `cfg` leaves them open."""
    return cfg.unset({key: saved[key] for key in _FITTED if saved.get(key)})


def conventions_of(cfg: Config) -> dict[str, Any]:
    values = flatten(cfg)
    return {key: values[key] for key in ADOPTED + FIXED}


def differ(old: Any, new: Any) -> bool:
    """Lists and tuples of the same values are the same setting, since files have only lists."""
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(differ, old, new))
    return bool(old != new)


def changes_on_resume(saved: Mapping[str, Any], cfg: Config, source: str) -> list[str]:
    """A line for each changed setting. Raises InputError if one cannot apply to a run under way."""
    now = flatten(cfg)
    lines = {
        key: f"{key} {saved[key]!r} -> {value!r}"
        for key, value in now.items()
        if key in saved and differ(saved[key], value) and key not in _PATHS
    }
    if cfg.SEED < 0:
        lines.pop("SEED", None)
    if "MODEL.WEIGHT" in lines:
        lines["MODEL.WEIGHT"] += ", which only a new OUTPUT_DIR would start from"
    refused = [key for key in lines if any(fnmatchcase(key, p) for p in _BUILT_INTO_WEIGHTS)]
    if refused:
        raise InputError(
            f"{source} cannot be resumed with {'; '.join(lines[key] for key in refused)}, since "
            "its weights were trained for the old value. Restore it, or give the file as "
            "MODEL.WEIGHT with a new OUTPUT_DIR."
        )
    if cfg.SOLVER.REFERENCE_BATCH and "SOLVER.IMS_PER_BATCH" in lines:
        raise InputError(
            f"{source} cannot be resumed with {lines['SOLVER.IMS_PER_BATCH']}, since "
            "SOLVER.REFERENCE_BATCH would change what its steps mean. Restore it; to save memory, "
            "raise SOLVER.ACCUMULATE_STEPS."
        )
    return list(lines.values())
