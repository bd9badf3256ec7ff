import argparse
import json
import os
import pickle
import struct
from collections import Counter

import numpy as np
import pytest
import torch
from tiny import tiny_config
from torch import nn
from yacs.config import CfgNode

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.importers.detectron import import_blobs
from maskrcnn_benchmark.weights.matching import load_tensors
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import read_checkpoint

ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)


def holder(keys):
    """A model with one number under each key."""
    model = nn.Module()
    for key in keys:
        *path, leaf = key.split(".")
        module = model
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        module.register_buffer(leaf, torch.tensor([-1.0]))
    return model


@pytest.mark.slow
def test_blobs_go_where_the_original_put_them(shared):
    cases = json.loads(shared("reference/caffe2_names.json").read_bytes())["models"]
    for name, case in cases.items():
        table, left = case["blob_to_keys"], case["keys_left_at_init"]
        expected = {key: index for index, keys in enumerate(table.values()) for key in keys}
        model = holder([*expected, *left])
        blobs = {blob: np.float32([index]) for index, blob in enumerate(table)}
        report = load_tensors(model, import_blobs(blobs)["model"], name)
        state = model.state_dict()
        assert {key: state[key].item() for key in expected} == expected, name
        if name != "mask_R-50-FPN-GN":
            assert sorted(report.fresh) == sorted(left), name
            continue
        assert not report.fresh + report.skipped
        for blob, key in {
            "fpn_inner_res3_3_sum_lateral_w": "backbone.fpn.fpn_inner2.0.weight",
            "fpn_res5_2_sum_gn_b": "backbone.fpn.fpn_layer4.1.bias",
            "head_conv2_w": "roi_heads.box.feature_extractor.xconvs.3.weight",
            "head_conv4_gn_s": "roi_heads.box.feature_extractor.xconvs.10.weight",
            "_[mask]_fcn3_gn_s": "roi_heads.mask.feature_extractor.mask_fcn3.1.weight",
        }.items():
            assert state[key].item() == blobs[blob].item()


def python_2_pickle():
    raw = ARRAY.tobytes()
    return (
        b"\x80\x02}U\x05blobs}U\x07conv1_wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x02K\x03\x86cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<i", len(raw))
        + raw
        + b"tbss."
    )


BLOBS = {"conv1_w": ARRAY, "conv1_w_momentum": ARRAY, "lr": np.float32(1), "cfg": "text"}
PICKLES = {f"protocol {n}": pickle.dumps(BLOBS, n) for n in (0, 2, 4, 5)} | {
    "python 2": python_2_pickle(),
    "big-endian": pickle.dumps({"blobs": {"conv1_w": ARRAY.astype(">f4")}}, 2),
}


@pytest.mark.parametrize("kind", PICKLES)
def test_pickles_of_any_age_are_read(tmp_path, kind):
    (file := tmp_path / "R-50.pkl").write_bytes(PICKLES[kind])
    state = read_source(str(file), None)["model"]
    assert {k: v.tolist() for k, v in state.items()} == {"stem.conv1.weight": ARRAY.tolist()}
    for length in range(0, len(PICKLES[kind]), 7):
        file.write_bytes(PICKLES[kind][:length])
        with pytest.raises(InputError, match=r"R-50\.pkl"):
            read_checkpoint(file)


def test_a_pickle_brings_its_epsilon_but_not_a_stride():
    assert import_blobs({"res_conv1_bn_s": ARRAY})["conventions"] == {"MODEL.FROZEN_BN_EPS": 0}
    assert import_blobs({"conv1_gn_s": ARRAY})["conventions"] == {}


@pytest.mark.parametrize("suffix", [".pkl", ".pth"])
def test_no_code_runs(tmp_path, suffix):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for extra in (Maker(), np.array([None])):
        with open(file := tmp_path / f"model{suffix}", "wb") as stream:
            (pickle.dump if suffix == ".pkl" else torch.save)({"extra": extra}, stream)
        with pytest.raises(InputError, match="holds Python objects"):
            read_checkpoint(file)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_the_usual_extras_of_old_checkpoints_load(tmp_path, zipped):
    extras = {
        "cfg": CfgNode({"MODEL": {"MASK_ON": True}}),
        "args": argparse.Namespace(lr=0.1),
        "milestones": Counter([3, 5]),
        "best": np.float64(0.3),
    }
    content = {"model": {"w": torch.ones(1)}, "array": ARRAY, "none": np.zeros(0), **extras}
    torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=zipped)
    before = set(torch.serialization.get_safe_globals())
    checkpoint = read_checkpoint(tmp_path / "old.pth")
    assert {key: checkpoint[key] for key in extras} == extras
    assert np.array_equal(checkpoint["array"], ARRAY)
    assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e2e_mask_rcnn_R_50_FPN_1x", "e2e_mask_rcnn_R_50_C4_1x"])
def test_a_detector_of_the_original_resumes(tmp_path, name):
    cfg = tiny_config(name, {"MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 64, "SOLVER.STEPS": (5,)})
    model = build_detection_model(cfg)
    trained = [p for p in model.parameters() if p.requires_grad]
    momenta = {id(p): {"momentum_buffer": torch.randn(p.shape)} for p in trained}
    groups = [{"params": [id(p)], "lr": 1.0, "momentum": 0.9} for p in trained]
    content = {
        "model": {f"module.{key}": value for key, value in model.state_dict().items()},
        "optimizer": {"state": momenta, "param_groups": groups},
        "scheduler": {"milestones": (60000,), "base_lrs": [1.0] * len(groups), "last_epoch": 7},
        "iteration": 7,
    }
    torch.save(content, tmp_path / "model_0000007.pth", _use_new_zipfile_serialization=False)
    (tmp_path / "last_checkpoint").write_text("./model_0000007.pth")
    optimizer = make_optimizer(cfg, model)
    run = DetectronCheckpointer(cfg, model, optimizer, make_lr_scheduler(cfg, optimizer), tmp_path)
    assert run.load() == {"iteration": 7}
    assert optimizer.param_groups[0]["lr"] == pytest.approx(cfg.SOLVER.BASE_LR * cfg.SOLVER.GAMMA)
    for p in trained:
        assert torch.equal(optimizer.state[p]["momentum_buffer"], momenta[id(p)]["momentum_buffer"])
