"""Places that a run's numbers are written to."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.utils.files import atomic_write


class Sink(Protocol):
    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        """Record `values` as they stand after `iteration` steps."""

    def close(self, finished: bool = True) -> None:
        """Release the files. A run that failed or was stopped is not `finished`."""


class Dashboard(Sink, Protocol):
    def write_picture(self, iteration: int, name: str, picture: NDArray[np.uint8]) -> None:
        """Record an RGB `picture` [H, W, 3]."""


class MetricsFile:
    """`metrics.jsonl`: one JSON object a line, with null for a number that is not finite.

    A run that resumes after `start` steps repeats the later ones, so their rows are dropped. So is
    that step's row of scores, which are computed again.
    """

    def __init__(self, folder: str | Path, start: int = 0) -> None:
        path = Path(folder, "metrics.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            kept = [line for line in path.read_bytes().splitlines() if _is_row_up_to(line, start)]
            with atomic_write(path) as file:
                file.writelines(line + b"\n" for line in kept)
        self._file = path.open("ab")

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        row = {"iteration": iteration} | {name: float(value) for name, value in values.items()}
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()

    def close(self, finished: bool = True) -> None:
        self._file.close()


def _is_row_up_to(line: bytes, last: int) -> bool:
    try:
        row = msgspec.json.decode(line, type=dict[str, float | None])
    except msgspec.DecodeError:  # Torn by a crash.
        return False
    is_scores = "loss" not in row and any("/" in name for name in row)
    return (row.get("iteration") or math.inf) + is_scores <= last


class TensorBoardSink:
    """Curves in `folder/tensorboard`. Points that an earlier run wrote past `start` are hidden."""

    def __init__(self, folder: str | Path, start: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.

        self._writer = SummaryWriter(
            str(Path(folder, "tensorboard")), purge_step=start + 1, flush_secs=10
        )

    def write(self, iteration: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, iteration)

    def write_picture(self, iteration: int, name: str, picture: NDArray[np.uint8]) -> None:
        self._writer.add_image(name, picture, iteration, dataformats="HWC")

    def close(self, finished: bool = True) -> None:
        self._writer.close()
