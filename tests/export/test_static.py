"""A static file has fixed shapes throughout, and finds what the eager model does."""

import json
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from small_hub import SIDE, save_small
from tiny_exports import FAMILIES, MASK, MODERN, OWN_SIZE, detector, eager, saved

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.export.checking import textured, unmatched
from maskrcnn_benchmark.export.onnx_file import detector_graph
from maskrcnn_benchmark.export.runtime import Session
from maskrcnn_benchmark.export.tracing import outputs_of
from maskrcnn_benchmark.modeling.detector import describe

pytestmark = pytest.mark.slow

CANVAS = Canvas(410, 330)
MODELS = {
    "mask_rcnn": (MASK, MODERN),
    "retinanet": FAMILIES["retinanet"],
}


@cache
def static(family):
    name, settings = MODELS[family]
    cfg, model = detector(name, settings | OWN_SIZE)
    return cfg, model, detector_graph(cfg, model, CANVAS)


def assert_is_static(proto):
    """Every value's shape can be inferred from the graph alone, and no node holds a graph."""
    graph = onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True).graph
    types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
    for name in [value.name for value in graph.input] + [n for x in graph.node for n in x.output]:
        assert types[name].tensor_type.HasField("shape"), name
        assert all(side.HasField("dim_value") for side in types[name].tensor_type.shape.dim), name
    assert not any(entry.HasField("g") for node in graph.node for entry in node.attribute)
    assert not {node.op_type for node in graph.node} & {"NonZero", "NonMaxSuppression", "Unique"}


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("family", MODELS)
def test_an_image_gets_what_it_would_without_the_padding(family, runtime):
    cfg, model, proto = static(family)
    assert_is_static(proto)
    session = Session(proto.SerializeToString(), runtime)
    for size in (235, 410), (330, 235), (235, 235):
        wanted = outputs_of(eager(cfg, model, textured(*size)), torch.ones(2))
        assert len(wanted["scores"]) >= 3
        assert unmatched(session(textured(*size)), wanted, pixel=0.1) == 0


def test_rows_without_a_detection_are_zeros_and_the_padding_is_not_read():
    session = Session(static("mask_rcnn")[2].SerializeToString())
    image = textured(CANVAS.height, CANVAS.width)
    image[:100, :120] = 0
    outputs = session.session.run(None, {"image": image, "size": np.array([100, 120])})
    assert [values.shape for values in outputs] == [(10, 4), (10,), (10,), (10, 1, 28, 28)]
    assert not any(values.any() for values in outputs)


def test_predict_and_test_fit_images_of_any_size(maskrcnn, tmp_path, caplog):
    name, settings = MODELS["retinanet"]
    checkpoint = saved(tmp_path, *detector(name, settings))
    file = tmp_path / "static.onnx"
    code, text = maskrcnn("export", checkpoint, "--output", file, "--static", 130, 100)
    assert code == 0, text
    image = textured(300, 420)
    wanted, found = (Detector.load(model).predict(image, 0) for model in (checkpoint, file))
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.1)

    (folder := tmp_path / "val").mkdir()
    Image.fromarray(textured(600, 200)).save(folder / "tall.png")
    shape = {"label": "007", "points": [[5, 5], [50, 60]], "shape_type": "rectangle"}
    (folder / "tall.json").write_text(json.dumps({"shapes": [shape]}))
    for command in ("predict", file, folder / "tall.png"), ("test", file, "--data", folder):
        caplog.clear()
        code, text = maskrcnn(*command, "--output", tmp_path / command[0])
        text += caplog.text
        assert code == 0 and "takes 130x100 pixels" in text, text
        assert "200x600 at 33x100, where its checkpoint would at 64x192" in text


FITTED = {"MODEL.MASK_ON": True, "MODEL.HEADS.FIT_BOXES": 4.0}


@pytest.mark.parametrize(
    ("name", "size", "heads"),
    [
        ("detr", (SIDE, SIDE), {"MODEL.MASK_ON": True}),
        ("detr", (SIDE, SIDE), FITTED),
        ("detr", None, FITTED),
        ("detr", None, {"MODEL.MASK_ON": True, "MODEL.ROTATED_ON": True}),
        ("rt_detr", (SIDE, SIDE), {}),
        ("rf_detr_seg", (SIDE, SIDE), {}),
    ],
    ids=[
        "detr_with_heads",
        "detr_with_fitted_boxes",
        "detr_with_fitted_boxes_of_any_size",
        "detr_with_heads_of_any_size",
        "rt_detr",
        "rf_detr_seg",
    ],
)
def test_hub_detectors(tmp_path, name, size, heads):
    torch.manual_seed(0)
    loaded = Detector.load(save_small(name, tmp_path), {"DTYPE": "float32"})
    if heads:
        cfg = loaded.cfg.replaced(heads | {"MODEL.HEADS.CHANNELS": 8})
        loaded.model.attach_heads(cfg, describe(cfg))
        predictors = {key: head.predictor for key, head in loaded.model.attached.heads.items()}
        if "obb" in predictors:
            torch.nn.init.normal_(predictors["obb"].codes.weight, std=0.01)
        torch.nn.init.normal_(predictors["mask"].mask_fcn_logits.weight)
        if heads is FITTED:  # A vague mask would move no box.
            torch.nn.init.constant_(predictors["mask"].mask_fcn_logits.bias, 1)
        loaded.model.adopt(loaded.model.conventions)
        loaded = Detector(cfg, loaded.model)
    file = loaded.export(tmp_path / "model.onnx", static=size)
    if size:
        assert_is_static(onnx.load(file))
    image = textured(SIDE, SIDE)
    wanted = loaded.predict(image, 0)
    for runtime in "onnxruntime", "openvino":
        found = Detector.load(file, runtime=runtime).predict(image, 0)
        np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.1)
        assert wanted.masks is None or (found.masks != wanted.masks).mean() < 1e-3
        if "MODEL.ROTATED_ON" in heads:
            np.testing.assert_allclose(found.rotated_boxes, wanted.rotated_boxes, atol=0.1)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (FAMILIES["keypoints_and_masks"][1], "MODEL.KEYPOINT_ON False"),
        ({"MODEL.ROTATED_ON": True}, "MODEL.ROTATED_ON False"),
        ({"INPUT.FIXED_SIZE": (96, 64)}, "Give --static 96 64"),
    ],
)
def test_what_cannot_be_static_is_refused(settings, remedy):
    with pytest.raises(InputError, match=remedy):
        detector_graph(*detector(MASK, settings), CANVAS)
