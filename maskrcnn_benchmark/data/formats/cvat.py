"""Read "CVAT for images": one XML file, which for a project holds all its subsets."""

import os
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.formats.builder import Rle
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
from maskrcnn_benchmark.data.formats.parsing import head, read_xml
from maskrcnn_benchmark.data.splits import split_in
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

_ROOT = re.compile(rb"<annotations[\s>]")
_KINDS = ("box", "polygon", "ellipse", "mask")


def _is_cvat(path: Path) -> bool:
    return path.suffix.lower() == ".xml" and bool(_ROOT.search(head(path)))


def _splits(source: Path) -> set[str] | None:
    splits = {_split(image) for image in _parse(source).findall("image")}
    return splits if len(splits) > 1 else None


def read_cvat(source: Path, split: str | None = None) -> AnnotationTable:
    """Read all images, or a split's. A subset that is named for no split is training data."""
    document = _parse(source)
    images = [image for image in document.findall("image") if split in (None, _split(image))]
    bare = [image.get("name", "").replace("\\", "/") for image in images]
    nested = [Path(i.get("subset", ""), n).as_posix() for i, n in zip(images, bare, strict=True)]
    root, names = max(
        (find_images(source, spelling, None) for spelling in (nested, bare)),
        key=lambda found: sum(os.path.isfile(found[0] / name) for name in set(found[1])),
    )
    classes = [
        label.findtext("name", "")
        for label in document.findall("meta/*/labels/label")
        if label.findtext("type") != "tag" and not label.findtext("parent")
    ]
    drawings = [_drawing(source, image, name) for image, name in zip(images, names, strict=True)]
    return tabulate(source, root, drawings, [name for name in classes if name.strip()])


def _parse(source: Path) -> Element:
    document = read_xml(source)
    if document.tag != "annotations":
        raise InputError(
            f"{source} is not CVAT's XML, which starts with <annotations>. "
            "For VOC's XML files, name their folder."
        )
    if document.find("track") is not None:
        raise InputError(f'{source} holds video tracks. Export it as "CVAT for images".')
    return document


def _split(image: Element) -> str:
    return split_in(image.get("subset", "")) or "train"


def _drawing(source: Path, image: Element, name: str) -> Drawing:
    place = "the image"
    try:
        size = [round(float(image.get(side) or 0)) for side in ("width", "height")]
        drawing = Drawing(name, size[0], size[1])
        for number, element in enumerate(image, 1):
            place = f"shape {number} ({element.tag}) of"
            if element.tag in _KINDS:
                drawing.shapes.append(_shape(element, *size))
            elif element.tag != "tag":
                drawing.skip(element.tag, f"shape {number}")
    except (KeyError, ValueError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source}: {place} {name} is malformed ({fault}). Correct it, or export it again."
        ) from error
    return drawing


def _shape(element: Element, width: int, height: int) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    shape = Shape(element.attrib["label"], group=int(element.get("group_id") or 0) or None)
    degrees = float(element.get("rotation") or 0)
    if element.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        centre = (left + right) / 2, (top + bottom) / 2
        shape.points = rotated(corners(left, top, right, bottom), centre, degrees)
    elif element.tag == "ellipse":
        x, y, *radii = numbers("cx", "cy", "rx", "ry")
        shape.points, shape.is_outline = rotated(ellipse((x, y), *radii), (x, y), degrees), True
    elif element.tag == "polygon":
        pairs = [pair.split(",") for pair in element.attrib["points"].split(";") if pair.strip()]
        shape.points, shape.is_outline = [(float(x), float(y)) for x, y in pairs], True
    else:
        counts = [int(count) for count in element.attrib["rle"].split(",")]
        patch = [round(value) for value in numbers("left", "top", "width", "height")]
        shape.rle = _rle(counts, patch, width, height)
    return shape


def _rle(counts: list[int], patch: list[int], width: int, height: int) -> Rle:
    """Turn runs along the rows of a patch into runs down the columns of the image."""
    left, top, columns, rows = patch
    if width * height > MAX_PIXELS:
        raise ValueError(f"the image has over {MAX_PIXELS:,} pixels")
    if min(*patch, *counts) < 0 or left + columns > width or top + rows > height:
        raise ValueError("it reaches outside the image")
    if sum(counts) != columns * rows:
        raise ValueError("its rle does not add up to its width and height")
    inside = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(rows, columns)
    mask = np.zeros((width, height), bool)
    mask[left : left + columns, top : top + rows] = inside.T
    changes = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return Rle(np.diff(changes, prepend=0, append=mask.size).tolist(), (height, width))


FORMAT = Format(
    "CVAT",
    recognises=_is_cvat,
    read=read_cvat,
    suffixes=(".xml",),
    splits=_splits,
)
