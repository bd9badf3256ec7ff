"""Keep the tables of large annotation files as safetensors, and map them back into memory."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import safetensors.torch

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.files import atomic_write, cache_dir

FORMAT_VERSION = 3
"""Raise it whenever the table or a repair changes."""
MIN_BYTES = 10_000_000

logger = logging.getLogger(__name__)


class _Header(msgspec.Struct):
    """The fields that are not arrays. It is stored as an array too, since metadata is limited."""

    key: tuple[int, int, int]
    classes: Classes
    image_ids: list[int | str]
    file_names: list[str]
    keypoint_names: tuple[str, ...]
    keypoint_flips: tuple[int, ...]
    repairs: tuple[str, ...]


_PLAIN_FIELDS = _Header.__struct_fields__[1:]


def cached(source: Path, read: Callable[[], AnnotationTable]) -> AnnotationTable:
    """The result of `read`, which runs only if `source` is small, new or changed."""
    status = source.stat()
    if status.st_size < MIN_BYTES:
        return read()
    key = (FORMAT_VERSION, status.st_size, status.st_mtime_ns)
    name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:32] + ".table"
    table = _load(name, key, source)
    if table is None:
        table = read()
        try:
            _save(cache_dir("annotations") / name, key, table)
        except OSError as error:
            logger.info("%s will be parsed again next time: %s", source, error)
    return table


def _save(path: Path, key: tuple[int, int, int], table: AnnotationTable) -> None:
    header = msgspec.json.encode(_Header(key, *(getattr(table, f) for f in _PLAIN_FIELDS)))
    fields = vars(table) | {"header": np.frombuffer(header, np.uint8)}
    arrays = {f: np.ascontiguousarray(v) for f, v in fields.items() if isinstance(v, np.ndarray)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays))


def _load(name: str, key: tuple[int, int, int], source: Path) -> AnnotationTable | None:
    """The stored table, or None if its file is absent, stale or damaged."""
    try:
        # The loader for torch maps the file, so ranks share its pages. The one for NumPy copies.
        tensors = safetensors.torch.load_file(cache_dir("annotations") / name)
        fields: dict[str, Any] = {field: tensor.numpy() for field, tensor in tensors.items()}
        header = msgspec.json.decode(fields.pop("header").data, type=_Header)
        fields |= {field: getattr(header, field) for field in _PLAIN_FIELDS}
        return AnnotationTable(source, source.parent, **fields) if header.key == key else None
    except (OSError, KeyError, TypeError, msgspec.DecodeError, safetensors.SafetensorError):
        return None
