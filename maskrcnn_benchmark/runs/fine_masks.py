"""Whether a run refines its masks and fits its boxes to them, which its objects decide."""

from collections.abc import Sequence

import numpy as np

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.modeling.detector import describe, recipe_of
from maskrcnn_benchmark.modeling.roi_heads.attached import MASK
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.sizing import input_scales, thin_widths
from maskrcnn_benchmark.weights.storage import Checkpoint

_KEY = "MODEL.ROI_MASK_HEAD.REFINEMENT"
_WIDE_CELL = 4
"""Masks are refined if a cell of the large objects' masks spans this many input pixels."""
_MOST_POINTS = 6
"""The most points a side of a cell. The outline of a compact object gains nothing from more."""
_MOST_POINTS_IF_THIN = 12
_FITTING = "MODEL.HEADS.FIT_BOXES"
_REACH = 4.0
_TIGHT = 1.5
"""The pixels that a tight box may be off its mask. Tools round boxes, and some add a pixel."""
_TIGHT_SHARE = 0.9
_SAMPLE = 100
"""The most objects of a class whose boxes are compared with their masks."""


def choose_refinement(plan: Plan, tables: Sequence[AnnotationTable]) -> None:
    """Refine the masks of thin or large objects, with a point for about each input pixel.

    The largest data set with thin objects decides, or else the largest with masks.
    """
    cfg = plan.cfg
    table = max(tables, key=lambda t: (len(thin_widths(cfg, t)) > 0, t.has_mask().any(), len(t)))
    outputs = describe(cfg)
    is_attached = MASK in outputs.attached
    has_foreign_masks = recipe_of(cfg.MODEL.META_ARCHITECTURE).architecture_key and not is_attached
    objects = table.has_mask() & ~table.degenerate & ~table.crowd
    if not outputs.masks or has_foreign_masks or not objects.any() or plan.is_given(_KEY):
        return
    cells = cfg.MODEL.HEADS.MASK_RESOLUTION if is_attached else cfg.MODEL.ROI_MASK_HEAD.RESOLUTION
    lengths = table.boxes[objects, 2:].max(1)
    scales = input_scales(cfg, table)[table.object_rows()[objects]]
    cell = float(np.quantile(lengths * scales, 0.9)) / cells
    are_thin = len(thin_widths(cfg, table)) > 0
    if cell < (1 if are_thin else _WIDE_CELL):
        return
    points = min(int(np.ceil(cell)), _MOST_POINTS_IF_THIN if are_thin else _MOST_POINTS)
    plan.choose({_KEY: points})
    plan.notes.append(
        f"The objects are {'thin' if are_thin else 'large'}, so masks are refined along their "
        f"outlines, to {cells * points} points a side."
    )


def choose_box_fitting(plan: Plan, tables: Sequence[AnnotationTable], weights: Checkpoint) -> None:
    """Fit boxes to the masks of an attached head, if the labelled boxes fit theirs.

    A coarse mask loses the ends of a thin object. A head that comes with the `weights` gets no
    more fitting than it had, so that they compete as they were given. Kept classes get the same.
    """
    cfg = plan.cfg
    if MASK not in describe(cfg).attached or plan.is_given(_FITTING):
        return
    stored = weights.get("config", {})
    has_head = any(key.startswith(f"attached.heads.{MASK}.") for key in weights["model"])
    if cfg.MODEL.KEEP_CLASSES:
        reach = stored.get(_FITTING, 0.0) if has_head else 0.0
    elif all(_has_tight_boxes(table) and not len(thin_widths(cfg, table)) for table in tables):
        reach = stored.get(_FITTING, 0.0) if has_head else _REACH
    else:
        reach = 0.0
    if reach != cfg.value(_FITTING):
        plan.choose({_FITTING: reach})


def _has_tight_boxes(table: AnnotationTable) -> bool:
    """Whether in each class nearly all objects have a mask, and the box around that."""
    usable = ~table.degenerate & ~table.crowd
    rows = table.object_rows()
    for label in np.unique(table.labels[usable]):
        objects = np.flatnonzero(usable & (table.labels == label))
        sample = objects[:: -(-len(objects) // _SAMPLE)].tolist()
        if np.mean([_is_tight(table, index, rows[index]) for index in sample]) < _TIGHT_SHARE:
            return False
    return True


def _is_tight(table: AnnotationTable, index: int, row: int) -> bool:
    """Whether an object has a mask, and the box around that. Its image is in `row`."""
    run_ends = table.run_ends[table.run_starts[index] : table.run_starts[index + 1]]
    if len(run_ends):
        x, y, width, height = rle.bounding_box(run_ends, table.size(row)[1])
        points = np.array([[x, y], [x + width, y + height]])
    elif polygons := table.polygons(index):
        points = np.concatenate(polygons).reshape(-1, 2)
    else:
        return False
    corner, sides = table.boxes[index].reshape(2, 2)
    errors = np.abs([points.min(0) - corner, points.max(0) - corner - sides])
    return bool(errors.max() <= _TIGHT)
