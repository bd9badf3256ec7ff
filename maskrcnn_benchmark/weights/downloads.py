"""Weights from URLs, kept where the original and torch keep theirs."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.downloads import download, fingerprint
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.weights.storage import read_checkpoint

logger = logging.getLogger(__name__)


def read_url(url: str, apart: bool = False) -> dict[str, Any]:
    """A note beside the file tells its URL, as many URLs end in the same name.

    With `apart`, a file of that name without a note is not trusted, unless it has a checksum.
    """
    home = Path(os.environ.get("TORCH_HOME") or "~/.torch")
    folder = Path(os.environ.get("TORCH_MODEL_ZOO") or home / "models").expanduser()
    name, mark = _file_name(url), fingerprint(url)
    of_zoo = re.fullmatch(r"model_(?:final|\d+)_([0-9a-f]{6})\.pkl", name)  # detectron2's
    digest = ("md5", of_zoo[1]) if of_zoo else None
    note = folder / f".{name}.url"
    if (apart and not digest) or (note.is_file() and note.read_text("utf-8") != mark):
        return _read(url, folder / f"{mark}_{name}", digest)
    is_new = not (folder / name).exists()
    checkpoint = _read(url, folder / name, digest)
    if is_new:
        with atomic_write(note, "w") as file:
            file.write(mark)
    return checkpoint


def read_torch_hub_url(url: str) -> dict[str, Any]:
    """The file's name ends in the start of its SHA-256."""
    path = Path(torch.hub.get_dir(), "checkpoints", _file_name(url))
    return _read(url, path, ("sha256", path.stem.rpartition("-")[2]))


def _file_name(url: str) -> str:
    try:
        path = urlsplit(url).path
    except ValueError as error:
        raise InputError(f"{url} is not a valid URL: {error}. Check MODEL.WEIGHT.") from error
    name = os.path.basename(path)
    if not name.strip("."):
        raise InputError(f"{url} names no file. Give the address of the weights file itself.")
    return path.replace("/", "_") if name == "model_final.pkl" else name


def _read(url: str, path: Path, digest: tuple[str, str] | None) -> dict[str, Any]:
    """`digest` is the name of a hash, and how the file's must start."""
    checkpoint: dict[str, Any] = {}
    quarters = -1

    def check(file: Path) -> None:
        nonlocal checkpoint
        if digest:
            kind, start = digest
            found = hashlib.new(kind, file.read_bytes(), usedforsecurity=False).hexdigest()
            if not found.startswith(start):
                title = kind.upper().replace("SHA", "SHA-")
                raise InputError(f"The {title} of {file} does not start with {start}. Try again.")
        checkpoint = read_checkpoint(file)

    def progress(done: int, total: int | None) -> None:
        nonlocal quarters
        if (reached := 4 * done // total if total else 0) > quarters:
            quarters = reached
            size = f" of {total / 1e6:.0f}" if total else ""
            logger.info("Downloading %s: %.0f%s MB", path.name, done / 1e6, size)

    logger.info("The weights of %s are kept in %s", url, path)
    download(url, path, progress, check)
    return checkpoint
