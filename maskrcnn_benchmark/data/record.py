"""What a run was trained and scored on, by content. It is stored with the run's weights.

An image's key is 8 bytes of its file's SHA-256. In a large data set, it comes from the file's name
and size instead, and only a sample of the files is read.
"""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeGuard, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.file_facts import file_facts, file_status
from maskrcnn_benchmark.data.formats.cache import once
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.identical import file_digest
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.run_files import DATA_RECORD

logger = logging.getLogger(__name__)

MOST_HASHED = 50_000
"""The most images of a run that are all told by their content."""
_SAMPLE = 200
_KEY = np.dtype("<u8")
_GEOMETRY = (
    "object_starts",
    "boxes",
    "crowd",
    "keypoints",
    "polygon_starts",
    "vertex_starts",
    "vertices",
    "run_starts",
    "run_ends",
)

Keys = NDArray[np.uint64]
Item = TypeVar("Item")


class DataRecord(msgspec.Struct, frozen=True, eq=False):
    """Fingerprints of a run's data sets, and the keys of the images it trained on or held out.

    A fingerprint is empty where it is not known, as for data sets of a user's kind.
    """

    training: str = ""
    """The fingerprint of the training entries, with any images that are held out."""
    testing: str = ""
    """The fingerprint of the test entries that are not held out from the training entries."""
    by_size: bool = False
    by_content: bool = False
    """Whether there are keys of each kind. Inherited keys may be of the other kind."""
    trained: bytes = b""
    """The keys of the training images, and of those that the starting weights were trained on."""
    held_out: bytes = b""
    """The keys of the images in the training entries that the run did not train on."""
    is_partial: bool = False
    """Whether the weights go back to a checkpoint that has no record."""
    is_inherited: bool = False
    """Whether the record came with a new run's starting weights, and is not yet the run's own."""
    scored: dict[str, str] = {}
    """For each test set, the `listing` that its result files refer to."""

    def has_trained(self, table: AnnotationTable) -> NDArray[np.bool_]:
        """Which of the table's images the weights were trained on, [I]."""
        return self._has_keys_in(table, self.trained)

    def has_held_out(self, table: AnnotationTable) -> NDArray[np.bool_]:
        """Which of the table's images the run held out from training, [I]."""
        return self._has_keys_in(table, self.held_out)

    @property
    def fixes_hold_out(self) -> bool:
        """Whether the record is a run's own, whose hold-out must then stay as it is."""
        return bool(self.training) and not self.is_inherited

    def inherited(self) -> "DataRecord":
        """A copy of the record for a new run that starts from these weights."""
        return msgspec.structs.replace(self, is_inherited=True)

    def _has_keys_in(self, table: AnnotationTable, packed: bytes) -> NDArray[np.bool_]:
        """Which of the table's images have their key among the `packed` keys, [I]."""
        found = np.zeros(len(table), bool)
        known = np.frombuffer(packed, _KEY)
        for by_size, is_used in ((True, self.by_size), (False, self.by_content)):
            if is_used and packed:
                found |= np.isin(image_keys(table, by_size), known, kind="sort")
        return found

    def listing(self, dataset: object) -> str:
        """A digest of a test set's contents and of its images' ids. Empty if it has no table."""
        if not _has_table(dataset):
            return ""
        keys = image_keys(dataset.table, self.by_size)
        return _digest(_fingerprint([dataset], self.by_size), dataset.table.image_ids, keys)

    def with_scored(self, sets: Mapping[str, object]) -> "DataRecord":
        """A copy of the record whose `scored` lists these test sets, by name."""
        scored = {name: self.listing(dataset) for name, dataset in sets.items()}
        return msgspec.structs.replace(self, scored=scored)

    def about(self, name: str) -> "DataRecord":
        """A copy of the record whose `scored` lists only the test set of this name."""
        scored = {name: self.scored[name]} if name in self.scored else {}
        return msgspec.structs.replace(self, scored=scored)

    def differs(self, other: "DataRecord", side: Literal["training", "testing"]) -> bool:
        """Whether both records know the fingerprint of this side, and the fingerprints differ."""
        first = getattr(self, side)
        second = getattr(other, side)
        return bool(first and second and first != second)

    def plain(self) -> dict[str, object]:
        """The record as built-in values, in the form that checkpoints store."""
        return msgspec.to_builtins(self)

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write the record's JSON file into a run's folder."""
        with atomic_write(Path(folder, DATA_RECORD)) as file:
            file.write(msgspec.json.encode(self))

    @staticmethod
    def read(folder: Path) -> "DataRecord":
        """Read the record in a run's folder. If the folder has none, the record is empty."""
        if not (folder / DATA_RECORD).is_file():
            return DataRecord()
        return msgspec.json.decode((folder / DATA_RECORD).read_bytes(), type=DataRecord)

    @staticmethod
    def stored(plain: object) -> "DataRecord":
        """Rebuild a record from the `plain` form in a checkpoint. None gives an empty record."""
        try:
            record = msgspec.convert(plain or {}, DataRecord)
            for packed in (record.trained, record.held_out):
                np.frombuffer(packed, _KEY)  # Raises unless the bytes are whole keys.
        except ValueError as error:
            raise InputError(f"The weights' data_record is damaged: {error}.") from error
        return record

    @staticmethod
    def of(
        training: Iterable[object], tests: Iterable[object], earlier: "DataRecord"
    ) -> "DataRecord":
        """The record of these data sets, for weights whose record so far is `earlier`."""
        training_sets = list(_flattened(training))
        test_sets = [
            dataset
            for dataset in _flattened(tests)
            if not (_has_table(dataset) and dataset.is_divided)
        ]
        tabled = [dataset for dataset in training_sets if _has_table(dataset)]
        by_size = sum(len(dataset.whole) for dataset in tabled) > MOST_HASHED
        used = [d.table if len(d.table) < len(d.whole) else d.whole for d in tabled]
        # Images that were left out as incomplete are not held out, and may train once corrected.
        usable = [d.whole.complete() if d.table.is_complete().all() else d.whole for d in tabled]
        trained = _all_image_keys(used, by_size)
        held_out = np.setdiff1d(_all_image_keys(usable, by_size), trained)
        trained = np.union1d(trained, np.frombuffer(earlier.trained, _KEY))
        return DataRecord(
            training=_fingerprint(training_sets, by_size),
            testing=_fingerprint(test_sets, by_size),
            by_size=by_size or earlier.by_size,
            by_content=not by_size or earlier.by_content,
            trained=trained.tobytes(),
            held_out=held_out.tobytes(),
            is_partial=earlier.is_partial,
        )


