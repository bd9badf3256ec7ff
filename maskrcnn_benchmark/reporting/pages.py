"""Turn a page's content into one HTML file, which needs no script, other file or network."""

from pathlib import Path

import jinja2

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.reporting import charts
from maskrcnn_benchmark.utils.files import atomic_write


def write_page(path: Path, template: str, page: object) -> None:
    """Fill the named Jinja template with `page`, and write the HTML to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(score=_score, duration=_duration, number="{:,}".format)
    text = environment.get_template(template).render(page=page, frame=charts, version=__version__)
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))  # A file's name need not be Unicode.


def is_own_page(path: Path) -> bool:
    """Whether `write_page` wrote this file."""
    return b"<footer>Written by maskrcnn-benchmark " in path.read_bytes()[-200:]


def _score(value: float | None) -> str:
    """A score with three decimals, or a dash where there is none."""
    return "\N{EN DASH}" if value is None or value < 0 else f"{value:.3f}"


def _duration(seconds: float) -> str:
    """A duration as text, in seconds, minutes or hours."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
