"""Divide an object into the shapes that a labelling tool draws, for the writers of such formats."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.drawings import Keypoint, Point
from maskrcnn_benchmark.data.formats.writing import Destination, Instance
from maskrcnn_benchmark.data.outlines import as_polygons, simplified, trace
from maskrcnn_benchmark.data.rle import Window
from maskrcnn_benchmark.data.rotation import Rectangle
from maskrcnn_benchmark.structures.sides import swap_by_names

_SAME_PLACE = 0.025
"""The pixels that rounding to two decimals can put between a box and its polygon."""
_SAME_CORNER = 0.01


@dataclass(frozen=True)
class Parts:
    """One object as the shapes that a labelling tool draws."""

    box: tuple[float, float, float, float] | None
    """The corners. An object without keypoints has none if they are just its mask's bounds."""
    polygons: list[list[Point]]
    patch: NDArray[np.uint8] | None
    """A mask of pixels, cut to its bounds, [H, W]."""
    origin: tuple[int, int]
    """The x and y of the patch's first pixel."""
    keypoints: dict[str, Keypoint]
    """The labelled keypoints."""
    rotated_box: list[Point] | None = None
    """The four corners of a rotated box. An object that has them has no other box, and no mask."""

    @property
    def are_several(self) -> bool:
        """Whether the object has several shapes or any keypoints, which then need a group."""
        count = len(self.polygons)
        if self.box is not None:
            count += 1
        if self.patch is not None:
            count += 1
        return count > 1 or bool(self.keypoints)


def parts_of(instance: Instance, destination: Destination, largest_patch: float) -> Parts:
    """Divide an object into a box, polygons or a patch of pixels, and keypoints.

    A mask whose bounds hold more pixels than `largest_patch` is traced into polygons. Those of a
    model's detection are simplified, since they are there to be corrected.
    """
    polygons = [list(zip(flat[::2], flat[1::2], strict=True)) for flat in instance.polygons]
    patch = None
    left = 0
    top = 0
    bounds = None
    if polygons:
        vertices = np.concatenate(polygons)
        bounds = (*vertices.min(axis=0), *vertices.max(axis=0))
    elif instance.has_pixels:
        window = instance.window()
        mask, left, top = window
        if mask.size:
            bounds = left, top, left + mask.shape[1], top + mask.shape[0]
        else:
            destination.lose("masks without any pixel became boxes")
        if mask.size > largest_patch:
            polygons = _traced(window, instance, destination)
        elif mask.size:
            patch = mask.view(np.uint8)
    named = zip(
        _distinct(instance.table.classes.keypoints_of(instance.label)), instance.keypoints.tolist()
    )
    keypoints = {name: (x, y, visibility) for name, (x, y, visibility) in named if visibility > 0}
    is_implied = bounds is not None and np.allclose(
        bounds, instance.corners, rtol=0, atol=_SAME_PLACE
    )
    if instance.table.is_rotated:
        return Parts(None, [], None, (0, 0), keypoints, instance.rotated_box)
    box = None if is_implied and not keypoints else instance.corners
    return Parts(box, polygons, patch, (left, top), keypoints)


def as_rectangle(instance: Instance, destination: Destination) -> Rectangle:
    """An object's rotated box for a tool that draws only true rectangles, as DOTA's need not be."""
    corners = instance.rotated_box
    rectangle = Rectangle.fitted(corners)
    distances = np.linalg.norm(np.array(corners)[:, None] - rectangle.corners(), axis=2)
    if instance.score is None and distances.min(axis=1).max() > _SAME_CORNER:
        destination.lose("rotated boxes with corners that were not square became rectangles")
    return rectangle


def _traced(window: Window, instance: Instance, destination: Destination) -> list[list[Point]]:
    """Trace a mask into polygons, which are simplified for a model's detection."""
    rings = trace(window)
    if instance.score is not None:
        rings = [simplified(ring) for ring in rings]
    polygons = as_polygons(rings)
    destination.count_polygons(instance, polygons)
    return [[(x, y) for x, y in polygon.tolist()] for polygon in polygons]


def cut_to_image(parts: Parts, size: tuple[int, int]) -> Parts:
    """The parts without what lies outside the image. A rotated box stays whole."""
    box = None
    if parts.box:
        left, top, right, bottom = np.clip(parts.box, 0, size * 2).tolist()
        box = left, top, right, bottom
    clipped = [_clip_polygon(polygon, size) for polygon in parts.polygons]
    polygons = [polygon for polygon in clipped if len(polygon) >= 3]
    if not polygons and parts.polygons and not box:
        x, y = np.clip(parts.polygons[0][0], 0, size).tolist()
        box = x, y, x, y
    keypoints = {
        name: keypoint
        for name, keypoint in parts.keypoints.items()
        if 0 <= keypoint[0] <= size[0] and 0 <= keypoint[1] <= size[1]
    }
    return replace(parts, box=box, polygons=polygons, keypoints=keypoints)


def _clip_polygon(polygon: list[Point], size: tuple[int, int]) -> list[Point]:
    """Clip a polygon to an image of `size` (width, height), by Sutherland and Hodgman's method."""
    for axis, edge, inward in (0, 0, 1), (1, 0, 1), (0, size[0], -1), (1, size[1], -1):
        kept = []
        for start, end in zip(polygon, polygon[1:] + polygon[:1], strict=True):
            depth, next_depth = inward * (start[axis] - edge), inward * (end[axis] - edge)
            if depth >= 0:
                kept.append(start)
            if depth * next_depth < 0:
                share = depth / (depth - next_depth)
                x, y = (a + share * (b - a) for a, b in zip(start, end, strict=True))
                kept.append((x, y))
        polygon = kept
    return polygon


def keypoint_names(destination: Destination) -> list[str]:
    """The names under which `parts_of` gives the keypoints of all splits."""
    tables = dict.fromkeys(item.table for items in destination.splits.values() for item in items)
    lists = dict.fromkeys(listed for table in tables for listed in table.classes.keypoints)
    names = list(dict.fromkeys(name for listed in lists for name in _distinct(listed)))
    if renamed := set(names).difference(*lists):
        destination.lose("keypoint names, which were blank or not distinct", len(renamed))
    count = sum(map(bool, lists))
    if count > 1:
        destination.lose("lists of keypoints became one list for all classes", count)
    unnamed = {
        listed
        for table in tables
        for listed in table.classes.keypoints
        if listed and table.keypoint_flips and table.keypoint_flips != swap_by_names(listed)
    }
    if unnamed:
        destination.lose("lists of keypoints no longer say which swap in a mirror", len(unnamed))
    return names


def _distinct(listed: tuple[str, ...]) -> list[str]:
    """Keypoint names that are distinct and not blank: as listed, or else all numbered.

    These formats tell keypoints apart by name alone.
    """
    names = [" ".join(name.split()) for name in listed]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
