"""Read the JSON of the VGG Image Annotator (VIA) 1 and 2: an export, or a project file."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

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
from maskrcnn_benchmark.data.formats.parsing import folded, head, read_json, required
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_KEY = re.compile(
    rb'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes|base64_img_data)"\s*:'
)
_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_CLASS_WORDS = ("class", "label", "categor", "type", "name", "object")
"""Words in the name of the attribute that holds the class, the likeliest first."""
_NOT_CLASS = re.compile(
    r"(instance|track|group|object|region)?[-_ ]?(id|number)"
    r"|notes?|comments?|description|image_quality|occluded|truncated|difficult"
)
_DEFAULTS = {"name": "not_defined", "type": "unknown"}
"""What VIA's sample attributes hold until they are set."""
_ONLY_CLASS = "object"
_MOST_GAP = 0.1
"""A polyline is an outline if its ends are no further apart than this share of its length."""


class _Geometry(msgspec.Struct):
    """A region's shape. Its `name`, such as "rect", says which of the other fields it has."""

    name: str = "no shape"
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    cx: float | None = None
    cy: float | None = None
    r: float | None = None
    rx: float | None = None
    ry: float | None = None
    theta: float | None = None
    all_points_x: list[float] | None = None
    all_points_y: list[float] | None = None


class _Region(msgspec.Struct):
    shape_attributes: _Geometry
    region_attributes: dict[str, object] | None = None


class _Image(msgspec.Struct):
    filename: str
    size: int | str | None = None
    """The file's length in bytes, or -1."""
    regions: list[_Region | None] | dict[str, _Region | None] | None = None

    def drawn(self) -> list[_Region]:
        """The image's regions, which VIA 1 keeps in a dictionary and VIA 2 in a list."""
        regions = self.regions.values() if isinstance(self.regions, dict) else self.regions
        return [region for region in regions or () if region]


class _Attribute(msgspec.Struct):
    options: dict[str, object] = {}


class _Attributes(msgspec.Struct):
    region: dict[str, _Attribute] = {}


class _Core(msgspec.Struct):
    default_filepath: str = ""


class _Settings(msgspec.Struct):
    core: _Core = msgspec.field(default_factory=_Core)


class _Project(msgspec.Struct, rename=lambda name: f"_via_{name}"):
    img_metadata: dict[str, _Image] | None = None
    attributes: _Attributes = msgspec.field(default_factory=_Attributes)
    settings: _Settings = msgspec.field(default_factory=_Settings)


def is_via(path: Path) -> bool:
    """Whether a file is JSON that starts with VIA's keys, and not with COCO's."""
    start = head(path) if path.suffix.lower() == ".json" else b""
    is_object = start.lstrip().startswith(b"{")
    return is_object and bool(_KEY.search(start)) and not _COCO_KEY.search(start)


def read_via(source: Path) -> AnnotationTable:
    """Read a VIA export or project file.

    An image without regions is background. Without a class attribute there is one class.
    """
    project = read_json(source, _Project, "a VIA file")
    entries = project.img_metadata
    if entries is None:
        entries = read_json(source, dict[str, _Image], "a VIA file")
    images = _regions_by_image(source, entries.values())
    key, repairs = _class_attribute(source, [r for regions in images.values() for r in regions])
    # An option's id is its name, unless it is a number with a description.
    options = {
        id: str(text) if id.isdigit() and text else id
        for id, text in project.attributes.region.get(key or "", _Attribute()).options.items()
        if id.strip() and id != _DEFAULTS.get(key or "")
    }
    root, names = _locate(source, list(images), project.settings.core.default_filepath)
    drawings = []
    for name, regions in zip(names, images.values(), strict=True):
        if regions or os.path.isfile(root / name):
            drawings.append(_drawing(source, name, regions, key, options))
        else:
            repairs.append(f"image has neither regions nor a file, left out: {name}")
    table = tabulate(source, root, drawings, list(options.values()), repairs=repairs)
    undrawn = [name for name, regions in zip(names, images.values(), strict=True) if not regions]
    return replace(table, accounts=Accounts(undrawn=undrawn))


