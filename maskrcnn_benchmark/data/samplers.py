"""The original's samplers, for those who put a `DataLoader` together themselves."""

import math
from collections.abc import Iterable, Iterator, Sized

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.utils.data import BatchSampler, Sampler

from maskrcnn_benchmark.errors import InputError


class DistributedSampler(Sampler[int]):
    """Samples one rank's consecutive part of an epoch. Indices repeat to make the parts equal."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
    ) -> None:
        self.dataset = dataset
        self.num_replicas = dist.get_world_size() if num_replicas is None else num_replicas
        self.rank = dist.get_rank() if rank is None else rank
        self.shuffle = shuffle
        self.epoch = 0
        self.num_samples = math.ceil(len(dataset) / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle, which is the same on every rank."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        """This rank's indices for the epoch, wrapping around so that all ranks get as many."""
        count = len(self.dataset)
        generator = torch.Generator().manual_seed(self.epoch)
        order = torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)
        places = torch.arange(self.num_samples) + self.rank * self.num_samples
        return iter(order[places % count].tolist())

    def __len__(self) -> int:
        return self.num_samples


class GroupedBatchSampler(BatchSampler):
    """Batches that each hold one group, ordered by when `sampler` gave their first index."""

    def __init__(
        self,
        sampler: Iterable[int],
        group_ids: ArrayLike,
        batch_size: int,
        drop_uneven: bool = False,
    ) -> None:
        super().__init__(sampler, batch_size, drop_last=bool(drop_uneven))
        self.group_ids = torch.as_tensor(group_ids)
        self.drop_uneven = drop_uneven

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches())

    def __len__(self) -> int:
        return len(self._batches())

    def _batches(self) -> list[list[int]]:
        """Sort one epoch of the sampler's indices into batches of one group each."""
        groups = self.group_ids.tolist()
        batches: list[list[int]] = []
        open_batches: dict[int, list[int]] = {}
        for index in map(int, self.sampler):
            batch = open_batches.get(groups[index])
            if batch is None or len(batch) == self.batch_size:
                batch = []
                open_batches[groups[index]] = batch
                batches.append(batch)
            batch.append(index)
        return [batch for batch in batches if len(batch) == self.batch_size or not self.drop_uneven]


class IterationBasedBatchSampler(BatchSampler):
    """Repeat `batch_sampler` for the iterations from `start_iter` up to `num_iterations`.

    The length is `num_iterations` wherever the start is: trainers read it as the last iteration.
    """

    def __init__(
        self, batch_sampler: Iterable[list[int]], num_iterations: int, start_iter: int = 0
    ) -> None:
        self.batch_sampler = batch_sampler
        self.num_iterations = num_iterations
        self.start_iter = start_iter

    def __iter__(self) -> Iterator[list[int]]:
        """Repeat the sampler's batches, reshuffled each pass, until `num_iterations` is reached."""
        iteration = self.start_iter
        sampler = getattr(self.batch_sampler, "sampler", None)
        while iteration < self.num_iterations:
            pass_start = iteration
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(iteration)
            for batch in self.batch_sampler:
                yield batch
                iteration += 1
                if iteration == self.num_iterations:
                    return
            if iteration == pass_start:
                raise InputError("The data set fills no batch. Add images or lower the batch size.")

    def __len__(self) -> int:
        return self.num_iterations
