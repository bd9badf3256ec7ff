"""What the module of a format provides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.classes import Classes


@dataclass(frozen=True)
class Format:
    """A format of annotations. A source is the file or folder that holds one data set."""

    name: str
    recognises: Callable[[Path], bool]
    """Whether a source is in this format."""
    read: Callable[[Path, str | None], AnnotationTable]
    """The table of a source, or of one split of a file that describes several."""
    suffixes: tuple[str, ...] = ()
    """A file that no format recognises goes to the first with its suffix, which names the fault."""
    find_files: Callable[[Path], list[Path]] = lambda top: []
    """The files in or near a folder that list images. Any such file wins over `find_folders`."""
    find_folders: Callable[[Path], list[Path]] = lambda top: []
    """The sources in or near a folder that have a label file for each image."""
    splits: Mapping[str, Callable[[Path], Iterable[str] | None]] = field(default_factory=dict)
    """By a file's suffix, a function that gives its splits, or None if it is read whole."""
    factory: Callable[[Path], tuple[str, dict[str, Any]]] | None = None
    """The name and arguments of the format's own class in `data.datasets`, if it has one."""


@dataclass(frozen=True)
class LabelledImages:
    """A classifier's data set, in which label `n` is the class `names[n]`."""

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
        """The parts as one data set, whose labels follow `names`."""
        label_of = {name: label for label, name in enumerate(names)}
        labels = [np.array([label_of[name] for name in part.names])[part.labels] for part in parts]
        items = [item for part in parts for item in part.items]
        return LabelledImages(items, np.concatenate(labels), tuple(names))


@dataclass(frozen=True)
class ClassifierFormat:
    """A format of images that have one class each."""

    name: str
    recognises: Callable[[Path], bool]
    read: Callable[[Path, str], LabelledImages]
    """The images of a folder. The split, "train" or "test", chooses where it holds both."""
    find: Callable[[Path], tuple[Path, Path] | None]
    """The training folder and the test folder in a folder, if it has them."""
