"""Keep the limits that a recipe or a stored config set from undoing a size that the user sets."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config.files import Setting, read_settings
from maskrcnn_benchmark.utils.files import resource_dir

_WIDEST = 2
"""Images whose long side is up to this many short sides reach the size that the user sets."""
_IN_EVERY_SAVED_CONFIG = {
    "PATHS_CATALOG",
    "RANK_TIMEOUT",
    "SAVE_CHECKPOINTS",
    "AMP_VERBOSE",
    "MLPERF.MIN_BBOX_MAP",
    "MODEL.BOX_CONVENTION",
}
"""A run of any release writes all its settings. Nobody writes these unrelated ones together."""


def end_of_recipe(settings: Sequence[Setting]) -> int | None:
    """How many of the settings come from a recipe or a run's saved config, or from their bases.

    Both are told by what they hold, so a copy behaves the same under any name.
    """
    files = {setting.file for setting in settings if setting.file}
    chosen = {file for file in files if _is_recipe_or_saved(_values_from(file, settings))}
    return max((n for n, setting in enumerate(settings, 1) if setting.file in chosen), default=None)


def _is_recipe_or_saved(values: Mapping[str, object]) -> bool:
    """Whether one file's values are those of a shipped recipe, or of a run's saved config."""
    return values.keys() >= _IN_EVERY_SAVED_CONFIG or values in _recipes()


@cache
def _recipes() -> list[dict[str, object]]:
    """What each shipped recipe sets, without its bases."""
    files = (resource_dir("configs") / "finetune").glob("*.yaml")
    return [_values_from(file, read_settings(file)) for file in files]


def _values_from(file: Path, settings: Sequence[Setting]) -> dict[str, object]:
    """The values, as written, of those settings that come from `file`."""
    return {setting.key: setting.written for setting in settings if setting.file == file}


def raised_limits(
    before: Mapping[str, Any], after: Mapping[str, Any], given: Collection[str]
) -> dict[str, object]:
    """New values for the size caps and the crop that must grow with a changed INPUT.MIN_SIZE.

    `before` and `after` are all settings without and with the user's, whose keys, `given`, stay.
    """
    limits: dict[str, object] = {}
    for phase in ("TRAIN", "TEST"):
        old = _largest(before[f"INPUT.MIN_SIZE_{phase}"])
        new = _largest(after[f"INPUT.MIN_SIZE_{phase}"])
        if new == old:
            continue
        factor = max(new / old, 1)
        cap = f"INPUT.MAX_SIZE_{phase}"
        limits[cap] = max(math.ceil(before[cap] * factor), _WIDEST * new)
        if phase == "TRAIN" and factor > 1:
            crop = before["INPUT.CROP_SIZE"]
            limits["INPUT.CROP_SIZE"] = tuple(math.ceil(side * factor / 32) * 32 for side in crop)
    return {key: value for key, value in limits.items() if key not in given and value != after[key]}


def _largest(sizes: int | Sequence[int]) -> int:
    return max(sizes) if isinstance(sizes, Sequence) else sizes
