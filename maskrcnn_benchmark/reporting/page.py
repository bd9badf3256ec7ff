"""`report.html`: one page that needs no script, no other file and no network."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.data.checks.overview import DataCheck
from maskrcnn_benchmark.evaluation.results import PER_CLASS, Metrics
from maskrcnn_benchmark.reporting import charts
from maskrcnn_benchmark.reporting.review import Review
from maskrcnn_benchmark.utils.files import atomic_write


@dataclass
class ScoredSet:
    name: str
    metrics: Metrics
    origin: str
    """Which weights were scored."""
    review: Review | None = None
    notes: list[str] = field(default_factory=list)

    def headline(self) -> Metrics:
        return {
            task: {name: value for name, value in values.items() if not name.startswith(PER_CLASS)}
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
        text = _template().render(page=self, frame=charts, version=__version__)
        with atomic_write(path) as file:
            file.write(text.encode(errors="replace"))  # A file's name need not be Unicode.


def _score(value: float | None) -> str:
    return "\N{EN DASH}" if value is None or value < 0 else f"{value:.3f}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(score=_score, duration=_duration, number="{:,}".format)
    return environment.get_template("report.html")
