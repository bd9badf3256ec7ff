"""Turn a training view about its centre, by any angle. A size is (width, height).

A wider view is drawn first, so that the turned frame is blank only where the image has ended.
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.loading.bitmaps import bitmaps_of, outlines_of
from maskrcnn_benchmark.data.loading.cut_objects import Points, polygon_bounds
from maskrcnn_benchmark.data.loading.views import View
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.targets import Objects, Outlines


@dataclass(frozen=True)
class Turn:
    """The map from a `wider` view that is not turned to the frame of a turned `view`."""

    view: View
    wider: View
    rotation: NDArray[np.float64]  # [2, 2]
    shift: NDArray[np.float64]  # [2]

    @staticmethod
    def of(view: View) -> "Turn":
        angle = math.radians(view.degrees)
        cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
        rotation = np.array([[cos, -sin], [sin, cos]])
        scale = np.divide(view.size, view.window[2:])
        centre = np.add(view.window[:2], np.divide(view.window[2:], 2))
        reach = np.abs(rotation) @ view.size / 2 / scale
        start = np.floor(centre - reach + 1e-6).clip(0).astype(int)
        sides = np.minimum(np.ceil(centre + reach - 1e-6), view.source).astype(int) - start
        width, height = (sides * scale).round().clip(1).astype(int).tolist()
        crop = int(start[0]), int(start[1]), int(sides[0]), int(sides[1])
        wider = replace(view, size=(width, height), crop=crop, degrees=0.0)
        # With a shift by whole pixels, a quarter turn blurs nothing.
        shift = np.divide(view.size, 2) - rotation @ wider.to_view(centre, Pixels.CONTINUOUS)
        return Turn(view, wider, rotation, shift.round())

    def render(self, image: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
        """Turn the wider view's `image` into the top left corner of `out`."""
        width, height = self.view.size
        out[:height, :width] = self._warped(image)

    def objects(self, objects: Objects, pixels: Pixels, are_rotated: bool) -> Objects:
        """The wider view's objects in the turned frame, without those that it shows too little of.

        An object with a mask gets that mask's box. One without is taken for an ellipse.
        """
        boxes = self._turned_ellipses(objects.boxes, pixels)
        shown = boxes.clip(0, self.view.size * 2)
        outlines = objects.outlines
        if outlines is not None and (outlines.spans[:, 3] > outlines.spans[:, 2]).any():
            outlines = self._turn_bitmaps(objects, boxes, shown)
        elif outlines is not None:
            convention = Pixels.CONTINUOUS if are_rotated else pixels
            outlines = replace(outlines, vertices=self._placed(outlines.vertices, convention))
            self._fit_to_polygons(outlines, boxes, shown)

        sides = shown[:, 2:] - shown[:, :2]
        least_areas = self.view.least_shown * (boxes[:, 2:] - boxes[:, :2]).prod(1)
        kept = (sides >= 1).all(1) & (sides.prod(1) >= least_areas)
        shown[:, 2:] -= pixels.extent
        turned = Objects(self.view.size, shown, objects.labels, outlines)
        if objects.keypoints is not None:
            points = objects.keypoints.copy()
            points[..., :2] = self._placed(points[..., :2], pixels)
            is_inside = ((points[..., :2] >= 0) & (points[..., :2] <= self.view.size)).all(-1)
            turned.keypoints = points * (is_inside & (points[..., 2] > 0))[..., None]
        return turned.where(kept)

    def _placed(self, points: Points, pixels: Pixels) -> NDArray[np.float32]:
        """Map points [..., 2] of the wider view to the turned frame."""
        to_centre = pixels.extent / 2
        return ((points + to_centre) @ self.rotation.T + self.shift - to_centre).astype(np.float32)

    def _warped(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """An image of the wider view in the turned frame. OpenCV counts from pixels' centres."""
        matrix = np.column_stack([self.rotation, self.shift + self.rotation.sum(1) / 2 - 0.5])
        return np.asarray(cv2.warpAffine(image, matrix, self.view.size), np.uint8)

    def _turned_ellipses(self, boxes: NDArray[np.float32], pixels: Pixels) -> NDArray[np.float32]:
        """The continuous boxes [G, 4] around the turned ellipses that fill these `boxes`."""
        halves = (boxes[:, 2:] + pixels.extent - boxes[:, :2]) / 2
        centres = self._placed(boxes[:, :2] + halves, Pixels.CONTINUOUS)
        halves = np.sqrt(halves**2 @ self.rotation.T**2)
        return np.hstack([centres - halves, centres + halves], dtype=np.float32)

    def _fit_to_polygons(self, outlines: Outlines, boxes: Points, shown: Points) -> None:
        """Set in place the box of each object with polygons, and that of its part in the frame."""
        for number, (first, end) in enumerate(outlines.spans[:, :2].tolist()):
            if first == end:
                continue
            boxes[number] = shown[number] = polygon_bounds(outlines, number)
            if (boxes[number] < 0).any() or (boxes[number, 2:] > self.view.size).any():
                shown[number] = polygon_bounds(outlines, number, np.array([0, 0, *self.view.size]))

    def _turn_bitmaps(self, objects: Objects, boxes: Points, shown: Points) -> Outlines:
        """Turn all masks as bitmaps, and set the boxes of their objects in place."""
        turned = []
        for number, bitmap in enumerate(bitmaps_of(objects)):
            bitmap = np.ascontiguousarray(bitmap).view(np.uint8)
            turned.append(self._warped(bitmap * np.uint8(255)) > 127)
            if area := cv2.countNonZero(bitmap):
                x, y, width, height = cv2.boundingRect(turned[-1].view(np.uint8))
                shown[number] = boxes[number] = x, y, x + width, y + height
                if np.count_nonzero(turned[-1]) < self.view.least_shown * area:
                    shown[number] = 0
        return outlines_of(turned, self.view.size)
