"""Read labelme's own files: a JSON file for each image."""

import math
import os
import re
from pathlib import Path

import msgspec

from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, ellipse, tabulate
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.parsing import (
    annotation_files,
    files_under,
    head,
    nearest,
    read_json,
)
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_of
from maskrcnn_benchmark.data.table import AnnotationTable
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


def read_labelme(folder: Path) -> AnnotationTable:
    """Read the files at any depth. An image without one has not been labelled, and is left out."""
    if not folder.is_dir():
        raise InputError(f"{folder} is labelme's file for one image. Name its folder.")
    images = list(files_under(folder, IMAGE_SUFFIXES))
    beside = {image.with_suffix(""): image for image in images}
    named: dict[str, list[Path]] = {}
    for image in images:
        named.setdefault(image.name, []).append(image)
    drawings = []
    for path in files_under(folder, (".json",)):
        twin = beside.get(path.with_suffix(""))
        if not (twin or is_labelme(path)):
            continue
        content = read_json(path, _File, "a labelme file")
        written = path.parent / (content.image_path or f"{path.stem}.jpg").replace("\\", "/")
        namesakes = named.get(written.name, [])
        # Renaming a pair of files leaves the old name inside, which may now be another image's.
        found = twin if twin and twin.stem != written.stem else written
        if not os.path.isfile(found):
            found = twin or (namesakes[0] if len(namesakes) == 1 else written)
        name = Path(os.path.relpath(found, folder)).as_posix()
        drawings.append(_drawing(path, content, name))
    return tabulate(folder, folder, drawings)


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


def _recognises(path: Path) -> bool:
    files = files_under(path, (".json",)) if path.is_dir() else [path]
    return any(file.suffix.lower() == ".json" and is_labelme(file) for file in files)


def _find(top: Path) -> list[Path]:
    def sources_in(folder: Path) -> list[Path]:
        return [folder] if any(map(is_labelme, annotation_files(folder, ".json"))) else []

    sources = nearest(top, lambda folder: nearest(folder, sources_in))
    # Folders by class or by day are one data set.
    return [top] if sources and not any(split_of(source, top) for source in sources) else sources


FORMAT = Format("labelme", _recognises, lambda path, _: read_labelme(path), find_folders=_find)
