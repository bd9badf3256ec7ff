"""The second stage of the rotated head: its geometry, and that it learns."""

import math

import pytest
import torch

from maskrcnn_benchmark.layers.pyramid_pooling import Maps
from maskrcnn_benchmark.layers.rotated_overlap import paired_iou
from maskrcnn_benchmark.modeling.roi_heads.rotated_refiner import Rectangles, RotatedRefiner
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.box_batch import Rois

HEIGHT, WIDTH = 48, 64


def random_boxes(count):
    centres = torch.tensor([WIDTH, HEIGHT]) / 2 + 4 * torch.randn(count, 2)
    return Rectangles(centres, 12 + 16 * torch.rand(count, 2), math.tau * torch.rand(count))


def painted(boxes):
    """An image of each box, white on black, with a blank map."""
    y, x = torch.meshgrid(torch.arange(HEIGHT) + 0.5, torch.arange(WIDTH) + 0.5, indexing="ij")
    offsets = torch.stack([x, y], 2) - boxes.centres[:, None, None]
    local = torch.einsum("nhwc,nac->nhwa", offsets, boxes.axes())
    depths = (boxes.sides[:, None, None] / 2 - local.abs()).amin(3)
    pixels = (depths + 0.5).clamp(0, 1)[:, None]
    return Maps([torch.zeros(len(pixels), 4, HEIGHT // 4, WIDTH // 4)], pixels)


def test_changes_lead_to_the_other_box_by_the_least_turn():
    torch.manual_seed(0)
    first, second = random_boxes(200), random_boxes(200)
    changes = first.changes_to(Rectangles.of(second.corners()))
    assert changes[:, 4].abs().max() <= math.pi / 4 + 1e-5
    assert paired_iou(first.moved(changes).corners(), second.corners()).min() > 0.999


def test_no_boxes_give_none():
    maps = painted(random_boxes(2))
    none = torch.zeros(0, 4, 2), torch.zeros(0, dtype=torch.long)
    assert RotatedRefiner(1, 4)(maps, *none).shape == (0, 4, 2)


@pytest.mark.slow
def test_it_learns_to_correct_the_boxes_of_any_image_in_a_batch():
    torch.manual_seed(0)
    refiner = RotatedRefiner(1, 4)
    optimizer = torch.optim.Adam(refiner.parameters(), 0.002)
    count = 16
    rois = Rois.of([ContinuousBoxList(torch.zeros(1, 4), (WIDTH, HEIGHT))] * count)

    def batch():
        truth = random_boxes(count)
        guesses = truth.moved(torch.randn(count, 5) * refiner.usual_errors)
        return painted(truth), guesses.corners(), truth.corners()

    for _ in range(200):
        optimizer.zero_grad()
        refiner.loss(*batch(), rois).backward()
        optimizer.step()
    maps, guesses, truth = batch()
    corrected = refiner(maps, guesses, rois.images).detach()
    assert paired_iou(guesses, truth).mean() < 0.8 and paired_iou(corrected, truth).mean() > 0.88
