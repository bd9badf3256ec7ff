"""How the process uses the host's memory."""

import ctypes
import functools
import gc
import math
import mmap
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MAP_NORESERVE = 0x4000  # from Linux's mman.h; Python names it from 3.13 on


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


def sparse_zeros(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """An array of False, of which only the pages that are written take memory."""
    size = math.prod(shape)
    if sys.platform != "linux" or not size:
        return np.zeros(shape, np.bool_)
    # NumPy would ask Linux for huge pages, of which one written byte takes 2 MB.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(OSError):  # The kernel has no huge pages.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, np.bool_, pages)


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
