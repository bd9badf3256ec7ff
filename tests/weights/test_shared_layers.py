"""Starting weights decide whether classes share a box and a mask, so those layers are kept."""

import pytest

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.weights.own_model import with_weights

SHARING, BY_CLASS = "finetune/mask_rcnn_R_18_FPN_muon_cpu", "finetune/mask_rcnn_R_18_FPN_cpu"
BOX, MASK = "MODEL.CLS_AGNOSTIC_BBOX_REG", "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC"


def shared(recipe, stored, *overrides):
    weights = {"model": {}, "config": flatten(stored)}
    cfg = with_weights(Request(recipe, list(overrides)).settings, weights, trains=True).cfg
    return cfg.value(BOX), cfg.value(MASK)


def test_trained_layers_overrule_the_recipe():
    assert shared(SHARING, load_config(BY_CLASS)) == (False, False)
    assert shared(BY_CLASS, load_config(SHARING)) == (True, True)


def test_fresh_layers_follow_the_recipe():
    assert shared(SHARING, load_config(BY_CLASS, ["MODEL.MASK_ON", False])) == (False, True)
    assert shared(SHARING, load_config("pretrain/cifar10_speedrun")) == (True, True)


def test_an_override_wins_unless_classes_are_to_be_kept():
    assert shared(SHARING, load_config(SHARING), MASK, False) == (True, False)
    with pytest.raises(InputError, match=f"Set {MASK} True"):
        shared(SHARING, load_config(SHARING), MASK, False, "MODEL.KEEP_CLASSES", True)
