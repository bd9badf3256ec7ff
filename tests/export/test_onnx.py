"""Exported models compute what eager ones do, on images that the export never saw."""

import copy
import json
from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.numpy_helper import from_array, to_array
from PIL import Image
from tiny import tiny_config
from tiny_exports import FAMILIES, MASK, NAMES, detector, eager, exported, saved
from torch import nn
from torchvision.ops import box_iou

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import default_config
from maskrcnn_benchmark.engine import int8
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.errors import ExportError, InputError
from maskrcnn_benchmark.export import checking, writing
from maskrcnn_benchmark.export.batching import batched
from maskrcnn_benchmark.export.checking import check, check_batch, textured, unmatched
from maskrcnn_benchmark.export.checksum import with_checksum
from maskrcnn_benchmark.export.onnx_file import detector_graph
from maskrcnn_benchmark.export.quantising import Quantiser
from maskrcnn_benchmark.export.resizing import resizing_graph
from maskrcnn_benchmark.export.runtime import ExportedModel, Session
from maskrcnn_benchmark.export.tracing import outputs_of
from maskrcnn_benchmark.modeling.detector import GeneralizedRCNN
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.storage import read_checkpoint

pytestmark = pytest.mark.slow


class Halving(GeneralizedRCNN):
    def forward(self, images, targets=None):
        found = super().forward(images, targets)
        for boxes in found:
            boxes.add_field("scores", boxes.get_field("scores") / 2)
        return found


class Plain(nn.Module):
    """A detector of no family: each cell that is bright enough is a box."""

    def __init__(self, cfg):
        super().__init__()
        self.cells, self.threshold = nn.Conv2d(3, 4, 32, 32), cfg.MODEL.ROI_HEADS.SCORE_THRESH
        nn.init.zeros_(self.cells.bias)

    def values(self, images):
        return self.cells(images.tensors)[0].flatten(1).t()

    def forward(self, images, targets=None):
        values, (height, width) = self.values(images), images.image_sizes[0]
        boxes = BoxList(values.abs().cumsum(1) * 20, (width, height))
        boxes.add_field("scores", values.abs().mean(1).tanh() / 2)
        boxes.add_field("labels", values.argmax(1) + 1)
        return [boxes[boxes.get_field("scores") > self.threshold]]


@pytest.fixture(autouse=True)
def _own_families(monkeypatch):
    for family in Halving, Plain:
        monkeypatch.setitem(META_ARCHITECTURES, family.__name__, family)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_detection_is_the_eager_models(family, runtime):
    cfg, model, proto = exported(family)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 18)]
    assert b'.py", line' not in proto.SerializeToString()
    session = Session(proto.SerializeToString(), runtime)
    for size in (235, 301), (420, 235), (235, 235):
        found = session(textured(*size))
        wanted = outputs_of(eager(cfg, model, textured(*size)), torch.ones(2))
        assert found.keys() == wanted.keys() and (found["scores"].diff() <= 0).all()
        keys = [torch.cat([o["boxes"], o["labels"][:, None]], 1) for o in (found, wanted)]
        order = (keys[0][:, None] - keys[1]).abs().sum(2).argmin(1)
        assert len(order) >= 3 and sorted(order.tolist()) == list(range(len(keys[1])))
        for name, values in wanted.items():
            tolerance = 0.01 if name in ("boxes", "keypoints") else 1e-3  # pixels, or scores
            torch.testing.assert_close(found[name], values[order], rtol=0, atol=tolerance)
    for size in (40, 50), (1, 1), (1, 3000):
        blank = session(np.zeros((*size, 3), np.uint8))
        count = len(blank["scores"]) if family == "fcos_vit" else 0  # It sees its own positions.
        assert {k: v.shape for k, v in blank.items()} == {
            k: (count, *v.shape[1:]) for k, v in wanted.items()
        }


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_has_the_rows_of_its_images(family):
    proto = exported(family)[2]
    onnx.checker.check_model(batch := batched(proto), full_check=True)
    images = [textured(50, 70), np.zeros((20, 20, 3), np.uint8), textured(64, 60)]
    padded = np.full((3, 64, 80, 3), 200, np.uint8)
    for place, image in zip(padded, images):
        place[: len(image), : image.shape[1]] = image
    session, sizes = Session(batch.SerializeToString()), np.array([x.shape[:2] for x in images])
    found = dict(zip(session.names, session.session.run(None, {"images": padded, "sizes": sizes})))
    wanted = list(map(Session(proto.SerializeToString()), images))
    counts = [len(rows["scores"]) for rows in wanted]
    assert counts[0] and counts[2]
    assert found.pop("image_indices").tolist() == np.repeat(range(3), counts).tolist()
    assert list(found) == list(wanted[0])
    for name, values in found.items():
        np.testing.assert_array_equal(values, torch.cat([rows[name] for rows in wanted]))


