"""`maskrcnn prepare`: fetch the data sets of the MLPerf benchmarks."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from maskrcnn_benchmark.data.preparation.archives import fetch_and_unpack
from maskrcnn_benchmark.data.preparation.openimages import (
    LABELS,
    prepare_split,
    read_categories,
    read_names,
)
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.utils.downloads import Progress, download

_CLASS_FILE = "v5/class-descriptions-boxable.csv"
_BOX_FILES = {
    "validation": "v5/validation-annotations-bbox.csv",
    "train": "v6/oidv6-train-annotations-bbox.csv",
}


def openimages(arguments: Namespace) -> None:
    """Write MLPerf's subset of Open Images as COCO JSON, and fetch its images if asked."""
    if arguments.workers < 1:
        raise InputError(f"--workers is {arguments.workers}. It must be 1 or more.")
    output = Path(arguments.output)

    def given_or_downloaded(given: str | None, official: str) -> Path:
        """The path that the user gave, or else that of the official CSV file, downloaded."""
        if given:
            return Path(given)
        path = output / "csv" / Path(official).name
        with _download_bar(path.name) as on_bytes:
            return download(f"{arguments.url_base.rstrip('/')}/{official}", path, on_bytes)

    names = read_names(Path(arguments.classes) if arguments.classes else None)
    categories = read_categories(given_or_downloaded(arguments.class_file, _CLASS_FILE), names)
    given = {"validation": arguments.validation_boxes, "train": arguments.train_boxes}
    splits_with_boxes = [split for split in given if given[split]]
    for split in arguments.splits or splits_with_boxes or list(given):
        url = f"{arguments.image_url_base.rstrip('/')}/{split}"
        num_images, num_boxes = prepare_split(
            given_or_downloaded(given[split], _BOX_FILES[split]),
            output / split,
            names,
            categories,
            url if arguments.download_images else None,
            arguments.workers,
            progress,
        )
        print(f"{output / split / LABELS}: {num_images:,} images, {num_boxes:,} boxes")


def coco(arguments: Namespace) -> None:
    """Download COCO 2017's annotations and the chosen splits' images, and unpack them."""
    output = Path(arguments.output)
    images = [f"zips/{split}2017.zip" for split in arguments.splits]
    for official in ["annotations/annotations_trainval2017.zip", *images]:
        archive = output / Path(official).name
        with _download_bar(archive.name) as on_bytes:
            url = f"{arguments.url_base.rstrip('/')}/{official}"
            fetch_and_unpack(url, archive, on_bytes, progress)
        print(f"{archive.name} is unpacked in {output}")


@contextmanager
def _download_bar(name: str) -> Iterator[Progress]:
    """Drive a progress bar from a download's reports. It opens with the first of them."""
    bars: list[Iterator[int]] = []
    shown = -1

    def report(done: int, total: int | None) -> None:
        """Advance the progress bar to `done` bytes, and open it on the first call."""
        nonlocal shown
        if not bars:
            bars.append(progress(count(), f"{name} (MB)", total and total // 10**6))
        while shown < done // 10**6:
            shown = next(bars[0])

    try:
        yield report
    finally:
        bars.clear()  # dropping the generator closes its bar
