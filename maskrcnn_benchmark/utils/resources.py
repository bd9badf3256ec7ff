"""Folders of shipped files and of caches."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parents[1]


def resource_dir(name: str) -> Path:
    """The folder "configs" or "csrc": inside the package in a wheel, beside it in a checkout."""
    inside = _PACKAGE / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


def cache_dir(name: str) -> Path:
    """A folder under MASKRCNN_CACHE, or else the user's cache folder. It is not created."""
    root = os.environ.get("MASKRCNN_CACHE") or platformdirs.user_cache_dir("maskrcnn_benchmark")
    return Path(root).expanduser() / name
