"""Masks that are refined along their outlines."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.pyramid_pooling import Maps
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.modeling.roi_heads.mask_head.refiner import MaskRefiner
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList, Pixels
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer

KEY = "MODEL.ROI_MASK_HEAD.REFINEMENT"
SIDE = 112
FINDS_SOMETHING = {
    "MODEL.BOX_CONVENTION": Pixels.CONTINUOUS.value,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.0,
    "MODEL.RETINANET.INFERENCE_TH": 0.0,
    "TEST.DETECTIONS_PER_IMG": 10,
    "MODEL.HEADS.CHANNELS": 8,
    "MODEL.MASK_ON": True,
}


def line(rng):
    """The refiner's arguments for a white line two pixels wide, whose coarse mask is a blur."""
    ends = np.stack([rng.uniform(5, 30, 2), rng.uniform(80, 107, 2)])
    across = (ends[1] - ends[0])[::-1] * (1, -1) / np.linalg.norm(ends[1] - ends[0])
    outline = np.vstack([ends + across, (ends - across)[::-1]])
    box = torch.tensor(np.hstack([outline.min(0) - 2, outline.max(0) + 2]))[None].float()
    target = ContinuousBoxList(box, (SIDE, SIDE))
    target.add_field("masks", SegmentationMask([[outline.ravel().tolist()]], target.size))
    targets, rois = Targets.of([target]), Rois.of([target])
    rois.fields["matched_idxs"] = torch.zeros(1, dtype=torch.long)
    truth = target.get_field("masks").get_mask_tensor().reshape(1, 1, SIDE, SIDE)
    shares = F.avg_pool2d(targets.draw_masks(rois.images, rois.images, box, 112)[None], 8)[0]
    maps = Maps([torch.zeros(1, 4, SIDE // 4, SIDE // 4)], 114.0 * truth.expand(1, 3, -1, -1) / 57)
    return (maps, torch.zeros(1, 4, 7, 7), shares.logit(1e-3), rois), targets, truth


def test_a_fresh_refiner_only_interpolates():
    arguments, _, _ = line(np.random.default_rng(0))
    enlarged = F.interpolate(arguments[2][None], scale_factor=5, mode="bilinear")[0]
    torch.testing.assert_close(MaskRefiner(tiny_config(), 4, 4, 5)(*arguments), enlarged)


def test_it_learns_lines_that_are_thinner_than_a_cell_without_bias():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    refiner = MaskRefiner(tiny_config(), 4, 4, 8)
    optimizer = torch.optim.Adam(refiner.parameters(), 0.01)
    for _ in range(120):
        arguments, targets, _ = line(rng)
        optimizer.zero_grad()
        refiner.loss(*arguments, targets).backward()
        optimizer.step()
    for _ in range(4):
        arguments, targets, truth = line(rng)
        coarse, found = (
            Masker().forward_single_image(logits.sigmoid()[None], targets[0])
            for logits in (arguments[2], refiner(*arguments))
        )
        assert coarse.sum() / truth.sum() < 0.25
        assert (found & truth.bool()).sum() / (found | truth.bool()).sum() > 0.85
        assert found.sum() / truth.sum() == pytest.approx(1, abs=0.1)


def test_maps_without_pixels_are_refused():
    (maps, *rest), _, _ = line(np.random.default_rng(0))
    with pytest.raises(InputError, match=r"model\.features"):
        MaskRefiner(tiny_config(), 4, 4, 2)(list(maps), *rest)


def refined_detector(name, settings=None):
    cfg = tiny_config(name, FINDS_SOMETHING | {KEY: 4} | (settings or {}))
    torch.manual_seed(0)
    model = build_detection_model(cfg)
    for module in model.modules():
        if isinstance(module, MaskRefiner):
            torch.nn.init.normal_(module.correction.weight, std=0.3)
    return Detector(cfg, model)


def test_a_mask_with_the_shape_of_its_image_still_spans_its_box():
    detector = refined_detector("e2e_mask_rcnn_R_18_FPN_1x", {"INPUT.MIN_SIZE_TEST": SIDE})
    image = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    found = detector.predict(image, 0)
    assert found.masks.any()
    for mask, (x1, y1, x2, y2) in zip(found.masks, found.boxes.astype(int)):
        assert mask.sum() == mask[max(y1 - 1, 0) : y2 + 2, max(x1 - 1, 0) : x2 + 2].sum()


@pytest.mark.slow
@pytest.mark.parametrize("static", [None, (SIDE, SIDE)], ids=["default", "static"])
def test_an_onnx_file_gives_the_same_fine_masks(tmp_path, static):
    pytest.importorskip("onnxruntime")
    detector = refined_detector("e2e_mask_rcnn_R_18_FPN_1x", {"INPUT.MIN_SIZE_TEST": SIDE})
    image = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    eager = detector.predict(image, 0)
    exported = Detector.load(detector.export(tmp_path / "a.onnx", static=static)).predict(image, 0)
    assert eager.masks.any() and (eager.masks != exported.masks).sum() < 0.01 * eager.masks.sum()


def test_many_detections_are_refined_a_few_at_a_time(monkeypatch):
    model = refined_detector("e2e_mask_rcnn_R_18_FPN_1x").model.eval()
    images = torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        together = [found.get_field("mask") for found in model(images)]
        monkeypatch.setattr(f"{MaskRefiner.__module__}._POINTS_AT_ONCE", 3 * 168 * 4**2)
        counts = []
        hidden = model.roi_heads.mask.refiner.hidden
        hidden.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
        apart = [found.get_field("mask") for found in model(images)]
    assert max(counts) == 3 and sum(counts) == sum(map(len, together)) > 6
    torch.testing.assert_close(apart, together)


def test_a_model_of_more_channels_starts_from_refined_rgb_weights():
    name = "e2e_mask_rcnn_R_18_FPN_1x"
    state = refined_detector(name).model.state_dict()
    wide = refined_detector(name, {"INPUT.CHANNELS": (1, 2, 3, 4, 5)})
    optimizer = torch.optim.SGD(wide.model.parameters())
    checkpointer = DetectronCheckpointer(wide.cfg, wide.model, optimizer)
    checkpointer.restore("rgb", {"model": state}, resume=False)
    assert checkpointer.report.fresh == [key for key in state if ".refiner." in key]


def test_attached_masks_are_refined_too():
    detector = refined_detector("retinanet/retinanet_R-50-FPN_1x")
    (found,) = detector.model.eval()(torch.randn(1, 3, 64, 96))
    assert found.get_field("mask").shape == (len(found), 1, SIDE, SIDE) and len(found)


def bars(folder, length, width, count=4):
    folder.mkdir()
    images, objects = [], []
    for number in range(count):
        noise = np.random.default_rng([number, length]).integers(
            256, size=(320, 320), dtype=np.uint8
        )
        Image.fromarray(noise).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 320, "height": 320})
        outline = [9, 9, 9 + length, 9, 9 + length, 9 + width, 10, 9 + width]
        label = {"bbox": [9, 9, length, width], "segmentation": [outline], "category_id": 1}
        objects.append(label | {"id": number, "image_id": number})
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "crack"}]}
    (folder / "labels.json").write_text(json.dumps(content))
    return folder