def test_the_check_notices_a_batch_that_reads_its_padding(monkeypatch):
    def careless(single):
        proto = batched(single)
        (loop,) = (node for node in proto.graph.node if node.op_type == "Loop")
        cut = next(node for node in loop.attribute[0].g.node if node.op_type == "Slice")
        cut.op_type, cut.input[:] = "Identity", cut.input[:1]
        return proto

    monkeypatch.setattr(checking, "batched", careless)
    cfg, _, proto = exported("plain")
    with pytest.raises(ExportError, match="differ from those of single images"):
        check_batch(cfg, proto)


@cache
def quantiser(family):
    return Quantiser(exported(family)[2], [textured(235, 240 + 10 * n) for n in range(3)])


def operators_that_run(proto, folder):
    """Those of the graph that onnxruntime makes of a file, within its loop if it has one."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    graph = onnx.load(folder / "run.onnx").graph
    graph = next((n.attribute[0].g for n in graph.node if n.op_type == "Loop"), graph)
    return Counter(node.op_type for node in graph.node)


@pytest.mark.parametrize("form", [copy.copy, batched])
def test_int8_layers_run_on_integers_from_the_stem_to_the_heads(form, tmp_path):
    proto = quantiser("retinanet")(0)
    assert {node.domain for node in proto.graph.node} == {""}
    weights = [to_array(v) for v in proto.graph.initializer if v.data_type == v.INT8]
    assert max(np.abs(values.astype(int)).max() for values in weights) == 64
    convs = sum(node.op_type == "Conv" for node in exported("retinanet")[2].graph.node)
    counts, last = operators_that_run(form(proto), tmp_path), 2 * 5  # two heads on five levels
    assert (counts["QLinearConv"], counts["Conv"]) == (convs - last, last)
    assert counts["QLinearAdd"] == 8 + 2  # the residual blocks, and the pyramid's sums
    assert counts["DequantizeLinear"] == last + 1  # P7 reads a ReLU of P6, which the heads read too
    assert counts["QuantizeLinear"] == 1 + 1


@pytest.mark.parametrize("family", ["keypoints_and_masks", "subclass_gn", "fcos_vit"])
def test_int8_works_for_each_family(family):
    protos = exported(family)[2], quantiser(family)(0)
    onnx.checker.check_model(protos[1], full_check=True)
    sessions = [Session(proto.SerializeToString()) for proto in protos]
    wanted, found = (session(textured(235, 255)) for session in sessions)
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in wanted.items()}
    # Untrained scores nearly tie, so a few boxes give way to others.
    assert (box_iou(wanted["boxes"], found["boxes"]).amax(1) > 0.5).float().mean() > 0.5
    # That moves the scores of any one image by chance, so each rank's error is a mean over four.
    images = [textured(235, height) for height in (240, 245, 250, 255)]
    exact, rounded = (torch.stack([run(image)["scores"] for image in images]) for run in sessions)
    assert (exact - rounded).abs().mean(0).max() < 0.05


_GROUP_NORM_ON_A_BLANK = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="Group norm turns the least difference between constant channels into a whole signal.",
)


@pytest.mark.parametrize(
    "family",
    ["keypoints_and_masks", pytest.param("subclass_gn", marks=_GROUP_NORM_ON_A_BLANK), "fcos_vit"],
)
def test_int8_finds_as_much_as_float32_on_a_blank_image(family):
    protos = exported(family)[2], quantiser(family)(0)
    blank = np.zeros((9, 9, 3), np.uint8)
    wanted, found = (Session(proto.SerializeToString())(blank) for proto in protos)
    assert len(found["scores"]) == len(wanted["scores"])


def test_a_trained_model_keeps_its_detections_in_int8(maskrcnn, trained_demo, tmp_path):
    folder, _ = trained_demo
    output = tmp_path / "int8.onnx"
    flags = ["--output", output, "--int8", "--batch", "--max-ap-loss", 0.03]
    code, text = maskrcnn("export", folder, *flags)
    assert code == 0, text
    original = Detector.load(folder)
    quantised = Detector.load(output)
    assert quantised.thresholds == original.thresholds != {}
    images = sorted(folder.glob("shapes/val/*.png"))
    overlaps = []
    for wanted, found in zip(original.predict(images), quantised.predict(images), strict=True):
        assert len(found) == len(wanted) == 2
        np.testing.assert_allclose(found.scores, wanted.scores, atol=0.05)
        pairs = box_iou(torch.as_tensor(wanted.boxes), torch.as_tensor(found.boxes))
        overlaps += pairs.amax(1).tolist()
    assert len(overlaps) == 60
    assert np.median(overlaps) > 0.95 and min(overlaps) > 0.5


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A checkpoint whose run had data in `data`, with the model's own detections as the truth."""
    cfg, model, proto = exported("retinanet")
    monkeypatch.setattr(writing, "detector_graph", lambda *_: proto)
    monkeypatch.setattr(writing, "check", lambda *_: [])
    for split, width in ("train", 250), ("val", 260):
        (folder := tmp_path / "data" / split).mkdir(parents=True)
        Image.fromarray(image := textured(235, width)).save(folder / "a.png")
        found = eager(cfg, model, image)
        shapes = [
            {"label": NAMES[n - 1], "points": box.view(2, 2).tolist(), "shape_type": "rectangle"}
            for box, n in zip(found.bbox, found.get_field("labels"))
        ]
        (folder / "a.json").write_text(json.dumps({"shapes": shapes}))
    cfg = cfg.clone()
    cfg.defrost()
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ([str(tmp_path / "data" / s)] for s in ("train", "val"))
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).save("model")
    return tmp_path / "model.pth"


