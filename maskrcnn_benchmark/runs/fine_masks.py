"""Whether a run refines its masks, and how finely: the sizes and shapes of its objects decide."""

from collections.abc import Sequence

import numpy as np

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.modeling.detector import describe, recipe_of
from maskrcnn_benchmark.modeling.roi_heads.attached import MASK
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.sizing import input_scales, thin_widths

_KEY = "MODEL.ROI_MASK_HEAD.REFINEMENT"
_WIDE_CELL = 4
"""Masks are refined if a cell of the large objects' masks spans this many input pixels."""
_MOST_POINTS = 6
"""The most points a side of a cell. The outline of a compact object gains nothing from more."""
_MOST_POINTS_IF_THIN = 12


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
