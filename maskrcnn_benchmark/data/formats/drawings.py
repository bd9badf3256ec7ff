"""Tabulate what labelling tools save: named shapes on images, with no ids and no areas."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.formats.assembling import BACKGROUND_DROPPED, IGNORED_DROPPED
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.categories import names_background, names_ignored
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.rotation import Point as Point
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints

Keypoint = tuple[float, float, float]
"""An x, a y and a visibility, which is 1 for a hidden point and 2 for a visible one."""

CROWD = "iscrowd"
CROWD_WORDS = (CROWD, "is_crowd", "difficult")
"""The flags and attributes that make an object a crowd."""

_ELLIPSE_VERTICES = 48
_UNLABELLED: Keypoint = (0, 0, 0)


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
    is_crowd: bool = False
    score: float | None = None
    is_rotated: bool = False
    """Whether `points` are the four corners of a rotated box, in order."""


@dataclass
class Pose:
    """Named keypoints, which belong to the object that has their `group`."""

    item: str
    group: Hashable
    keypoints: dict[str, Keypoint]
    name: str | None = None
    """The class of the object that the keypoints become if they belong to no other, if any."""
    label: str = ""
    """The label of the whole shape, where its keypoints are only numbered after it."""


@dataclass
class _Object:
    """One object of an image: the shapes that are its parts, and its keypoints by name."""

    parts: list[Shape]
    keypoints: dict[str, Keypoint] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the object's class."""
        return normalized_name(self.parts[0].name)

    @property
    def boxed(self) -> list[Point]:
        """The points that its box encloses. Without any, the box follows from the mask."""
        return [xy for part in self.parts if not part.is_outline for xy in part.points]

    @property
    def rotated_box(self) -> Sequence[Point] | None:
        """The corners of its box, if it has just one, and that is a rotated one."""
        boxes = [part for part in self.parts if part.points and not part.is_outline]
        return boxes[0].points if len(boxes) == 1 and boxes[0].is_rotated else None

    def encloses(self, x: float, y: float) -> bool:
        """Whether a point lies within the bounds of its boxes and polygons."""
        points = [xy for part in self.parts for xy in part.points]
        bounds = _bounds(points) if points else None
        if bounds is None:
            return False
        left, top, width, height = bounds
        return left <= x <= left + width and top <= y <= top + height


@dataclass
class Drawing:
    """One image, with all that a labelling tool drew on it."""

    file_name: str
    width: int | None
    height: int | None
    shapes: list[Shape] = field(default_factory=list)
    repairs: list[tuple[str, str]] = field(default_factory=list)
    """What happened, and to which item."""
    poses: list[Pose] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)
    """The labels of the shapes that could not be used. An empty one is of a shape without any."""
    is_prelabelled: bool = False
    """Whether the tool says that a model made the shapes, and that nobody has changed them."""

    def drop(self, name: str, what: str, item: str) -> None:
        """List a shape that cannot be used. `tabulate` decides whether it was an object."""
        self.dropped.add(normalized_name(name))
        self.repairs.append((what, item))

    def skip(self, name: str, kind: str, item: str) -> None:
        """Drop a shape of a `kind` that is neither a box nor a mask, such as a line."""
        self.drop(name, "shape is not a box or a mask, dropped", f"{item} ({kind})")


