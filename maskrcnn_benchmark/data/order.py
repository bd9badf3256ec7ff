"""Which images make up each batch. Neither order depends on the number of ranks or workers."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

_ORDER_STREAM = 0


class TrainingOrder:
    """An endless sequence of full batches, each from one group, with any step at hand at once.

    Each pass shows every image. A group's last batch is filled up from the group's first ones;
    with `rounding` "down" it is dropped instead, unless it is the only one.
    """

    def __init__(
        self, groups: NDArray[np.bool_], batch_size: int, seed: int, rounding: str = "up"
    ) -> None:
        self.members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        self.batch_size, self.seed = batch_size, seed

        def batches(images: int) -> int:
            return max(images // batch_size, 1) if rounding == "down" else -(-images // batch_size)

        self._counts = [batches(len(members)) for members in self.members]
        self.batches_per_pass, self.steps_per_epoch = sum(self._counts), batches(len(groups))
        if rounding == "mlperf":
            self.steps_per_epoch = len(groups) // batch_size + 1
        self._batches = functools.lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, number: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, number])
        shapes = [(count, self.batch_size) for count in self._counts]
        batches = [np.resize(rng.permutation(m), shape) for m, shape in zip(self.members, shapes)]
        return rng.permutation(np.concatenate(batches))

    def __getitem__(self, step: int) -> list[int]:
        number, position = divmod(step, self.batches_per_pass)
        return self._batches(number)[position].tolist()


def batches_of_one_shape(shapes: Sequence[Hashable], batch_size: int) -> list[list[int]]:
    """Every index once. No image is padded for another's sake, so its detections are its own."""
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[shape].append(index)
    return [
        members[start : start + batch_size]
        for members in groups.values()
        for start in range(0, len(members), batch_size)
    ]
