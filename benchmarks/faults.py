"""Kill training runs at seeded random moments, and compare their ends with uninterrupted runs'.

Each run is forked from this process, which has done the imports, and is killed several times.
"""

import argparse
import functools
import importlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tiny_runs import arguments, require_same, tiny_data

from maskrcnn_benchmark import cli
from maskrcnn_benchmark.engine.assembly import Run
from maskrcnn_benchmark.engine.hooks.validation import Validation
from maskrcnn_benchmark.engine.loop import Trainer
from maskrcnn_benchmark.weights.checkpointer import Checkpointer

PHASES = {
    "save": (Checkpointer, "write"),
    "evaluation": (Validation, "evaluate"),
    "step": (Trainer, "_advance"),
    "loading": (Run, "build"),
}
"""Saves run beside the others, so a kill counts for the first phase that is under way."""
_SHARES = 3, 3, 3, 1
_BN, _PASSES, _WORKERS = "MODEL.RESNETS.NORM", "SOLVER.ACCUMULATE_STEPS", "DATALOADER.NUM_WORKERS"
SCENARIOS: list[tuple[int, dict[str, Any]]] = [
    (1, {"DTYPE": "bfloat16", _PASSES: 2, _WORKERS: 2}),
    (2, {"DTYPE": "float32", _BN: "BN", _WORKERS: 1}),
    (1, {"DTYPE": "float16", "SOLVER.LOSS_SCALE_WINDOW": 3}),
    (2, {"DTYPE": "bfloat16", "SOLVER.OPTIMIZER": "adamw"}),
    (1, {"DTYPE": "float32", "SOLVER.KEEP_CHECKPOINTS": 1, _WORKERS: 3}),
    (2, {"DTYPE": "float16", "SOLVER.LOSS_SCALE_WINDOW": 3, _WORKERS: 2}),
    (1, {"DTYPE": "float32", _BN: "BN", _PASSES: 2}),
    (2, {"DTYPE": "float32", _PASSES: 2, "SOLVER.IMS_PER_BATCH": 4}),
    (1, {"DTYPE": "bfloat16", _BN: "BN", "TEST.BACKGROUND": True, _WORKERS: 1}),
    (2, {"DTYPE": "float32", _BN: "SyncBN", "TEST.BACKGROUND": True}),
    (3, {"DTYPE": "float32", _PASSES: 2, "SOLVER.IMS_PER_BATCH": 6}),
]
_PATIENCE = 300
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True, order=True)
class Moment:
    step: int
    phase: str
    """The first one to begin once `step` steps are done."""
    fraction: float
    """Of the time that such a phase takes."""
    victims: tuple[int, ...]


