import math

import numpy as np
import pycocotools.mask
import pytest
import torch

from maskrcnn_benchmark.layers import mask_encoding
from maskrcnn_benchmark.layers.mask_encoding import encode_masks
from maskrcnn_benchmark.layers.native import random_boxes
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.structures.bounding_box import BoxList, ContinuousBoxList


@pytest.fixture(autouse=True, params=["native", "twin"])
def implementation(request, monkeypatch):
    monkeypatch.setattr(mask_encoding, "KERNEL", getattr(mask_encoding.KERNEL, request.param))


def pasted_and_encoded(masks, boxes, width, height, threshold=0.5, kind=BoxList):
    pasted = Masker(threshold).forward_single_image(masks[:, None], kind(boxes, (width, height)))
    stack = np.asfortranarray(pasted[:, 0].permute(1, 2, 0).numpy(), dtype=np.uint8)
    return [rle["counts"].decode() for rle in pycocotools.mask.encode(stack)]


@pytest.mark.parametrize("size", [(90, 70), (1, 40), (40, 1), (7, 9)], ids=str)
@pytest.mark.parametrize("threshold", [0.5, 0.2])
def test_counts_equal_pycocotools_on_pasted_masks(generator, size, threshold):
    masks, boxes = torch.rand(40, 14, 14, generator=generator), random_boxes(generator, 40)
    boxes[:20] -= 25
    expected = pasted_and_encoded(masks, boxes, *size, threshold)
    assert encode_masks(masks, boxes, *size, threshold) == expected
    exact = pasted_and_encoded(masks, boxes, *size, threshold, ContinuousBoxList)
    assert encode_masks(masks, boxes, *size, threshold, is_exact=True) == exact


@pytest.mark.parametrize(
    "box",
    [
        [-50, -50, 90, 90],
        [10, -50, 20, 90],
        [15, 10, 90, 90],
        [9, 9, 9, 9],
        [20, 15, 4, 3],
        [4, 15, 20, 3],
        [100, 100, 120, 120],
    ],
    ids=str,
)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_boxes_at_the_edges_and_without_area(box, value):
    masks, boxes = torch.full((1, 7, 7), value), torch.tensor([box]).float()
    assert encode_masks(masks, boxes, 30, 20) == pasted_and_encoded(masks, boxes, 30, 20)


def test_a_very_ragged_mask(generator):
    masks, boxes = torch.rand(1, 112, 112, generator=generator), torch.tensor([[0.0, 0, 9, 400]])
    (counts,) = encode_masks(masks, boxes, 10, 400)
    assert len(counts) > 16 * 10 and [counts] == pasted_and_encoded(masks, boxes, 10, 400)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_strided_input_of_any_precision(device, generator, strided, dtype):
    masks, boxes = torch.rand(5, 7, 7, generator=generator).to(dtype), random_boxes(generator, 5)
    found = encode_masks(strided(masks.to(device)), strided(boxes.to(device)), 90, 70, 0.43)
    assert found == pasted_and_encoded(masks, boxes, 90, 70, 0.43)


def test_nan_probabilities_are_background():
    boxes = torch.tensor([[2.0, 2, 15, 15]])
    found = encode_masks(torch.full((1, 7, 7), math.nan), boxes, 30, 20)
    assert found == pasted_and_encoded(torch.zeros(1, 7, 7), boxes, 30, 20)


def test_no_masks():
    assert encode_masks(torch.zeros(0, 28, 28), torch.zeros(0, 4), 30, 20) == []


def test_mismatched_input_is_refused():
    with pytest.raises(ValueError, match="expected 1 square masks"):
        encode_masks(torch.zeros(2, 7, 7), torch.zeros(1, 4), 30, 20)
