"""The sizes at which a run on a folder of data sees its images, and its limits on detections.

`sides` are the widths and heights of objects in pixels, [N, 2], and `rows` their images' rows.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import augmentation, padded
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.modeling.detector import describe, recipe_of
from maskrcnn_benchmark.runs.plan import Plan

_SMALL_OBJECT = 16
"""The input pixels that nine objects in ten should span."""
_SMALL_OBJECT_IN_CROPS = 40
"""The same for a recipe with crops, which make a larger size cost little."""
_THIN = 7
"""An object is thin if it is this many times as long as its mask is wide."""
_THIN_SHARE = 0.25
"""Thin objects count if they are this share of those with masks."""
_THIN_OBJECT = 4
"""The input pixels that the median thin object should be wide."""
_HARD_TO_SEE = 20
"""Tiles are for objects that would span fewer input pixels than this."""
_WORTH_TILES = 1.5
"""Tiles must show objects this many times as large as whole images do."""
_MOST_ENLARGED = 2
_LEAST_OF_A_CLASS = 10
"""The objects that a class needs for its size to count."""
_WHOLE_IN_CROPS = 0.9
"""The share of each class's objects that a crop must be able to hold."""
_CACHE_MEGABYTES = 2000
_SIDE_KEYS = ("INPUT.MIN_SIZE", "INPUT.MAX_SIZE")


def choose_sizes(plan: Plan, tables: Sequence[AnnotationTable], is_recipe: bool) -> None:
    """Fit a recipe's image sizes to the objects. Under any config, use tiles for tiny ones.

    The largest data set decides, except that thin objects count in any.
    """
    table = max(tables, key=len)
    objects = ~table.degenerate & ~table.crowd
    if not objects.any():
        return
    sides = table.boxes[objects, 2:]
    rows = table.object_rows()[objects]
    given = plan.request.given_keys
    has_given_size = any(key.startswith((*_SIDE_KEYS, "INPUT.FIXED_SIZE")) for key in given)
    family = recipe_of(plan.cfg.MODEL.META_ARCHITECTURE)
    may_resize = is_recipe and not family.fixes_input_size(plan.cfg)
    for_tiles = _tile_settings(plan.cfg, may_resize and not has_given_size)
    if plan.cfg.INPUT.TILE_SCALE:
        plan.choose(for_tiles)
        return
    cfg = plan.cfg.replaced(for_tiles)
    unfitted = plan.request
    if may_resize and not any(key.startswith(_SIDE_KEYS) for key in given):
        _fit_whole_images(plan, table, sides, rows, _factor_for_thin(plan.cfg, tables))

    shrinking = float(np.median(input_scales(plan.cfg, table)[rows]))
    small, large = _small_and_large(sides)
    smallest = min(small, _smallest_class(sides, table.labels[objects]))
    scale = _tile_scale(cfg, shrinking, min(small, _WORTH_TILES * smallest), smallest, large)
    if not scale:
        return
    problem = (
        f"Shrinking these images would leave small objects {smallest * shrinking:.1f} of "
        f"{smallest:.0f} pixels wide"
    )
    if has_given_size or not plan.settings.is_open("INPUT.TILE_SCALE"):
        plan.notes.append(f"{problem}. INPUT.TILE_SCALE {scale} would train on windows instead.")
        return
    plan.notes.append(
        f"{problem}, so the model trains on windows at scale {scale} and predicts in tiles. "
        "INPUT.TILE_SCALE sets another scale, and 0 turns that off."
    )
    plan.request = unfitted
    plan.choose({"INPUT.TILE_SCALE": scale} | for_tiles)
    if may_resize and cfg.INPUT.CROP_SIZE:
        _enlarge_test_tiles(plan, large * scale)


