import json
import re

import pytest
import torch
from commands import launch, rows
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError, TrainingError
from maskrcnn_benchmark.reporting.history import read_summary

pytestmark = pytest.mark.slow

CONFIG = "e2e_mask_rcnn_R_18_FPN_1x"
LOG_LINE = re.compile(
    r"maskrcnn_benchmark.trainer INFO: eta: \d+:\d\d:\d\d  iter: 4  loss: [\d.]+ \([\d.]+\)  "
    r".*time: .*data: .*lr: 0.001000  max mem: \d+"
)


def run(shapes, folder, settings=None, skip_test=True):
    cfg = tiny_config(CONFIG, shapes | {"OUTPUT_DIR": str(folder)} | (settings or {}))
    return train(cfg, 0, False, skip_test)


def test_the_run_folder(shapes, tmp_path):
    run(shapes, tmp_path, {"SOLVER.CHECKPOINT_PERIOD": 2}, skip_test=False)
    names = "config.yml labels.json last_checkpoint model_0000002.pth model_final.pth tensorboard"
    assert {path.name for path in tmp_path.iterdir()} >= set(names.split())
    assert LOG_LINE.search((tmp_path / "log.txt").read_text())
    assert [row["iteration"] for row in rows(tmp_path)] == [1, 2, 3, 4]
    for row in rows(tmp_path):
        terms = [value for name, value in row.items() if name.startswith("loss_")]
        assert len(terms) == 5 and row["loss"] == pytest.approx(sum(terms))
        assert 0 < row["data_seconds"] < row["step_seconds"]
    summary = read_summary(tmp_path)
    assert (summary["status"], summary["iteration"]) == ("completed", 4)
    assert summary["operators"] == "native" and list(summary["results"]["val"]) == ["bbox", "segm"]
    saved = torch.load(tmp_path / "model_final.pth", weights_only=True)
    assert saved["class_names"] == ["circle", "square", "triangle", "star"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_longer_schedule_resumes_exactly(shapes, tmp_path, dtype):
    settings = {"DTYPE": dtype, "SOLVER.CLIP_GRAD_NORM": 1, "SOLVER.ACCUMULATE_STEPS": 2}
    whole = run(shapes, tmp_path / "whole", settings)
    run(shapes, tmp_path / "parts", settings | {"SOLVER.MAX_ITER": 1})
    parts = run(shapes, tmp_path / "parts", settings)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)
    losses = [[row["loss"] for row in rows(tmp_path / name)] for name in ("whole", "parts")]
    assert losses[0] == losses[1] and len(losses[0]) == 4


@pytest.mark.parametrize(
    ("mask_on", "mask_target", "ending"),
    [
        (True, 0, ("target_reached", 4)),
        (True, 1, ("completed", 5)),
        (False, 1, ("target_reached", 4)),
    ],
)
def test_early_exit_needs_every_scored_target(shapes, tmp_path, mask_on, mask_target, ending):
    settings = {"PER_EPOCH_EVAL": True, "MODEL.MASK_ON": mask_on, "SOLVER.MAX_ITER": 5}
    run(shapes, tmp_path, settings | {"MLPERF.MIN_BBOX_MAP": 0, "MLPERF.MIN_SEGM_MAP": mask_target})
    summary = read_summary(tmp_path)
    assert (summary["status"], summary["iteration"]) == ending
    assert torch.load(tmp_path / "model_final.pth")["iteration"] == ending[1]


def test_divergence_names_the_step_and_saves_nothing_bad(shapes, tmp_path):
    settings = {"SOLVER.BASE_LR": 1e9, "SOLVER.MAX_ITER": 20, "SOLVER.CHECKPOINT_PERIOD": 1}
    with pytest.raises(TrainingError, match=r"step \d+.*SOLVER.BASE_LR"):
        run(shapes, tmp_path, settings)
    assert read_summary(tmp_path)["status"] == "failed"
    assert (tmp_path / "model_0000001.pth").exists()
    for path in tmp_path.glob("*.pth"):
        assert all(tensor.isfinite().all() for tensor in torch.load(path)["model"].values())


def test_two_ranks_stop_together_and_score_as_one(shapes, tmp_path, maskrcnn):
    settings = THIN | shapes | {"OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": 9}
    settings |= {"PER_EPOCH_EVAL": True, "MLPERF.MIN_BBOX_MAP": 0, "MLPERF.MIN_SEGM_MAP": 0}
    arguments = "tools/train_net.py", "--config-file", CONFIG, *words(settings)
    launch(*arguments, "TEST.IMS_PER_BATCH", 2, launcher="torch.distributed.launch")
    summary = read_summary(tmp_path)
    assert (summary["status"], summary["iteration"]) == ("target_reached", 4)
    found = tmp_path / "inference/val"
    together = json.loads((found / "segm.json").read_text())

    checkpoint = tmp_path / "model_final.pth"
    assert maskrcnn("test", "--ckpt", checkpoint, "TEST.IMS_PER_BATCH", 1)[0] == 0
    found = tmp_path / "scores_1/inference/val"
    assert json.loads((found / "segm.json").read_text()) == together != []
    assert json.loads((found / "results.json").read_text())["results"] == summary["results"]["val"]


def test_doctor_names_the_kernels(maskrcnn):
    code, text = maskrcnn("doctor")
    assert code == 0 and re.search(r"native kernels: .*roi_align", text)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["SOLVER.BASE_RL", "1"], "Did you mean SOLVER.BASE_LR"),
        (["MODEL.ROI_BOX_HEAD.NUM_CLASSES", "2"], "Set it to 5"),
        (["OUTPUT_DIR", __file__], "Choose another OUTPUT_DIR"),
        (["MODEL.WEIGHT", "absent.pth"], "absent.pth does not exist"),
    ],
)
def test_bad_input_gets_one_message(shapes, tmp_path, maskrcnn, more, message):
    settings = words(THIN | shapes | {"OUTPUT_DIR": tmp_path})
    code, text = maskrcnn("train", "--config-file", CONFIG, *settings, *more)
    assert code == 2 and message in text and "Traceback" not in text


def test_a_raised_target_is_trained_towards(shapes, tmp_path):
    settings = {"PER_EPOCH_EVAL": True, "MODEL.MASK_ON": False, "SOLVER.MAX_ITER": 5}
    for target, ending in [(0, 4), (0, 4), (1, 5)]:
        run(shapes, tmp_path, settings | {"MLPERF.MIN_BBOX_MAP": target})
        assert read_summary(tmp_path)["iteration"] == ending
    assert [row["iteration"] for row in rows(tmp_path, "val/bbox/AP")] == [4]


def test_another_model_may_not_resume(shapes, tmp_path):
    run(shapes, tmp_path, {"SOLVER.MAX_ITER": 1})
    with pytest.raises(InputError, match="differ in roi_heads.mask"):
        run(shapes, tmp_path, {"MODEL.MASK_ON": False})
