"""The run that a folder already holds, and what a new start there may change about it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import differ
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.history import saved_config
from maskrcnn_benchmark.weights.run_folder import RunFolder

NOT_INHERITED = ("OUTPUT_DIR", "MODEL.DEVICE", *NAMES_CODE)
"""Keys that a command never takes from the run that it resumes."""
CIRCUMSTANCES = (
    *NOT_INHERITED,
    *("DATALOADER.NUM_WORKERS", "RANK_TIMEOUT", "TRACKERS", "DATASETS.TRAIN", "DATASETS.TEST"),
    *("DATALOADER.CACHE_MEGABYTES", "DATASETS.FINAL_TEST", "DATASETS.RESERVED"),
    *("DATASETS.UNLABELLED_AS_BACKGROUND", "DATASETS.PREDICTIONS_AS_LABELS"),
)
"""Keys that say where a run takes place, not what it is. Data is compared by its content."""
_LENGTHS = ("SOLVER.MAX_ITER", "SOLVER.MAX_EPOCHS", "SOLVER.MAX_MINUTES")
_STOPS = (
    *("SOLVER.PATIENCE", "PER_EPOCH_EVAL"),
    *("MLPERF.MIN_BBOX_MAP", "MLPERF.MIN_SEGM_MAP", "MLPERF.MIN_TOP1"),
)
_LIMITS = (*_LENGTHS, *_STOPS)
"""Raising one of these, or turning it off, lets a run go on."""
LENGTHENING = (*_LIMITS, "SOLVER.STEPS", "SOLVER.HOOKS")
_ENDED = ("completed", "target_reached")
_BUDGET = "TimeBudget"
_DESCRIPTION = ("config", "conventions", "data_record", "iteration", "commands")

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each key."""


