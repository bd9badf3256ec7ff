"""Batches of annotation tables. Threads decode straight into the batch, which is never copied."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import ConcatDataset, TableDataset
from maskrcnn_benchmark.data.loading.copy_paste import paste
from maskrcnn_benchmark.data.loading.fast_rendering import reduction_for, render
from maskrcnn_benchmark.data.loading.labelled import labelled_in
from maskrcnn_benchmark.data.loading.order import Request
from maskrcnn_benchmark.data.loading.turning import Turn
from maskrcnn_benchmark.data.loading.views import Augmentation, View, padded
from maskrcnn_benchmark.data.media.channels import raster_channels
from maskrcnn_benchmark.data.media.images import JPEG_SUFFIXES, Reduced, open_reduced
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.targets import Objects, Targets
from maskrcnn_benchmark.utils.threads import Work, in_threads

TableBatch = tuple[ImageBatch, Targets, tuple[int, ...]]
"""Raw images, their targets, and their indices in the data set."""


class _Item(NamedTuple):
    """A view of the image in a row of a data set's table."""

    dataset: TableDataset
    row: int
    view: View


@dataclass
class TableBatches:
    """Loads batches straight from annotation tables, on threads.

    The data sets' `__getitem__` and `transforms` are never called: `augmentation` does their work.
    """

    datasets: Sequence[TableDataset]
    augmentation: Augmentation
    input_format: InputFormat
    size_divisible: int
    workers: int
    pin: bool
    """Whether batches are made in pinned memory, for a quick upload to a GPU."""
    paste_chance: float = 0.0
    """The probability that an image gets another's objects by copy-paste."""
    cache_bytes: int = 0
    """The memory in which decoded images may be kept."""

    def __post_init__(self) -> None:
        """Join the data sets, and start an empty cache of decoded images."""
        self._joined = ConcatDataset(self.datasets)
        self._decoded: dict[tuple[Path, tuple[int, int], int], Reduced] = {}
        self._free_cache_bytes = self.cache_bytes
        self._lock = threading.Lock()

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[TableBatch]:
        """Load the requested batches in threads, and yield them in order."""
        return in_threads(map(self._plan_batch, batches), self.workers)

    def _draw_item(self, index: int, views: Augmentation, rng: np.random.Generator) -> _Item:
        """Find the image with this index among the data sets, and draw a view of it."""
        which, position = self._joined.get_idxs(index)
        dataset = self.datasets[which]
        row = int(dataset.rows[position])
        boxes = None
        if views.at_objects:
            span = dataset.table.objects(row)
            boxes = dataset.table.boxes[span][dataset.trainable(span)]
        return _Item(dataset, row, views.draw(dataset.table.size(row), rng, boxes))

    def frame(self, batch: list[Request]) -> tuple[int, int]:
        """The height and width that this batch will have. No image is read."""
        drawn = (
            self._draw_item(i, self.augmentation, np.random.default_rng(seed)) for i, seed in batch
        )
        return self._padded_shape([item.view.shape for item in drawn])

    def _padded_shape(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """The (height, width) of a batch whose images have these heights and widths."""
        return padded([max(sides) for sides in zip(*sizes)], self.size_divisible)

    def _plan_batch(self, batch: list[Request]) -> Work:
        """Allocate a batch, and return a job for each image and the function that collates them."""
        rngs = [np.random.default_rng(seed) for _, seed in batch]
        items = [
            self._draw_item(index, self.augmentation, rng) for (index, _), rng in zip(batch, rngs)
        ]
        sizes = [item.view.shape for item in items]
        shape = self._padded_shape(sizes)
        channels = raster_channels(self.datasets[0].table.channels)
        pixels = torch.empty(len(batch), *shape, channels, dtype=torch.uint8, pin_memory=self.pin)

        def finish(objects: list[Objects]) -> TableBatch:
            """Collate the objects of the batch's images, once all are rendered."""
            indices = tuple(index for index, _ in batch)
            targets = Targets.collate(objects, self.datasets[0].pixels)
            targets.labelled = labelled_in(self._joined, indices)
            if self.pin:
                targets = targets.map(torch.Tensor.pin_memory)
            images = ImageBatch(pixels, targets.sizes, sizes, self.input_format)
            return images, targets, indices

        jobs = [
            partial(self._load_and_paste, item, out, rng)
            for item, out, rng in zip(items, pixels.numpy(), rngs)
        ]
        return jobs, finish

    def _load_and_paste(
        self, item: _Item, out: NDArray[np.uint8], rng: np.random.Generator
    ) -> Objects:
        """Render an item into `out`, by chance with another's objects, and return its objects."""
        objects = self._load(item, out)
        if rng.random() >= self.paste_chance:
            return objects
        fitting = replace(self.augmentation, crop_size=objects.size)
        donor = self._draw_item(int(rng.integers(len(self._joined))), fitting, rng)
        are_rotated = item.dataset.table.is_rotated
        if donor.dataset.table.is_rotated != are_rotated:
            return objects
        donor_image = np.empty((*donor.view.shape, out.shape[2]), np.uint8)
        donor_objects = self._load(donor, donor_image)
        pixels = donor.dataset.pixels
        return paste(out, objects, donor_image, donor_objects, pixels, rng, are_rotated)

    def _load(self, item: _Item, out: NDArray[np.uint8]) -> Objects:
        """Render an item into `out`, and return the objects that its view shows."""
        dataset, row, view = item
        table = dataset.table
        if view.degrees:
            turn = Turn.of(view)
            wider = np.empty((*turn.wider.shape, out.shape[2]), np.uint8)
            objects = self._load(_Item(dataset, row, turn.wider), wider)
            turn.render(wider, out)
            return turn.objects(objects, dataset.pixels, table.is_rotated)
        span = table.objects(row)
        if self.augmentation.is_fast:
            render(view, self._cached_image(table, row, reduction_for(view)), out)
        else:
            view.render(self._cached_image(table, row, 1).pixels, out)
        chosen = span.start + np.flatnonzero(dataset.trainable(span))
        return view.objects(table, chosen, dataset.pixels)

    def _cached_image(self, table: AnnotationTable, row: int, factor: int) -> Reduced:
        """Decode an image, shrunk by `factor` if it is a JPEG, or take it from the cache.

        The first images that fit stay in the cache: in a random order, no other choice would hit
        more often. Each reduction is kept apart, so that a view's pixels do not depend on what came
        before.
        """
        path = table.image_path(row)
        size = table.size(row)
        if path.suffix.lower() not in JPEG_SUFFIXES or table.channels:
            factor = 1
        key = path, size, factor
        image = self._decoded.get(key)
        if image is not None:
            return image
        if factor > 1:
            image = open_reduced(path, size, factor)
        if image is None:
            image = Reduced(table.image(row))
        needed = getattr(image.pixels, "nbytes", 0)
        with self._lock:
            if self.cache_bytes and needed <= self._free_cache_bytes and key not in self._decoded:
                self._decoded[key] = image
                self._free_cache_bytes -= needed
        return image
