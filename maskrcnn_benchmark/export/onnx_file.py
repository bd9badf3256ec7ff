"""Put the resizing and the traced network together, as an ONNX model that describes itself."""

import json
import traceback
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.media.channels import raster_channels
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.export.resizing import limits_in_graph, resizing_graph
from maskrcnn_benchmark.export.runtime import CHECKED_IN, needs_tiles
from maskrcnn_benchmark.export.tracing import network_graph
from maskrcnn_benchmark.layers.deformable import DFConv2d
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe, merging_threshold
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.weights.portable import portable_record

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

_VARYING = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
"""The operators that branch, loop, or give a result whose shape follows from the data."""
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
    "size": "int64 [2]: the height and width of the image. The padding is not read.",
}


def _meaning_of_image(cfg: Config, canvas: Canvas | None) -> str:
    """Describe the graph's input."""
    channels = raster_channels(cfg.INPUT.CHANNELS)
    what = "One RGB image" if channels == 3 else f"The channels {cfg.INPUT.CHANNELS} of one image"
    kind = "float32" if cfg.INPUT.INTENSITY_RANGE else "uint8"
    if canvas:
        meaning = (
            f"{what}, {kind} [{canvas.height}, {canvas.width}, {channels}], already resized, and "
            "padded at the bottom and right. Output rows with the label 0 are padding."
        )
    else:
        meaning = f"{what} of any size, {kind} [height, width, {channels}]. The graph resizes it."
    if cfg.INPUT.INTENSITY_RANGE:
        meaning += " It has its file's own values, to which the graph applies `intensity_range`."
    return meaning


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


def refuse_obstacles(cfg: Config, model: nn.Module, canvas: Canvas | None = None) -> None:
    """Raise an InputError if it is known before tracing that the model cannot be exported."""
    if reason := _obstacle(cfg, model):
        raise _refusal(reason)
    if canvas and describe(cfg).keypoints:
        raise InputError(
            "Keypoints are found in a loop over boxes of varying sizes, which a static file cannot "
            "have. Leave out --static, or add MODEL.KEYPOINT_ON False."
        )
    if canvas and describe(cfg).rotated:
        raise InputError(
            "Rotated NMS compares as many pairs of boxes as meet, which a static file cannot do. "
            "Leave out --static, or add MODEL.ROTATED_ON False."
        )
    if canvas and cfg.INPUT.FIXED_SIZE and canvas != tuple(cfg.INPUT.FIXED_SIZE):
        width, height = cfg.INPUT.FIXED_SIZE
        raise InputError(
            f"This model stretches every image to {width}x{height}. Give --static {width} "
            f'{height}, or change its size too, with INPUT.FIXED_SIZE "{tuple(canvas)}".'
        )


def _cause(error: BaseException) -> str:
    """Sum up an exporter's error in a line: where in the model's code it arose, and its reason."""
    while error.__cause__:
        error = error.__cause__
    if "conflicts between user-specified ranges" in str(error):
        return "without INPUT.FIXED_SIZE, its code may not take the image's size for a constant"
    reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0].split(". ")[0]
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        reason = "Python reads a number that depends on the image"
    places = [
        f"{frame.f_code.co_filename}, line {line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("torch", "onnx"))
    ]
    innermost = places[-1] if places else ""
    return innermost + reason.rstrip(".")


def detector_graph(cfg: Config, model: nn.Module, canvas: Canvas | None = None) -> "ModelProto":
    """Export the resizing, the network and the metadata as one ONNX model.

    `model` is on the CPU, and stays as it is. With a `canvas`, the model is a static one.
    """
    onnx = import_extra("onnx", "export")
    refuse_obstacles(cfg, model, canvas)
    try:
        network = network_graph(cfg, model, canvas)
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(f"{_cause(error)}. Change that code") from error
    if canvas and (varying := _VARYING & {node.op_type for node in network.graph.node}):
        raise InputError(
            f"This model's code needs {' and '.join(sorted(varying))}, which a static file cannot "
            "have. Leave out --static, or choose detections with `select` and `finish`."
        )
    resizing = resizing_graph(cfg, canvas)
    resizing = onnx.compose.add_prefix(resizing, "resizing/", rename_inputs=False)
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
    meanings = _MEANINGS | {"image": _meaning_of_image(cfg, canvas)}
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
        "intensity_range": json.dumps(limits_in_graph(cfg)),
        "settings": json.dumps(settings),
        "limits": json.dumps(asdict(limits)),
        CHECKED_IN: json.dumps([]),
        "box_convention": cfg.MODEL.BOX_CONVENTION,
        "rules": cfg.MODEL.RULES,
        "original_pasting": json.dumps(values[ORIGINAL_PASTING]),
        "mask_refinement": json.dumps(cfg.MODEL.ROI_MASK_HEAD.REFINEMENT),
        "inputs": json.dumps({value.name: value.doc_string for value in graph.input}),
        "outputs": json.dumps({value.name: value.doc_string for value in graph.output}),
    }
