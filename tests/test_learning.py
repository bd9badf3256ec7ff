"""A detector learns on a CPU, and `maskrcnn demo` reports it truly."""

import json
import shutil

import numpy as np
import pytest
import torch
from commands import final, rows
from PIL import Image
from polygons import QUICK, SIDE, demo
from tiny import words

pytestmark = pytest.mark.slow


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def score_line(folder):
    box, mask = (summary(folder)["results"]["val"][task]["AP"] for task in ("bbox", "segm"))
    return f"bbox AP {box:.3f}, segm AP {mask:.3f} after {summary(folder)['train_seconds']:.0f} s"


def test_a_detector_learns_to_find_objects_in_new_images(trained_demo, maskrcnn, tmp_path):
    folder, _ = trained_demo
    shutil.copytree(folder / "shapes", tmp_path / "shapes")
    assert maskrcnn(*demo(tmp_path), "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0)[0] == 0
    before, after = (summary(run)["results"]["val"] for run in (tmp_path, folder))
    for task in ("bbox", "segm"):
        assert before[task]["AP50"] < 0.1
        assert after[task]["AP50"] > 0.85
        assert after[task]["AP75"] > 0.4


def test_the_demo_prints_the_scores_of_its_summary(trained_demo):
    folder, printed = trained_demo
    picture = folder / "predictions.png"
    assert printed.splitlines()[-1] == f"{score_line(folder)} of training. See {picture}"


def test_the_demo_draws_on_each_object_and_leaves_the_background(trained_demo):
    folder, _ = trained_demo
    picture = np.asarray(Image.open(folder / "predictions.png"))
    zoom = len(picture) // (2 * SIDE)
    tiles = [tile for row in np.vsplit(picture, 2) for tile in np.hsplit(row, 3)]
    for number, tile in enumerate(tiles):
        image = Image.open(folder / f"shapes/val/{number}.png")
        plain = np.asarray(image.resize((zoom * SIDE, zoom * SIDE)))
        drawn, objects = (tile != plain).any(2), plain.max(2) > 200
        assert drawn[objects].mean() > 0.8 and drawn[~objects].mean() < 0.2


def test_a_second_demo_does_not_train_again(trained_demo, maskrcnn, tmp_path):
    first, _ = trained_demo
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
