"""Loaders yield (images, targets, indices), as the original's do."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.order import Request, Seed, TrainingOrder
from maskrcnn_benchmark.data.loading.views import TestViews

Source = Callable[[Iterable[list[Request]]], Iterator[tuple[Any, Any, Any]]]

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
        self.safe_flips: dict[str, Any] = {}
        """The settings that it follows in place of the config's, to keep the labels right."""
        self.replan(end)

    def _requests(self) -> Iterator[list[Request]]:
        for step in range(self.start, self.end):
            batch = list(enumerate(self.order[step]))[self.share]
            yield [
                (index, Seed(self.seed, _AUGMENTATION_STREAM, step, place))
                for place, index in batch
            ]

    def replan(self, steps: int) -> None:
        """Tell augmentation that follows the run's progress how long the run is."""
        if isinstance(self.source, ClassBatches):
            self.source.steps = steps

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
