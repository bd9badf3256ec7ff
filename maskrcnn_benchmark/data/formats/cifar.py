"""Read CIFAR-10's batches, unpacked from its Python version or its binary version."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.format import ClassifierFormat, LabelledImages
from maskrcnn_benchmark.data.formats.parsing import children, read_text
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.pickles import load_pickle

_FILES = {"train": r"data_batch_\d+(\.bin)?", "test": r"test_batch(\.bin)?"}
_SHAPE, _RECORD = (3, 32, 32), 3073


def _files(folder: Path, split: str) -> list[Path]:
    return [path for path in children(folder) if re.fullmatch(_FILES[split], path.name)]


def read_cifar(folder: Path, split: str) -> LabelledImages:
    files = _files(folder, split)
    if not files:
        raise InputError(
            f"{folder} has none of CIFAR-10's {split} batches. Unpack its archive again."
        )
    binary = files[0].suffix == ".bin"
    path = folder / ("batches.meta.txt" if binary else "batches.meta")
    items, labels = list[Any](), list[int]()
    try:
        names = read_text(path).split() if binary else load_pickle(path)["label_names"]
        for path in files:
            pixels, own = _binary_batch(path) if binary else _pickled_batch(path)
            if len(own) != len(pixels) or not 0 <= min(own) <= max(own) < len(names):
                raise ValueError("its labels do not fit")
            items += list(pixels.reshape(len(own), *_SHAPE).transpose(0, 2, 3, 1).copy())
            labels += own
    except InputError:
        raise
    except (OSError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} cannot be read as part of CIFAR-10 ({error}). Unpack its archive again."
        ) from error
    return LabelledImages(items, np.array(labels), tuple(names))


def _binary_batch(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    records = np.fromfile(path, np.uint8).reshape(-1, _RECORD)
    return records[:, 1:], records[:, 0].tolist()


def _pickled_batch(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    batch = load_pickle(path)
    return np.asarray(batch["data"], np.uint8), [int(label) for label in batch["labels"]]


FORMAT = ClassifierFormat(
    "CIFAR-10's batches",
    recognises=lambda folder: bool(_files(folder, "train") or _files(folder, "test")),
    read=read_cifar,
    find=lambda folder: (folder, folder) if _files(folder, "train") else None,
)
