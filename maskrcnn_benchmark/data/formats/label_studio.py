"""Read and write Label Studio's own JSON: a list of tasks, with coordinates in percent."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element, SubElement

import msgspec

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.formats import brush
from maskrcnn_benchmark.data.formats.drawings import (
    CROWD,
    CROWD_WORDS,
    Drawing,
    Pose,
    Shape,
    corners,
    ellipse,
    patch_rle,
    rotated,
    tabulate,
)
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.image_places import find_images
from maskrcnn_benchmark.data.formats.parsing import head, read_json, read_xml
from maskrcnn_benchmark.data.formats.parts import cut_to_image, keypoint_names, parts_of
from maskrcnn_benchmark.data.formats.writing import Destination, Instance
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_KEY = re.compile(rb'\s*\[.*?"(annotations|annotation_id|original_width)"\s*:', re.DOTALL)
_TO_IMPORT = re.compile(rb'\s*\[.*?"data"\s*:.*?"predictions"\s*:', re.DOTALL)
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
_KINDS = ("rectangle", "polygon", "ellipse", "brush", "magicwand", "keypoint")
_CONTROLS = {
    "rectangle": "RectangleLabels",
    "polygon": "PolygonLabels",
    "brush": "BrushLabels",
    "keypoint": "KeyPointLabels",
}
_CONFIG = "label_config.xml"
_MODEL = "maskrcnn"
_HIDDEN = "occluded"
_NOT_SHAPES = (
    *("labels", "choices", "textarea", "taxonomy", "rating", "number", "relation"),
    *("datetime", "pairwise", "ranker"),
)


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
    brushlabels: list[str | int] | None = None
    keypointlabels: list[str | int] | None = None
    vectorlabels: list[str | int] | None = None
    rle: list[int] | None = None


class _Meta(msgspec.Struct):
    text: list[str] | str | None = None


class _Result(msgspec.Struct):
    type: str
    id: str | int | None = None
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: int | None = None
    original_height: int | None = None
    to_name: str | None = None
    parent: str | int | None = msgspec.field(default=None, name="parentID")
    meta: _Meta | None = None
    origin: str | None = None
    """It is "prediction" until the region is edited."""

    @property
    def kind(self) -> str:
        return self.type.removesuffix("labels")

    def is_noted(self, *words: str) -> bool:
        """Whether the region's note is one of the words."""
        text = self.meta.text or [] if self.meta else []
        return any(note in words for note in ([text] if isinstance(text, str) else text))


class _Prediction(msgspec.Struct):
    result: list[msgspec.Raw] | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result]
    prediction: _Prediction | int | None = None
    """What the annotation began as."""
    was_cancelled: bool | None = False
    ground_truth: bool | None = False

    def is_unchanged(self) -> bool:
        """Whether it is a prediction that was submitted with no region edited, added or deleted."""
        regions = [result for result in self.result if result.kind in _KINDS]
        offered = self.prediction.result if isinstance(self.prediction, _Prediction) else None
        if offered is None:
            return bool(regions) and all(region.origin == "prediction" for region in regions)
        are_all_kept = len(self.result) >= len(offered)
        return are_all_kept and all(region.origin == "prediction" for region in regions)


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None


class _Prelabelled(msgspec.Struct):
    """A task to be imported. An export has `annotations`, and its predictions never count."""

    data: dict[str, Any]
    predictions: list[_Annotation] | None = None


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".json" and any(k.match(head(path)) for k in (_KEY, _TO_IMPORT))


