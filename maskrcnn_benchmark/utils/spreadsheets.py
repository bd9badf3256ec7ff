"""Writing CSV files that are safe to open in a spreadsheet."""

import codecs
import csv
import os
from collections.abc import Iterable, Sequence
from itertools import chain

from maskrcnn_benchmark.utils.files import atomic_write

_FORMULA_SIGNS = ("=", "+", "-", "@")


def write_csv(
    path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Iterable[object]]
) -> None:
    """Replace `path` with a table in UTF-8. Text is quoted, numbers are not, and None is empty.

    Text that a spreadsheet would run as a formula gets an apostrophe in front, in the header too.
    """
    with atomic_write(path) as file:
        text = codecs.getwriter("utf-8")(file, "backslashreplace")  # File names may not be Unicode.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_inert, row) for row in chain([header], rows))


def _inert(cell: object) -> object:
    """The cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_SIGNS)
    return f"'{cell}" if is_formula else cell
