"""Read CVAT's XML for images or video.

One file holds a task, or a project with all its subsets.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.formats.cvat_tracks import GAP, frames_of
from maskrcnn_benchmark.data.formats.cvat_writer import RAW_LABELS, write_cvat
from maskrcnn_benchmark.data.formats.drawings import (
    CROWD_WORDS,
    Drawing,
    Point,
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
from maskrcnn_benchmark.data.formats.parsing import head, read_xml
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES, read_size
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.splits import split_in
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_ROOT = re.compile(rb"<annotations[\s>]")
_KINDS = ("box", "polygon", "ellipse", "mask", "cuboid")
_NOT_CLASSES = ("tag", "points", "polyline", "skeleton")
"""Labels of these types are classes only if some object has them."""
_CUBOID_CORNERS = [f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br")]
_FRAME_SUFFIXES = (".png", ".jpg", ".jpeg")


def _is_cvat(path: Path) -> bool:
    """Whether the file is XML that opens as CVAT's annotations do."""
    return path.suffix.lower() == ".xml" and bool(_ROOT.search(head(path)))


def _splits(source: Path) -> set[str] | None:
    """The splits that the file's subsets name, or None if all of it is training data."""
    splits = {split for split, _ in _images(source, _parse(source))}
    return splits if splits - {"train"} else None


def read_cvat(source: Path, split: str | None = None) -> AnnotationTable:
    """Read all images, or a split's. A subset that is named for no split is training data."""
    document = _parse(source)
    images = [
        image for image_split, image in _images(source, document) if split in (None, image_split)
    ]
    root, names = _locate(source, images)
    drawings = []
    repairs = []
    for image, name in zip(images, names, strict=True):
        if image.get(GAP):
            repairs.append(f"frame lies in a gap of a track, left out: {name}")
        else:
            drawings.append(_drawing(source, image, root, name))
    labels = [
        label for label in document.findall("meta/*/labels/label") if _label_name(label).strip()
    ]
    posed = {pose.name for drawing in drawings for pose in drawing.poses}
    alone = {pose.name for drawing in drawings for pose in drawing.poses if pose.group is None}
    classes = [
        _label_name(label)
        for label in labels
        if not label.findtext("parent")
        and (label.findtext("type") not in _NOT_CLASSES or _label_name(label) in alone)
    ]
    keypoints = [
        _label_name(label) for label in labels if (label.findtext("parent") or "") in posed
    ]
    table = tabulate(source, root, drawings, classes, keypoints, repairs)
    raw_labels = os.path.abspath(source.with_name(RAW_LABELS))
    if os.path.isfile(raw_labels):  # This package wrote the data set, with labels for every image.
        return replace(table, accounts=Accounts(others=[raw_labels]))
    if document.find("track") is not None:  # Objects come and go in a video.
        return table
    # A tag shows that somebody has seen its image.
    undrawn = [name for image, name in zip(images, names, strict=True) if not len(image)]
    return replace(table, accounts=Accounts(undrawn=undrawn))


def _label_name(label: Element) -> str:
    """The name in a `<label>` element."""
    return label.findtext("name", "")


def _parse(source: Path) -> Element:
    """Parse an XML file, and refuse it unless its root is CVAT's `<annotations>`."""
    document = read_xml(source)
    if document.tag != "annotations":
        raise InputError(
            f"{source} is not CVAT's XML, which starts with <annotations>. "
            "For VOC's XML files, name their folder."
        )
    return document


def _images(source: Path, document: Element) -> list[tuple[str, Element]]:
    """List each image or video frame as a pair of its split and its `<image>` element.

    A project gives a subset for each image, and a task one for all.
    """
    images = document.findall("image")
    if document.find("track") is not None:
        if images:
            raise InputError(
                f'{source} has both images and tracks. Export it as "CVAT for images".'
            )
        images = frames_of(source, document)
    shared = document.findtext("meta/*/subset") or ""
    return [(split_in(image.get("subset") or shared) or "train", image) for image in images]


def _locate(source: Path, images: Sequence[Element]) -> tuple[Path, list[str]]:
    """Find the image files: their root folder, and the name of each in it.

    Images may lie in their subsets' folders, and a video's frames are named without a suffix.
    """
    bare = [image.get("name", "").replace("\\", "/") for image in images]
    nested = [Path(i.get("subset", ""), n).as_posix() for i, n in zip(images, bare, strict=True)]
    spellings = [nested, bare]
    if not all(name.lower().endswith(IMAGE_SUFFIXES) for name in bare):
        spellings += [
            [name if name.lower().endswith(IMAGE_SUFFIXES) else name + suffix for name in names]
            for names in (nested, bare)
            for suffix in _FRAME_SUFFIXES
        ]
    return max(
        (find_images(source, spelling, None) for spelling in spellings),
        key=lambda found: sum(os.path.isfile(found[0] / name) for name in set(found[1])),
    )


