"""Trace a detector's own call into an ONNX model that describes itself.

Its first steps resize and pad an image as a test loader does. They are written in ONNX's text
format, since a trace cannot compute sizes without branching.
"""

import copy
import io
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from string import Template
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING, intensity_range_of
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import Augmentation, augmentation
from maskrcnn_benchmark.data.media.channels import raster_channels
from maskrcnn_benchmark.data.media.intensities import Range, range_of_each
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.runtime import Tensors, needs_tiles
from maskrcnn_benchmark.layers.deformable import DFConv2d
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe, merging_threshold
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.fields import ROTATED, SUPPRESSED
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.weights.portable import portable_record

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

OPSET = 18
"""The first ONNX operator set in which Resize can antialias."""

_GRAPH = """
<ir_version: 8, opset_import: ["": $opset]>
resizing ($type[height, width, $channels] image)
    => (uint8[1, ?, ?, $channels] pixels, uint8[?, ?, $channels] resized, float[2] ratios)
<int64 zero = {0}, int64 one = {1}, float half = {0.5}, int64[1] first = {0},
 int64[2] leading = {1, $channels}, int64[2] swap = {1, 0},
 int64[5] before = {0, 0, 0, 0, 0}, int64 multiple = {$multiple}>
{
    given = Shape <end = 2> (image)
    $sizing
    planes = Transpose <perm = [2, 0, 1]> (image)
    batch = Unsqueeze (planes, first)
    $levels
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
_FROM_BYTES = "maps = Cast <to = 1> (batch)"
_FROM_HIGH_BIT_DEPTH = """
    low = Constant <value = float[$ranges, 1, 1] {$low}> ()
    gain = Constant <value = float[$ranges, 1, 1] {$gain}> ()
    black = Constant <value = float {0}> ()
    white = Constant <value = float {255}> ()
    is_missing = IsNaN (batch)
    known = Where (is_missing, low, batch)
    lowered = Sub (known, low)
    levels = Mul (lowered, gain)
    clipped = Clip (levels, black, white)
    maps = Floor (clipped)
"""
"""Maps an image of more than 8 bits to the levels 0 to 255, as `intensities.to_bytes` does."""
_BY_SCALE = """
    scale = Constant <value = double {$scale}> ()
    given_double = Cast <to = 11> (given)
    scaled = Mul (given_double, scale)
    scaled_rounded = Round (scaled)
    rounded = Cast <to = 7> (scaled_rounded)
    wanted = Max (rounded, one)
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
"""Computes the size that `resized_size` gives, in whole numbers."""
_BY_ONE_FACTOR = """
    least = Constant <value = double {$least}> ()
    most = Constant <value = double {$most}> ()
    half_double = Constant <value = double {0.5}> ()
    given_double = Cast <to = 11> (given)
    short = ReduceMin (given_double)
    by_short = Div (least, short)
    first_scaled = Mul (given_double, by_short)
    long = ReduceMax (first_scaled)
    by_long = Div (most, long)
    capped = Mul (first_scaled, by_long)
    is_too_long = Greater (long, most)
    scaled = Where (is_too_long, capped, first_scaled)
    scaled_raised = Add (scaled, half_double)
    rounded = Cast <to = 7> (scaled_raised)
    wanted = Max (rounded, one)
"""
"""Computes the size that `evenly_resized` gives, which is detectron2's."""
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
"""Resizes as Pillow, which does the loader's shrinking: the width first, and rounded in between."""

