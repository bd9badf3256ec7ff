"""The first steps of an exported graph, which resize and pad an image as a test loader does.

They are written in ONNX's text format, since a trace cannot compute sizes without branching.
Runtimes disagree on Resize, and some have no doubles. So sizes are computed in whole numbers, and
pixels by the fixed-point arithmetic of Pillow and OpenCV, which float32 holds exactly.

Shapes: C channels, L lines along the axis that is resized, M lines after that, T taps, V values in
a line.
"""

import json
import re
from dataclasses import replace
from fractions import Fraction
from string import Template
from typing import TYPE_CHECKING

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import intensity_range_of
from maskrcnn_benchmark.data.loading.views import Augmentation, augmentation, padded
from maskrcnn_benchmark.data.media.channels import raster_channels
from maskrcnn_benchmark.data.media.intensities import Range, range_of_each
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.utils.imports import import_extra

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18

_LARGEST_DENOMINATOR = 10_000
"""A scale is taken as a fraction with at most this denominator."""

_MODEL = """
<ir_version: 8, opset_import: ["": $opset]>
resizing $signature
<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0}, int64[1] second = {1},
 int64[1] channels = {$channels}, int64[2] swap = {1, 0},
 float none = {0}, float half = {0.5}, float unit = {2048}>
{
    $levels
    $body
}
"""
_ANY_SIZE = """($type[height, width, $channels] image) => (
    uint8[?, $multiple, ?, $multiple, $channels] blocks, uint8[?, ?, $channels] resized,
    float[2] ratios
)"""
_RESIZE_AND_PAD = """
    given = Shape <end = 2> (image)
    $sizing
    planes = Transpose <perm = [2, 0, 1]> (bytes)
    $resizing
    resized = Transpose <perm = [1, 2, 0]> (resized_planes)
    multiple = Constant <value_ints = [$multiple]> ()
    negated = Neg (wanted)
    missing = Mod (negated, multiple)
    pads = Concat <axis = 0> (first, first, first, missing, first)
    pixels = Pad (resized, pads)
    filled = Add (wanted, missing)
    counts = Div (filled, multiple)
    block_rows = Gather (counts, first)
    block_columns = Gather (counts, second)
    blocks_shape = Concat <axis = 0> (block_rows, multiple, block_columns, multiple, channels)
    blocks = Reshape (pixels, blocks_shape)
    given_float = Cast <to = 1> (given)
    wanted_float = Cast <to = 1> (wanted)
    ratios_yx = Div (given_float, wanted_float)
    ratios = Gather (ratios_yx, swap)
"""
_ONE_SIZE = """($type[$height, $width, $channels] image, int64[2] size) => (
    uint8[1, $padded_height, $padded_width, $channels] pixels, float[1, 2] sizes
)"""
_PAD_ONLY = """
    pads = Constant <value_ints = [0, 0, 0, $missing_rows, $missing_columns, 0]> ()
    filled = Pad (bytes, pads)
    pixels = Unsqueeze (filled, first)
    size_float = Cast <to = 1> (size)
    sizes = Unsqueeze (size_float, first)
"""

_FROM_BYTES = "bytes = Identity (image)"
_FROM_HIGH_BIT_DEPTH = """
    low = Constant <value = float[$ranges] {$low}> ()
    gain = Constant <value = float[$ranges] {$gain}> ()
    white = Constant <value = float {255}> ()
    is_missing = IsNaN (image)
    known = Where (is_missing, low, image)
    lowered = Sub (known, low)
    levels = Mul (lowered, gain)
    clipped = Clip (levels, none, white)
    floored = Floor (clipped)
    bytes = Cast <to = 2> (floored)
"""
"""Maps an image of more than 8 bits to the levels 0 to 255, as `intensities.to_bytes` does."""

