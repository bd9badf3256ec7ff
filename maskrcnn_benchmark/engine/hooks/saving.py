"""Checkpoints during a run."""

import copy
import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from os import PathLike
from pathlib import Path

import msgspec
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves

from maskrcnn_benchmark.data.record import DataRecord, record_of
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.plain import StateDict
from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.evaluation.results import main_score
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.devices import mark_queue
from maskrcnn_benchmark.utils.fast_path import has_fast_path
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.run_files import BEST, FINAL, iteration_of, numbered
from maskrcnn_benchmark.utils.threads import in_thread
from maskrcnn_benchmark.weights.checkpointer import Checkpointer
from maskrcnn_benchmark.weights.run_folder import RunFolder

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_PLAIN = (type(None), bool, int, float, str, bytes, set, Counter, torch.Size, torch.dtype)


def snapshot(contents: StateDict) -> StateDict:
    """A deep copy with all tensors on the CPU, which later steps leave alone. Ties are kept."""
    return start_snapshot(contents)()


def start_snapshot(contents: StateDict) -> Callable[[], StateDict]:
    """Start a `snapshot`, and return a function that waits for it and gives it, in any thread.

    A GPU copies to pinned memory in the order of its work, so no later step shows in the copy.
    """
    copies: dict[tuple[object, ...], torch.Tensor] = {}
    memo = {}
    devices = set()
    for tensor in filter(torch.is_tensor, tree_leaves(contents)):
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if place not in copies:
            copies[place] = tensor.detach().to("cpu", copy=True, non_blocking=tensor.is_cuda)
            devices.add(tensor.device)
        memo[id(tensor)] = copies[place]
    waits = [mark_queue(device) for device in devices]
    copied = copy.deepcopy(contents, memo)

    def finish() -> StateDict:
        for wait in waits:
            wait()
        return copied

    return finish


class Saver(Hook):
    """Saves a checkpoint every `period` steps, if positive, before each evaluation, and at the end.

    `arguments` are the script's own entries; their `iteration` is kept up to date. The last `keep`
    numbered files stay, or all if it is 0. A file that was written only because an evaluation might
    fail is a *spare*, and is deleted later.
    """

    state_key = "Saver"

    def __init__(
        self, checkpointer: Checkpointer, period: int, arguments: StateDict, on: bool, keep: int = 0
    ) -> None:
        self.checkpointer = checkpointer
        self.period = period
        self.arguments = arguments
        self.on = on and checkpointer is not None  # A script may give `do_train` none.
        self.keep = keep
        self._is_spare: dict[str, bool] = {}
        """The numbered files that this run wrote, oldest first. It deletes no others."""
        self._writing: Future[None] | None = None

    def before_train(self, trainer: Trainer) -> None:
        """Refuse at once any state that a checkpoint could not hold."""
        self._saved_iteration = trainer.iteration
        if self.on:
            _checked_for_saving(trainer.state_dict())

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Write a numbered checkpoint every `period` steps."""
        self.arguments["iteration"] = record.iteration
        if self.period > 0 and record.iteration % self.period == 0:
            trainer.finish_pending()
            if trainer.iteration == record.iteration:  # Else late scores took the run back.
                self._save(trainer, numbered(record.iteration))

    def before_evaluation(self, trainer: Trainer) -> None:
        """Write a spare checkpoint if this step has none, in case the evaluation fails."""
        if self._saved_iteration != trainer.iteration:
            self._save(trainer, numbered(trainer.iteration), spare=True)

    def after_train(self, trainer: Trainer) -> None:
        """Write the final checkpoint, or a numbered one if the run was interrupted."""
        stopped = trainer.status == "interrupted"
        self._save(trainer, numbered(trainer.iteration) if stopped else FINAL, last=True)

    def _save(self, trainer: Trainer, name: str, spare: bool = False, last: bool = False) -> None:
        """Save the run as it stands under `name`. `last` says that the run ends with this file."""
        if not self.on:
            return
        started = time.perf_counter()
        self._saved_iteration = trainer.iteration
        _check_weights_are_finite(trainer)
        self.close()
        if name != FINAL:
            self._is_spare[name] = spare and self._is_spare.get(name, True)
        self.arguments["iteration"] = trainer.iteration
        with trainer.published():
            state = _checked_for_saving(trainer.state_dict())
            self._store(name, self.arguments | {"trainer": state}, last)
        trainer.checkpoint_seconds += time.perf_counter() - started

    def _store(self, name: str, entries: StateDict, last: bool) -> None:
        """Write a checkpoint with these further entries, from a thread unless it is the `last`."""
        if not has_fast_path(self.checkpointer):  # A script's own class may save in its own way.
            self.checkpointer.save(name, **entries)
            if isinstance(self.checkpointer, Checkpointer) and self.checkpointer.save_to_disk:
                self._prune(name)
        elif self.checkpointer.save_dir and self.checkpointer.save_to_disk:
            contents = self.checkpointer.contents(**entries)
            if last:
                self._write(name, contents, _raise_training_error)
            else:
                copied = start_snapshot(contents)
                self._writing = in_thread(lambda: self._write(name, copied(), logger.warning))

    def _write(self, name: str, contents: StateDict, complain: Callable[[str], None]) -> None:
        """Write the file and delete outdated ones. If writing fails, `complain` gets a message."""
        try:
            self.checkpointer.write(name, contents)
        except OSError as error:
            self._is_spare.pop(name, None)
            complain(_write_failure(self.checkpointer.save_dir, name, error))
            return
        self._prune(name)

    def _prune(self, newest: str) -> None:
        """Delete the checkpoints that are outdated now that `newest` is written."""
        for old in self._outdated(newest):
            RunFolder(self.checkpointer.save_dir).checkpoint(old).unlink(missing_ok=True)
            del self._is_spare[old]

    def _outdated(self, newest: str) -> Sequence[str]:
        """The names of the checkpoints to delete: old spares, and regular ones beyond `keep`.

        Until the run ends, the file before the newest stays, in case that one gets damaged.
        """
        recent = [] if newest == FINAL else list(self._is_spare)[-2:]
        regular = [name for name, spare in self._is_spare.items() if not spare]
        spares = [name for name, spare in self._is_spare.items() if spare and name not in recent]
        return spares + (regular[: -self.keep] if self.keep else [])

    def close(self) -> None:
        """Wait for the checkpoint that is being written, if any."""
        writing = self._writing
        self._writing = None
        if writing is not None:
            writing.result()

    def state_dict(self) -> StateDict:
        """Which numbered checkpoints are spares, written only because of an evaluation."""
        return {"is_spare": self._is_spare.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        """Wait for any write, then restore the list of numbered checkpoints that this run wrote."""
        self.close()
        # These files get deleted, and the checkpoint may be a stranger's.
        self._is_spare = {
            name: spare
            for name, spare in state["is_spare"].items()
            if iteration_of(name) is not None
        }


class BestKeeper(Hook):
    """Saves the weights with the highest main score so far as the best model. A later tie wins.

    That file holds its scores. Each test set's result files are copied to `best/` in its folder.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        folders: Sequence[str | PathLike[str] | None] = (),
        by_mean: bool = False,
    ) -> None:
        self.by_mean = by_mean
        self.checkpointer = checkpointer
        self.scores: dict[str, float] = {}
        """The best score so far, under its metric's name."""
        self.folders = [Path(folder) for folder in folders if folder]
        self._candidate: Callable[[], StateDict] = dict

    def before_train(self, trainer: Trainer) -> None:
        """When resuming, take over the best score, unless the test data has changed."""
        best = RunFolder(self.checkpointer.save_dir).read_best() if trainer.iteration else {}
        scored_on = DataRecord.stored(best.get("data_record"))
        if not scored_on.differs(record_of(trainer.model), "testing"):
            self.scores = best.get("score", {})

    def before_evaluation(self, trainer: Trainer) -> None:
        """Copy the weights that are about to be scored, since training may go on meanwhile."""
        with trainer.published():
            contents = self.checkpointer.contents(iteration=trainer.iteration)
            solver = "optimizer", "scheduler"
            kept = {key: value for key, value in contents.items() if key not in solver}
            self._candidate = start_snapshot(kept)

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """Save the copied weights as the best, unless an earlier score was higher."""
        name, value = main_score(evaluation.results, trainer.ranking, self.by_mean)
        contents = self._candidate()
        self._candidate = dict
        if 0 <= value < self.scores.get(name, -1):
            return
        results = msgspec.to_builtins(evaluation.results, enc_hook=float)
        try:
            for folder in self.folders:
                _copy_results(folder)
            contents |= {"score": {name: value}, "results": results}
            self.checkpointer.write(BEST, contents, resumable=False)
            self.scores = {name: value}
        except OSError as error:
            logger.warning("%s", _write_failure(self.checkpointer.save_dir, BEST, error))