def read_label_studio(source: Path) -> AnnotationTable:
    """Of a task's annotations, the one marked as ground truth counts, or else the last."""
    tasks = read_json(source, list[_Task], "Label Studio's JSON export (JSON-MIN is not read)")
    are_predictions = all(task.annotations is None for task in tasks)
    if are_predictions:
        given = read_json(source, list[_Prelabelled], "a list of tasks for Label Studio")
        tasks = [_Task(task.data, task.predictions) for task in given]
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
        drawing = _drawing(source, root, name, chosen.result)
        drawing.is_prelabelled = are_predictions or chosen.is_unchanged()
        drawings.append(drawing)
    configs = (source.with_suffix(f".{_CONFIG}"), source.with_name(_CONFIG))
    config = next(filter(os.path.isfile, configs), None)
    classes, keypoints = _listed_names(config) if config else ([], [])
    table = tabulate(source, root, drawings, classes, keypoints, repairs)
    if are_predictions:
        table = replace(table, predicted=tuple(table.image_ids))
    return replace(table, accounts=Accounts(others=[os.path.abspath(config)] if config else []))


def _listed_names(config: Path) -> tuple[list[str], list[str]]:
    """The classes and the keypoints of a labelling config."""
    classes: list[str] = []
    keypoints: list[str] = []
    for control in read_xml(config).iter():
        names = [label.get("alias") or label.get("value", "") for label in control.findall("Label")]
        listed = keypoints if control.tag.lower() == "keypointlabels" else classes
        listed += filter(str.strip, names)
    return classes, keypoints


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
    if len({result.to_name for result in results if result.kind in _KINDS} - {None}) > 1:
        raise InputError(
            f"{source}: the task of {name} has regions on several images. Give each its own task."
        )
    # With a Labels tag of its own, a region's class is a second result under the same id.
    apart = {result.id: result.value.labels for result in results if result.type == "labels"}

    def labels_of(result: _Result) -> list[str]:
        own = getattr(result.value, f"{result.kind}labels", None)
        return [str(label) for label in own or apart.get(result.id) or ()]

    regions = {r.id: r for r in results if r.kind in _KINDS and r.id is not None}

    def group_of(result: _Result) -> int:
        """A keypoint belongs to its parent region, and so does a mask of the parent's class."""
        parent = regions.get(result.parent) if result.parent is not None else None
        if parent is None or result.kind == "rectangle":
            return id(result)
        if result.kind == "keypoint":
            return id(parent) if parent.kind == "keypoint" else group_of(parent)
        return id(parent if labels_of(parent) == labels_of(result) else result)

    for number, result in enumerate(results, 1):
        item, labels = f"result {number}", labels_of(result)
        if result.kind not in _KINDS:
            if result.type not in _NOT_SHAPES:
                drawing.skip(labels[0] if labels else "", result.type, item)
        elif not labels and result.kind == "keypoint" and result.parent is not None:
            drawing.repairs.append(("keypoint without a label, dropped", item))
        elif not labels:
            drawing.drop("", "region without a label, dropped", item)
        else:
            try:
                _add(drawing, result, labels, group_of(result), item, size)
            except (TypeError, ValueError, OverflowError) as error:
                fault = (
                    f"is malformed ({error})" if type(error) is ValueError else "lacks a coordinate"
                )
                raise InputError(
                    f"{source}: the {result.kind} in {item} of {name} {fault}. "
                    "Correct it, or export it again."
                ) from error
    return drawing


def _add(
    drawing: Drawing,
    result: _Result,
    labels: Sequence[str],
    group: int,
    item: str,
    size: tuple[int, int],
) -> None:
    value: Any = result.value
    across, down = size[0] / 100, size[1] / 100
    if result.kind == "keypoint":
        keypoint = value.x * across, value.y * down, 1 if result.is_noted(_HIDDEN) else 2
        drawing.poses.append(Pose(item, group, dict.fromkeys(labels, keypoint)))
        return
    shape = Shape("", group=group, is_crowd=result.is_noted(*CROWD_WORDS))
    if result.kind in ("brush", "magicwand"):
        if not value.rle:
            drawing.drop("", "brush region has no rle, dropped", item)
            return
        if size[0] * size[1] > MAX_PIXELS:
            raise ValueError(f"the image has over {MAX_PIXELS:,} pixels")
        shape.rle = patch_rle(brush.decode(value.rle, size), 0, 0, size)
    else:
        shape.points = _points(result.kind, value, across, down)
        shape.is_outline = result.kind != "rectangle"
    drawing.shapes += [replace(shape, name=label) for label in labels]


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


