"""Read a CSV file with a row for each box, as Roboflow exports it for TensorFlow and RetinaNet.

TensorFlow's has a header. RetinaNet's has none, and its rows are file, x1, y1, x2, y2 and class.
"""

import csv
import io
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, corners, tabulate
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.formats.parsing import HEAD_BYTES, head, read_text
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_in
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NEEDED = ("filename", *_CORNERS, "class")
"""In RetinaNet's order."""
_SYNONYMS = {
    **dict(zip(("x1", "y1", "x2", "y2"), _CORNERS, strict=True)),
    **dict.fromkeys(("file", "image", "imagename", "imagepath", "filepath", "path"), "filename"),
    **dict.fromkeys(("label", "classname", "category"), "class"),
    "subset": "split",
}
_SCORE = re.compile(
    r"(pred(icted|iction)?|det(ection)?|model|class|cls|b?box|object|conf(idence)?)?"
    r"(scores?|conf(idence)?s?|prob(ability|abilities|s)?|certainty)\W*"
)
_SWAPPED = "box has its corners in the wrong order, swapped"
_MANY_SWAPPED = 0.1
_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t"
_SEPARATOR = re.compile(r'"?sep=([^\w\r\n"])"?[,;\t]*[\r\n]', re.IGNORECASE)
_MOST_TITLES = 10
_NUMERIC = (*_CORNERS, "width", "height")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")

Row = tuple[int, list[str]]
"""A line number, and the cells of the row that ends there."""
Record = dict[str, str]
"""A row's cells, by the name of their column."""


class _FirstRow(NamedTuple):
    """A candidate for the table's first row, as one delimiter divides it into cells."""

    delimiter: str
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """The cells as the standard names of columns, which is what they are in a header."""
        names = [re.sub(r"[-_\s]", "", cell.lower()) for cell in self.cells]
        return [n if _SYNONYMS.get(n) in names else _SYNONYMS.get(n, n) for n in names]

    @property
    def missing(self) -> list[str]:
        """The required columns that the row does not name."""
        return [name for name in _NEEDED if name not in self.names]

    @property
    def is_header(self) -> bool:
        """Whether the row names all the columns that are needed."""
        return not self.missing


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the CSV rows that are not blank, without Excel's line that states the delimiter."""
    lines = io.StringIO(text, newline="")
    skipped_lines = 0
    if _SEPARATOR.match(text):
        lines.readline()
        skipped_lines = 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num + skipped_lines, cells


def _find_first_row(text: str) -> _FirstRow:
    """Find the delimiter and the row with which the table starts: a header, or a row of boxes.

    Lines of title may precede it. If no row fits, the one that is most like a header is returned.
    """
    stated = _SEPARATOR.match(text)
    starts = [_FirstRow(",", 0, [])]
    delimiters = stated[1] if stated else _DELIMITERS
    for delimiter in delimiters:
        with suppress(csv.Error):
            for line, cells in islice(_rows(text, delimiter), _MOST_TITLES + 1):
                starts.append(_FirstRow(delimiter, line, cells))
    if fitting := [start for start in starts if start.is_header or _is_headerless_row(start.cells)]:
        first = min(fitting, key=lambda start: start.line)
        earlier = (s for s in starts if s.delimiter == first.delimiter and s.line < first.line)
        return next((start for start in earlier if not _is_title(start, first)), first)
    return min(starts, key=lambda start: len(start.missing))


def _is_title(row: _FirstRow, below: _FirstRow) -> bool:
    """Whether `row` is a line of title above the table that starts at `below`.

    A faulty row of boxes is no title, and neither is a header with other names.
    """
    if any(map(_is_image, row.cells)):
        return False
    return below.is_header or sum(map(bool, row.cells)) < len(_CORNERS)


