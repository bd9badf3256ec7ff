"""The sizes at which a run on a folder of data sees its images, and its limits on detections."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.engine.plan import Plan
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.hub import HUB_DETECTOR

_SMALL_OBJECT, _SMALL_OBJECT_IN_CROPS = 16, 40
"""Input pixels that nine objects in ten should span. Crops make a larger size cost little."""
_HARD_TO_SEE, _WORTH_TILES = 20, 1.5
"""Tiles are for objects below this size, and must show them this many times as large."""
_MOST_ENLARGED, _A_CLASS = 2, 10
_CACHE_MEGABYTES = 2000
_SIZE_KEYS = ("INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "INPUT.FIXED_SIZE")


def choose_sizes(plan: Plan, table: AnnotationTable, is_recipe: bool) -> None:
    """A recipe's sizes are fitted to the objects. Under any config, tiles keep them visible."""
    objects = ~table.degenerate & ~table.crowd
    if not objects.any():
        return
    sides, rows = table.boxes[objects, 2:], table.object_rows()[objects]
    given = [str(key) for key in plan.overrides[::2] if str(key).startswith(_SIZE_KEYS)]
    cfg, before = plan.cfg, dict(plan.choices)
    if cfg.INPUT.TILE_SCALE:
        return _use_tiles(plan, table, sides, cfg.INPUT.TILE_SCALE)
    is_free = is_recipe and not (cfg.INPUT.FIXED_SIZE or cfg.MODEL.HUB.PAD_TO)
    if is_free and not any(key.startswith("INPUT.M") for key in given):
        _fit_whole_images(plan, table, sides, rows)

    now = float(np.median(_scales(plan.cfg, table)[rows]))
    small, large = _extremes(sides)
    smallest = min(small, _smallest_class(sides, table.labels[objects]))
    small, seen = min(small, _WORTH_TILES * smallest), smallest * now
    room = min(cfg.INPUT.CROP_SIZE or Tiling.of(cfg).tile) / large
    scale = min(_SMALL_OBJECT_IN_CROPS / small, max(_HARD_TO_SEE / small, 1), _MOST_ENLARGED)
    is_hidden = seen < (_HARD_TO_SEE if cfg.INPUT.CROP_SIZE else _SMALL_OBJECT * 0.75)
    # Photographs have small objects too, but beside large ones that every window would cut.
    if not (is_hidden and now < 1 and min(scale, room / 2) >= _WORTH_TILES * now):
        return
    problem = (
        f"Shrinking these images would leave small objects {seen:.1f} of {smallest:.0f} pixels wide"
    )
    scale = float(f"{min(scale, np.sqrt(scale * room)):.2g}")
    if given or not cfg.unset({"INPUT.TILE_SCALE": scale}):
        plan.notes.append(f"{problem}. INPUT.TILE_SCALE {scale} would train on windows instead.")
        return
    plan.notes.append(
        f"{problem}, so the model trains on windows at scale {scale} and predicts in tiles. "
        "INPUT.TILE_SCALE sets another scale, and 0 turns that off."
    )
    plan.choices = before | {"INPUT.TILE_SCALE": scale}
    _use_tiles(plan, table, sides, scale, is_free)


def _use_tiles(
    plan: Plan,
    table: AnnotationTable,
    sides: NDArray[np.float64],
    scale: float,
    is_free: bool = False,
) -> None:
    """Test tiles grow up to twice the recipe's size, so that less of them is overlap."""
    options = plan.cfg.INPUT
    plan.choices["DATALOADER.CACHE_MEGABYTES"] = _CACHE_MEGABYTES
    if is_free and options.CROP_SIZE:
        factor = np.clip(5 * _extremes(sides)[1] * scale / options.MIN_SIZE_TEST, 1, 2)
        for key in ("MIN_SIZE_TEST", "MAX_SIZE_TEST"):
            plan.choices[f"INPUT.{key}"] = round(options[key] * factor / 32) * 32


