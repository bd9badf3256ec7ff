"""A file gives one answer in onnxruntime and in OpenVINO, and runs only where it was asked to."""

import copy
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from commands import python
from PIL import Image
from tiny import tiny_config
from tiny_exports import FAMILIES, MASK, detector, exported, saved
from torch import nn

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.errors import ExportError, InputError
from maskrcnn_benchmark.export import engines, writing
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.export.engines import import_onnxruntime, open_model
from maskrcnn_benchmark.export.lowering import decomposing_by_operator
from maskrcnn_benchmark.export.onnx_file import detector_graph
from maskrcnn_benchmark.export.resizing import resizing_graph
from maskrcnn_benchmark.export.runtime import ExportedModel, Session
from maskrcnn_benchmark.export.static_translations import STATIC_TRANSLATIONS
from maskrcnn_benchmark.export.translations import TRANSLATIONS
from maskrcnn_benchmark.layers.native import random_boxes
from maskrcnn_benchmark.layers.nms import batched_nms
from maskrcnn_benchmark.layers.pyramid_pooling import pool

pytestmark = pytest.mark.slow

RUNTIMES = "onnxruntime", "openvino"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"INPUT.ANTIALIAS": False},
        {"INPUT.FIXED_SIZE": (80, 48)},
        {"INPUT.TILE_SCALE": 0.347},
        {"MODEL.RULES": "detectron2"},
    ],
    ids=str,
)
def test_images_are_resized_as_test_images_are(settings):
    cfg = tiny_config(MASK, {"INPUT.MAX_SIZE_TEST": 100} | settings)
    first, second = (Session(resizing_graph(cfg).SerializeToString(), name) for name in RUNTIMES)
    rng = np.random.default_rng(0)
    sizes = [(64, 64), (1, 1), (1, 900), (700, 2), (25, 200), (27, 200), (96, 144), (30, 300)]
    for height, width in [*sizes, *rng.integers(1, 400, (40, 2)).tolist()]:
        image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        view = augmentation(cfg, False).draw((width, height), rng)
        wanted = np.zeros((*view.shape, 3), np.uint8)
        view.render(image, wanted)
        found = first(image)["resized"].numpy()
        assert (found != second(image)["resized"].numpy()).mean() < 1e-3
        if view.as_detectron2 and found.shape != wanted.shape:
            # The short side ends on exactly a half, which detectron2's floats round either way.
            assert 100 * min(height, width) / max(height, width) == min(found.shape[:2]) - 0.5
            continue
        np.testing.assert_allclose(found.astype(int), wanted, rtol=0, atol=1)
        # Releases of Pillow differ in which side they begin with, if the height shrinks far more.
        if height - view.shape[0] <= max(2 * (width - view.size[0]), 0):
            assert (found != wanted).mean() < 1e-3


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_alike_everywhere(function, *inputs, table=TRANSLATIONS):
    with decomposing_by_operator():
        program = torch.onnx.export(
            Calling(function).eval(),
            inputs,
            opset_version=18,
            custom_translation_table=table,
            optimize=False,
            verbose=False,
        )
    for runtime in RUNTIMES:
        opened = open_model(program.model_proto.SerializeToString(), runtime)
        arrays = dict(zip(opened.inputs, (one.numpy() for one in inputs), strict=True))
        for found, wanted in zip(opened.engine.run(None, arrays), function(*inputs), strict=True):
            torch.testing.assert_close(torch.from_numpy(found), wanted, rtol=0, atol=1e-5)


def test_ties_and_antialiasing_are_alike():
    def function(scores, maps):
        sizes = (7, 9), (30, 25)
        modes = "bilinear", "bicubic"
        resized = [F.interpolate(maps, s, mode=m, antialias=True) for s in sizes for m in modes]
        return scores.argsort(descending=True, stable=True), *resized

    torch.manual_seed(0)
    assert_alike_everywhere(function, torch.randint(5, (900,)).float(), torch.rand(1, 2, 20, 20))


@pytest.mark.parametrize("table", [TRANSLATIONS, STATIC_TRANSLATIONS], ids=["default", "static"])
def test_nms_and_pooling_are_alike_at_their_edges(table):
    """One pair's IoU is just the threshold, two boxes have no area, and there are three blocks."""

    def function(boxes, valid, labels, fine, coarse):
        kept = [batched_nms(boxes, valid, labels, 0.5, 0.0, limit) for limit in (20, 1200)]
        planes = labels[0, :20]
        return *kept, pool([fine, coarse], boxes[0, :20], planes, (0.25, 0.125), (3, 3), 0, True)

    generator = torch.Generator().manual_seed(0)
    boxes = random_boxes(generator, 1, 1200)
    boxes[0, :4] = torch.tensor([[0, 0, 8, 4], [0, 0, 4, 4], [9, 9, 9, 9], [9, 9, 9, 9]])
    valid = torch.rand(1, 1200, generator=generator) < 0.9
    labels = torch.randint(2, (1, 1200), generator=generator)
    valid[0, :4] = True
    labels[0, :4] = 0
    maps = [torch.rand(1, 4, side, side, generator=generator) for side in (64, 32)]
    assert_alike_everywhere(function, boxes, valid, labels, *maps, table=table)


def test_writes_in_place_keep_their_effect():
    def into_a_view(x):
        y = x * 2
        y[:, 1].add_(1)
        return (y,)

    def seen_by_an_earlier_view(x):
        y = x * 2
        row = y[0]
        return y.relu_(), row + 1

    def of_another_type(x):
        return ((x * 2).mul_(x > 0).add_(x.double()),)

    for function in into_a_view, seen_by_an_earlier_view, of_another_type:
        assert_alike_everywhere(function, torch.linspace(-1, 1, 6).view(2, 3))


