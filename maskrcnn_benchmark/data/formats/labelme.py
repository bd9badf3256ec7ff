"""Read and write labelme's own files, which X-AnyLabeling shares: a JSON file for each image."""

import base64
import hashlib
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, TypedDict

import msgspec
import numpy as np
from PIL import Image

from maskrcnn_benchmark.data.formats.drawings import (
    CROWD,
    CROWD_WORDS,
    Drawing,
    Point,
    Pose,
    Shape,
    ellipse,
    normalized_name,
    patch_rle,
    tabulate,
)
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.pairing import LabelFiles, absent_image, pair_files
from maskrcnn_benchmark.data.formats.parsing import head, read_json, read_lines
from maskrcnn_benchmark.data.formats.parts import keypoint_names, parts_of
from maskrcnn_benchmark.data.formats.writing import MOST_PNG_PIXELS, Destination, Instance
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.files import atomic_write, cache_dir

_KEY = re.compile(rb'\s*\{.*?"(shapes|imageData|imagePath)"\s*:', re.DOTALL)
_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_ROTATED_BOXES = ("oriented_rectangle", "rotation")
_BOXES = ("rectangle", "cuboid", *_ROTATED_BOXES)
_OUTLINES = ("polygon", "quadrilateral")
_HIDDEN_WORDS = ("occluded", "hidden", "invisible", "difficult")
_IGNORE = "__ignore__"
_BACKGROUND = "_background_"
_CLASS_LIST = "labels.txt"
_KEYPOINT_LIST = "keypoints.txt"
_VERSION = "5.5.0"
_UNDECODABLE = (ValueError, OverflowError, OSError, SyntaxError, Image.DecompressionBombError)


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, object] | None = None
    difficult: bool | None = None
    mask: str | None = None
    score: float | str | None = None

    def is_flagged(self, words: Sequence[str]) -> bool:
        """Whether a flag named by one of `words` is set. X-AnyLabeling's `difficult` is any."""
        if not self.flags:
            return bool(self.difficult)
        flags = (name.lower() for name, value in self.flags.items() if value is True)
        return bool(self.difficult) or any(flag in words for flag in flags)


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None


class _Embedded(msgspec.Struct, rename="camel"):
    """The part of a labelme file that may hold a copy of its image, in base64."""

    image_data: str | None = None


class _WrittenShape(TypedDict):
    label: str
    points: Sequence[Point]
    group_id: int | None
    description: str
    shape_type: str
    flags: dict[str, bool]
    mask: str | None
    score: NotRequired[float]
    difficult: NotRequired[bool]
    direction: NotRequired[float]
    """The angle of a rotated box's first edge, in radians clockwise."""


def is_labelme(path: Path) -> bool:
    """Whether a file starts with the keys of labelme's JSON, and not with COCO's."""
    start = head(path)
    return bool(_KEY.match(start)) and not _COCO_KEY.search(start)


def read_labelme(folder: Path, split: str | None = None) -> AnnotationTable:
    """Read the labelme files at any depth in a folder, or those of one split.

    An image without a file has not been labelled, and is left out.
    """
    every = pair_files(folder, _LABEL_FILES)
    pairs = every.of_split(split)
    labels = sorted([*pairs.images, *pairs.lone])
    top = Path(os.path.commonpath({os.path.abspath(folder), *map(os.path.dirname, labels)}))
    unpacked = cache_dir("images").absolute() / hashlib.sha256(os.fsencode(top)).hexdigest()[:32]
    drawings = []
    read = []
    unread = []
    embedded = []
    imageless = []
    for label in labels:
        path = Path(label)
        content = read_json(path, _File, "a labelme file")
        # Renaming a pair of files leaves the old name inside, so that name counts only second.
        if image := pairs.images.get(label) or _written_image(path, content):
            name = Path(os.path.relpath(image, folder)).as_posix()
            drawings.append(_drawing(path, content, folder, name))
        elif copy := _unpack(path, unpacked / path.relative_to(top)):
            drawings.append(_drawing(path, content, folder, copy.as_posix()))
            embedded.append((drawings[-1], copy))
        elif every.lacks_all_images and content.image_width and content.image_height:
            imageless.append((path, content))
            continue
        else:
            unread.append(label)
            continue
        read.append(label)
    if drawings:
        unread += [str(path) for path, _ in imageless]
    else:  # Whatever needs the images says that they are missing.
        for path, content in imageless:
            name = os.path.relpath(absent_image(str(path), content.image_path), folder)
            drawings.append(_drawing(path, content, folder, Path(name).as_posix()))
            read.append(str(path))
    root = folder
    if embedded and len(embedded) == len(drawings):
        root = unpacked  # Names within it are the same on every machine, and so is a hold-out.
        for drawing, copy in embedded:
            drawing.file_name = copy.relative_to(root).as_posix()
    classes, keypoints, lists = _listed_names(top, read, drawings)
    table = tabulate(folder, root, drawings, classes, keypoints)
    return replace(table, accounts=Accounts(read, lists, unread))


