"""A classifier's data set, and the readers of class folders and of CIFAR-10's files."""

import pickle
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.parsing import (
    IMAGE_SUFFIXES,
    children,
    files_in,
    files_under,
    read_text,
)
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.pickles import load_pickle

_CIFAR_FILES = {"train": r"data_batch_\d+(\.bin)?", "test": r"test_batch(\.bin)?"}
_CIFAR_SHAPE, _CIFAR_RECORD = (3, 32, 32), 3073


@dataclass(frozen=True)
class LabelledImages:
    """Label `n` is `names[n]`."""

    items: list[Any]
    """Each is a path, an RGB array, or a user's data set with an index into it."""
    labels: NDArray[np.int64]
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.items)

    @property
    def classes(self) -> Classes:
        return Classes(self.names, tuple(range(len(self.names))))

    def image(self, index: int) -> NDArray[np.uint8]:
        item = self.items[index]
        if isinstance(item, tuple):
            return np.asarray(item[0][item[1]][0], np.uint8)
        return read_image(item) if isinstance(item, str) else item

    def get_img_info(self, index: int) -> dict[str, Any]:
        return {"file_name": self.items[index]} if isinstance(self.items[index], str) else {}

    @staticmethod
    def joined(parts: Sequence["LabelledImages"], names: Sequence[str]) -> "LabelledImages":
        """Relabelled by name."""
        label_of = {name: label for label, name in enumerate(names)}
        labels = [np.array([label_of[name] for name in part.names])[part.labels] for part in parts]
        items = [item for part in parts for item in part.items]
        return LabelledImages(items, np.concatenate(labels), tuple(names))


def read_class_folders(folder: Path) -> LabelledImages:
    """`folder/<class>/` holds each class's images, at any depth. Other files are passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Correct its entry in DATASETS.")
    if loose := files_in(folder, *IMAGE_SUFFIXES):
        raise InputError(
            f"{loose[0]} has no class. Move each image into a folder of its class's name."
        )
    found = {
        unicodedata.normalize("NFC", child.name): files
        for child in children(folder)
        if (files := [str(file) for file in files_under(child, IMAGE_SUFFIXES)])
    }
    if not found:
        raise InputError(f"{folder} has no images. Give it a folder of images for each class.")
    names = sorted(found)
    labels = np.repeat(np.arange(len(names)), [len(found[name]) for name in names])
    return LabelledImages([file for name in names for file in found[name]], labels, tuple(names))


def cifar_files(folder: Path, split: str) -> list[Path]:
    return [path for path in children(folder) if re.fullmatch(_CIFAR_FILES[split], path.name)]


def read_cifar(folder: Path, split: str) -> LabelledImages:
    """The Python version or the binary version, unpacked."""
    files = cifar_files(folder, split)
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
            items += list(pixels.reshape(len(own), *_CIFAR_SHAPE).transpose(0, 2, 3, 1).copy())
            labels += own
    except InputError:
        raise
    except (OSError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} cannot be read as part of CIFAR-10 ({error}). Unpack its archive again."
        ) from error
    return LabelledImages(items, np.array(labels), tuple(names))


def _binary_batch(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    records = np.fromfile(path, np.uint8).reshape(-1, _CIFAR_RECORD)
    return records[:, 1:], records[:, 0].tolist()


def _pickled_batch(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    batch = load_pickle(path)
    return np.asarray(batch["data"], np.uint8), [int(label) for label in batch["labels"]]
