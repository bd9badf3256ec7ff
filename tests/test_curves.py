"""Seeded runs give the losses that are stored here, so a refactoring cannot change training.

After a deliberate change of the numbers, record them anew:

    MASKRCNN_RECORD=1 python -m pytest tests/test_curves.py
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import rows
from PIL import Image
from published import TIMM_RESNET, published_weights
from small_hub import save_small
from tiny import THIN, tiny_config, tiny_data, words

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.modeling.detector.rcnn_recipe import RcnnRecipe

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("fixtures") / "curves"
# AVX2, AVX, SSE4.1 and scalar kernels, the fallback operators and a second thread change the
# losses by under a thousandth of this.
TOLERANCE = {"rel": 1e-3, "abs": 1e-4}
RUN = {
    "DTYPE": "float32",
    "SAVE_CHECKPOINTS": False,
    "SOLVER.MAX_ITER": 8,
    "SOLVER.BASE_LR": 0.01,
    "SOLVER.STEPS": (6,),
    "INPUT.MIN_SIZE_TRAIN": (64, 80),
}
SMALL = {"MODEL.BACKBONE.CONV_BODY": "R-18-FPN"}
MODELS = {
    "mask_rcnn": ("e2e_mask_rcnn_R_18_FPN_1x", {"INPUT.BRIGHTNESS": 0.2}),
    "cascade": ("e2e_cascade_mask_rcnn_R_50_FPN_1x", SMALL),
    "keypoint_rcnn": (
        "e2e_keypoint_rcnn_R_50_FPN_1x",
        SMALL | {"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": 2},
    ),
    "retinanet": (
        "retinanet/retinanet_R-50-FPN_1x",
        {"MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET", "INPUT.SCALE_JITTER": (0.8, 1.5)},
    ),
    "classifier": (
        "pretrain/cifar10_speedrun",
        {"MODEL.SPEEDY.WIDTHS": (8, 8, 16), "SOLVER.IMS_PER_BATCH": 8, "INPUT.PIXEL_STD": [1] * 3},
    ),
}
RECIPE_RUN = {
    "SEED": 0,
    "DTYPE": "float32",
    "MODEL.DEVICE": "cpu",
    "SAVE_CHECKPOINTS": False,
    "DATASETS.TEST": (),
    "DATASETS.HOLD_OUT": 0,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.MAX_ITER": 8,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.LOG_PERIOD": 1,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Shapes with two keypoints each, and their crops in a folder for each class."""
    folder = tmp_path_factory.mktemp("curves")
    file = Path(tiny_data(folder)["DATASETS.TRAIN"][0])
    content = json.loads(file.read_text())
    for category in content["categories"]:
        category["keypoints"] = ["left_side", "right_side"]
    for item in content["annotations"]:
        x, y, width, height = item["bbox"]
        item["keypoints"] = [x + width / 4, y + height / 2, 2, x + width * 0.75, y + height / 2, 2]
        image = Image.open(folder / f"train/train_{item['image_id']:05d}.jpg")
        (place := folder / f"crops/{item['category_id']}").mkdir(parents=True, exist_ok=True)
        image.crop((x, y, x + width, y + height)).save(place / f"{item['id']}.png")
    file.write_text(json.dumps(content))
    return {"detector": str(file), "classifier": str(folder / "crops")}


def truncating_blend(first, second, share):
    start, end = np.float32(first), np.float32(second)
    return Image.fromarray(np.uint8((start + np.float32(share) * (end - start)).clip(0, 255)))


@pytest.mark.parametrize("model", MODELS)
def test_the_losses_are_the_stored_ones(model, data, tmp_path, monkeypatch):
    # A change of brightness is a blend, which Pillow 12 truncates and Pillow 13 rounds.
    monkeypatch.setattr(Image, "blend", truncating_blend)
    name, settings = MODELS[model]
    places = {"DATASETS.TRAIN": [data.get(model, data["detector"])], "DATASETS.TEST": []}
    train(tiny_config(name, RUN | settings | places | {"OUTPUT_DIR": tmp_path}), 0, False)
    check_curves(model, tmp_path)


@pytest.fixture
def fine_tune(maskrcnn, shapes, tmp_path):
    """Run `train --data` from some weights, check its curves, and give its config."""

    def run(name, weights, settings):
        folder = tmp_path / "run"
        settings = RECIPE_RUN | settings | {"MODEL.WEIGHT": weights, "OUTPUT_DIR": folder}
        code, said = maskrcnn("train", "--data", *shapes["DATASETS.TRAIN"], *words(settings))
        assert code == 0, said
        check_curves(name, folder)
        return load_config(folder / "config.yml")

    return run


def test_the_losses_of_the_small_recipe(fine_tune, tmp_path, monkeypatch):
    # Muon would use bfloat16 on some processors, and give other numbers there.
    for check in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, check, lambda: False)
    few_samples = {key: value for key, value in THIN.items() if "_TOP_N" in key or "_PER_IM" in key}
    small_images = {"INPUT.MIN_SIZE_TRAIN": (96,), "INPUT.CROP_SIZE": (64, 64)}
    # Large random kernels would not suit their norms' statistics, so any size counts as large.
    monkeypatch.setattr(RcnnRecipe, "large_kernels", 1e-3)
    with published_weights(tmp_path / "published", has_large_kernels=False):
        cfg = fine_tune("small_recipe", f"hf://{TIMM_RESNET}", few_samples | small_images)
    assert cfg.SOLVER.OPTIMIZER == "muon"
    assert cfg.INPUT.FAST_TRAIN and cfg.INPUT.COPY_PASTE_PROB_TRAIN


@pytest.mark.parametrize("model", ["d_fine", "rf_detr_seg"])
def test_the_losses_of_a_hub_detector(fine_tune, model, tmp_path):
    settings = {"SOLVER.IMS_PER_BATCH": 2, "MODEL.MASK_ON": model == "rf_detr_seg"}
    cfg = fine_tune(model, save_small(model, tmp_path / "start"), settings)
    assert cfg.SOLVER.OPTIMIZER == "adamw" and cfg.INPUT.FAST_TRAIN


def check_curves(name, folder):
    """Compare the losses and rates of the run in `folder` with those stored under `name`."""
    steps = rows(folder)
    found = {key: [row[key] for row in steps] for key in steps[0] if key.startswith(("loss", "lr"))}
    file = STORED / f"{name}.json"
    if os.environ.get("MASKRCNN_RECORD"):
        lines = [f'  "{key}": {np.round(values, 7).tolist()}' for key, values in found.items()]
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    stored = json.loads(file.read_text())
    assert found.keys() == stored.keys()
    for key, values in stored.items():
        assert found[key] == pytest.approx(values, **TOLERANCE), key
