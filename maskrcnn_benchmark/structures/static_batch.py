"""Batches padded to a few shapes, in buffers whose addresses never change."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskrcnn_benchmark.structures.image_batch import ImageBatch
from maskrcnn_benchmark.structures.targets import Targets

# The least that there is room for. Unused room costs memory, but next to no time.
_OBJECT_SLOTS, _OUTLINE_ENTRIES = 128, 2**20
_BY_OBJECT = ("boxes", "labels", "spans", "keypoints")
_OUTLINES = ("vertex_starts", "vertices", "run_ends")
_BARE = "classes"
"""A classifier's targets, which are one tensor."""

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Ladder:
    """The lengths that a batch's sides are padded to. A side above them all stays as it is."""

    rungs: tuple[int, ...]

    @staticmethod
    def between(short_sides: Sequence[int], long_side: int, steps: int, multiple: int) -> "Ladder":
        """`steps` rungs for the short side, and as many above them for the long side."""
        least, most = min(short_sides), max(short_sides)
        sides = [*np.linspace(most, least, steps), *np.linspace(long_side, most, steps + 1)]
        multiple = max(multiple, 1)
        return Ladder(tuple(sorted({int(-(-side // multiple)) * multiple for side in sides})))

    def __call__(self, side: int) -> int:
        return (*self.rungs, side)[bisect_left(self.rungs, side)]


def _room(needed: int, least: int) -> int:
    while least < needed:
        least *= 4
    return least


def static_shapes(images: ImageBatch, targets: Targets | Tensor, ladder: Ladder) -> Shapes:
    """The shapes of the buffers for this batch: its pixels', then each target tensor's."""
    count, height, width, channels = images.pixels.shape
    shapes = [[count, ladder(height), ladder(width), channels]]
    for name, tensor in _named(targets).items():
        shapes.append(list(tensor.shape))
        if name in _BY_OBJECT:
            shapes[-1][1] = _room(tensor.shape[1], _OBJECT_SLOTS)
        elif name in _OUTLINES:
            shapes[-1][0] = _room(len(tensor), _OUTLINE_ENTRIES)
    return tuple(map(tuple, shapes))


class StaticBatch:
    """Holds any batch of these `static_shapes`. What an earlier one left behind is never read."""

    def __init__(self, shapes: Shapes, images: ImageBatch, targets: Targets | Tensor) -> None:
        tensors = zip(_named(targets).items(), shapes[1:], strict=True)
        buffers: dict[str, Any] = {name: like.new_zeros(shape) for (name, like), shape in tensors}
        self.targets: Any = (
            buffers[_BARE]
            if isinstance(targets, Tensor)
            else replace(targets, **buffers, sources=())
        )
        pixels, sizes = images.pixels.new_zeros(shapes[0]), torch.zeros_like(images.sizes)
        self.images = ImageBatch(pixels, sizes, (), images.input_format)

    def fill(self, images: ImageBatch, targets: Targets | Tensor) -> None:
        for buffer, values in zip(_tensors(self.images, self.targets), _tensors(images, targets)):
            buffer[tuple(map(slice, values.shape))].copy_(values)


def _tensors(images: ImageBatch, targets: Targets | Tensor) -> list[Tensor]:
    return [images.pixels, images.sizes, *_named(targets).values()]


def _named(targets: Targets | Tensor) -> dict[str, Tensor]:
    return {_BARE: targets} if isinstance(targets, Tensor) else targets.tensors()
