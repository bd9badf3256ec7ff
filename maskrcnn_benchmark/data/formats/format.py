"""What the module of a format provides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.formats.pairing import LabelFiles
from maskrcnn_benchmark.data.formats.writing import Destination
from maskrcnn_benchmark.data.media.channels import Channels
from maskrcnn_benchmark.data.media.finding import Tree
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.data.media.intensities import Range
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.classes import Classes

DatasetSpec = tuple[str, dict[str, object]]
"""The name of a class in `data.datasets`, and the arguments to build it with."""


class ImageDataset(Protocol):
    """A user's data set for a classifier. Each sample is an image, followed by its label."""

    def __getitem__(self, index: int, /) -> Sequence[object]: ...


ImageItem = str | NDArray[np.uint8] | tuple[ImageDataset, int]
"""A classifier's image: a path, an RGB array, or a user's data set with an index into it."""


@dataclass(frozen=True, eq=False)
class Format:
    """A format of annotations. A source is the file or folder that holds one data set."""

    name: str
    read: Callable[[Path, str | None], AnnotationTable]
    """The table of a source, or of one split of it. Its `accounts` name the files it claims."""
    recognises: Callable[[Path], bool] = lambda source: False
    """Whether a file, or a folder that is not read by its `label_files`, is in this format."""
    suffixes: tuple[str, ...] = ()
    """The suffixes of such files. One that no format recognises goes to the first with its own."""
    label_files: LabelFiles | None = None
    """How to recognise its files, if it has one for each image. A folder of those is a source."""
    find_folders: Callable[[Tree], Iterable[Path]] = lambda tree: ()
    """Finds the further folders in a tree that are sources."""
    is_last_resort: bool = False
    """Whether its label files are often drawn from other labels, which are then read instead."""
    splits: Callable[[Path], Iterable[str] | None] = lambda file: None
    """The splits of a file that describes several, or None if it is read whole."""
    why_skipped: Callable[[Path], str] = lambda file: ""
    """Why a search skips a file of this format. It is empty for a file that is to be read."""
    factory: Callable[[Path, str | None], DatasetSpec] | None = None
    """The name and arguments of the format's own class in `data.datasets`, if it has one."""
    writers: Mapping[str, Callable[[Destination], None]] = field(default_factory=dict)
    """By its name in `--format`, a function that fills a destination, and says what is lost."""


@dataclass(frozen=True)
class LabelledImages:
    """A classifier's data set, in which label `n` is the class `names[n]`."""

    items: Sequence[ImageItem]
    labels: NDArray[np.int64]
    names: tuple[str, ...]
    intensity_range: Range = ()
    channels: Channels = ()

    def __len__(self) -> int:
        """The number of images."""
        return len(self.items)

    @property
    def classes(self) -> Classes:
        """The class names, with ids that count from 0."""
        return Classes(self.names, tuple(range(len(self.names))))

    def image(self, index: int) -> NDArray[np.uint8]:
        """Load the image at `index` as RGB, [H, W, 3]."""
        item = self.items[index]
        if isinstance(item, tuple):
            dataset, position = item
            return np.asarray(dataset[position][0], np.uint8)
        if isinstance(item, str):
            return read_image(item, None, self.intensity_range, self.channels)
        return item

    def get_img_info(self, index: int) -> dict[str, str]:
        """The image's `file_name`, or an empty dictionary for an image that has no file."""
        item = self.items[index]
        return {"file_name": item} if isinstance(item, str) else {}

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
