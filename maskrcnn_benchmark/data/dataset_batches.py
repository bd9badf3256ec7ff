"""Batches of a user's own `Dataset`, whose Python code runs in worker processes."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from maskrcnn_benchmark.data.collate_batch import BatchCollator
from maskrcnn_benchmark.data.table_batches import Request
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.seeds import seed_everything


class _Batches(Dataset[Any]):
    """Whole batches by their requests."""

    def __init__(self, dataset: Dataset[Any], size_divisible: int) -> None:
        self.dataset, self.collate = dataset, BatchCollator(size_divisible)

    def __getitem__(self, batch: list[Request]) -> Any:
        samples = []
        try:
            for index, seed in batch:
                seed_everything(*seed, cuda=False)
                image, target, *_ = self.dataset[index]
                samples.append((image, target, index))
        except InputError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.
        return self.collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


class DatasetBatches:
    def __init__(self, dataset: Dataset[Any], size_divisible: int, workers: int) -> None:
        self._batches, self.workers = _Batches(dataset, size_divisible), workers

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Any, Any, Any]]:
        loader = DataLoader(
            self._batches, None, sampler=batches, num_workers=self.workers, collate_fn=_unchanged
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch
