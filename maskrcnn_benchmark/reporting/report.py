"""Gather a run folder's files, and its data if that is still there, into `report.html`.

The page needs no script, no other file and no network.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import numpy as np

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.catalog import build_dataset, dataset_names
from maskrcnn_benchmark.data.checks.overview import DataCheck, check_data
from maskrcnn_benchmark.data.checks.validation import Budget
from maskrcnn_benchmark.data.datasets import CityScapesDataset, PascalVOCDataset, TableDataset
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import PER_CLASS, Metrics, renamed
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.reporting import charts
from maskrcnn_benchmark.reporting.history import TESTED, History, read_summary, saved_config
from maskrcnn_benchmark.reporting.pictures import data_uri, sample_picture
from maskrcnn_benchmark.reporting.review import Review, review
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils.files import atomic_write

logger = logging.getLogger("maskrcnn_benchmark")

_CHECK_BUDGET = Budget(500, 30e6)
_RECORDS = "metrics.jsonl", "summary.json"
_SAMPLES = 8


@dataclass
class ScoredSet:
    name: str
    metrics: Metrics
    origin: str
    """Which weights were scored."""
    files: str = ""
    """The subfolder of its result files, if they are not those of the last evaluation."""
    review: Review | None = None
    notes: list[str] = field(default_factory=list)

    def headline(self) -> Metrics:
        return {
            task: {n: value for n, value in renamed(values).items() if not n.startswith(PER_CLASS)}
            for task, values in self.metrics.items()
        }

    def by_class(self) -> dict[str, dict[str, float]]:
        """Class -> task -> AP, the weakest class first."""
        classes: dict[str, dict[str, float]] = {}
        for task, values in self.metrics.items():
            for name, value in values.items():
                if name.startswith(PER_CLASS) and value is not None:
                    classes.setdefault(name.removeprefix(PER_CLASS), {})[task] = value
        return dict(sorted(classes.items(), key=lambda item: list(item[1].values())[-1]))


@dataclass
class Page:
    """The content of the report. Empty parts are left out."""

    title: str
    summary: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    curves: list[charts.Chart] = field(default_factory=list)
    sets: list[ScoredSet] = field(default_factory=list)
    samples: list[tuple[str, str]] = field(default_factory=list)
    """The file name and data URI of each sample picture."""
    check: DataCheck | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Notes on which parts are missing, and why."""

    def write(self, path: Path) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(score=_score, duration=_duration, number="{:,}".format)
        template = environment.get_template("report.html")
        text = template.render(page=self, frame=charts, version=__version__)
        with atomic_write(path) as file:
            file.write(text.encode(errors="replace"))  # A file's name need not be Unicode.


def _score(value: float | None) -> str:
    return "\N{EN DASH}" if value is None or value < 0 else f"{value:.3f}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class _Change(msgspec.Struct):
    iteration: int
    key: str
    old: Any
    new: Any


class _Summary(msgspec.Struct):
    """The fields of `summary.json` that the page computes with."""

    iteration: int = 0
    images_per_second: float | None = None
    seconds: dict[str, float] = {}
    results: dict[str, dict[str, dict[str, float | None]]] = {}
    best: dict[str, dict[str, dict[str, float | None]]] = {}
    best_iteration: int | None = None
    trained_images: dict[str, int] = {}
    changes: list[_Change] = []


def write_report(folder: str | Path, overrides: Sequence[Any] = ()) -> Path:
    """Write `folder/report.html` with the sections that can be made, and return its path.

    Nothing in the folder is unpickled or run. So keys that name code count only as `overrides`.
    """
    folder = Path(folder).expanduser()
    if not any((folder / name).is_file() for name in _RECORDS):
        raise InputError(
            f"{folder} has neither metrics.jsonl nor summary.json. Name the OUTPUT_DIR of a run."
        )
    default_config().merge_from_list(overrides)  # Their faults are errors, not notes.
    history = History(folder)
    page = Page(folder.resolve().name, steps=history.last_step() or 0, curves=history.charts())
    if (folder / "summary.json").exists():
        with _optional("The summary is", page.notes):
            page.summary = _summary(folder, page.steps)
            page.steps = page.summary.get("iteration", page.steps)
    page.sets = _scored_sets(folder, page.summary, history)
    if not page.sets:
        page.notes.append("This run has not been evaluated, so there are no scores.")
    with _optional("Everything about the data is", page.notes):
        if (cfg := saved_config(folder, overrides)) is None:
            raise InputError(f"There is no {folder / 'config.yml'}.")
        defaults = flatten(default_config())
        page.settings = {k: v for k, v in sorted(flatten(cfg).items()) if v != defaults.get(k)}
        if not describe(cfg).classifies:
            _add_data(page, folder, cfg, DataRecord.read(folder))
    page.write(folder / "report.html")
    return folder / "report.html"


def report_on_run(cfg: Config) -> None:
    """At the end of training, which no fault here may fail."""
    try:
        path = write_report(
            cfg.OUTPUT_DIR, [word for key in NAMES_CODE for word in (key, cfg[key])]
        )
        logger.info("The report is %s", path)
    except Exception as error:
        logger.warning("report.html was not written: %s: %s", type(error).__name__, error)