def tabulate(
    source: Path,
    root: Path,
    drawings: Iterable[Drawing],
    names: Sequence[str] = (),
    keypoint_names: Sequence[str] = (),
    repairs: Iterable[str] = (),
) -> AnnotationTable:
    """Build an annotation table from drawings. An image's id is its file name.

    The classes are `names`, then the other names in use, sorted. Where there are poses, their
    keypoints are ordered likewise, by `keypoint_names`.

    A dropped shape makes its image incomplete if it has no label, has that of some object, or is
    all that was drawn there. Any other, such as a lane's line among cars, is of another task.
    """
    drawn = [(drawing, _group_objects(drawing)) for drawing in drawings]
    listed = dict.fromkeys(map(normalized_name, names))
    used = {found.name for _, objects in drawn for found in objects}
    posed = {name for _, objects in drawn for found in objects for name in found.keypoints}
    if posed:
        keypoint_names = _order_keypoints(posed, [normalized_name(name) for name in keypoint_names])
    labels = {name: n for n, name in enumerate([*listed, *sorted(used - set(listed))], 1)}
    builder = TableBuilder(source, root, derives=True)
    for name, label in labels.items():
        builder.add_class(label, name, keypoint_names)
    for repair in repairs:
        builder.add_repair(repair)
    added = set()
    for drawing, objects in drawn:
        image = drawing.file_name
        if image in added:
            builder.add_repair(f"image listed twice, kept once: {image}")
            continue
        added.add(image)
        builder.add_image(image, image, drawing.width, drawing.height)
        for number, found in enumerate(objects, 1):
            if not found.name:
                raise InputError(f"{source}: object {number} of {image} has no label. Give it one.")
            keypoints = found.parts[0].keypoints
            boxed = found.boxed
            if posed:
                keypoints = [
                    v for name in keypoint_names for v in found.keypoints.get(name, _UNLABELLED)
                ]
            builder.add_object(
                image,
                labels[found.name],
                id=number,
                box=_bounds(boxed) if boxed else None,
                crowd=any(part.is_crowd for part in found.parts),
                mask=_mask(found.parts, drawing, number),
                keypoints=keypoints,
                score=found.parts[0].score,
                corners=found.rotated_box,
            )
        for what, item in drawing.repairs:
            builder.add_repair(f"{what}: {image}, {item}")
        if any(not objects or not name or name in used for name in drawing.dropped):
            builder.mark_incomplete(image)
        if drawing.is_prelabelled:
            builder.mark_prelabelled(image)
    return builder.build()


def patch_rle(patch: NDArray[np.bool_], left: int, top: int, size: tuple[int, int]) -> Rle:
    """The RLE of an image of `size` (width, height) that has the mask `patch` at `left`, `top`.

    `patch` is [H, W]. What lies outside the image is cut off.
    """
    width, height = size
    if min(size) <= 0 or width * height > limits.MAX_TIFF_PIXELS:
        raise ValueError(f"the image's size is given as {width}x{height}")
    patch = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    window = rle.Window(patch, min(max(left, 0), width), min(max(top, 0), height))
    return Rle(rle.lengths_of(window, size).tolist(), (height, width))


def corners(left: float, top: float, right: float, bottom: float) -> list[Point]:
    """The four corners of a box, clockwise from the top left."""
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def ellipse(centre: Point, x_radius: float, y_radius: float) -> list[Point]:
    """A polygon that approximates an upright ellipse."""
    angles = (math.tau * n / _ELLIPSE_VERTICES for n in range(_ELLIPSE_VERTICES))
    return [
        (centre[0] + x_radius * math.cos(a), centre[1] + y_radius * math.sin(a)) for a in angles
    ]


def rotated(points: Sequence[Point], pivot: Point, degrees: float) -> Sequence[Point]:
    """The points turned around `pivot`, clockwise on the screen."""
    if not degrees:
        return points
    angle = math.radians(degrees % 360)
    centre = complex(*pivot)
    turn = complex(math.cos(angle), math.sin(angle))
    turned = [(complex(x, y) - centre) * turn + centre for x, y in points]
    return [(point.real, point.imag) for point in turned]


def normalized_name(name: str) -> str:
    """A label's name in Unicode's NFC form, without spaces around it."""
    return unicodedata.normalize("NFC", name).strip()


