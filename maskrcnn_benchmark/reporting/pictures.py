"""Small pictures of a data set's images, with their truth or a model's detections."""

import base64
import io
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.loading.views import overview
from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.reporting.drawing import (
    Picture,
    box_rings,
    class_colour,
    default_parts,
    draw_detections,
)
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import ROTATED
from maskrcnn_benchmark.structures.keypoint import Keypoints, PersonKeypoints
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes

Size = tuple[int, int]  # width, height

_LONG_SIDE = 512
_MOST_ZOOM = 3
_CROWD = 25
_CROWDED_SIDE = 1024
"""The long side of a picture with more than `_CROWD` objects, which readers will enlarge."""

# The size and the colours of a close-up.
_CROP_SIDE = 256
_LEAST_CROP = 48
_CROP_MARGIN = 2.0
_BRIGHT = 180
_MOST_GAIN = 6
"""A dim close-up, as of fluorescent cells, is brightened to `_BRIGHT`, by this factor at most."""
_FARTHEST = 30_000  # OpenCV draws lines in 16.16 fixed point.
_LABEL = (0, 160, 255)
_MODEL = (255, 140, 0)
_OTHER = (255, 255, 255)
_EDGE = (20, 20, 20)


def truth_and_prediction(
    table: AnnotationTable, row: int, found: Detections, threshold: float
) -> tuple[Picture, Picture]:
    """The image in `row` with its ground truth, and with its detections. Crowds are left out."""
    full = table.size(row)
    span = table.objects(row)
    objects = span.start + np.flatnonzero(~table.crowd[span])
    image = _shrunk(overview(table.picture(row), 4 * _LONG_SIDE), len(objects))
    size = image.shape[1], image.shape[0]

    true_masks = None
    if found.masks is not None:
        true_masks = [_true_mask(table, index, full, size) for index in objects]
    points = table.keypoints[objects] if table.keypoints.shape[1] else None
    truth = _boxlist(table, row, size, table.boxes[objects], table.labels[objects], points)
    if table.is_rotated:
        corners = torch.from_numpy(table.vertices.reshape(-1, 4, 2)[objects])
        truth.add_field(ROTATED, RotatedBoxes(corners, full).resize(size))

    kept = np.flatnonzero((found.scores >= threshold) & np.isfinite(found.boxes).all(axis=1))
    masks = None
    if found.masks is not None:
        runs = rle.decompress([found.masks[index] for index in kept]) if len(kept) else []
        masks = [_sampled([] if lengths is None else lengths, full, size) for lengths in runs]
    points = None if found.keypoints is None else found.keypoints[kept]
    predicted = _boxlist(table, row, size, found.boxes[kept], found.labels[kept], points)
    predicted.add_field("scores", torch.from_numpy(found.scores[kept]))
    if found.corners is not None:
        corners = torch.from_numpy(found.corners[kept])
        predicted.add_field(ROTATED, RotatedBoxes(corners, full).resize(size))

    # If either is crowded, both are drawn so. Otherwise they would differ in more than objects.
    names = table.classes.names
    has_masks = masks is not None
    parts = min((default_parts(one, names, has_masks) for one in (truth, predicted)), key=len)
    truth_picture = _draw(image, truth, names, true_masks, parts)
    return truth_picture, _draw(image, predicted, names, masks, parts)


def close_up(
    image: Raster,
    labelled: NDArray[np.floating],
    index: int | None,
    detected: NDArray[np.floating] | None,
) -> Picture:
    """A square crop around the box `labelled[index]` and the `detected` one, if they are given.

    Those are drawn in blue and orange, and the rest of `labelled` in thin white. A box is x, y,
    width and height, or the corners [4, 2] of a rotated one.
    """
    rings = _corners(labelled)
    marked = []
    if index is not None:
        marked.append((rings[index], _LABEL))
    if detected is not None:
        marked.append((_corners(detected[None])[0], _MODEL))
    size = np.array(image.shape[1::-1])
    points = np.concatenate([ring for ring, _ in marked])
    low = points.min(axis=0).clip(0, size)
    high = points.max(axis=0).clip(0, size)
    extent = np.minimum(round(max(_CROP_MARGIN * (high - low).max(), _LEAST_CROP)), size)
    origin = ((low + high - extent) / 2).clip(0, size - extent).astype(np.int64)
    left, top = origin
    right, bottom = origin + extent
    crop = _resized(image[top:bottom, left:right], _CROP_SIDE / extent.max())
    gain = np.clip(_BRIGHT / max(int(crop.max()), 1), 1, _MOST_GAIN)
    crop = (crop * gain).astype(np.uint8)
    scale = np.divide(crop.shape[1::-1], extent)

    def draw(ring: NDArray[np.floating], colour: tuple[int, int, int], width: int) -> None:
        """Draw a box's corners, which are in the image's pixels, on the crop."""
        corners = ((ring - origin) * scale).clip(-_FARTHEST, _FARTHEST).round().astype(np.int32)
        cv2.polylines(crop, [corners], True, colour, width, cv2.LINE_AA)

    is_near = (rings.min(axis=1) < origin + extent) & (rings.max(axis=1) > origin)
    for ring in rings[is_near.all(axis=1)]:
        draw(ring, _OTHER, 1)
    widths = (5, 2) if len(marked) > 1 else (2,)
    for (ring, colour), width in zip(marked, widths, strict=True):
        draw(ring, _EDGE, width + 2)
        draw(ring, colour, width)
    return crop


