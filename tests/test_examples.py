"""Each program in `examples/` runs from its config, and resumes exactly."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import CHECKOUT, branch, final, launch, rows
from PIL import Image
from tiny import THIN, tiny_config, tiny_data, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.structures.image_list import to_image_list

pytestmark = pytest.mark.slow

EXAMPLES = CHECKOUT / "examples"
COMMON = {"DTYPE": "float32", "SOLVER.CHECKPOINT_PERIOD": 1}


def assert_same(first, second):
    for ours, theirs in ((first["model"], second["model"]), *kept_tensors(first, second)):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def kept_tensors(*checkpoints):
    kept = [checkpoint["trainer"]["step"].get("kept", {}) for checkpoint in checkpoints]
    return [[parts[name].get("state", parts[name]) for parts in kept] for name in kept[0]]


def run_and_resume(name, settings, folder, steps=(2,)):
    def run(output):
        more = COMMON | settings | {"OUTPUT_DIR": str(output)}
        train(tiny_config(EXAMPLES / f"{name}.yaml", more), 0, False)
        return final(output)

    whole = run(folder / "whole")
    for step in steps:
        assert_same(whole, run(branch(folder / "whole", step, folder / f"from{step}")))
    return torch.load(folder / "whole/model_0000002.pth", weights_only=True), whole


def changed(before, after, prefix=""):
    return any(not before[k].equal(after[k]) for k in before if k.startswith(prefix))


def images_of(shapes, split):
    return Path(shapes["DATASETS.TRAIN"][0]).parents[1] / split


@pytest.fixture(scope="module")
def teacher(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    settings = {"OUTPUT_DIR": str(folder), "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 24}
    train(tiny_config("quickstart", shapes | settings | {"SOLVER.MAX_ITER": 1}), 0, False, True)
    return folder


def test_a_custom_backbone_and_head(shapes, tmp_path):
    middle, end = run_and_resume("custom_model", shapes, tmp_path)
    assert changed(middle["model"], end["model"], "roi_heads.fill.")
    assert changed(middle["model"], end["model"], "backbone.stages.")
    assert min(row["loss_fill"] for row in rows(tmp_path / "whole")) > 0
    found = torch.load(tmp_path / "whole/inference/val/predictions.pth", weights_only=False)
    assert [len(boxes.get_field("fill")) == len(boxes) > 0 for boxes in found] == [True] * 5
    detector = Detector.load(tmp_path / "whole", {"IMPORTS": EXAMPLES / "custom_model.py"})
    assert detector.cfg.MODEL.FILL.LOSS_WEIGHT == 0.5


def test_distillation(shapes, teacher, tmp_path):
    ends = run_and_resume("distillation", shapes | {"DISTIL.TEACHER": teacher}, tmp_path)
    middle, end = (checkpoint["trainer"]["step"]["kept"] for checkpoint in ends)
    assert changed(middle["adapter"], end["adapter"])
    assert not changed(final(teacher)["model"], end["teacher"])
    assert min(row["loss_distil"] for row in rows(tmp_path / "whole")) > 0


def test_domain_adaptation(shapes, tmp_path):
    settings = {"ADAPT.IMAGES": images_of(shapes, "val"), "SOLVER.ACCUMULATE_STEPS": 2}
    ends = run_and_resume("domain_adaptation", shapes | settings, tmp_path)
    middle, end = (checkpoint["trainer"]["step"]["kept"] for checkpoint in ends)
    assert changed(middle["discriminator"], end["discriminator"])
    assert end["batches 1"] == {"drawn": 8}


def test_two_phases(shapes, tmp_path):
    other = tiny_data(tmp_path / "other", train=3, val=2)["DATASETS.TEST"]
    settings = shapes | {"PHASE_2.START": 2, "PHASE_2.TRAIN": other}
    middle, end = run_and_resume("two_phases", settings, tmp_path, steps=(1, 3))
    assert not changed(middle["model"], end["model"], "backbone.")
    assert changed(middle["model"], end["model"], "roi_heads.")
    same_data = COMMON | settings | {"PHASE_2.TRAIN": shapes["DATASETS.TRAIN"]}
    same_data["OUTPUT_DIR"] = str(branch(tmp_path / "whole", 2, tmp_path / "same"))
    train(tiny_config(EXAMPLES / "two_phases.yaml", same_data), 0, False, True)
    assert changed(final(tmp_path / "same")["model"], end["model"], "roi_heads.")


FOUR = {"INPUT.PIXEL_STD": [0.25] * 4}


def test_rgbd(shapes, tmp_path):
    root = shutil.copytree(images_of(shapes, ""), tmp_path / "data")
    for path in [*root.glob("train/*"), *root.glob("val/*")]:
        depth = root / "depth" / path.relative_to(root).with_suffix(".png")
        depth.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 257).save(depth)
    settings = FOUR | {"RGBD.ROOT": root, "INPUT.SCALE_JITTER": (0.7, 1.5), "INPUT.HUE": 0.1}
    middle, end = run_and_resume("rgbd", settings, tmp_path)
    before, after = (c["model"]["backbone.body.stem.conv1.weight"] for c in (middle, end))
    assert after.shape[1] == 4 and not before[:, 3].equal(after[:, 3])


@pytest.mark.parametrize("bgr", [False, True])
def test_rgb_weights_start_an_rgbd_model_unchanged(teacher, bgr):
    settings = {"MODEL.WEIGHT": teacher / "model_final.pth", "OUTPUT_DIR": ""}
    settings |= {"MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 24, "INPUT.TO_BGR255": bgr}
    three = {"INPUT.PIXEL_STD": [0.25] * 3}
    rgb = start_run(tiny_config("quickstart", settings | three)).model.eval()
    rgbd = start_run(tiny_config(EXAMPLES / "rgbd.yaml", settings | FOUR)).model.eval()
    images = to_image_list(torch.rand(1, 4, 64, 64))
    wanted = rgb.features(to_image_list(images.tensors[:, :3]))
    torch.testing.assert_close(rgbd.features(images), wanted)
    torch.testing.assert_close(rgbd.input_adapter(images)[:, 3], images.tensors[:, 3])


def test_the_examples_name_what_they_lack(shapes):
    cfg = tiny_config(EXAMPLES / "two_phases.yaml", shapes | {"OUTPUT_DIR": ""})
    with pytest.raises(InputError, match="PHASE_2.TRAIN is empty"):
        train(cfg, 0, False)
    settings = FOUR | {"RGBD.ROOT": images_of(shapes, ""), "OUTPUT_DIR": ""}
    with pytest.raises(InputError, match="depth.*png is missing"):
        train(tiny_config(EXAMPLES / "rgbd.yaml", settings), 0, False)


def test_four_means_need_four_channels(shapes):
    cfg = tiny_config(EXAMPLES / "rgbd.yaml", shapes | FOUR | {"OUTPUT_DIR": ""})
    with pytest.raises(InputError, match="read as RGB"):
        train(cfg, 0, False)


def test_a_second_loader_and_two_phases_resume_on_two_ranks(shapes, tmp_path):
    settings = THIN | shapes | COMMON | {"ADAPT.IMAGES": images_of(shapes, "val")}
    settings |= {"IMPORTS": EXAMPLES / "domain_adaptation.py", "SOLVER.STEP": "adapt"}
    settings |= {"PHASE_2.START": 3, "PHASE_2.TRAIN": shapes["DATASETS.TEST"]}
    settings |= {"MODEL.RESNETS.NORM": "SyncBN"}  # Else each rank has statistics of its own.
    command = ["-m", "maskrcnn_benchmark", "train", "--skip-test", "--config-file"]
    command += [EXAMPLES / "two_phases.yaml", *words(settings), "OUTPUT_DIR"]
    launch(*command, tmp_path / "whole")
    launch(*command, branch(tmp_path / "whole", 2, tmp_path / "parts"))
    assert_same(final(tmp_path / "whole"), final(tmp_path / "parts"))
