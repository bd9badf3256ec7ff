import math

import pytest
import torch
import torchvision

from maskrcnn_benchmark.layers.native import random_boxes
from maskrcnn_benchmark.layers.nms import batched_nms, nms


def grid_boxes(generator, *shape):
    """Corners in quarters of a pixel, so that sums and products are exact."""
    return (random_boxes(generator, *shape) * 4).round() / 4


def greedy(boxes, valid, labels, threshold, extent, limit):
    iou = torchvision.ops.box_iou(*[boxes + torch.tensor([0, 0, extent, extent])] * 2)
    clashes = ((iou > threshold) & (labels[:, None] == labels)).numpy()
    kept = []
    for index in valid.nonzero()[:, 0].tolist():
        if len(kept) < limit and not clashes[index, kept].any():
            kept.append(index)
    return kept


@pytest.mark.parametrize("extent", [0.0, 1.0])
def test_nms_equals_torchvision(backend, generator, extent):
    for count, threshold in [(1, 0.5), (63, 0.125), (64, 0.25), (65, 0.5), (700, 0.75)]:
        boxes, scores = grid_boxes(generator, count), torch.randperm(count, generator=generator) / 8
        widened = boxes + torch.tensor([0, 0, extent, extent])
        expected = torchvision.ops.nms(widened, scores, threshold).sort().values
        assert backend(nms, boxes, scores, threshold, extent).tolist() == expected.tolist()


@pytest.mark.parametrize("limit", [0, 1, 70, 1000])
def test_segments_labels_validity_and_limit(backend, generator, limit):
    boxes = grid_boxes(generator, 3, 200)
    valid = torch.rand(3, 200, generator=generator) < torch.tensor([[1], [0.6], [0]])
    labels = torch.randint(3, (3, 200), generator=generator)
    keep = backend(batched_nms, boxes, valid, labels, 0.3, 1.0, limit)
    for row, *segment in zip(keep, boxes, valid, labels):
        assert row.nonzero()[:, 0].tolist() == greedy(*segment, 0.3, 1.0, limit)


def test_a_suppressed_box_suppresses_nothing(backend):
    left = torch.arange(150.0)[:, None] * 2
    chain = torch.tensor([0.0, 0, 9, 9]) + left * torch.tensor([1, 0, 1, 0])
    assert backend(nms, chain, -left[:, 0], 0.5).tolist() == list(range(0, 150, 2))


@pytest.mark.parametrize("tenths", range(1, 10))
def test_an_overlap_equal_to_the_threshold_survives(backend, tenths):
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, tenths - 1]])
    assert backend(nms, boxes, torch.tensor([2.0, 1]), tenths / 10).tolist() == [0, 1]
    assert backend(nms, boxes, torch.tensor([2.0, 1]), tenths / 10 - 1e-4).tolist() == [0]


def test_equal_scores_favour_the_earlier_box(backend):
    assert backend(nms, torch.ones(100, 4), torch.ones(100), 0.5).tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_overlaps_are_float32_whatever_the_input(backend, generator, dtype):
    boxes = (8 * random_boxes(generator, 100)).to(dtype)  # Areas overflow float16.
    scores = torch.rand(100, generator=generator)
    assert torch.equal(backend(nms, boxes, scores, 0.4), backend(nms, boxes.float(), scores, 0.4))


def test_boxes_without_a_finite_inside_meet_nothing(backend):
    odd = [[5, 5, 5, 5], [9, 9, 0, 0], [0, 9, 9, 0], [math.nan] * 4, [0, 0, math.nan, 9]]
    odd += [[0, 0, math.inf, math.inf], [-math.inf, 0, math.inf, 9]]
    boxes = torch.tensor([*odd, [0, 0, 9, 9]] * 2)
    assert backend(nms, boxes, -torch.arange(16.0), 0.1, 0.0).tolist() == list(range(15))


def test_strided_input(backend, generator, strided):
    valid = torch.rand(2, 90, generator=generator) < 0.8
    tensors = grid_boxes(generator, 2, 90), valid, torch.randint(2, (2, 90), generator=generator)
    found = backend(batched_nms, *map(strided, tensors), 0.3, 1.0, 90)
    assert torch.equal(found, backend(batched_nms, *tensors, 0.3, 1.0, 90))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0, 0)])
def test_nothing_to_suppress(backend, shape):
    valid = torch.ones(shape, dtype=torch.bool)
    assert backend(batched_nms, torch.ones(*shape, 4), valid, None, 0.5, 1.0, 5).shape == shape
    kept = backend(nms, torch.empty(0, 4), torch.empty(0), 0.5)
    assert kept.shape == (0,) and kept.dtype == torch.int64


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="differ in shape"):
        batched_nms(torch.ones(1, 3, 4), torch.ones(1, 2, dtype=torch.bool), None, 0.5, 1.0, 5)
