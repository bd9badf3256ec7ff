"""Read Label Studio's own JSON export: a list of tasks, with coordinates in percent."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from maskrcnn_benchmark.data.formats.drawings import (
    Drawing,
    Shape,
    corners,
    ellipse,
    rotated,
    tabulate,
)
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.formats.parsing import head, read_json
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

_KEY = re.compile(rb'\s*\[.*?"(annotations|annotation_id|original_width)"\s*:', re.DOTALL)
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
_KINDS = ("rectangle", "polygon", "ellipse")
_NOT_SHAPES = ("labels", "choices", "textarea", "taxonomy", "rating", "number", "relation")


class _Value(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    labels: list[str | int] | None = None
    rectanglelabels: list[str | int] | None = None
    polygonlabels: list[str | int] | None = None
    ellipselabels: list[str | int] | None = None


class _Result(msgspec.Struct):
    type: str
    id: str | int | None = None
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: int | None = None
    original_height: int | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result]
    was_cancelled: bool | None = False
    ground_truth: bool | None = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".json" and bool(_KEY.match(head(path)))


def read_label_studio(source: Path) -> AnnotationTable:
    """Of a task's annotations, the one marked as ground truth counts, or else the last."""
    tasks = read_json(source, list[_Task], "Label Studio's JSON export (JSON-MIN is not read)")
    written = [_image_of(task, f"{source}: task {n}") for n, task in enumerate(tasks, 1)]
    root, names = _locate(source, written)
    drawings, repairs = [], []
    for task, name in zip(tasks, names, strict=True):
        done = [annotation for annotation in task.annotations or () if not annotation.was_cancelled]
        if not done:
            repairs.append(f"task was skipped or never annotated, left out: {name}")
            continue
        if len(done) > 1:
            repairs.append(f"task has several annotations, one kept: {name}")
        chosen = max(reversed(done), key=lambda annotation: bool(annotation.ground_truth))
        drawings.append(_drawing(source, root, name, chosen.result))
    return tabulate(source, root, drawings, repairs=repairs)


def _image_of(task: _Task, place: str) -> str:
    """The path in the task's URL, which is never fetched."""
    for value in (task.data.get("image"), *task.data.values()):
        if isinstance(value, str):
            path = unquote(value.split("?d=")[-1].partition("?")[0]).replace("\\", "/")
            if path.lower().endswith(IMAGE_SUFFIXES):
                return path.split("://")[-1].lstrip("/")
    raise InputError(f"{place} names no image file in its data. Export a project of images.")


def _locate(source: Path, names: Sequence[str]) -> tuple[Path, list[str]]:
    """Uploading puts a random prefix before a name, which the user's own copies lack."""
    spellings = [names, [_UPLOAD_PREFIX.sub("", name) for name in names]]
    return max(
        (find_images(source, s, None) for s in spellings if len(set(s)) == len(set(names))),
        key=lambda found: sum(os.path.isfile(found[0] / name) for name in found[1]),
    )


def _drawing(source: Path, root: Path, name: str, results: Sequence[_Result]) -> Drawing:
    sizes = ((r.original_width or 0, r.original_height or 0) for r in results)
    size = next((size for size in sizes if min(size) > 0), None) or read_size(root / name)
    drawing = Drawing(name, *size)
    # With a Labels tag of its own, a region's class is a second result under the same id.
    apart = {result.id: result.value.labels for result in results if result.type == "labels"}
    for number, result in enumerate(results, 1):
        kind, value = result.type.removesuffix("labels"), result.value
        if kind not in _KINDS:
            if result.type not in _NOT_SHAPES:
                drawing.skip(result.type, f"result {number}")
            continue
        labels = getattr(value, f"{kind}labels") or apart.get(result.id)
        if not labels:
            drawing.repairs.append(("region without a label, dropped", f"result {number}"))
            continue
        try:
            points = _points(kind, value, size[0] / 100, size[1] / 100)
        except (TypeError, OverflowError) as error:
            raise InputError(
                f"{source}: the {kind} in result {number} of {name} lacks a coordinate. "
                "Correct it, or export it again."
            ) from error
        drawing.shapes += [Shape(str(label), points, kind != "rectangle") for label in labels]
    return drawing


def _points(kind: str, value: Any, across: float, down: float) -> Sequence[tuple[float, float]]:
    """`across` and `down` are the pixels in one percent."""
    if kind == "polygon":
        return [(x * across, y * down) for x, y in value.points]
    x, y = value.x * across, value.y * down
    if kind == "ellipse":
        points = ellipse((x, y), value.radius_x * across, value.radius_y * down)
    else:
        points = corners(x, y, x + value.width * across, y + value.height * down)
    return rotated(points, (x, y), value.rotation or 0)


FORMAT = Format(
    "Label Studio",
    recognises=_is_export,
    read=lambda path, _: read_label_studio(path),
    suffixes=(".json",),
)
