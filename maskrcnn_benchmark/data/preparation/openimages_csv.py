"""Read Open Images' class and box files, a row at a time."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from maskrcnn_benchmark.errors import InputError

Box = tuple[str, int, float, float, float, float, bool]
"""Image id, category id, left, right, top, bottom (fractions of the image), and is a group."""

_COLUMNS = ("ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax", "IsGroupOf")
_IS_GROUP = {"1": True, "0": False, "-1": False}  # -1 is "not known"
_IMAGE_ID = re.compile(r"[0-9a-f]{16}")
_REMEDY = "Use the official file, unchanged."


def read_names(path: Path | None) -> list[str]:
    """The names in a file with one on each line. None gives MLPerf's."""
    if path is None:
        return list(json.loads(Path(__file__).with_name("mlperf_classes.json").read_bytes()))
    with _text(path) as file:
        names = list(dict.fromkeys(filter(None, map(str.strip, file))))
    if not names:
        raise InputError(f"{path} is empty. Write one class name on each line.")
    return names


def read_categories(path: Path, names: Sequence[str]) -> dict[str, int | None]:
    """Map every label, such as /m/0cmf2, to its name's place in `names`, or to None."""
    places = {name: place for place, name in enumerate(names)}
    categories: dict[str, int | None] = {}
    for line, row in _rows(path):
        if len(row) < 2:
            raise InputError(f"{path}, line {line}: expected a label, a comma, a name. {_REMEDY}")
        categories[row[0].strip()] = places.get(row[1].strip())
    found = set(categories.values())
    if missing := [name for name in names if places[name] not in found]:
        raise InputError(
            f"{path} lacks {len(missing)} of the {len(names)} class names: {', '.join(missing)}. "
            "Give a newer --class-file, or choose other names with --classes."
        )
    return categories


def read_boxes(path: Path, categories: Mapping[str, int | None]) -> Iterator[Box]:
    """The boxes of the chosen classes, in the file's order."""
    rows = _rows(path)
    header = [name.strip().lower() for name in next(rows, (0, []))[1]]
    if missing := [name for name in _COLUMNS if name.lower() not in header]:
        raise InputError(
            f"{path}: the first row must name the columns, with commas between them, and lacks "
            f"{', '.join(missing)}. {_REMEDY}"
        )
    places = [header.index(name.lower()) for name in _COLUMNS]
    for line, row in rows:
        try:
            if len(row) != len(header):
                raise ValueError(f"it has {len(row)} fields, and the header has {len(header)}")
            image, label, *edges, group = (row[place].strip() for place in places)
            if not label.startswith("/"):
                raise ValueError(f"LabelName is {label!r}, not a label such as /m/0cmf2")
            if (category := categories.get(label)) is None:
                continue
            if not _IMAGE_ID.fullmatch(image):
                raise ValueError(f"ImageID is {image!r}, not 16 lower-case hexadecimal digits")
            if group not in _IS_GROUP:
                raise ValueError(f"IsGroupOf is {group!r}, not 1, 0 or -1")
            left, right, top, bottom = map(float, edges)
            # A box may overhang its image, and is clipped for training. This refuses pixels.
            if not all(-1 <= edge <= 2 for edge in (left, right, top, bottom)):
                raise ValueError(f"the edges {', '.join(edges)} are not fractions of the image")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}. {_REMEDY}") from error
        yield image, category, left, right, top, bottom, _IS_GROUP[group]


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    with _text(path) as file:
        reader = csv.reader(file, skipinitialspace=True)
        try:
            yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. {_REMEDY}") from error


@contextmanager
def _text(path: Path) -> Iterator[IO[str]]:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error
