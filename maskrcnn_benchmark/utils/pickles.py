"""Read pickles without running code: they may hold tensors, arrays and plain containers."""

import argparse
import codecs
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

_KINDS = "biufcSU"
"""NumPy's codes for arrays of booleans, numbers and text."""

Constructor = Callable[..., object]
"""A class or function that a pickle calls to make an object."""


class RefusedObjectError(ValueError):
    """A pickle holds an object that is not allowed. The message is that object's name."""


def _dtype(code: str, *_: object) -> np.dtype:
    """Stand in for `numpy.dtype`, and refuse all but booleans, numbers and text."""
    dtype = np.dtype(code)
    if dtype.kind not in _KINDS:
        raise RefusedObjectError(f"an array of {dtype}")
    return dtype.newbyteorder("=")  # A copy, since the pickle goes on to set its state.


def _empty_array(*_: object) -> np.ndarray:
    """Stand in for NumPy's `_reconstruct`. The pickle goes on to fill the array."""
    return np.empty(0)


def _from_buffer(
    data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"]
) -> np.ndarray:
    """Stand in for NumPy's `_frombuffer`, with which newer pickles store an array."""
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _scalar(dtype: np.dtype, data: bytes | str) -> object:
    """A NumPy scalar as a Python value, safe to save again. Python 2's bytes arrive as text."""
    return np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype).item()


def _no_bytes() -> bytes:
    """Stand in for `bytes`, which a pickle calls only to make an empty one."""
    return b""


_ALLOWED: dict[str, Constructor] = {
    "numpy.dtype": _dtype,
    "numpy.ndarray": np.ndarray,
    **{
        f"numpy.{core}.{name}": function
        for core in ("core", "_core")
        for name, function in (
            ("multiarray._reconstruct", _empty_array),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _from_buffer),
        )
    },
    "_codecs.encode": codecs.encode,
    "__builtin__.bytes": _no_bytes,
    "builtins.bytes": _no_bytes,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
}
_ALLOWED_BY_TORCH: dict[str, Constructor] = _ALLOWED | {
    "argparse.Namespace": argparse.Namespace,
    "yacs.config.CfgNode": OrderedDict,  # torch fills no other kind of dictionary.
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that raises RefusedObjectError for any class or function that is not allowed."""

    def find_class(self, module: str, name: str) -> object:
        """The allowed object of this name. Any other is refused, not imported."""
        path = f"{module}.{name}"
        if path not in _ALLOWED:
            raise RefusedObjectError(path)
        return _ALLOWED[path]


def load_pickle(path: Path) -> Any:
    """Read a pickle of arrays and plain containers, also one of Python 2. No code of it runs."""
    with open(path, "rb") as file:
        return _Unpickler(file, encoding="latin-1").load()


def load_torch(path: Path) -> Any:
    """Read a file of `torch.save` onto the CPU. No code of it runs."""
    wanted: list[Constructor | tuple[Constructor, str]] = [
        (value, name) for name, value in _ALLOWED_BY_TORCH.items()
    ]
    wanted += {type(d) for d in map(np.dtype, np.typecodes["All"]) if d.kind in _KINDS}
    # On leaving, torch forgets these entries, even ones that the user had made before.
    present = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in wanted if entry not in present]):
        return torch.load(path, map_location="cpu", weights_only=True)
