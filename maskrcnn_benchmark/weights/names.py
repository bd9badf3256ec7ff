"""The names of a run's checkpoints."""

import math
import re
from pathlib import Path

FINAL, BEST = "model_final", "model_best"

_NUMBERED = re.compile(r"model_(\d+)\.pth")


def numbered(iteration: int) -> str:
    return f"model_{iteration:07d}"


def is_numbered(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(f"{name}.pth"))


def checkpoints_before(folder: str, newest: str) -> list[Path]:
    """What a run in `folder` can resume from if `newest` is of no use, the likeliest first."""
    name = Path(newest).name
    limit = int(match[1]) if (match := _NUMBERED.fullmatch(name)) else math.inf
    files = Path(folder).glob("model_*.pth")
    steps = {file: int(match[1]) for file in files if (match := _NUMBERED.fullmatch(file.name))}
    found = sorted((file for file in steps if steps[file] < limit), key=steps.__getitem__)[::-1]
    final = Path(folder, f"{FINAL}.pth")
    return [*found, final] if final.name != name and final.is_file() else found
