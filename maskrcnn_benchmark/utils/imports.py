"""Import Python files by path, and dependencies that are installed only on request."""

import importlib
import importlib.util
import os
import sys
from functools import reduce
from types import ModuleType
from typing import Any

from maskrcnn_benchmark.errors import InputError


class OnFirstUse:
    """A module that is imported when one of its names is first read.

    Only its top package is imported by name, since threads that start at different depths of one
    package can block each other.
    """

    def __init__(self, name: str) -> None:
        self._package, *self._path = name.split(".")

    def __getattr__(self, attribute: str) -> Any:
        return reduce(getattr, [*self._path, attribute], importlib.import_module(self._package))


torchvision = OnFirstUse("torchvision")
"""torchvision, for modules that prediction imports. It loads the compiler, which takes seconds."""


def import_file(
    module_name: str, file_path: str | os.PathLike[str], make_importable: bool = False
) -> ModuleType:
    """Run a file as a module. With `make_importable`, `import module_name` finds it afterwards."""
    spec = importlib.util.spec_from_file_location(module_name, file_path)
    if spec is None or spec.loader is None or not os.path.isfile(file_path):
        raise InputError(f"{file_path} cannot be imported. Name an existing .py file.")
    module = importlib.util.module_from_spec(spec)
    # Dataclasses look their module up while it runs.
    previous = sys.modules.get(module_name)
    sys.modules[module_name] = module
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules[module_name]
        if previous is not None:
            sys.modules[module_name] = previous
    if make_importable:
        sys.modules[module_name] = module
    return module


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, the error says to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"This needs {error.name}. {how_to_install(extra)}") from error


def how_to_install(extra: str) -> str:
    """A sentence that tells the user how to install one of the project's extras.

    The project is on no package index, so its extras are installed from its source.
    """
    return f'In the folder of this project\'s source, run: pip install ".[{extra}]"'
