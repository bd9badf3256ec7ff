"""The CPU kernels: a torch-free shared library, built at installation."""

import ctypes
import functools
from pathlib import Path

import torch


@functools.cache
def library() -> ctypes.CDLL:
    path = next(Path(__file__).parents[1].glob("_kernels*.so"), None)
    if path is None:
        raise OSError("the CPU kernels were not built; install a C++ compiler and reinstall")
    return ctypes.CDLL(str(path))


def call(entry: str, arguments: bytes) -> None:
    function = getattr(library(), entry)
    function(arguments, torch.get_num_threads())
