"""What a model must know of its training data: the range of deep values, and the objects' scale."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.media.images import is_high_bit_depth, patches, read_values
from maskrcnn_benchmark.data.media.intensities import Range, range_of, span_of
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.threads import thread_map

_HEADERS, _DECODED, _OBJECTS, _THREADS = 2_000, 100, 50, 4
_DECODED_PIXELS, _LEAST_DECODED, _OBJECT_SIDE = 400e6, 10, 512


def _spaced(items: Sequence[Any], count: int) -> Sequence[Any]:
    return items[:: -(-len(items) // count) or 1]


def fit_intensities(datasets: Sequence[Any]) -> Range:
    """Give these data sets the range of a sample of their deep images. Empty if they have none."""
    tabled = [dataset for dataset in datasets if isinstance(dataset, TableDataset)]
    images = [(d.table, row) for d in tabled for row in _spaced(d.rows.tolist(), _HEADERS)]
    if not (images := [image for image in images if _is_deep(*image)]):
        return ()
    pixels = np.mean([math.prod(table.size(row)) for table, row in images])
    count = int(np.clip(_DECODED_PIXELS / pixels, _LEAST_DECODED, _DECODED))
    spans = thread_map(lambda image: _span(*image), _spaced(images, count), _THREADS)
    limits = range_of(known) if (known := [span for span in spans if span]) else ()
    for dataset in tabled:
        dataset.use_range(limits)
    return limits


def _is_deep(table: AnnotationTable, row: int) -> bool:
    try:
        return is_high_bit_depth(table.image_path(row))
    except InputError:  # Validation names it.
        return False


def _span(table: AnnotationTable, row: int) -> Range:
    path, boxes = table.image_path(row), table.boxes[table.objects(row)]
    boxes = boxes.clip(0, [np.inf, np.inf, _OBJECT_SIDE, _OBJECT_SIDE]).astype(int)
    try:
        values = read_values(path, table.size(row), table.channels)
        chosen = _spaced(boxes.tolist(), _OBJECTS)
        objects = [values[y : y + h + 1, x : x + w + 1] for x, y, w, h in chosen]
        return span_of(patches(values), [part for part in objects if part.size])
    except InputError:
        return ()


@dataclass(frozen=True)
class TrainedScale:
    """The training images and their objects, in the images' own pixels."""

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
        """`largest_object`, or else an estimate from the spread of the sizes."""
        by_class = (2 ** (mean + 3 * deviation) for mean, deviation in self.sizes)
        return self.largest_object or 1.5 * max(self.large_object, *by_class)

    @classmethod
    def of(cls, tables: Sequence[AnnotationTable], classes: int) -> Self | None:
        usable = [~table.degenerate & ~table.crowd for table in tables]
        if not any(map(np.any, usable)):
            return None
        sides = np.vstack([table.boxes[kept, 2:] for table, kept in zip(tables, usable)]).clip(1)
        labels = np.concatenate([table.labels[kept] for table, kept in zip(tables, usable)])
        counts = np.concatenate([np.diff(table.object_starts) for table in tables])
        images = np.vstack([table.sizes for table in tables]).astype(np.int64)
        logs, areas = np.log2(sides).mean(1), images.prod(1)
        by_label = (logs[labels == label] for label in range(1, classes + 1))
        groups = [group if len(group) > 1 else logs for group in by_label]
        return cls(
            images[areas.argsort(kind="stable")[len(areas) // 2]].tolist(),
            int(np.quantile(areas, 0.9, method="higher")),
            int(np.median(counts[counts > 0])),
            round(float(np.quantile(sides.max(1), 0.95)), 1),
            [[round(float(group.mean()), 3), round(float(group.std()), 3)] for group in groups],
            round(float(sides.max()), 1),
        )

    @classmethod
    def stored_in(cls, model: object) -> Self | None:
        stored = info_of(model).trained_scale
        return cls(**stored) if stored else None

    def plain(self) -> dict[str, Any]:
        return asdict(self)
