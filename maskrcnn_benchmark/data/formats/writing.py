"""What a format's writer is given: a data set image by image, and a folder to put it in."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.formats.parsing import folded
from maskrcnn_benchmark.data.media import tiff
from maskrcnn_benchmark.data.media.encoding import write_values
from maskrcnn_benchmark.data.media.images import read_all_channels, read_size
from maskrcnn_benchmark.data.outlines import Ring, as_polygons, trace
from maskrcnn_benchmark.data.rle import Window, polygon_lengths, window_of
from maskrcnn_benchmark.data.rotation import Point, corners_around
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes

_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\x85\u2028\u2029\ud800-\udfff\ufffe\uffff\\]|^\s|\s$")
"""What a file's name loses on its way through XML, JSON or a list of lines."""
_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
"""The image suffixes that other tools find. Ultralytics passes over the rest without a word."""
MOST_PNG_PIXELS = 89_000_000
"""The most pixels of a mask that is saved as a PNG. Pillow, which tools use, warns of more."""


@dataclass(frozen=True)
class Instance:
    """One object of a table."""

    table: AnnotationTable
    index: int
    row: int
    """The row of the object's image in the table."""

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the object's image."""
        return self.table.size(self.row)

    @property
    def label(self) -> int:
        return int(self.table.labels[self.index])

    @property
    def name(self) -> str:
        """The name of the object's class."""
        return self.table.classes.names[self.label - 1]

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """The object's box as continuous x1, y1, x2 and y2."""
        x, y, width, height = self.table.boxes[self.index].tolist()
        return x, y, x + width, y + height

    @property
    def is_crowd(self) -> bool:
        return bool(self.table.crowd[self.index])

    @property
    def score(self) -> float | None:
        """The confidence of a model's detection, to four decimals. None for any other object."""
        return None if self.table.scores is None else round(float(self.table.scores[self.index]), 4)

    @property
    def polygons(self) -> list[list[float]]:
        """The object's polygons, each as x, y, x, y, ... A box of any kind or an RLE has none."""
        return [] if self.table.is_rotated else self.table.polygons(self.index)

    @property
    def rotated_box(self) -> list[Point]:
        """The four corners of the object's rotated box, or of the smallest one around it."""
        return [(x, y) for x, y in corners_around(self.table, self.index, self.row).tolist()]

    @property
    def has_pixels(self) -> bool:
        """Whether the object's mask is an RLE, as opposed to polygons or no mask."""
        return len(self.table.run_lengths(self.index)) > 0

    @property
    def has_mask(self) -> bool:
        return self.has_pixels or bool(self.polygons)

    def window(self) -> Window:
        """The object's mask as pixels, cropped to its bounds, whether it is an RLE or polygons."""
        if self.has_pixels:
            return window_of(self.table.run_lengths(self.index).cumsum(), self.size[1])
        return window_of(polygon_lengths(self.polygons, self.size).cumsum(), self.size[1])

    @property
    def keypoints(self) -> NDArray[np.float64]:
        """The object's keypoints [K, 3], in its class's order. Visibility 0 means unlabelled."""
        return self.table.keypoints[self.index]


@dataclass(frozen=True)
class Item:
    """One image of a table."""

    table: AnnotationTable
    row: int
    name: str
    """A file name without folders. No other item has its stem, in any letter case."""

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def size(self) -> tuple[int, int]:
        """The image's width and height."""
        return self.table.size(self.row)

    @property
    def instances(self) -> list[Instance]:
        """The annotated objects of this image."""
        span = self.table.objects(self.row)
        return [Instance(self.table, index, self.row) for index in range(span.start, span.stop)]


