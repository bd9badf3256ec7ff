"""From the logs of several runs to a time to train, and what MLPerf's checkers say of them."""

import json
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from maskrcnn_benchmark.errors import InputError

REQUIRED_RUNS = 5
_PARTS = "data", "step", "evaluation", "checkpoints"
_MARK = ":::MLLOG "


@dataclass(frozen=True)
class Run:
    seed: int
    success: bool
    epochs: float
    seconds: float
    """The time from `run_start` to `run_stop`."""


def read_run(log: Path) -> Run:
    try:
        lines = log.read_text(encoding="utf-8").splitlines()
        events = [json.loads(line.partition(_MARK)[2]) for line in lines if _MARK in line]
        last = {event["key"]: event for event in events}
        start, stop = last["run_start"], last["run_stop"]
        return Run(
            last["seed"]["value"],
            stop["metadata"]["status"] == "success",
            last["eval_accuracy"]["metadata"]["epoch_num"] if "eval_accuracy" in last else 0,
            (stop["time_ms"] - start["time_ms"]) / 1000,
        )
    except (KeyError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{log} is not the log of a whole run: {cause}. Delete it to repeat that run."
        ) from error


def time_to_train(runs: Sequence[Run]) -> float | None:
    """Mean seconds without the fastest and the slowest run. An aborted run is the slowest."""
    ranked = sorted(runs, key=lambda run: (not run.success, run.seconds))[1:-1]
    if not ranked or not all(run.success for run in ranked):
        return None
    return statistics.fmean(run.seconds for run in ranked)


def table(runs: Sequence[Run], spent: Sequence[Mapping[str, float]]) -> str:
    """A row for each run. `spent` has its seconds by part, where they are known."""
    rows = [["run", "seed", "status", "epochs", "seconds", *_PARTS, "other"]]
    for number, (run, parts) in enumerate(zip(runs, spent, strict=True)):
        known = [parts[part] for part in _PARTS] if parts else []
        cells = [f"{s:.1f}" for s in (*known, run.seconds - sum(known))] if known else ["-"] * 5
        status = "success" if run.success else "aborted"
        rows.append([str(number), str(run.seed), status, f"{run.epochs:g}", f"{run.seconds:.1f}"])
        rows[-1] += cells
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def verdict(runs: Sequence[Run]) -> str:
    seconds, missed = time_to_train(runs), sum(not run.success for run in runs)
    if missed > 1:
        return f"No valid result: {missed} of {len(runs)} runs missed the target; one may."
    if seconds is None:
        return f"No valid result: it takes {REQUIRED_RUNS} runs, not {len(runs)}."
    mean = f"{seconds / 60:.3f} minutes, the mean without the fastest and the slowest run"
    if len(runs) < REQUIRED_RUNS:
        return f"No valid result: it takes {REQUIRED_RUNS} runs. These {len(runs)} give {mean}."
    return f"Time to train: {mean}."


def _check(checker: str, arguments: Sequence[str | Path], report: Path) -> tuple[int, str]:
    """Run a checker in a process of its own, since the checkers keep global state."""
    report.parent.mkdir(parents=True, exist_ok=True)
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", f"mlperf_logging.{checker}", "--werror", "--log_output"]
    done = subprocess.run([*command, report, *arguments], capture_output=True, text=True)
    return done.returncode, done.stderr.strip()


def log_objections(log: Path, ruleset: str, report: Path) -> str:
    """What the compliance checker printed, or "" if it accepts the log."""
    arguments = "--usage", "training", "--ruleset", ruleset, log.absolute()
    status, said = _check("compliance_checker", arguments, report)
    return (said or f"exit status {status}") if status else ""


def system_objections(description: Path, ruleset: str, report: Path) -> str:
    """The system checker's objections, or "". It exits with 0 even when it objects."""
    arguments = description.absolute(), "training", ruleset
    status, said = _check("system_desc_checker", arguments, report)
    passed = not status and "INFO -   System description checker passed" in said
    return "" if passed else said or f"exit status {status}"
