"""Put several runs, or tests, side by side in `comparison.html`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.charts import COLOURS, Chart, line_chart
from maskrcnn_benchmark.reporting.differences import Difference, Side, difference, how_data_differs
from maskrcnn_benchmark.reporting.pages import is_own_page, write_page
from maskrcnn_benchmark.reporting.resampling import SAMPLES
from maskrcnn_benchmark.reporting.saved_run import SavedRun, optional
from maskrcnn_benchmark.utils.outputs import publishing_file

FILE = "comparison.html"

Row = tuple[str, list[float | None]]
"""The name of a metric or a class, and its value in each run."""


@dataclass
class ComparedSet:
    """A set that the baseline was scored on, beside the most similar set of each other run."""

    sides: list[Side]
    differences: list[Difference] = field(default_factory=list)
    on_other_data: list[Side] = field(default_factory=list)
    """The sides that are not known to have the baseline's images and labels."""
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.sides[0].scored.name

    @property
    def tasks(self) -> list[str]:
        """The tasks that any of the runs was scored on."""
        return list(dict.fromkeys(task for side in self.sides for task in side.scored.metrics))

    def scores(self) -> list[Row]:
        """A table row for each overall metric of each task."""
        columns = []
        for side in self.sides:
            column: dict[str, float | None] = {}
            for task, metrics in side.scored.headline().items():
                column |= {f"{task} {name}": value for name, value in metrics.items()}
            columns.append(column)
        return _rows(columns)

    def classes(self, task: str) -> list[Row]:
        """A table row with each class's AP. The classes whose AP differs most come first."""

        def spread(row: Row) -> float:
            """How far the highest value of the row is above the lowest."""
            known = [value for value in row[1] if value is not None]
            return max(known) - min(known)

        by_class = [side.scored.by_class().items() for side in self.sides]
        rows = _rows([{name: aps.get(task) for name, aps in classes} for classes in by_class])
        return sorted(rows, key=spread, reverse=True)


@dataclass
class Comparison:
    """The content of the page that compares runs. `runs` has them by the names that it shows."""

    runs: dict[str, SavedRun]
    sets: list[ComparedSet] = field(default_factory=list)
    curves: list[Chart] = field(default_factory=list)
    settings: dict[str, list[object]] = field(default_factory=dict)
    """The keys that differ, with each run's value, or None where it has none."""
    notes: list[str] = field(default_factory=list)
    samples: int = SAMPLES

    def colour(self, name: str) -> str:
        """The colour that the run of this name has in all charts."""
        return COLOURS[list(self.runs).index(name) % len(COLOURS)]

    def write(self, folder: str | Path) -> Path:
        """Write the page into `folder`, and return its path."""
        folder = Path(folder).expanduser()
        if folder.is_file() or folder.suffix.lower() == ".html":
            raise InputError(f"{folder} names a file. Name a folder for {FILE} as --output.")
        with publishing_file(folder / FILE, is_own_page) as draft:
            write_page(draft, FILE, self)
        return folder / FILE


def compare(folders: Sequence[str | Path], overrides: Sequence[object] = ()) -> Comparison:
    """Compare the scores, curves and settings of the runs in these folders.

    The first run that has scores is the baseline. Nothing in the folders changes or runs.
    """
    runs = [SavedRun(folder, overrides) for folder in folders]
    for first, second in combinations((run.folder for run in runs), 2):
        if first.samefile(second):
            raise InputError(f"{first} and {second} are the same run. Name each run once.")
    page = Comparison(dict(zip(_names([run.folder for run in runs]), runs, strict=True)))
    for name, run in page.runs.items():
        page.notes += [f"{name}: {note}" for note in run.notes]
        if not run.sets:
            page.notes.append(f"{name} has not been evaluated, so it has no scores.")
    with reading_once():
        sides_by_run = [
            [Side(name, run, scored) for scored in run.sets]
            for name, run in page.runs.items()
            if run.sets
        ]
    if sides_by_run:
        baselines, *other_runs = sides_by_run
        for baseline in baselines:
            others = [_most_similar(baseline, sides) for sides in other_runs]
            page.sets.append(_compared(baseline, others))
    page.curves = _curves(page)
    page.settings = _differing_settings(page)
    return page


