"""When an image is seen in tiles, at which scale, and where the tiles lie.

A scale turns the image's own pixels into those that the network sees.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import Augmentation, View, augmentation
from maskrcnn_benchmark.data.measuring import TrainedScale
from maskrcnn_benchmark.modeling.detector import merging_threshold
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.structures.image_list import InputFormat

Size = tuple[int, int]
"""A width and a height."""

_FAR_LARGER = 3.5
"""An image with this many times a training image's area is far larger, as four side by side are."""
_ALIKE = 1.2
"""Scales within this factor of each other give the same detections."""
# Overlaps of tiles, as shares of their short side. The usual one is for objects of unknown size.
_LEAST_OVERLAP = 0.15
_USUAL_OVERLAP = 0.25
_MOST_OVERLAP = 0.35
_LEVEL_STEP = 3
"""The factor between the scales of neighbouring levels of tiles."""


@dataclass(frozen=True)
class Tiling:
    """The settings of tiled prediction, and the geometry of tiles that follows from them."""

    mode: str
    """TEST.TILES."""
    given_scale: float
    """TEST.TILE_SCALE."""
    resize: Augmentation
    """How a test image is resized when it is seen whole."""
    tile: Size
    """A tile's size in the network's pixels. `resize` leaves an image of this size as it is."""
    input_format: InputFormat
    size_divisible: int
    batch_size: int
    workers: int
    nms_threshold: float
    limits: Limits
    may_try_tiles: bool = True
    """Whether "auto" may try tiles on an image that is far larger than the training images."""
    trained: TrainedScale | None = None
    """The sizes of the model's training images and objects, if it knows them."""

    @classmethod
    def of(cls, cfg: Config) -> Self:
        """The tiling that a config asks for. `for_model` adds what the model knows."""
        options = cfg.INPUT
        resize = augmentation(cfg, False)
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
            nms_threshold=merging_threshold(cfg),
            limits=Limits.of(cfg),
        )

    def for_benchmark(self) -> Self:
        """A copy for a benchmark of the catalog, which must keep its protocol.

        It tries no tiles and raises no detection limit, unless the config says so.
        """
        return replace(self, may_try_tiles=False, limits=replace(self.limits, growing=()))

    def for_model(self, model: object) -> Self:
        """A copy with what only the model knows: its training scale and its built-in limits."""
        limits = getattr(model, "exported_limits", self.limits)
        if isinstance(model, Network):
            limits = replace(limits, queries=model.most_objects() or 0)
        return replace(self, trained=TrainedScale.stored_in(model), limits=limits)

    @property
    def training_scale(self) -> float:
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
        """The scale at which an image of this size is seen when it is seen whole."""
        return math.sqrt(math.prod(self.whole(size).size) / math.prod(size))

    def scales(self, size: Size) -> list[float]:
        """The candidate scales for tiles of an image of this size, finest first.

        A scale of 0 stands for the whole image. An empty list means that it gets no tiles.
        """
        if self.mode == "never":
            return []
        if self.given_scale:
            return [self.given_scale]
        finest = self.training_scale
        is_trained_on_tiles = bool(self.resize.scale)
        may_differ = not self.trained or _is_far_larger(size, self.trained)
        is_known_to_differ = may_differ and self.trained is not None
        if is_trained_on_tiles and not is_known_to_differ:
            return [finest]
        is_wanted = (
            self.mode == "always"
            or is_trained_on_tiles
            or (self.may_try_tiles and is_known_to_differ)
        )
        ratio = finest / self.whole_scale(size)
        if ratio <= _ALIKE or not is_wanted:
            return [finest] if is_trained_on_tiles else []
        steps = 1
        if may_differ:
            octaves = math.log2(ratio / _ALIKE)
            steps = math.ceil(octaves if self.trained else 2 * octaves)
        finer = [float(f"{finest / ratio ** (step / steps):.3g}") for step in range(steps)]
        return finer if self.mode == "always" else [*finer, 0.0]

    @property
    def overlap(self) -> float:
        """How far tiles overlap, in the network's pixels: enough for most objects to fit in one."""
        short_side = min(self.tile)
        if not self.trained:
            return _USUAL_OVERLAP * short_side
        large_object = self.trained.large_object * self.training_scale
        return min(max(large_object, _LEAST_OVERLAP * short_side), _MOST_OVERLAP * short_side)

    @property
    def longest_side_of_level(self) -> float:
        """The longest object side that one level of tiles is trusted with, in the network's pixels.

        Longer objects are left to the next coarser level.
        """
        known = 1.3 * self.trained.large_object * self.training_scale if self.trained else math.inf
        return min(max(known, self.overlap), min(self.tile) * 0.6)

    @property
    def longest_learned_side(self) -> float:
        """The longest object side that the model has learned, in the network's pixels."""
        if not self.trained:
            return math.inf
        return _ALIKE * self.trained.largest_side() * self.training_scale

    def levels(self, size: Size, scale: float) -> list[float]:
        """The scales of a pyramid of tiles, from `scale` down.

        It ends where a tile holds the whole image, or any object of a size that was learned.
        """
        levels = [scale]
        coarsest = float(min(np.divide(self.tile, size)))
        while (
            levels[-1] > coarsest * _ALIKE
            and self.longest_side_of_level / levels[-1] < self.longest_learned_side / scale
        ):
            coarser = levels[-1] / _LEVEL_STEP
            levels.append(coarser if coarser > coarsest * _ALIKE else coarsest)
        return levels

    def grid(self, size: Size, scale: float) -> list[View]:
        """Overlapping tiles that cover an image, row by row."""
        sides = np.divide(self.tile, scale).round().clip(1, size)
        shown = np.minimum((sides * scale).round().clip(1), self.tile)
        view = View(size, _as_size(shown), antialias=self.resize.antialias)
        steps = (sides - self.overlap / scale).clip(1)
        return _spread_windows(view, sides, np.ceil((size - sides) / steps) + 1)

    def quarters(self, view: View) -> list[View]:
        """Four smaller tiles, at the same scale, in place of one that holds too many objects."""
        shown = np.array(view.size)
        share = (1 + np.minimum(self.overlap / shown, 0.25)) / 2
        smaller = replace(view, size=_as_size(np.ceil(shown * share)))
        return _spread_windows(smaller, np.ceil(view.window[2:] * share), np.array([2, 2]))


def _is_far_larger(size: Size, trained: TrainedScale) -> bool:
    """Whether an image is far larger than the training images.

    A strip counts as an image of the usual shape that is as long.
    """
    as_usual = max(size) ** 2 * min(trained.image) / max(trained.image)
    return max(math.prod(size), as_usual) >= _FAR_LARGER * trained.large_image


def _as_size(pair: NDArray[np.number]) -> Size:
    """Convert an array of a width and a height to a pair of ints."""
    return int(pair[0]), int(pair[1])


def _spread_windows(
    view: View, sides: NDArray[np.number], counts: NDArray[np.number]
) -> list[View]:
    """Lay a grid of crops evenly over a view's window, from edge to edge, row by row.

    `sides` are a crop's width and height, and `counts` the numbers of columns and rows.
    """
    xs, ys = (
        np.linspace(start, start + length - side, int(count)).round().astype(int).tolist()
        for start, length, side, count in zip(view.window[:2], view.window[2:], sides, counts)
    )
    return [replace(view, crop=(x, y, *_as_size(sides))) for y in ys for x in xs]