def test_an_int8_batch_file_scores_what_its_export_said(maskrcnn, run, tmp_path):
    flags = "--output", (output := tmp_path / "a.onnx"), "--int8", "--batch", "--max-ap-loss", 0.5
    (tmp_path / "data").rename(moved := tmp_path / "moved")
    code, text = maskrcnn("export", run, *flags)
    assert code == 2 and "--data" in text and not output.exists()
    code, text = maskrcnn("export", run, *flags, "--data", moved)
    assert code == 0 and "Calibrating on 1 " in text and "images of mixed sizes" in text, text
    loaded = Detector.load(output)
    assert loaded.class_names == list(NAMES)
    facts = json.loads(loaded.model.session.metadata["int8"])
    before, after = facts["float32_AP"]["val bbox"], loaded.evaluate(moved)["val"]["bbox"]["AP"]
    assert before > 0.9 and facts["AP"] == {"val bbox": after}
    assert f"val bbox AP: float32 {before:.4f}, int8 {after:.4f}" in text
    counts = [len(one.predict(textured(235, 260), 0)) for one in (loaded, Detector.load(run))]
    assert counts[0] == pytest.approx(counts[1], rel=0.2)


def test_fewer_layers_are_tried_before_a_loss_is_refused(run, tmp_path, monkeypatch):
    """Any task counts. The first AP is the float32 file's."""
    given = iter([0.5, 0.4, 0.47, 0.4895, 0.48, 0.5, 0.4, 0.495])
    monkeypatch.setattr(int8, "_scorer", lambda *_: lambda _: {"a": 0.5, "b": next(given)})
    monkeypatch.setattr(int8, "Quantiser", lambda *_: quantiser("retinanet"))
    loaded, output = Detector.load(run), tmp_path / "a.onnx"
    with pytest.raises(ExportError, match="loses 0.0105 of b AP.*loss 0.011. .* was not written"):
        loaded.export(output, int8=True)
    assert not output.exists()
    proto = onnx.load(loaded.export(output, int8=True))
    layers = json.loads(Session(str(output)).metadata["int8"])["layers"]
    rounded = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    convolutions = [node for node in proto.graph.node if node.op_type == "Conv"]
    assert layers == sum(node.input[1] in rounded for node in convolutions)
    # onnxruntime itself quantises a float layer that lies between two integer ones.
    assert layers <= operators_that_run(proto, tmp_path)["QLinearConv"] < layers + 5
    assert layers == len(quantiser("retinanet").layers) - 5


