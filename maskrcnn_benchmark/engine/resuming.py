"""The run that a folder already holds, and what a new start there may change about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.files import read_settings
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.trained import stored_config

CIRCUMSTANCES = (
    *("OUTPUT_DIR", "PATHS_CATALOG", "IMPORTS", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS"),
    *("RANK_TIMEOUT", "TRACKERS", "DATASETS.TRAIN", "DATASETS.TEST"),
)
"""Keys that say where a run takes place, not what it is. Data is compared by its content."""
_LENGTHS = ("SOLVER.MAX_ITER", "SOLVER.MAX_EPOCHS", "SOLVER.MAX_MINUTES")
_STOPS = (
    *("SOLVER.PATIENCE", "SOLVER.HOOKS", "PER_EPOCH_EVAL"),
    *("MLPERF.MIN_BBOX_MAP", "MLPERF.MIN_SEGM_MAP", "MLPERF.MIN_TOP1"),
)
LENGTHENING = (*_LENGTHS, *_STOPS, "SOLVER.STEPS")
_ENDED = ("completed", "target_reached")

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
        checkpointer = DetectronCheckpointer(cfg, nn.Module(), save_dir=folder)
        if not checkpointer.has_checkpoint():
            return None
        return EarlierRun(Path(folder), *checkpointer.read_latest())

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
    def _last_step(self) -> float:
        """Where epochs set the length, only the run's status can show that it has ended."""
        budget = self.checkpoint["trainer"]["hooks"].get("TimeBudget", {})
        in_epochs = self.settings["SOLVER.MAX_EPOCHS"]
        return budget.get("steps") or (float("inf") if in_epochs else self.settings[_LENGTHS[0]])

    @property
    def is_finished(self) -> bool:
        """The original's checkpoints do not say, so their runs never are."""
        if not self.settings or "trainer" not in self.checkpoint:
            return False
        return self.checkpoint["trainer"]["status"] in _ENDED or self.iteration >= self._last_step

    def is_concluded(self) -> bool:
        """Whether the last test and the summary were done too."""
        try:
            summary = read_summary(self.folder)
        except InputError:
            return False
        return summary.get("status") in _ENDED and summary.get("iteration") == self.iteration

    def changes(self, cfg: Config) -> Changes:
        """The settings that differ. `cfg` has its REFERENCE_BATCH carried out."""
        old, new = self.settings, flatten(cfg)
        changes = {
            key: (old[key], value)
            for key, value in new.items()
            if old.get(key, value) != value and key not in CIRCUMSTANCES
        }
        if cfg.SEED < 0:
            changes.pop("SEED", None)
        if old.get("MODEL.WEIGHT") == cfg.MODEL.FALLBACK_WEIGHT != "":
            changes.pop("MODEL.WEIGHT", None)
        if changes and self.is_finished and self.is_concluded():
            # The folder's config also has the values that the data decided.
            saved = self._saved_settings()
            changes = {k: pair for k, pair in changes.items() if saved.get(k, pair[0]) != pair[1]}
        return changes

    def _saved_settings(self) -> dict[str, Any]:
        if not (path := self.folder / "config.yml").is_file():
            return {}
        return flatten(stored_config({s.key: s.written for s in read_settings(path)}))

    def is_lengthened(self, cfg: Config) -> bool:
        """Whether `cfg` gives a finished run further steps."""
        changes, solver = self.changes(cfg), cfg.SOLVER
        raised = [key for key in _LENGTHS if key in changes and changes[key][1] > changes[key][0]]
        if "SOLVER.MAX_MINUTES" in changes and not solver.MAX_MINUTES:
            raised.append("SOLVER.MAX_MINUTES")
        if solver.MAX_EPOCHS:
            return "SOLVER.MAX_EPOCHS" in raised or bool(
                "SOLVER.MAX_MINUTES" in raised or changes.keys() & _STOPS
            )
        has_stopped_early = self.iteration < self._last_step
        is_eased = bool(changes.keys() & _STOPS if has_stopped_early else raised)
        return is_eased and self.iteration < solver.MAX_ITER

    def remedy(self) -> str:
        """How to lengthen the finished run."""
        if self.checkpoint["trainer"]["status"] == "target_reached":
            return "raise its targets"
        if self.iteration < self._last_step < float("inf"):
            return "set SOLVER.PATIENCE 0"
        limit = _LENGTHS[bool(self.settings["SOLVER.MAX_EPOCHS"])]
        is_cut = self.settings["SOLVER.MAX_MINUTES"] and self.iteration < self.settings[_LENGTHS[0]]
        return f"raise {'SOLVER.MAX_MINUTES' if is_cut else limit}"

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


def listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    shown = [f"{key} {old!r} -> {new!r}" for key, (old, new) in changes.items()]
    return "; ".join(shown[:8]) + "; ..." * (len(shown) > 8)