def _names(folders: Sequence[Path]) -> list[str]:
    """A name for each folder: the shortest end of its path that tells it from the others."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in paths]


def _most_similar(baseline: Side, sides: Sequence[Side]) -> Side:
    """The one of a run's scored sets that is most like the baseline's."""

    def similarity(side: Side) -> tuple[bool, int, bool]:
        """A sort key: the same data counts most, then shared images, then the same name."""
        is_same = not how_data_differs(baseline, side)
        return is_same, len(baseline.shared(side)), side.scored.name == baseline.scored.name

    return max(sides, key=similarity)


def _compared(baseline: Side, others: list[Side]) -> ComparedSet:
    """Measure each other run's AP against the baseline's, and note where their data differs."""
    result = ComparedSet([baseline, *others])
    for side in result.sides:
        result.notes += [f"{side.name}: {note}" for note in side.scored.notes]
        if side.fault and others:
            result.notes.append(f"{side.name} is not resampled. {side.fault}")
    for other in others:
        if note := how_data_differs(baseline, other):
            result.notes.append(note)
            result.on_other_data.append(other)
        if not baseline.scored.metrics.keys() & other.scored.metrics.keys():
            result.notes.append(f"{baseline.name} and {other.name} have no task in common.")
        if not baseline.shared(other):
            continue
        for task in baseline.tasks:
            if task in other.tasks:
                with optional(f"The difference in {task} AP of {other.name} is", result.notes):
                    result.differences.append(difference(baseline, other, task))
    return result


def _rows(columns: Sequence[Mapping[str, float | None]]) -> list[Row]:
    """Turn each run's scores into table rows. A name that no run has a score for gets none."""
    known = [
        {name: value for name, value in column.items() if value is not None and value >= 0}
        for column in columns
    ]
    names = dict.fromkeys(name for column in known for name in column)
    return [(name, [column.get(name) for column in known]) for name in names]


def _curves(page: Comparison) -> list[Chart]:
    """Charts of the losses, the main scores and the learning rate, with a line for each run."""

    def chart(title: str, keys: dict[str, str]) -> Chart | None:
        """A chart of one series of each run. `keys` maps a run's name to that of its series."""
        series = {name: page.runs[name].history.series.get(key, []) for name, key in keys.items()}
        series = {name: [p for p in points if p[1] >= 0] for name, points in series.items()}
        return line_chart(title, "step", series, colours={n: page.colour(n) for n in series})

    charts = [chart("Loss", dict.fromkeys(page.runs, "loss"))]
    for compared in page.sets:
        sets = {side.name: side.scored.name for side in compared.sides}
        headlines = [side.scored.headline() for side in compared.sides]
        for task in compared.tasks:
            metrics = [headline[task] for headline in headlines if task in headline]
            common = [name for name in metrics[0] if all(name in scores for scores in metrics)]
            for metric in (common or list(metrics[0]))[:1]:
                keys = {name: f"{set_name}/{task}/{metric}" for name, set_name in sets.items()}
                charts.append(chart(f"{task} {metric} on {compared.name}", keys))
        keys = {name: f"{set_name}/loss" for name, set_name in sets.items()}
        charts.append(chart(f"Loss on {compared.name}", keys))
    charts.append(chart("Learning rate", dict.fromkeys(page.runs, "lr")))
    return [chart for chart in charts if chart]


def _differing_settings(page: Comparison) -> dict[str, list[object]]:
    """Each run's value of the config keys in which the runs differ, other than OUTPUT_DIR."""
    configs: dict[str, dict[str, object]] = {}
    for name, run in page.runs.items():
        with optional(f"The settings of {name} are", page.notes):
            configs[name] = flatten(run.cfg)
    keys = {key for config in configs.values() for key in config} - {"OUTPUT_DIR"}
    differing = {}
    for key in sorted(keys):
        first, *others = (config.get(key) for config in configs.values())
        if any(value != first for value in others):
            differing[key] = [configs.get(name, {}).get(key) for name in page.runs]
    return differing
