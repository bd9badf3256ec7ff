"""The geometry of line charts. The page's template turns it into SVG."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 380, 230
LEFT, RIGHT, TOP, BOTTOM = 50, 360, 10, 190
COLOURS = "#2f74d0 #e0701a #1d9a6c #d1437b #8a5fd3 #a68a00 #14a3b8 #7d8590".split()  # noqa: SIM905

_MOST_POINTS = 300
_MOST_DOTS = 20

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: list[list[float]]

    @property
    def dotted(self) -> bool:
        return len(self.points) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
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
    """A line chart, or None without points. Both axes include 0; `top` ends the y axis."""
    arrays = {name: _thinned(points) for name, points in series.items()}
    arrays = {name: points for name, points in arrays.items() if len(points)}
    if not arrays:
        return None
    x, y = np.concatenate(list(arrays.values())).T
    xs = _ticks(0, x.max(), whole=bool((x % 1 == 0).all()))
    ys = _ticks(min(y.min(), 0), top or max(y.max(), 0))

    def place(values: Iterable[float], ticks: list[float], ends: tuple[int, int]) -> list[float]:
        return np.interp(list(values), (ticks[0], ticks[-1]), ends).round(1).tolist()

    across = functools.partial(place, ticks=xs, ends=(LEFT, RIGHT))
    up = functools.partial(place, ticks=ys, ends=(BOTTOM, TOP))
    lines = []
    for number, (name, points) in enumerate(arrays.items()):
        placed = zip(across(points[:, 0]), up(points[:, 1]), strict=True)
        colour = colours[name] if colours else COLOURS[number % len(COLOURS)]
        lines.append(Line(name, colour, list(map(list, placed))))
    return Chart(
        title,
        x_label,
        list(zip(across(xs), map(_label, xs), strict=True)),
        list(zip(up(ys), map(_label, ys), strict=True)),
        lines,
        None if mark is None else across([mark])[0],
    )


def _thinned(points: Points) -> np.ndarray:
    """The finite points [N, 2]. A long series is shortened by averaging neighbours."""
    array = np.array(list(points), np.float64).reshape(-1, 2)
    array = array[np.isfinite(array).all(axis=1)]
    if len(array) <= _MOST_POINTS:
        return array
    return np.array([part.mean(axis=0) for part in np.array_split(array, _MOST_POINTS)])


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """A few round numbers that reach from `low` to `high`."""
    high = high if high > low else low + 1
    rough = max((high - low) / 5, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def _label(value: float) -> str:
    return f"{value / 1000:g}k" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