def _scales(cfg: Config, table: AnnotationTable) -> NDArray[np.float64]:
    """The factor by which each image is resized for testing."""
    resize = augmentation(cfg, False)
    resized = np.array([resize.sizes(size)[0] for size in table.sizes.tolist()])
    return np.sqrt((resized / table.sizes).prod(1))


def _extremes(sides: NDArray[np.float64]) -> tuple[float, float]:
    """The root area that nine boxes in ten exceed, and the long side that nine stay within."""
    small, large = np.quantile(np.sqrt(sides.prod(1)), 0.1), np.quantile(sides.max(1), 0.9)
    return max(float(small), 1e-3), max(float(large), 1e-3)


def _smallest_class(sides: NDArray[np.float64], labels: NDArray[np.int64]) -> float:
    """The least median root area of a class, which counts in a mean AP however rare it is."""
    roots, common = np.sqrt(sides.prod(1)), np.flatnonzero(np.bincount(labels) >= _A_CLASS)
    return min((float(np.median(roots[labels == label])) for label in common), default=np.inf)


def _fit_whole_images(
    plan: Plan, table: AnnotationTable, sides: NDArray[np.float64], rows: NDArray[np.int64]
) -> None:
    """The recipe's size: larger for small objects, smaller for those that its crops would cut."""
    options, scales = plan.cfg.INPUT, _scales(plan.cfg, table)
    small, large = _extremes(sides * scales[rows, None])
    wanted = _SMALL_OBJECT_IN_CROPS if options.CROP_SIZE else _SMALL_OBJECT
    least = min(wanted / small, _MOST_ENLARGED)
    most = max(min(options.CROP_SIZE or [np.inf]) / large, 0.5)
    factor = np.clip(1, least, most) if least <= most else np.sqrt(least * most)
    factor = min(factor, _MOST_ENLARGED / np.median(scales))
    sizes = options.MIN_SIZE_TEST, options.MAX_SIZE_TEST
    short, long = (max(round(side * factor / 32), 2) * 32 for side in sizes)
    plan.choices |= {
        "INPUT.MIN_SIZE_TRAIN": (short,),
        "INPUT.MAX_SIZE_TRAIN": long,
        "INPUT.MIN_SIZE_TEST": short,
        "INPUT.MAX_SIZE_TEST": long,
        "INPUT.CROP_SIZE": options.CROP_SIZE,  # Or it would grow with the sizes.
    }


def make_room_for_crowds(plan: Plan, tables: Sequence[AnnotationTable]) -> None:
    """Raise the limits to suit the most crowded image of any split, which saves looking again."""
    cfg = plan.cfg
    most = max(table.most_objects() for table in tables)
    if cfg.INPUT.TILE_SCALE:
        tile = np.divide(Tiling.of(cfg).tile, cfg.INPUT.TILE_SCALE)
        most = max(_most_in_a_tile(table, tile) for table in tables)
    if most > cfg.TEST.MAX_DETECTIONS * (0.5 if cfg.INPUT.TILE_SCALE else 1):
        limit = most * 2 if cfg.INPUT.TILE_SCALE else most * 3 // 2
        plan.choices |= dict.fromkeys(("TEST.MAX_DETECTIONS", describe(cfg).limit_key), limit)
        if cfg.MODEL.META_ARCHITECTURE == HUB_DETECTOR:
            plan.choices[describe(cfg).limit_key] = 0  # It cannot grow, so every query counts.
            return
        proposals = cfg.MODEL.RPN.FPN_POST_NMS_TOP_N_TEST
        least = proposals if cfg.INPUT.TILE_SCALE else max(proposals, 1000)
        for name in ("PRE_NMS", "POST_NMS", "FPN_POST_NMS"):
            plan.choices[f"MODEL.RPN.{name}_TOP_N_TEST"] = max(least, 4 * most)


def _most_in_a_tile(table: AnnotationTable, tile: NDArray[np.float64]) -> int:
    cells = (table.boxes[:, :2] + table.boxes[:, 2:] / 2) // tile
    places = np.column_stack([table.object_rows(), cells])
    return int(np.unique(places, axis=0, return_counts=True)[1].max(initial=0))
