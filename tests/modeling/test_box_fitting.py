"""Boxes that are fitted to the masks of an attached head."""

import json
from types import SimpleNamespace

import numpy as np
import pycocotools.mask
import pytest
import torch
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.roi_heads.mask_head.fitting import fitted_boxes
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.utils.checkpoint import DetectronCheckpointer

KEY = "MODEL.HEADS.FIT_BOXES"
RETINANET = "retinanet/retinanet_R-50-FPN_1x"


def fitted(boxes, objects, logit=8.0):
    """The boxes after fitting, by a head that sees each one's object as a filled rectangle."""

    def logits(wide, _):
        centres = (torch.arange(28) + 0.5) / 28
        places = wide[:, :2, None] + centres * (wide[:, 2:] - wide[:, :2])[..., None]
        x, y = ((places > objects[:, :2, None]) & (places < objects[:, 2:, None])).unbind(1)
        return torch.where(y[:, :, None] & x[:, None], logit, -8.0)

    head = SimpleNamespace(extract=lambda _, rois: rois.boxes, logits=logits)
    rois = Rois.of([ContinuousBoxList(boxes, (200, 100))])
    rois.fields["labels"] = torch.ones(len(boxes), dtype=torch.long)
    return fitted_boxes(head, [], rois, 4)


def test_each_edge_meets_the_mask_within_half_a_cell():
    torch.manual_seed(0)
    corners = torch.rand(200, 2) * torch.tensor([160, 60])
    objects = torch.cat([corners, corners + 10 + 30 * torch.rand(200, 2)], 1)
    boxes = (objects + 6 * torch.rand(200, 4) - 3).clamp(min=0)
    cells = (boxes[:, 2:] - boxes[:, :2] + 8).repeat(1, 2) / 28
    assert ((fitted(boxes, objects) - objects).abs() <= cells / 2 + 1e-4).all()


@pytest.mark.parametrize(
    ("box", "mask", "wanted"),
    [
        ([20, 20, 80, 80], [0, 40, 200, 60], [16, 24, 84, 76]),
        ([1, 2, 199, 97], [-50, -50, 300, 300], [0, 0, 200, 100]),
        ([20, 20, 80, 80], [150, 0, 160, 9], [20, 20, 80, 80]),
    ],
    ids=["by_the_reach_at_most", "not_out_of_the_image", "not_without_a_mask"],
)
def test_how_far_a_box_moves(box, mask, wanted):
    found = fitted(torch.tensor([box]).float(), torch.tensor([mask]))
    assert found[0].tolist() == pytest.approx(wanted)


def test_a_vague_mask_moves_no_box():
    box = torch.tensor([[20.0, 20, 80, 80]])
    assert fitted(box, box + 3, logit=0.3).equal(box)


def detector(reach):
    settings = {
        "MODEL.MASK_ON": True,
        "MODEL.BOX_CONVENTION": "continuous",
        "MODEL.RETINANET.INFERENCE_TH": 0.0,
        "TEST.DETECTIONS_PER_IMG": 10,
        "MODEL.HEADS.CHANNELS": 8,
        "DTYPE": "float32",
        KEY: reach,
    }
    cfg = tiny_config(RETINANET, settings)
    torch.manual_seed(0)
    model = build_detection_model(cfg)
    last = model.attached.heads["mask"].predictor.mask_fcn_logits
    torch.nn.init.normal_(last.weight)
    torch.nn.init.constant_(last.bias, 2)
    return Detector(cfg, model)


def test_predictions_have_the_fitted_boxes_at_any_threshold():
    image = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    plain, moved = (detector(reach).predict(image, 0) for reach in (0.0, 4.0))
    np.testing.assert_array_equal(moved.scores, plain.scores)
    assert np.abs(moved.boxes - plain.boxes).max() > 1
    best = detector(4.0).predict(image, float(np.median(moved.scores)))
    assert 1 < len(best) < len(moved)
    np.testing.assert_allclose(best.boxes, moved.boxes[: len(best)], atol=1e-3)


def square(margin=0, height=40):
    outline = [20, 20, 60, 20, 60, 20 + height, 21, 20 + height]
    box = [20 - margin, 20 - margin, 40 + 2 * margin, height + 2 * margin]
    return {"bbox": box, "segmentation": [outline]}


def bitmap(margin=0):
    mask = np.zeros((80, 96), np.uint8, order="F")
    mask[20:60, 20:60] = 1
    counts = pycocotools.mask.encode(mask)["counts"].decode()
    return square(margin) | {"segmentation": {"size": [80, 96], "counts": counts}}


def plan_for(folder, labels, weights, *overrides):
    """The plan for images that each show the `labels`, which are of one class each."""
    folder.mkdir()
    images, objects = [], []
    for number in range(4):
        noise = np.random.default_rng(number).integers(256, size=(80, 96), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 96, "height": 80})
        for kind, label in enumerate(labels, 1):
            objects.append(label | {"id": len(objects), "image_id": number, "category_id": kind})
    classes = [{"id": kind, "name": f"kind {kind}"} for kind in range(1, len(labels) + 1)]
    content = {"images": images, "annotations": objects, "categories": classes}
    (folder / "labels.json").write_text(json.dumps(content))
    start = ["MODEL.WEIGHT", weights, "MODEL.DEVICE", "cpu", "OUTPUT_DIR", folder.parent / "run"]
    return plan_for_data(folder, None, [*start, *overrides])


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    pytest.importorskip("transformers")
    from small_hub import save_small

    return save_small("detr", tmp_path_factory.mktemp("detr"))


@pytest.mark.parametrize(
    ("labels", "reach"),
    [
        ([square(), bitmap(), square(1)], 4),
        ([square(), square(3)], 0),
        ([square(), bitmap(3)], 0),
        ([square(), square(), {"bbox": [5, 5, 30, 30]}], 0),
        ([square(height=2)], 0),
    ],
    ids=["tight", "loose_polygons", "loose_bitmaps", "a_class_without_masks", "thin"],
)
def test_only_boxes_that_fit_their_masks_turn_it_on(tmp_path, detr, labels, reach):
    cfg = plan_for(tmp_path / "data", labels, detr).cfg
    assert cfg.MODEL.MASK_ON and cfg.value(KEY) == reach


def test_a_given_reach_stays(tmp_path, detr):
    assert plan_for(tmp_path / "data", [square()], detr, KEY, 0).cfg.value(KEY) == 0


@pytest.mark.parametrize(
    ("stored", "margin", "keeps", "reach"),
    [(0, 0, False, 0), (2, 0, False, 2), (2, 3, False, 0), (0, 0, True, 0), (2, 3, True, 2)],
)
def test_a_trained_head_gets_no_more_fitting_than_it_had(tmp_path, stored, margin, keeps, reach):
    body = {"MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET", "MODEL.RETINANET.NUM_CLASSES": 2}
    cfg = tiny_config(RETINANET, body | {"MODEL.MASK_ON": True, KEY: float(stored)})
    model = build_detection_model(cfg)
    model.class_names, model.class_ids = ["old"], [1]
    DetectronCheckpointer(cfg, model, save_dir=tmp_path).save("start")
    start = tmp_path / "start.pth"
    plan = plan_for(tmp_path / "data", [square(margin)], start, "MODEL.KEEP_CLASSES", keeps)
    assert plan.cfg.MODEL.MASK_ON and plan.cfg.value(KEY) == reach
