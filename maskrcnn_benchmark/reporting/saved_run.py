"""What the folder of a run or of a test holds, as far as it can be read. No code of it runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.data.catalog import build_dataset, dataset_names, with_final_test
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import PER_CLASS, Metrics
from maskrcnn_benchmark.reporting.history import TESTED, History, read_summary, saved_config
from maskrcnn_benchmark.reporting.outcome import has_start_won, role_of
from maskrcnn_benchmark.reporting.review import Review
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.input_paths import require_run_folder
from maskrcnn_benchmark.weights.migrations import migrate_metrics
from maskrcnn_benchmark.weights.run_folder import RunFolder, Summary


@dataclass
class ScoredSet:
    """One test set's scores, as a report shows them."""

    name: str
    metrics: Metrics
    origin: str
    """Which weights were scored."""
    files: str = ""
    """The subfolder of its result files, if they are not those of the last evaluation."""
    review: Review | None = None
    notes: list[str] = field(default_factory=list)

    def headline(self) -> Metrics:
        """The overall scores by task and metric, without those of single classes."""
        return {
            task: {
                name: value
                for name, value in migrate_metrics(values).items()
                if not name.startswith(PER_CLASS)
            }
            for task, values in self.metrics.items()
        }

    def by_class(self) -> dict[str, dict[str, float]]:
        """Each class's AP by task, the weakest class first."""
        classes: dict[str, dict[str, float]] = {}
        for task, values in self.metrics.items():
            for name, value in values.items():
                if name.startswith(PER_CLASS) and value is not None:
                    classes.setdefault(name.removeprefix(PER_CLASS), {})[task] = value
        return dict(sorted(classes.items(), key=lambda item: list(item[1].values())[-1]))


class SavedRun:
    """The summary, curves, scores and config in the folder of a run or of a test.

    Keys that name code, such as IMPORTS, count only as `overrides`.
    """

    def __init__(self, folder: str | Path, overrides: Sequence[object] = ()) -> None:
        """Read the run's metric history, its summary and its list of scored sets."""
        self.folder = Path(folder).expanduser()
        self.overrides = overrides
        self.files = RunFolder(self.folder)
        require_run_folder(self.folder)
        default_config().overridden(overrides)  # Their faults are errors, not notes.
        self.history = History(self.folder)
        self.steps = self.history.last_step() or 0
        self.summary: Summary = {}
        """Empty if the run is unfinished."""
        self.notes: list[str] = []
        """Notes on which parts are missing, and why."""
        if self.files.summary.exists():
            with optional("The summary is", self.notes):
                self.summary = _summary(self.folder, self.history)
                self.steps = self.summary.get("iteration", self.steps)
        self.is_test = self.summary.get("status") == TESTED
        self.sets = _scored_sets(self.folder, self.summary, self.history)

    @cached_property
    def cfg(self) -> Config:
        """The run's saved config with the overrides. A folder without one is an InputError."""
        cfg = saved_config(self.folder, self.overrides)
        if cfg is None:
            raise InputError(f"There is no {self.files.config}.")
        return cfg

    @cached_property
    def record(self) -> DataRecord:
        """The record of the data that the run trained and was scored on."""
        return DataRecord.read(self.folder)

    def test_set(self, scored: ScoredSet) -> TableDataset:
        """The data set that was scored. If it has changed since, that is an InputError."""
        cfg = with_final_test(self.cfg)
        entries = dict(zip(dataset_names(cfg, False), cfg.DATASETS.TEST, strict=True))
        if scored.name not in entries:
            raise InputError(f"No entry of DATASETS.TEST has the name {scored.name}.")
        dataset = table_dataset(self.cfg, entries[scored.name], False, self.record)
        if self.record.scored.get(scored.name) not in (None, self.record.listing(dataset)):
            raise InputError(
                "The images or labels have changed since they were scored. Run `maskrcnn "
                "test` to score them as they are now."
            )
        return dataset

    def cut_images(self, scored: ScoredSet) -> list[str]:
        """The names of the images in which a limit of the model may have cut the detections."""
        path = self.result_folder(scored) / run_files.CUT_IMAGES
        return msgspec.json.decode(path.read_bytes(), type=list[str]) if path.is_file() else []

    def result_folder(self, scored: ScoredSet) -> Path:
        """The folder with the detections that these scores were computed from."""
        return self.files.results(scored.name) / scored.files