_ROUNDED_QUOTIENT = """
    _twice = Mul (dividend, two)
    _raised = Add (_twice, divisor)
    _divisor = Mul (divisor, two)
    _up = Div (_raised, _divisor)
    _left = Mod (_raised, _divisor)
    _is_tie = Equal (_left, zero)
    _odd = Mod (_up, two)
    _even = Sub (_up, _odd)
    quotient = Where (_is_tie, _even, _up)
"""
"""Computes `round(dividend / divisor)`, with halves going to the even side as in Python."""
_BY_SCALE = """
    numerator = Constant <value_int = $numerator> ()
    divisor = Constant <value_int = $denominator> ()
    dividend = Mul (given, numerator)
    $quotient
    wanted = Max (quotient, one)
"""
_BY_SHORT_SIDE = """
    least = Constant <value_int = $least> ()
    most = Constant <value_int = $most> ()
    short = ReduceMin (given)
    divisor = ReduceMax (given)
    dividend = Mul (most, short)
    $quotient
    side = Min (quotient, least)
    stretched = Mul (side, given)
    scaled = Div (stretched, short)
    is_long = Equal (given, divisor)
    sliver = Where (is_long, most, one)
    has_width = Greater (side, zero)
    wanted = Where (has_width, scaled, sliver)
"""
"""Computes the size that `resized_size` gives."""
_BY_ONE_FACTOR = """
    least = Constant <value_int = $least> ()
    most = Constant <value_int = $most> ()
    short = ReduceMin (given)
    long = ReduceMax (given)
    needed = Mul (least, long)
    room = Mul (most, short)
    is_too_long = Greater (needed, room)
    numerator = Where (is_too_long, most, least)
    denominator = Where (is_too_long, long, short)
    product = Mul (given, numerator)
    twice = Mul (product, two)
    raised = Add (twice, denominator)
    divisor = Mul (denominator, two)
    rounded = Div (raised, divisor)
    wanted = Max (rounded, one)
"""
"""Computes the size that `evenly_resized` gives, which is detectron2's."""

