"""When an image is seen in tiles, at which scale, and where the tiles lie.

A scale turns the image's own pixels into those that the network sees.
"""

import math
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import Augmentation, View, augmentation
from maskrcnn_benchmark.data.measuring import TrainedScale
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.structures.image_list import InputFormat

Size = tuple[int, int]
"""A width and a height."""

_FAR_LARGER = 3.5
"""In area. Four training images side by side are far larger than one."""
_ALIKE = 1.2
"""Scales within this factor of each other give the same detections."""
_OVERLAPS = 0.15, 0.25, 0.35
"""Shares of a tile's short side: the least, that for objects of unknown size, and the most."""
_LEVEL_STEP = 3


@dataclass(frozen=True)
class Tiling:
    mode: str
    """TEST.TILES."""
    given_scale: float
    """TEST.TILE_SCALE."""
    resize: Augmentation
    """How a test image is resized when it is seen whole."""
    tile: Size
    """In the network's pixels. `resize` leaves an image of this size as it is."""
    input_format: InputFormat
    size_divisible: int
    batch_size: int
    workers: int
    nms_threshold: float
    limits: Limits
    tries: bool = True
    """Whether "auto" may try tiles on an image that is far larger than the training images."""
    trained: TrainedScale | None = None

    @classmethod
    def of(cls, cfg: Config) -> Self:
        options, outputs, resize = cfg.INPUT, describe(cfg), augmentation(cfg, False)
        short = min(options.MIN_SIZE_TEST, options.MAX_SIZE_TEST)
        width, height = options.FIXED_SIZE or (min(short * 4 // 3, options.MAX_SIZE_TEST), short)
        return cls(
            mode=cfg.TEST.TILES,
            given_scale=cfg.TEST.TILE_SCALE,
            resize=resize,
            tile=(width, height),
            input_format=InputFormat.of(options),
            size_divisible=cfg.DATALOADER.SIZE_DIVISIBILITY,
            batch_size=cfg.TEST.IMS_PER_BATCH,
            workers=cfg.DATALOADER.NUM_WORKERS,
            nms_threshold=attrgetter(outputs.nms_key)(cfg),
            limits=Limits.of(cfg),
        )

    def for_benchmark(self) -> Self:
        """For a data set of the catalog, which keeps its protocol unless told otherwise."""
        return replace(self, tries=False, limits=replace(self.limits, growing=()))

    def for_model(self, model: Any) -> Self:
        """With what only the model knows: its training scale, and the limits built into it."""
        limits = getattr(model, "exported_limits", self.limits)
        if isinstance(model, Network):
            limits = replace(limits, queries=model.most_objects() or 0)
        return replace(self, trained=TrainedScale.stored_in(model), limits=limits)

    @property
    def own_scale(self) -> float:
        """The scale at which the model saw its training images, or 1 if that is not known."""
        if self.resize.scale or not self.trained:
            return self.resize.scale or 1.0
        width, height = self.trained.image
        return math.sqrt(math.prod(self.resize.sizes((width, height))[0]) / (width * height))

    def whole(self, size: Size) -> View:
        """The one view of the whole image. For a model of tiles it is as large as a tile."""
        if self.resize.scale:
            return self.grid(size, min(np.divide(self.tile, size)))[0]
        return self.resize.draw(size, np.random.default_rng(0))

    def whole_scale(self, size: Size) -> float:
        return math.sqrt(math.prod(self.whole(size).size) / math.prod(size))

    def scales(self, size: Size) -> list[float]:
        """The scales to choose from, finest first. 0 is the whole image; none means no tiles."""
        if self.mode == "never" or self.given_scale:
            return [] if self.mode == "never" else [self.given_scale]
        own, is_wanted = self.own_scale, self.mode == "always" or bool(self.resize.scale)
        may_differ = not self.trained or _is_far_larger(size, self.trained)
        if self.resize.scale and not (may_differ and self.trained):
            return [own]
        ratio = own / self.whole_scale(size)
        if ratio <= _ALIKE or not (is_wanted or (self.tries and self.trained and may_differ)):
            return [own] if self.resize.scale else []
        octaves = math.log2(ratio / _ALIKE)
        steps = math.ceil(octaves if self.trained else 2 * octaves) if may_differ else 1
        finer = [float(f"{own / ratio ** (step / steps):.3g}") for step in range(steps)]
        return finer if self.mode == "always" else [*finer, 0.0]

    @property
    def overlap(self) -> float:
        """In the network's pixels. Most objects lie whole in some tile."""
        least, usual, most = (share * min(self.tile) for share in _OVERLAPS)
        if not self.trained:
            return usual
        return min(max(self.trained.large_object * self.own_scale, least), most)

    @property
    def reach(self) -> float:
        """The long side, in the network's pixels, past which objects are a coarser level's."""
        known = 1.3 * self.trained.large_object * self.own_scale if self.trained else math.inf
        return min(max(known, self.overlap), min(self.tile) * 0.6)

    @property
    def largest(self) -> float:
        """The long side, in the network's pixels, past which the model has learned no object."""
        if not self.trained:
            return math.inf
        return _ALIKE * self.trained.largest_side() * self.own_scale

    def levels(self, size: Size, scale: float) -> list[float]:
        """From `scale` down, until a tile holds the whole image or any object that was learned."""
        levels, coarsest = [scale], float(min(np.divide(self.tile, size)))
        while levels[-1] > coarsest * _ALIKE and self.reach / levels[-1] < self.largest / scale:
            coarser = levels[-1] / _LEVEL_STEP
            levels.append(coarser if coarser > coarsest * _ALIKE else coarsest)
        return levels

    def grid(self, size: Size, scale: float) -> list[View]:
        """Overlapping tiles that cover an image, row by row."""
        sides = np.divide(self.tile, scale).round().clip(1, size)
        shown = np.minimum((sides * scale).round().clip(1), self.tile)
        view = View(size, _whole_numbers(shown), antialias=self.resize.antialias)
        steps = (sides - self.overlap / scale).clip(1)
        return _spread(view, sides, np.ceil((size - sides) / steps) + 1)

    def quarters(self, view: View) -> list[View]:
        """Four smaller tiles, at the same scale, in place of one that holds too many objects."""
        shown = np.array(view.size)
        share = (1 + np.minimum(self.overlap / shown, 0.25)) / 2
        smaller = replace(view, size=_whole_numbers(np.ceil(shown * share)))
        return _spread(smaller, np.ceil(view.window[2:] * share), np.array([2, 2]))


def _is_far_larger(size: Size, trained: TrainedScale) -> bool:
    """A strip counts as the image of the usual shape that is as long."""
    as_usual = max(size) ** 2 * min(trained.image) / max(trained.image)
    return max(math.prod(size), as_usual) >= _FAR_LARGER * trained.large_image


def _whole_numbers(pair: Any) -> Size:
    return int(pair[0]), int(pair[1])


def _spread(view: View, sides: Any, counts: Any) -> list[View]:
    """Windows of these `sides`, evenly from one end of the view's window to the other."""
    xs, ys = (
        np.linspace(start, start + length - side, int(count)).round().astype(int).tolist()
        for start, length, side, count in zip(view.window[:2], view.window[2:], sides, counts)
    )
    return [replace(view, crop=(x, y, *_whole_numbers(sides))) for y in ys for x in xs]
