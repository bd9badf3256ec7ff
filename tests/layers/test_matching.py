import math

import pytest
import torch
import torchvision

from maskrcnn_benchmark.layers.matching import BACKGROUND, IGNORED, match_boxes
from maskrcnn_benchmark.layers.native import random_boxes


def match_by_table(candidates, truth, low, high, rescue, extent):
    if len(truth) == 0:
        return [BACKGROUND] * len(candidates)
    widen = torch.tensor([0, 0, extent, extent])
    table = torchvision.ops.box_iou(truth + widen, candidates + widen)
    top, slot = table.max(0)
    matches = torch.where(top >= high, slot, torch.where(top < low, BACKGROUND, IGNORED))
    ties = ((table == table.amax(1, keepdim=True)) & (table > 0)).any(0)
    return torch.where(ties & rescue, slot, matches).tolist()


@pytest.mark.parametrize("extent", [0.0, 1.0])
@pytest.mark.parametrize("rescue", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["anchors", "proposals"])
def test_matches_equal_those_of_the_full_table(backend, generator, batch, rescue, extent):
    counts = torch.tensor([12, 0, 5])
    for count, low, high in [(1, 0.5, 0.5), (257, 0.3, 0.7), (1100, 0.4, 0.5)]:
        # A coarse grid makes ties and overlaps that equal a threshold.
        candidates = random_boxes(generator, *batch, count, span=20).round()
        truth = random_boxes(generator, 3, 12, span=20).round()
        settings = low, high, rescue, extent
        found = backend(match_boxes, candidates, truth, counts, *settings)
        assert found.dtype == torch.int32
        for row, boxes, slots, used in zip(found, candidates.expand(3, -1, -1), truth, counts):
            assert row.tolist() == match_by_table(boxes, slots[:used], *settings)


def test_a_rescued_candidate_keeps_its_own_best_box(backend):
    candidates = torch.tensor([[0.0, 0, 10, 10], [50, 50, 60, 60]])
    truth = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 10, 2], [900, 900, 910, 910]]])
    found = backend(match_boxes, candidates, truth, torch.tensor([3]), 0.3, 0.7, True, 0.0)
    assert found.tolist() == [[1, BACKGROUND]]


def test_boxes_without_a_finite_inside_match_nothing(backend):
    odd = [[5, 5, 5, 5], [9, 9, 0, 0], [math.nan] * 4, [0, 0, math.nan, 9], [0, 0, math.inf, 9]]
    boxes = torch.tensor([*odd, [0, 0, 9, 9]])
    found = backend(match_boxes, boxes, boxes[None], torch.tensor([6]), 0.3, 0.7, True, 0.0)
    assert found.tolist() == [[BACKGROUND] * 5 + [5]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_strided_input_of_any_precision(backend, generator, strided, dtype):
    candidates, truth = (8 * random_boxes(generator, 2, n).to(dtype) for n in (300, 6))
    counts, settings = torch.tensor([6, 3]), (0.3, 0.7, True, 1.0)
    found = backend(match_boxes, *map(strided, (candidates, truth, counts.int())), *settings)
    expected = backend(match_boxes, candidates.float(), truth.float(), counts, *settings)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("images", "count", "slots"), [(0, 5, 2), (2, 0, 2), (2, 5, 0)])
def test_empty_input(backend, images, count, slots):
    tensors = torch.ones(count, 4), torch.ones(images, slots, 4), torch.full((images,), slots)
    found = backend(match_boxes, *tensors, 0.3, 0.7, True, 1.0)
    assert found.shape == (images, count) and (found == BACKGROUND).all()


def test_mismatched_batches_are_refused():
    with pytest.raises(ValueError, match="number of images"):
        match_boxes(torch.ones(3, 5, 4), torch.ones(2, 1, 4), torch.ones(2), 0.3, 0.7, True, 1.0)
