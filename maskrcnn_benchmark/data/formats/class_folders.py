"""Read a classifier's images from a folder for each class."""

import unicodedata
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.formats.format import ClassifierFormat, LabelledImages
from maskrcnn_benchmark.data.formats.parsing import children, files_in, folders_in
from maskrcnn_benchmark.data.media.finding import walk
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.errors import InputError


def read_class_folders(folder: Path) -> LabelledImages:
    """Label the images at any depth in `folder/<class>/` with that class, ignoring other files."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Correct its entry in DATASETS.")
    if loose := files_in(folder, *IMAGE_SUFFIXES):
        raise InputError(
            f"{loose[0]} has no class. Move each image into a folder of its class's name."
        )
    found: dict[str, list[str]] = {}
    for child in children(folder):
        files = sorted(walk(child).paths(*IMAGE_SUFFIXES), key=Path)
        if files:
            found[unicodedata.normalize("NFC", child.name)] = files
    if not found:
        raise InputError(f"{folder} has no images. Give it a folder of images for each class.")
    names = sorted(found)
    labels = np.repeat(np.arange(len(names)), [len(found[name]) for name in names])
    return LabelledImages([file for name in names for file in found[name]], labels, tuple(names))


def _find_splits(folder: Path) -> tuple[Path, Path] | None:
    """A folder's `train` subfolder and its `val` or else `test` one, or None if it lacks either."""
    splits = {split_named(child.name): child for child in folders_in(folder)}
    test = splits.get("val", splits.get("test"))
    return (splits["train"], test) if "train" in splits and test else None


FORMAT = ClassifierFormat(
    "train/<class>/ beside val/<class>/ or test/<class>/",
    recognises=lambda folder: True,
    read=lambda folder, _: read_class_folders(folder),
    find=_find_splits,
)