_SAMPLE = (480, 720)
"""The height and width of the image that the model is traced on."""
_STORED = (
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "INPUT.FIXED_SIZE",
    "INPUT.ANTIALIAS",
    "INPUT.TILE_SCALE",
    "INPUT.INTENSITY_RANGE",
    "TEST.TILES",
    "TEST.TILE_SCALE",
    "INPUT.CHANNELS",
    "INPUT.SHOWN_CHANNELS",
    "INPUT.TO_BGR255",
    "INPUT.PIXEL_MEAN",
    "TEST.MAX_DETECTIONS",
    "TEST.KEEP_CROWDS",
    "TEST.GROWING_LIMITS",
)
"""The settings that whoever runs the file needs, to read images and cut tiles."""
_MEANINGS = {
    "boxes": "float32 [N, 4]: x1, y1, x2, y2 in the image's pixels, best first. N can be 0.",
    "scores": "float32 [N], from 0 to 1.",
    "labels": "int64 [N]. Label i means class_names[i - 1].",
    "masks": "float32 [N, 1, M, M]: probabilities, to be stretched over each box.",
    "mask_logits": "float32 [N, H, W]: to be stretched over the image. Masks are above 0.",
    "keypoints": "float32 [N, K, 2]: x and y in the image's pixels.",
    "keypoint_logits": "float32 [N, K]: the height of each keypoint's peak.",
    "obb": "float32 [N, 4, 2]: x and y of each rotated box's corners, in the image's pixels.",
    "suppressed": "float32 [N, 2]: how many good boxes rotated NMS removed, and their least score.",
}


def _meaning_of_image(cfg: Config) -> str:
    """Describe the graph's input."""
    channels = raster_channels(cfg.INPUT.CHANNELS)
    what = "One RGB image" if channels == 3 else f"The channels {cfg.INPUT.CHANNELS} of one image"
    if not cfg.INPUT.INTENSITY_RANGE:
        return f"{what} of any size, uint8 [height, width, {channels}]. The graph resizes it."
    return (
        f"{what} of any size, float32 [height, width, {channels}], with its file's own values. "
        "The graph applies `intensity_range`, and resizes it."
    )


def _limits_in_graph(cfg: Config) -> Range:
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


def resizing_graph(cfg: Config) -> "ModelProto":
    """Build the ONNX model that maps `image` to the `resized` image and its padded batch, `pixels`.

    `ratios` are the factors of x and y that lead back to the image's own pixels.
    """
    rule = resizing_rule(cfg)
    limits = _limits_in_graph(cfg)
    levels = _FROM_BYTES
    if limits:
        ranges = list(zip(limits[::2], limits[1::2]))
        levels = Template(_FROM_HIGH_BIT_DEPTH).substitute(
            ranges=len(ranges),
            low=", ".join(f"{low:.9e}" for low, _ in ranges),
            gain=", ".join(f"{256 / (high - low):.9e}" for low, high in ranges),
        )
    if rule.scale:
        sizing = Template(_BY_SCALE).substitute(scale=f"{rule.scale:.17e}")
    elif rule.fixed_size:
        sizing = f"wanted = Constant <value_ints = {list(rule.fixed_size[::-1])}> ()"
    else:
        sizing = Template(_BY_ONE_FACTOR if rule.as_detectron2 else _BY_SHORT_SIDE).substitute(
            least=rule.min_sizes[0], most=rule.max_size
        )
    text = Template(_GRAPH).substitute(
        opset=OPSET,
        channels=raster_channels(cfg.INPUT.CHANNELS),
        multiple=max(cfg.DATALOADER.SIZE_DIVISIBILITY, 1),
        type="float" if limits else "uint8",
        levels=levels,
        sizing=sizing,
        resizing=_ANTIALIASED if rule.antialias else _BILINEAR,
    )
    model = import_extra("onnx", "export").parser.parse_model(text)
    import_extra("onnxscript", "export").optimizer.remove_unused_nodes(model)
    model.metadata_props.add(key="intensity_range", value=json.dumps(limits))
    return model


def outputs_of(found: BoxList, ratios: Tensor) -> Tensors:
    """Convert detections to the file's named outputs, best first, with x and y times `ratios`."""
    boxes = found.convert("xyxy").bbox * torch.cat([ratios, ratios])
    outputs = {
        "boxes": boxes,
        "scores": found.get_field("scores").float(),
        "labels": found.get_field("labels").long(),
    }
    if found.has_field("mask"):
        outputs["masks"] = found.get_field("mask").float()
    if found.has_field("mask_logits"):
        outputs["mask_logits"] = found.get_field("mask_logits")
    if found.has_field("keypoints"):
        points = found.get_field("keypoints")
        outputs["keypoints"] = points.keypoints[..., :2] * ratios
        unknown = torch.zeros_like(points.keypoints[..., 0])
        outputs["keypoint_logits"] = points.extra_fields.get("logits", unknown)
    if found.has_field(ROTATED):
        outputs["obb"] = found.get_field(ROTATED).corners * ratios
    if found.has_field(SUPPRESSED):
        outputs["suppressed"] = found.get_field(SUPPRESSED)
    order = outputs["scores"].argsort(descending=True, stable=True)
    return {name: values.index_select(0, order) for name, values in outputs.items()}


