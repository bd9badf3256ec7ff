import pickle

import numpy as np
import pytest
import torch
import torchvision
from torch.testing import assert_close

from maskrcnn_benchmark.structures.bounding_box import BoxList, ContinuousBoxList
from maskrcnn_benchmark.structures.boxlist_ops import (
    boxlist_iou,
    boxlist_nms,
    cat_boxlist,
    remove_small_boxes,
)
from maskrcnn_benchmark.structures.keypoint import Keypoints
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask

SIZE = (40, 30)


@pytest.fixture(params=[BoxList, ContinuousBoxList])
def kind(request):
    return request.param


@pytest.fixture(params=["xyxy", "xywh"])
def boxes(request, kind):
    """Fifty boxes with whole corners, inside the image."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randint(15, (50, 2), generator=generator)
    end = start + torch.randint(1, 15, (50, 2), generator=generator)
    boxes = kind(torch.cat([start, end], dim=1), SIZE).convert(request.param)
    boxes.add_field("scores", torch.rand(50, generator=generator))
    return boxes


def painted(boxes):
    """The pixels [N, H, W] that each box covers."""
    pixels = torch.zeros(len(boxes), *boxes.size[::-1], dtype=torch.bool)
    for image, (x, y, width, height) in zip(pixels, boxes.convert("xywh").bbox.int().tolist()):
        image[y : y + height, x : x + width] = True
    return pixels


def test_the_conventions_differ_by_one_pixel():
    assert BoxList([[2, 3, 11, 7]], SIZE).convert("xywh").bbox.tolist() == [[2, 3, 10, 5]]
    assert ContinuousBoxList([[2, 3, 11, 7]], SIZE).convert("xywh").bbox.tolist() == [[2, 3, 9, 4]]
    assert BoxList([[2, 3, 0.5, 0]], SIZE, "xywh").convert("xyxy").bbox.tolist() == [[2, 3, 2, 3]]


def test_modes_convert_without_loss(boxes):
    for mode in ("xyxy", "xywh"):
        assert torch.equal(boxes.convert(mode).convert(boxes.mode).bbox, boxes.bbox)


def test_area_and_iou_count_pixels(boxes):
    pixels = painted(boxes).flatten(1).float()
    assert torch.equal(boxes.area(), pixels.sum(1))
    shared = pixels @ pixels.T
    assert_close(boxlist_iou(boxes, boxes), shared / (pixels.sum(1) + pixels.sum(1, True) - shared))


@pytest.mark.parametrize("method", [0, 1])
def test_a_flip_moves_boxes_as_it_moves_pixels(boxes, method):
    flipped = boxes.transpose(method)
    assert type(flipped) is type(boxes) and flipped.mode == boxes.mode
    assert torch.equal(painted(flipped), painted(boxes).flip(2 - method))


def test_resizing_scales_corners(boxes):
    resized = boxes.resize((80, 15))
    assert resized.size == (80, 15) and resized.mode == boxes.mode
    expected = boxes.convert("xyxy").bbox * torch.tensor([2, 0.5, 2, 0.5])
    assert_close(resized.convert("xyxy").bbox, expected)


def test_cropping_shifts_and_clamps(kind):
    cropped = kind([[0, 0, 12, 9], [8, 6, 39, 29], [0, 0, 2, 2]], SIZE).crop((5, 4, 25, 14))
    assert cropped.size == (20, 10)
    assert cropped.bbox.tolist() == [[0, 0, 7, 5], [3, 2, 20, 10], [0, 0, 0, 0]]


@pytest.mark.parametrize("mode", ["xyxy", "xywh"])
def test_clipping_works_in_place_and_drops_empty_boxes(kind, mode):
    boxes = kind([[-5, -5, 90, 90], [50, 5, 60, 9]], SIZE).convert(mode)
    kept = boxes.clip_to_image()
    assert len(kept) == 1 and len(boxes) == 2 and torch.equal(kept.bbox[0], boxes.bbox[0])
    assert painted(kept).all() and kept.area().tolist() == [40 * 30]


@pytest.mark.parametrize(
    "operation",
    [
        lambda boxes: boxes.transpose(0),
        lambda boxes: boxes.transpose(1),
        lambda boxes: boxes.resize((60, 90)),
        lambda boxes: boxes.crop((0, 0, 35, 29)),
        lambda boxes: boxes[boxes.get_field("scores") > 0.5],
    ],
)
def test_outlines_and_keypoints_stay_on_their_boxes(boxes, operation):
    corners = boxes.convert("xyxy").bbox[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    points = torch.nn.functional.pad(corners.view(-1, 4, 2), (0, 1), value=2)
    boxes.add_field("masks", SegmentationMask(corners[:, None].tolist(), SIZE))
    boxes.add_field("keypoints", Keypoints(points, SIZE))
    before = pickle.loads(pickle.dumps(boxes))
    moved = operation(boxes)
    outlines = torch.stack(
        [instance.polygons[0] for instance in moved.get_field("masks").instances]
    )
    for xy in (outlines.view(-1, 4, 2), moved.get_field("keypoints").keypoints[..., :2]):
        assert_close(torch.cat([xy.amin(1), xy.amax(1)], dim=1), moved.convert("xyxy").bbox)
    assert torch.equal(boxes.bbox, before.bbox)
    assert torch.equal(
        boxes.get_field("keypoints").keypoints, before.get_field("keypoints").keypoints
    )


@pytest.mark.parametrize(
    ("item", "rows"),
    [
        (3, [3]),
        (-1, [49]),
        (np.int64(3), [3]),
        (torch.tensor(3), [3]),
        (slice(2, 8, 3), [2, 5]),
        ([4, 4, 1], [4, 4, 1]),
        ([], []),
        (torch.tensor([9, 0]), [9, 0]),
        (np.array([9, 0]), [9, 0]),
        (torch.arange(50) < 2, [0, 1]),
    ],
)
def test_fields_are_indexed_with_the_boxes(item, rows):
    number = torch.arange(50.0)
    boxes = BoxList(number[:, None].repeat(1, 4), SIZE)
    boxes.add_field("tensor", number)
    boxes.add_field(
        "masks", SegmentationMask(number.view(-1, 1, 1).repeat(1, 30, 40), SIZE, "mask")
    )
    boxes.add_field("keypoints", Keypoints(number[:, None].repeat(1, 3), SIZE))
    chosen = boxes[item]
    assert chosen.bbox[:, 0].tolist() == chosen.get_field("tensor").tolist() == rows
    assert chosen.get_field("masks").instances.masks[:, 0, 0].tolist() == rows
    assert chosen.get_field("keypoints").keypoints[:, 0, 0].tolist() == rows


@pytest.mark.parametrize("mode", ["poly", "mask"])
def test_an_image_without_objects(kind, mode):
    boxes = kind([], SIZE)
    boxes.add_field("scores", torch.zeros(0))
    boxes.add_field("masks", SegmentationMask([], SIZE, mode))
    boxes.add_field("keypoints", Keypoints([], SIZE))
    moved = boxes.resize((20, 20)).transpose(0).crop((1, 1, 9, 9)).clip_to_image().to("cpu")
    moved = boxlist_nms(remove_small_boxes(moved, 1), 0.5, 3)
    assert moved.bbox.shape == (0, 4) and boxlist_iou(moved, moved).shape == (0, 0)
    assert moved.get_field("masks").get_mask_tensor().shape == (0, 8, 8)


def test_nms_keeps_the_best_survivors_in_input_order(boxes):
    extent = boxes.pixels.extent
    corners = boxes.convert("xyxy").bbox + torch.tensor([0, 0, extent, extent])
    best_first = torchvision.ops.nms(corners, boxes.get_field("scores"), 0.25)
    for limit, kept in [(-1, best_first), (5, best_first[:5])]:
        assert torch.equal(boxlist_nms(boxes, 0.25, limit).bbox, boxes.bbox[kept.sort().values])
    assert boxlist_nms(boxes, 0) is boxes


def test_small_boxes_are_removed(boxes):
    pixels = painted(boxes)
    large = (pixels.any(1).sum(1) >= 6) & (pixels.any(2).sum(1) >= 6)
    assert torch.equal(remove_small_boxes(boxes, 6).bbox, boxes.bbox[large])


def test_joining_undoes_splitting(boxes):
    joined = cat_boxlist([boxes[:7], boxes[7:7], boxes[7:]])
    assert type(joined) is type(boxes) and torch.equal(joined.bbox, boxes.bbox)
    assert torch.equal(joined.get_field("scores"), boxes.get_field("scores"))


def test_a_copy_has_only_the_named_fields(boxes):
    assert boxes.copy_with_fields([]).fields() == []
    assert boxes.copy_with_fields(["scores", "labels"], skip_missing=True).fields() == ["scores"]
    with pytest.raises(KeyError, match="labels"):
        boxes.copy_with_fields("labels")


def test_pickles_hold_the_attributes_of_the_original(boxes):
    assert set(vars(pickle.loads(pickle.dumps(boxes)))) == {"bbox", "size", "mode", "extra_fields"}


def test_misuse_is_refused(boxes):
    with pytest.raises(ValueError, match=r"\[N, 4\]"):
        BoxList([1, 2, 3, 4], SIZE)
    with pytest.raises(ValueError, match="cxcywh"):
        boxes.convert("cxcywh")
    with pytest.raises(NotImplementedError, match="FLIP_LEFT_RIGHT"):
        boxes.transpose(2)
    with pytest.raises(RuntimeError, match="image size"):
        boxlist_iou(boxes, boxes.resize((9, 9)))
    with pytest.raises(RuntimeError, match="pixel convention"):
        cat_boxlist([BoxList([], SIZE), ContinuousBoxList([], SIZE)])
    with pytest.raises(ValueError, match="scores"):
        cat_boxlist([boxes, boxes.copy_with_fields([])])
