"""Weights saved as safetensors work wherever their checkpoint does."""

import re

import pytest
import safetensors.torch
import torch
from tiny import tiny_config, tiny_data

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.storage import DamagedFileError, read_checkpoint, write_safetensors
from maskrcnn_benchmark.weights.trained import Trained


@pytest.mark.slow
def test_config_conventions_and_classes_come_back(tmp_path):
    """The heads of a C4 model share their tensors."""
    cfg = tiny_config("e2e_mask_rcnn_R_50_C4_1x", {"OUTPUT_DIR": str(tmp_path)})
    model = build_detection_model(cfg).to(memory_format=torch.channels_last)
    model.adopt({"MODEL.FROZEN_BN_EPS": 1e-3, "INPUT.PIXEL_MEAN": [1.0, 2.0, 3.0]})
    model.class_names, model.class_ids = ["007", "größe", 'a "b"', "猫"], [3, 5, 8, 13]
    path = tmp_path / "weights.safetensors"
    write_safetensors(path, DetectronCheckpointer(cfg, model).contents(iteration=7))

    checkpoint = read_checkpoint(path)
    assert "iteration" not in checkpoint and "PATHS_CATALOG" not in checkpoint["config"]
    trained = Trained(path, None, ["MODEL.DEVICE", "cpu"])
    again = trained.cfg
    assert flatten(again) == flatten(cfg)
    loaded = trained.build()
    assert loaded.conventions == model.conventions
    assert (loaded.class_names, loaded.class_ids) == (model.class_names, model.class_ids)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_export_predicts_as_its_run_and_holds_no_path(tmp_path):
    secret = tmp_path / "secret"
    data = tiny_data(secret, 2, 2)
    settings = {"OUTPUT_DIR": str(secret / "run"), "MODEL.FALLBACK_WEIGHT": str(secret / "a.pth")}
    train(tiny_config(settings=data | settings | {"SOLVER.MAX_ITER": 1}), 0, False)
    run = Detector.load(secret / "run", {"MODEL.CLASS_NAMES": data["DATASETS.TRAIN"]})
    file = run.export(tmp_path / "model.safetensors")
    with safetensors.safe_open(file, "pt") as opened:
        metadata = str(opened.metadata())
    assert "secret" not in metadata and not re.search(r"/\w+/", metadata.split("data_record")[0])

    exported = Detector.load(file)
    ours, theirs = (model.predict(textured(80, 96), 0) for model in (run, exported))
    assert ours.to_coco() == theirs.to_coco() != []
    assert record_of(exported.model).trained == record_of(run.model).trained != b""


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/home/me/a.json", "~/a.json", "C:\\me\\a.json"])
def test_a_path_in_a_key_of_the_users_is_refused(tmp_path, path):
    cfg = tiny_config()
    cfg.MODEL.ANCHOR_FILES = [path]
    with pytest.raises(InputError, match="MODEL.ANCHOR_FILES is"):
        Detector(cfg, build_detection_model(cfg)).export(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["{", "3", '{"format_version": "1"}', '{"config": []}'])
def test_damaged_metadata_is_named(tmp_path, text):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"a": torch.ones(1)}, path, {"maskrcnn_benchmark": text})
    with pytest.raises(DamagedFileError, match="weights.safetensors"):
        read_checkpoint(path)
