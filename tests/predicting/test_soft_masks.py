"""A soft mask of bytes has the same pixels where it is scored, drawn and merged across tiles."""

import numpy as np
import pytest
import torch

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.predicting.seams import _box_masks
from maskrcnn_benchmark.reporting.drawing import draw_detections
from maskrcnn_benchmark.structures.bounding_box import BoxList


@pytest.mark.parametrize(("inside", "outside"), [(128, 127), (255, 3), (1, 0)])
def test_the_mask_is_where_its_probability_is_above_a_half(inside, outside):
    masks = torch.full((1, 1, 30, 40), outside, dtype=torch.uint8)
    masks[..., :20] = inside
    wanted = (masks[0, 0] == inside).numpy()
    found = BoxList(torch.tensor([[0.0, 0, 39, 29]]), (40, 30))
    found.add_field("scores", torch.ones(1))
    found.add_field("mask", masks)

    assert to_detections(found, (40, 30), masks=True).masks == [rle.compress(wanted)]
    drawn = draw_detections(np.zeros((30, 40, 3), np.uint8), found, ["a"], parts=["fills"])
    assert np.array_equal(drawn.any(axis=2), wanted)
    assert (_box_masks(masks, found) > 0.5).float().mean() == pytest.approx(0.5, abs=0.07)
