import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from maskrcnn_benchmark.data.collate_batch import BatchCollator
from maskrcnn_benchmark.data.samplers import (
    DistributedSampler,
    GroupedBatchSampler,
    IterationBasedBatchSampler,
)
from maskrcnn_benchmark.errors import InputError


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("count", "ranks"), [(0, 2), (1, 4), (7, 1), (8, 4), (10, 3)])
def test_ranks_share_an_epoch_equally(count, ranks, shuffle):
    samplers = [DistributedSampler(range(count), ranks, rank, shuffle) for rank in range(ranks)]
    shares = [list(sampler) for sampler in samplers]
    joined = [index for share in shares for index in share]
    assert {len(share) for share in shares} == {len(samplers[0])}
    assert sorted(joined[:count]) == list(range(count)) and len(joined) < count + ranks
    assert shuffle or joined[:count] == list(range(count))


def test_the_epoch_chooses_the_shuffle():
    sampler, orders = DistributedSampler(range(20), 1, 0), []
    for epoch in (0, 1, 0):
        sampler.set_epoch(epoch)
        orders.append(list(sampler))
    assert orders[0] == orders[2] != orders[1]


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_one_group_and_follow_the_sampler(seed):
    rng = np.random.default_rng(seed)
    groups, size = rng.integers(3, size=30), int(rng.integers(1, 6))
    order = rng.permutation(30)[: rng.integers(31)].tolist()
    sampler = GroupedBatchSampler(order, groups, size)
    batches = list(sampler)
    expected = []
    for group in range(3):
        members = [index for index in order if groups[index] == group]
        expected += [members[start : start + size] for start in range(0, len(members), size)]
    assert batches == sorted(expected, key=lambda batch: order.index(batch[0]))
    assert len(sampler) == len(batches)
    full = [batch for batch in batches if len(batch) == size]
    assert list(GroupedBatchSampler(order, groups, size, drop_uneven=True)) == full


@pytest.mark.parametrize(("start", "count"), [(0, 7), (5, 2), (7, 0), (9, 0)])
def test_batches_repeat_up_to_the_last_iteration(start, count):
    sampler = IterationBasedBatchSampler(BatchSampler(range(5), 2, False), 7, start)
    assert list(sampler) == ([[0, 1], [2, 3], [4]] * 3)[:count] and len(sampler) == 7


def test_each_pass_is_shuffled_anew():
    epoch = GroupedBatchSampler(DistributedSampler(range(20), 1, 0), [0] * 20, 20)
    first, second = IterationBasedBatchSampler(epoch, 2)
    assert first != second and sorted(first) == sorted(second)


def test_a_data_set_that_fills_no_batch_does_not_hang():
    with pytest.raises(InputError, match="fills no batch"):
        list(IterationBasedBatchSampler(BatchSampler(range(1), 2, True), 3))


def test_a_loader_made_of_these_parts():
    samples = [(torch.ones(3, 5 + index, 9), f"target {index}", index) for index in range(4)]
    batches = GroupedBatchSampler(range(4), [0, 1, 0, 1], 2)
    _, (images, targets, indices) = DataLoader(
        samples, batch_sampler=batches, collate_fn=BatchCollator(8)
    )
    assert images.tensors.shape == (2, 3, 8, 16) and images.image_sizes == [(6, 9), (8, 9)]
    assert targets == ("target 1", "target 3") and indices == (1, 3)
