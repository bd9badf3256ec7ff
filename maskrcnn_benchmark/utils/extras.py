"""Dependencies that are installed only on request."""

import importlib
from typing import Any

from maskrcnn_benchmark.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs {error.name}. Install it with: pip install "maskrcnn-benchmark[{extra}]"'
        ) from error
