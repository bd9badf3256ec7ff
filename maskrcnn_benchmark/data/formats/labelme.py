"""Read labelme's own files: a JSON file for each image."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path

import msgspec

from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, ellipse, tabulate
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.pairing import LabelFiles, pair_files
from maskrcnn_benchmark.data.formats.parsing import (
    head,
    read_json,
)
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_KEY = re.compile(rb'\s*\{.*?"(shapes|imageData|imagePath)"\s*:', re.DOTALL)
_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[')


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None


def is_labelme(path: Path) -> bool:
    start = head(path)
    return bool(_KEY.match(start)) and not _COCO_KEY.search(start)


def read_labelme(folder: Path, split: str | None = None) -> AnnotationTable:
    """The files at any depth. An image without one has not been labelled, and is left out."""
    pairs = pair_files(folder, _LABEL_FILES).of_split(split)
    drawings, read, unread = [], [], []
    for label in sorted([*pairs.images, *pairs.lone]):
        path = Path(label)
        content = read_json(path, _File, "a labelme file")
        # Renaming a pair of files leaves the old name inside, so that name counts only second.
        written = path.parent / (content.image_path or "").replace("\\", "/")
        is_image = written.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(written)
        if label in pairs.images or is_image:
            name = Path(os.path.relpath(pairs.images.get(label, written), folder)).as_posix()
            drawings.append(_drawing(path, content, name))
            read.append(label)
        else:
            unread.append(label)
    return replace(tabulate(folder, folder, drawings), accounts=Accounts(read, unread=unread))


def _drawing(path: Path, content: _File, file_name: str) -> Drawing:
    drawing = Drawing(file_name, content.image_width, content.image_height)
    for number, shape in enumerate(content.shapes, 1):
        kind, points = shape.shape_type or "polygon", shape.points
        if shape.label == "__ignore__":
            drawing.repairs.append(("shape labelled __ignore__, dropped", f"shape {number}"))
            continue
        if kind not in ("polygon", "rectangle", "oriented_rectangle", "circle"):
            drawing.skip(kind, f"shape {number}")
            continue
        if kind == "circle":
            if len(points) != 2:
                raise InputError(
                    f"{path}: shape {number} is a circle of {len(points)} points. "
                    "It takes its centre and a point on its edge."
                )
            points = ellipse(points[0], *[math.dist(*points)] * 2)
        is_outline = kind in ("polygon", "circle")
        drawing.shapes.append(Shape(str(shape.label), points, is_outline, shape.group_id))
    return drawing


def _named_image(path: Path) -> str:
    return read_json(path, _File, "a labelme file").image_path or ""


def _recognises(path: Path) -> bool:
    return path.suffix.lower() == ".json" and is_labelme(path)


def _read(source: Path, split: str | None) -> AnnotationTable:
    if not source.is_dir():
        raise InputError(f"{source} is labelme's file for one image. Name its folder.")
    return read_labelme(source, split)


_LABEL_FILES = LabelFiles(".json", is_labelme, _named_image)
FORMAT = Format("labelme", _read, _recognises, label_files=_LABEL_FILES)
