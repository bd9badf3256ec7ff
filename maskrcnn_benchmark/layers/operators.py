"""Define the torch operators that prediction calls.

`torch.library.custom_op` does the same, but imports the compiler at an operator's first call.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def operator(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that turns a function, which changes no argument, into `maskrcnn::name`."""

    def define(function: Callable[P, R]) -> Callable[P, R]:
        """Register the function for all devices, and return the operator."""
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"maskrcnn::{name}", schema, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(f"maskrcnn::{name}", "default", function)
        return getattr(torch.ops.maskrcnn, name).default

    return define
