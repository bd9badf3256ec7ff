import cv2
import numpy as np
import pytest
import torch

from maskrcnn_benchmark.layers.rotated_overlap import paired_iou, polygon_overlaps, rotated_nms
from maskrcnn_benchmark.modeling.roi_heads.rotated_head import decode, encode
from maskrcnn_benchmark.structures.bounding_box import FLIP_LEFT_RIGHT
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes, corners_of


def random_boxes(count, seed, spread=40):
    values = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    return corners_of(3000 + spread * values[:, :2], 4 + 50 * values[:, 2:4], 7 * values[:, 4])


def box(x, y, width, height, degrees):
    values = torch.tensor([[x, y, width, height, np.radians(degrees)]], dtype=torch.float32)
    return corners_of(values[:, :2], values[:, 2:4], values[:, 4])


def opencv_iou(first, second, is_region=False):
    first, second = ((corners - 3000).numpy() for corners in (first, second))
    shared = cv2.intersectConvexConvex(first, second)[0]
    if is_region:
        return shared / cv2.contourArea(first)
    return shared / (cv2.contourArea(first) + cv2.contourArea(second) - shared)


def test_the_overlap_is_opencvs_in_either_order_of_corners():
    first, second = random_boxes(500, 0), random_boxes(500, 1)
    wanted = [opencv_iou(a, b) for a, b in zip(first, second)]
    assert np.count_nonzero(wanted) > 300
    np.testing.assert_allclose(paired_iou(first, second), wanted, atol=1e-4)
    np.testing.assert_allclose(paired_iou(first.flip(1), second), wanted, atol=1e-4)


def convex_polygons(count, vertices, seed):
    """Polygons on ellipses from thin to round, of 1 to 300 pixels, turning either way."""
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.uniform(0, 2 * np.pi, (count, vertices))) * rng.choice([-1, 1], (count, 1))
    points = np.stack([np.cos(angles), np.sin(angles)], 2) @ rng.normal(size=(count, 2, 2))
    sizes = 300 ** rng.random((count, 1, 1))
    return torch.from_numpy(3000 + sizes * (points + rng.normal(0, 0.3, (count, 1, 2)))).float()


@pytest.mark.parametrize("vertices", [3, 4, 9])
def test_any_convex_polygons_overlap_as_in_opencv(backend, strided, vertices):
    first, second = convex_polygons(30, vertices, 0), convex_polygons(40, vertices, 1)
    pairs = torch.cartesian_prod(torch.arange(30), torch.arange(40))
    regions = torch.arange(40) % 3 == 0
    wanted = [opencv_iou(first[a], second[b], regions[b]) for a, b in pairs.tolist()]
    assert np.count_nonzero(np.array(wanted) > 0.01) > 100
    found = backend(polygon_overlaps, *map(strided, (pairs, first, second, regions)))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_no_polygons_and_polygons_that_are_not_finite_overlap_nothing(backend):
    good = random_boxes(1, 0)
    bad = good.repeat(3, 1, 1)
    bad[0, 2, 0], bad[1, 0, 1], bad[2] = torch.nan, torch.nan, 0
    pairs = torch.tensor([[0, 0], [1, 0], [2, 0]])
    assert backend(polygon_overlaps, pairs, bad, good).tolist() == [0, 0, 0]
    assert backend(polygon_overlaps, pairs.flip(1), good, bad).tolist() == [0, 0, 0]
    assert backend(polygon_overlaps, pairs[:0], bad[:0], good).shape == (0,)
    both = torch.cat([bad, good])
    assert backend(rotated_nms, both, torch.ones(4), torch.ones(4), 0.3).all()


def test_shapes_that_do_not_fit_are_refused():
    corners = random_boxes(2, 0)
    with pytest.raises(ValueError, match="like polygons"):
        polygon_overlaps(torch.tensor([[0, 1]]), corners, corners[:, :3])
    with pytest.raises(ValueError, match="differ in shape"):
        rotated_nms(corners, torch.ones(3), torch.ones(3), 0.3)


@pytest.mark.parametrize("degrees", [0, 30, 45, 90, 1e-4])
def test_edges_that_coincide(backend, degrees):
    one = box(50, 50, 20, 10, degrees)
    along = one[:, 1:2] - one[:, :1]
    for shift, wanted in [(0, 1), (0.5, 1 / 3), (1, 0)]:
        other = one + shift * along
        assert paired_iou(one, other).item() == pytest.approx(wanted, abs=1e-5)
        found = backend(polygon_overlaps, torch.tensor([[0, 0]]), one, other)
        assert found.item() == pytest.approx(wanted, abs=1e-5)
    assert paired_iou(one * 0, one * 0).item() == 0


@pytest.mark.parametrize("seed", range(4))
def test_suppression_is_greedy_within_each_class(backend, seed):
    corners = random_boxes(120, seed, spread=150)
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(20, (120,), generator=generator) / 20
    labels = torch.randint(2, (120,), generator=generator)
    kept = []
    for row in scores.argsort(descending=True, stable=True).tolist():
        rivals = [other for other in kept if labels[other] == labels[row]]
        if all(opencv_iou(corners[row], corners[other]) <= 0.1 for other in rivals):
            kept.append(row)
    found = backend(rotated_nms, corners, scores, labels, 0.1)
    assert found.nonzero()[:, 0].tolist() == sorted(kept)


def test_every_other_box_of_a_long_chain_stays(backend):
    count = 530  # More than a block has threads.
    corners = box(0, 0, 20, 10, 30) + torch.arange(count)[:, None, None] * torch.tensor([7.0, 4])
    corners[-1] = corners[0]
    kept = backend(rotated_nms, corners, -torch.arange(count), torch.ones(count), 0.3)
    assert kept.tolist() == [True, False] * (count // 2)


def test_neighbours_on_a_diagonal_both_stay(backend):
    corners = torch.cat([box(50, 50, 80, 6, 45), box(55, 45, 80, 6, 45)])
    assert backend(rotated_nms, corners, torch.tensor([0.9, 0.8]), torch.ones(2), 0.3).all()
    assert backend(rotated_nms, corners[:0], torch.zeros(0), torch.zeros(0), 0.3).shape == (0,)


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
