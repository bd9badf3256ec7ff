"""Large arrays of zeros that take memory only where they are written to."""

import math
import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_MAP_NORESERVE = 0x4000  # from Linux's mman.h; Python names it from 3.13 on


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
