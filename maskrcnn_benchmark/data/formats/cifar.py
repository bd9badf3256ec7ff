"""Read CIFAR-10's batches, unpacked from its Python version or its binary version."""

import pickle
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.format import ClassifierFormat, ImageItem, LabelledImages
from maskrcnn_benchmark.data.formats.parsing import children, read_text
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.pickles import load_pickle

_FILES = {"train": r"data_batch_\d+(\.bin)?", "test": r"test_batch(\.bin)?"}
_SHAPE = (3, 32, 32)
_RECORD_BYTES = 3073


def _batch_files(folder: Path, split: str) -> list[Path]:
    """The batch files of the split "train" or "test" in a folder."""
    return [path for path in children(folder) if re.fullmatch(_FILES[split], path.name)]


def read_cifar(folder: Path, split: str) -> LabelledImages:
    """Load all images of the split "train" or "test" into memory, with their labels."""
    files = _batch_files(folder, split)
    if not files:
        raise InputError(
            f"{folder} has none of CIFAR-10's {split} batches. Unpack its archive again."
        )
    binary = files[0].suffix == ".bin"
    path = folder / ("batches.meta.txt" if binary else "batches.meta")
    items: list[ImageItem] = []
    labels: list[int] = []
    try:
        names = read_text(path).split() if binary else load_pickle(path)["label_names"]
        for path in files:
            pixels, batch_labels = _binary_batch(path) if binary else _pickled_batch(path)
            if (
                len(batch_labels) != len(pixels)
                or min(batch_labels) < 0
                or max(batch_labels) >= len(names)
            ):
                raise ValueError("its labels do not fit")
            items += list(pixels.reshape(len(batch_labels), *_SHAPE).transpose(0, 2, 3, 1).copy())
            labels += batch_labels
    except InputError:
        raise
    except (OSError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} cannot be read as part of CIFAR-10 ({error}). Unpack its archive again."
        ) from error
    return LabelledImages(items, np.array(labels), tuple(names))


def _binary_batch(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    """Read a batch of the binary version: its pixels [N, 3072], and its N labels."""
    records = np.fromfile(path, np.uint8).reshape(-1, _RECORD_BYTES)
    return records[:, 1:], records[:, 0].tolist()


def _pickled_batch(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    """Read a batch of the Python version: its pixels [N, 3072], and its N labels."""
    batch = load_pickle(path)
    return np.asarray(batch["data"], np.uint8), [int(label) for label in batch["labels"]]


FORMAT = ClassifierFormat(
    "CIFAR-10's batches",
    recognises=lambda folder: bool(_batch_files(folder, "train") or _batch_files(folder, "test")),
    read=read_cifar,
    find=lambda folder: (folder, folder) if _batch_files(folder, "train") else None,
)
