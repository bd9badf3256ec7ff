"""Divide an object into the shapes that a labelling tool draws, for the writers of such formats."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.formats.drawings import Keypoint, Point
from maskrcnn_benchmark.data.formats.writing import Destination, Instance

_SAME_PLACE = 0.025
"""The pixels that rounding to two decimals can put between a box and its polygon."""


@dataclass(frozen=True)
class Parts:
    box: tuple[float, float, float, float] | None
    """The corners. An object without keypoints has none if they are just its mask's bounds."""
    polygons: list[list[Point]]
    patch: NDArray[np.uint8] | None
    """A mask of pixels, cut to its bounds, [H, W]."""
    origin: tuple[int, int]
    """The x and y of the patch's first pixel."""
    keypoints: dict[str, Keypoint]
    """The labelled keypoints."""

    @property
    def are_several(self) -> bool:
        shapes = (self.box is not None) + len(self.polygons) + (self.patch is not None)
        return shapes > 1 or bool(self.keypoints)


def parts_of(instance: Instance, destination: Destination) -> Parts:
    polygons = [list(zip(flat[::2], flat[1::2], strict=True)) for flat in instance.polygons]
    patch, left, top, bounds = None, 0, 0, None
    if polygons:
        vertices = np.concatenate(polygons)
        bounds = (*vertices.min(axis=0), *vertices.max(axis=0))
    elif instance.has_pixels:
        ends = instance.table.run_lengths(instance.index).cumsum()
        left, top, width, height = rle.bounding_box(ends, instance.size[1])
        if width:
            bounds = left, top, left + width, top + height
            patch = instance.bitmap()[top : top + height, left : left + width]
        else:
            destination.lose("masks without any pixel became boxes")
    named = zip(
        _distinct(instance.table.classes.keypoints_of(instance.label)), instance.keypoints.tolist()
    )
    keypoints = {name: (x, y, visibility) for name, (x, y, visibility) in named if visibility > 0}
    is_implied = bounds is not None and np.allclose(bounds, instance.corners, 0, _SAME_PLACE)
    box = None if is_implied and not keypoints else instance.corners
    return Parts(box, polygons, patch, (left, top), keypoints)


def keypoint_names(destination: Destination) -> list[str]:
    """The names under which `parts_of` gives the keypoints of all splits."""
    tables = dict.fromkeys(item.table for items in destination.splits.values() for item in items)
    lists = dict.fromkeys(own for table in tables for own in table.classes.keypoints)
    names = list(dict.fromkeys(name for own in lists for name in _distinct(own)))
    if renamed := set(names).difference(*lists):
        destination.lose("keypoint names, which were blank or not distinct", len(renamed))
    return names


def _distinct(listed: tuple[str, ...]) -> list[str]:
    """These formats tell keypoints by name alone, so each needs its own."""
    names = [" ".join(name.split()) for name in listed]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
