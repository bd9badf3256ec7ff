"""The names of a run's checkpoints, and of later runs' folders."""

import glob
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


def namesakes(folder: Path) -> list[Path]:
    """A run's folder, and then those that are named `NAME-2`, `NAME-3` and so on beside it."""
    beside = folder.parent.glob(f"{glob.escape(folder.name)}-*")
    ends = {path: path.name.removeprefix(f"{folder.name}-") for path in beside}
    numbers = {path: int(end) for path, end in ends.items() if re.fullmatch(r"[1-9]\d{0,2}", end)}
    return [
        folder,
        *sorted((path for path in numbers if numbers[path] > 1), key=numbers.__getitem__),
    ]
