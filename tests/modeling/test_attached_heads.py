"""Masks, keypoints and rotated boxes on detectors that have no such heads of their own."""

import numpy as np
import pytest
import torch
from commands import CHECKOUT, final
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.modeling.detector import build_detection_model, describe
from maskrcnn_benchmark.modeling.roi_heads.attached import jittered_objects
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.targets import Objects, Targets

RETINANET = "retinanet/retinanet_R-50-FPN_1x"
FCOS = CHECKOUT / "examples/fcos.yaml"
FINDS_SOMETHING = {
    "MODEL.RETINANET.INFERENCE_TH": 0.0,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.0,
    "TEST.DETECTIONS_PER_IMG": 10,
    "MODEL.HEADS.CHANNELS": 8,
    "MODEL.HEADS.TRAIN_MAPS": False,
    "DTYPE": "float32",
}
ALL_HEADS = {"MODEL.MASK_ON": True, "MODEL.KEYPOINT_ON": True, "MODEL.ROTATED_ON": True}


def image():
    return np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)


def test_each_object_gets_rois_near_it_and_an_empty_image_none():
    boxes = np.float32([[10, 10, 30, 50], [40, 5, 60, 15], [0, 0, 64, 64]])
    images = [Objects((64, 64), boxes[:count], np.arange(1, count + 1)) for count in (3, 0, 1)]
    targets = Targets.collate(images, Pixels.CONTINUOUS)
    torch.manual_seed(0)
    rois = jittered_objects(targets, 8)
    rois = rois.select(rois.valid, None)[0]
    assert torch.bincount(rois.images).tolist() == [8, 0, 4]
    assert sorted(torch.bincount(rois.fields["matched_idxs"][:8]).tolist()) == [2, 3, 3]
    truth = targets.boxes[rois.images, rois.fields["matched_idxs"]]
    errors = (rois.boxes - truth).abs() / (truth[:, 2:] - truth[:, :2]).repeat(1, 2)
    assert 0.05 < errors.max() < 0.19 and (rois.fields["labels"] > 0).all()


@pytest.mark.parametrize("config", [RETINANET, FCOS], ids=["retinanet", "fcos"])
def test_heads_learn_and_leave_the_detector_alone(shapes, config):
    gradients = []
    for switches in ({"MODEL.MASK_ON": False}, ALL_HEADS):
        cfg = tiny_config(config, shapes | FINDS_SOMETHING | switches)
        torch.manual_seed(0)
        model = build_detection_model(cfg)
        boxes_only = cfg.replaced(dict.fromkeys(ALL_HEADS, False))
        images, targets, _ = next(iter(training_loader(boxes_only, False, 0, 0)))
        losses = model(images, targets)
        sum(losses.values()).backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    alone, with_heads = gradients
    torch.testing.assert_close({name: with_heads[name] for name in alone}, alone, rtol=0, atol=0)
    assert losses["loss_mask"].item() == pytest.approx(np.log(2), abs=0.05)
    assert all(gradient.isfinite().all() for gradient in with_heads.values())
    assert with_heads["attached.neck.stem.0.weight"].any()

    found = model.eval()(images)
    for boxes in found:
        assert boxes.get_field("mask").shape == (len(boxes), 1, 28, 28) and len(boxes)
        assert len(boxes.get_field("keypoints")) == len(boxes.get_field("obb")) == len(boxes)


@pytest.mark.parametrize("trains_maps", [False, True])
def test_heads_train_the_detectors_maps_only_on_request(shapes, trains_maps):
    switches = {"MODEL.MASK_ON": True, "MODEL.HEADS.TRAIN_MAPS": trains_maps}
    cfg = tiny_config(RETINANET, shapes | FINDS_SOMETHING | switches)
    model = build_detection_model(cfg)
    images, targets, _ = next(iter(training_loader(cfg, False, 0, 0)))
    model(images, targets)["loss_mask"].backward()
    assert any(p.grad is not None for p in model.backbone.parameters()) == trains_maps


def test_train_data_learns_masks_with_retinanet_and_they_follow_everywhere(maskrcnn, tmp_path):
    pytest.importorskip("onnxruntime")
    write_shapes(tmp_path / "data", 4, 2)
    command = "train", "--data", tmp_path / "data", "--config-file", RETINANET
    code, said = maskrcnn(*command, *words(THIN | FINDS_SOMETHING), "OUTPUT_DIR", tmp_path / "run")
    assert code == 0 and "Task: boxes, masks" in said, said
    assert set(read_summary(tmp_path / "run")["results"]["val"]) == {"bbox", "segm"}

    detector = Detector.load(tmp_path / "run", {"INPUT.MIN_SIZE_TEST": 288})
    eager = detector.predict(image(), 0)
    exported = Detector.load(detector.export(tmp_path / "model.onnx")).predict(image(), 0)
    assert eager.masks.shape == exported.masks.shape == (len(eager), 70, 90)
    in_views = {"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.H_FLIP": True}
    assert Detector.load(tmp_path / "run", in_views).predict(image(), 0).has_masks
    assert Detector.load(tmp_path / "run", tiles=True).predict(image(), 0).has_masks


def test_a_stored_model_whose_mask_key_did_nothing_still_opens(maskrcnn, shapes, tmp_path):
    settings = words(THIN | shapes | FINDS_SOMETHING | {"OUTPUT_DIR": tmp_path})
    assert maskrcnn("train", "--skip-test", "--config-file", RETINANET, *settings)[0] == 0
    checkpoint = final(tmp_path) | {"format_version": 1}
    checkpoint["config"] = {k: v for k, v in checkpoint["config"].items() if ".HEADS." not in k}
    checkpoint["config"]["MODEL.MASK_ON"] = True
    torch.save(checkpoint, tmp_path / "old.pth")
    detector = Detector.load(tmp_path / "old.pth")
    assert describe(detector.cfg).tasks == ("bbox",) and not detector.predict(image(), 0).has_masks
