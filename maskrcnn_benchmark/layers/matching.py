"""Matching candidates to ground truth without the table of all their overlaps.

Shapes: N images, A candidates, G slots for ground truth.
"""

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import Arguments, Kernel, ceil_div, launch, random_boxes

BACKGROUND = -1
IGNORED = -2

_Rule = tuple[float, float, bool, float]
"""`low`, `high`, `rescue` and `extent` of `match_boxes`."""


def _native(candidates: Tensor, truth: Tensor, counts: Tensor, rule: _Rule) -> Tensor:
    """`match_boxes` by the native kernel."""
    low, high, rescue, extent = rule
    (images, slots, _) = truth.shape
    count = candidates.shape[-2]
    best = truth.new_zeros(images, slots) if rescue else None
    matches = truth.new_empty(images, count, dtype=torch.int32)
    tensors = [candidates.contiguous(), truth.contiguous(), counts.contiguous(), best, matches]
    stride = count if candidates.dim() == 3 else 0
    fields = [*tensors, images, count, slots, stride, float(low), float(high), float(extent)]
    for entry in ("match_best", "match_assign") if rescue else ("match_assign",):
        launch("match", entry, fields, grid=(ceil_div(count, 256), images), block=256)
    return matches


def _overlaps(box: Tensor, candidates: Tensor, extent: float) -> Tensor:
    """The IoU [A] of one `box` with each of the `candidates`."""
    sides = torch.minimum(box[2:], candidates[:, 2:]) - torch.maximum(box[:2], candidates[:, :2])
    shared = (sides + extent).clamp(min=0).prod(1)
    areas = (candidates[:, 2:] - candidates[:, :2] + extent).prod(1)
    ratio = shared / ((box[2:] - box[:2] + extent).prod() + areas - shared)
    return torch.where(ratio > 0, ratio, 0)


def _twin(candidates: Tensor, truth: Tensor, counts: Tensor, rule: _Rule) -> Tensor:
    """`match_boxes` in plain PyTorch."""
    low, high, rescue, extent = rule
    candidates = candidates.expand(len(truth), -1, -1)
    matches = candidates.new_full(candidates.shape[:2], BACKGROUND, dtype=torch.int32)
    for image, count in enumerate(counts.tolist()):
        top = torch.full_like(candidates[image, :, 0], -1)
        rescued = torch.zeros_like(top, dtype=torch.bool)
        for slot, box in enumerate(truth[image, :count]):
            overlap = _overlaps(box, candidates[image], extent)
            matches[image, overlap > top] = slot
            top = torch.maximum(top, overlap)
            if rescue and len(overlap):
                rescued |= (overlap == overlap.max()) & (overlap > 0)
        matches[image, ~rescued & (top < high)] = IGNORED
        matches[image, ~rescued & (top < low)] = BACKGROUND
    return matches


def _example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    candidates = random_boxes(generator, 700).round()
    truth = random_boxes(generator, 3, 9)
    return candidates, truth, torch.tensor([9, 0, 4]), (0.3, 0.7, True, 1.0)


KERNEL = Kernel("matching", _native, _twin, _example)


@torch.library.custom_op("maskrcnn::match_boxes", mutates_args=())
def match_boxes(
    candidates: Tensor,
    truth: Tensor,
    counts: Tensor,
    low: float,
    high: float,
    rescue: bool,
    extent: float,
) -> Tensor:
    """Give each of `candidates` ([N, A, 4], or [A, 4] for all images) a slot of `truth` [N, G, 4].

    Only the first `counts` [N] slots hold boxes. The result [N, A] is the best slot where its IoU
    reaches `high`, BACKGROUND below `low`, and otherwise IGNORED. With `rescue`, the candidates
    that overlap some box most keep their own best slot, however low its IoU.
    """
    if truth.shape[2:] != (4,) or candidates.shape[-1] != 4:
        raise ValueError(f"expected boxes, got {list(candidates.shape)} and {list(truth.shape)}")
    if counts.shape != truth.shape[:1] or candidates.shape[:-2] not in ((), counts.shape):
        raise ValueError("candidates, ground truth and counts differ in their number of images")
    return KERNEL(candidates.float(), truth.float(), counts.long(), (low, high, rescue, extent))


@match_boxes.register_fake
def _fake_match_boxes(candidates: Tensor, truth: Tensor, *_: object) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return truth.new_empty(truth.shape[0], candidates.shape[-2], dtype=torch.int32)
