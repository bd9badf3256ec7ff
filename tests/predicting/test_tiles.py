"""Tiles around a stand-in that finds bright shapes exactly, as far as its window shows them."""

import logging
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.measuring import TrainedScale
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.predicting.crowds import RetryWithHigherLimits
from maskrcnn_benchmark.predicting.tiles import OneTimeWarnings, Tiler
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.fields import cut_score_of
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints

TRAINED = TrainedScale([128, 96], 128 * 96, 3, 20.0, [[4.0, 0.2]])


def finder(limit=100, sizes=(3, 1000)):
    """It sees shapes of these `sizes`, and gives each one's top left corner as its keypoint."""

    def find(pixels):
        _, parts, stats, _ = cv2.connectedComponentsWithStats((pixels > 180).astype(np.uint8))
        rows = [n for n in range(1, len(stats)) if sizes[0] <= stats[n, 2:4].max() <= sizes[1]]
        boxes, masks = torch.zeros(len(rows := rows[:limit]), 4), torch.zeros(len(rows), 1, 28, 28)
        for place, row in enumerate(rows):
            x, y, w, h = stats[row, :4].tolist()
            boxes[place] = torch.tensor([x, y, x + w, y + h])
            inside = np.float32(parts[y : y + h, x : x + w] == row)
            masks[place, 0] = torch.from_numpy(cv2.resize(inside, (28, 28)))
        found = ContinuousBoxList(boxes, pixels.shape[::-1])
        found.add_field("scores", torch.full((len(rows),), 0.9))
        found.add_field("labels", torch.ones(len(rows), dtype=torch.long))
        found.add_field("mask", masks)
        is_inside = (boxes[:, None, :2] > 0).sum(2).float()
        found.add_field("keypoints", predicted_keypoints(boxes[:, None, :2], is_inside, found.size))
        return found

    def predict(batch):
        pairs = zip(batch.pixels.numpy(), batch.image_sizes)
        return [find(pixels[:height, :width, 0]) for pixels, (height, width) in pairs]

    return predict


