"""A run folder as the first release wrote it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import CHECKOUT, rows
from hotcoco import mask as coco_mask

pytestmark = pytest.mark.slow

RECORDED = CHECKOUT / "tests/fixtures/format_1"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RECORDED, tmp_path / "copy"))
    shutil.rmtree("run/inference")


def detections(folder, task):
    return json.loads(Path(folder, f"inference/val/{task}.json").read_text())


def test_it_gives_the_recorded_detections(maskrcnn):
    code, text = maskrcnn("test", "--ckpt", "run/model_final.pth", "MODEL.DEVICE", "cpu")
    assert code == 0, text
    assert len(detections(RECORDED / "run", "bbox")) > 10
    for found, old in zip(
        detections("run/scores_1", "bbox"), detections(RECORDED / "run", "bbox"), strict=True
    ):
        assert (found["image_id"], found["category_id"]) == (old["image_id"], old["category_id"])
        assert found["bbox"] == pytest.approx(old["bbox"], abs=1e-2)
        assert found["score"] == pytest.approx(old["score"], abs=1e-4)
    for found, old in zip(
        detections("run/scores_1", "segm"), detections(RECORDED / "run", "segm"), strict=True
    ):
        first, second = (coco_mask.decode(each["segmentation"]) for each in (found, old))
        assert (first != second).sum() <= 2  # Pixels at the threshold depend on the CPU.


def test_it_resumes_with_its_momentum(maskrcnn):
    before = torch.load("run/model_final.pth", weights_only=True)
    command = "train", "--config-file", "run/config.yml", "--skip-test", "SOLVER.MAX_ITER", 301
    code, text = maskrcnn(*command, "SOLVER.WEIGHT_DECAY", 0.0)
    assert code == 0 and "Resuming after step 300" in text, text
    assert rows("run")[:-1] == rows(RECORDED / "run") and rows("run")[-1]["iteration"] == 301
    after = torch.load("run/model_final.pth", weights_only=True)
    assert after["class_names"] == ["circle", "square", "triangle", "star"]
    assert after["trainer"]["images"] == 602

    # Where the step has no gradient, only the saved momentum can be left.
    old, new = (
        torch.cat([state["momentum_buffer"].flatten() for _, state in sorted(states.items())])
        for states in (before["optimizer"]["state"], after["optimizer"]["state"])
    )
    assert (torch.isclose(new, 0.9 * old, atol=0) & (old != 0)).sum() > 100


def test_a_checkpoint_cannot_name_code_to_run(maskrcnn):
    Path("catalog.py").write_text("open('ran', 'w').close()")
    checkpoint = torch.load("run/model_final.pth", weights_only=True)
    checkpoint["config"] |= {"PATHS_CATALOG": "catalog.py", "DATASETS.TEST": ("their_val",)}
    torch.save(checkpoint, "theirs.pth")
    code, text = maskrcnn("test", "--ckpt", "theirs.pth", "MODEL.DEVICE", "cpu")
    assert not Path("ran").exists()
    assert code == 2 and "their_val" in text
