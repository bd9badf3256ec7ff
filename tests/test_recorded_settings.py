"""Commands resolve to the settings that are stored here, so a refactoring cannot change a run.

Only the keys that differ from the defaults are stored. After a deliberate change, record them anew:

    MASKRCNN_RECORD=1 python -m pytest tests/test_recorded_settings.py
"""

import json
import os
import runpy
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
import yaml
from commands import branch
from PIL import Image
from published import published_weights, zeros
from small_hub import save_small
from tiny import THIN, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.config import cfg, default_config
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.engine.loop import Trainer

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("fixtures") / "settings.json"

# The commands run in a folder that holds their data and weights.
THIN_MODEL = shlex.join(
    words({key: value for key, value in THIN.items() if "CHANNELS" in key or "_DIM" in key})
)
SCRATCH = f"{THIN_MODEL} MODEL.RESNETS.WIDTH_PER_GROUP 8 MODEL.WEIGHT ''"
CONFIG_FILE = f"--config-file e2e_mask_rcnn_R_18_FPN_1x {SCRATCH}"
NAMED_DATA = (
    "DATASETS.TRAIN [shapes/annotations/instances_train.json] "
    "DATASETS.TEST [shapes/annotations/instances_val.json] MODEL.ROI_BOX_HEAD.NUM_CLASSES 5"
)
FINISHED_RUN = (
    f"--data shapes {SCRATCH} MODEL.ROI_MASK_HEAD.CONV_LAYERS [8] DTYPE float32 "
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST 20 DATALOADER.NUM_WORKERS 0 SOLVER.IMS_PER_BATCH 2 "
    "SOLVER.MAX_ITER 2 SOLVER.CHECKPOINT_PERIOD 1 SOLVER.EVALUATIONS 0"
)

NEW_RUNS = {
    "coco weights": "--data shapes",
    "keypoints": "--data keypoints",
    "imagenet weights by name": "--data shapes MODEL.WEIGHT hf://timm/resnet18.a1_in1k",
    "small weights in a file": "--data shapes MODEL.WEIGHT resnet18.pth",
    "no weights": f"--data shapes {SCRATCH}",
    "a run's model": "--data cells MODEL.WEIGHT finished/model_final.pth",
    "hub detector": "--data shapes MODEL.WEIGHT d_fine",
    "hub segmenter": "--data shapes MODEL.WEIGHT rf_detr_seg SOLVER.BASE_LR 0.0003",
    "hub detector without --data": f"MODEL.WEIGHT detr {NAMED_DATA}",
    "config file": f"{CONFIG_FILE} {NAMED_DATA}",
    "config file with --data": f"--data shapes {CONFIG_FILE}",
    "a run's config file": "--config-file finished/config.yml INPUT.MIN_SIZE_TEST 640",
    "reference batch": (
        f"{CONFIG_FILE} {NAMED_DATA} SOLVER.REFERENCE_BATCH 16 SOLVER.IMS_PER_BATCH 4"
    ),
    "epochs": f"--data shapes {SCRATCH} SOLVER.MAX_EPOCHS 7 SOLVER.WARMUP_EPOCHS 2",
    "time budget and batch": f"--data shapes {SCRATCH} SOLVER.MAX_MINUTES 5 SOLVER.IMS_PER_BATCH 2",
    "raised size": f"--data shapes {SCRATCH} INPUT.MIN_SIZE_TRAIN [640] INPUT.MIN_SIZE_TEST 640",
    "raised size in a config file": f"{CONFIG_FILE} {NAMED_DATA} INPUT.MIN_SIZE_TEST 1500",
    "tiles": f"--data large {SCRATCH}",
    "deep images": f"--data cells {SCRATCH}",
    "several data sets": f"--data shapes --data squares {SCRATCH}",
    "hold-out": f"--data unsplit {SCRATCH}",
    "classifier": "--data colours --config-file pretrain/cifar10_speedrun SOLVER.MAX_MINUTES 1",
}
WITHOUT_COCO_WEIGHTS = {
    "offline": "--data shapes",
    "offline with a config file": (
        f"--config-file finetune/mask_rcnn_R_18_FPN {NAMED_DATA} "
        "MODEL.WEIGHT torchvision://maskrcnn_resnet50_fpn "
        "MODEL.FALLBACK_WEIGHT hf://timm/resnet18.a1_in1k"
    ),
}
ON_A_GPU = {
    "gpu": "--data shapes",
    "gpu with small weights": "--data shapes MODEL.WEIGHT resnet18.pth",
    "gpu with a hub detector": "--data shapes MODEL.WEIGHT d_fine",
}
RESUMED = {
    "resumed": FINISHED_RUN,
    "resumed by its data alone": "--data shapes",
    "resumed with a change": "--data shapes SOLVER.BASE_LR 0.0005 SOLVER.LOG_PERIOD 7",
}


