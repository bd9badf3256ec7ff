"""Simple Copy-Paste (Ghiasi et al.): some of one image's objects are laid over another image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.loading.bitmaps import bitmaps_of, outlines_of
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask
from maskrcnn_benchmark.structures.targets import Objects, Outlines

_LEAST_VISIBLE = 0.1
"""The share of its area that a covered object must still show to be kept."""


def paste(
    image: NDArray[np.uint8],
    objects: Objects,
    donor_image: NDArray[np.uint8],
    donor: Objects,
    pixels: Pixels,
    rng: np.random.Generator,
    are_rotated: bool = False,
) -> Objects:
    """Paste a random choice of the donor's objects onto `image`, in place, and return its objects.

    The donor is no larger than the image, and lands anywhere on it. If the objects of both
    `are_rotated` boxes, they keep their corners, and only those that the donor shows whole move.
    """
    masks = bitmaps_of(donor)
    is_candidate = masks.any((1, 2))
    if are_rotated:
        corners = _corners(donor)
        is_candidate &= np.all((corners >= 0) & (corners <= donor.size), (1, 2))
    candidates = np.flatnonzero(is_candidate)
    if not len(candidates):
        return objects
    chosen = np.sort(rng.choice(candidates, rng.integers(len(candidates)) + 1, replace=False))
    x, y = rng.integers(np.subtract(objects.size, donor.size) + 1).tolist()
    window = np.s_[y : y + donor.size[1], x : x + donor.size[0]]
    width, height = objects.size
    pasted = np.zeros((len(chosen), height, width), bool)
    pasted[:, *window] = masks[chosen]
    cover = np.asarray(pasted.any(0))
    cv2.copyTo(donor_image, cover[window].view(np.uint8), image[window])

    kept, boxes, cut_masks = _uncovered(objects, cover, pixels)
    if are_rotated:
        boxes = objects.boxes[kept]
        corners = np.vstack([_corners(objects)[kept], _corners(donor)[chosen] + (x, y)])
        polygons = corners.reshape(-1, 1, 8).tolist()
        outlines = Outlines.from_masks(SegmentationMask(polygons, objects.size))
    else:
        outlines = outlines_of([*cut_masks, *pasted], objects.size)
    boxes = np.vstack([boxes, donor.boxes[chosen] + np.array([x, y, x, y], np.float32)])
    labels = np.hstack([objects.labels[kept], donor.labels[chosen]])
    result = Objects(objects.size, boxes, labels, outlines)
    if objects.keypoints is not None:
        points = np.zeros((len(chosen), *objects.keypoints.shape[1:]), np.float32)
        if donor.keypoints is not None:
            points = donor.keypoints[chosen]
            points[..., :2] += np.array([x, y]) * (points[..., 2:] > 0)
        result.keypoints = np.vstack([objects.keypoints[kept], points])
    return result


def _corners(objects: Objects) -> NDArray[np.float32]:
    """The corners [G, 4, 2] of objects that are all rotated boxes."""
    if objects.outlines is None:
        return np.zeros((0, 4, 2), np.float32)
    return objects.outlines.vertices.reshape(-1, 4, 2)[objects.outlines.spans[:, 0]]


def _uncovered(
    objects: Objects, cover: NDArray[np.bool_], pixels: Pixels
) -> tuple[NDArray[np.bool_], NDArray[np.float32], NDArray[np.bool_]]:
    """Cut `cover` out of the objects. Returns which stay visible, and their boxes and masks.

    Only an object whose mask is cut gets a new box.
    """
    masks = bitmaps_of(objects)
    boxes = objects.boxes.copy()
    kept = np.ones(len(boxes), bool)
    for number, (mask, box) in enumerate(zip(masks, boxes, strict=True)):
        area = np.count_nonzero(mask)
        if not area:
            x1, y1, x2, y2 = box.astype(int)
            kept[number] = cover[y1 : y2 + 1, x1 : x2 + 1].mean() <= 1 - _LEAST_VISIBLE
            continue
        mask &= ~cover
        visible_area = np.count_nonzero(mask)
        if visible_area < area:
            kept[number] = visible_area >= _LEAST_VISIBLE * area
            x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
            box[:] = x, y, x + width - pixels.extent, y + height - pixels.extent
    return kept, boxes[kept], masks[kept]
