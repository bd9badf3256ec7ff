"""The package's own operators as standard ONNX operators. The exporter calls these as it goes.

Some of torch's operators are here too, where the usual translation fails, or where onnxruntime and
OpenVINO would not compute it alike.

Shapes: S segments, K candidates, C labels, R boxes.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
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
        # Given no labels at all, OpenVINO's Unique returns arbitrary ones.
        present = op.Unique(op.Pad(op.Reshape(labels, [-1]), [0, 1]))[0]
        members = op.And(members, op.Equal(op.Unsqueeze(labels, [1]), op.Unsqueeze(present, [1])))
    scores = op.Where(members, op.Range(count, 0.0, -1.0), 0.0)
    most = op.Reshape(op.Cast(limit, to=ir.DataType.INT64), [1])
    corners = op.Add(boxes, _floats(0, 0, extent, extent))
    # OpenVINO also drops a box whose IoU equals the bound, so that is the next number up.
    bound = float(np.nextafter(np.float32(min(threshold, 1)), np.float32(1)))
    kept = op.NonMaxSuppression(corners, scores, most, _floats(bound), _floats(0.5))
    nowhere = op.ConstantOfShape(op.Shape(valid), value=ir.tensor([0], ir.DataType.INT64))
    ones = op.Expand(op.Constant(value_int=1), op.Shape(kept, end=1))
    marks = op.ScatterND(nowhere, op.Gather(kept, [0, 2], axis=1), ones)
    return op.And(op.Greater(marks, 0), op.LessOrEqual(op.CumSum(marks, 1), most))


def roi_align(
    level: Value,
    boxes: Value,
    images: Value,
    scale: float,
    size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    """Pool boxes from one pyramid level."""
    pooled = op.RoiAlign(
        level,
        boxes,
        images,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=scale,
    )
    if aligned and sampling_ratio <= 0:
        # A box without an area gets no samples, and OpenVINO divides by their number.
        return op.Where(op.IsNaN(pooled), 0.0, pooled)
    return pooled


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
        return roi_align(maps[level], boxes, images, scales[level], size, sampling_ratio, aligned)

    if len(maps) == 1:
        return pool(0, boxes, images)
    members = [op.Squeeze(op.NonZero(op.Equal(levels, n)), [0]) for n in range(len(maps))]
    pooled = [pool(n, op.Gather(boxes, at), op.Gather(images, at)) for n, at in enumerate(members)]
    rows = op.Concat(*members, axis=0)
    places = op.TopK(rows, op.Shape(rows), largest=False)[1]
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


def _best(values: Value, count: Value, dim: int, largest: bool) -> tuple[Value, Value]:
    """Return the `count` [1] best values along `dim` and their indices, ascending among ties.

    TopK is specified to do that, but OpenVINO's leaves ties in any order. So a second one sorts by
    the number of each run of equal values, and then by index.
    """
    best, indices = op.TopK(values, count, axis=dim, largest=largest)
    previous = op.Slice(op.Pad(best, [1, 0], None, [dim]), [0], [-1], [dim])
    starts = op.Cast(op.Not(op.Equal(best, previous)), to=ir.DataType.FLOAT)
    length = op.Cast(op.Gather(op.Shape(values), dim), to=ir.DataType.FLOAT)
    runs = op.Mul(op.CumSum(starts, dim), op.Mul(length, 2.0))
    keys = op.Add(runs, op.Cast(indices, to=ir.DataType.FLOAT))
    order = op.TopK(keys, count, axis=dim, largest=False)[1]
    return best, op.GatherElements(indices, order, axis=dim)


def stable_sort(
    values: Value, stable: bool = True, dim: int = -1, descending: bool = False
) -> tuple[Value, Value]:
    """Return the sorted values and their indices, which the exporter cannot do by itself."""
    assert values.shape is not None
    dim %= len(values.shape)
    return _best(values, op.Shape(values, start=dim, end=dim + 1), dim, descending)


def top_k(
    values: Value, k: Value | int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """Compute `values.topk(k)`, always sorted."""
    assert values.shape is not None
    count = op.Reshape(op.Cast(k, to=ir.DataType.INT64), [1])
    return _best(values, count, dim % len(values.shape), largest)


def _antialiased(
    maps: Value, size: Sequence[Value | int], kernel: Callable[[Value], Value]
) -> Value:
    """Resize maps [N, C, H, W] by one matrix for each axis. OpenVINO's Resize never antialiases.

    `kernel` gives the weight of a cell at a distance, which is in cells of the coarser grid.
    """
    matrices = []
    for axis, side in zip((2, 3), size, strict=True):
        length = op.Cast(op.Gather(op.Shape(maps), axis), to=ir.DataType.FLOAT)
        count = op.Cast(op.Squeeze(side), to=ir.DataType.FLOAT)
        scale = op.Div(length, count)
        centres = op.Unsqueeze(op.Mul(op.Range(0.5, count, 1.0), scale), [1])
        distances = op.Abs(op.Sub(op.Range(0.5, length, 1.0), centres))
        weights = kernel(op.Div(distances, op.Max(scale, 1.0)))
        matrices.append(op.Div(weights, op.ReduceSum(weights, [1])))
    down, across = matrices
    return op.MatMul(down, op.MatMul(maps, op.Transpose(across)))


def antialiased_bilinear(
    maps: Value,
    size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    """Compute `interpolate(mode="bilinear", antialias=True)`, without aligned corners."""
    return _antialiased(maps, size, lambda distance: op.Relu(op.Sub(1.0, distance)))


def antialiased_bicubic(
    maps: Value,
    size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    """Compute `interpolate(mode="bicubic", antialias=True)`, as ViTs do to their positions."""

    def keys_kernel(distance: Value) -> Value:
        near = op.Add(op.Mul(op.Sub(op.Mul(distance, 1.5), 2.5), op.Mul(distance, distance)), 1.0)
        rest = op.Relu(op.Sub(2.0, distance))
        far = op.Mul(op.Mul(op.Sub(1.0, distance), 0.5), op.Mul(rest, rest))
        return op.Where(op.Less(distance, 1.0), near, far)

    return _antialiased(maps, size, keys_kernel)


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


def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    """Compute a batch norm in one operator. Tracing torch's decomposition of it is slow."""
    assert x.shape is not None
    if training:  # It keeps no running statistics.
        axes = [0, *range(2, len(x.shape))]
        mean = op.ReduceMean(x, axes, keepdims=False)
        centred = op.Sub(x, op.ReduceMean(x, axes))
        variance = op.ReduceMean(op.Mul(centred, centred), axes, keepdims=False)
    weight = op.Expand(1.0, op.Shape(mean)) if weight is None else weight
    bias = op.Expand(0.0, op.Shape(mean)) if bias is None else bias
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=eps)


def element_count(values: Value) -> Value:
    """Compute `values.numel()`."""
    return op.Size(values)


def is_all_true(values: Value) -> Value:
    """Compute `values.all()` for assertions in transformers' code, which the exporter drops."""
    return op.Greater(op.ReduceMin(op.Cast(values, to=ir.DataType.INT64), keepdims=False), 0)


TRANSLATIONS: dict[Callable[..., object], Callable[..., object]] = {
    torch.ops.maskrcnn.batched_nms.default: batched_nms,
    torch.ops.maskrcnn.pool_pyramid.default: pool_pyramid,
    torch.ops.maskrcnn.enlarged_peaks.default: enlarged_peaks,
    torch.ops.aten.sort.stable: stable_sort,
    torch.ops.aten.topk.default: top_k,
    torch.ops.aten._upsample_bilinear2d_aa.default: antialiased_bilinear,
    torch.ops.aten._upsample_bicubic2d_aa.default: antialiased_bicubic,
    torch.ops.aten.remainder.Scalar: remainder,
    torch.ops.aten._is_all_true.default: is_all_true,
    torch.ops.aten.batch_norm.default: batch_norm,
    torch.ops.aten.sym_numel.default: element_count,
    torch.ops.aten.sigmoid.default: sigmoid,
}
