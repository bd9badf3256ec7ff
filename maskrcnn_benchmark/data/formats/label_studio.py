"""Read Label Studio's own JSON: a list of tasks, with coordinates in percent."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import msgspec

from maskrcnn_benchmark.data.formats import brush
from maskrcnn_benchmark.data.formats.drawings import (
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
from maskrcnn_benchmark.data.formats.label_studio_writer import (
    CONFIG,
    HIDDEN,
    PREVIEW_OF,
    PREVIEWS,
    write_label_studio,
)
from maskrcnn_benchmark.data.formats.parsing import files_in, head, read_json, read_xml, required
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_KEY = re.compile(rb'\s*\[.*?"(annotations|annotation_id|original_width)"\s*:', re.DOTALL)
_TO_IMPORT = re.compile(rb'\s*\[.*?"data"\s*:.*?"predictions"\s*:', re.DOTALL)
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
_KINDS = ("rectangle", "polygon", "ellipse", "brush", "magicwand", "keypoint")
_NOT_SHAPES = (
    "labels",
    "choices",
    "textarea",
    "taxonomy",
    "rating",
    "number",
    "relation",
    "datetime",
    "pairwise",
    "ranker",
)


class _Value(msgspec.Struct):
    """The geometry, in percent, and the labels of a result. Its type says which fields it has."""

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
    """One entry of an annotation: a region, or something else such as a choice or a relation."""

    type: str
    id: str | int | None = None
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: int | None = None
    original_height: int | None = None
    to_name: str | None = None
    parent: str | int | None = msgspec.field(default=None, name="parentID")
    meta: _Meta | None = None
    origin: str | None = None
    """Where the region came from. This is "prediction" until it is edited."""

    @property
    def kind(self) -> str:
        """The result's type without the ending "labels", such as "rectangle"."""
        return self.type.removesuffix("labels")

    def is_noted(self, *words: str) -> bool:
        """Whether the region's note is one of the words."""
        if self.meta is None or not self.meta.text:
            return False
        notes = [self.meta.text] if isinstance(self.meta.text, str) else self.meta.text
        return any(note in words for note in notes)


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
    """One image of an export, with the annotations that people made of it."""

    data: dict[str, object]
    annotations: list[_Annotation] | None = None


class _Prelabelled(msgspec.Struct):
    """A task to be imported. An export has `annotations`, and its predictions never count."""

    data: dict[str, object]
    predictions: list[_Annotation] | None = None


def _is_export(path: Path) -> bool:
    """Whether a file starts like a list of Label Studio's tasks, exported or to be imported."""
    return path.suffix.lower() == ".json" and any(k.match(head(path)) for k in (_KEY, _TO_IMPORT))


def read_label_studio(source: Path) -> AnnotationTable:
    """Read a JSON export, or a list of tasks with predictions that is still to be imported.

    Of a task's annotations, the one marked as ground truth counts, or else the last.
    """
    tasks = read_json(source, list[_Task], "Label Studio's JSON export (JSON-MIN is not read)")
    are_predictions = all(task.annotations is None for task in tasks)
    if are_predictions:
        given = read_json(source, list[_Prelabelled], "a list of tasks for Label Studio")
        tasks = [_Task(task.data, task.predictions) for task in given]
    written = [_image_of(task, f"{source}: task {n}") for n, task in enumerate(tasks, 1)]
    root, names = _locate(source, written)
    drawings = []
    repairs = []
    for task, name in zip(tasks, names, strict=True):
        done = [annotation for annotation in task.annotations or () if not annotation.was_cancelled]
        if not done:
            repairs.append(f"task was skipped or never annotated, left out: {name}")
            continue
        if len(done) > 1:
            repairs.append(f"task has several annotations, one kept: {name}")
        chosen = max(reversed(done), key=lambda annotation: bool(annotation.ground_truth))
        size = _size_of(task, chosen.result, root / name)
        drawing = _drawing(source, name, size, chosen.result)
        drawing.is_prelabelled = are_predictions or chosen.is_unchanged()
        drawings.append(drawing)
    configs = (source.with_suffix(f".{CONFIG}"), source.with_name(CONFIG))
    config = next(filter(os.path.isfile, configs), None)
    classes, keypoints = _listed_names(config) if config else ([], [])
    table = tabulate(source, root, drawings, classes, keypoints, repairs)
    if are_predictions:
        table = replace(table, predicted=tuple(table.image_ids))
    others = files_in(source.parent / PREVIEWS, ".jpg")
    if config:
        others.append(config)
    return replace(table, accounts=Accounts(others=[os.path.abspath(path) for path in others]))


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
    """The image's path, from the URL in a task's data. The URL is never fetched.

    `place` names the task in the error.
    """
    for value in (task.data.get(PREVIEW_OF), task.data.get("image"), *task.data.values()):
        if isinstance(value, str):
            path = unquote(value.split("?d=")[-1].partition("?")[0]).replace("\\", "/")
            if path.lower().endswith(IMAGE_SUFFIXES):
                return path.split("://")[-1].lstrip("/")
    raise InputError(f"{place} names no image file in its data. Export a project of images.")


