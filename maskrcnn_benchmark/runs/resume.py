"""The run that a folder already holds: whether it has finished, and what may change about it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.weights.changes import (
    EARLY_STOP_KEYS,
    ENVIRONMENT_KEYS,
    LENGTH_KEYS,
    Change,
    Changes,
    changed_settings,
    listed,
    requested_settings,
)
from maskrcnn_benchmark.weights.migrations import ASSUMED_KEYS
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.storage import Checkpoint

Command = dict[str, str]
"""What a user gave to `train --data`: each override as text, and CONFIG_FILE if there was one."""
CONFIG_FILE = "--config-file"

_ENDED = ("completed", "target_reached")
_BUDGET = "TimeBudget"
_DESCRIPTION = (
    "config",
    "requested",
    "origins",
    "conventions",
    "data_record",
    "iteration",
    "commands",
    ASSUMED_KEYS,
)
"""The entries of a checkpoint that describe its run, and take little memory."""


class _Length(NamedTuple):
    """A run's last step."""

    planned: float
    without_budget: float


@dataclass(frozen=True)
class EarlierRun:
    """A run as its newest sound checkpoint shows it."""

    folder: Path
    source: str
    """The path of that checkpoint."""
    checkpoint: Checkpoint

    @staticmethod
    def at(folder: str | Path, cfg: Config) -> "EarlierRun | None":
        """The run in a folder, if it has a checkpoint to resume from."""
        files = RunFolder(folder)
        if not files.has_checkpoint():
            return None
        source, checkpoint = files.read_latest(cfg)
        return EarlierRun(Path(folder), source, checkpoint)

    def without_tensors(self) -> "EarlierRun":
        """A copy that only describes the run, and cannot be resumed from."""
        kept = {key: self.checkpoint[key] for key in _DESCRIPTION if key in self.checkpoint}
        state = self.checkpoint.get("trainer")
        if self.settings and state:
            kept["trainer"] = {key: state[key] for key in ("status", "max_iter")}
            kept["trainer"]["hooks"] = {_BUDGET: state["hooks"].get(_BUDGET)}
        return replace(self, checkpoint=kept)

    @property
    def settings(self) -> dict[str, Any]:
        """What the run asked for, by dotted key. The original's checkpoints hold no settings."""
        return requested_settings(self.checkpoint)

    @property
    def starting_weights(self) -> str:
        """The MODEL.WEIGHT that the run began with."""
        return self.settings["MODEL.WEIGHT"]

    @property
    def commands(self) -> list[Command]:
        """The commands that started and resumed the run, the latest last."""
        return self.checkpoint.get("commands", [])

    @property
    def record(self) -> DataRecord:
        """The record of the data that the run trains and is scored on."""
        return DataRecord.stored(self.checkpoint.get("data_record"))

    @property
    def iteration(self) -> int:
        """The number of steps that the run has done."""
        return self.checkpoint.get("iteration", 0)

    @property
    def _length(self) -> _Length:
        """The run's last step as planned, and as it would be without a time budget."""
        state = self.checkpoint["trainer"]
        if budget := state["hooks"].get(_BUDGET):
            return _Length(planned=budget["steps"], without_budget=budget["given"][1])
        return _Length(planned=state["max_iter"], without_budget=state["max_iter"])

    @property
    def is_finished(self) -> bool:
        """Whether the run has no steps left. The original's checkpoints do not say, so never."""
        if not self.settings or "trainer" not in self.checkpoint:
            return False
        has_ended = self.checkpoint["trainer"]["status"] in _ENDED
        return has_ended or self.iteration >= self._length.planned

    def is_concluded(self) -> bool:
        """Whether the run's last test and its summary were done too."""
        summary = RunFolder(self.folder).summary_if_sound()
        return summary.get("status") in _ENDED and summary.get("iteration") == self.iteration

    def changes(self, cfg: Config) -> Changes:
        """The settings by which `cfg`, with its REFERENCE_BATCH carried out, is another run."""
        changes = changed_settings(self.checkpoint, cfg)
        return {key: change for key, change in changes.items() if key not in ENVIRONMENT_KEYS}

    def is_lengthened(self, changes: Changes, cfg: Config) -> bool:
        """Whether these changes, which lead to `cfg`, give the finished run further steps."""
        limits = changes.keys() & {*LENGTH_KEYS, *EARLY_STOP_KEYS}
        raised = {key for key in limits if _is_raised(key, changes[key])}
        if self.iteration < self._length.planned:  # It stopped early.
            return not raised.isdisjoint(EARLY_STOP_KEYS) or "SOLVER.HOOKS" in changes
        if "SOLVER.MAX_MINUTES" in raised and self.iteration < self._length.without_budget:
            return True
        if cfg.SOLVER.MAX_EPOCHS:
            return "SOLVER.MAX_EPOCHS" in raised
        return "SOLVER.MAX_ITER" in raised and self.iteration < cfg.SOLVER.MAX_ITER

    def how_to_lengthen(self) -> str:
        """What a user can do to give the finished run further steps, as a part of a sentence."""
        length = self._length
        if self.checkpoint["trainer"]["status"] == "target_reached":
            return "raise its targets"
        if self.iteration < length.planned:
            return "set SOLVER.PATIENCE 0"
        if length.planned < length.without_budget:
            return "raise SOLVER.MAX_MINUTES"
        if self.settings["SOLVER.MAX_EPOCHS"]:
            return "raise SOLVER.MAX_EPOCHS"
        return "raise SOLVER.MAX_ITER"

    def refuse_changes_too_late(self, changes: Changes, last_step: int) -> None:
        """Refuse a new length that the run has passed, and a new hold-out after it has trained."""
        too_late = []
        if last_step <= self.iteration:
            too_late += ["SOLVER.MAX_ITER", "SOLVER.MAX_EPOCHS"]
        if self.record.training:
            too_late.append("DATASETS.HOLD_OUT")
        if refused := {key: changes[key] for key in too_late if key in changes}:
            raise InputError(
                f"The run in {self.folder} has done {self.iteration} steps on its images, so it "
                f"cannot take {listed(refused)}. Restore that, or choose another OUTPUT_DIR."
            )

    def refuse_changes_after_end(self, changes: Changes) -> None:
        """Refuse any change to a finished run that gets no further steps."""
        if changes:
            raise InputError(
                f"The run in {self.folder} has finished, so these settings would change nothing "
                f"but its record: {listed(changes)}. To train with them, choose another "
                "OUTPUT_DIR; to score with them, use `maskrcnn test`; to go on, "
                f"{self.how_to_lengthen()}."
            )

    def other_data_error(self, side: str) -> InputError:
        """The error for a command whose "training" or "test" data is not the run's."""
        return InputError(
            f"The run in {self.folder} has other {side} images or labels. Choose another "
            f"OUTPUT_DIR. To start there from this run's weights, add MODEL.WEIGHT {self.source}."
        )


def _is_raised(key: str, change: Change) -> bool:
    """Whether a limit now allows more. 0 means no limit, except for targets, steps and epochs."""
    if key.startswith(("MLPERF.", "SOLVER.MAX_ITER", "SOLVER.MAX_EPOCHS")):
        return change.new > change.old
    return (change.new or math.inf) > (change.old or math.inf)
