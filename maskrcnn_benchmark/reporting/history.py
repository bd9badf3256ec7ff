"""A run's record: its `config.yml`, its end in `summary.json`, its curves in `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.files import read_settings
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.evaluation.results import OWN_AP, Metrics
from maskrcnn_benchmark.reporting.charts import COLOURS, Chart, line_chart
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.weights.migrations import implied_settings, migrate_metrics
from maskrcnn_benchmark.weights.run_folder import RunFolder, Summary

_CURVES = (OWN_AP, "AP", "AP50", "AR@100", "AR@1000", "top1", "top5", "FP_per_image")
_NOT_LOSSES = ("loss", "lr", "step_seconds", "data_seconds")
TESTED = "tested"
"""The status in the summary that `maskrcnn test` writes."""
LOGGED_STEP = "logged_step"
"""In a summary and in `results.json`: the last step in `metrics.jsonl` when they were written."""


def write_summary(folder: str | Path, **fields: object) -> None:
    """Write `fields` as the folder's summary, atomically. A number that is not finite becomes null.

    It notes the last step in `metrics.jsonl`, so that rows which are added later show it to be old.
    """
    if step := History(Path(folder)).last_step():
        fields[LOGGED_STEP] = step
    content = msgspec.json.encode(fields, enc_hook=lambda array: array.tolist())
    Path(folder).mkdir(parents=True, exist_ok=True)
    with atomic_write(RunFolder(folder).summary) as file:
        file.write(msgspec.json.format(content) + b"\n")


def read_summary(folder: str | Path) -> Summary:
    """The fields that `write_summary` was given."""
    return RunFolder(folder).read_summary()


def saved_config(folder: Path, overrides: Sequence[object] = ()) -> Config | None:
    """The folder's `config.yml`, if it has one. Only `overrides` may name code."""
    path = RunFolder(folder).config
    if not path.is_file():
        return None
    written = {setting.key: setting.written for setting in read_settings(path)}
    parsed = flatten(Request(stored=written).settings.cfg)
    implied = implied_settings({key: parsed[key] for key in written if key in parsed})
    return Request(overrides=overrides, stored=written | implied).settings.cfg


class History:
    """The curves that the run in `folder` logged. A line that a crash cut short is skipped."""

    def __init__(self, folder: Path) -> None:
        """Read the run's metrics file into one series a metric, and skip damaged lines."""
        self.series: dict[str, list[tuple[float, float]]] = defaultdict(list)
        """The (step, value) points of each metric, by its name."""
        path = RunFolder(folder).metrics
        if not path.is_file():
            return
        for line in path.read_bytes().splitlines():
            try:
                row = msgspec.json.decode(line, type=dict[str, float | None])
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            step = row.pop("iteration", None) or 0
            for name, value in _with_current_names(row).items():
                if value is not None:
                    self.series[name].append((step, value))

    def last_step(self, prefix: str = "") -> int | None:
        """The last step of the series whose names start with `prefix`."""
        steps = [int(p[-1][0]) for name, p in self.series.items() if name.startswith(prefix)]
        return max(steps, default=None)

    def latest_scores(self) -> dict[str, Metrics]:
        """The last value of each score, by data set, task and metric."""
        results: dict[str, Metrics] = {}
        for name, points in self.series.items():
            if name.count("/") >= 2:
                dataset, task, metric = name.rsplit("/", 2)
                results.setdefault(dataset, {}).setdefault(task, {})[metric] = points[-1][1]
        return results

    def charts(self) -> list[Chart]:
        """Charts of the loss, its terms, each data set's scores and the learning rate."""
        totals = {}
        terms = {}
        for name, points in self.series.items():
            if name.rpartition("/")[2] == "loss":
                totals[name] = points
            elif "/" not in name and name not in _NOT_LOSSES:
                terms[name] = points
        charts = [line_chart("Loss", "step", totals), line_chart("Loss by term", "step", terms)]
        for dataset, tasks in self.latest_scores().items():
            curves = self._score_curves(dataset, tasks)
            charts.append(line_chart(f"Scores on {dataset}", "step", curves))
        charts.append(line_chart("Learning rate", "step", {"lr": self.series.get("lr", [])}))
        return [chart for chart in charts if chart]

    def _score_curves(self, dataset: str, tasks: Metrics) -> dict[str, list[tuple[float, float]]]:
        """The curves of each task's main metrics, or else of its first. Each needs a colour."""
        curves = {}
        for task, metrics in tasks.items():
            main = [metric for metric in metrics if metric in _CURVES]
            for metric in main or list(metrics)[:1]:
                points = self.series[f"{dataset}/{task}/{metric}"]
                curves[f"{task} {metric}"] = [point for point in points if point[1] >= 0]
        return dict(list(curves.items())[: len(COLOURS)])


def _with_current_names(row: dict[str, float | None]) -> dict[str, float | None]:
    """A row of metrics in which the names that earlier releases logged are today's."""
    tasks: dict[str, dict[str, float | None]] = defaultdict(dict)
    for name, value in row.items():
        task, slash, metric = name.rpartition("/")
        tasks[task + slash][metric] = value
    return {
        task + metric: value
        for task, metrics in tasks.items()
        for metric, value in migrate_metrics(metrics).items()
    }
