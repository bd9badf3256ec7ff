"""The boxes of objects that a view's frame cuts.

The clipped box of a slanted or bent object can be far larger than the part that shows, or show
none of it. Where there is a mask, it says what is left.
"""

from itertools import pairwise

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.layers.mask_targets import clip_to_box
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask
from maskrcnn_benchmark.structures.targets import Objects, Outlines

Points = NDArray[np.floating]


def fit_to_masks(objects: Objects, is_cut: NDArray[np.bool_], pixels: Pixels) -> NDArray[np.bool_]:
    """Shrink the box of each object that `is_cut` to its mask, in place. Returns which show."""
    shows = np.ones(len(is_cut), bool)
    outlines = objects.outlines
    if outlines is None:
        return shows
    extents = np.array([0, 0, pixels.extent, pixels.extent])
    for number in np.flatnonzero(is_cut).tolist():
        first, end, first_run, end_run = outlines.spans[number]
        box = objects.boxes[number] + extents
        if end_run > first_run:
            box = _run_bounds(outlines, number, box)
        elif end > first:
            box = polygon_bounds(outlines, number, box)
        shows[number] = (box[2:] - box[:2] >= 1).all()
        objects.boxes[number] = box - extents
    return shows


def fitted_to_masks(target: BoxList, is_cut: NDArray[np.bool_]) -> BoxList:
    """The objects of a BoxList that still show, with the boxes that `fit_to_masks` gives them."""
    masks = target.extra_fields.get("masks")
    if not isinstance(masks, SegmentationMask) or not is_cut.any():
        return target
    fitted = target.convert("xyxy")
    boxes = fitted.bbox.numpy().copy()
    objects = Objects(target.size, boxes, np.ones(len(boxes), int), Outlines.from_masks(masks))
    shows = fit_to_masks(objects, is_cut, target.pixels)
    fitted.bbox = torch.from_numpy(boxes)
    return fitted[torch.from_numpy(shows)].convert(target.mode)


def polygon_bounds(outlines: Outlines, number: int, frame: Points | None = None) -> Points:
    """The corners [4] of the box around an object's polygons, or around their part in `frame`.

    They are zeros if there is no such part.
    """
    first, end = outlines.spans[number, :2]
    starts = outlines.vertex_starts[first : end + 1]
    parts: list[Points] = [outlines.vertices[a:b] for a, b in pairwise(starts)]
    if frame is not None:
        parts = [_without_slivers(clip_to_box(part, frame.tolist()), frame) for part in parts]
    points = np.concatenate(parts)
    return np.hstack([points.min(0), points.max(0)]) if len(points) else np.zeros(4)


def _without_slivers(points: Points, frame: Points) -> Points:
    """Drop the `points` [V, 2] of a clipped polygon that bound none of its area.

    Where a polygon left the frame, clipping leaves edges along the frame, which may run there and
    back. A point between two such edges counts only as a corner that the polygon covers.
    """
    on_sides = np.isclose(np.tile(points, 2), frame, rtol=0, atol=1e-6)
    follows_frame = (on_sides & np.roll(on_sides, -1, 0)).any(1)
    is_between = follows_frame & np.roll(follows_frame, 1)
    if not is_between.any():
        return points
    contour = points.astype(np.float32)
    for number in np.flatnonzero(is_between):
        inside = points[number].clip(frame[:2] + 0.01, frame[2:] - 0.01)
        is_between[number] = cv2.pointPolygonTest(contour, inside.tolist(), False) < 0
    return points[~is_between]


def _run_bounds(outlines: Outlines, number: int, frame: Points) -> Points:
    """The same as `polygon_bounds`, for a mask of run lengths."""
    left, top = np.floor(frame[:2]).astype(int)
    right, bottom = np.ceil(frame[2:]).astype(int)
    bitmap = outlines.run_bitmap(number, range(left, right), range(top, bottom))
    x, y, width, height = cv2.boundingRect(bitmap)
    bounds = np.add((x, y, x + width, y + height), (left, top, left, top))
    return np.asarray(bounds.clip(np.tile(frame[:2], 2), np.tile(frame[2:], 2)), np.float64)
