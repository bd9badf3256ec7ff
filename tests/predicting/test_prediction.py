"""`Prediction`, from detections that are made by hand."""

import pickle
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from pycocotools import mask as coco_mask

from maskrcnn_benchmark import Prediction
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.outlines import bridged
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.fields import EXACT
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints

CLASSES = Classes(("cat", "dog", "cow"), (3, 5, 7))
IMAGE = np.random.default_rng(0).integers(1, 256, (60, 80, 3), np.uint8)
BOXES = [[10, 5, 40, 35], [50.5, 0, 80, 60], [2, 40, 12, 50]]


def made(kind="mask", image=IMAGE, boxes=BOXES):
    """The first mask has a hole, and the third is empty."""
    found, count = ContinuousBoxList(boxes, image.shape[1::-1]), len(boxes)
    found.add_field("scores", torch.linspace(0.9, 0.5, count))
    found.add_field("labels", torch.arange(count) % 2 + 1)
    found.add_field("features", torch.arange(count)[:, None].float())
    if kind in ("mask", EXACT):
        masks = torch.ones(count, 1, 7, 7)
        masks[:1, :, 2:5, 2:5] = masks[2:3] = 0
        found.add_field("mask", masks)
    if kind == EXACT:
        found.add_field(EXACT, torch.ones(count, dtype=torch.bool))
    if kind == "keypoints":
        points = found.bbox.reshape(-1, 2, 2)
        found.add_field("keypoints", predicted_keypoints(points, points[..., 0], found.size))
    return Prediction(image, found, CLASSES, "a.png")


@pytest.mark.parametrize("kind", ["box", "mask", "keypoints"])
def test_every_member_follows_an_index(kind):
    found = made(kind)
    cases = [(1, [1]), (np.int64(-1), [2]), (slice(None, None, -2), [2, 0]), ([2, 0], [2, 0])]
    cases += [(found.scores > 0.6, [0, 1]), (torch.tensor([1]), [1]), ("cat", [0, 2])]
    for index, rows in [*cases, ([], []), ("cow", [])]:
        part = found[index]
        for name in ("boxes", "scores", "labels", "features", "areas", "masks", "keypoints"):
            whole = getattr(found, name)
            assert np.array_equal(getattr(part, name), None if whole is None else whole[rows])
        assert part.to_coco() == [found.to_coco()[row] for row in rows]
        assert len(part.polygons) == len(part.crops(2, masked=True)) == len(rows)
        assert np.array_equal(part.draw(), IMAGE) == (not rows)
    assert [one.class_names for one in found] == [["cat"], ["dog"], ["cat"]]
    assert pickle.loads(pickle.dumps(found)).to_coco() == found.to_coco()


def test_filters_and_their_mistakes():
    found = made()
    assert found.filter(threshold=0.9).class_names == ["cat"]
    assert found.filter(["dog", "cow"]).class_names == ["dog"]
    assert found.filter(threshold={"cat": 0.8}).class_names == ["cat", "dog"]
    assert len(found.filter("dog", 0.8)) == 0
    with pytest.raises(InputError, match=r"no class 'Cat'.*'cat', 'dog'"):
        found["Cat"]
    with pytest.raises(InputError, match="by name"):
        found[found.class_names == "cat"]
    with pytest.raises(IndexError):
        found[3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize("kind", ["mask", EXACT])
def test_areas_polygons_and_crops_are_those_of_the_masks(kind):
    found = made(kind)
    masks = np.array([coco_mask.decode(record["segmentation"]) for record in found.to_coco()])
    assert type(found.masks) is np.ndarray and np.array_equal(found.masks, masks)
    assert found.areas.tolist() == masks.sum((1, 2)).tolist() and found.areas[1] >= 29 * 60
    assert list(map(len, found.polygons)) == [2, 1, 0]
    for rings, mask in zip(found.polygons[:2], masks):
        assert np.array_equal(rle.rasterise([bridged(rings).ravel().tolist()], (80, 60)), mask)
    assert np.array_equal(found.crops()[1], IMAGE[:, 50:])
    assert np.array_equal(found.crops(masked=True)[0], (IMAGE * masks[0, ..., None])[5:35, 10:40])
    assert np.array_equal(found.crops(7, True)[0], (IMAGE * masks[0, ..., None])[:42, 3:47])
    assert not found.crops(masked=True)[2].any() and IMAGE.all()


def test_without_masks_the_boxes_stand_in():
    found = made("box")
    assert found.masks is None and found.areas.tolist() == [900, 29.5 * 60, 100]
    assert found.polygons[0][0].tolist() == [[10, 5], [40, 5], [40, 35], [10, 35]]
    assert np.array_equal(found.crops(1, masked=True)[0][1:-1, 1:-1], IMAGE[5:35, 10:40])


def test_windows_and_run_lengths_agree_with_whole_masks():
    random = np.random.default_rng(0)
    for _ in range(200):
        (x0, x1), (y0, y1) = np.sort(random.integers(0, [[5], [4]], (2, 2)))
        window = rle.Window(random.random((y1 - y0, x1 - x0)) < 0.7, x0, y0)
        whole, again = np.zeros((2, 3, 4), bool)
        whole[window.place] = window.mask
        lengths = rle.lengths_of(window, (4, 3))
        assert rle.compress_lengths(lengths, (4, 3)) == rle.compress(whole)
        tight = rle.window_of(lengths.cumsum(), 3)
        again[tight.place] = tight.mask
        assert np.array_equal(again, whole)


class Unread:
    shape = 20_000, 20_000, 3

    def __getitem__(self, place):
        return np.ones((*(side.stop - side.start for side in place), 3), np.uint8)


@pytest.mark.parametrize("kind", ["mask", EXACT])
def test_memory_follows_the_objects_and_not_the_image(kind):
    boxes = [[190 * n, 190 * n, 190 * n + 30, 190 * n + 30] for n in range(100)]
    before = psutil.Process().memory_info().rss
    tracemalloc.start()
    found = made(kind, Unread(), boxes)[1:]
    results = found.areas, found.polygons, found.crops(masked=True), found.to_coco(), found.masks
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(map(len, results)) == [99] * 5
    assert found.masks[-1, 18_000:].sum() == found.areas[-1] >= 890
    assert peak < 20e6 and psutil.Process().memory_info().rss - before < 100e6


@pytest.mark.parametrize("kind", ["box", "mask", "keypoints"])
def test_supervision_takes_the_detections(kind):
    supervision = pytest.importorskip("supervision")
    for found in (made(kind), made(kind)[:0]):
        theirs = found.to_supervision()
        assert np.array_equal(theirs.xyxy, found.boxes)
        assert np.array_equal(theirs.confidence, found.scores)
        names = [CLASSES.names[id] for id in theirs.class_id]
        assert names == list(theirs["class_name"]) == found.class_names
        assert np.array_equal(theirs.area, found.areas)
        assert np.array_equal(theirs.mask, found.masks)
        drawn = supervision.MaskAnnotator().annotate(IMAGE.copy(), theirs)
        assert np.array_equal(drawn, IMAGE) == (kind != "mask" or not found)