def test_a_file_is_called_as_the_eager_model_is():
    cfg, model, proto = exported("keypoints_and_masks")
    loaded = ExportedModel(proto.SerializeToString())
    assert loaded.classes == Classes(tuple(NAMES), (3, 5, 8, 13))
    assert loaded.pixels is Pixels.CONTINUOUS and loaded.tasks == ("bbox", "segm", "keypoints")
    image, pixels = textured(235, 301), torch.full((1, 256, 320, 3), 255, dtype=torch.uint8)
    pixels[0, :235, :301] = torch.from_numpy(image)
    sizes = [(235, 301)]
    (found,) = loaded(ImageBatch(pixels, torch.tensor(sizes), sizes, InputFormat.of(cfg.INPUT)))
    wanted = eager(cfg, model, image)
    assert (type(found), found.size, len(found)) == (type(wanted), (301, 235), 10)
    assert unmatched(*(outputs_of(boxes, torch.ones(2)) for boxes in (found, wanted)), 1) == 0


def test_the_evaluator_takes_a_file_with_the_default_config(tmp_path):
    """The truth is what the eager model finds, so other sizes or classes would score less."""
    cfg, model, proto = exported("keypoints_and_masks")
    Image.fromarray(image := textured(235, 311)).save(tmp_path / "1.png")
    found = eager(cfg, model, image).convert("xywh")
    objects = zip(found.bbox.tolist(), found.get_field("labels").tolist(), strict=True)
    truth = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "categories": [{"id": 9 - n, "name": name} for n, name in enumerate(NAMES, 1)],
        "annotations": [{"image_id": 1, "category_id": 9 - n, "bbox": box} for box, n in objects],
    }
    (tmp_path / "val.json").write_text(json.dumps(truth))
    cfg, file = default_config(), ExportedModel(proto.SerializeToString())
    cfg.merge_from_list(["DATASETS.TEST", (str(tmp_path / "val.json"),), "OUTPUT_DIR", ""])
    evaluator = build_evaluator(cfg, file, torch.device("cpu"), False)
    scores = {task: metrics["AP"] for task, metrics in evaluator(file)["val"].items()}
    assert scores == pytest.approx({"bbox": 1, "segm": -1, "keypoints": -1})
    assert next(iter(evaluator.sets[0].loader))[0].pixels.shape == (1, 235, 311, 3)


def test_a_file_that_is_no_export_is_named(tmp_path):
    (tmp_path / "damaged.onnx").write_bytes(exported("plain")[2].SerializeToString()[:500])
    onnx.save(resizing_graph(tiny_config()), tmp_path / "foreign.onnx")
    causes = {"absent": "is not a file", "damaged": "cannot be loaded", "foreign": "does not map"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.onnx {cause}"):
            ExportedModel(tmp_path / f"{name}.onnx")


def test_frozen_norms_are_folded_into_the_weights():
    graph = exported("keypoints_and_masks")[2].graph
    stored = {value.name for value in graph.initializer}
    convs = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convs) > 20 and all(set(node.input[1:]) <= stored for node in convs)


