"""Keep the limits that a recipe or a stored config set from undoing a size that the user sets."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from maskrcnn_benchmark.config.files import Setting
from maskrcnn_benchmark.utils.files import resource_dir

_WIDEST = 2
"""Images whose long side is up to this many short sides reach the size that the user sets."""


def end_of_recipe(settings: Sequence[Setting]) -> int | None:
    """How many of the settings come from a recipe or a run's `config.yml`, or from their bases."""
    recipes = (resource_dir("configs") / "finetune").resolve()
    files = {setting.file for setting in settings if setting.file}
    chosen = {f for f in files if f.name == "config.yml" or f.resolve().parent == recipes}
    return max((n for n, setting in enumerate(settings, 1) if setting.file in chosen), default=None)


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