class _OneImage(nn.Module):
    """The module that is traced: it calls the model on the outputs of `resizing_graph`."""

    def __init__(self, model: nn.Module, input_format: InputFormat) -> None:
        super().__init__()
        self.model = model
        self.input_format = input_format

    def forward(self, pixels: Tensor, resized: Tensor, ratios: Tensor) -> Tensors:
        """Detect in one padded image, and return the outputs scaled to the original by `ratios`."""
        size = resized.shape[:2]
        sizes = torch.stack([torch.scalar_tensor(side) for side in size])[None]
        batch = ImageBatch(pixels, sizes, [size], self.input_format)
        return outputs_of(self.model(batch)[0], ratios)


def _obstacle(cfg: Config, model: nn.Module) -> str:
    """Say why the model cannot become an ONNX file, followed by a remedy. Empty if it can."""
    if describe(cfg).classifies:
        return "it is a classifier. Start a detector from it"
    if cfg.TEST.BBOX_AUG.ENABLED:
        return "it uses test-time augmentation. Add TEST.BBOX_AUG.ENABLED False to leave that out"
    if needs_tiles(cfg) and cfg.TEST.TILES == "never":
        return "its graph would take one window, but tiles are off. Add TEST.TILES auto"
    if any(isinstance(module, DFConv2d) for module in model.modules()):
        return "it has deformable convolutions. Train one without MODEL.RESNETS.STAGE_WITH_DCN"
    if (channels := InputFormat.of(cfg.INPUT).channels) != raster_channels(cfg.INPUT.CHANNELS):
        return f"it reads {channels} channels from a data set of your own. Train one on image files"
    return model.export_obstacle() if isinstance(model, Network) else ""


def _refusal(reason: str) -> InputError:
    """Return the error that refuses an export, for a `reason` that ends in a remedy."""
    return InputError(
        f"This model cannot be exported to ONNX: {reason}, or save the weights as .safetensors."
    )


def refuse_obstacles(cfg: Config, model: nn.Module) -> None:
    """Raise an InputError if it is known before tracing that the model cannot be exported."""
    if reason := _obstacle(cfg, model):
        raise _refusal(reason)


def _cause(error: BaseException) -> str:
    """Sum up an exporter's error in a line: where in the model's code it arose, and its reason."""
    while error.__cause__:
        error = error.__cause__
    if "conflicts between user-specified ranges" in str(error):
        return "without INPUT.FIXED_SIZE, its code may not take the image's size for a constant"
    reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0].split(". ")[0]
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = "Python reads a number that depends on the image"
    places = [
        f"{frame.f_code.co_filename}, line {line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("torch", "onnx"))
    ]
    innermost = places[-1] if places else ""
    return innermost + reason.rstrip(".")