def record_of(model: object) -> DataRecord:
    """The record that any module or exported model got from its weights."""
    return DataRecord.stored(info_of(model).data_record)


def count_trained(record: DataRecord, sets: Mapping[str, object]) -> dict[str, int]:
    """Count the images of each test set that were trained on, and warn where there are any."""
    tabled = {name: dataset for name, dataset in sets.items() if _has_table(dataset)}
    counts = {
        name: int(record.has_trained(dataset.table)[dataset.rows].sum())
        for name, dataset in tabled.items()
        if record.trained
    }
    if record.is_partial:
        logger.warning(
            "The weights go back to a checkpoint with no record of its images. If the data has "
            "changed or moved since, trained images may be scored unnoticed, and new ones need a "
            "new OUTPUT_DIR"
        )
        counts = {name: count for name, count in counts.items() if count}
    for name in filter(counts.get, counts):
        logger.warning(
            "%d of the %d images of %s were trained on, so its scores are too high",
            counts[name],
            len(tabled[name]),
            name,
        )
    return counts


def _has_table(dataset: object) -> TypeGuard[TableDataset]:
    """Whether a data set is a `TableDataset`, or a script's wrapper that passes for one."""
    return hasattr(dataset, "whole")


def _flattened(datasets: Iterable[object]) -> Iterator[object]:
    """Yield the data sets, with each `ConcatDataset` replaced by its parts."""
    for dataset in datasets:
        if isinstance(dataset, ConcatDataset):
            yield from _flattened(dataset.datasets)
        else:
            yield dataset


