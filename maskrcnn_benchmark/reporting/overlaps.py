"""The pairs of boxes that overlap, found without a matrix of all pairs.

Shapes: A and B boxes, P pairs. An upright box is [4]: x, y, width, height. A rotated one is its
corners [4, 2].
"""

from collections.abc import Iterable
from typing import NamedTuple

import hotcoco
import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.rotated import close_pairs
from maskrcnn_benchmark.layers.rotated_overlap import polygon_areas

_BLOCK = 256


class Pairs(NamedTuple):
    """Pairs of boxes: an index into each of two lists of boxes, and the IoU of the two."""

    first: NDArray[np.int64]  # [P]
    second: NDArray[np.int64]  # [P]
    iou: NDArray[np.float64]  # [P]

    def where(self, chosen: NDArray[np.bool_] | NDArray[np.integer]) -> "Pairs":
        """The pairs that a mask or an array of indices selects."""
        return Pairs(self.first[chosen], self.second[chosen], self.iou[chosen])


def labelled_boxes(table: AnnotationTable, rotated: bool) -> NDArray[np.floating]:
    """The `rotated` or the upright boxes of all the table's objects."""
    return table.vertices.reshape(-1, 4, 2) if rotated else table.boxes


def detected_boxes(found: Detections, rotated: bool) -> NDArray[np.floating]:
    """The `rotated` or the upright boxes of the detections."""
    return found.corners if rotated and found.corners is not None else found.boxes


def are_rotated(table: AnnotationTable, detections: Iterable[Detections]) -> bool:
    """Whether both labels and detections have rotated boxes, which are then the ones compared."""
    return table.is_rotated and all(found.corners is not None for found in detections)


def areas(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """The area of each upright or rotated box."""
    if boxes.ndim == 3:
        return polygon_areas(torch.tensor(boxes)).numpy()
    return boxes[:, 2:].prod(axis=1)


def overlapping(
    first: NDArray[np.floating],
    second: NDArray[np.floating],
    least: float,
    regions: NDArray[np.bool_] | None = None,
) -> Pairs:
    """The pairs from the boxes `first` and `second` with an IoU of `least` or more, in order.

    For the second boxes that are `regions` [B], the IoU is the share of the first box inside them.
    """
    regions = np.zeros(len(second), bool) if regions is None else regions
    if first.ndim == 3:
        return Pairs(*close_pairs(first, second, regions, least))
    usable = np.flatnonzero(np.isfinite(first).all(axis=1))
    usable = usable[np.argsort(first[usable, 0], kind="stable")]
    starts, ends = second[:, 0], second[:, 0] + second[:, 2]
    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for start in range(0, len(usable), _BLOCK):  # Each block is a narrow strip of the image.
        block = usable[start : start + _BLOCK]
        boxes = first[block].astype(np.float64)
        near = np.flatnonzero((ends > boxes[0, 0]) & (starts < (boxes[:, 0] + boxes[:, 2]).max()))
        if len(near):
            others = second[near].astype(np.float64)
            iou = np.asarray(hotcoco.mask.bbox_iou(boxes, others, regions[near].tolist()))
            rows, columns = np.nonzero(iou >= least)
            parts.append((block[rows], near[columns], iou[rows, columns]))
    pairs = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
    return pairs.where(np.lexsort((pairs.second, pairs.first)))


def one_to_one(pairs: Pairs) -> Pairs:
    """Match greedily: keep each pair, in order, if both of its boxes are still free."""
    firsts = set()
    seconds = set()
    taken = []
    for index, (first, second) in enumerate(zip(pairs.first.tolist(), pairs.second.tolist())):
        if first not in firsts and second not in seconds:
            firsts.add(first)
            seconds.add(second)
            taken.append(index)
    return pairs.where(np.array(taken, np.int64))
