"""Through Python, hostile values crash neither a kernel nor the libraries that its twin calls."""

import math

import pytest
import torch

from maskrcnn_benchmark.layers.mask_targets import mask_targets
from maskrcnn_benchmark.layers.matching import match_boxes
from maskrcnn_benchmark.layers.pyramid_pooling import pool_pyramid

HOSTILE = torch.tensor([0, 1e-30, 1e5, 1e9, 2**31, 1e30, 3e38, math.inf, math.nan])


def spoiled(generator, *shape):
    """Coordinates on an image 64 pixels a side, of which a quarter are hostile."""
    hostile = HOSTILE[torch.randint(len(HOSTILE), shape, generator=generator)]
    hostile *= torch.randn(shape, generator=generator).sign()
    usual = 64 * torch.rand(shape, generator=generator)
    return torch.where(torch.rand(shape, generator=generator) < 0.25, hostile, usual)


def draw(backend, boxes, polygons):
    """Each box's view of its own polygon."""
    count = len(boxes)
    spans = torch.tensor([[n, n + 1, 0, 0] for n in range(count)])
    starts = torch.tensor([0, *map(len, polygons)]).cumsum(0)
    objects = torch.full((count, 2), 64.0), spans, torch.zeros(count, 7)
    return backend(mask_targets, boxes, *objects, starts, torch.cat(polygons), torch.zeros(0), 28)


def test_any_polygon_in_any_box_gives_a_mask(backend, generator):
    polygons = [spoiled(generator, n % 7, 2) for n in range(200)]
    assert draw(backend, spoiled(generator, 200, 4), polygons).unique().tolist() == [0, 1]


@pytest.mark.parametrize("far", [1e3, 1e5, 1e7])
def test_far_vertices_keep_the_direction_of_their_edges(backend, far):
    wedge = torch.tensor([[0, 0], [far, 0], [far, far / 2]])
    (mask,) = draw(backend, torch.tensor([[0.0, 0, 28, 28]]), [wedge])
    centres = torch.arange(28) + 0.5
    assert torch.equal(mask.bool(), centres[:, None] < centres / 2)


def test_a_long_outline_is_drawn_whole(backend, generator):
    polygon, box = 64 * torch.rand(1500, 2, generator=generator), torch.tensor([[5.0, 9, 50, 60]])
    polygon[::300] *= 500
    mask = draw(backend, box, [polygon])
    assert torch.equal(mask, draw(backend, box, [polygon.roll(100, 0)])) and 0.3 < mask.mean() < 0.7


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_any_box_pools_to_a_mean_of_the_map(backend, generator, sampling_ratio, aligned):
    def both_ways(level, boxes, planes):
        settings = [0.25], [2, 2], sampling_ratio, aligned
        pooled = pool_pyramid([level.requires_grad_()], boxes, planes, *settings)
        return pooled, *torch.autograd.grad(pooled.sum(), level)

    inputs = torch.ones(1, 2, 16, 16), spoiled(generator, 60, 4), torch.zeros(60, dtype=torch.long)
    pooled, gradient = backend(both_ways, *inputs)
    assert pooled.min() == 0 and pooled.max().item() == pytest.approx(1, abs=1e-4)
    assert gradient.sum().item() == pytest.approx(pooled.sum().item(), rel=1e-4)


@pytest.mark.parametrize(("first", "second"), [(3, 4), (4, 3)])
def test_matching_refuses_rows_that_are_not_boxes(first, second):
    candidates, truth = torch.zeros(5, first), torch.zeros(1, 2, second)
    with pytest.raises(ValueError, match="expected boxes"):
        match_boxes(candidates, truth, torch.tensor([2]), 0.3, 0.7, True, 1.0)
