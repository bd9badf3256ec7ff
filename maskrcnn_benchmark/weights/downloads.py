"""Weights from URLs, kept where the original and torch keep theirs."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import torch

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.downloads import download, fingerprint
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.weights.storage import Checkpoint, read_checkpoint

logger = logging.getLogger(__name__)


class _Digest(NamedTuple):
    """How a file's hash must start."""

    algorithm: str
    start: str


def read_url(url: str, apart: bool = False) -> Checkpoint:
    """Read the weights at a URL, which are downloaded once into the original's cache folder.

    Many URLs end in the same name, so a note beside the file tells its URL. With `apart`, a file
    of that name without a note is not trusted, unless its name holds a checksum.
    """
    home = Path(os.environ.get("TORCH_HOME") or "~/.torch")
    folder = Path(os.environ.get("TORCH_MODEL_ZOO") or home / "models").expanduser()
    name = _file_name(url)
    mark = fingerprint(url)
    in_detectron2_zoo = re.fullmatch(r"model_(?:final|\d+)_([0-9a-f]{6})\.pkl", name)
    digest = _Digest("md5", in_detectron2_zoo[1]) if in_detectron2_zoo else None
    note = folder / f".{name}.url"
    if (apart and not digest) or (note.is_file() and note.read_text("utf-8") != mark):
        return _download_and_read(url, folder / f"{mark}_{name}", digest)
    is_new = not (folder / name).exists()
    checkpoint = _download_and_read(url, folder / name, digest)
    if is_new:
        with atomic_write(note, "w") as file:
            file.write(mark)
    return checkpoint


def read_torch_hub_url(url: str) -> Checkpoint:
    """Read weights through torch's own cache. The file's name ends in the start of its SHA-256."""
    path = Path(torch.hub.get_dir(), "checkpoints", _file_name(url))
    return _download_and_read(url, path, _Digest("sha256", path.stem.rpartition("-")[2]))


def _file_name(url: str) -> str:
    """The name under which a URL's file is cached. Detectron's, which share one, get their path."""
    try:
        path = urlsplit(url).path
    except ValueError as error:
        raise InputError(f"{url} is not a valid URL: {error}. Check MODEL.WEIGHT.") from error
    name = os.path.basename(path)
    if not name.strip("."):
        raise InputError(f"{url} names no file. Give the address of the weights file itself.")
    return path.replace("/", "_") if name == "model_final.pkl" else name


def _download_and_read(url: str, path: Path, digest: _Digest | None) -> Checkpoint:
    """Read the weights at `path`, after downloading them there if need be, and check the hash."""
    checkpoint: Checkpoint = {}
    logged_quarters = -1

    def check_and_read(file: Path) -> None:
        """Check the file against the digest, if there is one, and read it as the checkpoint."""
        nonlocal checkpoint
        if digest:
            found = hashlib.new(digest.algorithm, file.read_bytes(), usedforsecurity=False)
            if not found.hexdigest().startswith(digest.start):
                title = digest.algorithm.upper().replace("SHA", "SHA-")
                raise InputError(
                    f"The {title} of {file} does not start with {digest.start}. Try again."
                )
        checkpoint = read_checkpoint(file)

    def log_progress(done: int, total: int | None) -> None:
        """Log the download's progress at each quarter."""
        nonlocal logged_quarters
        quarters = 4 * done // total if total else 0
        if quarters > logged_quarters:
            logged_quarters = quarters
            size = f" of {total / 1e6:.0f}" if total else ""
            logger.info("Downloading %s: %.0f%s MB", path.name, done / 1e6, size)

    logger.info("The weights of %s are kept in %s", url, path)
    download(url, path, log_progress, check_and_read)
    return checkpoint
