"""A submission: the time to train from several logs, the system, and what the checkers say.

A fact about the system that is neither detected nor given says so.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.errors import InputError

REQUIRED_RUNS = 5
_PARTS = "data", "step", "evaluation", "checkpoints"
_MARK = ":::MLLOG "

PLACEHOLDER = "FILL IN"
_UNDETECTED = [
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "host_storage_type",
    "host_storage_capacity",
    "host_networking",
    "host_networking_topology",
    "host_memory_configuration",
    "cooling",
]
_OF_ACCELERATOR = [
    "model_name",
    "host_interconnect",
    "frequency",
    "on-chip_memories",
    "memory_configuration",
    "memory_capacity",
    "interconnect",
    "interconnect_topology",
]
_AVAILABILITY = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}


@dataclass(frozen=True)
class Run:
    """What one run's MLPerf log says: its seed, whether it met the target, and how long it took."""

    seed: int
    success: bool
    epochs: float
    seconds: float
    """The time from `run_start` to `run_stop`."""


def read_run(log: Path) -> Run:
    """Read a run's MLPerf log. The log of an unfinished run is an InputError."""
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
    """A text table with a row for each run. `spent` has its seconds by part, if known."""
    rows = [["run", "seed", "status", "epochs", "seconds", *_PARTS, "other"]]
    for number, (run, parts) in enumerate(zip(runs, spent, strict=True)):
        status = "success" if run.success else "aborted"
        row = [str(number), str(run.seed), status, f"{run.epochs:g}", f"{run.seconds:.1f}"]
        if parts:
            known = [parts[part] for part in _PARTS]
            row += [f"{seconds:.1f}" for seconds in known]
            row.append(f"{run.seconds - sum(known):.1f}")
        else:
            row += ["-"] * (len(_PARTS) + 1)
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def verdict(runs: Sequence[Run]) -> str:
    """A sentence that gives the time to train, or says why the runs are no valid result."""
    seconds = time_to_train(runs)
    missed = sum(not run.success for run in runs)
    if missed > 1:
        return f"No valid result: {missed} of {len(runs)} runs missed the target; one may."
    if seconds is None:
        return f"No valid result: it takes {REQUIRED_RUNS} runs, not {len(runs)}."
    mean = f"{seconds / 60:.3f} minutes, the mean without the fastest and the slowest run"
    if len(runs) < REQUIRED_RUNS:
        return f"No valid result: it takes {REQUIRED_RUNS} runs. These {len(runs)} give {mean}."
    return f"Time to train: {mean}."


def _check(checker: str, arguments: Sequence[str | Path], report: Path) -> tuple[int, str]:
    """Run one of MLPerf's checkers, and return its exit status and what it printed.

    It runs in a process of its own, since the checkers keep global state.
    """
    report.parent.mkdir(parents=True, exist_ok=True)
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", f"mlperf_logging.{checker}", "--werror", "--log_output"]
    done = subprocess.run([*command, report, *arguments], capture_output=True, text=True)
    return done.returncode, done.stderr.strip()


def log_objections(log: Path, ruleset: str, report: Path) -> str:
    """What the compliance checker printed, or "" if it accepts the log."""
    arguments = "--usage", "training", "--ruleset", ruleset, log.absolute()
    status, said = _check("compliance_checker", arguments, report)
    if not status:
        return ""
    return said or f"exit status {status}"


def system_objections(description: Path, ruleset: str, report: Path) -> str:
    """The system checker's objections, or "". It exits with 0 even when it objects."""
    arguments = description.absolute(), "training", ruleset
    status, said = _check("system_desc_checker", arguments, report)
    passed = not status and "INFO -   System description checker passed" in said
    return "" if passed else said or f"exit status {status}"


def _processors() -> dict[str, str]:
    """A description of the processors. Linux lists sockets and cores on x86 only."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    pairs = [[part.strip() for part in line.split(":", 1)] for line in lines if ":" in line]
    last = dict(pairs)
    sockets = {value for key, value in pairs if key == "physical id"}
    return {
        "host_processors_per_node": str(len(sockets) or PLACEHOLDER),
        "host_processor_model_name": last.get("model name", PLACEHOLDER),
        "host_processor_core_count": last.get("cpu cores", PLACEHOLDER),
        "host_processor_vcpu_count": str(os.cpu_count() or PLACEHOLDER),
    }


def _accelerators(count: int) -> dict[str, str]:
    """The system description's fields for a node with `count` GPUs."""
    facts = {f"accelerator_{name}": PLACEHOLDER if count else "N/A" for name in _OF_ACCELERATOR}
    if count:
        card = torch.cuda.get_device_properties(0)
        facts["accelerator_model_name"] = card.name
        facts["accelerator_memory_capacity"] = f"{card.total_memory / 2**30:.0f} GiB"
    return {"accelerators_per_node": str(count), **facts}


def describe_system(
    org: str, name: str, division: str, status: str, nodes: int, gpus: int
) -> dict[str, object]:
    """MLPerf's system description of this machine, as one of `nodes` that each use `gpus` GPUs."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    stack = [f"maskrcnn_benchmark {__version__}", f"Python {platform.python_version()}"]
    if gpus:
        stack += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    return {
        "submitter": org,
        "division": division,
        "status": _AVAILABILITY.get(status, status),
        "system_name": name,
        "number_of_nodes": str(nodes),
        **_processors(),
        "host_memory_capacity": f"{memory / 2**30:.0f} GiB",
        **dict.fromkeys(_UNDETECTED, PLACEHOLDER),
        **_accelerators(gpus),
        "framework": f"PyTorch {torch.__version__}",
        "other_software_stack": ", ".join(stack),
        "operating_system": platform.platform(),
        "hw_notes": "",
        "sw_notes": "",
    }


def read_system(path: Path) -> dict[str, object]:
    """Read the filled-in fields of a system description. Numbers become text, for the checker."""
    try:
        fields = msgspec.json.decode(
            path.read_text(encoding="utf-8-sig"), type=dict[str, str | int | float | dict]
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --system.") from error
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise InputError(
            f"{path} is not a system description: {error}. Save one JSON object as UTF-8, "
            'such as {"cooling": "air"}.'
        ) from error
    return {
        key: str(value) if isinstance(value, int | float) else value
        for key, value in fields.items()
        if value != PLACEHOLDER
    }
