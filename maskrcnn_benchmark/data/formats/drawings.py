"""Tabulate what labelling tools save: named shapes on images, with no ids and no areas."""

import math
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from maskrcnn_benchmark.data.formats.builder import Rle, TableBuilder
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

Point = tuple[float, float]

_ELLIPSE_VERTICES = 48


@dataclass
class Shape:
    """A shape in pixels. Those of one name and `group` in an image are parts of one object."""

    name: str
    points: Sequence[Point] = ()
    is_outline: bool = False
    """Whether `points` are a polygon, or only what a box encloses."""
    group: Hashable = None
    rle: Rle | None = None
    keypoints: Sequence[float] = ()


@dataclass
class Drawing:
    file_name: str
    width: int | None
    height: int | None
    shapes: list[Shape] = field(default_factory=list)
    repairs: list[tuple[str, str]] = field(default_factory=list)
    """What happened, and to which item."""

    def skip(self, kind: str, item: str) -> None:
        self.repairs.append(("shape is not a box or a mask, dropped", f"{item} ({kind})"))


def tabulate(
    source: Path,
    root: Path,
    drawings: Iterable[Drawing],
    names: Sequence[str] = (),
    keypoint_names: Sequence[str] = (),
    repairs: Iterable[str] = (),
) -> AnnotationTable:
    """The classes are `names`, then the other names in use, sorted. An image's id is its name."""
    drawings = list(drawings)
    listed = dict.fromkeys(map(_plain, names))
    used = {_plain(shape.name) for drawing in drawings for shape in drawing.shapes}
    labels = {name: n for n, name in enumerate([*listed, *sorted(used - set(listed))], 1)}
    builder = TableBuilder(source, root, derives=True)
    for name, label in labels.items():
        builder.add_class(label, name, keypoint_names)
    for repair in repairs:
        builder.add_repair(repair)
    added = set()
    for drawing in drawings:
        image = drawing.file_name
        if image in added:
            builder.add_repair(f"image listed twice, kept once: {image}")
            continue
        added.add(image)
        builder.add_image(image, image, drawing.width, drawing.height)
        for what, item in drawing.repairs:
            builder.add_repair(f"{what}: {image}, {item}")
        for number, parts in enumerate(_objects(drawing.shapes), 1):
            if not (name := _plain(parts[0].name)):
                raise InputError(f"{source}: object {number} of {image} has no label. Give it one.")
            polygons = [[v for xy in p.points for v in xy] for p in parts if p.is_outline]
            is_boxed = any(part.points and not part.is_outline for part in parts)
            builder.add_object(
                image,
                labels[name],
                id=number,
                box=_bounds([xy for part in parts for xy in part.points]) if is_boxed else None,
                mask=polygons or [part.rle for part in parts if part.rle],
                keypoints=parts[0].keypoints,
            )
    return builder.build()


def corners(left: float, top: float, right: float, bottom: float) -> list[Point]:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def ellipse(centre: Point, x_radius: float, y_radius: float) -> list[Point]:
    angles = (math.tau * n / _ELLIPSE_VERTICES for n in range(_ELLIPSE_VERTICES))
    return [
        (centre[0] + x_radius * math.cos(a), centre[1] + y_radius * math.sin(a)) for a in angles
    ]


def rotated(points: Sequence[Point], pivot: Point, degrees: float) -> Sequence[Point]:
    """The points turned around `pivot`, clockwise on the screen."""
    if not degrees:
        return points
    angle, centre = math.radians(degrees % 360), complex(*pivot)
    turn = complex(math.cos(angle), math.sin(angle))
    return [(z.real, z.imag) for z in ((complex(*xy) - centre) * turn + centre for xy in points)]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _objects(shapes: Iterable[Shape]) -> Iterable[list[Shape]]:
    """A table's object has polygons or runs, so a group of both kinds is two objects."""
    groups: dict[Hashable, list[Shape]] = {}
    for position, shape in enumerate(shapes):
        group = (_plain(shape.name), shape.group, shape.rle is None)
        groups.setdefault(position if shape.group is None else group, []).append(shape)
    return groups.values()


def _bounds(points: Sequence[Point]) -> tuple[float, float, float, float] | None:
    xs, ys = zip(*points, strict=True)
    if not all(map(math.isfinite, xs + ys)):
        return None
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
