"""DOTA's labels: a text file for each image, with a line for each rotated box.

A line has the x and y of four corners in pixels, the class's name, and 1 if it is difficult.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, tabulate
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.pairing import LabelFiles, pair_files
from maskrcnn_benchmark.data.formats.parsing import head, read_text
from maskrcnn_benchmark.data.formats.writing import Destination, Instance
from maskrcnn_benchmark.data.formats.yolo_settings import settings_near
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_LINE = re.compile(rf"((?:{_NUMBER}\s+){{8}})(\S.*?)(?:\s+([012]))?")
"""The corners, the name and the difficulty. DOTA's tools give 2 to an object that a tile cuts."""
_NUMBERS = re.compile(rf"{_NUMBER}(\s+{_NUMBER})*")


def is_dota(path: Path) -> bool:
    """Whether a text file starts with DOTA's header, or with one of its lines.

    A line of numbers alone is YOLO's, unless it ends with a class's number and a difficulty.
    """
    line = head(path).lstrip().partition(b"\n")[0].decode(errors="replace").strip()
    match = _LINE.fullmatch(line)
    if match is None:
        return bool(_HEADER.match(line))
    _, name, difficulty = match.groups()
    if _NUMBERS.fullmatch(name):
        return name.isdigit() and difficulty is not None
    return True


def read_dota(folder: Path, split: str | None = None) -> AnnotationTable:
    """Read the label files at any depth in a folder, or those of one split.

    An image without a file has not been labelled, and is left out.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is DOTA's file for one image. Name its data set's folder.")
    pairs = pair_files(folder, LABEL_FILES).of_split(split)
    if not pairs.images:
        raise InputError(
            f"{folder} has no images for its DOTA labels. Put them in images/ beside labelTxt/."
        )
    root = Path(os.path.commonpath({os.path.dirname(image) for image in pairs.images.values()}))
    drawings = [
        Drawing(Path(image).relative_to(root).as_posix(), None, None, _shapes(Path(label)))
        for label, image in pairs.images.items()
    ]
    folders = sorted({Path(label).parent for label in pairs.images})
    lists = [settings_near(labels, pairs.top) for labels in folders]
    names = [name for listed in lists for name in listed.classes.values()]
    others = [listed.file for listed in lists if listed.file]
    table = tabulate(folder, root, drawings, names)
    return replace(table, accounts=Accounts(list(pairs.images), others, pairs.lone))


def _shapes(path: Path) -> list[Shape]:
    """The rotated boxes in a label file."""
    shapes = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if not line or _HEADER.match(line):
            continue
        match = _LINE.fullmatch(line)
        if match is None or _has_stray_number(match[2]):
            raise InputError(
                f"{path}, line {number} is not one of DOTA's. It takes the x and y of four "
                "corners, the class's name, and 0 or 1 for difficult, with spaces between them."
            )
        coordinates, name, difficulty = match.groups()
        values = list(map(float, coordinates.split()))
        points = list(zip(values[::2], values[1::2], strict=True))
        shapes.append(Shape(name, points, is_rotated=True, is_crowd=difficulty in ("1", "2")))
    return shapes


def _has_stray_number(name: str) -> bool:
    """Whether what stands for a name has a score, or a ninth coordinate, beside the name."""
    words = name.split()
    return len(words) > 1 and any(map(_NUMBERS.fullmatch, words))


def write_dota(destination: Destination) -> None:
    """Write DOTA's layout, `SPLIT/images/` and `SPLIT/labelTxt/`, and a list of the classes."""
    names = _one_word_names(destination)
    destination.write("classes.txt", "".join(f"{name}\n" for name in names))
    for split, items in destination.splits.items():
        for item in items:
            lines = (_line(one, names[one.label - 1], destination) for one in item.instances)
            destination.write(f"{split}/labelTxt/{item.stem}.txt", "".join(lines))
            destination.add_image(item, f"{split}/images")


def _one_word_names(destination: Destination) -> list[str]:
    """The classes' names with hyphens for spaces, which would end a name. They stay distinct."""
    names: list[str] = []
    for name in destination.classes.names:
        word = "-".join(name.split())
        if word != name:
            destination.lose("class names had spaces, which became hyphens")
            while word in names or word in destination.classes.names:
                word += "-"
        names.append(word)
    return names


def _line(instance: Instance, name: str, destination: Destination) -> str:
    """One object's line in a label file."""
    corners = destination.as_rotated_box(instance)
    numbers = " ".join(str(round(value, 3)) for value in corners.ravel().tolist())
    return f"{numbers} {name} {int(instance.is_crowd)}\n"


def _why_skipped(path: Path) -> str:
    """Why a search skips this label file. Ultralytics keeps DOTA's in `labels/SPLIT_original/`."""
    is_original = path.parent.name.endswith("_original") and path.parent.parent.name == "labels"
    return "YOLO's labels were made from it" if is_original else ""


LABEL_FILES = LabelFiles(".txt", is_dota)
FORMAT = Format(
    "DOTA",
    read=read_dota,
    recognises=lambda path: path.suffix.lower() == ".txt" and is_dota(path),
    label_files=LABEL_FILES,
    why_skipped=_why_skipped,
    writers={"dota": write_dota},
)
