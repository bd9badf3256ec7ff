import pytest
import torch

from maskrcnn_benchmark.structures.keypoint import Keypoints, PersonKeypoints

SIZE = (40, 30)


@pytest.fixture
def people():
    generator = torch.Generator().manual_seed(0)
    points = torch.randint(30, (4, 17, 3), generator=generator)
    points[..., 2] %= 3
    return PersonKeypoints((points * (points[..., 2:] > 0)).flatten(1), SIZE)


def test_a_flip_swaps_left_and_right(people):
    flipped, names = people.transpose(0).keypoints, people.NAMES
    other_side = people.FLIP_MAP | {right: left for left, right in people.FLIP_MAP.items()}
    for index, name in enumerate(names):
        x, y, visibility = people.keypoints[:, names.index(other_side.get(name, name))].T
        expected = torch.stack([39 - x, y, visibility], dim=1) * (visibility[:, None] > 0)
        assert torch.equal(flipped[:, index], expected)


@pytest.mark.parametrize("method", [0, 1])
def test_two_flips_cancel(people, method):
    assert torch.equal(people.transpose(method).transpose(method).keypoints, people.keypoints)


def test_resizing_leaves_visibility_alone(people):
    resized = people.resize((80, 15))
    assert torch.equal(resized.keypoints, people.keypoints * torch.tensor([2, 0.5, 1]))


def test_points_outside_a_crop_become_unlabelled():
    cropped = Keypoints([[12, 8, 2, 3, 8, 2, 12, 8, 0]], SIZE).crop((10, 5, 20, 25))
    assert cropped.size == (10, 20)
    assert cropped.keypoints.tolist() == [[[2, 3, 2], [0, 0, 0], [0, 0, 0]]]


def test_a_mirror_order_of_ones_own_survives_other_operations():
    points = Keypoints([[1, 2, 1, 3, 4, 2]], SIZE).with_flips([1, 0])
    flipped = points[0].resize(SIZE).to("cpu").transpose(0)
    assert flipped.keypoints.tolist() == [[[36, 4, 2], [38, 2, 1]]]
    with pytest.raises(ValueError, match="each keypoint once"):
        points.with_flips([0, 0])
    with pytest.raises(ValueError, match="for 17 keypoints, but there are 2"):
        PersonKeypoints(points.keypoints, SIZE).transpose(0)


def test_fields_are_indexed_with_the_points(people):
    people.add_field("logits", torch.arange(4))
    assert people[[3, 1]].get_field("logits").tolist() == [3, 1]
    assert PersonKeypoints([], SIZE).transpose(0).keypoints.shape == (0, 17, 3)
