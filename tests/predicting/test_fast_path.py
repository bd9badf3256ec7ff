"""Prediction's shortcuts give what the plain model gives."""

import copy
import json
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
import stand_in
import torch
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.engine.captured_detector import CapturedDetector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers import winograd
from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.max_pooling import KERNEL
from maskrcnn_benchmark.layers.prepared import PreparedWeights
from maskrcnn_benchmark.modeling.detector import build_detection_model, name_classes
from maskrcnn_benchmark.modeling.roi_heads.mask_head.mask_head import MaskHead
from maskrcnn_benchmark.predicting import pipeline
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.predicting.to_host import to_host
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.threads import map_beside

pytestmark = pytest.mark.slow

RCNN = "e2e_mask_rcnn_R_18_FPN_1x"
RETINANET = "retinanet/retinanet_R-50-FPN_1x"
SETTINGS = {
    "DTYPE": "float32",
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.0,
    "MODEL.RETINANET.INFERENCE_TH": 0.0,
    "MODEL.RETINANET.PRE_NMS_TOP_N": 20,
    "TEST.DETECTIONS_PER_IMG": 10,
}
KEYPOINTS = {
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_SCALES": (0.25, 0.125, 0.0625, 0.03125),
    "MODEL.ROI_KEYPOINT_HEAD.RESOLUTION": 56,
}
PADDED = {"MODEL.ROI_HEADS.PADDING": "keep"}


def make_detector(name=RCNN, settings=None):
    torch.manual_seed(0)
    cfg = tiny_config(name, SETTINGS | (settings or {}))
    model = build_detection_model(cfg)
    name_classes(model, Classes.numbered(4))
    for key, value in model.state_dict().items():
        if key.endswith(("running_var", "running_mean")):
            value.uniform_(0.5, 1.0).sub_(0.75 * key.endswith("mean"))
        elif key.endswith(("cls_score.weight", "cls_logits.weight")):
            value.normal_(std=0.2)
    return Detector(cfg, model)


def noise(count, width=96):
    return list(np.random.default_rng(0).integers(0, 256, (count, 64, width, 3), np.uint8))


def plain(detector, image):
    """The detections of the model's own call, best first."""
    with torch.no_grad():
        (found,) = detector.model(detector._predictor.prepare(image))
    return found[found.get_field("scores").argsort(descending=True, stable=True)]


def assert_same(found, expected):
    assert len(expected) > 0
    np.testing.assert_array_equal(found.labels, expected.get_field("labels"))
    np.testing.assert_allclose(found.scores, expected.get_field("scores"), atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected.bbox, atol=1e-2)
    if expected.has_field("mask"):
        masks = found.as_seen.get_field("mask")
        torch.testing.assert_close(masks, expected.get_field("mask"), atol=1e-3, rtol=0)
    if expected.has_field("keypoints"):
        logits = found.as_seen.get_field("keypoints").get_field("logits")
        wanted = expected.get_field("keypoints").get_field("logits")
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=1e-3)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_folded_batch_norms_give_the_same_and_leave_the_model_alone():
    detector = make_detector(settings={"MODEL.RESNETS.NORM": "BN"})
    before = copy.deepcopy(detector.model.state_dict())
    (image,) = noise(1)
    with torch.profiler.profile() as profile:
        found = detector.predict(image, 0)
    assert not [event for event in profile.events() if "batch_norm" in event.name]
    assert_same(found, plain(detector, image))
    torch.testing.assert_close(detector.model.state_dict(), before, rtol=0, atol=0)
    assert_same(copy.deepcopy(detector).predict(image, 0), plain(detector, image))


@pytest.mark.parametrize(
    "change", ["in place", "data", "one filter", "order", "replaced", "statistics", "eps"]
)
def test_weights_are_prepared_again_after_a_change(change):
    detector = make_detector(settings={"MODEL.RESNETS.NORM": "BN"})
    (image,) = noise(1)
    first = detector.predict(image, 0)
    block = detector.model.backbone.body.layer2[0]
    with torch.no_grad():
        if change == "in place":
            block.conv1.weight[1, 2, 1, 1] += 3
        elif change == "data":
            block.conv1.weight.data.mul_(-1)
        elif change == "one filter":
            block.conv1.weight.data[1, 1:] *= -9
        elif change == "order":
            block.conv1.weight.data[1:, 1:] = block.conv1.weight[1:, 1:].flip(1)
        elif change == "replaced":
            block.conv1.weight = torch.nn.Parameter(-block.conv1.weight)
        elif change == "statistics":
            block.bn1.train()(torch.randn(2, block.bn1.num_features, 4, 4) + 5)
            block.bn1.eval()
        else:
            block.bn1.eps = 1.0
    second = detector.predict([image], 0)[0] if change == "order" else detector.predict(image, 0)
    assert not np.allclose(first.scores, second.scores, atol=1e-4)
    assert_same(second, plain(detector, image))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("side", "stride"), [(18, 1), (44, 1), (18, 2)])
