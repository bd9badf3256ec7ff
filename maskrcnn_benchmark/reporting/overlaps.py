"""The pairs of boxes that overlap, found without a matrix of all pairs.

Shapes: A and B boxes as x, y, width, height; P pairs.
"""

from typing import NamedTuple

import hotcoco
import numpy as np
from numpy.typing import NDArray

_BLOCK = 256


class Pairs(NamedTuple):
    """Pairs of boxes: an index into each of two lists of boxes, and the IoU of the two."""

    first: NDArray[np.int64]  # [P]
    second: NDArray[np.int64]  # [P]
    iou: NDArray[np.float64]  # [P]

    def where(self, chosen: NDArray[np.bool_] | NDArray[np.integer]) -> "Pairs":
        """The pairs that a mask or an array of indices selects."""
        return Pairs(self.first[chosen], self.second[chosen], self.iou[chosen])


def overlapping(
    first: NDArray[np.floating],
    second: NDArray[np.floating],
    least: float,
    regions: NDArray[np.bool_] | None = None,
) -> Pairs:
    """The pairs from `first` [A, 4] and `second` [B, 4] with an IoU of `least` or more, in order.

    For the second boxes that are `regions` [B], the IoU is the share of the first box inside them.
    """
    regions = np.zeros(len(second), bool) if regions is None else regions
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
