"""Batches of a user's own `Dataset`, whose Python code runs in worker processes."""

import io
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import NotImplementedType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from maskrcnn_benchmark.data.collate_batch import BatchCollator
from maskrcnn_benchmark.data.datasets.abstract import DetectionDataset
from maskrcnn_benchmark.data.loading.interface import Batch
from maskrcnn_benchmark.data.loading.labelled import labelled_in
from maskrcnn_benchmark.data.loading.order import Request
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.seeds import seed_everything

_SHARED_MEMORY = Path("/dev/shm")
_SPARE_BYTES = 2**30
"""The shared memory that is left to other ranks' workers and to NCCL."""
_SIGNALS = {s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")}
_CAN_TELL_THE_SENDER = sys.platform == "linux"


class DatasetBatches(Dataset[object]):
    """Loads batches by calling a data set's own `__getitem__` in a `DataLoader`'s workers.

    To the workers it is a data set whose index is a list of requests, and whose item is a batch.
    """

    def __init__(
        self, dataset: DetectionDataset, size_divisible: int, workers: int, is_train: bool = False
    ) -> None:
        self.dataset = dataset
        self.is_train = is_train
        self.collate = BatchCollator(size_divisible)
        self.workers = workers

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[Batch]:
        """Load the batches through a `DataLoader`, and raise any `InputError` of its workers."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=batches,
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=_obey_only_the_parent,
        )
        with _signals_blocked():
            loaded = iter(loader)
        for batch in loaded:
            if isinstance(batch, InputError):
                raise batch
            images, targets, indices = batch
            if self.is_train and (labelled := labelled_in(self.dataset, indices)) is not None:
                targets = replace(Targets.of(targets), labelled=labelled)
            yield images, targets, indices

    def __getitem__(self, batch: list[Request]) -> object:
        """Load and collate one batch, ready to leave a worker. An `InputError` is returned."""
        samples = []
        try:
            for index, seed in batch:
                seed_everything(*seed, accelerators=False)
                image, target, *_ = self.dataset[index]
                samples.append((image, target, index))
        except InputError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.
        images, targets, indices = self.collate(samples)
        worker = get_worker_info()
        if worker is None:
            return images, targets, indices
        shared = _can_share(images.tensors.nbytes * worker.num_workers)
        return images if shared else _ByValue(images), _ByValue(targets), indices


class _ByValue:
    """A wrapper that leaves a worker through its pipe, and arrives as `value`.

    Otherwise each tensor, and so each polygon, takes shared memory and an open file of its own.
    """

    def __init__(self, value: object) -> None:
        """Pickle the value now, and keep the bytes."""
        stream = io.BytesIO()
        _CompactPickler(stream).dump(value)
        self.pickled = stream.getvalue()

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        """Unpickle as the wrapped value, not as this wrapper."""
        return pickle.loads, (self.pickled,)


class _CompactPickler(pickle.Pickler):
    """Pickles tensors by value, and each with only its own elements."""

    def reducer_override(self, value: object) -> str | tuple[Any, ...] | NotImplementedType:
        """Copy a tensor first, since a view would take along all that it is a view of."""
        if type(value) is Tensor:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _can_share(size: int) -> bool:
    """Whether shared memory has room for `size` bytes, with some to spare."""
    return _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > size + _SPARE_BYTES


def _unchanged(batch: object) -> object:
    """A `collate_fn` for batches that are collated already."""
    return batch


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals. Processes that start meanwhile inherit that, so none can kill them early."""
    if not _CAN_TELL_THE_SENDER:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _obey_only_the_parent(_worker: int) -> None:
    """Make a worker ignore signals, and end when its parent signals it or is gone."""
    if _CAN_TELL_THE_SENDER:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_wait_for_the_parent, daemon=True).start()


def _wait_for_the_parent() -> None:
    """End this worker process once its parent signals it or is gone."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive():
        received = signal.sigtimedwait(_SIGNALS, 1)
        if received and received.si_pid == parent.pid:
            break
    os._exit(0)  # torch reports any other status as a crash.
