"""With MODEL.ROI_HEADS.BOX_VOTING, a detection's box is a mean of those that it suppresses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_exports import MASK, detector

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.modeling.suppression import Suppressor
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.box_batch import Rois, box_iou

BOX = torch.tensor([1000.25, 600.5, 1100.25, 680.5])


def rois(boxes, scores, labels=None, images=None, valid=None):
    count = len(boxes)
    images = torch.tensor(images or [0] * count, dtype=torch.long)
    valid = torch.tensor(valid or [True] * count, dtype=torch.bool)
    labels = torch.tensor(labels or [1] * count, dtype=torch.long)
    fields = {"scores": torch.as_tensor(scores), "labels": labels}
    sizes = torch.tensor([[2000.0, 2000.0]] * 2)
    return Rois(boxes, valid, images, torch.arange(count), fields, sizes, Pixels.CONTINUOUS)


@pytest.mark.parametrize("seed", range(5))
def test_noisy_candidates_give_a_better_box_and_the_same_score(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes = BOX + 4 * torch.randn(60, 4, generator=generator)
    candidates = rois(boxes, 0.6 + 0.3 * torch.rand(60, generator=generator))
    plain = Suppressor(0.4, 100)(candidates)
    with torch.autocast("cpu", torch.bfloat16):
        voted = Suppressor(0.4, 100, votes=True)(candidates)
    torch.testing.assert_close(voted.fields, plain.fields)
    assert (voted.boxes - BOX).norm() < (plain.boxes - BOX).norm() / 2


@pytest.mark.parametrize(
    ("threshold", "shift", "other"),
    [
        (0.4, 5, {"labels": [1, 2]}),
        (0.4, 5, {"images": [0, 1]}),
        (0.4, 5, {"valid": [True, False]}),
        (0.4, 20, {}),
        (0.7, 12, {}),
    ],
    ids=["class", "image", "invalid", "far", "not suppressed"],
)
def test_other_objects_have_no_vote(threshold, shift, other):
    boxes = torch.stack([BOX, BOX + shift])
    candidates = rois(boxes, [0.9, 0.8], **other)
    voted, plain = (Suppressor(threshold, 100, votes=votes)(candidates) for votes in (True, False))
    torch.testing.assert_close(voted.boxes, plain.boxes, rtol=0, atol=0)


def test_a_sure_candidate_outweighs_doubtful_ones():
    boxes = torch.stack([BOX, *[BOX + 6] * 5])
    (box,) = Suppressor(0.4, 100, votes=True)(rois(boxes, [1.0, *[0.3] * 5])).boxes
    assert 0 < (box - BOX).max() < 0.05


def test_no_candidates_and_empty_boxes_pass():
    suppressor = Suppressor(0.4, 100, votes=True)
    assert suppressor(rois(torch.zeros(0, 4), [])).boxes.shape == (0, 4)
    assert suppressor(rois(torch.full((1, 4), 7.0), [0.9])).boxes.tolist() == [[7.0] * 4]


def test_many_detections_vote_a_few_at_a_time(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    starts = 100 * torch.rand(300, 2, generator=generator)
    candidates = rois(torch.cat([starts, starts + 30], 1), torch.rand(300, generator=generator))
    candidates = replace(candidates, images=torch.arange(300) % 2)
    together = Suppressor(0.4, 100, votes=True)(candidates)
    monkeypatch.setattr(f"{Suppressor.__module__}._VOTES_AT_ONCE", 500)
    torch.testing.assert_close(Suppressor(0.4, 100, votes=True)(candidates).boxes, together.boxes)
    plain = Suppressor(0.4, 100)(candidates)
    assert 0.5 < box_iou(together.boxes, plain.boxes, plain.pixels).min() < 0.95


@pytest.mark.slow
@pytest.mark.parametrize("static", [None, (96, 96)], ids=["default", "static"])
def test_an_onnx_file_votes_too(tmp_path, static):
    pytest.importorskip("onnxruntime")
    settings = {"INPUT.MIN_SIZE_TEST": 96, "MODEL.MASK_ON": False}
    voting, plain = (
        Detector(*detector(MASK, settings | {"MODEL.ROI_HEADS.BOX_VOTING": votes}))
        for votes in (True, False)
    )
    image = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    exported = Detector.load(voting.export(tmp_path / "a.onnx", static=static))
    boxes = voting.predict(image, 0).boxes
    np.testing.assert_allclose(exported.predict(image, 0).boxes, boxes, atol=0.01)
    assert np.abs(boxes - plain.predict(image, 0).boxes).max() > 0.1