@contextmanager
def _optional(subject: str, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, msgspec.DecodeError) as error:
        notes.append(f"{subject} left out. {error}")


def _summary(folder: Path, last_step: int) -> dict[str, Any]:
    """Empty if the run has been resumed since it was written."""
    summary = read_summary(folder)
    known = msgspec.convert(summary, _Summary)
    if known.iteration >= last_step:
        return summary
    # A run that went back to its best step has later rows too, but wrote them before the summary.
    rows, summarised = ((folder / name).stat().st_mtime for name in _RECORDS)
    return {} if rows > summarised else summary


def _scored_sets(folder: Path, summary: dict[str, Any], history: History) -> list[ScoredSet]:
    """The scores of the best model, or else of the last, or those of `maskrcnn test`."""
    sets = {}
    for name, metrics in (history.latest_scores() | summary.get("results", {})).items():
        step = history.last_step(f"{name}/") or summary.get("iteration", 0)
        sets[name] = ScoredSet(name, metrics, f"Of the model after step {step:,}.")
        if summary.get("status") == TESTED:
            sets[name].origin = f"Of {summary.get('model')}."
        elif name in summary.get("best", {}) and (folder / "model_best.pth").exists():
            origin = f"Of the best model, after step {summary.get('best_iteration') or 0:,}."
            sets[name] = ScoredSet(name, summary["best"][name], origin, "best")
        elif (folder / "model_best.pth").exists():
            sets[name].notes.append("The folder's model is model_best.pth, which may score higher.")
        if count := summary.get("trained_images", {}).get(name):
            sets[name].notes.append(
                f"{count:,} of these images were trained on, so the scores are too high."
            )
    if summary.get("status") == TESTED:
        return list(sets.values())
    metrics_file = folder / "metrics.jsonl"
    trained = metrics_file.stat().st_mtime if metrics_file.is_file() else 0
    for path in sorted(folder.glob("inference/*/results.json")):
        is_own = "best" in summary and path.parent.name in sets
        if not is_own and path.stat().st_mtime >= trained and (tested := _tested_set(path)):
            sets[tested.name] = tested
    return list(sets.values())


class _Tested(msgspec.Struct):
    weights: str
    results: Metrics


def _tested_set(path: Path) -> ScoredSet | None:
    try:
        tested = msgspec.json.decode(path.read_bytes(), type=_Tested)
    except msgspec.DecodeError:
        return None
    return ScoredSet(path.parent.name, tested.results, f"Of {tested.weights}, by maskrcnn test.")


def _add_data(page: Page, folder: Path, cfg: Config, record: DataRecord) -> None:
    entries = dict(zip(dataset_names(cfg, False), cfg.DATASETS.TEST, strict=True))
    for scored in page.sets:
        if "bbox" in scored.metrics:
            with _optional("The analysis of errors is", scored.notes):
                if scored.name not in entries:
                    raise InputError(f"No entry of DATASETS.TEST has the name {scored.name}.")
                dataset = _table(cfg, entries[scored.name], False, record)
                if record.scored.get(scored.name) not in (None, record.listing(dataset)):
                    raise InputError(
                        "The images or labels have changed since they were scored. Run `maskrcnn "
                        "test` to score them as they are now."
                    )
                own_rules = isinstance(dataset, PascalVOCDataset | CityScapesDataset)
                tasks = [] if own_rules else list(scored.metrics)
                scored.review = review(
                    dataset, folder / "inference" / scored.name / scored.files, tasks
                )
    if cfg.DATASETS.TRAIN and page.summary.get("status") != TESTED:
        with _optional("Training samples are", page.notes):
            page.samples = _samples(cfg, record)
    if cfg.DATASETS.TRAIN or cfg.DATASETS.TEST:
        with _optional("The data check is", page.notes):
            page.check = check_data(cfg, _CHECK_BUDGET, record=record)


def _table(cfg: Config, entry: str, is_train: bool, record: DataRecord) -> TableDataset:
    dataset = build_dataset(cfg, entry, is_train, record=record)
    if not isinstance(dataset, TableDataset) or (is_train and not is_read_as_table(dataset)):
        raise InputError(f"{entry} is a data set of your own kind, {type(dataset).__name__}.")
    return dataset


def _samples(cfg: Config, record: DataRecord) -> list[tuple[str, str]]:
    """Of the first training set, through the training loader's own code."""
    dataset = _table(cfg, cfg.DATASETS.TRAIN[0], True, record)
    views = augmentation(cfg, True)
    source = TableBatches([dataset], views, InputFormat.of(cfg.INPUT), 0, workers=0, pin=False)
    chosen = np.random.default_rng(0).permutation(len(dataset))[:_SAMPLES].tolist()
    samples = []
    for images, targets, (index,) in source([(index, (index,))] for index in chosen):
        height, width = images.image_sizes[0]
        image = images.pixels[0, :height, :width].numpy()
        picture = sample_picture(image, targets[0], dataset.classes.names)
        samples.append((dataset.get_img_info(index)["file_name"], data_uri(picture)))
    return samples