_PILLOW_SIZES = """
    excess = Sub (given, wanted)
    most_excess = ReduceMax (excess)
    shrinks = Greater (most_excess, zero)
    averaged_size = Where (shrinks, wanted, $unshrunk)
    excess_height = Gather (excess, first)
    excess_width = Gather (excess, second)
    twice_excess_width = Mul (excess_width, two)
    bound = Max (twice_excess_width, zero)
    height_first = Greater (excess_height, bound)
    width_first = Not (height_first)
    turned_size = Gather (averaged_size, swap)
    counts_in_order = Where (height_first, averaged_size, turned_size)
"""
"""Computes the size that Pillow resizes to, and which side it begins with.

In its release 13, that is the height if it shrinks by over twice as much as the width.
"""
_TURN = "$target = Transpose <perm = [0, 2, 1]> ($source)\n"
_TURN_IF = """
    _shape = Shape ($source)
    _flat = Constant <value_ints = [0, 1, -1]> ()
    _parts = Where ($condition, _shape, _flat)
    _parted = Reshape ($source, _parts)
    _turned = Transpose <perm = [0, 2, 1]> (_parted)
    _order = Constant <value_ints = [0, 2, 1]> ()
    _swapped = Gather (_shape, _order)
    _new_shape = Where ($condition, _swapped, _shape)
    $target = Reshape (_turned, _new_shape)
"""
"""Swaps an image's rows and columns under a condition, without a branch."""
_PASS = """
    _lines = Identity ($source)
    _shape = Shape ($source)
    _length = Gather (_shape, one)
    _count = Gather ($counts, $place)
    _last = Sub (_length, one)
    _twice_count = Mul (_count, two)
    _twice_length = Mul (_length, two)
    _numbers = Range (zero, _count, one)
    _column = Unsqueeze (_numbers, second)
    _starts = Mul (_column, _twice_length)
    _middles = Add (_starts, _length)
    _centres = Sub (_middles, _count)
    $filter
    $target = Cast <to = $type> (_result)
"""
"""Resizes planes [C, L, V] to [C, M, V].

`_centres` [M, 1] are the new lines' places among the old ones, in units of 1 / `_twice_count`.
"""
_PILLOW = """
    _larger = Max (_length, _count)
    _reach = Mul (_larger, two)
    _before = Sub (_centres, _reach)
    _shifted = Add (_before, _twice_count)
    _inside = Max (_shifted, zero)
    _lowest = Div (_inside, _twice_count)
    _span = Add (_reach, _count)
    _span_less = Sub (_span, one)
    _tap_count = Div (_span_less, _count)
    _steps = Range (zero, _tap_count, one)
    _taps = Add (_lowest, _steps)
    _held = Min (_taps, _last)
    _places = Mul (_taps, _twice_count)
    _offsets = Sub (_places, _centres)
    _distances = Abs (_offsets)
    _slopes = Sub (_reach, _distances)
    _tent = Max (_slopes, zero)
    _exists = Equal (_taps, _held)
    _heights = Where (_exists, _tent, zero)
    _total = ReduceSum (_heights, second)
    _base = Constant <value_int = 2048> ()
    _high_dividend = Mul (_heights, _base)
    _high_digit = Div (_high_dividend, _total)
    _high_taken = Mul (_high_digit, _total)
    _high_left = Sub (_high_dividend, _high_taken)
    _low_dividend = Mul (_high_left, _base)
    _half_total = Div (_total, two)
    _low_raised = Add (_low_dividend, _half_total)
    _low_digit = Div (_low_raised, _total)
    _high_float = Cast <to = 1> (_high_digit)
    _low_float = Cast <to = 1> (_low_digit)
    _high = Div (_high_float, unit)
    _low = Div (_low_float, unit)
    _high_row = Unsqueeze (_high, second)
    _low_row = Unsqueeze (_low, second)
    _read = Gather <axis = 1> (_lines, _held)
    _values = Cast <to = 1> (_read)
    _high_sum = MatMul (_high_row, _values)
    _low_sum = MatMul (_low_row, _values)
    _carry_units = Floor (_low_sum)
    _carry = Div (_carry_units, unit)
    _sum = Add (_high_sum, _carry)
    _sum_raised = Add (_sum, half)
    _rounded = Floor (_sum_raised)
    _tap_axis = Constant <value_ints = [2]> ()
    _result = Squeeze (_rounded, _tap_axis)
"""
"""Pillow's bilinear filter, which averages over taps [M, T].

Its weights have 22 bits, which are two digits of 11. Each digit's sum is exact in any order.
"""
_OPENCV = """
    _positive = Add (_centres, _twice_count)
    _following = Div (_positive, _twice_count)
    _taken = Mul (_following, _twice_count)
    _left = Sub (_positive, _taken)
    _next = Squeeze (_following, second)
    _own = Sub (_next, one)
    _own_column = Unsqueeze (_own, second)
    _floors = Cast <to = 1> (_own_column)
    _left_float = Cast <to = 1> (_left)
    _twice_count_float = Cast <to = 1> (_twice_count)
    _exact_fractions = Div (_left_float, _twice_count_float)
    _places = Add (_floors, _exact_fractions)
    _fractions = Sub (_places, _floors)
    _in_units = Mul (_fractions, unit)
    _next_weight = Round (_in_units)
    _own_weight = Sub (unit, _next_weight)
    _own_held = Max (_own, zero)
    _next_held = Min (_next, _last)
    _own_read = Gather <axis = 1> (_lines, _own_held)
    _next_read = Gather <axis = 1> (_lines, _next_held)
    _own_values = Cast <to = 1> (_own_read)
    _next_values = Cast <to = 1> (_next_read)
    _own_part = Mul (_own_values, _own_weight)
    _next_part = Mul (_next_values, _next_weight)
"""
"""The two terms of OpenCV's bilinear filter, whose weights have 11 bits.

OpenCV rounds each place to float32 before it takes the fraction.
"""
_OPENCV_ACROSS = """
    _sum = Add (_own_part, _next_part)
    _shift = Constant <value_float = 0.0625> ()
    _shifted = Mul (_sum, _shift)
    _result = Floor (_shifted)
"""
"""Adds the terms of the first pass, and keeps 7 bits after the point."""
_OPENCV_DOWN = """
    _shift = Constant <value_float = 0.0000152587890625> ()
    _own_shifted = Mul (_own_part, _shift)
    _next_shifted = Mul (_next_part, _shift)
    _own_quarters = Floor (_own_shifted)
    _next_quarters = Floor (_next_shifted)
    _quarters = Add (_own_quarters, _next_quarters)
    _quarter = Constant <value_float = 0.25> ()
    _sum = Mul (_quarters, _quarter)
    _sum_raised = Add (_sum, half)
    _result = Floor (_sum_raised)
"""
"""Cuts each term of the second pass to quarters of a level, and rounds their sum."""

_FLOAT, _UINT8 = 1, 2
"""ONNX's numbers for these types."""


def limits_in_graph(cfg: Config) -> Range:
    """The intensity range of the graph's input. The empty third of two channels gets one too."""
    limits = intensity_range_of(cfg)
    range_of_each(limits, len(cfg.INPUT.CHANNELS) or 3)  # It refuses a wrong number of ranges.
    return (*limits, 0.0, 256.0) if len(limits) == 4 else limits


def resizing_rule(cfg: Config) -> Augmentation:
    """Return the test-time resizing that the graph applies to an image.

    A network of a fixed size keeps that size and applies no scale, since it gets such tiles.
    """
    rule = augmentation(cfg, False)
    return replace(rule, scale=0.0) if rule.fixed_size else rule


def _local(text: str, prefix: str) -> str:
    """Give the names in `text` that start with an underscore a prefix, so that it can repeat."""
    return re.sub(r"\b_", f"{prefix}_", text)


