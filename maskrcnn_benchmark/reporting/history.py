"""A run's record: its `config.yml`, its end in `summary.json`, its curves in `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def write_summary(folder: str | Path, **fields: Any) -> None:
    """Replace the summary in one step. A number that is not finite becomes null.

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


def saved_config(folder: Path, overrides: Sequence[Any] = ()) -> Config | None:
    """The folder's `config.yml`, if it has one. Only `overrides` may name code."""
    if not (path := RunFolder(folder).config).is_file():
        return None
    written = {setting.key: setting.written for setting in read_settings(path)}
    parsed = flatten(Request(stored=written).settings.cfg)
    implied = implied_settings({key: parsed[key] for key in written if key in parsed})
    return Request(overrides=overrides, stored=written | implied).settings.cfg


class History:
    """The metrics in `folder`, if it has any. A line that a crash cut short is skipped."""

    def __init__(self, folder: Path) -> None:
        self.series: dict[str, list[tuple[float, float]]] = defaultdict(list)
        path = RunFolder(folder).metrics
        for line in path.read_bytes().splitlines() if path.is_file() else ():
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
        results: dict[str, Metrics] = {}
        for name, points in self.series.items():
            if name.count("/") >= 2:
                dataset, task, metric = name.rsplit("/", 2)
                results.setdefault(dataset, {}).setdefault(task, {})[metric] = points[-1][1]
        return results

    def charts(self) -> list[Chart]:
        series = self.series
        totals = {n: p for n, p in series.items() if n.rpartition("/")[2] == "loss"}
        terms = {n: p for n, p in series.items() if "/" not in n and n not in _NOT_LOSSES}
        charts = [line_chart("Loss", "step", totals), line_chart("Loss by term", "step", terms)]
        for dataset, tasks in self.latest_scores().items():
            curves = {
                f"{task} {metric}": [p for p in series[f"{dataset}/{task}/{metric}"] if p[1] >= 0]
                for task, metrics in tasks.items()
                for metric in [m for m in metrics if m in _CURVES] or list(metrics)[:1]
            }
            curves = dict(list(curves.items())[: len(COLOURS)])
            charts.append(line_chart(f"Scores on {dataset}", "step", curves))
        charts.append(line_chart("Learning rate", "step", {"lr": series.get("lr", [])}))
        return [chart for chart in charts if chart]


def _with_current_names(row: dict[str, float | None]) -> dict[str, float | None]:
    tasks: dict[str, dict[str, float | None]] = defaultdict(dict)
    for name, value in row.items():
        task, slash, metric = name.rpartition("/")
        tasks[task + slash][metric] = value
    return {
        task + m: value for task, own in tasks.items() for m, value in migrate_metrics(own).items()
    }
