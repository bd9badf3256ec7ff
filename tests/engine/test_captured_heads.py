"""Heads for masks, keypoints and rotated boxes are captured with the detector that carries them."""

import pytest
import torch
from captured_steps import ALL_HEADS, COUNTS, REFINED_BY_MUON, SETTINGS, compare_steps
from tiny import tiny_config

from maskrcnn_benchmark.layers import native
from maskrcnn_benchmark.modeling.detector import build_detection_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "body", "attached"),
    [
        ("e2e_mask_rcnn_R_18_FPN_1x", "R-18-FPN", ("obb",)),
        ("retinanet/retinanet_R-50-FPN_1x", "R-18-FPN-RETINANET", ("mask", "keypoint", "obb")),
    ],
    ids=["r-cnn", "retinanet"],
)
def test_one_graph_replays_any_number_of_objects(name, body, attached, monkeypatch):
    monkeypatch.setattr(native, "takes_gpu_routes", lambda _: True)
    settings = {"MODEL.BACKBONE.CONV_BODY": body, "MODEL.KEYPOINT_ON": "keypoint" in attached}
    settings |= {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 5, "MODEL.RETINANET.NUM_CLASSES": 5}
    cfg = tiny_config(name, SETTINGS | ALL_HEADS | REFINED_BY_MUON | settings)
    torch.manual_seed(0)
    model = build_detection_model(cfg).train()
    assert model.outputs.attached == attached
    assert compare_steps(cfg, model, COUNTS, several_sets=True).graph_status().count == 1
