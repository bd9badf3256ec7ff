"""The few shapes that a static step pads its batches to, and the buffers that hold them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.structures.targets import Targets

# The smallest capacities of the buffers. Unused capacity costs memory, but next to no time.
_MIN_OBJECT_SLOTS = 128
_MIN_OUTLINE_ENTRIES = 2**20
_MIN_TIGHT_SLOTS = 16
"""The fewest slots for objects where an unused one does cost time."""
_PER_OBJECT_TENSORS = ("boxes", "labels", "spans", "keypoints")
_OUTLINE_TENSORS = ("vertex_starts", "vertices", "run_ends")
_CLASS_LABELS = "classes"
"""The name for a classifier's targets, which are one tensor."""
_MIN_SAVING = 0.005
"""The fraction of all pixels that one more bucket must save."""

Frame = tuple[int, int]
"""A batch's height and width."""
Shapes = tuple[tuple[int, ...], ...]
"""The shapes of a batch's buffers: that of the pixels, then that of each target tensor."""


@dataclass(frozen=True)
class ShapeBuckets:
    """The sizes that batches are padded to, so that few graphs serve a run.

    A batch that fits no bucket is padded to the nearest one, grown to hold it.
    """

    frames: tuple[Frame, ...]
    objects: int = 0
    """How many objects in each image the buffers always have room for."""
    is_tight: bool = False
    """Whether the slots for objects follow each batch instead, in powers of two."""

    @classmethod
    def between(
        cls, short_sides: Sequence[int], long_side: int, steps: int, multiple: int, mixed: bool
    ) -> Self:
        """Evenly spaced buckets for a range of image sizes, chosen without seeing any data.

        There are `steps` lengths for the short side, and as many above those for the long side,
        each rounded up to a `multiple`. Both sides can be long only in `mixed` batches, which
        hold wide and tall images.
        """
        least, most = min(short_sides), max(short_sides)
        multiple = max(multiple, 1)
        spaced = [*np.linspace(most, least, steps), *np.linspace(long_side, most, steps + 1)]
        sides = sorted({int(-(-side // multiple)) * multiple for side in spaced})
        pairs = itertools.product(sides, sides)
        return cls(tuple(pair for pair in pairs if mixed or min(pair) < most + multiple))

    @classmethod
    def fitted(cls, frames: Sequence[Frame], steps: int, objects: int) -> Self:
        """The buckets that pad batches of these `frames` least, chosen greedily.

        There are up to `steps` for wide batches, and as many for tall ones.
        """
        needed, counts = np.unique(frames, axis=0, return_counts=True)
        is_wide = needed[:, 0] <= needed[:, 1]
        chosen = [needed[kind].max(0) for kind in (is_wide, ~is_wide) if kind.any()]
        max_buckets = steps * len(chosen)
        candidates = np.array(list(itertools.product(*map(np.unique, needed.T))))

        def padded_areas(buckets: np.ndarray) -> np.ndarray:
            """[buckets, needed frames]: the bucket's area, or infinity where it is too small."""
            return np.where((buckets[:, None] >= needed).all(2), buckets.prod(1)[:, None], np.inf)

        areas = padded_areas(np.array(chosen)).min(0)
        candidate_areas = padded_areas(candidates)
        while len(chosen) < max_buckets:
            savings = (areas - candidate_areas).clip(0) @ counts
            best = savings.argmax()
            if savings[best] < _MIN_SAVING * (areas @ counts):
                break
            chosen.append(candidates[best])
            areas = np.minimum(areas, candidate_areas[best])
        return cls(tuple((int(height), int(width)) for height, width in chosen), objects)

    def object_slots(self, needed: int) -> int:
        """The slots for objects of a batch whose fullest image has `needed`."""
        if self.is_tight:
            return max(1 << (needed - 1).bit_length(), _MIN_TIGHT_SLOTS)
        return _capacity(max(needed, self.objects), _MIN_OBJECT_SLOTS)

    def __call__(self, height: int, width: int) -> Frame:
        """The frame that a batch of this size is padded to."""
        fitting = [frame for frame in self.frames if frame[0] >= height and frame[1] >= width]
        grown = [(max(frame[0], height), max(frame[1], width)) for frame in self.frames]
        return min(fitting or grown or [(height, width)], key=math.prod)


def _capacity(needed: int, smallest: int) -> int:
    """The first of `smallest`, four times that, sixteen times that, ... that holds `needed`."""
    capacity = smallest
    while capacity < needed:
        capacity *= 4
    return capacity


def static_shapes(images: ImageBatch, targets: Targets | Tensor, buckets: ShapeBuckets) -> Shapes:
    """The shapes of the buffers that this batch is padded into."""
    count, height, width, channels = images.pixels.shape
    shapes = [[count, *buckets(height, width), channels]]
    for name, tensor in _target_tensors(targets).items():
        shape = list(tensor.shape)
        if name in _PER_OBJECT_TENSORS:
            shape[1] = buckets.object_slots(shape[1])
        elif name in _OUTLINE_TENSORS:
            shape[0] = _capacity(shape[0], _MIN_OUTLINE_ENTRIES)
        shapes.append(shape)
    return tuple(map(tuple, shapes))


class StaticBatch:
    """Buffers at fixed addresses that can hold any batch of the same `static_shapes`.

    What an earlier batch left behind in them is never read.
    """

    def __init__(self, shapes: Shapes, images: ImageBatch, targets: Targets | Tensor) -> None:
        """Allocate zeroed buffers of these shapes, typed like the given images and targets."""
        tensors = zip(_target_tensors(targets).items(), shapes[1:], strict=True)
        buffers: dict[str, Any] = {name: like.new_zeros(shape) for (name, like), shape in tensors}
        self.targets: Targets | Tensor
        if isinstance(targets, Tensor):
            self.targets = buffers[_CLASS_LABELS]
        else:
            mean_count = targets.boxes.new_zeros(())
            self.targets = replace(targets, **buffers, sources=(), mean_count=mean_count)
        pixels = images.pixels.new_zeros(shapes[0])
        self.images = ImageBatch(pixels, torch.zeros_like(images.sizes), (), images.input_format)

    def fill(self, images: ImageBatch, targets: Targets | Tensor) -> None:
        """Copy a batch into the leading corner of each buffer."""
        buffers = _batch_tensors(self.images, self.targets)
        for buffer, values in zip(buffers, _batch_tensors(images, targets)):
            buffer[tuple(map(slice, values.shape))].copy_(values)
        if isinstance(self.targets, Targets) and self.targets.mean_count is not None:
            self.targets.mean_count.copy_(self.targets.counts.sum())

    def share_count(self, group: dist.ProcessGroup) -> None:
        """Average the number of objects over the ranks, so that the pass needs no collective."""
        assert isinstance(self.targets, Targets) and self.targets.mean_count is not None
        dist.all_reduce(self.targets.mean_count.div_(group.size()), group=group)


def _batch_tensors(images: ImageBatch, targets: Targets | Tensor) -> list[Tensor]:
    """The batch's tensors in a fixed order: pixels, sizes, then those of the targets."""
    return [images.pixels, images.sizes, *_target_tensors(targets).values()]


def _target_tensors(targets: Targets | Tensor) -> dict[str, Tensor]:
    """The targets' tensors by name. A classifier's targets are one tensor of labels."""
    return {_CLASS_LABELS: targets} if isinstance(targets, Tensor) else targets.tensors()
