"""The first steps of an exported file, which resize and pad an image as a test loader does.

They are written in ONNX's text format, since a trace cannot compute sizes without branching.
"""

from string import Template
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.utils.extras import import_extra

OPSET = 18
"""The first in which Resize can antialias."""

_GRAPH = """
<ir_version: 8, opset_import: ["": $opset]>
resizing (uint8[height, width, 3] image)
    => (uint8[1, ?, ?, 3] pixels, uint8[?, ?, 3] resized, float[2] ratios)
<int64 zero = {0}, int64 one = {1}, float half = {0.5}, int64[1] first = {0},
 int64[2] leading = {1, 3}, int64[2] swap = {1, 0},
 int64[5] before = {0, 0, 0, 0, 0}, int64 multiple = {$multiple}>
{
    given = Shape <end = 2> (image)
    $sizing
    planes = Transpose <perm = [2, 0, 1]> (image)
    batch = Unsqueeze (planes, first)
    maps = Cast <to = 1> (batch)
    shape = Concat <axis = 0> (leading, wanted)
    $resizing
    raised = Add (exact, half)
    whole = Cast <to = 2> (raised)
    unpadded = Transpose <perm = [0, 2, 3, 1]> (whole)
    resized = Squeeze (unpadded, first)
    negated = Neg (wanted)
    missing = Mod (negated, multiple)
    pads = Concat <axis = 0> (before, missing, first)
    pixels = Pad (unpadded, pads)
    given_float = Cast <to = 1> (given)
    wanted_float = Cast <to = 1> (wanted)
    ratios_yx = Div (given_float, wanted_float)
    ratios = Gather (ratios_yx, swap)
}
"""
_BY_SHORT_SIDE = """
    least = Constant <value_int = $least> ()
    most = Constant <value_int = $most> ()
    short = ReduceMin (given)
    long = ReduceMax (given)
    room = Mul (most, short)
    room_double = Cast <to = 11> (room)
    long_double = Cast <to = 11> (long)
    fitting_exact = Div (room_double, long_double)
    fitting_rounded = Round (fitting_exact)
    fitting = Cast <to = 7> (fitting_rounded)
    side = Min (fitting, least)
    stretched = Mul (side, given)
    scaled = Div (stretched, short)
    is_long = Equal (given, long)
    sliver = Where (is_long, most, one)
    has_width = Greater (side, zero)
    wanted = Where (has_width, scaled, sliver)
"""
"""`resized_size` in whole numbers."""
_BILINEAR = 'exact = Resize <mode = "linear"> (maps, , , shape)'
_ANTIALIASED = """
    given_height = Shape <end = 3> (maps)
    second = Constant <value_ints = [1]> ()
    wanted_width = Gather (wanted, second)
    between = Concat <axis = 0> (given_height, wanted_width)
    across = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (maps, , , between)
    across_raised = Add (across, half)
    across_rounded = Floor (across_raised)
    excess = Sub (given, wanted)
    most_excess = ReduceMax (excess)
    shrinks = Greater (most_excess, zero)
    rows = Where (shrinks, across_rounded, across)
    exact = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (rows, , , shape)
"""
"""Pillow, which does the shrinking, takes the width first and rounds in between."""


def resizing_graph(cfg: Config) -> Any:
    """An `onnx.ModelProto` from `image` to the `resized` image and its padded batch, `pixels`.

    `ratios` are the factors of x and y that lead back to the image's own pixels.
    """
    rule = augmentation(cfg, False)
    if rule.fixed_size:
        sizing = f"wanted = Constant <value_ints = {list(rule.fixed_size[::-1])}> ()"
    else:
        sizing = Template(_BY_SHORT_SIDE).substitute(least=rule.min_sizes[0], most=rule.max_size)
    text = Template(_GRAPH).substitute(
        opset=OPSET,
        multiple=max(cfg.DATALOADER.SIZE_DIVISIBILITY, 1),
        sizing=sizing,
        resizing=_ANTIALIASED if rule.antialias else _BILINEAR,
    )
    model = import_extra("onnx", "export").parser.parse_model(text)
    import_extra("onnxscript", "export").optimizer.remove_unused_nodes(model)
    return model
