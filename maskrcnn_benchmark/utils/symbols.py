"""The lesser and the greater of two sizes, which may be symbols of an exported graph."""

from typing import cast

import torch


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