def table_dataset(cfg: Config, entry: str, is_train: bool, record: DataRecord) -> TableDataset:
    """Build the data set of a DATASETS entry. One without an annotation table is an InputError."""
    dataset = build_dataset(cfg, entry, is_train, record=record)
    if not isinstance(dataset, TableDataset) or (is_train and not is_read_as_table(dataset)):
        raise InputError(f"{entry} is a data set of your own kind, {type(dataset).__name__}.")
    return dataset


class _Change(msgspec.Struct):
    """A setting that changed when the run was resumed at `iteration`."""

    iteration: int
    key: str
    old: object
    new: object


class _Diagnosis(msgspec.Struct):
    """The sign that a run learned nothing, and its likely causes."""

    symptom: str
    causes: list[str]


class _Summary(msgspec.Struct):
    """The fields of `summary.json` that the page computes with."""

    iteration: int = 0
    logged_step: int | None = None
    images_per_second: float | None = None
    seconds: dict[str, float] = {}
    results: dict[str, dict[str, dict[str, float | None]]] = {}
    best: dict[str, dict[str, dict[str, float | None]]] = {}
    best_iteration: int | None = None
    chosen_by: str | None = None
    learned_nothing: _Diagnosis | None = None
    trained_images: dict[str, int] = {}
    changes: list[_Change] = []


@contextmanager
def optional(subject: str, notes: list[str]) -> Iterator[None]:
    """A block that makes an optional part of a page. Bad input ends it, and adds to `notes`.

    `subject` starts the note, as in "The summary is".
    """
    try:
        yield
    except (InputError, OSError, msgspec.DecodeError) as error:
        notes.append(f"{subject} left out. {error}")


def _summary(folder: Path, history: History) -> Summary:
    """The summary's fields, or none if the run has been resumed since it was written."""
    summary = read_summary(folder)
    known = msgspec.convert(summary, _Summary)
    last_step = history.last_step() or 0
    if known.logged_step is not None:
        return summary if last_step <= known.logged_step else {}
    # A run that went back to the step that ended it has later losses, but no later scores.
    scored = [history.last_step(f"{name}/") or 0 for name in history.latest_scores()]
    went_back = max(scored, default=None) == known.iteration
    return summary if last_step <= known.iteration or went_back else {}


def _scored_sets(folder: Path, summary: Summary, history: History) -> list[ScoredSet]:
    """Each test set's scores: the best model's, or else the last's, or those of `maskrcnn test`."""
    sets = {}
    best = RunFolder(folder).best_checkpoint
    last = history.latest_scores() | summary.get("results", {})
    only_best = {
        name: scores for name, scores in summary.get("best", {}).items() if name not in last
    }
    for name, metrics in (last | only_best).items():
        step = history.last_step(f"{name}/") or summary.get("iteration", 0)
        sets[name] = ScoredSet(name, metrics, f"Of the model after step {step:,}.")
        if summary.get("status") == TESTED:
            sets[name].origin = f"Of {summary.get('model')}."
        elif name in summary.get("best", {}) and best.exists():
            origin = f"Of the best model, after step {summary.get('best_iteration') or 0:,}."
            if has_start_won(summary):
                origin = "Of the starting weights, which training did not improve on."
            origin += f" {role_of(name, summary)}".rstrip()
            sets[name] = ScoredSet(name, summary["best"][name], origin, run_files.BEST_RESULTS)
        elif best.exists():
            sets[name].notes.append(f"The folder's model is {best.name}, which may score higher.")
        if count := summary.get("trained_images", {}).get(name):
            sets[name].notes.append(
                f"{count:,} of these images were trained on, so the scores are too high."
            )
    if summary.get("status") == TESTED:
        return list(sets.values())
    for path in RunFolder(folder).test_results():
        name = path.parent.name
        tested = _read_test(path)
        if not tested:
            continue
        if tested.logged_step is not None:
            is_latest = tested.logged_step >= (history.last_step() or 0)
        else:  # The scores of a run that is under way are newer than any test's.
            is_latest = name not in sets or bool(summary)
        has_best_scores = "best" in summary and name in sets
        if is_latest and not has_best_scores:
            sets[name] = ScoredSet(name, tested.results, f"Of {tested.weights}, by maskrcnn test.")
    return list(sets.values())


class _Tested(msgspec.Struct):
    """The `results.json` that `maskrcnn test` leaves with a data set's result files."""

    weights: str
    results: Metrics
    logged_step: int | None = None


def _read_test(path: Path) -> _Tested | None:
    """The scores that `maskrcnn test` left in this file, or None if it is damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Tested)
    except msgspec.DecodeError:
        return None
