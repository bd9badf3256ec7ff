"""Run the user's modules that a config names, in IMPORTS and in PATHS_CATALOG."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from types import ModuleType

from yacs.config import CfgNode

from maskrcnn_benchmark.config import paths_catalog
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.files import Setting
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.imports import import_file

NAMES_CODE = frozenset({"IMPORTS", "PATHS_CATALOG"})
"""These keys are never taken from a checkpoint or a run's folder, which may be a stranger's."""

_BUILT_IN = ("maskrcnn_benchmark", "config", "paths_catalog.py")


def run_import(entry: str, setting: Setting) -> tuple[str, Mapping[str, object]]:
    """Import one entry of IMPORTS, which is a module's name or a file's path.

    Returns the entry as it reads from any folder, and the keys that its module adds to the config.
    """
    if entry.endswith(".py"):
        folder = setting.file.parent if setting.file else Path()
        path = (folder / Path(entry).expanduser()).resolve()
        if not path.is_file():
            raise InputError(f"{setting.place}IMPORTS names {path}, which does not exist.")
        entry = str(path)
        module = _import_path(path)
    else:
        module = _import_name(entry, setting)
    keys = getattr(module, "CONFIG_KEYS", {})
    for key in keys:
        if any(_collide(key, built_in) for built_in in DEFAULTS):
            raise InputError(f"{entry}: {key} in CONFIG_KEYS is built in. Choose another name.")
    return entry, keys


def _collide(first: str, second: str) -> bool:
    """Whether two dotted keys are the same, or one is a section that holds the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


@functools.cache
def _import_path(path: Path) -> ModuleType:
    """Import a Python file, once.

    Like a script, the file can import its neighbours. A script that imports it too shares it.
    """
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    is_free = path.stem.isidentifier() and path.stem != "__main__"
    spec = importlib.util.find_spec(path.stem) if is_free else None
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return importlib.import_module(path.stem)
    return import_file(f"imported_{zlib.crc32(bytes(path)):x}", path, make_importable=True)


def _import_name(name: str, setting: Setting) -> ModuleType:
    """Import an installed module. If there is none of this name, that is an InputError."""
    try:
        if all(part.isidentifier() for part in name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module is there, and lacks another.
            raise
    raise InputError(
        f"{setting.place}IMPORTS names {name!r}, which is not an installed module. "
        "For a file, give its path, ending in .py."
    )


def load_catalog(cfg: CfgNode) -> ModuleType:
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
