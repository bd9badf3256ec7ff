"""How a config differs from the one in a checkpoint, and what a run under way may change."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from maskrcnn_benchmark.config.conventions import ADOPTED, FIXED
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.node import Config, flatten
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.weights.migrations import stated_settings
from maskrcnn_benchmark.weights.storage import Checkpoint

NOT_INHERITED = ("OUTPUT_DIR", "MODEL.DEVICE", *NAMES_CODE)
"""Keys that a command never takes from the run that it resumes."""

ENVIRONMENT_KEYS = (
    *NOT_INHERITED,
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.CACHE_MEGABYTES",
    "RANK_TIMEOUT",
    "TRACKERS",
    "DATASETS.TRAIN",
    "DATASETS.TEST",
    "DATASETS.FINAL_TEST",
    "DATASETS.RESERVED",
    "DATASETS.UNLABELLED_AS_BACKGROUND",
    "DATASETS.PREDICTIONS_AS_LABELS",
)
"""Keys that say where a run takes place, not what it is. Data is compared by its content."""

LENGTH_KEYS = ("SOLVER.MAX_ITER", "SOLVER.MAX_EPOCHS", "SOLVER.MAX_MINUTES")
EARLY_STOP_KEYS = (
    "SOLVER.PATIENCE",
    "PER_EPOCH_EVAL",
    "MLPERF.MIN_BBOX_MAP",
    "MLPERF.MIN_SEGM_MAP",
    "MLPERF.MIN_TOP1",
)
LENGTHENING_KEYS = (*LENGTH_KEYS, *EARLY_STOP_KEYS, "SOLVER.STEPS", "SOLVER.HOOKS")
"""The only keys that may change when a finished run is given further steps."""

_BUILT_INTO_WEIGHTS = (
    *ADOPTED,
    *FIXED,
    "INPUT.CHANNELS",
    "MODEL.KEEP_CLASSES",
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
"""Patterns of the keys that trained weights depend on, so that no run may change them."""

_MOST_LISTED = 8


class Change(NamedTuple):
    """A setting's value in a checkpoint, and in the config that resumes from it."""

    old: Any
    new: Any


Changes = dict[str, Change]


def requested_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's settings as they were before its run fitted them to the training data."""
    return checkpoint.get("config", {}) | checkpoint.get("requested", {})


def changed_settings(checkpoint: Checkpoint, cfg: Config) -> Changes:
    """The keys in which `cfg` is neither what the checkpoint's run asked for nor what it used.

    A seed that is left to be drawn is no change, nor are weights whose fallback the run used.
    """
    used = stated_settings(checkpoint)
    requested = requested_settings(checkpoint)
    changes = {
        key: Change(requested[key], value)
        for key, value in flatten(cfg).items()
        if key in used and differ(requested[key], value) and differ(used[key], value)
    }
    if cfg.SEED < 0:
        changes.pop("SEED", None)
    if cfg.MODEL.FALLBACK_WEIGHT and used.get("MODEL.WEIGHT") == cfg.MODEL.FALLBACK_WEIGHT:
        changes.pop("MODEL.WEIGHT", None)
    return changes


def differ(old: object, new: object) -> bool:
    """Whether two values are different settings. Files have only lists, so one equals a tuple."""
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(differ, old, new))
    return bool(old != new)


def refuse_unresumable(changes: Changes, cfg: Config, source: str) -> None:
    """Raise InputError for a change that cannot apply to the run in the checkpoint `source`."""
    refused = {
        key: change
        for key, change in changes.items()
        if any(fnmatchcase(key, pattern) for pattern in _BUILT_INTO_WEIGHTS)
    }
    if refused:
        raise InputError(
            f"{source} cannot be resumed with {listed(refused)}, since its weights were trained "
            "for the old value. Restore it, or give the file as MODEL.WEIGHT with a new OUTPUT_DIR."
        )
    batch = "SOLVER.IMS_PER_BATCH"
    if cfg.SOLVER.REFERENCE_BATCH and batch in changes:
        raise InputError(
            f"{source} cannot be resumed with {change_line(batch, changes[batch])}, since "
            "SOLVER.REFERENCE_BATCH would change what its steps mean. Restore it; to save memory, "
            "raise SOLVER.ACCUMULATE_STEPS."
        )


def change_line(key: str, change: Change) -> str:
    """One change as text for the user."""
    return f"{key} {change.old!r} -> {change.new!r}"


def listed(changes: Changes) -> str:
    """The first few changes as one line of text."""
    lines = [change_line(key, change) for key, change in changes.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = ["..."]
    return "; ".join(lines)