def test_later_passes_give_the_bits_of_the_first(dtype, side, stride):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(128, 64, 3, stride, 1)
    x = torch.randn(1, 128, side, side).to(dtype)
    weights = PreparedWeights(conv)
    with torch.no_grad():
        expected = conv_block(x, conv, relu=True)
        results = []
        for _ in range(3):
            with weights.in_use():
                results.append(conv_block(x, conv, relu=True))
    if stride == 1 and winograd.lanes_for(dtype) == 32:  # Prediction rounds Winograd's points.
        assert (results[0].float() - expected).norm() < 0.015 * expected.float().norm()
    else:
        torch.testing.assert_close(results[0], expected)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(2, 5, 7, 9), (1, 64, 8, 6), (1, 3, 1, 1)])
def test_max_pooling_equals_its_twin(dtype, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).relu().to(dtype)
    x[0, 0, 0, 0] = -torch.nan
    x[0, 1, 0, 0] = -0.0
    x = x.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(KERNEL(x), KERNEL.twin(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [(RCNN, KEYPOINTS), (RCNN, PADDED), (RETINANET, {"MODEL.MASK_ON": True})],
    ids=["keypoints", "padded", "attached"],
)
def test_heads_run_only_for_what_is_kept(monkeypatch, name, settings):
    detector = make_detector(name, settings)
    (image,) = noise(1)
    expected = plain(detector, image)
    counts = []
    annotate = MaskHead.annotate_all

    def counting(head, features, rois, found):
        counts.append(len(rois.boxes))
        annotate(head, features, rois, found)

    monkeypatch.setattr(MaskHead, "annotate_all", counting)
    threshold = float(expected.get_field("scores")[2:4].mean())
    assert_same(detector.predict(image, threshold), expected[:3])
    assert len(expected) == 10 and counts[0] in ((64,) if settings is PADDED else (3, 4))


def test_a_hook_sees_every_mask_and_every_image_in_turn(two_threads):
    detector = make_detector()
    images = noise(4)
    expected = [plain(detector, image).get_field("mask").sum() for image in images]
    seen = []
    detector.model.register_forward_hook(lambda *call: seen.append(call[2][0].get_field("mask")))
    detector.predict(images, 1.0)
    torch.testing.assert_close([masks.sum() for masks in seen], expected)


def test_images_side_by_side_get_what_each_gets_alone(two_threads, monkeypatch):
    detector = make_detector()
    images = noise(3) + noise(3, 128)
    alone = [detector.predict(image, 0) for image in images]
    threads = []
    detect = Predictor.detect_rendered

    def noting(*arguments):
        threads.append(torch.get_num_threads())
        return detect(*arguments)

    monkeypatch.setattr(Predictor, "detect_rendered", noting)
    for found, expected in zip(detector.predict(images, 0), alone, strict=True):
        assert_same(found, expected.as_seen.resize(found.image.shape[1::-1]))
    assert threads == [2, 1, 1, 1, 1, 1]
    assert torch.get_num_threads() == 2 and threading.active_count() < 10


def test_a_batch_has_one_shape_and_a_bad_image_costs_no_other(monkeypatch, tmp_path):
    detector = make_detector(settings=PADDED)
    images = noise(4) + noise(2, 128)
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    sizes = []
    detect = Predictor.detect_rendered

    def failing_on_the_last(predictor, rendered, *rest):
        sizes.append(len(rendered))
        if any(np.array_equal(image.pixels[0], images[-1]) for image in rendered):
            raise InputError("the last")
        return detect(predictor, rendered, *rest)

    monkeypatch.setattr(Predictor, "batch_size", 3)
    monkeypatch.setattr(Predictor, "detect_rendered", failing_on_the_last)
    stream = detector.stream(tmp_path, 0)
    for image in images[:-1]:
        assert_same(next(stream), plain(detector, image))
    with pytest.raises(InputError, match="the last"):
        next(stream)
    assert sizes == [3, 1, 2, 1, 1]


def test_threads_hold_no_more_than_their_room():
    sizes = [3, 3, 3, 3, 9, 1, 1, 1, 1, 1, 1, 1, 7]
    begun = []
    done = 0

    def begin(number):
        begun.append(number)
        return number, threading.current_thread()

    for number, thread in map_beside(begin, range(len(sizes)), 2, 1, sizes.__getitem__, 8):
        under_way = [sizes[n] for n in begun if n >= done]
        assert number == done and len(under_way) <= 4 and (sum(under_way) <= 8 or under_way == [9])
        assert (thread is threading.current_thread()) == (sizes[number] == 9)
        done += 1
    assert done == len(sizes)


def test_a_stream_that_is_left_reads_only_a_few_ahead_and_ends_its_threads(
    two_threads, monkeypatch, tmp_path
):
    detector = make_detector()
    for number, image in enumerate(noise(40)):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    read = []
    render = Predictor.render
    monkeypatch.setattr(Predictor, "render", lambda *given: read.append(1) or render(*given))
    monkeypatch.setattr(pipeline, "STAGE_PIXELS", 2 * 64 * 96)
    with closing(detector.stream(tmp_path)) as stream:
        next(stream)
    assert len(read) <= 9
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("beside")]