def plan_for(tmp_path, data, *overrides):
    start = ["MODEL.WEIGHT", "", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", tmp_path / "run"]
    return plan_for_data(data, None, [*start, *overrides])


@pytest.mark.parametrize(
    ("length", "width", "points"),
    [(30, 30, 0), (100, 90, 0), (200, 180, 6), (200, 3, 8), (60, 2, 3)],
)
def test_thin_or_large_objects_turn_it_on(tmp_path, length, width, points):
    plan = plan_for(tmp_path, bars(tmp_path / "a", length, width), "INPUT.MIN_SIZE_TEST", 320)
    assert plan.cfg.value(KEY) == points


@pytest.mark.parametrize(("width", "side"), [(20, 288), (2.5, 512), (1.5, 640)])
def test_thin_objects_are_enlarged_even_if_crops_then_cut_them(tmp_path, width, side):
    plan = plan_for(tmp_path, bars(tmp_path / "a", 290, width))
    assert plan.cfg.value("INPUT.MIN_SIZE_TEST") == side


def test_a_small_set_of_thin_objects_counts_beside_a_larger_one(tmp_path):
    compact, thin = bars(tmp_path / "a", 60, 50, count=8), bars(tmp_path / "b", 290, 2.5)
    alone, together = (plan_for(tmp_path, data).cfg for data in (compact, [compact, thin]))
    assert (alone.value("INPUT.MIN_SIZE_TEST"), alone.value(KEY)) == (320, 0)
    assert (together.value("INPUT.MIN_SIZE_TEST"), together.value(KEY)) == (512, 12)