def write_label_studio(destination: Destination) -> None:
    """Write the tasks of each split, their images as local files, and the labelling config.

    Objects with scores are predictions, so that their tasks are still to be done.
    """
    used, count = {"rectangle"}, 0
    for split, items in destination.splits.items():
        tasks = []
        for item in items:
            destination.add_image(item, f"images/{split}")
            results = [
                result
                for number, instance in enumerate(item.instances, 1)
                for result in _results(instance, f"object{number}", destination)
            ]
            used.update(result["from_name"] for result in results)
            url = "/data/local-files/?d=" + quote(f"images/{split}/{item.name}")
            count += 1
            task: dict[str, Any] = {"id": count, "data": {"image": url}}
            if destination.has_scores:
                mean = round(fmean([one.score or 0 for one in item.instances] or [0]), 4)
                task["predictions"] = [{"model_version": _MODEL, "score": mean, "result": results}]
            else:
                task["annotations"] = [{"id": count, "result": results}]
            tasks.append(task)
        # Under a split's name, predictions would be preferred to a corrected export beside them.
        name = "tasks" if destination.has_scores and split == "train" else split
        destination.write(f"{name}.json", msgspec.json.encode(tasks))
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    keypoints = keypoint_names(destination)
    for kind in filter(used.__contains__, _CONTROLS):
        control = SubElement(view, _CONTROLS[kind], name=kind, toName="image")
        for index, name in enumerate(
            keypoints if kind == "keypoint" else destination.classes.names
        ):
            order = {"model_index": str(index)} if kind == "keypoint" else {}
            SubElement(control, "Label", order, value=name)
    destination.write_xml(_CONFIG, view)


def _results(instance: Instance, id: str, destination: Destination) -> Iterator[dict[str, Any]]:
    """An object's first region is the parent of its others."""
    whole = parts_of(instance, destination)
    parts = cut_to_image(whole, instance.size)
    if (parts.box, parts.polygons, parts.keypoints) != (whole.box, whole.polygons, whole.keypoints):
        destination.lose("objects were cut off at the edge of their image")
    width, height = instance.size

    def percent(x: float, y: float) -> tuple[float, float]:
        return min(max(100 * x / width, 0), 100), min(max(100 * y / height, 0), 100)

    shapes: list[tuple[str, dict[str, Any]]] = []
    if parts.box:
        left, top, right, bottom = parts.box
        numbers = (*percent(left, top), *percent(right - left, bottom - top), 0)
        shapes.append(("rectangle", dict(zip(("x", "y", "width", "height", "rotation"), numbers))))
    for polygon in parts.polygons:
        shapes.append(("polygon", {"points": [percent(*xy) for xy in polygon], "closed": True}))
    if parts.patch is not None:
        shapes.append(
            ("brush", {"format": "rle", "rle": brush.encode(instance.window(), instance.size)})
        )
    regions = [(*shape, instance.name, CROWD if instance.is_crowd else "") for shape in shapes]
    for name, (x, y, visibility) in parts.keypoints.items():
        value = dict(zip(("x", "y", "width"), (*percent(x, y), 0.5)))
        regions.append(("keypoint", value, name, _HIDDEN if visibility < 2 else ""))
    for number, (kind, value, label, note) in enumerate(regions):
        yield {
            **({"id": f"{id}_{number}", "parentID": id} if number else {"id": id}),
            "type": f"{kind}labels",
            "from_name": kind,
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "value": value | {f"{kind}labels": [label]},
            **({"meta": {"text": [note]}} if note else {}),
            **({} if instance.score is None else {"score": instance.score}),
        }


FORMAT = Format(
    "Label Studio",
    recognises=_is_export,
    read=lambda path, _: read_label_studio(path),
    suffixes=(".json",),
    writers={"label-studio": write_label_studio},
)
