"""Find the images that nobody has labelled in full. Their objects would be taught as background."""

from collections.abc import Iterator

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.table import AnnotationTable

_MANY_UNLABELLED = 0.1
_LEAST_LEFT = 5
"""Fewer empty images at the end of a set are no sign that its labelling stopped there."""


def validate_coverage(dataset: TableDataset, cfg: Config) -> Iterator[Finding]:
    """Report the images of a data set that are labelled only in part, or not at all."""
    yield from _incomplete(dataset.whole, cfg.DATASETS.KEEP_INCOMPLETE_IMAGES)
    yield from _unlabelled(dataset.whole, cfg.DATASETS.UNLABELLED_AS_BACKGROUND)
    if not cfg.DATASETS.UNLABELLED_AS_BACKGROUND:
        yield from _undrawn(dataset.whole)


def _incomplete(table: AnnotationTable, are_kept: bool) -> Iterator[Finding]:
    """Report the images with an unusable object or a region to ignore.

    Unless they `are_kept`, they are left out, which is an error if no labelled image remains.
    """
    if not table.incomplete:
        return
    names = [table.file_names[row] for row in np.flatnonzero(~table.is_complete())]
    what = "image has an object that cannot be used or a region to ignore"
    if are_kept:
        yield Finding("warning", f"{what}, which counts as background", names)
        return
    what += (
        ", and is left out. Correct its labels, or to take such regions for background, set "
        "DATASETS.KEEP_INCOMPLETE_IMAGES True"
    )
    are_all = len(table.labels) and not table.is_complete()[table.object_rows()].any()
    yield Finding("error" if are_all or len(names) == len(table) else "warning", what, names)


def _unlabelled(table: AnnotationTable, are_background: bool) -> Iterator[Finding]:
    """Report the images without a label file: an error if they are most, unless `are_background`.

    YOLO's background images have no label file, and neither have those still to be labelled. A set
    without any label file is taken as a set of background images.
    """
    unlabelled = table.accounts.unlabelled
    labelled = len(table.accounts.labels)
    if not unlabelled:
        return
    total = labelled + len(unlabelled)
    if 0 < labelled < len(unlabelled) and not are_background:
        what = (
            f"{len(unlabelled)} of {total} images have no label file. Label them or move them "
            "away. If they show no objects, set DATASETS.UNLABELLED_AS_BACKGROUND True"
        )
        yield Finding("error", what, unlabelled)
        return
    is_doubtful = len(unlabelled) > _MANY_UNLABELLED * total and not are_background
    what = "image has no label file, and counts as background"
    yield Finding("warning" if is_doubtful else "note", what, unlabelled)


def _undrawn(table: AnnotationTable) -> Iterator[Finding]:
    """Report the images without any shape: an error if the labelling looks unfinished.

    VIA and CVAT save a background image just like one that is still to be labelled.

    The work is taken as unfinished if most images are empty, or if most of the empty ones come
    after the last labelled one. A set without any shape is taken as a set of background images.
    """
    undrawn = set(table.accounts.undrawn)
    if not undrawn:
        return
    is_empty = np.array([id in undrawn for id in table.image_ids], bool)
    names = [table.file_names[row] for row in np.flatnonzero(is_empty)]
    if len(names) == len(table) or len(names) <= _MANY_UNLABELLED * len(table):
        return
    left = int(is_empty[::-1].argmin())
    has_stopped = left >= _LEAST_LEFT and 2 * left > len(names)
    if has_stopped or 2 * len(names) > len(table):
        what = (
            f"{len(names)} of {len(table)} images have no shape, so the labelling looks "
            "unfinished. Label them or remove them from the project. If they show no objects, set "
            "DATASETS.UNLABELLED_AS_BACKGROUND True"
        )
        yield Finding("error", what, names)
    else:
        yield Finding("warning", "image has no shape, and counts as background", names)
