"""The folder of a run or of a test: where its files are, and which checkpoint counts."""

import glob
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import comm, run_files
from maskrcnn_benchmark.utils.files import atomic_write, remove_unfinished
from maskrcnn_benchmark.utils.input_paths import require_model
from maskrcnn_benchmark.utils.miscellaneous import mkdir
from maskrcnn_benchmark.weights.importers.hub import hub_folder
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import Checkpoint, DamagedFileError, read_checkpoint

logger = logging.getLogger("maskrcnn_benchmark.trainer")

Summary = dict[str, Any]
"""The fields of a run's summary file."""


@dataclass(frozen=True)
class RunFolder:
    """The files of one run or test. Neither the folder nor any of its files has to exist.

    An empty `path`, as from an empty OUTPUT_DIR, stands for a run that keeps no files: it has no
    checkpoint, and needs no lock.
    """

    path: str | os.PathLike[str]

    @property
    def config(self) -> Path:
        return Path(self.path, run_files.CONFIG)

    @property
    def summary(self) -> Path:
        return Path(self.path, run_files.SUMMARY)

    @property
    def metrics(self) -> Path:
        return Path(self.path, run_files.METRICS)

    @property
    def log(self) -> Path:
        return Path(self.path, run_files.LOG)

    @property
    def labels(self) -> Path:
        """The file with the name of each category id."""
        return Path(self.path, run_files.LABELS)

    @property
    def data_record(self) -> Path:
        return Path(self.path, run_files.DATA_RECORD)

    @property
    def report(self) -> Path:
        return Path(self.path, run_files.REPORT)

    @property
    def label_errors(self) -> Path:
        return Path(self.path, run_files.LABEL_ERRORS)

    @property
    def last_checkpoint(self) -> Path:
        """The text file that names the checkpoint to resume from."""
        return Path(self.path, run_files.LAST_CHECKPOINT)

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoint(run_files.BEST)

    @property
    def final_checkpoint(self) -> Path:
        return self.checkpoint(run_files.FINAL)

    @property
    def inference(self) -> Path:
        """The folder that holds each test set's folder of result files."""
        return Path(self.path, run_files.INFERENCE)

    def checkpoint(self, name: str) -> Path:
        """The path of the checkpoint with this name, which has no suffix."""
        return Path(self.path, run_files.checkpoint_file(name))

    def numbered_checkpoint(self, iteration: int) -> Path:
        return self.checkpoint(run_files.numbered(iteration))

    def results(self, test_set: str, best: bool = False) -> Path:
        """The folder of a test set's result files: the last evaluation's, or the best model's."""
        folder = self.inference / test_set
        return folder / run_files.BEST_RESULTS if best else folder

    def detections(self, test_set: str, task: str, best: bool = False) -> Path:
        """The file with one task's detections on a test set, in COCO's form."""
        return self.results(test_set, best) / run_files.detections_file(task)

    def predictions(self, test_set: str) -> Path:
        """The file with the model's own outputs on a test set, one BoxList for each image."""
        return self.results(test_set) / run_files.PREDICTIONS

    def test_results(self) -> list[Path]:
        """The files of scores that `maskrcnn test` left here, one for each test set."""
        return sorted(self.inference.glob(f"*/{run_files.TEST_RESULTS}"))

    def has_checkpoint(self) -> bool:
        """Whether a run would resume in this folder."""
        return bool(self.latest_checkpoint())

    def latest_checkpoint(self) -> str:
        """The path of the checkpoint to resume from, or "" if there is none. It may be missing.

        A file of the recorded name in this folder wins over the recorded path, so folders can move.
        """
        if not self.path or not self.last_checkpoint.is_file():
            return ""
        recorded = self.last_checkpoint.read_text("utf-8-sig", "replace").strip("\0 \t\r\n")
        here = os.path.join(self.path, PureWindowsPath(recorded).name)
        # A copied folder still names the first one's file, which may have changed since.
        if os.path.isfile(here) or (recorded and self._checkpoints_before(here)):
            return here
        if recorded:
            return recorded
        found = self._checkpoints_before("")
        return str(found[0]) if found else ""

    def mark_latest(self, checkpoint: str | os.PathLike[str]) -> None:
        """Record that the run resumes from this checkpoint."""
        with atomic_write(self.last_checkpoint, "w") as file:
            file.write(os.fspath(checkpoint))

    def read_latest(
        self, cfg: Config | None, latest: str = "", log: logging.Logger = logger
    ) -> tuple[str, Checkpoint]:
        """The path and the contents of the newest checkpoint that is neither missing nor damaged.

        `cfg` serves to translate another project's checkpoint. `latest` is the file to try first,
        in place of the recorded one. A fallback to an older file is reported to `log`.
        """
        latest = latest or self.latest_checkpoint()
        faults: list[str] = []
        for path in (Path(latest), *self._checkpoints_before(latest)):
            if not os.path.isfile(path):
                faults.append(f"{path} is missing")
                continue
            try:
                checkpoint = read_source(str(path), cfg)
            except DamagedFileError:
                faults.append(f"{path} is damaged")
                continue
            if faults:
                log.warning("%s. Falling back to %s", "; ".join(faults), path)
            return str(path), checkpoint
        raise DamagedFileError(
            f"{'; '.join(faults)}, and there is no earlier checkpoint. Restore the file, or "
            f"delete {self.last_checkpoint} to start anew."
        )

    def read_best(self) -> Checkpoint:
        """The contents of the best checkpoint, which are empty if it is missing or damaged."""
        path = self.best_checkpoint
        try:
            return read_checkpoint(path) if path.is_file() else {}
        except DamagedFileError:
            logger.warning("%s is damaged, and the next evaluation will replace it", path)
            return {}

    def model_path(self) -> Path | None:
        """The file to predict with: the best model, or else the newest checkpoint."""
        candidates = [
            self.best_checkpoint,
            Path(self.path, Path(self.latest_checkpoint()).name),
            self.final_checkpoint,
            *self._checkpoints_before(""),
        ]
        return next((file for file in candidates if file.is_file()), None)

    def _checkpoints_before(self, newest: str) -> list[Path]:
        """The checkpoints to fall back on if `newest` is of no use, the likeliest first."""
        limit = run_files.iteration_of(Path(newest).stem)
        steps: dict[Path, int] = {}
        for file in Path(self.path).glob(run_files.ANY_CHECKPOINT):
            step = run_files.iteration_of(file.stem)
            if step is not None and step < (math.inf if limit is None else limit):
                steps[file] = step
        found = sorted(steps, key=steps.__getitem__, reverse=True)
        final = self.final_checkpoint
        if final.name != Path(newest).name and final.is_file():
            found.append(final)
        return found

    def read_summary(self) -> Summary:
        """The fields of the summary. A missing or damaged file is an InputError."""
        try:
            return msgspec.json.decode(self.summary.read_bytes(), type=Summary)
        except OSError as error:
            raise InputError(
                f"Cannot read {self.summary}: {error.strerror}. Name the OUTPUT_DIR of a run that "
                "has ended."
            ) from error
        except msgspec.DecodeError as error:
            raise InputError(
                f"{self.summary} is not a run's summary: {error}. Resume the run to write it again."
            ) from error

    def summary_if_sound(self) -> Summary:
        """The fields of the summary, or none if the file is missing or damaged."""
        try:
            return self.read_summary()
        except InputError:
            return {}

    def namesakes(self) -> list[Path]:
        """This folder, and then the folders `NAME-2`, `NAME-3` and so on that lie beside it."""
        folder = Path(self.path)
        numbers: dict[Path, int] = {}
        for other in folder.parent.glob(f"{glob.escape(folder.name)}-*"):
            suffix = other.name.removeprefix(f"{folder.name}-")
            if re.fullmatch(r"[1-9]\d{0,2}", suffix) and int(suffix) > 1:
                numbers[other] = int(suffix)
        return [folder, *sorted(numbers, key=numbers.__getitem__)]

    def mention_newer_run(self) -> None:
        """Warn if a later namesake of this folder holds a run, which the user may have meant."""
        later = RunFolder(os.path.abspath(self.path)).namesakes()[1:]
        runs = [folder for folder in later if RunFolder(folder).has_checkpoint()]
        if runs:
            newest = Path(os.path.normpath(self.path)).parent / runs[-1].name
            logger.warning("This uses %s. There is a newer run, %s", self.path, newest)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder against other processes' runs. All ranks must enter; claims may nest."""
        with ExitStack() as stack:
            is_taken = False
            if self.path and comm.is_main_process():
                mkdir(self.path)
                lock_file = Path(self.path, run_files.LOCK).resolve()
                lock = FileLock(lock_file, timeout=0, is_singleton=True)
                try:
                    stack.enter_context(lock)
                except Timeout:
                    is_taken = True
                if lock.lock_counter == 1:
                    remove_unfinished(Path(self.path))
            if comm.broadcast(is_taken):
                raise InputError(
                    f"Another process is training in {self.path}. Stop it, or choose another "
                    "OUTPUT_DIR."
                )
            yield

    def set_aside_earlier_run(self, starting_weights: str, saves: bool) -> None:
        """Before a new run starts, move what it would replace into a folder `earlier_run_N`.

        `saves` says whether the new run writes checkpoints. The files of a start that came to
        nothing are not kept. Without checkpoints, the files may be the user's own, and are copied.
        The file of `starting_weights` is copied too, since the run still needs it.
        """
        folder = Path(self.path)
        needed = Path(starting_weights).expanduser().resolve()
        checkpoints = sorted(folder.glob(run_files.ANY_CHECKPOINT)) if saves else []
        if checkpoints == [self.best_checkpoint] and needed != self.best_checkpoint.resolve():
            has_only_its_start = self._is_false_start() and self.read_best().get("iteration") == 0
            if has_only_its_start:
                checkpoints.pop().unlink()
        records = [folder / name for name in run_files.RECORDS if (folder / name).exists()]
        if not checkpoints:
            records = [path for path in records if path.is_file()]
            if not records or self._is_false_start():
                return
        names = (folder / f"earlier_run_{number}" for number in count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for file in (*checkpoints, *records):
            if file.resolve() == needed or not checkpoints:
                shutil.copy2(file, aside)
            else:
                file.rename(aside / file.name)
        what = "the checkpoints of another run" if checkpoints else "files that this run replaces"
        logger.warning("%s held %s, which are now in %s", self.path, what, aside)

    def _is_false_start(self) -> bool:
        """Whether a run began here, and was killed, failed or was interrupted."""
        if not self.data_record.exists():
            return False
        summary = self.summary_if_sound()
        return not summary or summary.get("status") in ("failed", "interrupted")


def weights_at(path: str | os.PathLike[str]) -> str:
    """The weights that a MODEL argument names. For a run's folder, that is its best model."""
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        require_model(path)
        return path
    if hub_folder(Path(path)):
        return path
    folder = RunFolder(path)
    folder.mention_newer_run()
    if file := folder.model_path():
        return str(file)
    raise InputError(
        f"There is no checkpoint in {path}, nor a config.json of transformers. Name the file, or "
        "a run's OUTPUT_DIR."
    )


def file_of(weights: str) -> str:
    """What to read for a value of MODEL.WEIGHT: that value, or the model in a run's folder."""
    if weights and os.path.isdir(os.path.expanduser(weights)):
        return weights_at(weights)
    return weights
