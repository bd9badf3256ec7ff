"""Trace a detector's own call into an ONNX model, which takes the outputs of `resizing_graph`."""

import copy
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import padded
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.export.extent import ignoring_padding
from maskrcnn_benchmark.export.resizing import OPSET, resizing_rule
from maskrcnn_benchmark.export.runtime import Tensors
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import ROTATED, SUPPRESSED
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.symbols import fixing_shapes

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxscript.ir import Model

_SAMPLE = (720, 480)
"""The width and height of the image that the model is traced on, before it is resized."""
_LEAST_SIDE = 384
"""A smaller sample is enlarged. A trace would take a map of one cell to have one at any size."""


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
    keys = outputs["scores"].masked_fill(outputs["labels"] == 0, -1)  # Padding comes last.
    order = keys.argsort(descending=True, stable=True)
    return {name: values.index_select(0, order) for name, values in outputs.items()}


class _Traced(nn.Module):
    """The base of the modules that are traced, which call the model on one image."""

    def __init__(self, cfg: Config, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.input_format = InputFormat.of(cfg.INPUT)
        self.multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
        self.requires_grad_(False)


class _AnySize(_Traced):
    def forward(self, blocks: Tensor, resized: Tensor, ratios: Tensor) -> Tensors:
        """Detect in one padded image, and return the outputs scaled to the original by `ratios`.

        The `blocks` tell the trace that the sides are multiples, which makes all sizes simple.
        """
        rows, multiple, columns, _, channels = blocks.shape
        pixels = blocks.view(1, rows * multiple, columns * multiple, channels)
        size = resized.shape[:2]
        sizes = torch.stack([torch.scalar_tensor(side) for side in size])[None]
        batch = ImageBatch(pixels, sizes, [size], self.input_format)
        return outputs_of(self.model(batch)[0], ratios)


class _OneSize(_Traced):
    def forward(self, pixels: Tensor, sizes: Tensor) -> Tensors:
        """Detect in one padded image. The rows after the detections are all zeros."""
        batch = ImageBatch(pixels, sizes, [pixels.shape[1:3]], self.input_format)
        with ignoring_padding(self.model, batch, self.multiple):
            outputs = outputs_of(self.model(batch)[0], torch.ones(2))
        is_found = outputs["labels"] > 0
        return {
            name: torch.where(is_found.view(-1, *[1] * (values.dim() - 1)), values, 0)
            for name, values in outputs.items()
        }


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


def _sample_inputs(cfg: Config, canvas: Canvas | None) -> Tensors:
    """The inputs that the model is traced on. Only their shapes count."""
    channels = InputFormat.of(cfg.INPUT).channels
    multiple = max(cfg.DATALOADER.SIZE_DIVISIBILITY, 1)
    if canvas:
        width, height = padded(canvas, multiple)
        pixels = torch.zeros(1, height, width, channels, dtype=torch.uint8)
        return {"pixels": pixels, "sizes": torch.tensor([canvas[::-1]]).float()}
    rule = resizing_rule(cfg)
    width, height = replace(rule, scale=0.0).sizes(_SAMPLE)[0]
    if height < _LEAST_SIDE and not rule.fixed_size:
        width, height = _SAMPLE
    columns, rows = (side // multiple for side in padded((width, height), multiple))
    return {
        "blocks": torch.zeros(rows, multiple, columns, multiple, channels, dtype=torch.uint8),
        "resized": torch.zeros(height, width, channels, dtype=torch.uint8),
        "ratios": torch.ones(2),
    }


def _optimise(model: "Model") -> None:
    """Fold constants and norms into the weights. Runtimes do the other rewriting as they load."""
    onnxscript = import_extra("onnxscript", "export")
    from onnxscript.rewriter.rules import common as rules

    passes = onnxscript.ir.passes.common
    passes.InlinePass()(model)
    # Without a limit, frozen norms are folded into the weights of convolutions of any size.
    onnxscript.optimizer.fold_constants(
        model, onnx_shape_inference=True, input_size_limit=sys.maxsize
    )
    onnxscript.ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        onnxscript.rewriter.RewritePass([rules.fuse_batchnorm_into_conv_rule]),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.ClearMetadataAndDocStringPass(),
    )(model)


@_silenced()
def network_graph(cfg: Config, model: nn.Module, canvas: Canvas | None) -> "ModelProto":
    """Trace everything that follows the resizing. With a `canvas`, every shape is fixed."""
    onnxscript = import_extra("onnxscript", "export")
    from maskrcnn_benchmark.export.lowering import decomposing_by_operator
    from maskrcnn_benchmark.export.static_translations import STATIC_TRANSLATIONS
    from maskrcnn_benchmark.export.translations import TRANSLATIONS

    inputs = _sample_inputs(cfg, canvas)
    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 2: free}, {0: free, 1: free}, None)
    traced = _OneSize if canvas else _AnySize
    with torch.no_grad(), decomposing_by_operator(), fixing_shapes() if canvas else nullcontext():
        program = torch.onnx.export(
            traced(cfg, model).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            opset_version=OPSET,
            dynamic_shapes=None if canvas or cfg.INPUT.FIXED_SIZE else shapes,
            custom_translation_table=STATIC_TRANSLATIONS if canvas else TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
    assert program is not None and program.exported_program is not None
    _optimise(program.model)
    names = program.exported_program.call_spec.out_spec.context
    for name, value in zip(names, program.model.graph.outputs, strict=True):
        assert value.shape is not None
        if not canvas:
            value.shape = onnxscript.ir.Shape(["detections", *value.shape[1:]])
        value.name = name
    onnxscript.ir.passes.common.NameFixPass()(program.model)
    return program.model_proto