def _drawing(source: Path, image: Element, root: Path, name: str) -> Drawing:
    """Convert an `<image>` element, whose file is `root / name`, with all its shapes."""
    place = "the image"
    try:
        width, height = (round(float(image.get(side) or 0)) for side in ("width", "height"))
        if min(width, height) <= 0 and image.find("mask") is not None:
            width, height = read_size(root / name)
        drawing = Drawing(name, width, height)
        for number, element in enumerate(image, 1):
            place = f"shape {number} ({element.tag}) of"
            if element.tag in _KINDS:
                drawing.shapes.append(_shape(element, (width, height)))
            elif element.tag in ("skeleton", "points"):
                drawing.poses.append(_pose(element, f"shape {number} ({element.tag})"))
            elif element.tag != "tag":
                drawing.skip(element.get("label", ""), element.tag, f"shape {number}")
    except InputError:
        raise
    except (KeyError, ValueError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source}: {place} {name} is malformed ({fault}). Correct it, or export it again."
        ) from error
    shapes = [element for element in image if element.tag != "tag"]
    drawing.is_prelabelled = bool(shapes) and all(map(_is_prelabel, shapes))
    return drawing


def _is_prelabel(element: Element) -> bool:
    """Whether a model made a shape, and nobody has edited it.

    An edit makes a shape's source "semi-auto" or "manual". An import may make it "file".
    """
    is_scored = element.find("attribute[@name='score']") is not None
    return element.get("source") == "auto" or (element.get("source") == "file" and is_scored)


def _group_id(element: Element) -> int | None:
    """A shape's `group_id`, or None if it is in no group."""
    return int(element.get("group_id") or 0) or None


def _points(element: Element) -> list[Point]:
    """Parse a shape's `points` attribute, "x,y;x,y;..."."""
    pairs = [pair.split(",") for pair in element.attrib["points"].split(";") if pair.strip()]
    return [(float(x), float(y)) for x, y in pairs]


def _shape(element: Element, size: tuple[int, int]) -> Shape:
    """Convert a box, ellipse, polygon, cuboid or mask element in an image of `size` (W, H)."""

    def numbers(*names: str) -> list[float]:
        """The element's attributes of these names, as floats."""
        return [float(element.attrib[name]) for name in names]

    shape = Shape(element.attrib["label"], group=_group_id(element))
    for attribute in element:
        if attribute.get("name", "").lower() in CROWD_WORDS:
            shape.is_crowd |= (attribute.text or "").strip().lower() in ("true", "1")
    degrees = float(element.get("rotation") or 0)
    if element.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        centre = (left + right) / 2, (top + bottom) / 2
        shape.points = rotated(corners(left, top, right, bottom), centre, degrees)
        shape.is_rotated = degrees % 360 != 0
    elif element.tag == "ellipse":
        x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
        shape.points = rotated(ellipse((x, y), x_radius, y_radius), (x, y), degrees)
        shape.is_outline = True
    elif element.tag == "polygon":
        shape.points = _points(element)
        shape.is_outline = True
    elif element.tag == "cuboid":
        shape.points = [(x, y) for x, y in (numbers(f"x{c}", f"y{c}") for c in _CUBOID_CORNERS)]
    else:
        counts = [int(count) for count in element.attrib["rle"].split(",")]
        place = [round(value) for value in numbers("left", "top", "width", "height")]
        shape.rle = _rle(counts, place, size)
    return shape


def _rle(counts: list[int], place: list[int], size: tuple[int, int]) -> Rle:
    """Convert a CVAT mask to an RLE of the whole image of `size` (width, height).

    `counts` are runs along the rows of a patch, whose `place` is left, top, width, height.
    """
    left, top, columns, rows = place
    if columns * rows > MAX_PIXELS:
        raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
    # Early versions of CVAT wrote the distance between a patch's first and last pixels.
    if sum(counts) == (columns + 1) * (rows + 1):
        columns, rows = columns + 1, rows + 1
    if min(columns, rows, *counts) < 0 or sum(counts) != columns * rows:
        raise ValueError("its rle does not add up to its width and height")
    patch = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(rows, columns)
    return patch_rle(patch, left, top, size)


def _pose(element: Element, item: str) -> Pose:
    """Convert a `<skeleton>` or `<points>` element to keypoints. `item` names it in messages.

    A skeleton names its points. Those of another shape are numbered, if there are several.
    """
    pose = Pose(item, _group_id(element), {}, label=element.get("label", ""))
    if element.tag == "skeleton":
        pose.name = element.attrib["label"]
    parts = element.findall("points") if pose.name else [element]
    for part in parts:
        if part.get("outside") != "1":
            label = part.attrib["label"]
            points = _points(part)
            visibility = 1 if part.get("occluded") == "1" else 2
            for number, (x, y) in enumerate(points, 1):
                name = f"{label} {number}" if len(points) > 1 else label
                pose.keypoints[name] = (x, y, visibility)
    return pose


FORMAT = Format(
    "CVAT",
    recognises=_is_cvat,
    read=read_cvat,
    suffixes=(".xml",),
    splits=_splits,
    writers={"cvat": write_cvat},
)
