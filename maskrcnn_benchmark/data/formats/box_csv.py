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
from pathlib import Path

from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, corners, tabulate
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.formats.parsing import head, read_text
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


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that is not blank."""
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _header(cells: list[str]) -> list[str] | None:
    names = [re.sub(r"[-_ ]", "", cell.lower()) for cell in cells]
    names = [name if _SYNONYMS.get(name) in names else _SYNONYMS.get(name, name) for name in names]
    return names if set(_NEEDED) <= set(names) else None


def _is_bare_row(cells: list[str]) -> bool:
    are_numbers = all(re.fullmatch(r"[-+.,\deE]*", cell) for cell in cells[1:5])
    has_six = len(cells) >= len(_NEEDED) and not any(cells[len(_NEEDED) :])
    return has_six and cells[0].lower().endswith(IMAGE_SUFFIXES) and are_numbers


def _first_row(path: Path) -> list[str]:
    with suppress(csv.Error):
        for _, cells in _rows(head(path).decode(errors="replace")):
            return cells
    return []


def _recognises(path: Path) -> bool:
    if path.suffix.lower() != ".csv":
        return False
    cells = _first_row(path)
    # Roboflow's name is enough, so that a damaged file gets the reader's message.
    return bool(_header(cells)) or _is_bare_row(cells) or path.name == "_annotations.csv"


def _excuse(path: Path) -> str:
    has_scores = any(map(_SCORE.fullmatch, _header(_first_row(path)) or ()))
    return "its boxes have scores, as predictions do. To use it, name it" if has_scores else ""


@once
def _records(source: Path) -> list[tuple[str, dict[str, str]]]:
    """Each row's place in the file, and its cells by column."""
    try:
        rows = list(_rows(read_text(source)))
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV: {error}. Export it again.") from error
    columns = _header(rows[0][1]) if rows else None
    if rows and not columns and not _is_bare_row(rows[0][1]):
        raise InputError(
            f"{source}, line {rows[0][0]} is neither a header with the columns "
            f"{', '.join(_NEEDED)}, nor a row of those six. Start the file with one of them."
        )
    records, names = [], columns or _NEEDED
    for line, cells in rows:
        if cells == rows[0][1] and columns:  # Files that were joined have several headers.
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise InputError(
                f"{source}, line {line} has {len(cells)} values, but must have {len(names)}: "
                f"{', '.join(names)}. Put a name that has a comma in quotes."
            )
        records.append((f"line {line}", dict(zip(names, cells))))
    return records


def _split(record: dict[str, str]) -> str:
    named = (split_in(record.get(name, "")) for name in ("split", "set", "subset", "partition"))
    return next(filter(None, named), "train")


def _splits(source: Path) -> set[str] | None:
    splits = {_split(record) for _, record in _records(source)}
    return splits if len(splits) > 1 else None


def read_box_csv(source: Path, split: str | None = None) -> AnnotationTable:
    """A row with neither corners nor a class lists an image as background."""
    drawings: dict[str, Drawing] = {}
    for line, record in _records(source):
        if split not in (None, _split(record)):
            continue
        place, name = f"{source}, {line}", record["filename"].replace("\\", "/")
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


def _number(record: dict[str, str], column: str, place: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(record[column])):
            return number
    found = repr(record[column]) if record[column] else "missing"
    raise InputError(f"{place}: {column} is {found}. It must be a number such as 12 or 12.5.")


def _listed_classes(file: Path) -> tuple[list[str], list[str]]:
    """The classes in RetinaNet's file of names and numbers, which gives their order, and it."""
    with suppress(InputError, csv.Error, ValueError):  # Without such a file, they are sorted.
        numbers = {name: int(number) for _, (name, number) in _rows(read_text(file))}
        return sorted(numbers, key=numbers.__getitem__), [str(file)]
    return [], []


FORMAT = Format(
    "CSV",
    read=read_box_csv,
    recognises=_recognises,
    suffixes=(".csv",),
    splits=_splits,
    excuse=_excuse,
)