class Stopped(Exception):
    """Ends a run before its first step, when its settings are written."""


def run(command):
    """Run a command in this process, and then reset the global config."""
    try:
        main(shlex.split(command))
    finally:
        cfg.clear()
        cfg.update(default_config())


def write_squares(folder, side, dtype, splits=(("train", 2), ("val", 1))):
    """Write grey images of 12-pixel squares, with boxes and no masks."""
    rng = np.random.default_rng(0)
    (folder / "annotations").mkdir(parents=True)
    for split, count in splits:
        (folder / split).mkdir()
        images = []
        objects = []
        for number in range(count):
            pixels = np.full((side, side), 20, dtype)
            for x, y in rng.integers(side - 12, size=(9, 2)).tolist():
                pixels[y : y + 12, x : x + 12] = 3000 if dtype == np.uint16 else 200
                ids = {"id": len(objects) + 1, "image_id": number, "category_id": 1}
                objects.append(ids | {"bbox": [x, y, 12, 12]})
            Image.fromarray(pixels).save(folder / split / f"{number}.png")
            size = {"width": side, "height": side}
            images.append({"id": number, "file_name": f"{number}.png"} | size)
        categories = [{"id": 1, "name": "cell"}]
        content = {"images": images, "annotations": objects, "categories": categories}
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def write_keypoints(folder):
    write_shapes(folder, 4, 2)
    for file in (folder / "annotations").iterdir():
        content = json.loads(file.read_text())
        for category in content["categories"]:
            category["keypoints"] = ["top", "bottom"]
        for item in content["annotations"]:
            x, y, width, height = item["bbox"]
            item["keypoints"] = [x + width / 2, y + 1, 2, x + width / 2, y + height - 1, 2]
        file.write_text(json.dumps(content))


def write_colours(folder):
    for split, shade in (("train", 200), ("test", 150)):
        for name, colour in (("red", (shade, 0, 0)), ("blue", (0, 0, shade))):
            (folder / split / name).mkdir(parents=True)
            Image.new("RGB", (32, 32), colour).save(folder / split / name / "0.png")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with published_weights(tmp_path_factory.mktemp("published")) as site:
        yield site


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, site):
    """The folder of all data and weights, and of one finished run."""
    folder = tmp_path_factory.mktemp("settings").resolve()
    write_shapes(folder / "shapes", 8, 3)
    write_keypoints(folder / "keypoints")
    write_squares(folder / "squares", 128, np.uint8)
    write_squares(folder / "unsplit", 128, np.uint8, splits=[("train", 30)])
    write_squares(folder / "large", 2000, np.uint8)
    write_squares(folder / "cells", 160, np.uint16)
    write_colours(folder / "colours")
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18().state_dict(), folder / "resnet18.pth")
    for name in ("detr", "d_fine", "rf_detr_seg"):
        save_small(name, folder / name)
    with chdir(folder):
        run(f"train {FINISHED_RUN} SEED 0 MODEL.DEVICE cpu OUTPUT_DIR finished")
    return folder


@pytest.fixture(autouse=True)
def _stop_before_training(inputs, monkeypatch):
    def stop(self):
        raise Stopped

    monkeypatch.chdir(inputs)
    monkeypatch.setattr(Trainer, "run", stop)
    yield
    shutil.rmtree(inputs / "runs", ignore_errors=True)


@pytest.fixture
def gpu(monkeypatch):
    """A GPU of 12 GiB, as far as choosing the settings goes. Models stay on the CPU."""
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=12 * 2**30),
        "get_device_capability": lambda device: (8, 6),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("maskrcnn_benchmark.runs.recipe._usable_cores", lambda: 8)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, *_, **__: self)


def flat(tree, prefix=""):
    settings = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            settings |= flat(value, f"{prefix}{name}.")
        else:
            settings[prefix + name] = value
    return settings


