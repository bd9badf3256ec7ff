"""Save and load a model together with what is needed to go on training it."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ADOPTED, ORIGINAL_PASTING
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.model_info import STORED_TYPES, ModelInfo, info_of, set_info
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.fast_path import FastPath
from maskrcnn_benchmark.utils.spelling import select
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.changes import change_line, changed_settings, refuse_unresumable
from maskrcnn_benchmark.weights.class_rows import SavedRows
from maskrcnn_benchmark.weights.matching import Report, layers, load_tensors
from maskrcnn_benchmark.weights.migrations import ASSUMED_KEYS, FORMAT_VERSION
from maskrcnn_benchmark.weights.optimizer_state import optimizer_state, restore_optimizer
from maskrcnn_benchmark.weights.run_folder import RunFolder, file_of
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import Checkpoint, write_checkpoint
from maskrcnn_benchmark.weights.widening import band_shares, unfit_refiners

_OWN_KEYS = (
    "model",
    "optimizer",
    "scheduler",
    "format_version",
    "config",
    "conventions",
    "origin",
    "own_settings",
    "releases",
    "needs_clipping",
    ASSUMED_KEYS,
    *STORED_TYPES,
)
"""The entries that `restore` uses itself, and does not hand back."""
_PROGRESS_KEYS = (
    "iteration",
    "trainer",
    "changes",
    "commands",
    "origins",
    "requested",
    "kept_classes",
    "fresh_tensors",
)
"""The entries that say how far a run has come. A new run from its weights does not get them."""


class Scheduler(Protocol):
    """What a checkpointer needs of a learning-rate scheduler."""

    def state_dict(self) -> Checkpoint: ...

    def load_state_dict(self, state_dict: Checkpoint, /) -> object: ...


class Checkpointer(FastPath):
    """Saves and loads a model, with its optimizer and scheduler if they are given.

    Checkpoints go to `save_dir`. Unless `save_to_disk` says otherwise, only rank 0 writes them.
    """

    fast_path = True
    cfg: Config | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Scheduler | None = None,
        save_dir: str | os.PathLike[str] = "",
        save_to_disk: bool | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.save_dir = os.fspath(save_dir)
        self.save_to_disk = is_main_process() if save_to_disk is None else save_to_disk
        self.logger = logger or logging.getLogger(__name__)
        self.source = ""
        """The path or name of the weights that were loaded last."""
        self.report = Report()
        """Which of their tensors were loaded, and which were not."""
        self.class_rows: SavedRows | None = None
        """The class layers of a new run's starting weights, until the data's classes are known."""

    @property
    def folder(self) -> RunFolder:
        """The files in `save_dir`."""
        return RunFolder(self.save_dir)

    def contents(self, **extras: object) -> Checkpoint:
        """The checkpoint that would be saved now, with `extras`. Its tensors are not copies."""
        model = unwrap(self.model)
        data = {"format_version": FORMAT_VERSION, "model": model.state_dict()}
        if self.optimizer is not None:
            data["optimizer"] = optimizer_state(self.optimizer, model)
            data["needs_clipping"] = getattr(model, "needs_clipping", False)
        if self.scheduler is not None:
            data["scheduler"] = self.scheduler.state_dict()
        if self.cfg is not None:
            data["config"] = flatten(self.cfg)
        for key in ("conventions", "releases"):
            if getattr(model, key, None):
                data[key] = getattr(model, key)
        # Further training outdates the thresholds, so they are saved only as one of the extras.
        info = replace(info_of(model), thresholds=())
        data |= {key: value for key, value in info.to_dict().items() if value}
        return data | extras

    def save(self, name: str, **kwargs: object) -> None:
        """Write `<save_dir>/<name>.pth`, with `kwargs` as further entries."""
        if self.save_dir and self.save_to_disk:
            self.write(name, self.contents(**kwargs))

    def write(self, name: str, contents: Checkpoint, resumable: bool = True) -> None:
        """Write `contents` as `<save_dir>/<name>.pth`. If `resumable`, the run resumes from it."""
        path = os.path.join(self.save_dir, run_files.checkpoint_file(name))
        self.logger.info("Saving checkpoint to %s", path)
        os.makedirs(self.save_dir, exist_ok=True)
        write_checkpoint(Path(path), contents)
        if resumable:
            self.tag_last_checkpoint(path)

    def load(self, f: str | os.PathLike[str] | None = None, use_latest: bool = True) -> Checkpoint:
        """Load the folder's last checkpoint if there is one and `use_latest`, and otherwise `f`.

        With an optimizer, the folder's checkpoint resumes the run, while `f` only starts a new
        one from its weights; `use_latest=False` resumes from `f`. Returns the unused entries.
        """
        if use_latest and self.has_checkpoint():
            latest = self.get_checkpoint_file()
            source, checkpoint = self.folder.read_latest(self.cfg, latest, self.logger)
            return self.restore(source, checkpoint, resume=True)
        source = file_of(os.fspath(f or ""))
        checkpoint = read_source(source, self.cfg) if f else {}
        return self.restore(source, checkpoint, resume=not use_latest)

    def restore(self, source: str, checkpoint: Checkpoint, resume: bool) -> Checkpoint:
        """Load a checkpoint that was read from `source`, and return the entries left unused.

        If there is an optimizer, `resume` chooses between going on with the checkpoint's run and
        starting a new one from its weights. An empty `source` loads nothing.
        """
        self.source = source
        if not source:
            self.logger.info("No checkpoint or starting weights: all weights are fresh")
            return {}
        training = self.optimizer is not None
        resuming = training and resume
        starting = training and not resuming
        if resuming and "origin" in checkpoint:
            raise InputError(
                f"{source} is a checkpoint of {checkpoint['origin']}, whose run cannot be resumed "
                "and would be overwritten. Set another OUTPUT_DIR, and give it as MODEL.WEIGHT."
            )
        if resuming:
            step = checkpoint.get("iteration", 0)
            self.logger.info("Resuming after step %d from %s", step, self.source)
        elif starting:
            self.logger.info("Starting a new run from the weights of %s", self.source)
        else:
            self.logger.info("Loading weights from %s", self.source)

        self._load_model(checkpoint, starting)
        if resuming:
            self._refuse_other_model()
            self._restore_solver(checkpoint)
            self._warn_of_changed_settings(checkpoint)
        used = _OWN_KEYS + _PROGRESS_KEYS if starting else _OWN_KEYS
        return {key: value for key, value in checkpoint.items() if key not in used}

    def _warn_of_changed_settings(self, checkpoint: Checkpoint) -> None:
        """Log the settings that differ from the checkpoint's, and refuse those that must not."""
        if self.cfg is None:
            return
        changes = changed_settings(checkpoint, self.cfg)
        refuse_unresumable(changes, self.cfg, self.source)
        lines = [
            change_line(key, change)
            for key, change in changes.items()
            if key not in ("OUTPUT_DIR", "PATHS_CATALOG")
        ]
        if lines:
            self.logger.warning("Settings changed since the checkpoint:\n  %s", "\n  ".join(lines))

    def _load_model(self, checkpoint: Checkpoint, starting: bool) -> None:
        """Give the model the checkpoint's tensors, its conventions and its ModelInfo.

        `starting` says that a new run starts from these weights, perhaps with other classes.
        """
        model = unwrap(self.model)
        if starting and self.cfg and self.cfg.MODEL.SKIP_WEIGHTS:
            skipped = select(model.state_dict(), self.cfg.MODEL.SKIP_WEIGHTS, "MODEL.SKIP_WEIGHTS")
        else:
            skipped = set()
        if starting:
            skipped = {*skipped, *unfit_refiners(model, checkpoint["model"])}
        if starting and "class_names" in checkpoint:
            wanted = {k: v for k, v in checkpoint["model"].items() if k not in skipped}
            self.class_rows = SavedRows(model, checkpoint["class_names"], wanted)
        self._refuse_renamed_layers(model, checkpoint)
        shares = band_shares(self.cfg, checkpoint) if starting and self.cfg else []
        self.report = load_tensors(
            model, checkpoint["model"], self.source, starting, skipped, shares
        )
        if not self.report.loaded:
            raise InputError(
                f"None of the tensors in {self.source} ({layers(self.report.skipped)}) belongs "
                "to this model. Use the config that these weights were trained with."
            )
        self.logger.info("%s", self.report)
        self._adopt_conventions(checkpoint)
        self._adopt_info(checkpoint, starting)
        # Runs from timm's weights cap their gradients. A new run from such a run's model does not.
        is_new_from_own = starting and "format_version" in checkpoint
        model.needs_clipping = not is_new_from_own and checkpoint.get("needs_clipping", False)

    def _adopt_conventions(self, checkpoint: Checkpoint) -> None:
        """Make the model compute as the weights expect, and log where the config said otherwise."""
        model = unwrap(self.model)
        conventions = dict(checkpoint.get("conventions", {}))
        if self.optimizer is not None:
            conventions.pop(ORIGINAL_PASTING, None)
        current = getattr(model, "conventions", {})
        overruled = []
        for key, value in conventions.items():
            if key not in current or current[key] == value:
                continue
            if key in ADOPTED:
                if current[key] != DEFAULTS[key]:  # Nobody chose a default, so it goes unsaid.
                    overruled.append(f"{key} {value} (not {current[key]})")
            else:
                self.logger.warning(
                    "The weights were trained with %s %s, but the config says %s, so their boxes "
                    "will be slightly off until they are fine-tuned",
                    key,
                    value,
                    current[key],
                )
        if overruled:
            self.logger.info(
                "The weights overrule the config, since they were trained with %s",
                ", ".join(overruled),
            )
        if current:
            model.adopt(conventions)

    def _adopt_info(self, checkpoint: Checkpoint, starting: bool) -> None:
        """Give the model what the checkpoint knows of it. A new run takes only the data record."""
        saved = ModelInfo.from_dict(checkpoint)
        if "config" in checkpoint:
            record = saved.data_record if "data_record" in checkpoint else {"is_partial": True}
            set_info(self.model, data_record=record)
        if saved.classes.names and not starting:
            set_info(self.model, classes=saved.classes)
        if saved.trained_scale and not starting:
            set_info(self.model, trained_scale=saved.trained_scale)

    def _refuse_renamed_layers(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        """Refuse weights saved with a release of a library that names layers otherwise."""
        for library, installed in getattr(model, "releases", {}).items():
            saved = checkpoint.get("releases", {}).get(library, installed)
            names = model.state_dict().keys()
            unknown = sorted(checkpoint["model"].keys() - names)
            if saved != installed and unknown and names - checkpoint["model"].keys():
                raise InputError(
                    f"{self.source} was saved with {library} {saved}, but {installed} is "
                    f"installed, which has other names for {layers(unknown)}. Install "
                    f"{library}=={saved}. With that, `maskrcnn export` can write a Hub folder, "
                    "which later releases read."
                )

    def _refuse_other_model(self) -> None:
        """Refuse to resume with a model that has other layers, which would overwrite the run's."""
        if different := self.report.skipped + self.report.fresh:
            raise InputError(
                f"{self.source} cannot be resumed, as it and the config's model differ in "
                f"{layers(different)}. Restore the settings, or give it as MODEL.WEIGHT with a "
                "new OUTPUT_DIR."
            )

    def _restore_solver(self, checkpoint: Checkpoint) -> None:
        """Give the optimizer and the scheduler their saved state."""
        assert self.optimizer is not None
        if "optimizer" in checkpoint:
            restore_optimizer(self.optimizer, self.model, checkpoint["optimizer"], self.source)
        if self.scheduler is not None and "scheduler" in checkpoint:
            self.scheduler.load_state_dict(checkpoint["scheduler"])
            # torch's schedulers restore their own state, and expect the rates to be restored.
            rates = self.scheduler.get_last_lr() if hasattr(self.scheduler, "get_last_lr") else ()
            for group, rate in zip(self.optimizer.param_groups, rates):
                group["lr"] = rate

    def has_checkpoint(self) -> bool:
        """Whether `save_dir` names a checkpoint to resume from."""
        return bool(self.get_checkpoint_file())

    def get_checkpoint_file(self) -> str:
        """The path of the checkpoint to resume from, or "" if there is none."""
        return self.folder.latest_checkpoint()

    def tag_last_checkpoint(self, last_filename: str) -> None:
        """Record that the run resumes from this file."""
        self.folder.mark_latest(last_filename)


class DetectronCheckpointer(Checkpointer):
    """A checkpointer that also stores the config, and finds `catalog://` names through it."""

    def __init__(
        self,
        cfg: Config,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Scheduler | None = None,
        save_dir: str | os.PathLike[str] = "",
        save_to_disk: bool | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        super().__init__(model, optimizer, scheduler, save_dir, save_to_disk, logger)
        self.cfg = cfg.clone()
