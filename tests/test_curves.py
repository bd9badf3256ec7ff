"""Seeded runs give the losses that are stored here, so a refactoring cannot change training.

After a deliberate change of the numbers, record them anew:

    MASKRCNN_RECORD=1 python -m pytest tests/test_curves.py
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from commands import rows
from PIL import Image
from tiny import tiny_config, tiny_data

from maskrcnn_benchmark.engine.training import train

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


@pytest.mark.parametrize("model", MODELS)
def test_the_losses_are_the_stored_ones(model, data, tmp_path):
    name, settings = MODELS[model]
    places = {"DATASETS.TRAIN": [data.get(model, data["detector"])], "DATASETS.TEST": []}
    train(tiny_config(name, RUN | settings | places | {"OUTPUT_DIR": tmp_path}), 0, False)
    steps = rows(tmp_path)
    found = {key: [row[key] for row in steps] for key in steps[0] if key.startswith(("loss", "lr"))}
    file = STORED / f"{model}.json"
    if os.environ.get("MASKRCNN_RECORD"):
        lines = [f'  "{key}": {np.round(values, 7).tolist()}' for key, values in found.items()]
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    stored = json.loads(file.read_text())
    assert found.keys() == stored.keys()
    for key, values in stored.items():
        assert found[key] == pytest.approx(values, **TOLERANCE), key
