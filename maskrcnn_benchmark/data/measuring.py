"""What a model must know of its training data: its bands, their range, its objects' scale."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.media.bands import bands_in
from maskrcnn_benchmark.data.media.channels import Channels
from maskrcnn_benchmark.data.media.images import is_high_bit_depth, patches, read_values
from maskrcnn_benchmark.data.media.intensities import Range, Values, range_of, span_of
from maskrcnn_benchmark.data.media.page import MOST_ARRAY_CHANNELS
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
_IMAGES_FOR_BANDS = 24
"""The most images of a data set in which bands are counted and compared."""
_LEAST_SHARE = 0.01
"""The least that a band counts, beside the one in which objects show best."""


def _evenly_spaced(items: Sequence[Item], count: int) -> Sequence[Item]:
    """Up to `count` of the items, evenly spaced."""
    step = max(math.ceil(len(items) / count), 1)
    return items[::step]


def _sampled_rows(datasets: Sequence[TableDataset]) -> list[tuple[AnnotationTable, int]]:
    """A few images of each data set, each as its table and its row."""
    return [
        (dataset.table, row)
        for dataset in datasets
        for row in _evenly_spaced(dataset.rows.tolist(), _IMAGES_FOR_BANDS)
    ]


def find_bands(datasets: Sequence[TableDataset]) -> Channels:
    """The numbers of all bands that a sample of the images has. Grey and RGB images have none.

    There are none either if they are too many for a model, so that the user is asked to choose.
    """
    count = 0
    for table, row in _sampled_rows(datasets):
        with suppress(InputError):  # Validation names it.
            count = max(count, bands_in(table.image_path(row)))
    return tuple(range(1, count + 1)) if count <= MOST_ARRAY_CHANNELS else ()


def measure_shares(datasets: Sequence[TableDataset], channels: Channels) -> tuple[float, ...]:
    """How well the objects stand out in each of these channels, where the best one has 1."""
    images = _sampled_rows(datasets)
    contrasts = thread_map(lambda image: _contrasts(*image, channels), images, _THREADS)
    strengths = sum(map(np.square, contrasts), np.zeros(len(channels)))
    if not strengths.any():
        return ()
    return tuple((strengths / strengths.max()).clip(_LEAST_SHARE).round(2).tolist())


def _contrasts(table: AnnotationTable, row: int, channels: Channels) -> NDArray[np.float64]:
    """How much brighter an image's boxes are than their surroundings, from -1 to 1, [C].

    For one box, that is the correlation of the values in and around it with being inside it.
    """
    boxes = table.boxes[table.objects(row)].clip(0).astype(int)
    correlations = []
    with suppress(InputError):  # Validation names it.
        values = read_values(table.image_path(row), table.size(row), channels)
        for x, y, width, height in _evenly_spaced(boxes.tolist(), _OBJECTS):
            margin = max(min(width, height, _OBJECT_SIDE) // 4, 2)
            left = max(x - margin, 0)
            top = max(y - margin, 0)
            right = x + min(width + margin, _OBJECT_SIDE)
            bottom = y + min(height + margin, _OBJECT_SIDE)
            window = values[top:bottom, left:right]
            is_inside = np.zeros(window.shape[:2], bool)
            is_inside[y - top : y - top + height, x - left : x - left + width] = True
            if is_inside.any() and not is_inside.all():
                correlations.append(_correlations(window, is_inside))
    return np.mean(correlations, axis=0) if correlations else np.zeros(len(channels))


def _correlations(window: Values, is_inside: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The correlation of each channel with a mask, [C]. It is 0 if flat, or if data is missing."""
    with np.errstate(all="ignore"):
        values = window.astype(np.float64)
        gaps = values[is_inside].mean(0) - values[~is_inside].mean(0)
        correlations = gaps * is_inside.std() / values.std((0, 1))
    return np.nan_to_num(correlations, posinf=0, neginf=0)


def fit_intensities(datasets: Sequence[object]) -> Range:
    """Measure the intensity range on a sample of the images of over 8 bits, and return it.

    The data sets are set to use it. It is empty if they have no such images. Each chosen channel
    gets a range of its own, while the colours of a picture share one.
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
    spans = thread_map(lambda image: _value_spans(*image), _evenly_spaced(images, count), _THREADS)
    by_channel = [list(filter(None, own)) for own in zip(*filter(None, spans))]
    limits: Range = ()
    if any(by_channel):
        for known in by_channel:
            limits += range_of(known) if known else (0.0, 1.0)
    for dataset in tabled:
        dataset.use_range(limits)
    return limits


def _has_high_bit_depth(table: AnnotationTable, row: int) -> bool:
    """Whether an image has over 8 bits a channel. An unreadable one has not."""
    try:
        return is_high_bit_depth(table.image_path(row))
    except InputError:  # Validation names it.
        return False


def _value_spans(table: AnnotationTable, row: int) -> list[Range]:
    """The span of values in an image's patches and objects, for each chosen channel or for all.

    There are none if the image is unreadable.
    """
    path = table.image_path(row)
    boxes = table.boxes[table.objects(row)]
    boxes = boxes.clip(0, [np.inf, np.inf, _OBJECT_SIDE, _OBJECT_SIDE]).astype(int)
    try:
        values = read_values(path, table.size(row), table.channels)
        chosen = _evenly_spaced(boxes.tolist(), _OBJECTS)
        objects = [values[y : y + h + 1, x : x + w + 1] for x, y, w, h in chosen]
        whole = patches(values)
    except InputError:
        return []
    objects = [part for part in objects if part.size]
    groups = [slice(index, index + 1) for index in range(len(table.channels))] or [slice(None)]
    return [span_of(whole[..., own], [part[..., own] for part in objects]) for own in groups]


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