def _is_image(cell: str) -> bool:
    """Whether a cell is the name of an image file."""
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _is_headerless_row(cells: list[str]) -> bool:
    """Whether the cells are a row of RetinaNet's headerless CSV: file, four corners, class."""
    are_numbers = all(re.fullmatch(r"[-+.,\deE]*", cell) for cell in cells[1:5])
    has_six = len(cells) >= len(_NEEDED) and not any(cells[len(_NEEDED) :])
    return has_six and _is_image(cells[0]) and are_numbers


def _sniff_first_row(path: Path) -> _FirstRow:
    """Find the table's first row from the start of the file alone.

    A file in another encoding is recognised too, so that it gets the reader's message.
    """
    return _find_first_row(head(path).replace(b"\0", b"").decode(errors="ignore"))


def _recognises(path: Path) -> bool:
    """Whether a file is a CSV of boxes, by its first row or by Roboflow's file name."""
    if path.suffix.lower() not in _SUFFIXES:
        return False
    start = _sniff_first_row(path)
    # Roboflow's name is enough, so that a damaged file gets the reader's message.
    return start.is_header or _is_headerless_row(start.cells) or path.name == "_annotations.csv"


def why_not_read(path: Path) -> str:
    """Say which columns a CSV lacks, if it has only some of those of boxes. Otherwise empty.

    The text completes a sentence that starts with the file's name.
    """
    if path.suffix.lower() not in _SUFFIXES:
        return ""
    missing = _sniff_first_row(path).missing
    return _describe_missing(missing) if 0 < len(missing) < len(_NEEDED) else ""


def _describe_missing(missing: list[str]) -> str:
    """The part of an error message that lists the `missing` columns and the required ones."""
    return (
        f"lacks the column{'s' if len(missing) > 1 else ''} {', '.join(missing)}. A table of "
        f"boxes has {', '.join(_NEEDED)}"
    )


def _why_skipped(path: Path) -> str:
    """Why a search skips this CSV: it has a column of scores. Empty if it has none."""
    start = _sniff_first_row(path)
    has_scores = start.is_header and any(map(_SCORE.fullmatch, start.names))
    return "its boxes have scores, as predictions do. To use it, name it" if has_scores else ""


@once
def _records(source: Path) -> list[tuple[str, Record]]:
    """Parse the file into pairs of a place, such as "line 7", and that row's cells by column."""
    text = read_text(source)
    start = _find_first_row(text[:HEAD_BYTES])
    try:
        rows = [row for row in _rows(text, start.delimiter) if row[0] >= start.line]
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV: {error}. Export it again.") from error
    if rows and not start.is_header and not _is_headerless_row(start.cells):
        raise InputError(
            f"{source}, line {rows[0][0]} is neither a header nor a row of the six values of a "
            f"box. As a header, it {_describe_missing(start.missing)}."
        )
    records = []
    names = start.names if start.is_header else _NEEDED
    for line, cells in rows:
        if cells == start.cells and start.is_header:  # Files that were joined have several headers.
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise InputError(
                f"{source}, line {line} has {len(cells)} values, but must have {len(names)}: "
                f"{', '.join(names)}. Put a name that has a comma in quotes."
            )
        records.append((f"line {line}", dict(zip(names, cells))))
    _replace_decimal_commas(source, records)
    return records


def _replace_decimal_commas(source: Path, records: list[tuple[str, Record]]) -> None:
    """Turn decimal commas into points in place, as 24,5 into 24.5.

    1,024 may be a thousand, so the file is refused unless another number shows what a comma means.
    """
    cells = [(line, row, name) for line, row in records for name in _NUMERIC if name in row]
    commas = [(line, row, name) for line, row, name in cells if "," in row[name]]
    if not commas:
        return
    has_points = any("." in row[name] for _, row, name in cells)
    if has_points or all(_THOUSANDS.fullmatch(row[name]) for _, row, name in commas):
        line, row, name = commas[0]
        raise InputError(
            f"{source}, {line}: {name} is {row[name]!r}, and the file does not show whether a "
            "comma marks decimals or thousands. Save numbers in the form 1024.5."
        )
    for _, row, name in commas:
        if _DECIMAL_COMMA.fullmatch(row[name]):
            row[name] = row[name].replace(",", ".")


