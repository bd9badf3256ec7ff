"""What a run was trained and scored on, by content. It is stored with the run's weights.

An image's key is 8 bytes of its file's SHA-256. In a large data set, it comes from the file's name
and size instead, and only a sample of the files is read.
"""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset

from maskrcnn_benchmark.data.file_facts import file_facts, file_status
from maskrcnn_benchmark.data.formats.cache import once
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
    *("object_starts", "boxes", "crowd", "keypoints"),
    *("polygon_starts", "vertex_starts", "vertices", "run_starts", "run_ends"),
)

Keys = NDArray[np.uint64]


class DataRecord(msgspec.Struct, frozen=True, eq=False):
    """Its fingerprints are empty where they are not known, as for data sets of a user's kind."""

    training: str = ""
    """The fingerprint of the training entries, with any images that are held out."""
    testing: str = ""
    """That of the other test entries."""
    by_size: bool = False
    by_content: bool = False
    """Which kinds of key there are. Inherited ones may be of the other kind."""
    trained: bytes = b""
    """The keys of the training images, and of those that the starting weights were trained on."""
    held_out: bytes = b""
    """The keys of the images in the training entries that the run did not train on."""
    is_partial: bool = False
    """Whether the weights go back to a checkpoint that has no record."""
    is_inherited: bool = False
    """Whether it is that of a new run's starting weights, and not yet the run's own."""
    scored: dict[str, str] = {}
    """For each test set, the `listing` that its result files refer to."""

    def has_trained(self, table: AnnotationTable) -> NDArray[np.bool_]:
        return self._among(table, self.trained)

    def has_held_out(self, table: AnnotationTable) -> NDArray[np.bool_]:
        return self._among(table, self.held_out)

    @property
    def is_settled(self) -> bool:
        """Whether it holds a run's own hold-out, which then stays as it is."""
        return bool(self.training) and not self.is_inherited

    def inherited(self) -> "DataRecord":
        return msgspec.structs.replace(self, is_inherited=True)

    def _among(self, table: AnnotationTable, packed: bytes) -> NDArray[np.bool_]:
        found, known = np.zeros(len(table), bool), np.frombuffer(packed, _KEY)
        for by_size, is_used in ((True, self.by_size), (False, self.by_content)):
            if is_used and packed:
                found |= np.isin(image_keys(table, by_size), known, kind="sort")
        return found

    def listing(self, dataset: Any) -> str:
        """A test set's fingerprint, together with the id of each of its images."""
        if not hasattr(dataset, "whole"):
            return ""
        ids, keys = dataset.table.image_ids, image_keys(dataset.table, self.by_size)
        return _digest(_fingerprint([dataset], self.by_size), ids, keys)

    def with_scored(self, sets: dict[str, Any]) -> "DataRecord":
        scored = {name: self.listing(dataset) for name, dataset in sets.items()}
        return msgspec.structs.replace(self, scored=scored)

    def about(self, name: str) -> "DataRecord":
        """This record, with only the test set of this name as scored."""
        scored = {name: self.scored[name]} if name in self.scored else {}
        return msgspec.structs.replace(self, scored=scored)

    def differs(self, other: "DataRecord", side: str) -> bool:
        """Whether both know the fingerprint of "training" or "testing", and those differ."""
        return len({getattr(self, side), getattr(other, side)} - {""}) == 2

    def plain(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def write(self, folder: str | os.PathLike[str]) -> None:
        with atomic_write(Path(folder, DATA_RECORD)) as file:
            file.write(msgspec.json.encode(self))

    @staticmethod
    def read(folder: Path) -> "DataRecord":
        """An empty record if the folder has none."""
        if not (folder / DATA_RECORD).is_file():
            return DataRecord()
        return msgspec.json.decode((folder / DATA_RECORD).read_bytes(), type=DataRecord)

    @staticmethod
    def stored(plain: Any) -> "DataRecord":
        """From what a checkpoint keeps, which may be nothing."""
        try:
            record = msgspec.convert(plain or {}, DataRecord)
            np.frombuffer(record.trained, _KEY), np.frombuffer(record.held_out, _KEY)
        except ValueError as error:
            raise InputError(f"The weights' data_record is damaged: {error}.") from error
        return record

    @staticmethod
    def of(training: Iterable[Any], tests: Iterable[Any], earlier: "DataRecord") -> "DataRecord":
        """The record of these data sets, for weights whose record so far is `earlier`."""
        training, tests = list(_parts(training)), list(_parts(tests))
        tabled = [dataset for dataset in training if hasattr(dataset, "whole")]
        by_size = sum(len(dataset.whole) for dataset in tabled) > MOST_HASHED
        used = [d.table if len(d.table) < len(d.whole) else d.whole for d in tabled]
        # Images that were left out as incomplete are not held out, and may train once corrected.
        usable = [d.whole.complete() if d.table.is_complete().all() else d.whole for d in tabled]
        trained, every = (
            np.concatenate([np.zeros(0, _KEY), *(image_keys(t, by_size) for t in tables)])
            for tables in (used, usable)
        )
        held_out = np.setdiff1d(every, trained)
        trained = np.union1d(trained, np.frombuffer(earlier.trained, _KEY))
        return DataRecord(
            _fingerprint(training, by_size),
            _fingerprint([test for test in tests if not getattr(test, "is_divided", 0)], by_size),
            by_size or earlier.by_size,
            not by_size or earlier.by_content,
            trained.tobytes(),
            held_out.tobytes(),
            earlier.is_partial,
        )


def record_of(model: object) -> DataRecord:
    """The record that any module or exported model got from its weights."""
    return DataRecord.stored(info_of(model).data_record)


def count_trained(record: DataRecord, sets: dict[str, Any]) -> dict[str, int]:
    """How many images of each test set were trained on. It is logged where there are any."""
    counts = {
        name: int(record.has_trained(dataset.table)[dataset.rows].sum())
        for name, dataset in sets.items()
        if record.trained and hasattr(dataset, "whole")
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
            *(counts[name], len(sets[name]), name),
        )
    return counts


def _parts(datasets: Iterable[Any]) -> Iterator[Any]:
    for dataset in datasets:
        yield from _parts(dataset.datasets) if isinstance(dataset, ConcatDataset) else [dataset]


def _fingerprint(datasets: Sequence[Any], by_size: bool) -> str:
    """It does not depend on the order of the data sets, or of their classes."""
    digests = []
    for dataset in datasets:
        if hasattr(dataset, "whole"):
            digests.append(_table_digest(dataset.whole, by_size))
        elif hasattr(dataset, "items") and hasattr(dataset, "names"):  # A classifier's.
            sample = _sample([item for item in dataset.items if not isinstance(item, tuple)])
            contents = [file_digest(item) if isinstance(item, str) else item for item in sample]
            digests.append(_digest(*_named(dataset.names, dataset.labels), *contents))
        else:
            return ""
    return _digest(sorted(digests)) if digests else ""


@once
def _table_digest(table: AnnotationTable, by_size: bool) -> str:
    keys, sample = image_keys(table, by_size), np.zeros(0, _KEY)
    if by_size:
        sample = _content_keys(table.root, _sample(table.file_names))
    else:  # The names and the order of the images do not count.
        order = np.argsort(keys, kind="stable")
        keys, table = keys[order], table.select(order)
    geometry = (getattr(table, name) for name in _GEOMETRY)
    return _digest(keys, sample, *_named(table.classes.names, table.labels - 1), *geometry)


def _named(names: Sequence[str], indices: NDArray[np.int64]) -> tuple[list[str], Any]:
    """The names in use, sorted, and each index's place among them."""
    used = sorted(names[index] for index in np.unique(indices).tolist())
    places = {name: place for place, name in enumerate(used)}
    return used, np.array([places.get(name, -1) for name in names], np.int64)[indices]


def _sample(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: len(items) // _SAMPLE + 1]


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(np.ravel(part).view(np.uint8).data if is_array else ascii(part).encode())
    return digest.hexdigest()[:32]


@once
def image_keys(table: AnnotationTable, by_size: bool) -> Keys:
    if not by_size:
        return _content_keys(table.root, table.file_names)
    root = os.path.join(table.root, "")
    marks = (f"{name}/{file_status(root + name)[0]}" for name in table.file_names)
    digests = (hashlib.sha256(os.fsencode(mark)).digest()[:8] for mark in marks)
    return np.frombuffer(b"".join(digests), _KEY)


def _content_keys(root: Path, names: Sequence[str]) -> Keys:
    paths = [os.path.join(root, name) for name in names]
    keys = file_facts("image_keys", root, names, lambda index: _content_key(paths[index]))
    return np.frombuffer(b"".join(keys), _KEY)


def _content_key(path: str) -> bytes:
    try:
        return file_digest(path)[:8]
    except OSError:  # The checks report it, unless the image is not needed.
        return hashlib.sha256(os.fsencode(os.path.basename(path))).digest()[:8]
