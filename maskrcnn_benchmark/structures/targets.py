"""Ground truth: one image's as flat arrays, from a table or a BoxList, and a batch's, padded.

Shapes: N images, G objects or their slots, P polygons, V vertices, U runs, K keypoints an object,
C classes without the background.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import overload

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.layers.mask_targets import (
    AT_CENTRES,
    FRAME_COLUMNS,
    SPAN_COLUMNS,
    mask_targets,
)
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels, boxlist_type
from maskrcnn_benchmark.structures.keypoint import Keypoints, PersonKeypoints
from maskrcnn_benchmark.structures.segmentation_mask import (
    HALF,
    BinaryMaskList,
    PolygonInstance,
    SegmentationMask,
)

_PER_IMAGE = ("sizes", "counts", "boxes", "labels", "spans", "frames", "keypoints")
_SHARED = ("vertex_starts", "vertices", "run_ends")


@dataclass
class Outlines:
    """One image's masks, each as polygons or as run lengths, in flat arrays.

    `csrc/mask_targets.h` describes `spans` and `frame`.
    """

    spans: NDArray[np.int32]  # [G, 4]
    frame: tuple[float, ...] = (0.0,) * 7
    vertex_starts: NDArray[np.int32] = field(default_factory=lambda: np.zeros(1, np.int32))
    vertices: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 2), np.float32))
    run_ends: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))

    @staticmethod
    def from_masks(masks: SegmentationMask) -> "Outlines":
        """Flatten a `SegmentationMask`: polygons stay polygons, and bitmaps become run lengths."""
        spans = np.zeros((len(masks), 4), np.int32)
        if isinstance(masks.instances, BinaryMaskList):
            bitmaps = masks.instances.masks
            runs = [_run_ends(bitmap) for bitmap in (bitmaps != 0).numpy(force=True)]
            starts = np.cumsum([0, *map(len, runs)])
            spans[:, 2] = starts[:-1]
            spans[:, 3] = starts[1:]
            # The original casts a resized mask back to its type, and so widens a boolean one.
            threshold = 0.0 if bitmaps.dtype == torch.bool else HALF
            frame = (bitmaps.shape[2], bitmaps.shape[1], 1.0, 0.0, 1.0, 0.0, threshold)
            return Outlines(spans, frame, run_ends=np.concatenate([[], *runs]).astype(np.int32))
        objects = [instance.polygons for instance in masks.instances.polygons]
        starts = np.cumsum([0, *map(len, objects)])
        spans[:, 0] = starts[:-1]
        spans[:, 1] = starts[1:]
        parts = [part.numpy(force=True).reshape(-1, 2) for parts in objects for part in parts]
        return Outlines(
            spans,
            vertex_starts=np.cumsum([0, *map(len, parts)], dtype=np.int32),
            vertices=np.concatenate([np.zeros((0, 2)), *parts], dtype=np.float32),
        )

    def to_masks(self, size: tuple[int, int]) -> SegmentationMask:
        """The masks as a `SegmentationMask` on an image of `size` (width, height).

        It holds polygons, unless an object has run lengths. Then all become bitmaps.
        """
        polygons = [
            [
                self.vertices[start:end].ravel().tolist()
                for start, end in pairwise(self.vertex_starts[first : last + 1])
            ]
            for first, last in self.spans[:, :2]
        ]
        if (self.spans[:, 2] == self.spans[:, 3]).all():
            return SegmentationMask(polygons, size, "poly")
        bitmaps = []
        for number, parts in enumerate(polygons):
            if self.spans[number, 3] > self.spans[number, 2]:
                bitmaps.append(torch.from_numpy(self.run_bitmap(number, *map(range, size))))
            else:
                bitmaps.append(PolygonInstance(parts, size).convert_to_binarymask().byte())
        return SegmentationMask(torch.stack(bitmaps), size, "mask")

    def run_bitmap(self, number: int, columns: range, rows: range) -> NDArray[np.uint8]:
        """The pixels [rows, columns] of an object whose mask is run lengths, as zeros and ones."""
        width, height, scale_x, shift_x, scale_y, shift_y, _ = self.frame
        # In float32, so that a centre between two stored pixels falls as in `mask_targets`.
        x, y = (np.arange(r.start, r.stop, dtype=np.float32) + 0.5 for r in (columns, rows))
        stored_x = np.floor(x * scale_x + shift_x).clip(0, width - 1).astype(np.int64)
        stored_y = np.floor(y * scale_y + shift_y).clip(0, height - 1).astype(np.int64)
        first, end = self.spans[number, 2:]
        positions = stored_x * int(height) + stored_y[:, None]
        return (self.run_ends[first:end].searchsorted(positions, "right") % 2).astype(np.uint8)


def _run_ends(bitmap: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Where each run of equal pixels ends, column by column. The first run is of zeros."""
    changes = np.flatnonzero(np.diff(bitmap.ravel("F"), prepend=False))
    return np.append(changes, bitmap.size)


