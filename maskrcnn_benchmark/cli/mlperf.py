"""`maskrcnn mlperf`: train with several seeds, check the logs and print the time to train."""

import itertools
import json
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed import TCPStore

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.engine.hooks.mlperf_timing import RULESETS, benchmark_of
from maskrcnn_benchmark.errors import InputError, TrainingError
from maskrcnn_benchmark.mlperf import result as mlperf_result
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.outputs import OutputFolder
from maskrcnn_benchmark.utils.seeds import draw_seed
from maskrcnn_benchmark.utils.signals import exiting_on_sigterm

_NODE_TIMEOUT = timedelta(minutes=30)


class _PlannedRun(NamedTuple):
    number: int
    seed: int
    folder: str


@dataclass(frozen=True)
class _Layout:
    """The paths of an MLPerf submission under `root`, for one system and benchmark."""

    root: Path
    system: str
    benchmark: str

    @property
    def description(self) -> Path:
        """The JSON file that describes the system."""
        return self.root / "systems" / f"{self.system}.json"

    @property
    def work(self) -> Path:
        """The folder that holds the runs' own folders, which is no part of the submission."""
        return self.root / "runs" / self.system / self.benchmark

    def result(self, number: int) -> Path:
        """The submitted log of a run."""
        return self.root / "results" / self.system / self.benchmark / f"result_{number}.txt"

    def folder(self, number: int, seed: int, attempt: int | str) -> Path:
        """The OUTPUT_DIR of one attempt at a run."""
        return self.work / f"run_{number}_seed_{seed}_attempt_{attempt}"

    def fresh_folder(self, number: int, seed: int) -> Path:
        """The OUTPUT_DIR of the next attempt at a run, which does not exist yet."""
        folders = (self.folder(number, seed, attempt) for attempt in itertools.count(1))
        return next(folder for folder in folders if not folder.exists())

    def seconds_by_phase(self, number: int, seed: int) -> dict[str, float]:
        """How the run that wrote this result spent its time. Empty if its folder is gone."""
        for log in self.work.glob(f"{self.folder(number, seed, '*').name}/mlperf.log"):
            if log.read_bytes() == self.result(number).read_bytes():
                return read_summary(log.parent)["seconds"]
        return {}


def _write(path: Path, content: bytes) -> None:
    """Write a file atomically, and make its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)


def _json(fields: Mapping[str, object]) -> bytes:
    """The fields as the content of an indented JSON file."""
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


def _validate(arguments: Namespace, gpus: int) -> None:
    """Refuse flags that are out of range, or that this machine cannot serve."""
    import_extra("mlperf_logging", "mlperf")
    for flag in "runs", "nproc_per_node", "nnodes":
        if (count := getattr(arguments, flag)) < 1:
            raise InputError(f"--{flag.replace('_', '-')} is {count}. Give 1 or more.")
    if not 0 <= arguments.node_rank < arguments.nnodes:
        raise InputError(f"--node-rank is {arguments.node_rank}. Give 0 to {arguments.nnodes - 1}.")
    if arguments.nnodes > 1 and not arguments.master_addr:
        raise InputError("Several nodes need --master-addr, the address of node 0.")
    if "OUTPUT_DIR" in arguments.opts[::2]:
        raise InputError("Each run gets its own OUTPUT_DIR. Name their parent with --output.")
    found = torch.cuda.device_count()
    if gpus > found:
        raise InputError(
            f"--nproc-per-node is {gpus}, but there are {found} GPUs. "
            "Lower it, or set MODEL.DEVICE cpu."
        )


def _record_settings(arguments: Namespace, cfg: Config, layout: _Layout) -> None:
    """Save the runs' settings. Refuse them if earlier results here were made with others."""
    launch = {"--nnodes": arguments.nnodes, "--nproc-per-node": arguments.nproc_per_node}
    path = layout.work / "settings.json"
    settings = _json(flatten(cfg) | launch)
    if path.exists() and any(layout.result(0).parent.glob("result_*.txt")):
        old, new = json.loads(path.read_bytes()), json.loads(settings)
        changed = [f"{key} {old[key]}" for key in old if key in new and old[key] != new[key]]
        if changed:
            raise InputError(
                f"The results in {layout.root} were made with {', '.join(changed)}. "
                "Use the same settings, or another --output."
            )
    _write(path, settings)


def _fields_filled_by_user(description: Path, detected: Mapping[str, object]) -> dict[str, object]:
    """What an earlier description says in the fields that cannot be detected."""
    earlier = mlperf_result.read_system(description) if description.exists() else {}
    blanks = "", mlperf_result.PLACEHOLDER
    return {key: value for key, value in earlier.items() if detected.get(key, "") in blanks}


def _plan(runs: int, first_seed: int, layout: _Layout) -> list[_PlannedRun]:
    """The number, seed and folder of each run that has no result yet."""
    done = [number for number in range(runs) if layout.result(number).exists()]
    used = {mlperf_result.read_run(layout.result(number)).seed for number in done}
    plan = []
    for number in sorted(set(range(runs)) - set(done)):
        seed = first_seed + number if first_seed >= 0 else draw_seed()
        while seed in used:
            seed = draw_seed()
        used.add(seed)
        plan.append(_PlannedRun(number, seed, str(layout.fresh_folder(number, seed))))
    return plan