class Launch:
    """One `maskrcnn train` on some ranks. Shared memory tells what the first one is doing."""

    def __init__(self, folder: Path, settings: dict[str, Any], ranks: int) -> None:
        self.folder, self.done = folder, _FORK.RawValue("i")
        self.begun, self.ended, self.seconds = (
            {phase: _FORK.RawValue("d") for phase in PHASES} for _ in range(3)
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        self.ranks = [
            _FORK.Process(target=self._train, args=(settings, rank, group)) for rank in range(ranks)
        ]
        for rank in self.ranks:
            rank.start()

    def _train(self, settings: dict[str, Any], rank: int, group: dict[str, str]) -> None:
        os.environ.update(group, RANK=str(rank))
        output = os.open(f"{self.folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        advance = Trainer._advance

        def noting_images(trainer: Trainer, *rest: Any) -> Any:
            record = advance(trainer, *rest)
            self.done.value = max(self.done.value, record.iteration)
            with open(f"{self.folder}.images", "a") as file:
                seen = [record.iteration, rank, list(map(int, record.indices))]
                file.write(json.dumps(seen) + "\n")
            return record

        Trainer._advance = noting_images
        for phase, (owner, name) in PHASES.items() if rank == 0 else ():
            setattr(owner, name, self._watched(phase, getattr(owner, name)))
        cli.main(arguments(self.folder, settings))

    def _watched(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.begun[phase].value += 1
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[phase].value += time.perf_counter() - started
            self.ended[phase].value += 1
            return result

        return watched

    def mean_seconds(self, phase: str) -> float:
        return self.seconds[phase].value / self.ended[phase].value

    def _until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition() and self.ranks[0].is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)

    def kill(self, moment: Moment, delay: float) -> str | None:
        """Returns the phase that was hit, or None if the run was complete by then."""
        before = 0.0
        if moment.phase != "loading":
            self._until(lambda: self.done.value >= moment.step)
            before = self.ended[moment.phase].value
        self._until(lambda: self.begun[moment.phase].value > before)
        time.sleep(delay)
        under_way = [p for p in PHASES if self.begun[p].value > self.ended[p].value]
        for victim in moment.victims:
            self.ranks[victim].kill()
        if -signal.SIGKILL in self._exit_codes():
            return under_way[0] if under_way else "between"
        self.finish()
        return None

    def _exit_codes(self) -> list[int | None]:
        for rank in self.ranks:
            rank.join(_PATIENCE)
        if stuck := [rank for rank in self.ranks if rank.is_alive()]:
            for rank in stuck:
                rank.kill()
            sys.exit(f"A rank did not end. See {self.folder}.log")
        return [rank.exitcode for rank in self.ranks]

    def finish(self) -> "Launch":
        if any(codes := self._exit_codes()):
            sys.exit(f"The ranks exited with {codes}. See {self.folder}.log")
        return self


def draw_moments(rng: random.Random, count: int, steps: int, ranks: int) -> list[Moment]:
    """A kill takes any one rank, which the others must notice, or all."""
    victims = [(rank,) for rank in range(ranks)] + [tuple(range(ranks))]
    phases = rng.choices(list(PHASES), _SHARES, k=count)
    return sorted(
        Moment(rng.randint(1, steps), phase, rng.random(), rng.choice(victims)) for phase in phases
    )


def survive(
    folder: Path, settings: dict[str, Any], ranks: int, kills: int, rng: random.Random
) -> Counter[str]:
    """Returns the number of kills in each phase."""
    whole, hits = Launch(folder / "whole", settings, ranks).finish(), Counter[str]()
    while hits.total() < kills:
        run = folder / f"killed_{hits.total()}_{rng.getrandbits(16)}"
        for moment in draw_moments(rng, kills - hits.total(), settings["SOLVER.MAX_ITER"], ranks):
            delay = moment.fraction * whole.mean_seconds(moment.phase)
            if (phase := Launch(run, settings, ranks).kill(moment, delay)) is None:
                break
            hits[phase] += 1
        else:
            Launch(run, settings, ranks).finish()
        require_same(run, whole.folder)
    return hits


def images_by_step(folder: Path) -> list[tuple[int, int]]:
    """(step, image) for each image trained on, in the order of the whole batch."""
    shares = sorted(map(json.loads, Path(f"{folder}.images").read_text().splitlines()))
    return [(step, index) for step, _, indices in shares for index in indices]


def change_ranks(folder: Path, settings: dict[str, Any]) -> None:
    """Go on from two ranks with one, and from one with two, each in the middle of an epoch."""
    whole, last = folder.with_name("one_rank"), settings["SOLVER.MAX_ITER"]
    Launch(whole, settings, 1).finish()
    for ranks, steps in (2, 1), (1, 3), (2, last):
        Launch(folder, settings | {"SOLVER.MAX_ITER": steps}, ranks).finish()
    if images_by_step(folder) != images_by_step(whole):
        sys.exit(f"With other ranks, the images came in another order. See {folder}.images")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument(
        "--scenarios",
        type=int,
        nargs="+",
        choices=range(len(SCENARIOS)),
        default=range(10),
        help="by default, those on one and two ranks",
    )
    parser.add_argument("--steps", type=int, default=14, help="of each run; at least 4")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for module in ("maskrcnn_benchmark.cli.runs", "torch._dynamo", "torch.utils.tensorboard"):
        importlib.import_module(module)

    root, hits = Path(tempfile.mkdtemp(prefix="faults_")), Counter[str]()  # A failure leaves it.
    periods = {"SOLVER.CHECKPOINT_PERIOD": 2, "SOLVER.TEST_PERIOD": 3}
    common = tiny_data(root / "shapes", 10, 3) | periods | {"SOLVER.MAX_ITER": options.steps}
    turns = Counter(itertools.islice(itertools.cycle(options.scenarios), options.kills))
    for number, kills in turns.items():
        (folder := root / str(number)).mkdir()
        (ranks, settings), rng = SCENARIOS[number], random.Random(f"{options.seed}/{number}")
        hits += (new := survive(folder, common | settings, ranks, kills, rng))
        print(f"{ranks} rank(s), {settings}: the same after {dict(new)}", flush=True)
    change_ranks(root / "other_ranks", common)
    print("With another number of ranks, the order of images continues")
    print(f"{hits.total()} kills, and every run ended as if uninterrupted: {dict(hits)}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