def _fingerprint(datasets: Sequence[object], by_size: bool) -> str:
    """A digest of the data sets' images and labels. Empty if any is of a user's own kind.

    It does not depend on the order of the data sets, or of their classes.
    """
    digests = []
    for dataset in datasets:
        if _has_table(dataset):
            digests.append(_table_digest(dataset.whole, by_size))
        elif isinstance(dataset, LabelledImages):
            sample = _sample([item for item in dataset.items if not isinstance(item, tuple)])
            contents = [file_digest(item) if isinstance(item, str) else item for item in sample]
            digests.append(_digest(*_by_sorted_names(dataset.names, dataset.labels), *contents))
        else:
            return ""
    return _digest(sorted(digests)) if digests else ""


@once
def _table_digest(table: AnnotationTable, by_size: bool) -> str:
    """A digest of a table's images, labels and geometry."""
    keys = image_keys(table, by_size)
    sample = np.zeros(0, _KEY)
    if by_size:
        sample = _content_keys(table.root, _sample(table.file_names))
    else:  # The names and the order of the images do not count.
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        table = table.select(order)
    geometry = (getattr(table, name) for name in _GEOMETRY)
    return _digest(
        keys, sample, *_by_sorted_names(table.classes.names, table.labels - 1), *geometry
    )


def _by_sorted_names(
    names: Sequence[str], indices: NDArray[np.int64]
) -> tuple[list[str], NDArray[np.int64]]:
    """Renumber labels by name: the sorted `names` in use, and each index's place among them."""
    used = sorted(names[index] for index in np.unique(indices).tolist())
    places = {name: place for place, name in enumerate(used)}
    return used, np.array([places.get(name, -1) for name in names], np.int64)[indices]


def _sample(items: Sequence[Item]) -> Sequence[Item]:
    """Up to `_SAMPLE` of the items, evenly spaced."""
    return items[:: len(items) // _SAMPLE + 1]


def _digest(*parts: object) -> str:
    """A hash of the parts in 32 hexadecimal digits: of arrays' bytes, and of the others' text."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(np.ravel(part).view(np.uint8).data)
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()[:32]


def _all_image_keys(tables: Sequence[AnnotationTable], by_size: bool) -> Keys:
    """The `image_keys` of all the tables, end to end."""
    keys = [image_keys(table, by_size) for table in tables]
    return np.concatenate([np.zeros(0, _KEY), *keys])


@once
def image_keys(table: AnnotationTable, by_size: bool) -> Keys:
    """The key of each image, [I]: from its file's bytes, or with `by_size` its name and size."""
    if not by_size:
        return _content_keys(table.root, table.file_names)
    root = os.path.join(table.root, "")
    marks = (f"{name}/{file_status(root + name)[0]}" for name in table.file_names)
    digests = (hashlib.sha256(os.fsencode(mark)).digest()[:8] for mark in marks)
    return np.frombuffer(b"".join(digests), _KEY)


def _content_keys(root: Path, names: Sequence[str]) -> Keys:
    """The keys of these files' contents, from the cache on disk where it has them."""
    paths = [os.path.join(root, name) for name in names]
    keys = file_facts("image_keys", root, names, lambda index: _content_key(paths[index]))
    return np.frombuffer(b"".join(keys), _KEY)


def _content_key(path: str) -> bytes:
    """The first 8 bytes of a file's SHA-256, or of its name's if the file cannot be read."""
    try:
        return file_digest(path)[:8]
    except OSError:  # The checks report it, unless the image is not needed.
        return hashlib.sha256(os.fsencode(os.path.basename(path))).digest()[:8]