def _written_image(path: Path, content: _File) -> str | None:
    """The path of the image that a file's `imagePath` names, or None if it does not exist."""
    image = path.parent / (content.image_path or "").replace("\\", "/")
    return str(image) if image.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(image) else None


def _unpack(path: Path, place: Path) -> Path | None:
    """Save the image that a file embeds at `place`, with the image's suffix, and return that path.

    The result is None if the file embeds no image.
    """
    text = read_json(path, _Embedded, "a labelme file").image_data
    if not text:
        return None
    try:
        data = base64.b64decode(text.rpartition(",")[2])  # Some tools write a data URL.
        with Image.open(io.BytesIO(data)) as image:
            kind = str(image.format).lower()
    except _UNDECODABLE as error:
        raise InputError(
            f"The imageData of {path} is not an image. Put the image file beside it."
        ) from error
    copy = place.with_suffix(".jpg" if kind in ("jpeg", "mpo") else f".{kind}")
    try:
        if not copy.is_file() or copy.read_bytes() != data:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(copy) as file:
                file.write(data)
    except OSError as error:
        raise InputError(
            f"Cannot save the image embedded in {path} as {copy}: {error.strerror}. "
            "Set MASKRCNN_CACHE to a folder that can be written."
        ) from error
    return copy


def _listed_names(
    top: Path, labels: Sequence[str], drawings: Sequence[Drawing]
) -> tuple[list[str], list[str], list[str]]:
    """The classes and keypoints in the nearest lists above the labels, and those lists' paths.

    A list counts if it starts as labelme's own do, or lies within `top` and has a name in use.
    """
    used = {normalized_name(name) for name in {shape.name for d in drawings for shape in d.shapes}}
    inner = Path(os.path.commonpath(set(map(os.path.dirname, labels)) or [top]))
    for folder in (up for up in (inner, *inner.parents) if up.is_relative_to(top.parent)):
        classes = _read_names(folder / _CLASS_LIST)
        keypoints = _read_names(folder / _KEYPOINT_LIST)
        if classes[:1] != [_IGNORE] and (
            used.isdisjoint(classes) or not folder.is_relative_to(top)
        ):
            continue
        for marker in (_IGNORE, _BACKGROUND):
            if classes[:1] == [marker]:
                classes = classes[1:]
        if keypoints:
            return classes, keypoints, [str(folder / _CLASS_LIST), str(folder / _KEYPOINT_LIST)]
        points = {
            normalized_name(name) for d in drawings for pose in d.poses for name in pose.keypoints
        }
        keypoints = [name for name in classes if name in points]
        classes = [name for name in classes if name in used or name not in points]
        return classes, keypoints, [str(folder / _CLASS_LIST)]
    return [], [], []


def _read_names(path: Path) -> list[str]:
    """The names in a list, one a line. It only orders them, so an unreadable one gives none."""
    try:
        return [normalized_name(line) for line in read_lines(path)]
    except InputError:
        return []


def _drawing(path: Path, content: _File, root: Path, file_name: str) -> Drawing:
    """Convert the shapes of the labelme file `path`, whose image is `root / file_name`."""
    drawing = Drawing(file_name, content.image_width, content.image_height)
    for number, shape in enumerate(content.shapes, 1):
        kind = shape.shape_type or "polygon"
        points = shape.points
        name = str(shape.label)
        item = f"shape {number}"
        group = None if shape.group_id in (None, "") else str(shape.group_id)
        is_crowd = shape.is_flagged(CROWD_WORDS)
        found = Shape(name, points, is_outline=kind in _OUTLINES, group=group, is_crowd=is_crowd)
        found.is_rotated = kind in _ROTATED_BOXES
        if isinstance(shape.score, float):
            found.score = shape.score
        if kind in _BOXES or kind in _OUTLINES:
            drawing.shapes.append(found)
        elif kind == "circle":
            if len(points) != 2:
                raise InputError(
                    f"{path}: shape {number} is a circle of {len(points)} points. "
                    "It takes its centre and a point on its edge."
                )
            radius = math.dist(points[0], points[1])
            outline = ellipse(points[0], radius, radius)
            drawing.shapes.append(replace(found, points=outline, is_outline=True))
        elif kind == "mask" and shape.mask and points:
            size = drawing.width or 0, drawing.height or 0
            if min(size) <= 0:
                size = read_size(root / file_name)
            rle = _rle(shape.mask, points, size, f"{path}: the mask of shape {number}")
            drawing.shapes.append(replace(found, points=(), rle=rle))
        elif kind == "mask":
            drawing.repairs.append(("mask shape has no pixels, taken as a box", item))
            drawing.shapes.append(found)
        elif kind == "point" and len(points) == 1:
            is_hidden = (
                shape.is_flagged(_HIDDEN_WORDS) or (shape.flags or {}).get("visible") is False
            )
            x, y = points[0]
            keypoint = (x, y, 1 if is_hidden else 2)
            drawing.poses.append(Pose(f"{item} ({name})", group, {name: keypoint}))
        else:
            drawing.skip(name, kind, item)
    return drawing