def _locate(source: Path, names: Sequence[str]) -> tuple[Path, list[str]]:
    """Find the image files: their root folder, and the name of each in it.

    Uploading puts a random prefix before a name, which the user's own copies lack.
    """
    spellings = [names, [_UPLOAD_PREFIX.sub("", name) for name in names]]
    return max(
        (find_images(source, s, None) for s in spellings if len(set(s)) == len(set(names))),
        key=lambda found: sum(os.path.isfile(found[0] / name) for name in found[1]),
    )


def _size_of(task: _Task, results: Sequence[_Result], image: Path) -> tuple[int, int]:
    """The (width, height) of a task's image, as its regions state it or else from the file.

    Regions state the size of the image that was shown, so they do not count for a preview.
    """
    for result in results:
        size = result.original_width or 0, result.original_height or 0
        if min(size) > 0 and PREVIEW_OF not in task.data:
            return size
    return read_size(image)


def _drawing(source: Path, name: str, size: tuple[int, int], results: Sequence[_Result]) -> Drawing:
    """Convert the results of one annotation of the image `name`, of `size` (width, height)."""
    drawing = Drawing(name, *size)
    if len({result.to_name for result in results if result.kind in _KINDS} - {None}) > 1:
        raise InputError(
            f"{source}: the task of {name} has regions on several images. Give each its own task."
        )
    # With a Labels tag of its own, a region's class is a second result under the same id.
    apart = {result.id: result.value.labels for result in results if result.type == "labels"}

    def labels_of(result: _Result) -> list[str]:
        """The class names of a region, from its own value or from a separate Labels result."""
        inline = getattr(result.value, f"{result.kind}labels", None)
        return [str(label) for label in inline or apart.get(result.id) or ()]

    regions = {r.id: r for r in results if r.kind in _KINDS and r.id is not None}

    def group_of(result: _Result) -> int:
        """A key that is equal for the regions of one object.

        A keypoint belongs to its parent region, and so does a mask of the parent's class.
        """
        parent = regions.get(result.parent) if result.parent is not None else None
        if parent is None or result.kind == "rectangle":
            return id(result)
        if result.kind == "keypoint":
            return id(parent) if parent.kind == "keypoint" else group_of(parent)
        return id(parent if labels_of(parent) == labels_of(result) else result)

    for number, result in enumerate(results, 1):
        item = f"result {number}"
        labels = labels_of(result)
        if result.kind not in _KINDS:
            if result.type not in _NOT_SHAPES:
                drawing.skip(labels[0] if labels else "", result.type, item)
        elif not labels and result.kind == "keypoint" and result.parent is not None:
            drawing.repairs.append(("keypoint without a label, dropped", item))
        elif not labels:
            drawing.drop("", "region without a label, dropped", item)
        else:
            try:
                _add_region(drawing, result, labels, group_of(result), item, size)
            except (TypeError, ValueError, OverflowError) as error:
                fault = (
                    f"is malformed ({error})" if type(error) is ValueError else "lacks a coordinate"
                )
                raise InputError(
                    f"{source}: the {result.kind} in {item} of {name} {fault}. "
                    "Correct it, or export it again."
                ) from error
    return drawing


def _add_region(
    drawing: Drawing,
    result: _Result,
    labels: Sequence[str],
    group: int,
    item: str,
    size: tuple[int, int],
) -> None:
    """Add a region to the drawing: a keypoint as a pose, and any other as a shape for each label.

    `item` names the region in messages. A missing coordinate raises TypeError.
    """
    value = result.value
    across, down = size[0] / 100, size[1] / 100
    if result.kind == "keypoint":
        visibility = 1 if result.is_noted(HIDDEN) else 2
        keypoint = (required(value.x) * across, required(value.y) * down, visibility)
        drawing.poses.append(Pose(item, group, dict.fromkeys(labels, keypoint)))
        return
    shape = Shape("", group=group, is_crowd=result.is_noted(*CROWD_WORDS))
    if result.kind in ("brush", "magicwand"):
        if not value.rle:
            drawing.drop("", "brush region has no rle, dropped", item)
            return
        mask, left, top = brush.decode(value.rle, size)
        shape.rle = patch_rle(mask, left, top, size)
    else:
        shape.points = _points(result.kind, value, across, down)
        shape.is_outline = result.kind != "rectangle"
        shape.is_rotated = result.kind == "rectangle" and (value.rotation or 0) % 360 != 0
    drawing.shapes += [replace(shape, name=label) for label in labels]


def _points(kind: str, value: _Value, across: float, down: float) -> Sequence[tuple[float, float]]:
    """The outline in pixels of a polygon, an ellipse or a rectangle, with its rotation applied.

    `across` and `down` are the pixels in one percent of the image's width and height.
    """
    if kind == "polygon":
        return [(x * across, y * down) for x, y in required(value.points)]
    x, y = required(value.x) * across, required(value.y) * down
    if kind == "ellipse":
        points = ellipse((x, y), required(value.radius_x) * across, required(value.radius_y) * down)
    else:
        right = x + required(value.width) * across
        bottom = y + required(value.height) * down
        points = corners(x, y, right, bottom)
    return rotated(points, (x, y), value.rotation or 0)


FORMAT = Format(
    "Label Studio",
    recognises=_is_export,
    read=lambda path, _: read_label_studio(path),
    suffixes=(".json",),
    writers={"label-studio": write_label_studio},
)