def _group_objects(drawing: Drawing) -> list[_Object]:
    """Group a drawing's shapes into objects, and give each pose to its object.

    What cannot be used is added to the drawing's `repairs` and `dropped`.
    """
    objects: list[_Object] = []
    groups: dict[Hashable, dict[str, _Object]] = defaultdict(dict)
    for shape in drawing.shapes:
        # These are dropped before the classes are listed, so that they add none.
        if names_background(shape.name):
            drawing.repairs.append((BACKGROUND_DROPPED, shape.name))
            continue
        if names_ignored(shape.name):
            drawing.drop("", IGNORED_DROPPED, shape.name)
            continue
        found = _Object([])
        if shape.group is not None:
            found = groups[shape.group].setdefault(normalized_name(shape.name), found)
        if not found.parts:
            objects.append(found)
        found.parts.append(shape)
    for number, found in enumerate(objects, 1):
        if sum(not (part.is_outline or part.rle) for part in found.parts) > 1:
            what = "boxes share a label and a group, joined into one"
            drawing.repairs.append((what, f"annotation {number}"))
    for pose in drawing.poses:
        keypoints = {normalized_name(name): keypoint for name, keypoint in pose.keypoints.items()}
        owner = _owner(pose, list(groups[pose.group].values()))
        if owner and owner.keypoints.keys().isdisjoint(keypoints):
            owner.keypoints |= keypoints
        elif pose.name and keypoints:
            points = [(x, y) for x, y, _ in keypoints.values()]
            objects.append(_Object([Shape(pose.name, points)], keypoints))
        elif pose.name:
            drawing.repairs.append(("skeleton has no point in the image, dropped", pose.item))
        elif owner:
            drawing.repairs.append(("keypoint is given twice for one object, dropped", pose.item))
        else:
            what = "point is not grouped with exactly one box or mask, dropped"
            drawing.repairs.append((what, pose.item))
            for name, (x, y, _) in keypoints.items():
                name = normalized_name(pose.label or name)
                if not any(found.name == name and found.encloses(x, y) for found in objects):
                    drawing.dropped.add(name)
    return objects


def _owner(pose: Pose, grouped: list[_Object]) -> _Object | None:
    """The object of a pose's group that the pose belongs to, or None if that is not clear.

    One of the pose's class is preferred, and then one that has a box.
    """
    namesakes = [found for found in grouped if found.name == normalized_name(pose.name or "")]
    owners = namesakes or [found for found in grouped if found.boxed] or grouped
    return owners[0] if len(owners) == 1 else None


def _order_keypoints(used: set[str], listed: Sequence[str]) -> list[str]:
    """Order the keypoint names: the `listed` ones first, then the other `used` ones.

    Unlisted names go in COCO's order if they are COCO's, or else sorted with 2 before 10.
    """
    if not listed and used == set(PersonKeypoints.NAMES):
        return list(PersonKeypoints.NAMES)
    others = sorted(used, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(9), name), name))
    return list(dict.fromkeys([*listed, *others]))


def _mask(parts: Sequence[Shape], drawing: Drawing, number: int) -> list[list[float]] | list[Rle]:
    """The mask of the object that `parts` make up: polygons, or RLEs if any part has one.

    A table's object cannot have both, so polygons beside an RLE are rasterised. `number` names the
    object in the drawing's repairs.
    """
    polygons = [[v for xy in part.points for v in xy] for part in parts if part.is_outline]
    masks = [part.rle for part in parts if part.rle]
    if not masks:
        return polygons
    height, width = masks[0].size
    for polygon in polygons:
        vertices = np.reshape(polygon, (-1, 2))
        if (
            len(vertices) >= 3
            and np.abs(vertices).max() <= limits.MAX_COORDINATE
            and np.abs(vertices - np.roll(vertices, 1, axis=0)).sum() <= limits.MAX_PERIMETER
        ):
            lengths = rle.polygon_lengths([polygon], (width, height))
            masks.append(Rle(lengths.tolist(), (height, width)))
        else:
            drawing.repairs.append(("polygon cannot be drawn, dropped", f"annotation {number}"))
    return masks


def _bounds(points: Sequence[Point]) -> tuple[float, float, float, float] | None:
    """The box around points as x, y, width, height, or None if a coordinate is not finite."""
    xs, ys = zip(*points, strict=True)
    if not all(map(math.isfinite, xs + ys)):
        return None
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