def _copy_results(folder: Path) -> None:
    """Keep a test set's latest result files as those of the best model."""
    best = folder / run_files.BEST_RESULTS
    for name in run_files.DETECTION_FILES:
        if (folder / name).is_file():
            best.mkdir(exist_ok=True)
            with (folder / name).open("rb") as source, atomic_write(best / name) as file:
                shutil.copyfileobj(source, file)
        else:
            (best / name).unlink(missing_ok=True)


def _write_failure(folder: str, name: str, error: OSError) -> str:
    """The message for a checkpoint that could not be written."""
    return (
        f"Cannot write {RunFolder(folder).checkpoint(name)}: {error.strerror}. Earlier "
        "checkpoints are intact. Free some space, or set SOLVER.KEEP_CHECKPOINTS."
    )


def _raise_training_error(message: str) -> None:
    raise TrainingError(message)


def _checked_for_saving(state: StateDict) -> StateDict:
    """Return the trainer's `state`, or raise if it holds more than tensors and plain values.

    Users' hooks and steps add to it, and a checkpoint with their objects could not be read.
    """
    for path, value in tree_flatten_with_path(state)[0]:
        if not isinstance(value, torch.Tensor) and type(value) not in _PLAIN:
            raise TrainingError(
                f"A checkpoint cannot hold the {type(value).__name__} at {keystr(path)}. "
                "Let state_dict give tensors, numbers and text, in lists and dictionaries."
            )
    return state


def _check_weights_are_finite(trainer: Trainer) -> None:
    """Raise if a weight is NaN or infinite. No loss has shown the last update's effect yet."""
    weights = [p for p in trainer.step.parameters if p.numel()]  # An empty one has no maximum.
    if not torch.nn.utils.get_total_norm(weights, torch.inf).isfinite():
        raise TrainingError(
            f"After step {trainer.iteration}, the weights are not finite, and were not saved. "
            "Lower SOLVER.BASE_LR or set SOLVER.CLIP_GRAD_NORM."
        )
