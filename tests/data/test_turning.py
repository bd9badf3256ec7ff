"""Boxes, masks and keypoints lie where a turned view's pixels show their objects."""

import json

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image, ImageDraw

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.checks.mirroring import limit_flips
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import Augmentation
from maskrcnn_benchmark.structures.bounding_box import Pixels

SIZE = 160, 120
FINE = 8
TURN = np.linspace(0, 2 * np.pi, 128, endpoint=False)[:, None]
CENTRE, RADII = np.array([88.3, 52.6]), np.array([27.0, 13.0])
OUTLINE = CENTRE + RADII * np.hstack([np.cos(TURN), np.sin(TURN)])


def views_of_an_ellipse(folder, form, count=48, **settings):
    """Each view's share of the ellipse in every pixel, with its objects."""
    fine = Image.new("L", (SIZE[0] * FINE, SIZE[1] * FINE))
    ImageDraw.Draw(fine).polygon([tuple(point) for point in OUTLINE * FINE], 255)
    picture = fine.reduce(FINE)
    picture.save(folder / "a.png")
    label = {"id": 1, "image_id": 1, "category_id": 1, "keypoints": [*CENTRE, 2]}
    label["bbox"] = [*(CENTRE - RADII), *(2 * RADII)]
    if form == "polygon":
        label["segmentation"] = [OUTLINE.ravel().tolist()]
    if form == "bitmap":
        runs = pycocotools.mask.encode(np.asfortranarray(np.array(picture) > 127))
        label["segmentation"] = runs | {"counts": runs["counts"].decode()}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": SIZE[0], "height": SIZE[1]}],
        "annotations": [label],
        "categories": [{"id": 1, "name": "seed", "keypoints": ["middle"]}],
    }
    (folder / "a.json").write_text(json.dumps(content))
    dataset = build_dataset(load_config(None), str(folder / "a.json"), False)
    dataset.pixels = Pixels.CONTINUOUS
    views = Augmentation((120,), 200, flip_chances=(0.5, 0.5), least_shown=0.2, **settings)
    loader = TableBatches([dataset], views, None, 1, 0, False)
    ((images, targets, _),) = loader([[(0, seed) for seed in range(count)]])
    for pixels, objects in zip(images.pixels.numpy(), targets.sources):
        yield pixels[: objects.size[1], : objects.size[0], 0] / 255, objects


def centre_of(weights):
    return np.average(np.indices(weights.shape)[::-1].reshape(2, -1) + 0.5, 1, weights.ravel())


def box_of(weights):
    rows, columns = np.nonzero(weights > 0.5)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("form", ["box", "polygon", "bitmap"])
def test_labels_turn_with_the_pixels(tmp_path, form, is_fast):
    turns = {"turn_chance": 1, "turn_degrees": 180, "scale_jitter": (0.7, 1), "is_fast": is_fast}
    shifts, ratios, heights = [], [], []
    for drawn, objects in views_of_an_ellipse(tmp_path, form, **turns):
        assert np.abs(objects.boxes[0] - box_of(drawn)).max() < 1.3
        assert np.abs(objects.keypoints[0, 0, :2] - centre_of(drawn)).max() < 0.15
        heights.append(objects.boxes[0, 3] - objects.boxes[0, 1])
        if form != "box":
            mask = objects.outlines.to_masks(objects.size).get_mask_tensor().numpy()
            shifts.append(centre_of(mask) - centre_of(drawn))
            ratios.append(mask.sum() / drawn.sum())
    assert max(heights) > 2 * min(heights)
    if form != "box":
        assert np.abs(np.mean(shifts, 0)).max() < 0.1 and abs(np.mean(ratios) - 1) < 0.015


@pytest.mark.parametrize("form", ["polygon", "bitmap"])
def test_a_turned_crop_labels_just_what_it_shows(tmp_path, form):
    turns = {"turn_chance": 1, "turn_degrees": 180, "crop_size": (64, 48)}
    cut = 0
    for drawn, objects in views_of_an_ellipse(tmp_path, form, **turns):
        share = drawn.sum() / (np.pi * RADII.prod())
        assert len(objects.labels) or share < 0.4
        if len(objects.labels):
            cut += share < 0.9
            mask = objects.outlines.to_masks(objects.size).get_mask_tensor().numpy()
            assert (np.abs(mask - drawn) > 0.9).sum() <= 2
            assert np.abs(objects.boxes[0] - box_of(drawn)).max() < 2
            x, y, visibility = objects.keypoints[0, 0]
            assert not visibility or drawn[min(int(y), 47), min(int(x), 63)] > 0.9
    assert cut >= 8


def test_quarter_turns_blur_nothing(tmp_path):
    views = list(views_of_an_ellipse(tmp_path, "box", count=16, quarter_turns=True))
    values = np.sort(np.array(Image.open(tmp_path / "a.png")).ravel()) / 255
    for drawn, _ in views:
        np.testing.assert_array_equal(np.sort(drawn.ravel()), values)
    sides = {tuple(np.ptp(objects.boxes.reshape(2, 2), axis=0).round()) for _, objects in views}
    assert sides == {(54, 26), (26, 54)}


def test_crops_can_be_laid_over_objects(tmp_path):
    def shown(share):
        views = views_of_an_ellipse(tmp_path, "box", crop_size=(60, 32), at_objects=share)
        return np.mean([len(objects.labels) for _, objects in views])

    assert shown(0) < 0.6 and shown(1) == 1


def test_classes_that_name_a_direction_are_not_turned():
    cfg = load_config(None, ["INPUT.QUARTER_TURNS", True, "INPUT.TURN_PROB_TRAIN", 0.5])
    assert limit_flips(cfg, ("cell", "debris")) == ({}, [])
    settings, findings = limit_flips(cfg, ("arrow_up", "arrow_down"))
    assert settings == {"INPUT.QUARTER_TURNS": False, "INPUT.TURN_PROB_TRAIN": 0}
    assert "turns are off" in findings[0].what
