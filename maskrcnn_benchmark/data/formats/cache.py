"""Avoid reading a source again: within one command, and for large files between commands.

The tables of large files are kept as safetensors, and mapped back into memory.
"""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import msgspec
import numpy as np
import safetensors.numpy
import safetensors.torch

from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.files import atomic_write, cache_dir

FORMAT_VERSION = 11
"""Raise it whenever the table or a repair changes."""
MIN_BYTES = 10_000_000
MEASURED = "no image size, read from the file"
"""A table with this repair depends on its images, which may change, and so is not kept."""

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_RESULTS: ContextVar[dict[Hashable, object]] = ContextVar("results")


class _Header(msgspec.Struct):
    """A cached table's fields that are not arrays, and the `key` that says if it is current.

    It is stored as an array too, since the metadata of safetensors is limited in size.
    """

    key: tuple[int, int, int]
    classes: Classes
    image_ids: list[int | str]
    file_names: list[str]
    keypoint_names: tuple[str, ...]
    keypoint_flips: tuple[int, ...]
    swaps: dict[str, tuple[int, ...]]
    is_rotated: bool
    incomplete: tuple[int | str, ...]
    predicted: tuple[int | str, ...]
    prelabelled: tuple[int | str, ...]
    repairs: tuple[str, ...]


_PLAIN_FIELDS = _Header.__struct_fields__[1:]


@contextmanager
def reading_once() -> Iterator[None]:
    """Open a block in which files are assumed not to change, so that `once` caches results."""
    token = _RESULTS.set(_RESULTS.get({}))
    try:
        yield
    finally:
        _RESULTS.reset(token)


def once(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Memoize a function for the length of a `reading_once` block.

    Within one, a second call with the same arguments gives the same object.
    """

    @functools.wraps(function)
    def memoized(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        """Call the function, or return its result from earlier in this `reading_once` block."""
        with reading_once():
            results = _RESULTS.get()
            key = (function, arguments, *named.items())
            if key not in results:
                results[key] = function(*arguments, **named)
            return cast(Result, results[key])

    return memoized


def cached(source: Path, read: Callable[[], AnnotationTable]) -> AnnotationTable:
    """The table of `source`, from the cache on disk or else from `read`.

    `read` runs only if the file is small, new or changed.
    """
    status = source.stat()
    if status.st_size < MIN_BYTES:
        return read()
    key = (FORMAT_VERSION, status.st_size, status.st_mtime_ns)
    name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:32] + ".table"
    table = _load(name, key, source)
    if table is None:
        table = read()
        if any(repair.startswith(MEASURED) for repair in table.repairs):
            return table
        try:
            _save(cache_dir("annotations") / name, key, table)
        except OSError as error:
            logger.info("%s will be parsed again next time: %s", source, error)
    return table


def _save(path: Path, key: tuple[int, int, int], table: AnnotationTable) -> None:
    """Write a table to the cache. `key` is the cache's version and the source's size and mtime."""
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