def tiler(predict, *words, trained=TRAINED, **options):
    sizes = ["INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 128, "DATALOADER.NUM_WORKERS", 0]
    tiling = replace(Tiling.of(load_config(None, [*sizes, *words])), trained=trained)
    return Tiler(
        tiling,
        RetryWithHigherLimits(predict, tiling.limits),
        torch.device("cpu"),
        OneTimeWarnings(),
        **options,
    )


def scene(size, boxes):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


def scattered(rng, size, count, sides):
    boxes = np.empty((0, 4), int)
    for _ in range(count):
        extent = np.minimum(rng.integers(*sides, 2), size)
        box = np.r_[(start := rng.integers(size - extent + 1)), start + extent]
        if not ((boxes[:, :2] < box[2:] + 12) & (boxes[:, 2:] > box[:2] - 12)).all(1).any():
            boxes = np.vstack([boxes, box])
    return boxes


def assert_found(found, boxes, slack=1):
    assert len(found) == len(boxes)
    gaps = np.abs(found.bbox.numpy()[:, None] - boxes).max(2)
    assert gaps.min(0).max() <= slack
    return gaps.argmin(0)


@pytest.mark.parametrize("seed", range(12))
def test_every_object_is_found_once_wherever_the_seams_fall(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers((200, 40), (700, 500))
    boxes = scattered(rng, size, 150, (5, 55))
    found = tiler(finder(), "TEST.TILE_SCALE", 1, trained=None, resizes=seed % 2)(
        scene(size, boxes), "a"
    )
    rows = assert_found(found, boxes)
    corners = found.get_field("keypoints").keypoints[rows, 0, :2]
    np.testing.assert_allclose(corners, boxes[:, :2], atol=1)


@pytest.mark.parametrize("sizes", [(3, 1000), (3, 60)], ids=["in pieces", "from afar"])
def test_an_object_larger_than_a_tile_is_found_with_its_mask(sizes):
    image = scene((640, 480), [(20, 20, 36, 36)])
    cv2.circle(image, (330, 260), 150, (255, 255, 255), -1)
    trained = replace(TRAINED, largest_object=300)
    found = tiler(finder(sizes=sizes), "TEST.TILE_SCALE", 1, trained=trained)(image, "a")
    found = found[(found.area() > 200) & ((found.area() < 300) | (found.area() > 60 * 60))]
    rows = assert_found(found, np.array([(20, 20, 36, 36), (180, 110, 481, 411)]), slack=6)
    counts = to_detections(found, (640, 480), True).masks[rows[1]]
    mask, disc = (
        rle.rasterise({"size": [480, 640], "counts": counts}, (640, 480)),
        image[..., 0] > 0,
    )
    assert (mask & disc).sum() / (mask | disc).sum() > 0.93


def test_a_crowded_tile_is_split_and_a_limit_that_still_cuts_is_marked():
    boxes = np.array([(x, y, x + 5, y + 5) for x in range(4, 250, 16) for y in range(4, 180, 16)])
    words = "TEST.TILE_SCALE", 1, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG"
    found = tiler(finder(20), *words, 20)(scene((256, 192), boxes), "a")
    assert_found(found, boxes)
    assert not cut_score_of(found)
    assert cut_score_of(tiler(finder(3), *words, 3)(scene((256, 192), boxes), "a")) > 0.8


def test_a_coarser_level_adds_no_box_far_larger_than_any_that_was_learned():
    """Shrunk three times, a block of small objects looks like one of the usual size."""
    small = [(x, y, x + 14, y + 14) for x in range(200, 280, 15) for y in range(150, 230, 15)]
    image = scene((640, 480), [*small, (400, 300, 436, 336)])
    sees_blocks = finder(sizes=(3, 34))
    for largest, wanted in ((40, [36]), (120, [36, 89])):
        trained = replace(TRAINED, largest_object=largest)
        found = tiler(sees_blocks, "TEST.TILE_SCALE", 1, trained=trained)(image, "a")
        sides = sorted((found.bbox[:, 2] - found.bbox[:, 0]).tolist())
        assert [side for side in sides if side > 20] == pytest.approx(wanted, abs=3)


@pytest.mark.parametrize(
    ("zoom", "count", "choice"),
    [(1, 300, "a wider scene"), (2, 80, "wider and sharper"), (6, 9, "a sharper photo")],
)
def test_a_large_image_is_seen_at_the_scale_of_its_objects(caplog, zoom, count, choice):
    caplog.set_level(logging.WARNING)
    boxes = (
        scattered(np.random.default_rng(0), np.array([768, 576]) // zoom, count, (14, 19)) * zoom
    )
    found = tiler(finder())(scene((768, 576), boxes), "big.png")
    assert_found(found.resize((768, 576)), boxes, slack=zoom + 0.5)
    assert "big.png is 768x576" in caplog.text and choice in caplog.text


def test_one_object_in_a_wide_scene_is_found_though_no_window_tried_shows_it():
    boxes = np.array([(1000, 30, 1016, 46)])
    assert_found(tiler(finder(sizes=(8, 60)))(scene((1280, 960), boxes), "a"), boxes)


def test_a_sparse_scene_that_looks_like_one_object_from_afar_is_tiled():
    boxes = np.array([(x, y, x + 16, y + 16) for x in (900, 930, 960) for y in (40, 70)])
    image = scene((1280, 960), [*boxes, (200, 600, 300, 700)])
    found = tiler(finder(sizes=(8, 60)))(image, "a")
    assert_found(found[found.area() < 400], boxes)


def test_images_like_the_training_images_and_older_models_are_seen_whole():
    assert not tiler(None).tiling.scales((200, 150))
    assert tiler(None).tiling.scales((400, 60))[0] == 1
    assert not tiler(None, trained=None).tiling.scales((2000, 1500))
    assert not tiler(None, "TEST.TILES", "never").tiling.scales((2000, 1500))
    assert tiler(None, "TEST.TILES", "always").tiling.scales((200, 150)) == [1]
    assert tiler(None, "INPUT.TILE_SCALE", 0.5).tiling.scales((20, 10)) == [0.5]


def test_a_model_that_scales_its_input_gets_what_undoes_that():
    def halving(batch):
        assert max(max(size) for size in batch.image_sizes) == 256
        return finder()(batch)

    boxes = scattered(np.random.default_rng(0), np.array([600, 400]), 40, (10, 40))
    tiles = tiler(halving, "INPUT.TILE_SCALE", 0.5, trained=None, zoom=0.5)
    assert_found(tiles(scene((600, 400), boxes), "a"), boxes)