@dataclass
class Objects:
    """One image's objects, in the pixels of the network's input of `size` (width, height)."""

    size: tuple[int, int]
    boxes: NDArray[np.float32]  # [G, 4] corners
    labels: NDArray[np.int64]  # [G]
    outlines: Outlines | None = None
    keypoints: NDArray[np.float32] | None = None  # [G, K, 3]

    @staticmethod
    def from_boxlist(target: BoxList) -> "Objects":
        """The objects of a target BoxList, with its `labels`, `masks` and `keypoints`.

        A target without `labels`, as an RPN may get, has every object in class 1.
        """
        labels = target.extra_fields.get("labels", [1] * len(target))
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

    def where(self, kept: NDArray[np.bool_]) -> "Objects":
        """The objects that are `kept`."""
        outlines = self.outlines and replace(self.outlines, spans=self.outlines.spans[kept])
        keypoints = None if self.keypoints is None else self.keypoints[kept]
        return Objects(self.size, self.boxes[kept], self.labels[kept], outlines, keypoints)

    def to_boxlist(self, pixels: Pixels) -> BoxList:
        """The objects as a target BoxList, with `labels` and any `masks` and `keypoints`."""
        target = boxlist_type(pixels)(torch.tensor(self.boxes), self.size)
        target.add_field("labels", torch.tensor(self.labels))
        if self.outlines is not None:
            target.add_field("masks", self.outlines.to_masks(self.size))
        if self.keypoints is not None:
            people = self.keypoints.shape[1] == len(PersonKeypoints.NAMES)
            kind = PersonKeypoints if people else Keypoints
            target.add_field("keypoints", kind(torch.tensor(self.keypoints), self.size))
        return target


