import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from maskrcnn_benchmark.layers.assignment import UNMATCHED, assign


def scipys_pairs(table):
    queries, slots = linear_sum_assignment(table.numpy())
    return sorted(zip(slots.tolist(), queries.tolist()))


def pairs(row):
    return [(slot, query) for slot, query in enumerate(row.tolist()) if query != UNMATCHED]


def total(table, chosen):
    return sum(table[query, slot].item() for slot, query in chosen)


@pytest.mark.parametrize(
    ("queries", "slots", "counts"),
    [(1, 3, [0, 1, 3]), (8, 20, [0, 1, 7, 8, 9, 20]), (300, 24, [24, 5]), (6, 140, [140])],
)
def test_random_costs_give_scipys_pairs(backend, generator, queries, slots, counts):
    # Some queries are cheap for every object, so that paths are long.
    costs = torch.randn(len(counts), queries, slots, generator=generator)
    costs += 3 * torch.randn(len(counts), queries, 1, generator=generator)
    for table, count in zip(costs, counts):
        table[:, count:] = math.nan
    found = backend(assign, costs, torch.tensor(counts))
    assert found.dtype == torch.long
    for row, table, count in zip(found, costs, counts):
        assert pairs(row) == scipys_pairs(table[:, :count])


@pytest.mark.parametrize("values", [1, 2, 5])
def test_tied_costs_give_the_least_total_and_no_query_twice(backend, generator, values):
    counts = [3, 10, 14]
    costs = torch.randint(values, (3, 10, 14), generator=generator).float()
    for row, table, count in zip(backend(assign, costs, torch.tensor(counts)), costs, counts):
        chosen = pairs(row)
        assert len({query for _, query in chosen}) == len(chosen) == min(count, 10)
        assert total(table, chosen) == total(table, scipys_pairs(table[:, :count]))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 3e38])
def test_a_cost_that_is_not_finite_is_avoided_and_spoils_no_other(backend, generator, bad):
    costs = torch.rand(4, 9, 5, generator=generator)
    costs[0] = bad
    costs[1, :4] = bad
    costs[2, :, 0] = bad
    costs[3].diagonal().fill_(bad)
    found = backend(assign, costs, torch.full((4,), 5))
    assert all(len(set(row) - {UNMATCHED}) == 5 for row in found.tolist())
    assert pairs(found[1] - 4) == scipys_pairs(costs[1, 4:])
    assert pairs(found[2, 1:]) == scipys_pairs(costs[2, :, 1:])
    assert pairs(found[3]) == scipys_pairs(torch.where(costs[3].abs() < 2, costs[3], 100))


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2), (2, 5, 0)], ids=str)
def test_empty_input(backend, shape):
    found = backend(assign, torch.ones(shape), torch.full(shape[:1], shape[2]))
    assert found.shape == (shape[0], shape[2]) and (found == UNMATCHED).all()


def test_strided_input_of_any_precision(backend, generator, strided):
    costs = torch.randn(2, 6, 4, generator=generator).half()
    counts = torch.tensor([4, 2])
    found = backend(assign, strided(costs), strided(counts.int()))
    assert torch.equal(found, assign(costs.double(), counts))


def test_mismatched_counts_are_refused():
    with pytest.raises(ValueError, match="a count for each table"):
        assign(torch.ones(3, 5, 4), torch.ones(2))
