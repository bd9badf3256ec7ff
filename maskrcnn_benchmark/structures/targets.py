"""A batch's ground truth as padded tensors.

Shapes: N images, G slots for objects, P polygons, V vertices, U runs, K keypoints an object.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskrcnn_benchmark.layers.mask_targets import FRAME_COLUMNS, SPAN_COLUMNS, mask_targets
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.objects import Objects, Outlines
from maskrcnn_benchmark.structures.pixels import Pixels

_PER_IMAGE = ("sizes", "counts", "boxes", "labels", "spans", "frames", "keypoints")
_SHARED = ("vertex_starts", "vertices", "run_ends")


@dataclass(eq=False)
class Targets(Sequence[BoxList]):
    """Each image's first `counts` slots hold objects. To a script, it is a sequence of BoxLists."""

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

    @staticmethod
    def of(targets: Sequence[BoxList]) -> "Targets":
        """Pack BoxLists, on their device. A `Targets` passes through."""
        if isinstance(targets, Targets):
            return targets
        packed = Targets.collate([Objects.from_boxlist(t) for t in targets], targets[0].pixels)
        return replace(packed.to(targets[0].bbox.device), sources=list(targets))

    @staticmethod
    def collate(images: Sequence[Objects], pixels: Pixels) -> "Targets":
        counts = [len(objects.labels) for objects in images]
        shape = len(images), max(1, *counts)
        points = max(0 if o.keypoints is None else o.keypoints.shape[1] for o in images)
        boxes, labels = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.int64)
        spans = np.zeros((*shape, SPAN_COLUMNS), np.int32)
        frames = np.zeros((len(images), FRAME_COLUMNS), np.float32)
        keypoints = np.zeros((*shape, points, 3), np.float32)
        empty = Outlines(spans[0, :0])
        starts, vertices, run_ends = [empty.vertex_starts], [empty.vertices], [empty.run_ends]
        num_polygons = num_vertices = num_runs = 0
        for row, (objects, count) in enumerate(zip(images, counts, strict=True)):
            if count == 0:
                continue
            boxes[row, :count], labels[row, :count] = objects.boxes, objects.labels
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
        sizes = np.array([objects.size[::-1] for objects in images], np.float32)
        arrays = [sizes, np.array(counts), boxes, labels, spans, frames, keypoints]
        arrays += [np.concatenate(parts) for parts in (starts, vertices, run_ends)]
        tensors = dict(zip(_PER_IMAGE + _SHARED, map(torch.from_numpy, arrays), strict=True))
        return Targets(**tensors, pixels=pixels, sources=images)

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _PER_IMAGE + _SHARED}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        changed: dict[str, Any] = {name: change(value) for name, value in self.tensors().items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    @property
    def valid(self) -> Tensor:
        """Which slots [N, G] hold objects."""
        return torch.arange(self.boxes.shape[1], device=self.boxes.device) < self.counts[:, None]

    def has_mask(self, images: Tensor, slots: Tensor) -> Tensor:
        spans = self.spans[images, slots]
        return (spans[:, 1] > spans[:, 0]) | (spans[:, 3] > spans[:, 2])

    def draw_masks(self, images: Tensor, slots: Tensor, boxes: Tensor, side: int) -> Tensor:
        """[R, side, side]: what `boxes` [R, 4] show of the objects at `images` and `slots` [R]."""
        objects = self.sizes[images], self.spans[images, slots], self.frames[images]
        return mask_targets(boxes, *objects, self.vertex_starts, self.vertices, self.run_ends, side)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, slice):
            rows = {name: getattr(self, name)[item] for name in _PER_IMAGE}
            return replace(self, **rows, sources=self.sources[item])
        source = self.sources[item]
        target = source if isinstance(source, BoxList) else source.to_boxlist(self.pixels)
        return target.to(self.boxes.device)