def _rle(text: str, corners: Sequence[Point], size: tuple[int, int], place: str) -> Rle:
    """Convert a mask shape to an RLE of the whole image. `place` names the shape in the error.

    `text` is a base64 PNG of the patch between the `corners`, which labelme cuts to whole numbers.
    """
    try:
        with Image.open(io.BytesIO(base64.b64decode(text))) as image:
            patch = np.atleast_3d(np.asarray(image))[..., :3].any(axis=2)
        left, top = (int(min(values)) for values in zip(*corners, strict=True))
        return patch_rle(np.asarray(patch), left, top, size)
    except _UNDECODABLE as error:
        raise InputError(f"{place} cannot be read ({error}). Draw it again.") from error


def write_labelme(destination: Destination) -> None:
    """Write a folder for each split, with each image beside its file, and the lists of names."""
    names = [" ".join(name.splitlines()) for name in destination.classes.names]
    if changed := set(names) - set(destination.classes.names):
        destination.lose("class names' line breaks", len(changed))
    destination.write(_CLASS_LIST, "".join(f"{n}\n" for n in (_IGNORE, _BACKGROUND, *names)))
    if keypoints := keypoint_names(destination):
        destination.write(_KEYPOINT_LIST, "".join(f"{name}\n" for name in keypoints))
    for split, items in destination.splits.items():
        for item in items:
            destination.add_image(item, split)
            content: dict[str, object] = {
                "version": _VERSION,
                "flags": {},
                "shapes": [
                    shape
                    for group, instance in enumerate(item.instances, 1)
                    for shape in _shapes(instance, group, destination)
                ],
                "imagePath": item.name,
                "imageData": None,
                "imageHeight": item.size[1],
                "imageWidth": item.size[0],
            }
            text = msgspec.json.format(msgspec.json.encode(content))
            destination.write(f"{split}/{item.stem}.json", text)


def _shapes(instance: Instance, group: int, destination: Destination) -> Iterator[_WrittenShape]:
    """Yield the shapes of one object. If there are several, they share the `group` id."""
    # labelme cannot edit a mask of pixels, so a model's detections are polygons.
    largest_patch = MOST_PNG_PIXELS if instance.score is None else 0
    parts = parts_of(instance, destination, largest_patch)
    if instance.name == _IGNORE:
        destination.lose("objects of the class __ignore__, which labelme passes over")

    def shape(kind: str, points: Sequence[Point]) -> _WrittenShape:
        """A shape of this type with the object's label, group, crowd flag and score."""
        written: _WrittenShape = {
            "label": " ".join(instance.name.splitlines()),
            "points": points,
            "group_id": group if parts.are_several else None,
            "description": "",
            "shape_type": kind,
            "flags": {CROWD: True} if instance.is_crowd else {},
            "mask": None,
        }
        if instance.score is not None:
            written["score"] = instance.score
        return written

    if parts.rotated_box:
        rotation = shape("rotation", parts.rotated_box)
        (x, y), (next_x, next_y) = parts.rotated_box[:2]
        rotation["direction"] = math.atan2(next_y - y, next_x - x) % math.tau
        yield rotation
    if parts.box:
        yield shape("rectangle", [parts.box[:2], parts.box[2:]])
    for polygon in parts.polygons:
        yield shape("polygon", polygon)
    if parts.patch is not None:
        left, top = parts.origin
        height, width = parts.patch.shape
        png = io.BytesIO()
        Image.fromarray(parts.patch).save(png, "PNG")
        mask = shape("mask", [parts.origin, (left + width - 1, top + height - 1)])
        mask["mask"] = base64.b64encode(png.getvalue()).decode()
        yield mask
    for name, (x, y, visibility) in parts.keypoints.items():
        is_hidden = visibility < 2
        point = shape("point", [(x, y)])
        point["label"] = name
        point["flags"] = {"occluded": True} if is_hidden else {}
        point["difficult"] = is_hidden
        yield point


def _named_image(path: Path) -> str:
    """The `imagePath` in a labelme file, or "" if it has none."""
    return read_json(path, _File, "a labelme file").image_path or ""


def _recognises(path: Path) -> bool:
    """Whether a path is one of labelme's JSON files."""
    return path.suffix.lower() == ".json" and is_labelme(path)


def _read(source: Path, split: str | None) -> AnnotationTable:
    """Read a folder of labelme files. A single file is refused."""
    if not source.is_dir():
        raise InputError(f"{source} is labelme's file for one image. Name its folder.")
    return read_labelme(source, split)


_LABEL_FILES = LabelFiles(".json", is_labelme, _named_image)
FORMAT = Format(
    "labelme",
    read=_read,
    recognises=_recognises,
    label_files=_LABEL_FILES,
    writers={"labelme": write_labelme},
)
