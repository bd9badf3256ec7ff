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
    *("PATHS_CATALOG", "RANK_TIMEOUT", "SAVE_CHECKPOINTS", "AMP_VERBOSE"),
    *("MLPERF.MIN_BBOX_MAP", "MODEL.BOX_CONVENTION"),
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
    return values.keys() >= _IN_EVERY_SAVED_CONFIG or values in _recipes()


@cache
def _recipes() -> list[dict[str, object]]:
    """What each shipped recipe sets, without its bases."""
    files = (resource_dir("configs") / "finetune").glob("*.yaml")
    return [_values_from(file, read_settings(file)) for file in files]


def _values_from(file: Path, settings: Sequence[Setting]) -> dict[str, object]:
    return {setting.key: setting.written for setting in settings if setting.file == file}


def raised_limits(
    before: Mapping[str, Any], after: Mapping[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """The caps and crops that must grow with the short sides, other than the `given` keys."""
    limits: dict[str, Any] = {}
    for side in ("TRAIN", "TEST"):
        short, cap = f"INPUT.MIN_SIZE_{side}", f"INPUT.MAX_SIZE_{side}"
        old, new = (max(v) if isinstance(v, Sequence) else v for v in (before[short], after[short]))
        if new == old:
            continue
        factor = max(new / old, 1)
        limits[cap] = max(math.ceil(before[cap] * factor), _WIDEST * new)
        if side == "TRAIN" and factor > 1:
            crop = before["INPUT.CROP_SIZE"]
            limits["INPUT.CROP_SIZE"] = tuple(math.ceil(n * factor / 32) * 32 for n in crop)
    return {key: v for key, v in limits.items() if key not in given and v != after[key]}
