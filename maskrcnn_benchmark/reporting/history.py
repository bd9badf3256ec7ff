"""A run's curves and latest scores, from `metrics.jsonl`."""

from collections import defaultdict
from pathlib import Path

import msgspec

from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.reporting.charts import COLOURS, Chart, line_chart

_CURVES = ("AP", "AP50", "AR@100", "AR@1000", "top1", "top5")
_NOT_LOSSES = ("loss", "lr", "step_seconds", "data_seconds")


class History:
    """The metrics in `folder`, if it has any. A line that a crash cut short is skipped."""

    def __init__(self, folder: Path) -> None:
        self.series: dict[str, list[tuple[float, float]]] = defaultdict(list)
        path = folder / "metrics.jsonl"
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            try:
                row = msgspec.json.decode(line, type=dict[str, float | None])
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            step = row.pop("iteration", None) or 0
            for name, value in row.items():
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
                for metric in _drawn(list(metrics))
            }
            curves = dict(list(curves.items())[: len(COLOURS)])
            charts.append(line_chart(f"Scores on {dataset}", "step", curves))
        charts.append(line_chart("Learning rate", "step", {"lr": series.get("lr", [])}))
        return [chart for chart in charts if chart]


def _drawn(metrics: list[str]) -> list[str]:
    """The metrics that get a curve. VOC's AP and AP50 are only other names of its mAP."""
    return ["mAP"] if "mAP" in metrics else [m for m in metrics if m in _CURVES] or metrics[:1]
