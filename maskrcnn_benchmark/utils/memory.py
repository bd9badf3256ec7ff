"""How the process uses the host's memory."""

import ctypes
import functools
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


@functools.cache
def keep_freed_pages() -> None:
    """Have glibc reuse large blocks. It would return each to the kernel, to be zeroed again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def share_one_heap() -> None:
    """Have glibc serve new threads from the main heap. Their own would return its freed pages."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Turn Python's garbage collector off during the block.

    Only the block that paused the collector restarts it, so threads cannot leave it off.
    """
    was_enabled = gc.isenabled()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