def _corners(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """The corners [G, 4, 2] of upright boxes [G, 4]. Those of rotated boxes pass unchanged."""
    if boxes.ndim == 3:
        return boxes
    return boxes[:, None, :2] + boxes[:, None, 2:] * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def sample_picture(image: Picture, target: BoxList, class_names: Sequence[str]) -> Picture:
    """A picture of an image and its target, as a loader gives them."""
    image = _shrunk(image, len(target))
    target = target.resize((image.shape[1], image.shape[0]))
    return _draw(image, target, class_names)


def data_uri(picture: Picture) -> str:
    """The picture as a JPEG in a `data:` URI, which a page can hold inline."""
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _shrunk(image: Picture, objects: int) -> Picture:
    """The image at picture size. A tiny one is enlarged, to have room for captions."""
    side = _CROWDED_SIDE if objects > _CROWD else _LONG_SIDE
    return _resized(image, min(side / max(image.shape[:2]), _MOST_ZOOM))


def _resized(image: Picture, scale: float) -> Picture:
    height, width = image.shape[:2]
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, size, interpolation=method), np.uint8)


def _draw(
    image: Picture,
    objects: BoxList,
    class_names: Sequence[str],
    masks: Sequence[rle.Window] | None = None,
    parts: Sequence[str] | None = None,
) -> Picture:
    """Draw the objects. Those without a mask get bold boxes, since pictures are shown small."""
    image = image.copy()
    rings = box_rings(objects)
    for index, label in enumerate(objects.get_field("labels").tolist()):
        has_mask = masks[index].mask.any() if masks else objects.has_field("masks")
        if not has_mask:
            cv2.polylines(image, [rings[index]], True, class_colour(label), 2)
    window_of = masks.__getitem__ if masks else None
    return draw_detections(
        image, objects, class_names, threshold=0, parts=parts, window_of=window_of
    )


def _boxlist(
    table: AnnotationTable,
    row: int,
    size: Size,
    boxes: NDArray[np.floating],
    labels: NDArray[np.int64],
    points: NDArray[np.floating] | None,
) -> BoxList:
    """A BoxList at `size`, from `boxes` and `points` in the stored image's pixels."""
    scale = np.divide(size, table.size(row))
    corners = np.hstack([boxes[:, :2] * scale, (boxes[:, :2] + boxes[:, 2:]) * scale])
    objects = BoxList(torch.from_numpy(corners.clip(0, np.tile(size, 2) - 1)), size)
    objects.add_field("labels", torch.from_numpy(labels))
    if points is not None and len(points):
        kind = PersonKeypoints if list(table.keypoint_names) == PersonKeypoints.NAMES else Keypoints
        objects.add_field("keypoints", kind(np.nan_to_num(points) * (*scale, 1), size))
    return objects


def _true_mask(table: AnnotationTable, index: int, full: Size, size: Size) -> rle.Window:
    """The labelled mask of the object `index` at `size`. `full` is its image's size."""
    if polygons := table.polygons(index):
        scale = np.divide(size, full)
        scaled = [(np.reshape(polygon, (-1, 2)) * scale).ravel().tolist() for polygon in polygons]
        return rle.window_of(rle.polygon_lengths(scaled, size).cumsum(), size[1])
    return _sampled(table.run_lengths(index), full, size)


def _sampled(run_lengths: ArrayLike, full: Size, size: Size) -> rle.Window:
    """A run-length mask at `size`, within its bounds. It is never held at its `full` size."""
    ends = np.cumsum(run_lengths, dtype=np.int64)
    left, top, width, height = rle.bounding_box(ends, full[1])
    x, y = (((np.arange(n) + 0.5) * side / n).astype(np.int64) for n, side in zip(size, full))
    x0, x1 = np.searchsorted(x, [left, left + width]).tolist()
    y0, y1 = np.searchsorted(y, [top, top + height]).tolist()
    runs = np.searchsorted(ends, x[x0:x1] * full[1] + y[y0:y1, None], side="right")
    return rle.Window(runs % 2 == 1, x0, y0)