@dataclass(eq=False)
class Targets(Sequence[BoxList]):
    """A batch's ground truth as padded tensors. Each image's first `counts` slots hold objects.

    To a script, it is a sequence of BoxLists.
    """

    sizes: Tensor  # [N, 2] height, width
    counts: Tensor  # [N]
    boxes: Tensor  # [N, G, 4]
    labels: Tensor  # [N, G]
    spans: Tensor  # [N, G, 4] empty for an object without a mask
    frames: Tensor  # [N, 7]
    keypoints: Tensor  # [N, G, K, 3]
    vertex_starts: Tensor  # [P + 1]
    vertices: Tensor  # [V, 2]
    run_ends: Tensor  # [U]
    pixels: Pixels
    sources: Sequence[Objects | BoxList] = ()
    """What the batch was made of."""
    labelled: Tensor | None = None  # [N, C] where column `c` is the label `c + 1`
    """Which classes each image's data set labels. The image is background for those alone, but
    may hold pasted objects of others. None if every set labels every class."""
    mean_count: Tensor | None = None
    """The objects of a batch, averaged over the ranks, if the step has counted them beforehand."""

    @staticmethod
    def of(targets: Sequence[BoxList]) -> "Targets":
        """Pack BoxLists, on their device. A `Targets` passes through."""
        if isinstance(targets, Targets):
            return targets
        packed = Targets.collate([Objects.from_boxlist(t) for t in targets], targets[0].pixels)
        return replace(packed.to(targets[0].bbox.device), sources=list(targets))

    @staticmethod
    def collate(images: Sequence[Objects], pixels: Pixels) -> "Targets":
        """Pad the objects of several `images` into one batch, on the CPU."""
        counts = [len(objects.labels) for objects in images]
        shape = len(images), max(1, *counts)
        points = max(0 if o.keypoints is None else o.keypoints.shape[1] for o in images)
        boxes = np.zeros((*shape, 4), np.float32)
        labels = np.zeros(shape, np.int64)
        spans = np.zeros((*shape, SPAN_COLUMNS), np.int32)
        frames = np.zeros((len(images), FRAME_COLUMNS), np.float32)
        keypoints = np.zeros((*shape, points, 3), np.float32)
        empty = Outlines(spans[0, :0])
        starts = [empty.vertex_starts]
        vertices = [empty.vertices]
        run_ends = [empty.run_ends]
        num_polygons = num_vertices = num_runs = 0
        for row, (objects, count) in enumerate(zip(images, counts, strict=True)):
            if count == 0:
                continue
            boxes[row, :count] = objects.boxes
            labels[row, :count] = objects.labels
            if objects.keypoints is not None:
                keypoints[row, :count] = objects.keypoints
            if (outlines := objects.outlines) is not None:
                spans[row, :count] = outlines.spans + np.repeat([num_polygons, num_runs], 2)
                frames[row] = outlines.frame
                starts.append(outlines.vertex_starts[1:] + num_vertices)
                vertices.append(outlines.vertices)
                run_ends.append(outlines.run_ends)
                num_polygons += len(starts[-1])
                num_vertices += len(vertices[-1])
                num_runs += len(run_ends[-1])
        if pixels is Pixels.CONTINUOUS:
            frames[:, -1] = AT_CENTRES
        sizes = np.array([objects.size[::-1] for objects in images], np.float32)
        arrays = [sizes, np.array(counts), boxes, labels, spans, frames, keypoints]
        arrays += [np.concatenate(parts) for parts in (starts, vertices, run_ends)]
        tensors = dict(zip(_PER_IMAGE + _SHARED, map(torch.from_numpy, arrays), strict=True))
        return Targets(**tensors, pixels=pixels, sources=images)

    def tensors(self) -> dict[str, Tensor]:
        """All of the batch's tensors, by the names of their fields."""
        return {name: getattr(self, name) for name in self._per_image + _SHARED}

    @property
    def _per_image(self) -> tuple[str, ...]:
        """The names of the tensors that have a row for each image."""
        return _PER_IMAGE if self.labelled is None else (*_PER_IMAGE, "labelled")

    def map(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        """These targets with `change` applied to each of their tensors."""
        changed = {name: change(value) for name, value in self.tensors().items()}
        return type(self)(**changed, pixels=self.pixels, sources=self.sources)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    @property
    def valid(self) -> Tensor:
        """Which slots [N, G] hold objects."""
        return torch.arange(self.boxes.shape[1], device=self.boxes.device) < self.counts[:, None]

    def unlabelled(self, columns: int, first_label: int = 1) -> Tensor | None:
        """Which of a head's logits [N, columns] are of classes that the image's set does not label.

        The first column is that of `first_label`. The result is None if all classes are labelled.
        """
        if self.labelled is None:
            return None
        before = 1 - first_label
        return F.pad(~self.labelled, (before, columns - before - self.labelled.shape[1]))

    def has_mask(self, images: Tensor, slots: Tensor) -> Tensor:
        """Whether each of the objects at `images` and `slots` [R] has a mask."""
        spans = self.spans[images, slots]
        return (spans[:, 1] > spans[:, 0]) | (spans[:, 3] > spans[:, 2])

    def corners(self, images: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The corners [R, 4, 2] of the objects at `images` and `slots` [R], and which have any.

        A rotated box is an object's only polygon, and has four vertices.
        """
        first, end = self.spans[images, slots, :2].long().unbind(1)
        start = self.vertex_starts[first].long()
        is_rotated = (end == first + 1) & (self.vertex_starts[end] == start + 4)
        rows = start[:, None] + torch.arange(4, device=start.device)
        padded = torch.cat([self.vertices, self.vertices.new_zeros(4, 2)])
        return padded[rows], is_rotated

    def draw_masks(self, images: Tensor, slots: Tensor, boxes: Tensor, side: int) -> Tensor:
        """The mask targets [R, side, side] of the objects at `images` and `slots` [R].

        Each is the part of its object's mask that lies in its box of `boxes` [R, 4].
        """
        return mask_targets(
            boxes,
            self.sizes[images],
            self.spans[images, slots],
            self.frames[images],
            self.vertex_starts,
            self.vertices,
            self.run_ends,
            side,
        )

    def __len__(self) -> int:
        """The number of images."""
        return len(self.counts)

    @overload
    def __getitem__(self, item: int) -> BoxList: ...

    @overload
    def __getitem__(self, item: slice) -> "Targets": ...

    def __getitem__(self, item: int | slice) -> "BoxList | Targets":
        if isinstance(item, slice):
            rows = {name: getattr(self, name)[item] for name in self._per_image}
            return replace(self, **rows, sources=self.sources[item])
        source = self.sources[item]
        target = source if isinstance(source, BoxList) else source.to_boxlist(self.pixels)
        return target.to(self.boxes.device)