def _sizing(rule: Augmentation) -> str:
    """The steps that compute the height and width `wanted` from those that are `given`."""
    quotient = _local(_ROUNDED_QUOTIENT, "quotient")
    if rule.scale:
        scale = Fraction(rule.scale).limit_denominator(_LARGEST_DENOMINATOR)
        return Template(_BY_SCALE).substitute(
            numerator=scale.numerator, denominator=scale.denominator, quotient=quotient
        )
    if rule.fixed_size:
        return f"wanted = Constant <value_ints = {list(rule.fixed_size[::-1])}> ()"
    return Template(_BY_ONE_FACTOR if rule.as_detectron2 else _BY_SHORT_SIDE).substitute(
        least=rule.min_sizes[0], most=rule.max_size, quotient=quotient
    )


def _step(text: str, source: str, target: str, **values: object) -> str:
    """Fill in the steps that make the image `target` from the image `source`."""
    return _local(Template(text).substitute(values, source=source, target=target), target)


def _by_pillow(source: str, target: str, enlarges: bool) -> str:
    """The steps of Pillow's resizing. Unless it `enlarges`, it only resizes what must shrink."""
    values = {"counts": "counts_in_order", "filter": _PILLOW, "type": _UINT8}
    return (
        Template(_PILLOW_SIZES).substitute(unshrunk="wanted" if enlarges else "given")
        + _step(_TURN_IF, source, "unaveraged", condition="width_first")
        + _step(_PASS, "unaveraged", "averaged_once", place="zero", **values)
        + _step(_TURN, "averaged_once", "half_averaged")
        + _step(_PASS, "half_averaged", "averaged_twice", place="one", **values)
        + _step(_TURN_IF, "averaged_twice", target, condition="height_first")
    )


def _by_opencv(source: str, target: str) -> str:
    """The steps of OpenCV's resizing, which leaves an image of the wanted size as it is."""
    across = {"place": "one", "filter": _OPENCV + _OPENCV_ACROSS, "type": _FLOAT}
    down = {"place": "zero", "filter": _OPENCV + _OPENCV_DOWN, "type": _UINT8}
    return (
        _step(_TURN, source, "columns")
        + _step(_PASS, "columns", "new_columns", counts="wanted", **across)
        + _step(_TURN, "new_columns", "rows")
        + _step(_PASS, "rows", target, counts="wanted", **down)
    )


def _resizing(rule: Augmentation) -> str:
    """The steps from `planes` to `resized_planes`, which are those of `View.render`."""
    if not rule.antialias:
        return _by_opencv("planes", "resized_planes")
    if rule.as_detectron2:
        return _by_pillow("planes", "resized_planes", enlarges=True)
    averaging = _by_pillow("planes", "averaged", enlarges=False)
    return averaging + _by_opencv("averaged", "resized_planes")


def resizing_graph(cfg: Config, canvas: Canvas | None = None) -> "ModelProto":
    """Build the ONNX model that maps `image` to the inputs of the traced network.

    Those are the `resized` image, its padded form in square `blocks`, and the `ratios` of x and y
    that lead back to the image's own pixels. With a `canvas`, nothing is resized, and they are the
    padded batch `pixels` and its `sizes`.
    """
    limits = limits_in_graph(cfg)
    levels = _FROM_BYTES
    if limits:
        ranges = list(zip(limits[::2], limits[1::2]))
        levels = Template(_FROM_HIGH_BIT_DEPTH).substitute(
            ranges=len(ranges),
            low=", ".join(f"{low:.9e}" for low, _ in ranges),
            gain=", ".join(f"{256 / (high - low):.9e}" for low, high in ranges),
        )
    multiple = max(cfg.DATALOADER.SIZE_DIVISIBILITY, 1)
    values: dict[str, object] = {
        "opset": OPSET,
        "channels": raster_channels(cfg.INPUT.CHANNELS),
        "multiple": multiple,
        "type": "float" if limits else "uint8",
        "levels": levels,
    }
    if canvas:
        signature, body = _ONE_SIZE, _PAD_ONLY
        width, height = padded(canvas, multiple)
        values |= canvas._asdict() | {"padded_width": width, "padded_height": height}
        values |= {"missing_columns": width - canvas.width, "missing_rows": height - canvas.height}
    else:
        signature, body = _ANY_SIZE, _RESIZE_AND_PAD
        rule = resizing_rule(cfg)
        values |= {"sizing": _sizing(rule), "resizing": _resizing(rule)}
    text = Template(_MODEL).safe_substitute(signature=signature, body=body)
    model = import_extra("onnx", "export").parser.parse_model(Template(text).substitute(values))
    import_extra("onnxscript", "export").optimizer.remove_unused_nodes(model)
    model.metadata_props.add(key="intensity_range", value=json.dumps(limits))
    return model
