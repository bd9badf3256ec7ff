"""Load the catalog that a config names."""

from pathlib import Path, PureWindowsPath
from types import ModuleType

from maskrcnn_benchmark.config import paths_catalog
from maskrcnn_benchmark.config.node import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.imports import import_file

_BUILT_IN = ("maskrcnn_benchmark", "config", "paths_catalog.py")


def load_catalog(cfg: Config) -> ModuleType:
    """The module at PATHS_CATALOG, which defines `DatasetCatalog` and `ModelCatalog`.

    A saved config names the built-in file of the install that wrote it. Where that file is gone,
    this install's stands in.
    """
    path = Path(cfg.PATHS_CATALOG).expanduser()
    if path.is_file():
        if path.samefile(paths_catalog.__file__):
            return paths_catalog
        return import_file("maskrcnn_user_catalog", path, make_importable=True)
    # A Windows path splits at both kinds of slash.
    if PureWindowsPath(cfg.PATHS_CATALOG).parts[-3:] == _BUILT_IN:
        return paths_catalog
    raise InputError(
        f"PATHS_CATALOG is {path}, which is not a file. "
        "Name a Python file that defines DatasetCatalog and ModelCatalog."
    )
