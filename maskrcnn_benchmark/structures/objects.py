"""One image's ground truth as flat arrays: the form between a table or a BoxList and a batch.

Shapes: G objects, P polygons, V vertices, U runs, K keypoints an object.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.structures.bitmaps import HALF, BinaryMaskList
from maskrcnn_benchmark.structures.bounding_box import BoxList, boxlist_type
from maskrcnn_benchmark.structures.keypoint import Keypoints, PersonKeypoints
from maskrcnn_benchmark.structures.pixels import Pixels
from maskrcnn_benchmark.structures.polygons import PolygonInstance
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask


@dataclass
class Outlines:
    """Masks as polygons or run lengths; `csrc/mask_targets.h` describes `spans` and `frames`."""

    spans: NDArray[np.int32]  # [G, 4]
    frame: tuple[float, ...] = (0.0,) * 7
    vertex_starts: NDArray[np.int32] = field(default_factory=lambda: np.zeros(1, np.int32))
    vertices: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 2), np.float32))
    run_ends: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))

    @staticmethod
    def from_masks(masks: SegmentationMask) -> "Outlines":
        spans = np.zeros((len(masks), 4), np.int32)
        if isinstance(masks.instances, BinaryMaskList):
            bitmaps = masks.instances.masks
            runs = [_run_ends(bitmap) for bitmap in (bitmaps != 0).numpy(force=True)]
            starts = np.cumsum([0, *map(len, runs)])
            spans[:, 2], spans[:, 3] = starts[:-1], starts[1:]
            # The original casts a resized mask back to its type, and so widens a boolean one.
            threshold = 0.0 if bitmaps.dtype == torch.bool else HALF
            frame = (bitmaps.shape[2], bitmaps.shape[1], 1.0, 0.0, 1.0, 0.0, threshold)
            return Outlines(spans, frame, run_ends=np.concatenate([[], *runs]).astype(np.int32))
        objects = [instance.polygons for instance in masks.instances.polygons]
        starts = np.cumsum([0, *map(len, objects)])
        spans[:, 0], spans[:, 1] = starts[:-1], starts[1:]
        parts = [part.numpy(force=True).reshape(-1, 2) for parts in objects for part in parts]
        return Outlines(
            spans,
            vertex_starts=np.cumsum([0, *map(len, parts)], dtype=np.int32),
            vertices=np.concatenate([np.zeros((0, 2)), *parts], dtype=np.float32),
        )

    def to_masks(self, size: tuple[int, int]) -> SegmentationMask:
        """Polygons, unless an object has run lengths."""
        polygons = [
            [
                self.vertices[start:end].ravel().tolist()
                for start, end in pairwise(self.vertex_starts[first : last + 1])
            ]
            for first, last in self.spans[:, :2]
        ]
        if (self.spans[:, 2] == self.spans[:, 3]).all():
            return SegmentationMask(polygons, size, "poly")
        width, height, scale_x, shift_x, scale_y, shift_y, _ = self.frame
        # In float32, so that a centre between two stored pixels falls as in `mask_targets`.
        x, y = (np.arange(side, dtype=np.float32) + 0.5 for side in size)
        columns = np.floor(x * scale_x + shift_x).clip(0, width - 1).astype(np.int64)
        rows = np.floor(y * scale_y + shift_y).clip(0, height - 1).astype(np.int64)
        positions = columns * int(height) + rows[:, None]
        bitmaps = [
            torch.from_numpy(self.run_ends[first:end].searchsorted(positions, "right") % 2).byte()
            if end > first
            else PolygonInstance(parts, size).convert_to_binarymask().byte()
            for parts, (first, end) in zip(polygons, self.spans[:, 2:], strict=True)
        ]
        return SegmentationMask(torch.stack(bitmaps), size, "mask")


def _run_ends(bitmap: NDArray[np.bool_]) -> NDArray[np.int64]:
    changes = np.flatnonzero(np.diff(bitmap.ravel("F"), prepend=False))
    return np.append(changes, bitmap.size)


@dataclass
class Objects:
    """In the pixels of the network's input, whose (width, height) is `size`."""

    size: tuple[int, int]
    boxes: NDArray[np.float32]  # [G, 4] corners
    labels: NDArray[np.int64]  # [G]
    outlines: Outlines | None = None
    keypoints: NDArray[np.float32] | None = None  # [G, K, 3]

    @staticmethod
    def from_boxlist(target: BoxList) -> "Objects":
        """A target without `labels`, as an RPN may get, has every object in class 1."""
        labels: Any = target.extra_fields.get("labels", [1] * len(target))
        objects = Objects(
            (int(target.size[0]), int(target.size[1])),
            target.convert("xyxy").bbox.numpy(force=True),
            torch.as_tensor(labels).long().numpy(force=True),
        )
        if target.has_field("masks"):
            objects.outlines = Outlines.from_masks(target.get_field("masks"))
        if target.has_field("keypoints"):
            objects.keypoints = target.get_field("keypoints").keypoints.numpy(force=True)
        return objects

    def to_boxlist(self, pixels: Pixels) -> BoxList:
        target = boxlist_type(pixels)(torch.tensor(self.boxes), self.size)
        target.add_field("labels", torch.tensor(self.labels))
        if self.outlines is not None:
            target.add_field("masks", self.outlines.to_masks(self.size))
        if self.keypoints is not None:
            people = self.keypoints.shape[1] == len(PersonKeypoints.NAMES)
            kind = PersonKeypoints if people else Keypoints
            target.add_field("keypoints", kind(torch.tensor(self.keypoints), self.size))
        return target
