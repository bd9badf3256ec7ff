"""Tell pre-labels, which a model made and nobody has changed since, from people's labels.

Readers mark the images that their format shows to be such. Some formats cannot show it, and some
tools keep a shape's score when it is edited. So beside the pre-labels that it writes, this package
leaves a fingerprint of each image's labels, which counts before the reader's mark.
"""

import os
import zlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path, PurePath

import msgspec
import numpy as np

from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.parsing import folded
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError

FINGERPRINTS = "prelabels.fingerprints"
"""The file with the fingerprints of the images in and below its folder, as JSON by `key_of`."""

Fingerprint = list[float]

_SAME_PLACE = 0.25
"""The pixels by which a tool's rounding may move the sums in a fingerprint."""


def key_of(file_name: str) -> str:
    """The key of an image's fingerprint: its file's stem, case-folded."""
    return folded(PurePath(file_name).stem)


def fingerprint(table: AnnotationTable, row: int) -> Fingerprint:
    """A checksum of the image's classes, then sums over its objects' boxes, areas and keypoints.

    Unlike a hash, sums still match after a tool has sorted the objects or rounded their numbers.
    """
    span = table.objects(row)
    names = sorted(table.classes.names[label - 1] for label in table.labels[span].tolist())
    sums = [
        *table.boxes[span].sum(axis=0),
        np.sqrt(table.areas[span]).sum(),
        *table.keypoints[span].sum(axis=(0, 1)),
    ]
    return [zlib.crc32(ascii(names).encode()), *np.round(sums, 2).tolist()]


def encode(fingerprints: Mapping[str, Fingerprint]) -> bytes:
    """The content of a `FINGERPRINTS` file."""
    return msgspec.json.encode(fingerprints)


@once
def with_provenance(table: AnnotationTable) -> AnnotationTable:
    """The table with `prelabelled` updated from the fingerprints that lie near its images.

    An image with a fingerprint is pre-labelled exactly if its labels still match it.
    """
    prelabelled = table.is_prelabelled()
    is_recorded = np.zeros(len(table), bool)
    root = os.path.abspath(table.root)
    nearest: dict[str, dict[str, Fingerprint]] = {}
    for row, name in enumerate(table.file_names):
        folder = os.path.dirname(name)
        if folder not in nearest:
            nearest[folder] = _fingerprints_for(os.path.abspath(os.path.join(root, folder)))
        written = nearest[folder].get(key_of(name)) if nearest[folder] else None
        if written:
            pairs = zip(written, fingerprint(table, row), strict=False)
            prelabelled[row] = all(abs(old - new) <= _SAME_PLACE for old, new in pairs)
            is_recorded[row] = True
    has_objects = np.diff(table.object_starts) > 0
    if has_objects.any() and prelabelled[has_objects].all():
        prelabelled |= ~is_recorded  # Where the model found nothing, no shape has its mark.
    ids = tuple(compress(table.image_ids, prelabelled))
    return table if ids == table.prelabelled else replace(table, prelabelled=ids)


@once
def _fingerprints_for(folder: str) -> dict[str, Fingerprint]:
    """The fingerprints in a folder, or else in the nearest one above it that has any."""
    path = Path(folder, FINGERPRINTS)
    parent = os.path.dirname(folder)
    if not os.path.isfile(path):
        return {} if parent == folder else _fingerprints_for(parent)
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Fingerprint])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is damaged ({error}), so pre-labels cannot be told from corrected ones. "
            "Restore it, or delete it if all labels there have been checked."
        ) from error
