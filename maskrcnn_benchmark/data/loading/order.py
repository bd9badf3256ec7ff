"""Which images make up each batch, in training and testing, whatever the ranks and workers."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.errors import InputError

_ORDER_STREAM = 0

Request = tuple[int, tuple[int, ...]]
"""An item's index, and the seed of everything random about it."""


class Seed(NamedTuple):
    """The seed of one training item: the run's seed, and the item's place in the run."""

    run: int
    stream: int
    step: int
    place: int


class TrainingOrder:
    """An endless sequence of full batches, each from one group, with any step at hand at once.

    Each pass shows every image. A group's last batch is filled up from the group's first ones;
    with `rounding` "down" it is dropped instead, unless it is the only one. With `repeats`, a pass
    shows each image that many times, rounded up or down at random.
    """

    def __init__(
        self,
        groups: NDArray[np.bool_],
        batch_size: int,
        seed: int,
        rounding: str = "up",
        repeats: NDArray[np.float64] | None = None,
    ) -> None:
        self.members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        self.batch_size, self.seed, self.repeats = batch_size, seed, repeats
        shown = [len(m) if repeats is None else round(repeats[m].sum()) for m in self.members]

        def batches(images: int) -> int:
            return max(images // batch_size, 1) if rounding == "down" else -(-images // batch_size)

        self._counts = [batches(images) for images in shown]
        self.batches_per_pass, self.steps_per_epoch = sum(self._counts), batches(sum(shown))
        if rounding == "mlperf":
            self.steps_per_epoch = sum(shown) // batch_size + 1
        self._batches = functools.lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, number: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, number])
        batches = [
            np.resize(rng.permutation(self._repeated(members, rng)), (count, self.batch_size))
            for members, count in zip(self.members, self._counts, strict=True)
        ]
        return rng.permutation(np.concatenate(batches))

    def _repeated(self, members: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
        """Repeat the members. One offset rounds all factors, so passes are equally long."""
        if self.repeats is None:
            return members
        members = rng.permutation(members)
        ends = (self.repeats[members].cumsum() + rng.random()).astype(np.int64)
        return members.repeat(np.diff(ends, prepend=0))

    def __getitem__(self, step: int) -> list[int]:
        number, position = divmod(step, self.batches_per_pass)
        return self._batches(number)[position].tolist()


def repeat_factors(
    datasets: Sequence[Any], threshold: float, power: float = 0.5
) -> NDArray[np.float64] | None:
    """How often a pass shows each item, which is at least once.

    The factor is the square root of `threshold` over the share of items that have its rarest class.
    """
    if not threshold:
        return None
    pairs, count = [], 0
    for dataset in datasets:
        if not isinstance(dataset, TableDataset):
            raise InputError(
                f"DATALOADER.REPEAT_THRESHOLD needs annotation files, not a "
                f"{type(dataset).__name__}. Set it to 0."
            )
        table, item_of_row = dataset.table, np.full(len(dataset.table), -1)
        item_of_row[dataset.rows] = count + np.arange(len(dataset))
        items = item_of_row[table.object_rows()]
        pairs.append(np.stack([items, table.labels])[:, dataset.trainable() & (items >= 0)])
        count += len(dataset)
    items, labels = np.unique(np.hstack(pairs), axis=1)
    factors = np.ones(count)
    np.maximum.at(factors, items, (threshold * count / np.bincount(labels)[labels]) ** power)
    return factors


def batches_of_one_shape(shapes: Sequence[Hashable], batch_size: int) -> list[list[int]]:
    """Batches that hold every index once, and in which no image is padded for another's sake."""
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[shape].append(index)
    return [
        members[start : start + batch_size]
        for members in groups.values()
        for start in range(0, len(members), batch_size)
    ]