def test_ctrl_c_does_not_wait_for_the_tiles_of_other_threads(two_threads, monkeypatch):
    detector = make_detector()
    begun = threading.Event()
    were_told = []

    def endless(predictor, image, features, name, stopped):
        if threading.current_thread() is not threading.main_thread():
            begun.set()
            were_told.append(stopped.wait(5))
        return plain(detector, image)

    def images():
        yield from noise(3)
        begun.wait(5)
        raise KeyboardInterrupt

    monkeypatch.setattr(Predictor, "render", lambda *_: None)
    monkeypatch.setattr(Predictor, "detect_in_tiles", endless)
    monkeypatch.setattr(pipeline, "_MOST_HELPERS", 0)
    with pytest.raises(KeyboardInterrupt):
        detector.predict(images())
    assert were_told and all(were_told)


def test_one_copy_brings_every_field():
    detector = make_detector(settings=KEYPOINTS)
    results = [plain(detector, image) for image in noise(2)]
    results.append(results[0][:0])
    for found, expected in zip(to_host(results), results, strict=True):
        assert type(found) is type(expected) and found.fields() == expected.fields()
        assert len(found) == 0 or found.bbox.data_ptr() != expected.bbox.data_ptr()
        assert torch.equal(found.bbox, expected.bbox)
        for name in ("labels", "scores", "mask"):
            assert torch.equal(found.get_field(name), expected.get_field(name))
        points, wanted = (boxes.get_field("keypoints") for boxes in (found, expected))
        assert torch.equal(points.keypoints, wanted.keypoints)
        assert torch.equal(points.get_field("logits"), wanted.get_field("logits"))


def graphs_of(detector):
    captured = detector._predictor.runner._prepared[1]
    assert isinstance(captured, CapturedDetector)
    return captured


@pytest.mark.parametrize(
    ("name", "settings"),
    [(RCNN, {}), (RCNN, {"MODEL.CASCADE_ON": True}), (RETINANET, {"MODEL.MASK_ON": True})],
    ids=["mask", "cascade", "retinanet"],
)
def test_replayed_graphs_find_what_the_eager_model_finds(name, settings):
    images = [*noise(3), *noise(1, 90), *noise(1, 128)]  # The fourth is padded like the first.
    with stand_in.installed():
        detector = make_detector(name, settings | PADDED)
        for image in images:
            assert_same(detector.predict(image, 0), plain(detector, image))
        assert len(graphs_of(detector).graphs) == 1 and not graphs_of(detector).failure
        with torch.no_grad():
            detector.model.backbone.body.layer2[0].conv1.weight.neg_()
        assert_same(detector.predict(images[0], 0), plain(detector, images[0]))


@pytest.mark.parametrize(("fault", "cause"), [("waits", "capture failed"), ("stale", "differs")])
def test_a_graph_that_fails_is_dropped(monkeypatch, caplog, fault, cause):
    images = noise(4)
    with stand_in.installed():
        detector = make_detector(settings=PADDED)
        if fault == "waits":
            stem = type(detector.model.backbone.body.stem)
            forward = stem.forward
            monkeypatch.setattr(
                stem, "forward", lambda self, x: forward(self, x + 0 * x.sum().item())
            )
        else:
            monkeypatch.setattr(stand_in.Tape, "play", lambda *_: None)
        for image in images:
            assert_same(detector.predict(image, 0), plain(detector, image))
    assert cause in graphs_of(detector).failure and not graphs_of(detector).graphs
    assert caplog.text.count("without CUDA graphs") == 1


PROGRAM = """
import json, sys
from maskrcnn_benchmark.cli import main
main(sys.argv[1:])
print(json.dumps(list(sys.modules)))
"""


def test_the_command_imports_nothing_heavy_and_shows_progress_in_a_pipe(tmp_path):
    detector = make_detector(settings=KEYPOINTS | {"MODEL.ROTATED_ON": True})
    model = detector.export(tmp_path / "model.safetensors")
    (tmp_path / "in").mkdir()
    for number, image in enumerate(noise(3)):
        Image.fromarray(image).save(tmp_path / f"in/{number}.jpg")
    words = ["predict", model, tmp_path / "in", "--output", tmp_path / "out", "--threshold", "0"]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *words], capture_output=True, text=True, check=True
    )
    *_, rate, modules = done.stdout.splitlines()
    assert "0.jpg: file 1 of 3" in done.stderr and "a second" in rate
    compiler = {"torch._dynamo", "torch._inductor", "torch.onnx", "sympy"}
    libraries = {"torchvision", "transformers", "timm", "onnx", "onnxruntime", "openvino", "av"}
    others = {"scipy", "matplotlib", "jinja2", "tifffile", "trackers", "tensorboard"}
    assert not set(json.loads(modules)) & (compiler | libraries | others)
