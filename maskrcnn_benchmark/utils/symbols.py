"""Sizes in an exported graph, which are symbols unless the graph's shapes are fixed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import cast

import torch

_fixed = ContextVar("fixed", default=False)


@contextmanager
def fixing_shapes() -> Iterator[None]:
    """A block in which detectors keep their padding, so that no shape follows from the data.

    They take one image at a time. A detection with the label 0 and the score 0 is padding.
    """
    token = _fixed.set(True)
    try:
        yield
    finally:
        _fixed.reset(token)


def shapes_are_fixed() -> bool:
    """Whether the caller is within `fixing_shapes`."""
    return not torch.compiler.is_dynamo_compiling() and _fixed.get()


def lesser(a: int, b: int) -> int:
    """`min` of two sizes, which stays symbolic while a graph is compiled or exported."""
    # Dynamo keeps `min` symbolic by itself, and in torch 2.11 refuses `sym_min` of plain numbers.
    if torch.compiler.is_dynamo_compiling():
        return min(a, b)
    return cast(int, torch.sym_min(a, b))  # Like torch's own shapes, a symbol is typed as an int.


def greater(a: int, b: int) -> int:
    """`max` of two sizes, which stays symbolic while a graph is compiled or exported."""
    if torch.compiler.is_dynamo_compiling():
        return max(a, b)
    return cast(int, torch.sym_max(a, b))
