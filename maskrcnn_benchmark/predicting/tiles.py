"""Detect in an image that is too large to be seen whole, a few tiles at a time."""

import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch

from maskrcnn_benchmark.config.limits import DETECTIONS
from maskrcnn_benchmark.data.loading.tiling import Size, Tiling
from maskrcnn_benchmark.data.loading.views import View, padded
from maskrcnn_benchmark.data.measuring import TrainedScale
from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.predicting.seams import Tile, merged, owned
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.utils.comm import all_gather
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.threads import Work, in_threads

logger = logging.getLogger(__name__)

_BATCH_PIXELS_ON_CPU = 2**20
_TRIED = 0.5, 0.2, 0.8
"""Where, in the order of a level's tiles, those lie that are tried."""
_JUDGED = 5
_CONVINCING, _FOUND, _DOUBTFUL = 0.6, 0.4, 0.3
"""Levels of a scale's merit."""
_FADED = 0.85
"""Without known sizes, no coarser scale is tried after one with this share of the best merit."""
_LEAST_SPREAD = 0.5
"""Octaves of size that augmentation teaches, however alike a class's objects are."""
_PLAUSIBLE, _CROWDED, _SPLITS = 0.3, 0.6, 2
"""A tile is split, up to twice, if detections of this score fill this share of a fixed limit."""
_MUCH_SHRUNK = 4


