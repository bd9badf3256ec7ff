"""What differs between the settings that a run was saved with and those that it resumes with."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from maskrcnn_benchmark.config.conventions import ADOPTED, FIXED
from maskrcnn_benchmark.config.node import Config, flatten
from maskrcnn_benchmark.errors import InputError

_BUILT_INTO_WEIGHTS = (
    *ADOPTED,
    *FIXED,
    "*.ANCHOR_SIZES",
    "*.ANCHOR_STRIDE*",
    "*.ASPECT_RATIOS",
    "*OCTAVE",
    "*.BBOX_REG_WEIGHTS",
)
_PLACES = ("OUTPUT_DIR", "PATHS_CATALOG")


def changes_on_resume(saved: Mapping[str, Any], cfg: Config, source: str) -> list[str]:
    """A line for each changed setting. Raises InputError if one cannot apply to a run under way."""
    now = flatten(cfg)
    lines = {
        key: f"{key} {saved[key]!r} -> {value!r}"
        for key, value in now.items()
        if key in saved and saved[key] != value and key not in _PLACES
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
