"""From a path, and from the entries of DATASETS, to a classifier's data sets."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import DATASETS
from maskrcnn_benchmark.data.formats.class_folders import (
    LabelledImages,
    cifar_files,
    read_cifar,
    read_class_folders,
)
from maskrcnn_benchmark.data.formats.parsing import children
from maskrcnn_benchmark.data.media.images import check_image
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes

logger = logging.getLogger(__name__)

_CHECKED_FILES = 20_000


def data_settings(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """The DATASETS keys for a folder, or for the only folder in it, as unpacking leaves one."""
    root = Path(os.path.abspath(os.path.expanduser(path)))
    inner = [child for child in children(root) if child.is_dir()]
    for folder in [root, *inner * (len(inner) == 1)]:
        if cifar_files(folder, "train"):
            return {"DATASETS.TRAIN": [str(folder)], "DATASETS.TEST": [str(folder)]}
        splits = {split_named(child.name): child for child in children(folder) if child.is_dir()}
        if "train" in splits and (test := splits.get("val", splits.get("test"))):
            return {"DATASETS.TRAIN": [str(splits["train"])], "DATASETS.TEST": [str(test)]}
    raise InputError(
        f"{root} has neither train/<class>/ beside val/<class>/ or test/<class>/, nor CIFAR-10's "
        "batches. Unpack the data, and name its folder."
    )


def read_entry(cfg: Config, entry: str, is_train: bool) -> LabelledImages:
    """CIFAR-10's folder gives its training batches in TRAIN, and its test batch in TEST."""
    if entry in DATASETS:
        own: Any = DATASETS[entry](cfg, is_train, None)
        items = [(own, index) for index in range(len(own))]
        return LabelledImages(items, np.asarray(own.targets, np.int64), tuple(own.classes))
    folder = Path(entry).expanduser()
    if cifar_files(folder, "train") or cifar_files(folder, "test"):
        return read_cifar(folder, "train" if is_train else "test")
    return read_class_folders(folder)


def build_dataset(
    cfg: Config, entries: Sequence[str], is_train: bool, classes: Classes | None
) -> LabelledImages:
    """The entries as one data set, labelled by `classes` or else by the union of their own."""
    if not entries:
        raise InputError("DATASETS.TRAIN is empty. Name a folder of class folders there.")
    parts = [read_entry(cfg, entry, is_train) for entry in entries]
    names = (classes or Classes.union(part.classes for part in parts)).names
    for entry, part in zip(entries, parts, strict=True):
        logger.info("%s: %d images of %d classes", entry, len(part), len(part.names))
        if unknown := sorted(set(part.names) - set(names)):
            raise InputError(
                f"{entry} has the class {unknown[0]!r}, which the model was not trained on. "
                "Name the class folders alike in all splits."
            )
    if (given := cfg.MODEL.CLASSIFIER.NUM_CLASSES) < len(names):
        raise InputError(
            f"MODEL.CLASSIFIER.NUM_CLASSES is {given}, but the data has {len(names)} classes. "
            f"Set it to {len(names)}."
        )
    dataset = LabelledImages.joined(parts, names)
    if not cfg.DATALOADER.ON_DEVICE:  # Else they are all about to be decoded.
        for item in dataset.items[:: -(-len(dataset) // _CHECKED_FILES)]:
            if isinstance(item, str):
                check_image(item)
    return dataset
