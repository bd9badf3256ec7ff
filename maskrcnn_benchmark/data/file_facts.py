"""Remember what was computed from each file of a data set, for as long as the file is unchanged."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from maskrcnn_benchmark.utils.files import atomic_write, cache_dir
from maskrcnn_benchmark.utils.threads import thread_map

_READERS = 8


def file_facts(
    kind: str, root: Path, names: Sequence[str], compute: Callable[[int], bytes]
) -> list[bytes]:
    """Return `compute(index)` for each of the files that `names` lists under `root`, with a cache.

    Results are cached on disk by their `kind` and the file's size and time. Under the cache's lock
    one rank computes, and the others wait.
    """
    cache = cache_dir(kind) / hashlib.sha256(os.fsencode(os.path.abspath(root))).hexdigest()[:32]
    keys = [f"{name!a} {file_status(os.path.join(root, name))}" for name in names]
    known: dict[str, bytes] = {}
    with ExitStack() as stack:
        with suppress(OSError, msgspec.DecodeError):  # Without a cache, all files are read.
            cache.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{cache}.lock"))
            known = msgspec.msgpack.decode(cache.read_bytes(), type=dict[str, bytes])
        if new := {key: index for index, key in enumerate(keys) if key not in known}:
            known.update(zip(new, thread_map(compute, new.values(), _READERS), strict=True))
            with suppress(OSError), atomic_write(cache) as file:
                file.write(msgspec.msgpack.encode(known))
    return [known[key] for key in keys]


def file_status(path: str) -> tuple[int, int]:
    """A file's size in bytes and modification time in nanoseconds. A missing file has size -1."""
    try:
        status = os.stat(path)
    except OSError:
        return -1, 0
    return status.st_size, status.st_mtime_ns
