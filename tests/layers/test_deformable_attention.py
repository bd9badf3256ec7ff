import math

import pytest
import torch

from maskrcnn_benchmark.layers.deformable_attention import deformable_attention

SIZES, POINTS = [(5, 7), (1, 2), (3, 1)], [3, 1, 2]


def arguments(generator, channels, queries=9):
    """Locations lie inside the maps, across their edges, and far outside."""
    values = torch.randn(2, 40, 3, channels, generator=generator)
    locations = torch.rand(2, queries, 3, 6, 2, generator=generator) * 1.6 - 0.3
    locations[:, :1] *= 1e12
    return values, locations, torch.randn(2, queries, 3, 6, generator=generator)


@pytest.mark.parametrize("channels", [1, 7, 16, 32])
def test_sums_and_gradients_are_those_of_grid_sample(generator, strided, channels):
    given = arguments(generator, channels)
    gradient = strided(torch.randn(2, 9, 3 * channels, generator=generator))
    results = []
    for dtype in (torch.float32, torch.float64):  # The twin computes float64.
        inputs = [strided(tensor.to(dtype)).requires_grad_() for tensor in given]
        sums = deformable_attention(*inputs, SIZES, POINTS)
        results.append([sums, *torch.autograd.grad(sums, inputs, gradient.to(dtype))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_location_that_is_not_a_number_spoils_only_its_head(generator):
    values, locations, weights = arguments(generator, 4)
    locations[1, 2, 0, 4, 1] = math.nan
    spoiled = deformable_attention(values, locations, weights, SIZES, POINTS).isnan()
    assert spoiled[1, 2, :4].all() and spoiled.sum() == 4


def test_half_precision_is_widened_and_no_query_is_no_sum(generator):
    given = [tensor.bfloat16() for tensor in arguments(generator, 4)]
    expected = deformable_attention(*(tensor.float() for tensor in given), SIZES, POINTS)
    assert torch.equal(deformable_attention(*given, SIZES, POINTS), expected)
    assert deformable_attention(*arguments(generator, 4, 0), SIZES, POINTS).shape == (2, 0, 12)


@pytest.mark.parametrize(("sizes", "points"), [(SIZES[:2], [3, 3]), (SIZES, [3, 1, 3])])
def test_levels_that_do_not_fit_are_refused(generator, sizes, points):
    with pytest.raises(ValueError, match="do not fit levels"):
        deformable_attention(*arguments(generator, 4), sizes, points)
