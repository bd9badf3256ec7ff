"""Loaders yield (images, targets, indices), as the original's do."""

import itertools
from collections.abc import Iterator
from typing import Any

from maskrcnn_benchmark.data.dataset_batches import DatasetBatches
from maskrcnn_benchmark.data.order import TrainingOrder
from maskrcnn_benchmark.data.table_batches import TableBatches
from maskrcnn_benchmark.data.threads import Request
from maskrcnn_benchmark.data.views import TestViews

Source = TableBatches | DatasetBatches

_AUGMENTATION_STREAM = 1


class TrainingLoader:
    """One rank's `share` of each batch from step `start`. Its length is the whole run's."""

    def __init__(
        self, dataset: Any, source: Source, order: TrainingOrder, share: slice, start: int, end: int
    ) -> None:
        self.dataset, self.source, self.order, self.share = dataset, source, order, share
        self.start, self.end = start, end
        self.seed, self.batch_size = order.seed, share.stop - share.start
        self.iters_per_epoch = order.steps_per_epoch

    def _requests(self) -> Iterator[list[Request]]:
        # A time budget moves `end` while this runs.
        for step in itertools.takewhile(lambda step: step < self.end, itertools.count(self.start)):
            batch = list(enumerate(self.order[step]))[self.share]
            yield [
                (index, (self.seed, _AUGMENTATION_STREAM, step, place)) for place, index in batch
            ]

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        return self.source(self._requests())

    def __len__(self) -> int:
        return self.end


class EvaluationLoader:
    """One rank's `batches`. Over all ranks, each image comes once."""

    views: TestViews | None = None

    def __init__(self, dataset: Any, source: Source, batches: list[list[int]]) -> None:
        self.dataset, self.source, self.batches = dataset, source, batches

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        return self.source([[(index, (index,)) for index in batch] for batch in self.batches])

    def __len__(self) -> int:
        return len(self.batches)
