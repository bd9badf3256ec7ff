"""The few shapes that a static step pads its batches to, and the buffers that hold them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.structures.targets import Targets

# The least that there is room for. Unused room costs memory, but next to no time.
_OBJECT_SLOTS, _OUTLINE_ENTRIES = 128, 2**20
_BY_OBJECT = ("boxes", "labels", "spans", "keypoints")
_OUTLINES = ("vertex_starts", "vertices", "run_ends")
_BARE = "classes"
"""A classifier's targets, which are one tensor."""
_WORTH_A_SHAPE = 0.005
"""The share of all pixels that one more shape must save."""

Frame = tuple[int, int]
"""A batch's height and width."""
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Ladder:
    """The frames that batches are padded to. One that fits in none widens the nearest."""

    rungs: tuple[Frame, ...]
    objects: int = 0
    """The objects in an image that there is always room for."""

    @classmethod
    def between(
        cls, short_sides: Sequence[int], long_side: int, steps: int, multiple: int, mixed: bool
    ) -> Self:
        """Without data: `steps` lengths for the short side, and as many above for the long one."""
        least, most, multiple = min(short_sides), max(short_sides), max(multiple, 1)
        spaced = [*np.linspace(most, least, steps), *np.linspace(long_side, most, steps + 1)]
        sides = sorted({int(-(-side // multiple)) * multiple for side in spaced})
        pairs = itertools.product(sides, sides)
        return cls(tuple(pair for pair in pairs if mixed or min(pair) < most + multiple))

    @classmethod
    def fitted(cls, frames: Sequence[Frame], steps: int, objects: int) -> Self:
        """Up to `steps` rungs for wide batches and as many for tall ones, to pad the least."""
        needed, counts = np.unique(frames, axis=0, return_counts=True)
        is_wide = needed[:, 0] <= needed[:, 1]
        rungs = [needed[kind].max(0) for kind in (is_wide, ~is_wide) if kind.any()]
        most = steps * len(rungs)
        options = np.array([*itertools.product(*map(np.unique, needed.T))])

        def costs(frames: Any) -> Any:
            return np.where((frames[:, None] >= needed).all(2), frames.prod(1)[:, None], np.inf)

        now, offered = costs(np.array(rungs)).min(0), costs(options)
        while len(rungs) < most:
            best = (savings := (now - offered).clip(0) @ counts).argmax()
            if savings[best] < _WORTH_A_SHAPE * (now @ counts):
                break
            rungs, now = [*rungs, options[best]], np.minimum(now, offered[best])
        return cls(tuple((int(height), int(width)) for height, width in rungs), objects)

    def __call__(self, height: int, width: int) -> Frame:
        fitting = [rung for rung in self.rungs if rung[0] >= height and rung[1] >= width]
        widened = [(max(rung[0], height), max(rung[1], width)) for rung in self.rungs]
        return min(fitting or widened or [(height, width)], key=lambda rung: rung[0] * rung[1])


def _room(needed: int, least: int) -> int:
    while least < needed:
        least *= 4
    return least


def static_shapes(images: ImageBatch, targets: Targets | Tensor, ladder: Ladder) -> Shapes:
    """The shapes of the buffers for this batch: its pixels', then each target tensor's."""
    count, height, width, channels = images.pixels.shape
    shapes = [[count, *ladder(height, width), channels]]
    for name, tensor in _named(targets).items():
        shapes.append(list(tensor.shape))
        if name in _BY_OBJECT:
            shapes[-1][1] = _room(max(tensor.shape[1], ladder.objects), _OBJECT_SLOTS)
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
