"""The lesser and the greater of two sizes, which may be symbols of an exported graph."""

from typing import Any

import torch


def lesser(a: Any, b: Any) -> Any:
    # Dynamo keeps `min` symbolic by itself, and in torch 2.11 refuses `sym_min` of plain numbers.
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


def greater(a: Any, b: Any) -> Any:
    return max(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_max(a, b)