class Notes:
    """Warnings, each given for the first image to which it applies."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def once(self, key: Hashable, message: str) -> None:
        if key not in self._given:
            self._given.add(key)
            logger.warning("%s", escaped(message))


@dataclass
class Tiler:
    tiling: Tiling
    predict: Callable[[ImageBatch], list[BoxList]]
    device: torch.device
    notes: Notes
    zoom: float = 1.0
    """The factor by which `predict` scales whatever it is given."""
    resizes: bool = False
    """Whether `predict` resizes whatever it is given to the test size."""
    place: tuple[int, int] = (0, 1)
    """This rank, and the number of ranks that share each image's tiles."""

    def __call__(self, image: Raster, name: str) -> BoxList:
        """Detections on the CPU, for an image for which `tiling.scales` has any."""
        size, tiling = (image.shape[1], image.shape[0]), self.tiling
        seen: dict[View, Tile] = {}
        # A network of one size that learned from windows sees even the whole image as a tile.
        is_padded = bool(tiling.resize.scale and tiling.resize.fixed_size)
        view = tiling.whole(size)
        whole = functools.cache(lambda: next(self._detect(image, [view], is_padded)))
        if not (scale := self._choose(image, name, seen, whole)):
            return merged([Tile.of(view, whole())], tiling.nms_threshold) if is_padded else whole()
        tiles, smallest, largest = [], 0.0, math.inf
        for level in tiling.levels(size, scale):
            for tile in owned(self._cover(image, tiling.grid(size, level), seen), tiling.overlap):
                sides = (tile.boxes[:, 2:] - tile.boxes[:, :2]).max(1)
                tiles.append(tile[(sides > smallest) & (sides <= largest)])
            # A coarser level shows a group of objects at the size of one, so it may mistake it.
            smallest, largest = tiling.reach / level, tiling.largest / scale
        return merged(tiles, tiling.nms_threshold)

    def forecast(self, image: Raster, sizes: Sequence[Size]) -> float:
        """The seconds that one rank would take for images of these sizes, from a few tiles."""
        tiling, size = self.tiling, (image.shape[1], image.shape[0])
        views = tiling.grid(size, tiling.scales(size)[0])[: self._batch_size()]
        started = time.perf_counter()
        list(self._detect(image, views))
        each = (time.perf_counter() - started) / len(views)
        levels = ((s, level) for s in sizes for level in tiling.levels(s, tiling.scales(s)[0]))
        return each * sum(len(tiling.grid(*level)) for level in levels)

    def _choose(
        self, image: Raster, name: str, seen: dict[View, Tile], whole: Callable[[], BoxList]
    ) -> float:
        """The scale at which the detections are surest and of the sizes that the model learned."""
        size, tiling = (image.shape[1], image.shape[0]), self.tiling
        if len(scales := tiling.scales(size)) == 1:
            return scales[0]
        merits: dict[float, float] = {}
        tried: list[Tile] = []
        for scale in sorted(scales, key=bool):
            if scale:
                grid = tiling.grid(size, scale)
                views = [grid[int(share * len(grid))] for share in _TRIED]
                views = list(dict.fromkeys([*_over_best(grid, tried), *views]))[: len(_TRIED)]
                tried = self._tiles(image, views, seen)
                seen |= zip(views, tried)
            else:
                tried = [Tile.of(tiling.whole(size), whole())]
                tried = all_gather(tried)[0] if self.place[1] > 1 else tried  # Ranks must agree.
            merits[scale] = self._merit(tried)
            is_past_best = merits[scale] < _FADED * max(merits.values()) >= _DOUBTFUL
            if merits[scale] >= _CONVINCING if tiling.trained else is_past_best:
                break
        scale = max(merits, key=merits.__getitem__)
        if merits[scale] < (_CONVINCING if tiling.trained else _DOUBTFUL):
            grid = tiling.grid(size, scales[0])  # The scene may be sparse, so every tile is asked.
            seen |= zip(grid, tiles := self._tiles(image, grid, seen))
            is_found = max(self._merit([tile]) for tile in tiles) > max(merits[scale], _FOUND)
            is_own = tiling.resize.scale and merits[scale] < _DOUBTFUL
            scale = scales[0] if is_found or is_own else scale
        if not self.place[0]:
            self._tell_choice(name, size, scale, scales[0])
        return scale

    def _tell_choice(self, name: str, size: Size, scale: float, finest: float) -> None:
        whole = "--no-tiles (TEST.TILES never) shows it whole"
        if scale:
            is_sharper = self.tiling.trained and scale < finest
            kind = "a wider and sharper scene" if is_sharper else "a wider scene"
            choice = f"{kind}, so it is seen in tiles at scale {scale:g}. {whole}"
        else:
            choice = "a sharper photo, so it is seen whole. --tiles (TEST.TILES always) cuts it up"
        self.notes.once(
            (size, scale),
            f"{name} is {size[0]}x{size[1]}. Trying windows of it suggests {choice}, and "
            "TEST.TILE_SCALE sets the scale. Further images of this size and kind are not named",
        )

    def note_shrinking(self, name: str, size: Size) -> None:
        """For an image that is seen whole, though nothing has shown that this is right."""
        tiling = self.tiling
        is_untried = tiling.mode == "auto" and not (tiling.trained and tiling.tries)
        if is_untried and (factor := tiling.own_scale / tiling.whole_scale(size)) >= _MUCH_SHRUNK:
            self.notes.once(
                "shrunk",
                f"{name} is {size[0]}x{size[1]} and is shrunk {factor:.0f} times, which hides "
                "small objects. If it is a wide scene, add --tiles (TEST.TILES always)",
            )

    def _merit(self, tiles: Sequence[Tile]) -> float:
        """From 0 to 1. Without known sizes, it is how decided the scores are."""
        if trained := self.tiling.trained:
            return max(self._familiarity(tile, trained) for tile in tiles)
        scores = np.concatenate([tile.scores for tile in tiles])
        return float((scores**2).sum() / (scores.sum() + 1))

    def _familiarity(self, tile: Tile, trained: TrainedScale) -> float:
        """The best few scores, each lowered as far as its size is unusual for its class."""
        count = min(trained.objects, _JUDGED)
        best = np.argsort(-tile.scores, kind="stable")[:count]
        rows = (tile.labels[best] - 1).clip(0, len(trained.sizes) - 1)
        means, spreads = np.array(trained.sizes)[rows].T
        sides = (tile.boxes[best, 2:] - tile.boxes[best, :2]).clip(1e-3)
        octaves = np.log2(sides * tile.scale / self.tiling.own_scale).mean(1) - means
        weights = tile.scores[best] * np.exp(-((octaves / spreads.clip(_LEAST_SPREAD)) ** 2) / 2)
        # An image may hold fewer objects than the training images did.
        return float(weights.sum() / count + weights[:1].sum()) / 2

    def _cover(self, image: Raster, views: list[View], seen: dict[View, Tile]) -> list[Tile]:
        """These tiles, or smaller ones where the model's limit on detections would cut them."""
        done: list[Tile] = []
        for splits in range(_SPLITS + 1):
            tiles, views = self._tiles(image, views, seen), []
            for tile in tiles:
                if splits < _SPLITS and self._is_crowded(tile):
                    views += self.tiling.quarters(tile.view)
                else:
                    done.append(tile)
        return done

    def _is_crowded(self, tile: Tile) -> bool:
        """An untrained model fills its limit too, but with boxes that lie over each other."""
        boxes = tile.boxes[tile.scores >= _PLAUSIBLE]
        covered = (boxes[:, 2:] - boxes[:, :2]).prod(1).sum() / math.prod(tile.view.window[2:])
        limits = self.tiling.limits
        room = 0 if DETECTIONS in limits.growing else limits.detections
        room = min(filter(None, (room, limits.queries)), default=0)
        return covered < 2 and (tile.cut_score > 0 or 0 < _CROWDED * room <= len(boxes))

    def _tiles(self, image: Raster, views: list[View], seen: dict[View, Tile]) -> list[Tile]:
        rank, ranks = self.place
        own = [view for view in views if view not in seen][rank::ranks]
        tiles = list(map(Tile.of, own, self._detect(image, own)))
        shares = all_gather(tiles) if ranks > 1 else [tiles]
        found = seen | {tile.view: tile for share in shares for tile in share}
        return [found[view] for view in views]

    def _batch_size(self) -> int:
        fitting = _BATCH_PIXELS_ON_CPU // math.prod(self.tiling.tile)
        most = self.tiling.batch_size
        return min(max(fitting, 1), most) if self.device.type == "cpu" else most

    def _detect(self, image: Raster, views: list[View], pads: bool = True) -> Iterator[BoxList]:
        """Each view's detections, on the CPU and in the network's pixels."""
        count, batches = self._batch_size(), []
        for _, group in groupby(views, lambda view: view.size):
            alike = list(group)
            batches += [alike[start : start + count] for start in range(0, len(alike), count)]
        work = (self._work(image, batch, pads and self.resizes) for batch in batches)
        workers = min(self.tiling.workers, 1) if self.device.type == "cpu" else self.tiling.workers
        for images, size in in_threads(work, workers if len(batches) > 1 else 0):
            for found in self.predict(images.to(self.device)):
                yield found.to("cpu").resize(size)

    def _work(self, image: Raster, views: list[View], pads: bool) -> Work:
        """The jobs that draw a batch. With `pads`, no resizing changes the size of its objects."""
        seen = self.tiling.tile if pads else views[0].size
        drawn, given = (
            (max(round(width / self.zoom), 1), max(round(height / self.zoom), 1))
            for width, height in (views[0].size, seen)
        )
        shape = len(views), *padded(given[::-1], self.tiling.size_divisible), 3
        pixels = self.tiling.input_format.padding_colour().expand(shape).clone()
        sizes = [given[::-1]] * len(views)
        batch = ImageBatch(pixels, torch.tensor(sizes).float(), sizes, self.tiling.input_format)
        pairs = zip(views, pixels.numpy(), strict=True)
        jobs = [partial(replace(view, size=drawn).render, image, out) for view, out in pairs]
        return jobs, lambda _: (batch, seen)


def _over_best(grid: Sequence[View], tiles: Sequence[Tile]) -> list[View]:
    """The view nearest to the best detection of other `tiles`, if they have any."""
    if not (found := [tile for tile in tiles if len(tile.boxes)]):
        return []
    best = max(found, key=lambda tile: tile.scores.max())
    windows, box = np.array([view.window for view in grid]), best.boxes[best.scores.argmax()]
    gaps = windows[:, :2] + windows[:, 2:] / 2 - (box[:2] + box[2:]) / 2
    return [grid[int(np.abs(gaps).sum(1).argmin())]]
