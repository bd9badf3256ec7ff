"""How the process uses the host's memory."""

import ctypes
import functools
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@functools.cache
def keep_freed_pages() -> None:
    """Have glibc reuse large blocks. It would return each to the kernel, to be zeroed again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Only the block that paused the collector restarts it, so threads cannot leave it off."""
    was_enabled = gc.isenabled()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
