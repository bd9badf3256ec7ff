"""Find identical images. One that is both trained on and scored makes a score look too good."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.data.checks.findings import Finding, Level, accept
from maskrcnn_benchmark.data.checks.validation import START_UP
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.identical import identical
from maskrcnn_benchmark.utils.comm import is_main_process

IN_TRAINING_TOO = "image is in the training data too, which inflates AP"


def warn_of_overlap(training: object, tests: Iterable[object]) -> None:
    """Log the identical images in a run's data sets. Users' own kinds are passed over."""
    if is_main_process():
        trained = list(_table_datasets([training]))
        tested = list(_table_datasets(tests))
        found = find_overlap(trained, tested, START_UP.compared)
        for dataset, findings in zip([*trained, *tested], found, strict=True):
            accept(dataset.table.source, findings)


def find_overlap(
    training: Sequence[TableDataset], tests: Sequence[TableDataset], most: float
) -> list[list[Finding]]:
    """Report, for each data set, the images whose bytes equal an earlier one's under any name.

    With more than `most` images in all, only those that share their file name are compared.
    """
    sets = [*training, *tests]
    images = [
        (path, number, row)
        for number, dataset in enumerate(sets)
        for path, row in zip(dataset.table.image_paths(dataset.rows), dataset.rows.tolist())
    ]
    if len(images) > most:
        counts = Counter(os.path.basename(path) for path, *_ in images)
        images = [image for image in images if counts[os.path.basename(image[0])] > 1]
    cases: list[dict[tuple[Level, str], list[str]]] = [defaultdict(list) for _ in sets]
    for first, *copies in identical([path for path, *_ in images]):
        twin, origin, twin_row = images[first]
        for path, number, row in (images[index] for index in copies):
            kind: tuple[Level, str]
            if origin < len(training) and number >= len(training):
                kind = "warning", IN_TRAINING_TOO
            elif origin >= len(training) and number > origin:
                kind = "note", "image is in another test set too"
            elif _objects(sets[number], row) == _objects(sets[origin], twin_row):
                kind = "note", "image is identical to another, and so counts twice"
            else:
                kind = "warning", "image is identical to another, but has other boxes"
            cases[number][kind].append(path if path == twin else f"{path} is {twin}")
    return [[Finding(*kind, where) for kind, where in by_kind.items()] for by_kind in cases]


def _table_datasets(datasets: Iterable[object]) -> Iterator[TableDataset]:
    """Yield the `TableDataset`s among these data sets, and inside any concatenations of them."""
    for dataset in datasets:
        if isinstance(dataset, TableDataset):
            yield dataset
        elif isinstance(dataset, ConcatDataset):
            yield from _table_datasets(dataset.datasets)


def _objects(dataset: TableDataset, row: int) -> list[tuple[str, list[float]]]:
    """The class name and rounded box of each object in an image, sorted for comparison."""
    table = dataset.table
    span = dataset.table.objects(row)
    names = [table.classes.names[label - 1] for label in table.labels[span]]
    return sorted(zip(names, table.boxes[span].round().tolist(), strict=True))
