"""The package's own operators as standard ONNX operators. The exporter calls these as it goes.

Shapes: S segments, K candidates, C labels, R boxes.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnxscript import ir, opset18

from maskrcnn_benchmark import modeling  # noqa: F401  (importing it registers the operators)

if TYPE_CHECKING:
    from onnxscript.ir import Value
else:
    Value = object  # The exporter reads annotations, and would take `ir.Value` for a tensor type.

op: Any = opset18  # Its annotations describe scripts, and reject the values that tracing passes.

_FAR_OUTSIDE = -1e6
"""A coordinate at which RoiAlign reads zeros."""

_PEAKS_OF_ONE_BOX = """
peaks (float[K, M, M] heat, int64[2] grid) => (float[K, 2] peak) {
    first_axis = Constant <value_ints = [0]> ()
    heat_batch = Unsqueeze (heat, first_axis)
    heat_count = Shape <end = 2> (heat_batch)
    heat_shape = Concat <axis = 0> (heat_count, grid)
    enlarged_heat = Resize <mode = "cubic"> (heat_batch, , , heat_shape)
    heat_rows = Flatten <axis = 2> (enlarged_heat)
    second_axis = Constant <value_ints = [1]> ()
    peak_height = ReduceMax (heat_rows, second_axis)
    peak_place = ArgMax <axis = 1> (heat_rows)
    peak_place_float = Cast <to = 1> (peak_place)
    peak = Concat <axis = 1> (peak_height, peak_place_float)
}
"""


def _floats(*values: float) -> Value:
    """Return a constant float32 vector of these values."""
    return op.Constant(value_floats=[float(value) for value in values])


def _with_spare_row(rows: Value, value: int) -> Value:
    """Append one row that is filled with `value`."""
    assert rows.shape is not None
    rank = len(rows.shape)
    return op.Pad(rows, [0] * rank + [1] + [0] * (rank - 1), op.CastLike(value, rows))


def batched_nms(
    boxes: Value,
    valid: Value,
    labels: Value | None,
    threshold: float,
    extent: float,
    limit: Value | int,
) -> Value:
    """Mark [S, K] the at most `limit` boxes of each segment that NMS within each label keeps.

    The boxes are sorted already, so their scores are a countdown, and zero where invalid.
    """
    count = op.Cast(op.Squeeze(op.Shape(valid, start=1)), to=ir.DataType.FLOAT)
    members = op.Unsqueeze(valid, [1])  # [S, C, K]
    if labels is not None:
        present = op.Unique(op.Reshape(labels, [-1]))[0]
        members = op.And(members, op.Equal(op.Unsqueeze(labels, [1]), op.Unsqueeze(present, [1])))
    scores = op.Where(members, op.Range(count, 0.0, -1.0), 0.0)
    most = op.Reshape(op.Cast(limit, to=ir.DataType.INT64), [1])
    corners = op.Add(boxes, _floats(0, 0, extent, extent))
    kept = op.NonMaxSuppression(corners, scores, most, _floats(min(threshold, 1)), _floats(0.5))
    nowhere = op.ConstantOfShape(op.Shape(valid), value=ir.tensor([0], ir.DataType.INT64))
    ones = op.Expand(op.Constant(value_int=1), op.Shape(kept, end=1))
    marks = op.ScatterND(nowhere, op.Gather(kept, [0, 2], axis=1), ones)
    return op.And(op.Greater(marks, 0), op.LessOrEqual(op.CumSum(marks, 1), most))


def pool_pyramid(
    maps: Sequence[Value],
    boxes: Value,
    planes: Value,
    scales: Sequence[float],
    size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    """Pool each box from its pyramid level, with one RoiAlign for each level.

    `planes` [R] are level * images + image. A box whose plane is negative gets zeros.
    """
    boxes = op.Where(op.Unsqueeze(op.Less(planes, 0), [1]), _floats(_FAR_OUTSIDE), boxes)
    planes = op.Max(planes, 0)
    image_count = op.Shape(maps[0], end=1)
    levels = op.Div(planes, image_count)
    images = op.Mod(planes, image_count)

    def pool(level: int, boxes: Value, images: Value) -> Value:
        """The ONNX RoiAlign of these boxes on one pyramid level."""
        return op.RoiAlign(
            maps[level],
            boxes,
            images,
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
            output_height=size[0],
            output_width=size[1],
            sampling_ratio=max(sampling_ratio, 0),
            spatial_scale=scales[level],
        )

    if len(maps) == 1:
        return pool(0, boxes, images)
    members = [op.Squeeze(op.NonZero(op.Equal(levels, n)), [0]) for n in range(len(maps))]
    pooled = [pool(n, op.Gather(boxes, at), op.Gather(images, at)) for n, at in enumerate(members)]
    places = stable_sort(op.Concat(*members, axis=0))[1]
    return op.Gather(op.Concat(*pooled, axis=0), places)


def enlarged_peaks(maps: Value, sizes: Value) -> tuple[Value, Value]:
    """Enlarge each box's heat maps to its size, and return each peak's height and flat index.

    Each box has a size of its own, which takes a loop. A Scan needs at least one turn, so a spare
    box is added and then dropped.
    """
    body = ir.serde.deserialize_graph(onnx.parser.parse_graph(_PEAKS_OF_ONE_BOX))
    maps = _with_spare_row(maps, 0)
    sizes = _with_spare_row(sizes, 1)
    found = op.Slice(op.Scan(maps, sizes, body=body, num_scan_inputs=2), [0], [-1])
    return op.Gather(found, 0, axis=2), op.Cast(op.Gather(found, 1, axis=2), to=ir.DataType.INT64)


def stable_sort(
    values: Value, stable: bool = True, dim: int = -1, descending: bool = False
) -> tuple[Value, Value]:
    """Return the sorted values and their indices, which the exporter cannot do by itself.

    TopK is specified to keep the order of equal values.
    """
    return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending)


def remainder(values: Value, divisor: Value | float) -> Value:
    """Compute `values % divisor`. The exporter's own version fails on a divisor that is a size."""
    assert values.dtype is not None
    divisor = op.CastLike(divisor, values)
    if values.dtype.is_integer():
        return op.Mod(values, divisor)
    return op.Sub(values, op.Mul(op.Floor(op.Div(values, divisor)), divisor))


def sigmoid(values: Value) -> Value:
    """Compute the sigmoid: by ONNX's operator for feature maps, and otherwise as 1 / (1 + e^-x).

    onnxruntime's Sigmoid rounds low scores into ties.
    """
    assert values.shape is not None
    if len(values.shape) == 4:
        return op.Sigmoid(values)
    return op.Reciprocal(op.Add(op.Exp(op.Neg(values)), op.CastLike(1.0, values)))


def is_all_true(values: Value) -> Value:
    """Compute `values.all()` for assertions in transformers' code, which the exporter drops."""
    return op.Greater(op.ReduceMin(op.Cast(values, to=ir.DataType.INT64), keepdims=False), 0)


TRANSLATIONS: dict[Callable[..., object], Callable[..., object]] = {
    torch.ops.maskrcnn.batched_nms.default: batched_nms,
    torch.ops.maskrcnn.pool_pyramid.default: pool_pyramid,
    torch.ops.maskrcnn.enlarged_peaks.default: enlarged_peaks,
    torch.ops.aten.sort.stable: stable_sort,
    torch.ops.aten.remainder.Scalar: remainder,
    torch.ops.aten._is_all_true.default: is_all_true,
    torch.ops.aten.sigmoid.default: sigmoid,
}
