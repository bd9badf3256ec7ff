import cv2
import numpy as np
import pytest
import torch

from maskrcnn_benchmark.layers.rotated_overlap import paired_iou, rotated_nms
from maskrcnn_benchmark.modeling.roi_heads.rotated_head import decode, encode
from maskrcnn_benchmark.structures.bounding_box import FLIP_LEFT_RIGHT
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes, corners_of


def random_boxes(count, seed, spread=40):
    values = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    return corners_of(3000 + spread * values[:, :2], 4 + 50 * values[:, 2:4], 7 * values[:, 4])


def box(x, y, width, height, degrees):
    values = torch.tensor([[x, y, width, height, np.radians(degrees)]], dtype=torch.float32)
    return corners_of(values[:, :2], values[:, 2:4], values[:, 4])


def opencv_iou(first, second):
    first, second = ((corners - 3000).numpy() for corners in (first, second))
    shared = cv2.intersectConvexConvex(first, second)[0]
    return shared / (cv2.contourArea(first) + cv2.contourArea(second) - shared)


def test_the_overlap_is_opencvs_in_either_order_of_corners():
    first, second = random_boxes(500, 0), random_boxes(500, 1)
    wanted = [opencv_iou(a, b) for a, b in zip(first, second)]
    assert np.count_nonzero(wanted) > 300
    np.testing.assert_allclose(paired_iou(first, second), wanted, atol=1e-4)
    np.testing.assert_allclose(paired_iou(first.flip(1), second), wanted, atol=1e-4)


@pytest.mark.parametrize("degrees", [0, 30, 45, 90, 1e-4])
def test_edges_that_coincide(degrees):
    one = box(50, 50, 20, 10, degrees)
    along = one[:, 1:2] - one[:, :1]
    for shift, wanted in [(0, 1), (0.5, 1 / 3), (1, 0)]:
        assert paired_iou(one, one + shift * along).item() == pytest.approx(wanted, abs=1e-5)
    assert paired_iou(one * 0, one * 0).item() == 0


@pytest.mark.parametrize("seed", range(4))
def test_suppression_is_greedy_within_each_class(seed):
    corners = random_boxes(120, seed, spread=150)
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(20, (120,), generator=generator) / 20
    labels = torch.randint(2, (120,), generator=generator)
    kept = []
    for row in scores.argsort(descending=True, stable=True).tolist():
        rivals = [other for other in kept if labels[other] == labels[row]]
        if all(opencv_iou(corners[row], corners[other]) <= 0.1 for other in rivals):
            kept.append(row)
    assert rotated_nms(corners, scores, labels, 0.1).nonzero()[:, 0].tolist() == sorted(kept)


def test_neighbours_on_a_diagonal_both_stay():
    corners = torch.cat([box(50, 50, 80, 6, 45), box(55, 45, 80, 6, 45)])
    assert rotated_nms(corners, torch.tensor([0.9, 0.8]), torch.ones(2), 0.3).all()
    assert rotated_nms(corners[:0], torch.zeros(0), torch.zeros(0), 0.3).shape == (0,)


def test_codes_give_their_boxes_back_from_any_first_corner():
    corners = torch.cat([random_boxes(200, 2) - 3000, box(9, 9, 10, 10, 20), box(9, 9, 10, 10, 45)])
    centres = corners.mean(1) + 2
    units = (corners.amax(1) - corners.amin(1)).amax(1)
    codes = encode(corners, centres, units)
    assert paired_iou(decode(codes, centres, units), corners).min() > 0.999
    for reordered in (corners.roll(1, 1), corners.flip(1)):
        torch.testing.assert_close(encode(reordered, centres, units), codes, atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [10, 10.1, 30])
def test_codes_do_not_jump_as_a_box_turns(width):
    corners = torch.cat([box(0, 0, width, 10, degrees) for degrees in range(361)])
    codes = encode(corners, torch.zeros(361, 2), torch.full((361,), 30.0))
    assert codes.diff(dim=0).abs().max() < 0.08


def test_parameters_name_the_longer_side_and_follow_a_mirror():
    boxes = RotatedBoxes(torch.cat([box(30, 20, 8, 16, -60), box(30, 20, 16, 8, 210)]), (100, 50))
    np.testing.assert_allclose(boxes.parameters(), [[30, 20, 16, 8, 30]] * 2, atol=1e-3)
    mirrored = boxes.transpose(FLIP_LEFT_RIGHT).resize((200, 100))
    np.testing.assert_allclose(mirrored.parameters(), [[140, 40, 32, 16, -30]] * 2, atol=1e-3)