def _split_of(record: Record) -> str:
    """The split that a row names in one of its columns, or "train" if it names none."""
    named = (split_in(record.get(name, "")) for name in ("split", "set", "subset", "partition"))
    return next(filter(None, named), "train")


def _splits(source: Path) -> set[str] | None:
    """The splits that the file's rows name, or None if all rows are of one split."""
    splits = {_split_of(record) for _, record in _records(source)}
    return splits if len(splits) > 1 else None


def read_box_csv(source: Path, split: str | None = None) -> AnnotationTable:
    """Read a CSV of boxes, or only the rows of one split.

    A row with neither corners nor a class lists an image as background.
    """
    drawings: dict[str, Drawing] = {}
    for line, record in _records(source):
        if split not in (None, _split_of(record)):
            continue
        place = f"{source}, {line}"
        name = record["filename"].replace("\\", "/")
        if not name:
            raise InputError(f"{place} names no image. Give each row its file name.")
        size = [
            round(_number(record, s, place)) if record.get(s) else 0 for s in ("width", "height")
        ]
        drawing = drawings.setdefault(name, Drawing(name, size[0], size[1]))
        if all(size) and size != [drawing.width, drawing.height]:
            raise InputError(
                f"{place} gives {name} another size than an earlier row does. The columns width "
                "and height must be the image's."
            )
        if not any(record[column] for column in _NEEDED[1:]):
            continue
        left, top, right, bottom = (_number(record, corner, place) for corner in _CORNERS)
        if not record["class"]:
            raise InputError(f"{place} has no class. Give it one.")
        if right < left or bottom < top:
            drawing.repairs.append((_SWAPPED, line))
        drawing.shapes.append(Shape(record["class"], corners(left, top, right, bottom)))
    swapped = [line for drawing in drawings.values() for _, line in drawing.repairs]
    if len(swapped) > max(1, _MANY_SWAPPED * sum(len(d.shapes) for d in drawings.values())):
        raise InputError(
            f"{source}: {len(swapped)} boxes end before they start, as on {swapped[0]}. A box is "
            f"{', '.join(_CORNERS)}, not a corner and a size. Correct the columns."
        )
    root, names = find_images(source, list(drawings), None)
    found = [replace(d, file_name=name) for d, name in zip(drawings.values(), names, strict=True)]
    classes, class_files = _listed_classes(source.with_name("classes.csv"))
    return replace(tabulate(source, root, found, classes), accounts=Accounts(others=class_files))


def _number(record: Record, column: str, place: str) -> float:
    """Parse a cell as a finite number. `place` names the row in the error."""
    with suppress(ValueError):
        number = float(record[column])
        if math.isfinite(number):
            return number
    found = repr(record[column]) if record[column] else "missing"
    raise InputError(f"{place}: {column} is {found}. It must be a number such as 12 or 12.5.")


def _listed_classes(file: Path) -> tuple[list[str], list[str]]:
    """Read RetinaNet's `classes.csv`: the class names in their order, and the file's path.

    Both lists are empty if there is no such file, or if it cannot be parsed.
    """
    with suppress(InputError, csv.Error, ValueError):  # Without such a file, they are sorted.
        text = read_text(file)
        rows = _rows(text, max(_DELIMITERS, key=text.count))
        numbers = {name: int(number) for _, (name, number) in rows}
        return sorted(numbers, key=numbers.__getitem__), [str(file)]
    return [], []


FORMAT = Format(
    "CSV",
    read=read_box_csv,
    recognises=_recognises,
    suffixes=_SUFFIXES,
    splits=_splits,
    why_skipped=_why_skipped,
)