class Destination:
    """An empty `folder`, and the `splits` to write there. Their tables all have these `classes`."""

    def __init__(
        self, folder: Path, tables: Mapping[str, Sequence[AnnotationTable]], classes: Classes
    ) -> None:
        """List each split's images as items to write, and note their keypoint names and scores."""
        self.folder = folder
        self.classes = classes
        self.losses = Counter[str]()
        self._stems: set[str] = set()
        self._vertices = Counter[tuple[AnnotationTable, int]]()
        self.splits = {
            split: [item for table in parts for item in self._items(table)]
            for split, parts in tables.items()
        }
        named = (table.keypoint_names for parts in tables.values() for table in parts)
        self.keypoint_names = max(named, key=len, default=())
        self.has_scores = any(t.scores is not None for parts in tables.values() for t in parts)

    def _items(self, table: AnnotationTable) -> Iterator[Item]:
        """Yield each image of a table, under a file name that no earlier image has."""
        for row, written in enumerate(table.file_names):
            path = PurePath(written)
            stem = _NOT_IN_NAMES.sub("_", path.stem.lstrip(".")) or "image"
            number = 1
            folder = path.parent.name.strip(".")
            if folded(stem) in self._stems and folder:
                stem = f"{_NOT_IN_NAMES.sub('_', folder)}_{stem}"
            base = stem
            while folded(stem) in self._stems:
                number += 1
                stem = f"{base}_{number}"
            self._stems.add(folded(stem))
            if stem != path.stem:
                self.lose(
                    "images were renamed, since their names were not distinct, or not plain text"
                )
            lossless = ".tif" if path.suffix.lower() in tiff.SUFFIXES else ".png"
            yield Item(table, row, stem + (_suffix_of_copy(table, row) or lossless))

    def lose(self, what: str, count: int = 1) -> None:
        """Count what the format cannot hold. `what` follows a number: "masks became boxes"."""
        self.losses[what] += count

    def as_rotated_box(self, instance: Instance) -> NDArray[np.float64]:
        """An object's corners [4, 2], for a format that holds nothing but rotated boxes."""
        if instance.has_mask:
            self.lose("masks became the smallest rotated boxes around them")
        if instance.keypoints[:, 2].any():
            self.lose("objects lost their keypoints")
        return np.array(instance.rotated_box)

    def lose_rotation(self, instance: Instance) -> None:
        """Count an object that is written with its upright box, if it has a rotated one."""
        if instance.table.is_rotated:
            self.lose("rotated boxes became the upright boxes around them")

    def outline(self, instance: Instance) -> list[Ring]:
        """Polygons that enclose exactly the pixels of an object's mask."""
        polygons = as_polygons(trace(instance.window()))
        self.count_polygons(instance, polygons)
        return polygons

    def count_polygons(self, instance: Instance, polygons: Sequence[Ring]) -> None:
        """Count the polygons that stand for a mask, and refuse more than a reader would take."""
        image = instance.table, instance.row
        self._vertices[image] += sum(map(len, polygons))
        perimeters = [np.abs(ring - np.roll(ring, 1, axis=0)).sum() for ring in polygons]
        is_too_long = max(perimeters, default=0) > limits.MAX_PERIMETER
        if is_too_long or self._vertices[image] > limits.MAX_VERTICES:
            raise InputError(
                f"The masks of {instance.table.image_path(instance.row)} are too intricate to be "
                f"written as polygons. An image may have {limits.MAX_VERTICES:,} vertices, and a "
                f"polygon may be {limits.MAX_PERIMETER:,} pixels around. Use --format coco."
            )

    def write(self, name: str, content: str | bytes) -> None:
        """Write a file at this path in the folder. Text is UTF-8."""
        self._new_path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    def write_xml(self, name: str, root: ElementTree.Element) -> None:
        """Write an indented XML file, without the declaration that Label Studio would refuse."""
        ElementTree.indent(root)
        text, count = _NOT_XML.subn("\ufffd", ElementTree.tostring(root, "unicode"))
        if count:
            self.lose("control characters in names, which XML cannot hold", count)
        self.write(name, f"{text}\n")

    def add_image(self, item: Item, folder: str) -> None:
        """Put the item's image, under its name, into this subfolder."""
        source = item.table.image_path(item.row)
        target = self._new_path(f"{folder}/{item.name}")
        if _suffix_of_copy(item.table, item.row):
            shutil.copyfile(source, target)
        else:
            write_values(target, read_all_channels(source, item.size))

    def _new_path(self, name: str) -> Path:
        """The path for a new file in the destination, whose folders are created."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _suffix_of_copy(table: AnnotationTable, row: int) -> str | None:
    """The suffix under which an image's file is copied, or None if it is to be saved anew.

    Other tools find images by their suffix, and apply an EXIF orientation that labels ignore.
    """
    path = table.image_path(row)
    suffix = ".jpg" if path.suffix.lower() == ".jfif" else path.suffix
    if suffix.lower() in tiff.SUFFIXES and suffix.lower() not in _COMMON_SUFFIXES:
        suffix = ".tif"
    if suffix.lower() in _COMMON_SUFFIXES and read_size(path) == table.size(row):
        return suffix
    return None
