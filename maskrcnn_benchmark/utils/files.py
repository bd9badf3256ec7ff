"""The folders of shipped files and caches, and writing so that nobody sees half of a file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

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


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: str = "wb") -> Iterator[IO[Any]]:
    """Open a file that replaces `path` once the block ends and its content is on disk.

    `mode` is "wb", or "w" for UTF-8 text. If the block fails, `path` stays as it was.
    """
    path = Path(path)
    temporary = path.with_name(f".{path.name[:48]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, mode, encoding=None if "b" in mode else "utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # Windows cannot open a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_unfinished(folder: Path) -> None:
    """Remove what `atomic_write` left in `folder` when its process was killed."""
    for leftover in folder.glob(f".*.{'[0-9a-f]' * 12}.tmp"):
        leftover.unlink(missing_ok=True)
