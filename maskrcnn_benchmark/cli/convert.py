"""`maskrcnn convert`: write a data set in another format."""

import os
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.checks.overview import check_given
from maskrcnn_benchmark.data.checks.validation import START_UP
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.saving import write_data_set
from maskrcnn_benchmark.data.formats.writing import Destination
from maskrcnn_benchmark.data.given_data import GivenData
from maskrcnn_benchmark.data.rotation import as_rotated
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.logger import printable
from maskrcnn_benchmark.utils.outputs import publishing_folder


def run(arguments: Namespace) -> None:
    """Write the data set in the chosen format, and print what that format cannot hold."""
    output = Path(os.path.realpath(os.path.expanduser(arguments.output)))
    given = arguments.path if isinstance(arguments.path, list) else [arguments.path]
    origin = repr([*map(os.path.realpath, given), arguments.format, *arguments.opts])
    with publishing_folder(output, origin) as drafts:
        destination = _read(arguments, output, drafts)
        write_data_set(destination, arguments.format)
    for what, count in destination.losses.items():
        print(printable(f"Not kept: {count} {what}."))
    print("Attributes, tags and skeletons' edges are never carried over.")
    counts = ", ".join(f"{len(items)} {split}" for split, items in destination.splits.items())
    print(printable(f"Wrote {counts} image(s) to {output}"))


def _table_dataset(cfg: Config, entry: str) -> TableDataset:
    """Build an entry's data set as for testing. It must be one that has an annotation table."""
    dataset = build_dataset(cfg, entry, False)
    assert isinstance(dataset, TableDataset)  # Every format of files is read into a table.
    return dataset


def _read(arguments: Namespace, output: Path, drafts: Path) -> Destination:
    """Read and check the data, which is to be written to `drafts` and then moved to `output`."""
    # Images are copied with all their channels, so the checks may look at any one.
    settings = ["DATALOADER.KEEP_EMPTY_IMAGES", True, "INPUT.CHANNELS", (1,)]
    cfg = load_config(None, [*settings, *arguments.opts])
    # Pre-labels are converted too, and stay marked.
    cfg = cfg.replaced({"DATASETS.TRUST_PRELABELS": True})
    with reading_once():
        given = GivenData.at(arguments.path, cfg)
        roots = [source.table.root for source in given.found.sources if source.table is not None]
        if any(output.is_relative_to(place.resolve()) for place in (given.found.top, *roots)):
            raise InputError(
                f"{output} would become a part of the data. Choose a folder outside it."
            )
        result = check_given(given, cfg, START_UP)
        for found in result["sets"]:
            for finding in found["findings"]:
                print(printable(f"{found['name']}: {finding['level']}: {Finding(**finding)}"))
        if not result["ok"]:
            raise InputError(f"{arguments.path} is not converted. Correct the errors listed.")
        sources = [
            source
            for source in given.found.sources
            if source.has_labels or source.finds_its_images()
        ]
        datasets = [_table_dataset(cfg, source.entry) for source in sources]
    classes = Classes.union(dataset.classes for dataset in datasets)
    is_rotated = any(dataset.table.is_rotated for dataset in datasets)
    tables = defaultdict(list)
    for source, dataset in zip(sources, datasets, strict=True):
        dataset.use_classes(classes)
        table = dataset.table
        if is_rotated and not table.has_mask().any():
            table = as_rotated(table)
        tables[source.split].append(table)
    return Destination(drafts, tables, classes)
