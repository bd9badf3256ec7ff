"""Keep the tables of large annotation files on disk, and map them back into memory.

A cache file is the length of its header in 8 bytes, the header as JSON, and the aligned arrays.
"""

import dataclasses
import hashlib
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.resources import cache_dir

FORMAT_VERSION = 2
"""Raise it whenever this layout, the table or a repair changes."""
MIN_BYTES = 10_000_000
_ALIGNMENT = 64

logger = logging.getLogger(__name__)


class _Header(msgspec.Struct):
    key: tuple[int, int, int]
    arrays: dict[str, tuple[str, tuple[int, ...]]]
    classes: Classes
    image_ids: list[int | str]
    file_names: list[str]
    keypoint_names: tuple[str, ...]
    keypoint_flips: tuple[int, ...]
    repairs: tuple[str, ...]


_PLAIN_FIELDS = _Header.__struct_fields__[2:]


def cached(source: Path, read: Callable[[], AnnotationTable]) -> AnnotationTable:
    """The result of `read`, which runs only if `source` is small, new or changed."""
    status = source.stat()
    if status.st_size < MIN_BYTES:
        return read()
    key = (FORMAT_VERSION, status.st_size, status.st_mtime_ns)
    name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:32]
    table = _load(name, key, source)
    if table is None:
        table = read()
        try:
            _save(name, key, table)
        except OSError as error:
            logger.info("%s will be parsed again next time: %s", source, error)
    return table


def _path(name: str) -> Path:
    return cache_dir("annotations") / f"{name}.table"


def _save(name: str, key: tuple[int, int, int], table: AnnotationTable) -> None:
    fields = {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}
    arrays = {field: value for field, value in fields.items() if isinstance(value, np.ndarray)}
    layout = {field: (array.dtype.str, array.shape) for field, array in arrays.items()}
    header = msgspec.json.encode(_Header(key, layout, *(fields[f] for f in _PLAIN_FIELDS)))
    path = _path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(array.ravel().data)


def _load(name: str, key: tuple[int, int, int], source: Path) -> AnnotationTable | None:
    """None if the cache file is absent, stale or damaged."""
    try:
        # Copy-on-write pages are shared like read-only ones, and torch accepts them.
        data = np.asarray(np.memmap(_path(name), np.uint8, mode="c"))
        offset = 8 + int.from_bytes(data[:8].tobytes(), "little")
        header = msgspec.json.decode(data[8:offset].data, type=_Header)
        if header.key != key:
            return None
        fields: dict[str, Any] = {field: getattr(header, field) for field in _PLAIN_FIELDS}
        for field, (dtype, shape) in header.arrays.items():
            offset += -offset % _ALIGNMENT
            fields[field] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
            offset += fields[field].nbytes
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return AnnotationTable(source=source, root=source.parent, **fields)
