"""Non-maximum suppression. Shapes: S independent segments of K candidates."""

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import Arguments, Kernel, launch, random_boxes
from maskrcnn_benchmark.layers.operators import operator
from maskrcnn_benchmark.utils.imports import torchvision


def _native(
    boxes: Tensor, valid: Tensor, labels: Tensor | None, threshold: float, extent: float, limit: int
) -> Tensor:
    """`batched_nms` by the native kernel."""
    segments, count = valid.shape
    keep = valid.new_zeros(valid.shape)
    scratch = valid.new_empty(valid.shape, dtype=torch.int32)
    labels = None if labels is None else labels.int().contiguous()
    tensors = [boxes.contiguous(), valid.contiguous(), labels, keep, scratch]
    fields = [*tensors, segments, count, limit, float(threshold), float(extent)]
    launch("nms", "nms", fields, grid=(segments, 1), block=1024)
    return keep


def _twin(
    boxes: Tensor, valid: Tensor, labels: Tensor | None, threshold: float, extent: float, limit: int
) -> Tensor:
    """`batched_nms` by torchvision's operator, for one segment and label at a time."""
    boxes = boxes + boxes.new_tensor([0, 0, extent, extent])
    threshold = torch.tensor(threshold, dtype=torch.float32).item()  # as the overlaps are rounded
    labels = torch.zeros_like(valid, dtype=torch.long) if labels is None else labels
    keep = valid.new_zeros(valid.shape)
    for segment in range(len(boxes)):
        for label in labels[segment].unique():
            members = (valid[segment] & (labels[segment] == label)).nonzero()[:, 0]
            kept = torchvision.ops.nms(boxes[segment, members], -members.float(), threshold)
            keep[segment, members[kept]] = True
    return keep & (keep.cumsum(1) <= limit)


def _example(generator: torch.Generator) -> Arguments:
    """Random arguments on which the kernel is checked against its twin."""
    valid = torch.rand(3, 300, generator=generator) < 0.9
    labels = torch.randint(2, (3, 300), generator=generator)
    return random_boxes(generator, 3, 300), valid, labels, 0.4, 1.0, 150


KERNEL = Kernel("nms", _native, _twin, _example)


@operator("batched_nms")
def batched_nms(
    boxes: Tensor, valid: Tensor, labels: Tensor | None, threshold: float, extent: float, limit: int
) -> Tensor:
    """Mark the survivors [S, K] among `boxes` [S, K, 4], which are sorted best first.

    A valid box survives unless its IoU with a better survivor of its segment, and of its label
    if `labels` [S, K] is given, is above `threshold`. A segment keeps its best `limit`.
    """
    if boxes.shape != (*valid.shape, 4) or (labels is not None and labels.shape != valid.shape):
        raise ValueError(f"boxes {list(boxes.shape)}, their mask and their labels differ in shape")
    return KERNEL(boxes.float(), valid.bool(), labels, threshold, extent, max(limit, 0))


@torch.library.register_fake("maskrcnn::batched_nms")
def _fake_batched_nms(boxes: Tensor, valid: Tensor, *_: object) -> Tensor:
    """The operator's output for tracing: the right shape and dtype, with no values."""
    return valid.new_empty(valid.shape, dtype=torch.bool)


def nms(dets: Tensor, scores: Tensor, threshold: float, /, extent: float = 1.0) -> Tensor:
    """Non-maximum suppression of `dets` [K, 4]. Returns the kept boxes' indices, ascending.

    `extent` is added to each side's length: 1 for inclusive corners, 0 for continuous ones.
    """
    order = scores.argsort(descending=True, stable=True)
    boxes = dets.detach().reshape(-1, 4)[order]
    valid = torch.ones_like(order, dtype=torch.bool)
    keep = batched_nms(boxes[None], valid[None], None, threshold, extent, len(order))[0]
    return order[keep].sort().values
