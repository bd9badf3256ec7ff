"""Trace a detector into an ONNX model that describes itself."""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.graph import TracedDetector
from maskrcnn_benchmark.export.operators import OPSET, PEAKS, PEAKS_BODY
from maskrcnn_benchmark.export.resizing import Resizer
from maskrcnn_benchmark.layers.deformable import DFConv2d
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.utils.extras import import_extra
from maskrcnn_benchmark.utils.ownership import is_built_in

MIN_SCORE = "min_score"
"""The name of the stored value that detections must score above."""

_SAMPLE = (64, 96, 3)
_MEANINGS = {
    "image": "One RGB image of any size, uint8 [height, width, 3]. The graph resizes it.",
    "boxes": "float32 [N, 4]: x1, y1, x2, y2 in the image's pixels, best first. N can be 0.",
    "scores": "float32 [N], from 0 to 1.",
    "labels": "int64 [N]. Label i means class_names[i - 1].",
    "masks": "float32 [N, 1, M, M]: probabilities, to be stretched over each box.",
    "keypoints": "float32 [N, K, 2]: x and y in the image's pixels.",
    "keypoint_logits": "float32 [N, K]: the height of each keypoint's peak.",
}


def _obstacle(cfg: Config, model: Any) -> str | None:
    if describe(cfg).classifies:
        return "it is a classifier. Start a detector from it"
    if cfg.MODEL.ROI_HEADS.EXTRA:
        return 'it has your own RoI heads. Add MODEL.ROI_HEADS.EXTRA "()" to leave them out'
    extractors = [head.feature_extractor for head in dict(model.roi_heads).values()]
    if cfg.TEST.BBOX_AUG.ENABLED:
        return "it uses test-time augmentation. Add TEST.BBOX_AUG.ENABLED False to leave that out"
    if any(isinstance(module, DFConv2d) for module in model.modules()):
        return "it has deformable convolutions. Train one without MODEL.RESNETS.STAGE_WITH_DCN"
    if cfg.MODEL.RPN_ONLY and not cfg.MODEL.RETINANET_ON:
        return "it only proposes regions. Train one without MODEL.RPN_ONLY"
    if (channels := len(cfg.INPUT.PIXEL_MEAN)) != 3:
        return f"it reads {channels} channels. Train one on RGB images"
    if own := [type(part).__name__ for part in extractors if not is_built_in(part)]:
        return f"its {own[0]} works on BoxLists. Train one with a built-in FEATURE_EXTRACTOR"
    return None


def _refusal(reason: str) -> InputError:
    return InputError(
        f"This model cannot be exported to ONNX: {reason}, or save the weights as .safetensors."
    )


@contextmanager
def _silenced() -> Iterator[None]:
    """When the exporter fails, its C++ prints the whole graph, which buries the reason."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)


def _trace(module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str]) -> Any:
    onnx, file = import_extra("onnx", "export"), io.BytesIO()
    # The tracing exporter is several times quicker than torch.export's, and needs no compiler.
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _silenced():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamic_axes={"image": {0: "height", 1: "width"}},
            dynamo=False,
            autograd_inlining=False,
        )
    return onnx.load_from_string(file.getvalue())


def _sample() -> dict[str, Tensor]:
    return {"image": torch.zeros(_SAMPLE, dtype=torch.uint8)}


def resizing_graph(cfg: Config) -> Any:
    """The first steps of `detector_graph` alone."""
    return _trace(Resizer(augmentation(cfg, False)), _sample(), ["resized"])


def detector_graph(cfg: Config, model: Any) -> Any:
    """An `onnx.ModelProto` of `model`, which is on the CPU and stays as it is."""
    onnx = import_extra("onnx", "export")
    if not is_built_in(model):
        raise _refusal(f"it is a {type(model).__name__}. Train a GeneralizedRCNN")
    if reason := _obstacle(cfg, model):
        raise _refusal(reason)
    resizer = Resizer(augmentation(cfg, False))
    detector = TracedDetector(model, resizer, cfg.DATALOADER.SIZE_DIVISIBILITY)
    min_score = torch.tensor(float(detector.rules.min_score))
    try:
        proto = _trace(detector, _sample() | {MIN_SCORE: min_score}, detector.outputs)
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(f"{str(error).splitlines()[0].rstrip('. ')}. Replace that layer") from error
    del proto.graph.input[1]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(min_score.numpy(), MIN_SCORE))
    _scan_for_peaks(onnx, proto)
    _describe(onnx, proto, model)
    onnx.checker.check_model(proto)
    return proto


def _scan_for_peaks(onnx: Any, proto: Any) -> None:
    """Each box's heat maps get a size of their own, which takes a loop."""
    for node in proto.graph.node:
        if node.op_type == PEAKS:
            node.op_type, node.domain = "Scan", ""
            attributes = {"body": onnx.parser.parse_graph(PEAKS_BODY), "num_scan_inputs": 2}
            node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in attributes.items())
    del proto.opset_import[:]
    proto.opset_import.append(onnx.helper.make_opsetid("", OPSET))


def _describe(onnx: Any, proto: Any, model: Any) -> None:
    graph, heads = proto.graph, model.roi_heads
    side = heads["mask"].resolution if "mask" in heads else 0
    points = heads["keypoint"].count if "keypoint" in heads else 0
    shapes = {
        "boxes": [4],
        "masks": [1, side, side],
        "keypoints": [points, 2],
        "keypoint_logits": [points],
    }
    for value in graph.output:
        shape = ["detections", *shapes.get(value.name, [])]
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
    for value in (*graph.input, *graph.output):
        value.doc_string = _MEANINGS[value.name]
    numbers = list(range(1, model.class_count + 1))
    metadata = {
        "class_names": json.dumps(model.class_names or list(map(str, numbers))),
        "class_ids": json.dumps(model.class_ids or numbers),
        "box_convention": model.conventions["MODEL.BOX_CONVENTION"],
        "inputs": json.dumps({value.name: value.doc_string for value in graph.input}),
        "outputs": json.dumps({value.name: value.doc_string for value in graph.output}),
    }
    onnx.helper.set_model_props(proto, metadata)
    proto.producer_name, proto.producer_version = "maskrcnn_benchmark", __version__
