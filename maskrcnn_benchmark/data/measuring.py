"""What a model must know of its training data: the intensity range, and the objects' scale."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self, TypeVar

import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.media.images import is_high_bit_depth, patches, read_values
from maskrcnn_benchmark.data.media.intensities import Range, range_of, span_of
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.threads import thread_map

Item = TypeVar("Item")

_HEADERS = 2_000
"""The most images of a data set whose bit depth is looked up."""
_LEAST_DECODED = 10
_MOST_DECODED = 100
_DECODED_PIXELS = 400e6
"""The pixels to decode in all, as far as the two limits on the number of images allow."""
_OBJECTS = 50
"""The most objects of an image whose values are measured."""
_OBJECT_SIDE = 512
"""The side to which a larger object is cut for that."""
_THREADS = 4


def _evenly_spaced(items: Sequence[Item], count: int) -> Sequence[Item]:
    """Up to `count` of the items, evenly spaced."""
    step = max(math.ceil(len(items) / count), 1)
    return items[::step]


def fit_intensities(datasets: Sequence[object]) -> Range:
    """Measure the intensity range on a sample of the images of over 8 bits, and return it.

    The data sets are set to use it. It is empty if they have no such images.
    """
    tabled = [dataset for dataset in datasets if isinstance(dataset, TableDataset)]
    images = [
        (dataset.table, row)
        for dataset in tabled
        for row in _evenly_spaced(dataset.rows.tolist(), _HEADERS)
        if _has_high_bit_depth(dataset.table, row)
    ]
    if not images:
        return ()
    pixels = np.mean([math.prod(table.size(row)) for table, row in images])
    count = int(np.clip(_DECODED_PIXELS / pixels, _LEAST_DECODED, _MOST_DECODED))
    spans = thread_map(lambda image: _value_span(*image), _evenly_spaced(images, count), _THREADS)
    known = [span for span in spans if span]
    limits = range_of(known) if known else ()
    for dataset in tabled:
        dataset.use_range(limits)
    return limits


def _has_high_bit_depth(table: AnnotationTable, row: int) -> bool:
    """Whether an image has over 8 bits a channel. An unreadable one has not."""
    try:
        return is_high_bit_depth(table.image_path(row))
    except InputError:  # Validation names it.
        return False


def _value_span(table: AnnotationTable, row: int) -> Range:
    """The span of values in an image's patches and objects. Empty if it is unreadable."""
    path = table.image_path(row)
    boxes = table.boxes[table.objects(row)]
    boxes = boxes.clip(0, [np.inf, np.inf, _OBJECT_SIDE, _OBJECT_SIDE]).astype(int)
    try:
        values = read_values(path, table.size(row), table.channels)
        chosen = _evenly_spaced(boxes.tolist(), _OBJECTS)
        objects = [values[y : y + h + 1, x : x + w + 1] for x, y, w, h in chosen]
        return span_of(patches(values), [part for part in objects if part.size])
    except InputError:
        return ()


@dataclass(frozen=True)
class TrainedScale:
    """How large the training images and their objects were, in the images' own pixels."""

    image: Sequence[int]
    """The width and height of the image of median area."""
    large_image: int
    """The area that nine images in ten stay within."""
    objects: int
    """The median count in an image that has any."""
    large_object: float
    """The long side that 19 objects in 20 stay within."""
    sizes: Sequence[Sequence[float]]
    """For each label from 1, the mean and deviation of log2 of its boxes' root areas."""
    largest_object: float = 0.0
    """The longest side of any object. Older models do not state it."""

    def largest_side(self) -> float:
        """The longest side of any training object, estimated from `sizes` if it was not stored."""
        by_class = (2 ** (mean + 3 * deviation) for mean, deviation in self.sizes)
        return self.largest_object or 1.5 * max(self.large_object, *by_class)

    @classmethod
    def of(cls, tables: Sequence[AnnotationTable], classes: int) -> Self | None:
        """Measure training tables that have this many classes. None if they have no objects."""
        usable = [~table.degenerate & ~table.crowd for table in tables]
        if not any(map(np.any, usable)):
            return None
        sides = np.vstack([table.boxes[kept, 2:] for table, kept in zip(tables, usable)]).clip(1)
        labels = np.concatenate([table.labels[kept] for table, kept in zip(tables, usable)])
        counts = np.concatenate([np.diff(table.object_starts) for table in tables])
        images = np.vstack([table.sizes for table in tables]).astype(np.int64)
        logs = np.log2(sides).mean(1)
        areas = images.prod(1)
        by_label = (logs[labels == label] for label in range(1, classes + 1))
        groups = [group if len(group) > 1 else logs for group in by_label]
        return cls(
            image=images[areas.argsort(kind="stable")[len(areas) // 2]].tolist(),
            large_image=int(np.quantile(areas, 0.9, method="higher")),
            objects=int(np.median(counts[counts > 0])),
            large_object=round(float(np.quantile(sides.max(1), 0.95)), 1),
            sizes=[
                [round(float(group.mean()), 3), round(float(group.std()), 3)] for group in groups
            ],
            largest_object=round(float(sides.max()), 1),
        )

    @classmethod
    def stored_in(cls, model: object) -> Self | None:
        """The training scale that a model got from its weights, if they state one."""
        stored = info_of(model).trained_scale
        return cls(**stored) if stored else None

    def plain(self) -> dict[str, object]:
        """The fields as a dictionary, in the form that weights store."""
        return asdict(self)
