"""Which images make up each batch, in training and testing, whatever the ranks and workers."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.datasets.abstract import DetectionDataset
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
    """The indices of each training step's batch, as an endless sequence with random access.

    All batches are full, and each holds images of one group. Each pass shows every image. A group's
    last batch is filled up from the group's first images; with `rounding` "down" it is dropped
    instead, unless it is the only one. With `repeats`, a pass shows each image that many times,
    rounded up or down at random.
    """

    def __init__(
        self,
        groups: NDArray[np.bool_],
        batch_size: int,
        seed: int,
        rounding: str = "up",
        repeats: NDArray[np.float64] | None = None,
    ) -> None:
        """Count the batches of each group of images, and from them the steps of an epoch."""
        self.members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        self.batch_size = batch_size
        self.seed = seed
        self.repeats = repeats
        images_per_group = [
            len(m) if repeats is None else round(repeats[m].sum()) for m in self.members
        ]

        def count_batches(images: int) -> int:
            """How many batches this many images make, under the `rounding`."""
            if rounding == "down":
                return max(images // batch_size, 1)
            return math.ceil(images / batch_size)

        self._batches_per_group = [count_batches(images) for images in images_per_group]
        self.batches_per_pass = sum(self._batches_per_group)
        self.steps_per_epoch = count_batches(sum(images_per_group))
        if rounding == "mlperf":
            self.steps_per_epoch = sum(images_per_group) // batch_size + 1
        self._batches = functools.lru_cache(maxsize=2)(self._shuffled_pass)

    def _shuffled_pass(self, pass_number: int) -> NDArray[np.int64]:
        """The batches of one pass over the data, as indices [batches, batch size]."""
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, pass_number])
        batches = [
            np.resize(rng.permutation(self._repeated(members, rng)), (count, self.batch_size))
            for members, count in zip(self.members, self._batches_per_group, strict=True)
        ]
        return rng.permutation(np.concatenate(batches))

    def _repeated(self, members: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
        """List each image of a group as often as this pass shows it.

        One random offset rounds all the repeat factors, so passes are equally long.
        """
        if self.repeats is None:
            return members
        members = rng.permutation(members)
        ends = (self.repeats[members].cumsum() + rng.random()).astype(np.int64)
        return members.repeat(np.diff(ends, prepend=0))

    def __getitem__(self, step: int) -> list[int]:
        """The indices of the images in the batch of this step."""
        pass_number, position = divmod(step, self.batches_per_pass)
        return self._batches(pass_number)[position].tolist()


def repeat_factors(
    datasets: Sequence[DetectionDataset], threshold: float, power: float = 0.5
) -> NDArray[np.float64] | None:
    """How often a pass shows each item under repeat-factor sampling. None if `threshold` is 0.

    The factor is `threshold` over the share of items that have the item's rarest class, raised to
    `power`. It is at least 1.
    """
    if not threshold:
        return None
    pairs = []  # For each data set, [2, objects]: the item and the label of each object.
    count = 0
    for dataset in datasets:
        if not isinstance(dataset, TableDataset):
            raise InputError(
                f"DATALOADER.REPEAT_THRESHOLD needs annotation files, not a "
                f"{type(dataset).__name__}. Set it to 0."
            )
        table = dataset.table
        item_of_row = np.full(len(table), -1)
        item_of_row[dataset.rows] = count + np.arange(len(dataset))
        items = item_of_row[table.object_rows()]
        pairs.append(np.stack([items, table.labels])[:, dataset.trainable() & (items >= 0)])
        count += len(dataset)
    items, labels = np.unique(np.hstack(pairs), axis=1)
    factors = np.ones(count)
    np.maximum.at(factors, items, (threshold * count / np.bincount(labels)[labels]) ** power)
    return factors


def batches_of_one_shape(shapes: Sequence[Hashable], batch_size: int) -> list[list[int]]:
    """Group all indices into batches of equal `shapes`, so that no image needs more padding."""
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[shape].append(index)
    return [
        members[start : start + batch_size]
        for members in groups.values()
        for start in range(0, len(members), batch_size)
    ]
