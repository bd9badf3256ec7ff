"""Boxes that are fitted to their masks. Shapes: R RoIs, M cells a side of a mask.

A detector with coarse maps, such as DETR, misses an edge by a few pixels, which is much of a small
object. The mask head reads finer maps.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from maskrcnn_benchmark.modeling.roi_heads.mask_head.mask_head import MaskHead
from maskrcnn_benchmark.structures.box_batch import Rois, box_sides, clip_boxes

_VAGUE = 0.6
_CERTAIN = 0.8


def fitted_boxes(head: MaskHead, features: Sequence[Tensor], rois: Rois, reach: float) -> Tensor:
    """The RoIs' boxes [R, 4], with each edge up to `reach` pixels nearer to the mask's.

    That mask is predicted in a box that is wider by `reach`. A vague mask moves no box, so a
    fresh head cannot spoil the detector. All steps are continuous, so no edge jumps by rounding.
    """
    wide = torch.cat([rois.boxes[:, :2] - reach, rois.boxes[:, 2:] + reach], 1)
    wide = clip_boxes(wide, rois.sizes[rois.images], rois.pixels)
    logits = head.logits(head.extract(features, replace(rois, boxes=wide)), rois.fields["labels"])
    # A sigmoid's tails would add up over the cells, so this is a ramp from logit -1 to 1.
    filled = (logits / 2 + 0.5).clamp(0, 1)
    columns, rows = filled.amax(1), filled.amax(2)
    peaks = columns.amax(1)[:, None, None].clamp(min=1e-3)
    from_each_edge = torch.stack([columns, rows, columns.flip(1), rows.flip(1)], 1)
    margins = _empty_share(from_each_edge / peaks)
    sides = box_sides(wide, rois.pixels)
    tight = wide + margins * torch.cat([sides, -sides], 1)
    return rois.boxes + (tight - rois.boxes).clamp(-reach, reach) * _trust(logits)[:, None]


def _trust(logits: Tensor) -> Tensor:
    """How far [R] masks [R, M, M] count, from 0 to 1, by the mean probability of their object."""
    probabilities = logits.sigmoid().flatten(1)
    certainty = probabilities.square().sum(1) / probabilities.sum(1).clamp(min=1e-3)
    return ((certainty - _VAGUE) / (_CERTAIN - _VAGUE)).clamp(0, 1)


def _empty_share(profiles: Tensor) -> Tensor:
    """The share [...] of each profile [..., M] that lies before it rises from 0 to 1."""
    places = torch.arange(profiles.shape[-1], device=profiles.device)
    # ONNX has no running maximum.
    highest_so_far = (profiles[..., None, :] * (places <= places[:, None])).amax(-1)
    return 1 - highest_so_far.mean(-1)
