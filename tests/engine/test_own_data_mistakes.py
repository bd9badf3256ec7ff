"""Less usual ways through `train --data`, and from a run's folder to its weights."""

import pytest
import torch
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer

pytestmark = pytest.mark.slow

BOX = "0 0.5 0.5 0.4 0.4"


@pytest.fixture
def yolo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(labels):
        for name in ("images", "labels"):
            (tmp_path / "pets" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (64, 64), (number, 0, 0)).save(f"pets/images/{number}.png")
            (tmp_path / f"pets/labels/{number}.txt").write_text(labels)
        return tmp_path / "pets"

    return write


def test_an_emptied_training_list_is_refused(yolo):
    with pytest.raises(InputError, match="TRAIN is empty"):
        plan_for_data(yolo(BOX), None, ["DATASETS.TRAIN", "()"])


def test_data_without_labels_is_not_blamed_on_the_split(yolo):
    with pytest.raises(InputError, match="no image has a usable box. Add the labels"):
        plan_for_data(yolo(""))


def test_a_retinanet_gets_room_for_crowded_images(yolo):
    saved = flatten(tiny_config("retinanet/retinanet_R-50-FPN_1x"))
    torch.save({"model": {"bias": torch.zeros(1)}, "config": saved}, "start.pth")
    crowded = "".join(f"0 {0.3 + n / 500} 0.5 0.4 0.4\n" for n in range(120))
    cfg = plan_for_data(yolo(crowded), None, ["MODEL.WEIGHT", "start.pth"]).cfg
    assert cfg.MODEL.RETINANET_ON and cfg.TEST.DETECTIONS_PER_IMG >= 120


def test_declined_keypoints_do_not_choose_the_weights(yolo, monkeypatch):
    monkeypatch.setattr("maskrcnn_benchmark.runs.recipe.read_source", lambda *_: {"model": {}})
    monkeypatch.setattr("maskrcnn_benchmark.runs.starts.read_source", lambda *_: {"model": {}})
    data = yolo(f"{BOX} 0.5 0.5 2")
    (data / "data.yaml").write_text("train: images\nnames: [cat]\nkpt_shape: [1, 3]\n")
    assert "keypointrcnn" in plan_for_data(data).cfg.MODEL.WEIGHT
    assert "maskrcnn" in plan_for_data(data, None, ["MODEL.KEYPOINT_ON", False]).cfg.MODEL.WEIGHT


def test_a_folder_without_weights_is_no_model(maskrcnn, yolo):
    data = yolo(BOX)
    code, text = maskrcnn("train", "--data", data, "MODEL.WEIGHT", data)
    assert code == 2 and "There is no checkpoint in" in text and "a run's OUTPUT_DIR" in text
    code, text = maskrcnn("test", "--ckpt", data)
    assert code == 2 and f"There is no checkpoint in {data}" in text


def test_export_finds_a_checkpoint_that_was_copied_to_a_folder(maskrcnn, tmp_path):
    output = tmp_path / "model.safetensors"
    code, text = maskrcnn("export", tmp_path, "--output", output)
    assert code == 2 and "no checkpoint in" in text
    cfg = tiny_config()
    contents = DetectronCheckpointer(cfg, build_detection_model(cfg)).contents()
    torch.save(contents, tmp_path / "model_best.pth")
    assert maskrcnn("export", tmp_path, "--output", output)[0] == 0 and output.is_file()
