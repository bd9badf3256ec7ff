"""Detect in an image that is too large to be seen whole, a few tiles at a time."""

import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch

from maskrcnn_benchmark.config.limits import DETECTIONS
from maskrcnn_benchmark.data.loading.tiling import Size, Tiling
from maskrcnn_benchmark.data.loading.views import View, padded
from maskrcnn_benchmark.data.measuring import TrainedScale
from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.predicting.seams import Tile, drop_near_seams, merge_tiles
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.utils.comm import all_gather
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.threads import Work, in_threads

logger = logging.getLogger(__name__)

_BATCH_PIXELS_ON_CPU = 2**20
_SAMPLE_POSITIONS = (0.5, 0.2, 0.8)
"""Which tiles are sampled to judge a scale, as fractions of the way through its grid."""
_MOST_JUDGED_DETECTIONS = 5
"""How many of a tile's best detections count towards its fitness."""
_CONVINCING_FITNESS = 0.6
"""For a model whose object sizes are known, the search ends at the first scale this fit."""
_FOUND_FITNESS = 0.4
"""A single tile that is fitter than this shows that a sparse scene has objects."""
_DOUBTFUL_FITNESS = 0.3
"""A lower fitness says nothing about a scale."""
_DECLINE = 0.85
"""Without known sizes, no coarser scale is tried after one below this share of the best fitness."""
_LEAST_SPREAD = 0.5
"""Octaves of size that augmentation teaches, however alike a class's objects are."""
_PLAUSIBLE_SCORE = 0.3
_CROWDED_SHARE = 0.6
"""A tile is crowded if detections of a plausible score fill this share of a fixed limit."""
_MOST_SPLITS = 2
"""How many times in a row a crowded tile is split into quarters."""
_MUCH_SHRUNK = 4
"""The factor of shrinking from which a user is told that small objects may be hidden."""

TileCache = dict[View, Tile]
"""The tiles of one image that the model has already been run on."""


