"""The backbone that `train --data` builds for the weights that it is given."""

import json

import pytest
import torch
import torchvision
from noise_data import label

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.runs.recipe import plan_for_data

BODY = "MODEL.BACKBONE.CONV_BODY"


def resnet(depth, prefix=""):
    """Weights with the names of torchvision's ResNet of this depth."""
    with torch.device("meta"):
        names = torchvision.models.get_model(f"resnet{depth}").state_dict()
    return {prefix + name: torch.ones(1, 1) for name in names}


@pytest.fixture
def plan_for(tmp_path, monkeypatch):
    label(tmp_path / "train", range(3))
    label(tmp_path / "val", range(3, 5))

    def planned(weights, *overrides):
        monkeypatch.setattr("maskrcnn_benchmark.runs.recipe.read_source", lambda *_: weights)
        given = "MODEL.DEVICE", "cpu", "MODEL.WEIGHT", "start.pth", "OUTPUT_DIR", tmp_path / "run"
        return plan_for_data(tmp_path, None, [*given, *overrides])

    return planned


@pytest.fixture
def body_for(plan_for):
    return lambda *arguments: plan_for(*arguments).cfg.value(BODY)


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_a_resnet_keeps_all_its_blocks(body_for, depth):
    assert body_for({"model": resnet(depth)}) == f"R-{depth}-FPN"


def test_a_deep_detector_without_a_config_keeps_them_too(body_for):
    state = resnet(101, "backbone.body.") | {"rpn.head.conv.weight": torch.ones(1, 1)}
    assert body_for({"model": state}) == "R-101-FPN"


@pytest.mark.parametrize("stored, body", [("R-101-C5", "R-101-FPN"), ("timm/resnet101",) * 2])
def test_a_classifier_gives_its_body(body_for, stored, body):
    config = {"MODEL.META_ARCHITECTURE": "Classifier", BODY: stored}
    assert body_for({"model": resnet(101, "backbone.body."), "config": config}) == body


def test_the_users_body_comes_first(body_for):
    assert body_for({"model": resnet(101)}, BODY, "R-50-FPN") == "R-50-FPN"


def test_a_files_lists_are_not_shown_as_other_settings(plan_for):
    config = json.loads(json.dumps(flatten(load_config("finetune/mask_rcnn_R_18_FPN_cpu"))))
    shown = str(plan_for({"model": resnet(18, "backbone.body."), "config": config}))
    assert "START_AT_CHANCE False  (weights)" in shown and "ANCHOR_STRIDE" not in shown