def test_the_command_writes_a_file_that_describes_itself(maskrcnn, tmp_path):
    cfg, model = detector(MASK, {"MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS": True, "DTYPE": "auto"})
    model.adopt({"INPUT.TO_BGR255": False, "INPUT.PIXEL_STD": [0.4, 0.5, 0.6]})
    weights, output = tmp_path / "new/a.safetensors", tmp_path / "newer/a.onnx"
    lowest = [0.1, 0.2, 0.3, 0.4]
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).save("model", thresholds=lowest)
    assert maskrcnn("export", tmp_path / "model.pth", "--output", weights)[0] == 0
    assert read_checkpoint(weights)["config"]["DTYPE"] == "auto"
    Image.fromarray(textured(90, 70)).save(tmp_path / "a.png")
    flags = "--output", output, "--image", tmp_path / "a.png"
    code, text = maskrcnn("export", weights, *flags, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 2)
    assert code == 0, text
    assert "70x90: 2 detections, as in" in text and "437x301: 2 detections, as in" in text
    assert "blank image, 70x90: 0 detections" in text and "in onnxruntime and openvino" in text
    metadata = {entry.key: entry.value for entry in onnx.load(output).metadata_props}
    assert json.loads(metadata["class_names"]) == NAMES
    assert json.loads(metadata["class_ids"]) == [3, 5, 8, 13]
    loaded = Detector.load(output)
    assert loaded.thresholds == dict(zip(NAMES, lowest, strict=True))
    assert loaded.export(tmp_path / "copy.onnx").read_bytes() == output.read_bytes()
    found = Session(str(output))(textured(200, 90))
    assert list(found) == list(json.loads(metadata["outputs"]))
    assert found["masks"].shape == (2, 1, 28, 28)
    (tmp_path / "val").mkdir()
    (tmp_path / "a.png").rename(tmp_path / "val/a.png")
    shape = {"label": NAMES[1], "points": [[5, 5], [50, 9], [30, 60]], "shape_type": "polygon"}
    (tmp_path / "val/a.json").write_text(json.dumps({"shapes": [shape]}))
    code, text = maskrcnn("test", output, "--data", tmp_path / "val")
    assert code == 0, text
    scores = json.loads((output.parent / "scores_1/summary.json").read_text())
    assert list(scores["results"]["val"]) == ["bbox", "segm"] and scores["model"] == str(output)
    assert loaded.evaluate(tmp_path / "val") == scores["results"]
    code, text = maskrcnn("test", output, "--data", tmp_path / "val", "--runtime", "openvino")
    assert code == 0 and "not checked" not in text, text


def test_the_check_notices_one_wrong_attribute():
    cfg, model, proto = exported("keypoints_and_masks")
    proto = copy.deepcopy(proto)
    for node in proto.graph.node:
        for attribute in node.attribute:
            if node.op_type == "RoiAlign" and attribute.s == b"half_pixel":
                attribute.s = b"output_half_pixel"
    with pytest.raises(ExportError, match="have no match"):
        list(check(cfg, model, proto))


@pytest.mark.parametrize("threshold", [0.05, 0.9999])
def test_a_wrong_graph_is_not_written(maskrcnn, tmp_path, monkeypatch, threshold):
    """Also when no image has a detection."""
    right = Plain.values
    monkeypatch.setattr(
        Plain, "values", lambda *given: right(*given) * (1 + torch.compiler.is_exporting())
    )
    name, settings = FAMILIES["plain"]
    settings = settings | {"MODEL.ROI_HEADS.SCORE_THRESH": threshold}
    checkpoint = saved(tmp_path, *detector(name, settings))
    older = with_checksum(onnx.ModelProto(producer_name="an earlier export"))
    (output := tmp_path / "a.onnx").write_bytes(older)
    code, text = maskrcnn("export", checkpoint, "--output", output)
    assert code == 1 and "have no match" in text and "a.onnx was not written" in text
    assert ("without the score threshold" in text) == (threshold > 0.5)
    assert output.read_bytes() == older


def test_a_pyramid_level_of_one_cell_is_no_constant():
    name, settings = FAMILIES["retinanet"]
    cfg, model = detector(name, settings | {"INPUT.MIN_SIZE_TEST": 64})
    proto = detector_graph(cfg, model)
    assert "as in the eager model" in next(check(cfg, model, proto))
    image = textured(64, 600)
    wanted = outputs_of(eager(cfg, model, image), torch.ones(2))
    assert unmatched(Session(proto.SerializeToString())(image), wanted, 1) == 0


def test_ties_do_not_fail_the_check():
    """As when it is untrained, this RetinaNet gives all anchors one score, but for rounding."""
    cfg, model, proto = copy.deepcopy(exported("retinanet"))
    weight = model.rpn.head.cls_logits.weight.data
    (stored,) = (v for v in proto.graph.initializer if np.array_equal(to_array(v), weight))
    stored.CopyFrom(from_array(weight.mul_(1e-6).numpy(), stored.name))
    *empty, tied = check(cfg, model, proto)
    assert len(empty) == 3 and all(": 0 detections" in line for line in empty)
    assert "without the score threshold" in tied and "rounding" in tied