def test_no_detections_have_the_same_shapes():
    heads = {"MODEL.MASK_ON": True, "MODEL.KEYPOINT_ON": True, "MODEL.RETINANET.INFERENCE_TH": 0.9}
    heads |= {"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": 3, "MODEL.ROI_MASK_HEAD.REFINEMENT": 2}
    heads["MODEL.HEADS.FIT_BOXES"] = 4.0
    name, settings = FAMILIES["retinanet"]
    content = detector_graph(*detector(name, settings | heads)).SerializeToString()
    for runtime in RUNTIMES:
        found = Session(content, runtime)(np.zeros((40, 50, 3), np.uint8))
        assert {name: tuple(values.shape) for name, values in found.items()} == {
            "boxes": (0, 4),
            "scores": (0,),
            "labels": (0,),
            "masks": (0, 1, 56, 56),
            "keypoints": (0, 3, 2),
            "keypoint_logits": (0, 3),
        }


@pytest.mark.parametrize("threads", [1, 2])
def test_a_layers_error_in_openvino_is_raised(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        paired (float[N] values) => (float[M, 2] pairs) {
            shape = Constant <value_ints = [-1, 2]> ()
            rows = Reshape (values, shape)
            pairs = Abs (rows)
        }
    """)
    engine = open_model(model.SerializeToString(), "openvino").engine
    with pytest.raises(RuntimeError, match="Reshape"):
        engine.run(None, {"values": np.ones(3, np.float32)})
    assert engine.run(None, {"values": -np.ones(2, np.float32)})[0].tolist() == [[1, 1]]


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    program = (
        "import sys; from maskrcnn_benchmark.export.engines import import_openvino;"
        "import_openvino(); assert not [name for name in sys.modules if 'openvino_tele' in name]"
    )
    environment = os.environ | {"HOME": str(tmp_path), "OPENVINO_TELEMETRY_OPTOUT": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not (tmp_path / "intel").exists()


@pytest.fixture
def file(tmp_path):
    onnx.save(exported("retinanet")[2], tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_predict_runs_a_file_in_openvino(maskrcnn, file, tmp_path, monkeypatch, caplog):
    image = textured(400, 500)
    wanted = Detector.load(file, runtime="onnxruntime:cpu").predict(image, 0)
    monkeypatch.setattr(engines, "_open_in_onnxruntime", None)
    found = Detector.load(file, runtime="openvino").predict(image, 0)
    assert len(wanted) > 3
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.01)
    Image.fromarray(image).save(tmp_path / "a.png")
    flags = "--output", tmp_path / "found", "--runtime", "openvino"
    code, text = maskrcnn("predict", file, tmp_path / "a.png", *flags)
    assert code == 0 and "was not checked in openvino" in caplog.text, text


@pytest.mark.parametrize(
    ("runtime", "cause"),
    [
        ("onnxruntime:Absent", "not available here. Give .*onnxruntime:CPU"),
        ("onnxruntime:Azure", "not available here"),
        ("cuda", "Give onnxruntime, onnxruntime:PROVIDER"),
    ],
)
def test_a_runtime_that_is_missing_is_refused(file, runtime, cause):
    with pytest.raises(InputError, match=cause):
        Detector.load(file, runtime=runtime)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_refused(file, monkeypatch):
    runtime = import_onnxruntime()
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["QNNExecutionProvider"])
    with pytest.raises(InputError, match="could not start it"):
        Detector.load(file, runtime="onnxruntime:qnn")


def test_a_runtime_is_refused_for_a_checkpoint(maskrcnn, tmp_path):
    checkpoint = saved(tmp_path, *detector())
    with pytest.raises(InputError, match="runs ONNX files"):
        Detector.load(checkpoint, runtime="openvino")
    code, text = maskrcnn("test", checkpoint, "--runtime", "openvino")
    assert code == 2 and "runs ONNX files" in text


def test_a_file_of_an_earlier_release_runs_only_in_onnxruntime():
    proto = copy.deepcopy(exported("retinanet")[2])
    entries = {e.key: e.value for e in proto.metadata_props if e.key != "checked_in"}
    onnx.helper.set_model_props(proto, entries)
    assert ExportedModel(proto.SerializeToString()).tasks == ("bbox",)
    with pytest.raises(InputError, match="earlier release.*Export it again"):
        ExportedModel(proto.SerializeToString(), "openvino")


def test_a_file_that_differs_in_openvino_is_not_written(tmp_path, monkeypatch):
    cfg, model, proto = exported("retinanet")
    right = engines._OpenVino.run
    monkeypatch.setattr(engines._OpenVino, "run", lambda *given: [a * 2 for a in right(*given)])
    monkeypatch.setattr(writing, "detector_graph", lambda *_: copy.deepcopy(proto))
    loaded = Detector.load(saved(tmp_path, cfg, model))
    with pytest.raises(ExportError, match="openvino has .* add --runtime onnxruntime"):
        loaded.export(tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()
    written = loaded.export(tmp_path / "a.onnx", runtime="onnxruntime")
    assert Session(written).metadata["checked_in"] == '["onnxruntime"]'


OUT_OF_ORDER = """
import ctypes, gc
from onnx import TensorProto, helper
from maskrcnn_benchmark.export.engines import _OpenVino

def signal_stack():
    stack = (ctypes.c_size_t * 3)()
    ctypes.CDLL(None).sigaltstack(None, stack)
    return stack[0]

x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
content = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
first = _OpenVino(content, "CPU")
stack = signal_stack()
second = _OpenVino(content, "CPU")
assert signal_stack() == stack
del first, second
gc.collect()
assert signal_stack() == stack
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's stack for signal handlers")
def test_openvino_models_never_exchange_the_stack_for_signals():
    pytest.importorskip("openvino")
    python("-c", OUT_OF_ORDER)
