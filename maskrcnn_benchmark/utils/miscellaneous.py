"""The small files of a run folder."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from yacs.config import CfgNode

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.comm import is_main_process
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.run_files import LABELS

logger = logging.getLogger(__name__)


def mkdir(path: str | os.PathLike[str]) -> None:
    """Create a folder and its parents, unless it exists."""
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"Cannot make the folder {path}: {error.strerror}. Choose another OUTPUT_DIR."
        ) from error


def save_labels(dataset_list: Iterable[object], output_dir: str | os.PathLike[str]) -> None:
    """On rank 0, write the data sets' `categories` (id to name) to `labels.json`.

    Another kind of file of that name, such as a data set's annotations, is left as it is.
    """
    if not is_main_process():
        return
    names: dict[int, str] = {}
    for dataset in dataset_list:
        if hasattr(dataset, "categories"):
            names.update(dataset.categories)
        else:
            logger.warning("%s omits %s: it has no `categories`.", LABELS, type(dataset).__name__)
    path = Path(output_dir, LABELS)
    if names and path.exists() and not _is_list_of_classes(path):
        logger.warning("%s is a file of your own, so the classes are not written there.", path)
    elif names:
        with atomic_write(path, "w") as file:
            json.dump(names, file, indent=2)


def _is_list_of_classes(path: Path) -> bool:
    """Whether the file maps ids to names, as one that `save_labels` wrote does."""
    try:
        msgspec.json.decode(path.read_bytes(), type=dict[int, str])
    except (msgspec.DecodeError, UnicodeDecodeError, OSError):
        return False
    return True


def save_config(cfg: CfgNode, path: str | os.PathLike[str]) -> None:
    """On rank 0, write every key of a config as YAML."""
    if is_main_process():
        with atomic_write(path, "w") as file:
            file.write(cfg.dump(allow_unicode=True))