def _train(arguments: Namespace, number: int, seed: int, folder: str) -> None:
    """Train one run under torchrun, and wait for it to end."""
    launch = ["--standalone", "--local-addr=127.0.0.1"]
    if arguments.nnodes > 1:
        flags = "nnodes", "node_rank", "master_addr", "master_port"
        launch = [f"--{flag}={getattr(arguments, flag)}" for flag in flags]
    command = [sys.executable, "-m", "torch.distributed.run", *launch]
    command += [f"--nproc-per-node={arguments.nproc_per_node}", "-m", "maskrcnn_benchmark", "train"]
    command += [f"--config-file={arguments.config_file}", *arguments.opts]
    command += ["MLPERF.LOG", "True", "SEED", str(seed), "OUTPUT_DIR", folder]
    print(f"Run {number}: seed {seed}, in {folder}", flush=True)
    with exiting_on_sigterm(), subprocess.Popen(command) as launcher:
        try:
            launcher.wait()
        finally:
            launcher.terminate()  # torchrun passes it on, where a kill would leave its workers.
    if launcher.returncode:
        raise TrainingError(
            f"Run {number} failed; see the messages above. Repeat the command to start it afresh."
        )


def _connect_nodes(arguments: Namespace) -> TCPStore | None:
    """The store through which node 0 tells the others what to run, or None for one node.

    With it, the nodes need no shared disk.
    """
    if arguments.nnodes == 1:
        return None
    host, port = arguments.master_addr, arguments.master_port + 1
    try:
        return TCPStore(
            host,
            port,
            world_size=arguments.nnodes,
            is_master=arguments.node_rank == 0,
            timeout=_NODE_TIMEOUT,
        )
    except torch.distributed.DistError as error:
        raise TrainingError(
            f"The nodes did not meet at {host}:{port}: {error}. "
            "Start the command on every node, with a free --master-port."
        ) from error


def _lead(arguments: Namespace, plan: list[_PlannedRun], layout: _Layout) -> None:
    """Train the planned runs as node 0, and copy each log into the results."""
    if store := _connect_nodes(arguments):
        store.set("plan", json.dumps(plan))
        store.wait([f"node {node}" for node in range(1, arguments.nnodes)])
    for number, seed, folder in plan:
        if store:
            store.set(f"run {number}", "")  # the previous run's launcher has left its port
        _train(arguments, number, seed, folder)
        log = Path(folder, "mlperf.log")
        mlperf_result.read_run(log)
        _write(layout.result(number), log.read_bytes())


def _follow(arguments: Namespace) -> None:
    """Train as a node other than 0, starting each run when node 0 announces it."""
    store = _connect_nodes(arguments)
    assert store is not None
    plan = json.loads(store.get("plan"))
    store.set(f"node {arguments.node_rank}", "")
    for number, seed, folder in plan:
        store.wait([f"run {number}"])
        _train(arguments, number, seed, folder)


def _report(count: int, layout: _Layout) -> None:
    """Check the logs and the system description, and print the time to train."""
    ruleset = RULESETS[layout.benchmark]
    logs = [layout.result(n) for n in range(count)]
    runs = [mlperf_result.read_run(log) for log in logs]
    checks = [(log, mlperf_result.log_objections) for log in logs]
    refused = []
    for path, check in [*checks, (layout.description, mlperf_result.system_objections)]:
        objections = check(path, ruleset, layout.work / "checks" / f"{path.stem}.log")
        print(f"{path}: {'fails' if objections else 'passes'} ruleset {ruleset}")
        if objections:
            print(objections)
            refused.append(path.name)
    spent = [layout.seconds_by_phase(number, run.seed) for number, run in enumerate(runs)]
    print(f"\n{mlperf_result.table(runs, spent)}\n\n{mlperf_result.verdict(runs)}", flush=True)
    if refused:
        raise TrainingError(f"MLPerf's checkers object to {', '.join(refused)}; see above.")


def run(arguments: Namespace) -> None:
    """Train the runs that have no result yet, then check and summarise all of them."""
    cfg = load_config(arguments.config_file, arguments.opts)
    gpus = arguments.nproc_per_node if cfg.MODEL.DEVICE.startswith("cuda") else 0
    _validate(arguments, gpus)
    if arguments.node_rank:
        _follow(arguments)
        return
    keys = cfg.MLPERF
    system = mlperf_result.describe_system(
        keys.ORG, keys.PLATFORM, keys.DIVISION, keys.STATUS, arguments.nnodes, gpus
    )
    name = re.sub(r"[^\w.-]+", "_", keys.PLATFORM).strip("._") or "system"
    layout = _Layout(Path(arguments.output).expanduser().absolute(), name, benchmark_of(cfg))
    system |= _fields_filled_by_user(layout.description, system)
    if arguments.system:
        system |= mlperf_result.read_system(Path(arguments.system).expanduser())
    with OutputFolder(layout.work).claimed(layout.root):
        _record_settings(arguments, cfg, layout)
        _write(layout.description, _json(system))
        _lead(arguments, _plan(arguments.runs, cfg.SEED, layout), layout)
    if blank := sum(value == mlperf_result.PLACEHOLDER for value in system.values()):
        print(
            f'{blank} fields of {layout.description} say "{mlperf_result.PLACEHOLDER}". '
            "Complete them there, or in a copy that you pass with --system."
        )
    _report(arguments.runs, layout)
