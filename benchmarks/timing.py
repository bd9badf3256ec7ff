"""Contestants take turns, so that a machine's changing speed affects them alike."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

SHARED = Path(os.environ.get("MASKRCNN_SHARED", Path(__file__).resolve().parents[2] / "shared"))
COCO, CPU = SHARED / "data/coco", torch.device("cpu")

Rows = list[tuple[str, str]]
"""Rows of the table: the work, and what was measured."""


def versus(times: Mapping[str, float], peer: str) -> str:
    """The first contestant against `peer`."""
    ours = next(iter(times.values()))
    return f"{times[peer] / ours:.2f} times {peer} ({ours:.3g} s against {times[peer]:.3g} s)"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The mean time of `work`, a GPU's part included."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - started) / repeats


def race(
    contestants: Mapping[str, Callable[[], Any]], rounds: int, repeats: int = 1
) -> dict[str, float]:
    """Each one's median seconds a call, after a round that is not counted."""
    laps = [
        {name: seconds(work, repeats) for name, work in contestants.items()}
        for _ in range(rounds + 1)
    ]
    return {name: statistics.median(lap[name] for lap in laps[1:]) for name in contestants}


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"CPU ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"
