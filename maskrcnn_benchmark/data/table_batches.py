"""Batches of annotation tables. Threads decode straight into the batch, which is never copied."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import ConcatDataset, TableDataset
from maskrcnn_benchmark.data.images import read_image
from maskrcnn_benchmark.data.sizes import padded
from maskrcnn_benchmark.data.views import Augmentation, View
from maskrcnn_benchmark.structures.image_batch import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.objects import Objects
from maskrcnn_benchmark.structures.targets import Targets

Request = tuple[int, tuple[int, ...]]
"""An item's index, and the seed of everything random about it."""

_BATCHES_AHEAD = 3


class TableBatches:
    def __init__(
        self,
        datasets: Sequence[TableDataset],
        augmentation: Augmentation,
        input_format: InputFormat,
        size_divisible: int,
        workers: int,
        pin: bool,
    ) -> None:
        self.datasets, self._joined = datasets, ConcatDataset(datasets)
        self.augmentation, self.input_format = augmentation, input_format
        self.size_divisible, self.workers, self.pin = size_divisible, workers, pin

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Any, Any, Any]]:
        if self.workers == 0:
            yield from (self._start(batch, None)() for batch in batches)
            return
        pool = ThreadPoolExecutor(self.workers, "loader")
        try:
            started: deque[Any] = deque()
            for batch in batches:
                started.append(self._start(batch, pool))
                if len(started) > max(_BATCHES_AHEAD, self.workers // len(batch)):
                    yield started.popleft()()
            while started:
                yield started.popleft()()
        finally:
            pool.shutdown(cancel_futures=True)

    def _start(self, batch: list[Request], pool: ThreadPoolExecutor | None) -> Any:
        """Set the work going, and return the function that waits for the batch."""
        items = []
        for index, seed in batch:
            which, position = self._joined.get_idxs(index)
            dataset = self.datasets[which]
            row, rng = int(dataset.rows[position]), np.random.default_rng(seed)
            items.append((dataset, row, self.augmentation.draw(dataset.table.size(row), rng)))
        sizes = [view.size[::-1] for *_, view in items]
        shape = padded([max(sides) for sides in zip(*sizes)], self.size_divisible)
        pixels = torch.empty(len(batch), *shape, 3, dtype=torch.uint8, pin_memory=self.pin)
        jobs: list[Any] = [partial(_load, *item, out) for item, out in zip(items, pixels.numpy())]
        if pool is not None:
            jobs = [pool.submit(job).result for job in jobs]

        def finish() -> tuple[ImageBatch, Targets, tuple[int, ...]]:
            targets = Targets.collate([job() for job in jobs], self.datasets[0].pixels)
            if self.pin:
                targets = targets.map(torch.Tensor.pin_memory)
            images = ImageBatch(pixels, targets.sizes, sizes, self.input_format)
            return images, targets, tuple(index for index, _ in batch)

        return finish


def _load(dataset: TableDataset, row: int, view: View, out: NDArray[np.uint8]) -> Objects:
    table, span = dataset.table, dataset.table.objects(row)
    view.render(read_image(table.image_path(row), view.source), out)
    return view.objects(table, span.start + np.flatnonzero(dataset.trainable(span)), dataset.pixels)
