"""Find images that are both trained on and scored, which makes a score look better than it is."""

import hashlib
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.utils.comm import is_main_process

logger = logging.getLogger(__name__)

MAX_COMPARED = 50_000
"""With more images than this, only those whose file name is on both sides are compared."""
_PROBE_BYTES = 4096


def warn_of_overlap(training: Any, tests: Iterable[Any]) -> None:
    """Log the images of each test set that `training` has too. Users' own kinds are passed over."""
    if is_main_process():
        for test in _tabled(tests):
            for finding in find_overlap([training], test):
                logger.warning("%s: %s", test.table.source, finding)


def find_overlap(training: Iterable[Any], test: TableDataset) -> Iterator[Finding]:
    """Files count as one image if their bytes are equal, whatever their names."""
    trained, tested = [path for data in _tabled(training) for path in _paths(data)], _paths(test)
    keys: list[Callable[[str], Hashable]] = [os.path.getsize, _middle, _digest]
    if len(trained) + len(tested) > MAX_COMPARED:
        keys.insert(0, os.path.basename)
    # Each key costs more than the one before, and is asked of fewer files.
    for key in keys:
        of_tested = _keyed(tested, key)
        wanted = set(of_tested.values())
        of_trained = {p: value for p, value in _keyed(trained, key).items() if value in wanted}
        twins = {value: path for path, value in of_trained.items()}
        trained, tested = list(of_trained), [p for p, value in of_tested.items() if value in twins]
    if tested:
        pairs = [(path, path if path in of_trained else twins[of_tested[path]]) for path in tested]
        cases = [path if path == twin else f"{path} is {twin}" for path, twin in pairs]
        yield Finding("warning", "image is in the training data too, which inflates AP", cases)


def _tabled(datasets: Iterable[Any]) -> Iterator[TableDataset]:
    for dataset in datasets:
        if isinstance(dataset, TableDataset):
            yield dataset
        elif isinstance(dataset, ConcatDataset):
            yield from _tabled(dataset.datasets)


def _paths(dataset: TableDataset) -> list[str]:
    root, names = str(dataset.table.root), dataset.table.file_names
    return [os.path.join(root, names[row]) for row in dataset.rows.tolist()]


def _keyed(paths: Iterable[str], key: Callable[[str], Hashable]) -> dict[str, Hashable]:
    values = {}
    for path in paths:
        with suppress(OSError, ValueError):  # `validate` reports what cannot be read
            values[path] = key(path)
    return values


def _middle(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hashlib.sha256(file.read(_PROBE_BYTES)).digest()


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