def check(name, text):
    """Compare the settings in the YAML `text` with those that are stored under `name`."""
    defaults = flat(yaml.safe_load(default_config().dump())) | {"MODEL.DEVICE": "cpu"}
    settings = flat(yaml.safe_load(text))
    changed = {key: value for key, value in sorted(settings.items()) if value != defaults[key]}
    if "MODEL.HUB.CONFIG" in changed:  # The rest of it depends on the version of transformers.
        changed["MODEL.HUB.CONFIG"] = json.loads(changed["MODEL.HUB.CONFIG"])["model_type"]
    found = json.loads(json.dumps(changed).replace(f"{Path.cwd()}/", ""))
    if os.environ.get("MASKRCNN_RECORD"):
        record(name, found)
    assert found == json.loads(STORED.read_text())[name]


def record(name, settings):
    """Store one command's settings, a key on each line."""
    commands = json.loads(STORED.read_text()) | {name: settings}
    blocks = []
    for command, values in sorted(commands.items()):
        lines = [f'    "{key}": {json.dumps(value)}' for key, value in values.items()]
        blocks.append(f'  "{command}": {{\n' + ",\n".join(lines) + "\n  }")
    STORED.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def check_training(name, arguments, device="cpu"):
    """Start a run, and check the settings in the one folder under `runs`."""
    if "--data" not in arguments:
        arguments += " OUTPUT_DIR runs/named"
    with pytest.raises((Stopped, RuntimeError)) as caught:
        run(f"train {arguments} SEED 0 MODEL.DEVICE {device}")
    # The summary of a stopped run asks the GPU for its operators, which the stand-in cannot tell.
    if not isinstance(caught.value, Stopped) and not isinstance(caught.value.__context__, Stopped):
        raise caught.value
    (folder,) = Path("runs").iterdir()
    check(name, (folder / "config.yml").read_text())


@pytest.mark.parametrize("name", NEW_RUNS)
def test_a_new_run(name):
    check_training(name, NEW_RUNS[name])


@pytest.mark.parametrize("name", WITHOUT_COCO_WEIGHTS)
def test_a_run_whose_weights_cannot_be_downloaded(name, site, monkeypatch):
    monkeypatch.setattr(site, "has_coco", False)
    check_training(name, WITHOUT_COCO_WEIGHTS[name])


@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_run_on_a_gpu(name, gpu):
    check_training(name, f"{ON_A_GPU[name]} SOLVER.CUDA_GRAPHS False", device="cuda")


def test_detectron2s_weights_and_config(shared, inputs):
    case = json.loads(shared("detectron2/cases/cascade_mask_r50_fpn.json").read_text())
    write_configs = runpy.run_path(str(shared("detectron2/check.py")))["write_configs"]
    write_configs(case, inputs / "theirs")
    state = {key: zeros(shape) for key, shape in case["weights"]["shapes"].items()}
    torch.save({"model": state, "iteration": 9}, "theirs/model_final.pth")
    check_training("detectron2 weights", "--data shapes MODEL.WEIGHT theirs/model_final.pth")
    shutil.rmtree("runs")
    command = "--data shapes --config-file theirs/config.yaml MODEL.WEIGHTS theirs/model_final.pth"
    check_training("detectron2 config", f"{command} OUTPUT_DIR runs/named")


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run(name):
    Path("runs").mkdir()
    branch("finished", 1, "runs/shapes")
    check_training(name, RESUMED[name])


def test_a_lengthened_run():
    shutil.copytree("finished", "runs/shapes")
    check_training("lengthened", f"{FINISHED_RUN} SOLVER.MAX_ITER 6")


@pytest.mark.parametrize(
    "name, arguments",
    [("test", ""), ("test on other data", "--data keypoints INPUT.MIN_SIZE_TEST 480")],
)
def test_scoring_a_run(name, arguments):
    run(f"test finished --output runs/scores --label-images 0 {arguments} MODEL.DEVICE cpu")
    check(name, Path("runs/scores/config.yml").read_text())


@pytest.mark.parametrize(
    "name, overrides",
    [("predict", {}), ("predict at a raised size", {"INPUT.MIN_SIZE_TEST": 640})],
)
def test_predicting_with_a_run(name, overrides):
    check(name, Detector.load("finished", overrides, device="cpu").cfg.dump())