def _regions_by_image(source: Path, entries: Iterable[_Image]) -> dict[str, list[_Region]]:
    """Gather the regions of each image file, by its name.

    VIA tells images apart by name and length, so one name may have several entries.
    """
    images: dict[str, list[_Region]] = {}
    lengths: dict[str, int] = {}
    for entry in entries:
        name = entry.filename.replace("\\", "/")
        regions = entry.drawn()
        has_length = regions and isinstance(entry.size, int) and entry.size > 0
        if has_length and lengths.setdefault(name, int(entry.size or 0)) != entry.size:
            raise InputError(
                f"{source} has regions for two different images named {name}. Rename one of them."
            )
        images.setdefault(name, []).extend(regions)
    return images


def _locate(source: Path, names: Sequence[str], folder: str) -> tuple[Path, list[str]]:
    """Find the image files, in the project's default `folder` or not: their root and names."""
    prefixed = [Path(folder.replace("\\", "/"), name).as_posix() for name in names]
    return max(
        (find_images(source, spelling, None) for spelling in (prefixed, names)),
        key=lambda found: sum(os.path.isfile(found[0] / name) for name in found[1]),
    )


def _values(region: _Region, key: str) -> list[str]:
    """The values of a region's attribute `key`: its text, or the checkboxes that are ticked."""
    value = (region.region_attributes or {}).get(key)
    values = [id for id, ticked in value.items() if ticked] if isinstance(value, dict) else [value]
    texts = (str(value).strip() for value in values if value is not None)
    return [text for text in texts if text]


def _class_attribute(source: Path, regions: Sequence[_Region]) -> tuple[str | None, list[str]]:
    """The attribute that holds the classes, and a repair if there was a choice."""
    used = {
        key
        for region in regions
        for key in region.region_attributes or ()
        if _values(region, key) not in ([], [_DEFAULTS.get(key)])
    }
    keys = sorted(key for key in used if not _NOT_CLASS.fullmatch(folded(key)))
    if len(keys) < 2:
        return next(iter(keys), None), []
    for word in _CLASS_WORDS:
        likely = [key for key in keys if word in folded(key)]
        likely = [key for key in likely if folded(key) == word] or likely
        if len(likely) == 1:
            choice = f"{likely[0]}, of {', '.join(keys)}"
            return likely[0], [f"regions have several attributes, one taken as the class: {choice}"]
        if likely:
            break
    raise InputError(
        f"{source}: the class of a region could be in any of the attributes {', '.join(keys)}. "
        'Rename the right one to "class".'
    )


def _drawing(
    source: Path, name: str, regions: Sequence[_Region], key: str | None, options: dict[str, str]
) -> Drawing:
    """Convert the regions of the image `name`.

    `key` is the attribute that holds the class, and `options` gives the class name for its values.
    """
    drawing = Drawing(name, None, None)
    for number, region in enumerate(regions, 1):
        kind = region.shape_attributes.name
        place = f"region {number}"
        try:
            points = _points(region.shape_attributes)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{source}: the {kind} in {place} of {name} lacks a coordinate. "
                "Correct it, or export it again."
            ) from error
        labels = [_ONLY_CLASS] if key is None else _values(region, key)
        labels = [options.get(n, n) for n in labels if n != _DEFAULTS.get(key or "")]
        if not labels:
            drawing.drop("", "region has no class, dropped", f"{place} has no {key}")
        for label in labels:
            if points:
                drawing.shapes.append(Shape(label, points, is_outline=kind != "rect"))
            else:
                drawing.skip(label, kind, place)
    return drawing


def _points(shape: _Geometry) -> Sequence[tuple[float, float]]:
    """A shape's outline, or nothing for a point or an open line.

    A missing coordinate raises TypeError.
    """
    if shape.name == "rect":
        x, y = required(shape.x), required(shape.y)
        return corners(x, y, x + required(shape.width), y + required(shape.height))
    if shape.name in ("circle", "ellipse"):
        centre = (required(shape.cx), required(shape.cy))
        if shape.name == "circle":
            radius = required(shape.r)
            return ellipse(centre, radius, radius)
        outline = ellipse(centre, required(shape.rx), required(shape.ry))
        return rotated(outline, centre, math.degrees(shape.theta or 0))
    if shape.name not in ("polygon", "polyline"):
        return ()
    points = list(zip(required(shape.all_points_x), required(shape.all_points_y), strict=True))
    if shape.name == "polyline" and points:
        length = sum(math.dist(*pair) for pair in pairwise(points))
        if math.dist(points[0], points[-1]) > _MOST_GAP * length:
            return ()
    return points


FORMAT = Format("VIA", read=lambda path, _: read_via(path), recognises=is_via, suffixes=(".json",))