@contextmanager
def _silenced() -> Iterator[None]:
    """Discard all logs, warnings and prints. The exporter's whole graphs would bury a refusal."""
    disabled = logging.root.manager.disable
    sink = io.StringIO()
    logging.disable()
    try:
        with redirect_stdout(sink), redirect_stderr(sink), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def _network_graph(cfg: Config, model: nn.Module) -> "ModelProto":
    """Trace everything that follows the resizing into an optimised ONNX model."""
    onnxscript = import_extra("onnxscript", "export")
    from maskrcnn_benchmark.export.translations import TRANSLATIONS

    rule = resizing_rule(cfg)
    form = InputFormat.of(cfg.INPUT)
    sample = np.zeros((*_SAMPLE, form.channels), np.uint8)
    batch = replace(rule, scale=0.0).batch(sample, form, cfg.DATALOADER.SIZE_DIVISIBILITY)
    height, width = batch.image_sizes[0]
    resized = torch.zeros(height, width, form.channels, dtype=torch.uint8)
    inputs = {"pixels": batch.pixels, "resized": resized, "ratios": torch.ones(2)}
    free = torch.export.Dim.DYNAMIC
    shapes = ({1: free, 2: free}, {0: free, 1: free}, None)
    program = torch.onnx.export(
        _OneImage(copy.deepcopy(model), batch.input_format).eval().requires_grad_(False),
        tuple(inputs.values()),
        input_names=list(inputs),
        opset_version=OPSET,
        dynamic_shapes=None if rule.fixed_size else shapes,
        custom_translation_table=TRANSLATIONS,
        optimize=False,
        verbose=False,
    )
    assert program is not None and program.exported_program is not None
    graph = program.model.graph
    # Without a limit, frozen norms are folded into the weights of convolutions of any size.
    onnxscript.optimizer.optimize(program.model, input_size_limit=sys.maxsize)
    names = program.exported_program.call_spec.out_spec.context
    for name, value in zip(names, graph.outputs, strict=True):
        assert value.shape is not None
        value.shape = onnxscript.ir.Shape(["detections", *value.shape[1:]])
        value.name = name
    passes = onnxscript.ir.passes.common
    passes.NameFixPass()(program.model)
    passes.ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def detector_graph(cfg: Config, model: nn.Module) -> "ModelProto":
    """Export the resizing, the network and the metadata as one ONNX model.

    `model` is on the CPU, and stays as it is.
    """
    onnx = import_extra("onnx", "export")
    refuse_obstacles(cfg, model)
    try:
        with _silenced():
            network = _network_graph(cfg, model)
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(f"{_cause(error)}. Change that code") from error
    resizing = onnx.compose.add_prefix(resizing_graph(cfg), "resizing/", rename_inputs=False)
    joints = [(f"resizing/{value.name}", value.name) for value in network.graph.input]
    graph = onnx.compose.merge_graphs(resizing.graph, network.graph, joints, name="detector")
    del graph.value_info[:]  # Runtimes infer the inner shapes for themselves.
    proto = onnx.helper.make_model(
        graph,
        ir_version=resizing.ir_version,
        opset_imports=resizing.opset_import,
        producer_name="maskrcnn_benchmark",
        producer_version=__version__,
    )
    meanings = _MEANINGS | {"image": _meaning_of_image(cfg)}
    for value in (*proto.graph.input, *proto.graph.output):
        value.doc_string = meanings[value.name]
        del value.metadata_props[:]
    onnx.helper.set_model_props(proto, _metadata(cfg, model, proto.graph))
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise _refusal(f"{_cause(error)}. Replace that layer") from error
    return proto


def _metadata(cfg: Config, model: nn.Module, graph: "GraphProto") -> dict[str, str]:
    """Return the file's metadata: the model's info, settings and limits, and the graph's values."""
    outputs = describe(cfg)
    numbers = range(1, (outputs.class_count(cfg) or 0) + 1)
    classes = classes_of_model(model) or Classes(tuple(map(str, numbers)), tuple(numbers))
    info = info_of(model)
    stored = replace(info, classes=classes, data_record=portable_record(info.data_record)).to_dict()
    if not stored["data_record"]:
        del stored["data_record"]
    values = flatten(cfg) | getattr(model, "conventions", {})
    limits = replace(Tiling.of(cfg).for_model(model).limits, growing=())
    settings = {key: values[key] for key in _STORED}
    settings["MODEL.ROI_HEADS.NMS"] = merging_threshold(cfg)
    settings["MODEL.ROI_HEADS.DETECTIONS_PER_IMG"] = values[outputs.limit_key]
    return {key: json.dumps(value) for key, value in stored.items()} | {
        "intensity_range": json.dumps(_limits_in_graph(cfg)),
        "settings": json.dumps(settings),
        "limits": json.dumps(asdict(limits)),
        "box_convention": cfg.MODEL.BOX_CONVENTION,
        "rules": cfg.MODEL.RULES,
        "original_pasting": json.dumps(values[ORIGINAL_PASTING]),
        "inputs": json.dumps({value.name: value.doc_string for value in graph.input}),
        "outputs": json.dumps({value.name: value.doc_string for value in graph.output}),
    }