class OneTimeWarnings:
    """Logs each kind of warning only for the first image to which it applies."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def warn(self, key: Hashable, message: str) -> None:
        """Log the message, unless one with this key was logged before."""
        if key not in self._given:
            self._given.add(key)
            logger.warning("%s", escaped(message))


@dataclass
class Tiler:
    """Detects in a large image: picks a scale, runs `predict` on tiles, and merges the results."""

    tiling: Tiling
    predict: Callable[[ImageBatch], list[BoxList]]
    device: torch.device
    warnings: OneTimeWarnings
    zoom: float = 1.0
    """The factor by which `predict` scales whatever it is given."""
    resizes: bool = False
    """Whether `predict` resizes whatever it is given to the test size."""
    place: tuple[int, int] = (0, 1)
    """This rank, and the number of ranks that share each image's tiles."""

    def __call__(self, image: Raster, name: str) -> BoxList:
        """Return the detections, on the CPU, in an image for which `tiling.scales` has any scale.

        `name` is what warnings call the image.
        """
        tiling = self.tiling
        size = image.shape[1], image.shape[0]
        cache: TileCache = {}
        # A network of one size that learned from windows sees even the whole image as a tile.
        is_padded = bool(tiling.resize.scale and tiling.resize.fixed_size)
        whole_view = tiling.whole(size)

        @functools.cache
        def detect_whole() -> BoxList:
            """Detect in the whole image as one view, without tiles."""
            return next(self._detect(image, [whole_view], pads=is_padded))

        scale = self._choose_scale(image, name, cache, detect_whole)
        if not scale:
            if is_padded:
                return merge_tiles([Tile.of(whole_view, detect_whole())], tiling.nms_threshold)
            return detect_whole()

        tiles = []
        smallest, largest = 0.0, math.inf
        for level in tiling.levels(size, scale):
            level_tiles = self._tiles_splitting_crowded(image, tiling.grid(size, level), cache)
            for tile in drop_near_seams(level_tiles, tiling.overlap):
                long_sides = (tile.boxes[:, 2:] - tile.boxes[:, :2]).max(1)
                tiles.append(tile[(long_sides > smallest) & (long_sides <= largest)])
            # A coarser level shows a group of objects at the size of one, so it may mistake it.
            smallest = tiling.longest_side_of_level / level
            largest = tiling.longest_learned_side / scale
        return merge_tiles(tiles, tiling.nms_threshold)

    def forecast(self, image: Raster, sizes: Sequence[Size]) -> float:
        """Estimate one rank's seconds for images of these sizes, by timing tiles of `image`."""
        tiling = self.tiling
        image_size = image.shape[1], image.shape[0]
        views = tiling.grid(image_size, tiling.scales(image_size)[0])[: self._batch_size()]
        started = time.perf_counter()
        list(self._detect(image, views))
        seconds_per_tile = (time.perf_counter() - started) / len(views)
        tile_count = 0
        for size in sizes:
            for level in tiling.levels(size, tiling.scales(size)[0]):
                tile_count += len(tiling.grid(size, level))
        return seconds_per_tile * tile_count

    def _choose_scale(
        self, image: Raster, name: str, cache: TileCache, detect_whole: Callable[[], BoxList]
    ) -> float:
        """Return the scale at which detections are surest and of the sizes that the model learned.

        0 means that the image is best seen whole. The user is told of the choice.
        """
        tiling = self.tiling
        size = image.shape[1], image.shape[0]
        scales = tiling.scales(size)
        finest = scales[0]
        if len(scales) == 1:
            return finest
        fitness = self._try_scales(image, scales, cache, detect_whole)
        scale = max(fitness, key=fitness.__getitem__)
        best = fitness[scale]
        if best < (_CONVINCING_FITNESS if tiling.trained else _DOUBTFUL_FITNESS):
            # The scene may be sparse, so every tile of the finest scale is asked.
            grid = tiling.grid(size, finest)
            tiles = self._tiles(image, grid, cache)
            cache.update(zip(grid, tiles))
            has_objects = max(self._fitness([tile]) for tile in tiles) > max(best, _FOUND_FITNESS)
            falls_back_to_trained_scale = bool(tiling.resize.scale) and best < _DOUBTFUL_FITNESS
            if has_objects or falls_back_to_trained_scale:
                scale = finest
        rank, _ = self.place
        if rank == 0:
            self._warn_of_choice(name, size, scale, finest)
        return scale

    def _try_scales(
        self,
        image: Raster,
        scales: Sequence[float],
        cache: TileCache,
        detect_whole: Callable[[], BoxList],
    ) -> dict[float, float]:
        """Return the fitness of each scale that is tried, judged on a few of its tiles.

        The whole image, scale 0, is tried first, and then the others from fine to coarse, until
        one convinces or the fitness has declined.
        """
        tiling = self.tiling
        size = image.shape[1], image.shape[0]
        _, ranks = self.place
        fitness: dict[float, float] = {}
        tried: list[Tile] = []
        for scale in sorted(scales, key=bool):
            if scale:
                views = _sample_views(tiling.grid(size, scale), tried)
                tried = self._tiles(image, views, cache)
                cache.update(zip(views, tried))
            else:
                tried = [Tile.of(tiling.whole(size), detect_whole())]
                if ranks > 1:
                    tried = all_gather(tried)[0]  # Ranks must agree.
            fitness[scale] = self._fitness(tried)
            if tiling.trained:
                is_done = fitness[scale] >= _CONVINCING_FITNESS
            else:
                declined = _DECLINE * max(fitness.values())
                is_done = fitness[scale] < declined and declined >= _DOUBTFUL_FITNESS
            if is_done:
                break
        return fitness

    def _warn_of_choice(self, name: str, size: Size, scale: float, finest: float) -> None:
        """Tell the user which scale was chosen for an image, and how to choose another."""
        whole = "--no-tiles (TEST.TILES never) shows it whole"
        if scale:
            is_sharper = self.tiling.trained and scale < finest
            kind = "a wider and sharper scene" if is_sharper else "a wider scene"
            choice = f"{kind}, so it is seen in tiles at scale {scale:g}. {whole}"
        else:
            choice = "a sharper photo, so it is seen whole. --tiles (TEST.TILES always) cuts it up"
        self.warnings.warn(
            (size, scale),
            f"{name} is {size[0]}x{size[1]}. Trying windows of it suggests {choice}, and "
            "TEST.TILE_SCALE sets the scale. Further images of this size and kind are not named",
        )

    def note_shrinking(self, name: str, size: Size) -> None:
        """Warn if an image that is seen whole is much shrunk, and tiles were never tried on it."""
        tiling = self.tiling
        is_untried = tiling.mode == "auto" and not (tiling.trained and tiling.may_try_tiles)
        if not is_untried:
            return
        factor = tiling.training_scale / tiling.whole_scale(size)
        if factor >= _MUCH_SHRUNK:
            self.warnings.warn(
                "shrunk",
                f"{name} is {size[0]}x{size[1]} and is shrunk {factor:.0f} times, which hides "
                "small objects. If it is a wide scene, add --tiles (TEST.TILES always)",
            )

    def _fitness(self, tiles: Sequence[Tile]) -> float:
        """Rate from 0 to 1 how well the scale of these tiles suits the model.

        If the sizes of the training objects are not known, the rating is how sure the scores are.
        """
        if trained := self.tiling.trained:
            return max(self._fitness_by_size(tile, trained) for tile in tiles)
        scores = np.concatenate([tile.scores for tile in tiles])
        return float((scores**2).sum() / (scores.sum() + 1))

    def _fitness_by_size(self, tile: Tile, trained: TrainedScale) -> float:
        """Average a tile's best scores, each lowered as far as its box is of an unusual size."""
        count = min(trained.objects, _MOST_JUDGED_DETECTIONS)
        best = np.argsort(-tile.scores, kind="stable")[:count]
        class_rows = (tile.labels[best] - 1).clip(0, len(trained.sizes) - 1)
        means, spreads = np.array(trained.sizes)[class_rows].T
        sides = (tile.boxes[best, 2:] - tile.boxes[best, :2]).clip(1e-3)
        octaves = np.log2(sides * tile.scale / self.tiling.training_scale).mean(1) - means
        weights = tile.scores[best] * np.exp(-((octaves / spreads.clip(_LEAST_SPREAD)) ** 2) / 2)
        # An image may hold fewer objects than the training images did, so the best counts for half.
        return float(weights.sum() / count + weights[:1].sum()) / 2

    def _tiles_splitting_crowded(
        self, image: Raster, views: list[View], cache: TileCache
    ) -> list[Tile]:
        """Detect in these views, and in the quarters of any that the model's limit would cut."""
        done: list[Tile] = []
        for splits in range(_MOST_SPLITS + 1):
            quarters: list[View] = []
            for tile in self._tiles(image, views, cache):
                if splits < _MOST_SPLITS and self._is_crowded(tile):
                    quarters += self.tiling.quarters(tile.view)
                else:
                    done.append(tile)
            views = quarters
        return done

    def _is_crowded(self, tile: Tile) -> bool:
        """Whether a limit on detections has cut the tile's objects, or they nearly fill it.

        An untrained model fills its limit too, but with boxes that lie over each other.
        """
        boxes = tile.boxes[tile.scores >= _PLAUSIBLE_SCORE]
        coverage = (boxes[:, 2:] - boxes[:, :2]).prod(1).sum() / math.prod(tile.view.window[2:])
        limits = self.tiling.limits
        fixed_limits = [limits.queries]
        if DETECTIONS not in limits.growing:
            fixed_limits.append(limits.detections)
        limit = min((limit for limit in fixed_limits if limit), default=0)  # 0 is no limit.
        is_nearly_full = limit > 0 and len(boxes) >= _CROWDED_SHARE * limit
        return coverage < 2 and (tile.cut_score > 0 or is_nearly_full)

    def _tiles(self, image: Raster, views: list[View], cache: TileCache) -> list[Tile]:
        """Return each view's detections. Ranks divide the uncached views, and all get them all."""
        rank, ranks = self.place
        local_views = [view for view in views if view not in cache][rank::ranks]
        local_tiles = list(map(Tile.of, local_views, self._detect(image, local_views)))
        by_rank = all_gather(local_tiles) if ranks > 1 else [local_tiles]
        found = cache | {tile.view: tile for tiles in by_rank for tile in tiles}
        return [found[view] for view in views]

    def _batch_size(self) -> int:
        """How many tiles the model gets at once: the test batch size, or on a CPU fewer."""
        if self.device.type != "cpu":
            return self.tiling.batch_size
        fitting = _BATCH_PIXELS_ON_CPU // math.prod(self.tiling.tile)
        return min(max(fitting, 1), self.tiling.batch_size)

    def _detect(self, image: Raster, views: list[View], pads: bool = True) -> Iterator[BoxList]:
        """Yield each view's detections, on the CPU and in the network's pixels.

        With `pads`, a view is padded to a full tile if `predict` would otherwise resize it.
        """
        count = self._batch_size()
        batches = []
        for _, group in groupby(views, lambda view: view.size):
            alike = list(group)
            batches += [alike[start : start + count] for start in range(0, len(alike), count)]
        work = (self._rendering_work(image, batch, pads and self.resizes) for batch in batches)
        workers = min(self.tiling.workers, 1) if self.device.type == "cpu" else self.tiling.workers
        for images, size in in_threads(work, workers if len(batches) > 1 else 0):
            for found in self.predict(images.to(self.device)):
                yield found.to("cpu").resize(size)

    def _rendering_work(self, image: Raster, views: list[View], pads: bool) -> Work:
        """Return the jobs that render views of one size into a batch, for `in_threads`.

        The work's result is the batch, and its images' size in the network's pixels. With `pads`,
        the views are padded to a full tile, so that no resizing changes the size of their objects.
        """
        tiling = self.tiling
        network_size = tiling.tile if pads else views[0].size
        rendered_size = self._before_zoom(views[0].size)
        width, height = self._before_zoom(network_size)
        padded_height, padded_width = padded((height, width), tiling.size_divisible)
        colour = tiling.input_format.padding_colour()
        pixels = colour.expand(len(views), padded_height, padded_width, -1).clone()
        sizes = [(height, width)] * len(views)
        batch = ImageBatch(pixels, torch.tensor(sizes).float(), sizes, tiling.input_format)
        jobs = [
            functools.partial(replace(view, size=rendered_size).render, image, out)
            for view, out in zip(views, pixels.numpy(), strict=True)
        ]
        return jobs, lambda _: (batch, network_size)

    def _before_zoom(self, size: Size) -> Size:
        """Return the size to give to `predict` so that the network sees this `size`."""
        width, height = size
        return max(round(width / self.zoom), 1), max(round(height / self.zoom), 1)


def _sample_views(grid: Sequence[View], earlier: Sequence[Tile]) -> list[View]:
    """Pick the few views of a grid on which its scale is judged.

    The first is the one nearest to the best detection in the `earlier` tiles, if they have any.
    """
    views = [grid[int(position * len(grid))] for position in _SAMPLE_POSITIONS]
    if with_boxes := [tile for tile in earlier if len(tile.boxes)]:
        best_tile = max(with_boxes, key=lambda tile: tile.scores.max())
        box = best_tile.boxes[best_tile.scores.argmax()]
        windows = np.array([view.window for view in grid])
        gaps = windows[:, :2] + windows[:, 2:] / 2 - (box[:2] + box[2:]) / 2
        views.insert(0, grid[int(np.abs(gaps).sum(1).argmin())])
    return list(dict.fromkeys(views))[: len(_SAMPLE_POSITIONS)]
