"""The package's own operators for a static file, in which no shape follows from the data.

ONNX's NonMaxSuppression and NonZero return as many rows as they find, so neither is used here.

Shapes: S segments, K candidates, B candidates of one block, R boxes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from onnxscript import ir

from maskrcnn_benchmark.export.translations import TRANSLATIONS, Value, op, roi_align

_BLOCK = 512
"""How many candidates are settled together. Each block sees the final result of those before it."""
_ROUNDS = 24
"""Within a block, NMS is exact for chains of up to this many boxes, each overlapping the next."""


def _overlapping(
    columns: Sequence[Value], labels: Value | None, start: int, end: int, threshold: float
) -> Value:
    """Mark with ones [S, end, B] where one of the first `end` boxes overlaps one from `start` on.

    `columns` are x1, y1, x2, y2 and the area, each [S, K].
    """

    def pairs(values: Value) -> tuple[Value, Value]:
        earlier = op.Unsqueeze(op.Slice(values, [0], [end], [1]), [2])
        return earlier, op.Unsqueeze(op.Slice(values, [start], [end], [1]), [1])

    x1, y1, x2, y2, areas = map(pairs, columns)
    width = op.Relu(op.Sub(op.Min(*x2), op.Max(*x1)))
    height = op.Relu(op.Sub(op.Min(*y2), op.Max(*y1)))
    shared = op.Mul(width, height)
    union = op.Max(op.Sub(op.Add(*areas), shared), 1e-20)  # To OpenVINO, 0 / 0 exceeds anything.
    overlaps = op.Greater(op.Div(shared, union), float(threshold))
    if labels is not None:
        overlaps = op.And(overlaps, op.Equal(*pairs(labels)))
    return op.Cast(overlaps, to=ir.DataType.FLOAT)


def batched_nms(
    boxes: Value, valid: Value, labels: Value | None, threshold: float, extent: float, limit: int
) -> Value:
    """Mark [S, K] the at most `limit` boxes of each segment that NMS within each label keeps.

    The boxes are sorted. A box goes if an earlier one that stays overlaps it, and each round of
    that rule settles one more link of every chain.
    """
    assert valid.shape is not None
    count = valid.shape[1]
    assert isinstance(count, int)
    x1, y1, x2, y2 = (op.Gather(boxes, side, axis=2) for side in range(4))
    x2, y2 = (op.Add(side, float(extent)) for side in (x2, y2))
    columns = x1, y1, x2, y2, op.Mul(op.Sub(x2, x1), op.Sub(y2, y1))
    candidates = op.Unsqueeze(op.Cast(valid, to=ir.DataType.FLOAT), [1])  # [S, 1, K]
    size = min(count, _BLOCK)
    is_earlier = op.Constant(value=ir.tensor(np.triu(np.ones((size, size), np.float32), 1)))
    settled: list[Value] = []
    for start in range(0, count, _BLOCK):
        end = min(start + _BLOCK, count)
        overlaps = _overlapping(columns, labels, start, end, threshold)
        free = op.Slice(candidates, [start], [end], [2])
        if settled:
            hits = op.MatMul(op.Concat(*settled, axis=2), op.Slice(overlaps, [0], [start], [1]))
            free = op.Relu(op.Sub(free, hits))
        if end - start < size:
            is_earlier = op.Slice(is_earlier, [0, 0], [end - start] * 2)
        within = op.Mul(op.Slice(overlaps, [start], [end], [1]), is_earlier)
        kept = free
        for _ in range(_ROUNDS):
            kept = op.Relu(op.Sub(free, op.MatMul(kept, within)))
        settled.append(kept)
    marks = op.Squeeze(op.Concat(*settled, axis=2), [1])
    return op.And(op.Greater(marks, 0.5), op.Less(op.CumSum(marks, 1), limit + 0.5))


def pool_pyramid(
    maps: Sequence[Value],
    boxes: Value,
    planes: Value,
    scales: Sequence[float],
    size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    """Pool each box from its pyramid level, which `planes` [R] name, since there is one image.

    Every level pools R boxes. One cell stands in for those of other levels, and is then dropped.
    """
    images = op.Mul(planes, 0)
    pooled = op.Constant(value_float=0.0)
    for level, scale in enumerate(scales):
        is_here = op.Unsqueeze(op.Equal(planes, level), [1])
        cell = op.Constant(value_floats=[0.0, 0.0, 1 / scale, 1 / scale])
        chosen = op.Where(is_here, boxes, cell)
        values = roi_align(maps[level], chosen, images, scale, size, sampling_ratio, aligned)
        pooled = op.Where(op.Unsqueeze(is_here, [2, 3]), values, pooled)
    return pooled


STATIC_TRANSLATIONS: dict[Callable[..., object], Callable[..., object]] = TRANSLATIONS | {
    torch.ops.maskrcnn.batched_nms.default: batched_nms,
    torch.ops.maskrcnn.pool_pyramid.default: pool_pyramid,
}
