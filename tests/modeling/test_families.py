"""Every kind of model trains and evaluates, also on images without objects."""

import json
import math

import pytest
import torch
from commands import rows
from tiny import tiny_config, tiny_data
from torch import nn

from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.modeling.make_layers import make_conv3x3
from maskrcnn_benchmark.reporting.history import read_summary

pytestmark = pytest.mark.slow

RPN = {"loss_objectness", "loss_rpn_box_reg"}
BOX = RPN | {"loss_classifier", "loss_box_reg"}
MASK, KEYPOINT = BOX | {"loss_mask"}, BOX | {"loss_kp"}
POINTS = "MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES"
FBNET = {"MODEL.FBNET.SCALE_FACTOR": 0.25, "MODEL.FBNET.WIDTH_DIVISOR": 4}
FAMILIES = {
    "faster_c4": ("e2e_faster_rcnn_R_50_C4_1x", {}, BOX),
    "mask_c4": ("e2e_mask_rcnn_R_50_C4_1x", {}, MASK),
    "faster_fpn": ("e2e_faster_rcnn_R_50_FPN_1x", {}, BOX),
    "mask_fpn": ("e2e_mask_rcnn_R_50_FPN_1x", {}, MASK),
    "keypoint_3": ("e2e_keypoint_rcnn_R_50_FPN_1x", {POINTS: 3}, KEYPOINT),
    "keypoint_17": ("e2e_keypoint_rcnn_R_50_FPN_1x", {POINTS: 17}, KEYPOINT),
    "rpn_c4": ("rpn_R_50_C4_1x", {}, RPN),
    "rpn_fpn": ("rpn_R_50_FPN_1x", {}, RPN),
    "retinanet": ("retinanet/retinanet_R-50-FPN_1x", {}, {"loss_retina_cls", "loss_retina_reg"}),
    "gn": ("gn_baselines/e2e_mask_rcnn_R_50_FPN_Xconv1fc_1x_gn", {}, MASK),
    "scratch": ("gn_baselines/scratch_e2e_mask_rcnn_R_50_FPN_3x_gn", {}, MASK),
    "dconv": ("dcn/e2e_faster_rcnn_dconv_R_50_FPN_1x", {}, BOX),
    "mdconv": ("dcn/e2e_mask_rcnn_mdconv_R_50_FPN_1x", {}, MASK),
    "fbnet": ("e2e_mask_rcnn_fbnet", FBNET, MASK),
    "fbnet_gn": ("e2e_mask_rcnn_fbnet", FBNET | {"MODEL.FBNET.BN_TYPE": "gn"}, MASK),
}
SHORT = {
    "DATALOADER.KEEP_EMPTY_IMAGES": True,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 10,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.0,
    "MODEL.RETINANET.INFERENCE_TH": 0.0,
    "SOLVER.MAX_ITER": 2,
}


def sparse_data(folder, points):
    """Four training images, of which only one has objects: so one batch of two has none."""
    settings = tiny_data(folder, train=4, val=2)
    for path in (folder / "annotations").iterdir():
        content = json.loads(path.read_text())
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] == 1]
        for category in content["categories"] if points else []:
            category["keypoints"] = [f"point{index}" for index in range(points)]
        for annotation in content["annotations"] if points else []:
            x, y, width, height = annotation["bbox"]
            shares = [(index + 0.5) / points for index in range(points)]
            annotation["keypoints"] = [
                v for s in shares for v in (x + s * width, y + s * height, 2)
            ]
            annotation["num_keypoints"] = points
        path.write_text(json.dumps(content))
    return settings


def run(folder, name, settings, losses, skip_test=False):
    data = sparse_data(folder / "data", settings.get(POINTS, 0))
    cfg = tiny_config(name, SHORT | data | settings | {"OUTPUT_DIR": str(folder)})
    model = train(cfg, 0, False, skip_test)
    assert len(rows(folder)) == cfg.SOLVER.MAX_ITER
    for row in rows(folder):
        assert {key for key in row if key.startswith("loss_")} - {"loss_scale"} == losses
        assert 0 < row["loss"] < math.inf
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_two_steps_and_an_evaluation(family, tmp_path):
    run(tmp_path, *FAMILIES[family])
    losses = FAMILIES[family][2]
    regression = "loss_rpn_box_reg" if losses >= RPN else "loss_retina_reg"
    assert sorted(row[regression] > 0 for row in rows(tmp_path)) == [False, True]
    assert all(any(row[name] > 0 for row in rows(tmp_path)) for name in losses)
    results = read_summary(tmp_path)["results"]["val"]
    tasks = {"box_proposal"} if losses == RPN else {"bbox"}
    tasks |= {"segm"} if losses == MASK else {"keypoints"} if losses == KEYPOINT else set()
    assert set(results) == tasks


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_in_half_precision(family, dtype, tmp_path):
    name, settings, losses = FAMILIES[family]
    own = {"DTYPE": dtype, "SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 4}
    run(tmp_path, name, settings | own, losses, skip_test=True)
    assert read_summary(tmp_path)["dtype"] == dtype


class UsersBackbone(nn.Module):
    out_channels = 8

    def __init__(self, cfg):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 16, 16)
        self.start = self.conv.weight.detach().clone()

    def forward(self, x):
        return [self.conv(x.view(-1).view_as(x))]


class UsersRPNHead(nn.Module):
    def __init__(self, cfg, in_channels, num_anchors):
        super().__init__()
        self.conv = make_conv3x3(in_channels, 5 * num_anchors, kaiming_init=False)
        self.start, self.count = self.conv.weight.detach().clone(), num_anchors

    def forward(self, x):
        both = [self.conv(level) for level in x]
        return [y[:, : self.count] for y in both], [y[:, self.count :] for y in both]


def test_a_users_backbone_and_rpn_head_train(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.BACKBONES, "mine", UsersBackbone)
    monkeypatch.setitem(registry.RPN_HEADS, "mine", UsersRPNHead)
    settings = {"MODEL.BACKBONE.CONV_BODY": "mine", "MODEL.RPN.RPN_HEAD": "mine"}
    model = run(tmp_path, "e2e_mask_rcnn_R_50_C4_1x", settings, MASK)
    for part in (model.backbone, model.rpn.head):
        assert part.conv.weight.shape == part.start.shape
        assert not torch.equal(part.conv.weight, part.start)