def test_each_output_and_each_detection_counts_in_a_match():
    right = {"boxes": torch.rand(3, 4), "scores": torch.rand(3), "masks": torch.rand(3, 1, 4, 4)}
    assert unmatched(right, {name: values.flip(0) for name, values in right.items()}, 1) == 0
    assert unmatched(right, {name: values[[0, 1, 2, 2]] for name, values in right.items()}, 1) == 1
    assert unmatched(right, {name: values[:0] for name, values in right.items()}, 1) == 3
    for name in right:
        for error in 0.2, torch.nan:
            assert unmatched(right, right | {name: right[name] + error}, 1) == 6


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        (MASK, {"MODEL.RESNETS.STAGE_WITH_DCN": (False, True, False, False)}, "deformable"),
        (MASK, {"TEST.BBOX_AUG.ENABLED": True}, "TEST.BBOX_AUG.ENABLED False"),
        (MASK, {"MODEL.RPN_ONLY": True}, "MODEL.RPN_ONLY"),
    ],
)
def test_what_cannot_be_exported_is_named(maskrcnn, tmp_path, name, settings, cause):
    checkpoint = saved(tmp_path, *detector(name, settings))
    code, text = maskrcnn("export", checkpoint, "--output", tmp_path / "a.onnx")
    assert code == 2 and cause in text and not (tmp_path / "a.onnx").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: values.cummax(1).values, "cummax"),
        (lambda values: values if values.sum() > 0 else -values, r"test_onnx.py, line \d+: Python"),
    ],
)
def test_what_cannot_be_traced_is_named_in_one_line(capfd, monkeypatch, change, cause):
    right = Plain.values
    monkeypatch.setattr(Plain, "values", lambda *given: change(right(*given)))
    with pytest.raises(InputError, match=f"cannot be exported.*{cause}") as refusal:
        detector_graph(*detector(*FAMILIES["plain"]))
    assert "\n" not in str(refusal.value) and capfd.readouterr() == ("", "")


def test_a_size_that_python_reads_is_refused_unless_it_is_fixed(monkeypatch):
    right, (name, settings) = Plain.values, FAMILIES["plain"]
    monkeypatch.setattr(
        Plain, "values", lambda m, x: right(m, x) * 64 / len(range(x.pixels.shape[1]))
    )
    cfg, model = detector(name, settings)
    with pytest.raises(InputError, match="INPUT.FIXED_SIZE.*size for a constant"):
        detector_graph(cfg, model)
    cfg, model = detector(name, settings | {"INPUT.FIXED_SIZE": (96, 64)})
    first, second, _ = check(cfg, model, detector_graph(cfg, model))
    assert "6 detections, as in" in first and "6 detections, as in" in second


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.pth", "--output", "a.pt"], ".onnx or .safetensors"),
        (["absent.pth", "--output", "a.onnx"], "absent.pth does not exist"),
        (["model.pth", "--output", "a.onnx"], "--config-file"),
        (["model.pth", "--output", "a.onnx", "--image", "absent.jpg"], "absent.jpg"),
        (["model.pth", "--output", "a.safetensors", "--batch"], "for an .onnx file"),
        (["model.pth", "--output", "a.safetensors", "--static", "64", "64"], "for an .onnx file"),
        (["model.pth", "--output", "a.onnx", "--static", "64", "0"], "of 32 or more"),
        (["model.pth", "--output", "a.onnx", "--static", "64", "64", "--batch"], "Choose one"),
        (["model.pth", "--output", "a.onnx", "--runtime", "tflite"], "or openvino:DEVICE"),
        (["model.pth", "--output", "a.onnx", "--data", "."], "Add --int8"),
        (["model.pth", "--output", "a.onnx", "--int8", "--max-ap-loss", "nan"], "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(maskrcnn, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    torch.save({"a": torch.ones(1)}, "model.pth")
    code, text = maskrcnn("export", *words)
    assert code == 2 and cause in text
    assert [path.name for path in tmp_path.iterdir()] == ["model.pth"]
