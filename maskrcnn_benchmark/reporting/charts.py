"""The geometry of line charts. The page's template turns it into SVG."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

# The size of a chart, and the edges of its plot, in SVG units.
WIDTH, HEIGHT = 380, 230
LEFT, RIGHT = 50, 360
TOP, BOTTOM = 10, 190
COLOURS = "#2f74d0 #e0701a #1d9a6c #d1437b #8a5fd3 #a68a00 #14a3b8 #7d8590".split()  # noqa: SIM905

_MOST_POINTS = 300
_MOST_DOTS = 20

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    """One series of a chart, with its points in SVG units."""

    name: str
    colour: str
    points: list[list[float]]

    @property
    def dotted(self) -> bool:
        """Whether the points are so few that each gets a dot."""
        return len(self.points) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    """A line chart that is ready to draw. Each tick is a position in SVG units and its label."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    mark: float | None
    """The x position of a vertical marker line."""


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    top: float | None = None,
    mark: float | None = None,
    colours: Mapping[str, str] | None = None,
) -> Chart | None:
    """Lay out a chart with a line for each named series, or return None if there are no points.

    Both axes include 0, and `top` ends the y axis. `mark` is the x of a vertical marker line.
    """
    arrays = {name: _thinned(points) for name, points in series.items()}
    arrays = {name: points for name, points in arrays.items() if len(points)}
    if not arrays:
        return None
    x, y = np.concatenate(list(arrays.values())).T
    x_ticks = _ticks(0, x.max(), whole=bool((x % 1 == 0).all()))
    y_ticks = _ticks(min(y.min(), 0), top or max(y.max(), 0))

    def place(values: Iterable[float], ticks: list[float], ends: tuple[int, int]) -> list[float]:
        """Map values on an axis to SVG units, in which the axis runs between `ends`."""
        return np.interp(list(values), (ticks[0], ticks[-1]), ends).round(1).tolist()

    across = functools.partial(place, ticks=x_ticks, ends=(LEFT, RIGHT))
    up = functools.partial(place, ticks=y_ticks, ends=(BOTTOM, TOP))
    lines = []
    for number, (name, points) in enumerate(arrays.items()):
        placed = zip(across(points[:, 0]), up(points[:, 1]), strict=True)
        colour = colours[name] if colours else COLOURS[number % len(COLOURS)]
        lines.append(Line(name, colour, list(map(list, placed))))
    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=list(zip(across(x_ticks), map(_tick_label, x_ticks), strict=True)),
        y_ticks=list(zip(up(y_ticks), map(_tick_label, y_ticks), strict=True)),
        lines=lines,
        mark=None if mark is None else across([mark])[0],
    )


def _thinned(points: Points) -> np.ndarray:
    """The finite points [N, 2]. A long series is shortened by averaging neighbours."""
    array = np.array(list(points), np.float64).reshape(-1, 2)
    array = array[np.isfinite(array).all(axis=1)]
    if len(array) <= _MOST_POINTS:
        return array
    return np.array([part.mean(axis=0) for part in np.array_split(array, _MOST_POINTS)])


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """A few round numbers that reach from `low` to `high`. They are integers if `whole`."""
    high = high if high > low else low + 1
    rough = max((high - low) / 5, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def _tick_label(value: float) -> str:
    """The text of a tick, such as "0.25" or "20k"."""
    return f"{value / 1000:g}k" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
