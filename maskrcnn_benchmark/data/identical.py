"""Find the files whose bytes are equal, and read little of the others."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

_PROBE_BYTES = 1024
_PROBES = 3


def file_digest(path: str | os.PathLike[str]) -> bytes:
    """The SHA-256 of a file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def identical(paths: Sequence[str]) -> list[list[int]]:
    """Find the groups of two or more files with equal bytes, as ascending indices into `paths`.

    Unreadable files are in no group.
    """
    groups = [list(range(len(paths)))]
    # Each key costs more than the one before, and is asked only of files that are still alike.
    for key in (os.path.getsize, _hash_of_samples, file_digest):
        groups = [alike for group in groups for alike in _split_by_key(paths, group, key)]
    return sorted(groups)


def _split_by_key(
    paths: Sequence[str], group: Sequence[int], key: Callable[[str], Hashable]
) -> list[list[int]]:
    """Split a group of files into the subgroups of two or more that have the same `key`."""
    found = defaultdict(list)
    for index in group:
        with suppress(OSError, ValueError):  # `validate` reports what cannot be read.
            found[key(paths[index])].append(index)
    return [indices for indices in found.values() if len(indices) > 1]


def _hash_of_samples(path: str) -> int:
    """Hash a few short pieces from all over a file.

    Uncompressed images all have one size, and may share their header or a blank part.
    """
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        pieces = []
        for number in range(1, _PROBES + 1):
            file.seek(size * number // (_PROBES + 1))
            pieces.append(file.read(_PROBE_BYTES))
    return hash(tuple(pieces))
