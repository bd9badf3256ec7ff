"""A detector learns on a CPU, and `maskrcnn demo` reports it truly.

The demo's own shapes take minutes to tell apart. These have a colour for each class, and lie where
the demo looks for its data.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from commands import final, python, rows
from PIL import Image, ImageDraw
from tiny import words

SIDE = 64
CLASSES = {"triangle": "red", "square": "lime", "hexagon": "blue"}
QUICK = {
    "SEED": 0,
    "DTYPE": "float32",
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 24,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 32,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 20,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 24,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 64,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": [16],
    "INPUT.MIN_SIZE_TRAIN": [SIDE],
    "INPUT.MIN_SIZE_TEST": SIDE,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 200,
    "SOLVER.BASE_LR": 0.004,
    "SOLVER.WARMUP_ITERS": 20,
}


def write_split(folder, split, count, rng):
    """Each image has a regular polygon in its left half and another in its right half."""
    (folder / split).mkdir(parents=True)
    images, objects = [], []
    for number in range(count):
        picture = Image.fromarray(rng.integers(60, 120, (SIDE, SIDE, 3), np.uint8))
        for middle in (SIDE / 4, 3 * SIDE / 4):
            label, radius = int(rng.integers(3)), rng.uniform(10, 14)
            corners = (3, 4, 6)[label]
            angles = 2 * np.pi * (np.arange(corners) / corners + rng.random())
            centre = middle + rng.uniform(-2, 2), rng.uniform(radius, SIDE - radius)
            points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
            outline = points.ravel().tolist()
            ImageDraw.Draw(picture).polygon(outline, list(CLASSES.values())[label])
            item = {"id": len(objects) + 1, "image_id": number, "category_id": label + 1}
            box = [*points.min(0), *np.ptp(points, axis=0)]
            objects.append(item | {"bbox": box, "segmentation": [outline]})
        picture.save(folder / split / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def demo(folder):
    return "demo", "--output", folder, *words(QUICK | {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 4})


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def score_line(folder):
    box, mask = (summary(folder)["results"]["val"][task]["AP"] for task in ("bbox", "segm"))
    return f"bbox AP {box:.3f}, segm AP {mask:.3f} after {summary(folder)['train_seconds']:.0f} s"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a finished demo, and what the command printed."""
    folder, rng = tmp_path_factory.mktemp("demo"), np.random.default_rng(0)
    write_split(folder / "shapes", "train", 200, rng)
    write_split(folder / "shapes", "val", 30, rng)
    return folder, python("-m", "maskrcnn_benchmark", *demo(folder))


def test_a_detector_learns_to_find_objects_in_new_images(trained, maskrcnn, tmp_path):
    folder, _ = trained
    shutil.copytree(folder / "shapes", tmp_path / "shapes")
    assert maskrcnn(*demo(tmp_path), "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0)[0] == 0
    before, after = (summary(run)["results"]["val"] for run in (tmp_path, folder))
    for task in ("bbox", "segm"):
        assert before[task]["AP50"] < 0.1
        assert after[task]["AP50"] > 0.85
        assert after[task]["AP75"] > 0.4


def test_the_demo_prints_the_scores_of_its_summary(trained):
    folder, printed = trained
    picture = folder / "predictions.png"
    assert printed.splitlines()[-1] == f"{score_line(folder)} of training. See {picture}"


def test_the_demo_draws_on_each_object_and_leaves_the_background(trained):
    folder, _ = trained
    picture = np.asarray(Image.open(folder / "predictions.png"))
    zoom = len(picture) // (2 * SIDE)
    tiles = [tile for row in np.vsplit(picture, 2) for tile in np.hsplit(row, 3)]
    for number, tile in enumerate(tiles):
        image = Image.open(folder / f"shapes/val/{number}.png")
        plain = np.asarray(image.resize((zoom * SIDE, zoom * SIDE)))
        drawn, objects = (tile != plain).any(2), plain.max(2) > 200
        assert drawn[objects].mean() > 0.8 and drawn[~objects].mean() < 0.2


def test_a_second_demo_does_not_train_again(trained, maskrcnn, tmp_path):
    first, _ = trained
    second = shutil.copytree(first, tmp_path / "second")
    (second / "predictions.png").unlink()
    code, printed = maskrcnn(*demo(second))
    assert code == 0 and score_line(first) in printed
    assert rows(second) == rows(first) != []
    torch.testing.assert_close(final(second)["model"], final(first)["model"], rtol=0, atol=0)
    assert (second / "predictions.png").read_bytes() == (first / "predictions.png").read_bytes()


def test_the_demo_generates_its_data_in_an_empty_folder(maskrcnn, tmp_path):
    code, printed = maskrcnn("demo", "--output", tmp_path, *words(QUICK), "SOLVER.MAX_ITER", 1)
    assert code == 0 and score_line(tmp_path) in printed
    labels = json.loads((tmp_path / "labels.json").read_text())
    assert set(labels.values()) == {"circle", "square", "triangle", "star"}