def _tile_settings(cfg: Config, may_resize: bool) -> dict[str, object]:
    """The settings for training on windows, apart from their scale.

    Where a recipe tests on larger images than it trains on, tiles get the size of its windows.
    """
    settings: dict[str, object] = {"DATALOADER.CACHE_MEGABYTES": _CACHE_MEGABYTES}
    window = max(cfg.INPUT.MIN_SIZE_TRAIN)
    if may_resize and window < cfg.INPUT.MIN_SIZE_TEST:
        settings |= {"INPUT.MIN_SIZE_TEST": window, "INPUT.MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TRAIN}
    return settings


def _tile_scale(
    cfg: Config, shrinking: float, small: float, smallest: float, large: float
) -> float:
    """The scale at which to cut images into tiles, or 0 if whole images serve as well.

    Whole images would be resized by `shrinking`. Tiles should show objects of the size `small`
    well, and leave `large` ones whole. `smallest` is the size that decides whether there is a need.
    """
    room = min(cfg.INPUT.CROP_SIZE or Tiling.of(cfg).tile) / large
    scale = min(_SMALL_OBJECT_IN_CROPS / small, max(_HARD_TO_SEE / small, 1), _MOST_ENLARGED)
    visible = _HARD_TO_SEE if cfg.INPUT.CROP_SIZE else _SMALL_OBJECT * 0.75
    is_hidden = shrinking < 1 and smallest * shrinking < visible
    # Photographs have small objects too, but beside large ones that every window would cut.
    if not is_hidden or min(scale, room / 2) < _WORTH_TILES * shrinking:
        return 0.0
    return float(f"{min(scale, np.sqrt(scale * room)):.2g}")


def _enlarge_test_tiles(plan: Plan, large: float) -> None:
    """Make tiles up to twice the recipe's size, so that less is overlap for `large` objects."""
    options = plan.cfg.INPUT
    factor = np.clip(5 * large / options.MIN_SIZE_TEST, 1, 2)
    names = ("MIN_SIZE_TEST", "MAX_SIZE_TEST")
    plan.choose({f"INPUT.{name}": round(options[name] * factor / 32) * 32 for name in names})


def input_scales(cfg: Config, table: AnnotationTable) -> NDArray[np.float64]:
    """The factor by which each image is resized for testing."""
    resize = augmentation(cfg, False)
    resized = np.array([resize.sizes(size)[0] for size in table.sizes.tolist()])
    return np.sqrt((resized / table.sizes).prod(1))


def thin_widths(cfg: Config, table: AnnotationTable) -> NDArray[np.float64]:
    """The mean width in input pixels of each thin object's mask. It is empty if they are rare."""
    objects = table.has_mask() & ~table.degenerate & ~table.crowd
    lengths = table.boxes[objects, 2:].max(1)
    widths = table.areas[objects] / lengths
    is_thin = (widths > 0) & (_THIN * widths < lengths)
    if table.is_rotated or is_thin.sum() < _THIN_SHARE * len(widths):
        return np.zeros(0)
    scales = input_scales(cfg, table)[table.object_rows()[objects]]
    return np.asarray((widths * scales)[is_thin], np.float64)


def _factor_for_thin(cfg: Config, tables: Sequence[AnnotationTable]) -> float:
    """The least factor of the image size that shows each set's thin objects, or 0 without any."""
    by_set = [thin_widths(cfg, table) for table in tables]
    narrowest = min((float(np.median(widths)) for widths in by_set if len(widths)), default=np.inf)
    return min(_THIN_OBJECT / narrowest, _MOST_ENLARGED)


def _small_and_large(sides: NDArray[np.float64]) -> tuple[float, float]:
    """The root area that nine boxes in ten exceed, and the long side that nine stay within."""
    small = np.quantile(np.sqrt(sides.prod(1)), 0.1)
    large = np.quantile(sides.max(1), 0.9)
    return max(float(small), 1e-3), max(float(large), 1e-3)


def _smallest_class(sides: NDArray[np.float64], labels: NDArray[np.int64]) -> float:
    """The least median root area of any class, since a rare class counts fully in a mean AP."""
    roots = np.sqrt(sides.prod(1))
    common = np.flatnonzero(np.bincount(labels) >= _LEAST_OF_A_CLASS)
    return min((float(np.median(roots[labels == label])) for label in common), default=np.inf)


def _fit_whole_images(
    plan: Plan,
    table: AnnotationTable,
    sides: NDArray[np.float64],
    rows: NDArray[np.int64],
    for_thin: float,
) -> None:
    """Scale the recipe's image size: up for small objects, down for those that crops would cut.

    The factor is at least `for_thin`, since a thin object is better cut than too narrow to see.
    """
    options = plan.cfg.INPUT
    scales = input_scales(plan.cfg, table)
    small, large = _small_and_large(sides * scales[rows, None])
    wanted = _SMALL_OBJECT_IN_CROPS if options.CROP_SIZE else _SMALL_OBJECT
    least = min(wanted / small, _MOST_ENLARGED)
    most = max(min(options.CROP_SIZE or [np.inf]) / large, 0.5)
    factor = np.clip(1, least, most) if least <= most else np.sqrt(least * most)
    factor = min(max(factor, for_thin), _MOST_ENLARGED / np.median(scales))

    def scaled(side: int) -> int:
        return max(round(side * float(factor) / 32), 2) * 32

    short = scaled(options.MIN_SIZE_TEST)
    long = scaled(options.MAX_SIZE_TEST)
    # A recipe may train on smaller images than it tests on. Those are shrunk only to the test size.
    training = max(options.MIN_SIZE_TRAIN), options.MAX_SIZE_TRAIN
    short_in_training, long_in_training = (
        min(max(side, scaled(side)), limit) for side, limit in zip(training, (short, long))
    )
    plan.choose(
        {
            "INPUT.MIN_SIZE_TRAIN": (short_in_training,),
            "INPUT.MAX_SIZE_TRAIN": long_in_training,
            "INPUT.MIN_SIZE_TEST": short,
            "INPUT.MAX_SIZE_TEST": long,
            "INPUT.CROP_SIZE": options.CROP_SIZE,  # Otherwise it would grow with the sizes.
        }
    )


def choose_crop(plan: Plan, tables: Sequence[AnnotationTable]) -> None:
    """Crop training images to about a square of their short side, if their objects fit into it.

    A batch is padded to its largest image, and a captured step to its largest batch. Most images
    fill such a crop, whatever their shape and their scale jitter.
    """
    cfg = plan.cfg
    if cfg.INPUT.TILE_SCALE or cfg.INPUT.FIXED_SIZE or plan.is_given("INPUT.CROP_SIZE"):
        return
    if max(cfg.INPUT.SCALE_JITTER) <= 1:  # The user has asked for whole images.
        return
    resize = augmentation(cfg, True)
    sizes = []
    sides = []
    names = []
    for table in tables:
        resized = np.array([max(resize.sizes(size)) for size in table.sizes.tolist()])
        objects = ~table.degenerate & ~table.crowd
        scales = (resized / table.sizes)[table.object_rows()[objects]]
        sizes.append(resized)
        sides.append(table.boxes[objects, 2:] * scales)
        names.append(np.array(table.classes.names)[table.labels[objects] - 1])
    usual = np.quantile(np.concatenate(sizes), 0.9, axis=0).astype(int)
    crop = padded(usual.clip(max=max(resize.min_sizes)).tolist(), 32)
    fits = (np.concatenate(sides).round() <= crop).all(1)
    _, classes = np.unique(np.concatenate(names), return_inverse=True)
    if min(crop) and (np.bincount(classes, fits) >= _WHOLE_IN_CROPS * np.bincount(classes)).all():
        plan.choose({"INPUT.CROP_SIZE": crop})


def make_room_for_crowds(plan: Plan, tables: Sequence[AnnotationTable]) -> None:
    """Raise the limits to suit the most crowded image of any split, which saves looking again."""
    cfg = plan.cfg
    if cfg.INPUT.TILE_SCALE:
        tile = np.divide(Tiling.of(cfg).tile, cfg.INPUT.TILE_SCALE)
        most = max(_most_in_a_tile(table, tile) for table in tables)
        limit = 2 * most  # Tiles do not lie on the grid that was counted on.
        is_crowded = limit > cfg.TEST.MAX_DETECTIONS
    else:
        most = max(table.most_objects() for table in tables)
        limit = most * 3 // 2
        is_crowded = most > cfg.TEST.MAX_DETECTIONS
    if is_crowded:
        plan.choose({"TEST.MAX_DETECTIONS": limit, describe(cfg).limit_key: limit})
        plan.choose(recipe_of(cfg.MODEL.META_ARCHITECTURE).crowd_settings(cfg, most))


def _most_in_a_tile(table: AnnotationTable, tile: NDArray[np.float64]) -> int:
    """The most objects whose centres lie in one cell of a grid. `tile` is a width and a height."""
    cells = (table.boxes[:, :2] + table.boxes[:, 2:] / 2) // tile
    places = np.column_stack([table.object_rows(), cells])
    return int(np.unique(places, axis=0, return_counts=True)[1].max(initial=0))