@dataclass(frozen=True)
class EarlierRun:
    folder: Path
    source: str
    checkpoint: dict[str, Any]
    """Its newest sound one."""

    @staticmethod
    def at(folder: str | Path, cfg: Config) -> "EarlierRun | None":
        files = RunFolder(folder)
        if not files.has_checkpoint():
            return None
        return EarlierRun(Path(folder), *files.read_latest(cfg))

    def without_tensors(self) -> "EarlierRun":
        """The run with as much of its checkpoint as describes it. It cannot be resumed from."""
        kept = {key: self.checkpoint[key] for key in _DESCRIPTION if key in self.checkpoint}
        if self.settings and (state := self.checkpoint.get("trainer")):
            kept["trainer"] = {key: state[key] for key in ("status", "max_iter") if key in state}
            kept["trainer"]["hooks"] = {_BUDGET: state["hooks"].get(_BUDGET)}
        return replace(self, checkpoint=kept)

    @property
    def settings(self) -> dict[str, Any]:
        return self.checkpoint.get("config", {})

    @property
    def record(self) -> DataRecord:
        return DataRecord.stored(self.checkpoint.get("data_record"))

    @property
    def iteration(self) -> int:
        return self.checkpoint.get("iteration", 0)

    @property
    def _lengths(self) -> tuple[float, float]:
        """The last step as it was planned, and as it would be without a time budget."""
        state = self.checkpoint["trainer"]
        if budget := state["hooks"].get(_BUDGET):
            return budget["steps"], budget["given"][1]
        last = state.get("max_iter", self.settings["SOLVER.MAX_ITER"])
        if self.settings["SOLVER.MAX_EPOCHS"] and "max_iter" not in state:  # Format 1 may lack it.
            last = self.iteration if state["status"] == "completed" else math.inf
        return last, last

    @property
    def is_finished(self) -> bool:
        """The original's checkpoints do not say, so their runs never are."""
        if not self.settings or "trainer" not in self.checkpoint:
            return False
        return self.checkpoint["trainer"]["status"] in _ENDED or self.iteration >= self._lengths[0]

    def is_concluded(self) -> bool:
        """Whether the last test and the summary were done too."""
        summary = RunFolder(self.folder).summary_if_sound()
        return summary.get("status") in _ENDED and summary.get("iteration") == self.iteration

    def changes(self, cfg: Config) -> Changes:
        """The settings that differ. `cfg` has its REFERENCE_BATCH carried out."""
        old, new = self.settings, flatten(cfg)
        changes = {
            key: (old[key], value)
            for key, value in new.items()
            if differ(old.get(key, value), value) and key not in CIRCUMSTANCES
        }
        if cfg.SEED < 0:
            changes.pop("SEED", None)
        if old.get("MODEL.WEIGHT") == cfg.MODEL.FALLBACK_WEIGHT != "":
            changes.pop("MODEL.WEIGHT", None)
        if changes and self.is_finished and self.is_concluded():
            # The folder's config also has the values that the data decided.
            saved = flatten(saved_config(self.folder) or {})
            changes = {
                k: pair for k, pair in changes.items() if differ(saved.get(k, pair[0]), pair[1])
            }
        return changes

    def is_lengthened(self, cfg: Config) -> bool:
        """Whether `cfg` gives a finished run further steps."""
        changes, (planned, longest) = self.changes(cfg), self._lengths
        eased = {
            key
            for key, (old, new) in changes.items()
            if key in _LIMITS and _is_eased(key, old, new)
        }
        if self.iteration < planned:  # It stopped early.
            return not eased.isdisjoint(_STOPS) or "SOLVER.HOOKS" in changes
        length = _LENGTHS[bool(cfg.SOLVER.MAX_EPOCHS)]
        is_longer = length in eased and bool(
            cfg.SOLVER.MAX_EPOCHS or self.iteration < cfg.SOLVER.MAX_ITER
        )
        return is_longer or ("SOLVER.MAX_MINUTES" in eased and self.iteration < longest)

    def remedy(self) -> str:
        """How to lengthen the finished run."""
        planned, longest = self._lengths
        if self.checkpoint["trainer"]["status"] == "target_reached":
            return "raise its targets"
        if self.iteration < planned:
            return "set SOLVER.PATIENCE 0"
        length = _LENGTHS[bool(self.settings["SOLVER.MAX_EPOCHS"])]
        return f"raise {'SOLVER.MAX_MINUTES' if planned < longest else length}"

    def refuse_futile_changes(self, changes: Changes, last_step: int) -> None:
        """For a run that goes on: the changes that could not take effect."""
        futile = [key for key in _LENGTHS[:2] if last_step <= self.iteration]
        futile += ["DATASETS.HOLD_OUT"] if self.record.training else []
        if refused := {key: changes[key] for key in futile if key in changes}:
            raise InputError(
                f"The run in {self.folder} has done {self.iteration} steps on its images, so it "
                f"cannot take {listed(refused)}. Restore that, or choose another OUTPUT_DIR."
            )

    def refuse_changes(self, cfg: Config) -> None:
        """For a finished run that is not lengthened."""
        if changes := self.changes(cfg):
            raise InputError(
                f"The run in {self.folder} has finished, so these settings would change nothing "
                f"but its record: {listed(changes)}. To train with them, choose another "
                f"OUTPUT_DIR; to score with them, use `maskrcnn test`; to go on, {self.remedy()}."
            )

    def other_data(self, which: str) -> InputError:
        return InputError(
            f"The run in {self.folder} has other {which} images or labels. Choose another "
            f"OUTPUT_DIR. To start there from this run's weights, add MODEL.WEIGHT {self.source}."
        )


def _is_eased(key: str, old: Any, new: Any) -> bool:
    """0 turns off every limit but a target or MAX_ITER."""
    can_be_off = not key.startswith(("MLPERF.", "SOLVER.MAX_ITER", "SOLVER.MAX_EPOCHS"))
    return (new or math.inf) > (old or math.inf) if can_be_off else new > old


def listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    shown = [f"{key} {old!r} -> {new!r}" for key, (old, new) in changes.items()]
    return "; ".join(shown[:8]) + "; ..." * (len(shown) > 8)
