"""Batches of annotation tables. Threads decode straight into the batch, which is never copied."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.data.datasets import ConcatDataset, TableDataset
from maskrcnn_benchmark.data.loading.copy_paste import paste
from maskrcnn_benchmark.data.loading.fast_rendering import reduction_for, render
from maskrcnn_benchmark.data.loading.order import Request
from maskrcnn_benchmark.data.loading.views import Augmentation, View, padded
from maskrcnn_benchmark.data.media.images import JPEG_SUFFIXES, Reduced, open_reduced
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.targets import Objects, Targets
from maskrcnn_benchmark.utils.threads import Work, in_threads

_Shown = tuple[TableDataset, int, View]
"""A view of the image in a row of a data set's table."""


@dataclass
class TableBatches:
    datasets: Sequence[TableDataset]
    augmentation: Augmentation
    input_format: InputFormat
    size_divisible: int
    workers: int
    pin: bool
    paste_chance: float = 0.0
    cache_bytes: int = 0

    def __post_init__(self) -> None:
        self._joined = ConcatDataset(self.datasets)
        self._decoded: dict[tuple[Path, tuple[int, int], int], Reduced] = {}
        self._room, self._lock = self.cache_bytes, threading.Lock()

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Any, Any, Any]]:
        return in_threads(map(self._work, batches), self.workers)

    def _draw(self, index: int, views: Augmentation, rng: np.random.Generator) -> _Shown:
        which, position = self._joined.get_idxs(index)
        dataset = self.datasets[which]
        row = int(dataset.rows[position])
        span, boxes = dataset.table.objects(row), None
        if views.scale:
            boxes = dataset.table.boxes[span][dataset.trainable(span)]
        return dataset, row, views.draw(dataset.table.size(row), rng, boxes)

    def frame(self, batch: list[Request]) -> tuple[int, int]:
        """The height and width that this batch will have. No image is read."""
        drawn = (self._draw(i, self.augmentation, np.random.default_rng(seed)) for i, seed in batch)
        return self._frame([view.size[::-1] for *_, view in drawn])

    def _frame(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        return padded([max(sides) for sides in zip(*sizes)], self.size_divisible)

    def _work(self, batch: list[Request]) -> Work:
        rngs = [np.random.default_rng(seed) for _, seed in batch]
        items = [self._draw(index, self.augmentation, rng) for (index, _), rng in zip(batch, rngs)]
        sizes = [view.size[::-1] for *_, view in items]
        shape = self._frame(sizes)
        pixels = torch.empty(len(batch), *shape, 3, dtype=torch.uint8, pin_memory=self.pin)

        def finish(objects: list[Objects]) -> tuple[ImageBatch, Targets, tuple[int, ...]]:
            targets = Targets.collate(objects, self.datasets[0].pixels)
            if self.pin:
                targets = targets.map(torch.Tensor.pin_memory)
            images = ImageBatch(pixels, targets.sizes, sizes, self.input_format)
            return images, targets, tuple(index for index, _ in batch)

        return [partial(self._fill, *parts) for parts in zip(items, pixels.numpy(), rngs)], finish

    def _fill(self, item: _Shown, out: NDArray[np.uint8], rng: np.random.Generator) -> Objects:
        objects = self._load(*item, out)
        if rng.random() >= self.paste_chance:
            return objects
        fitting = replace(self.augmentation, crop_size=objects.size)
        dataset, row, view = self._draw(int(rng.integers(len(self._joined))), fitting, rng)
        picture = np.empty((*view.size[::-1], 3), np.uint8)
        pasted = self._load(dataset, row, view, picture)
        return paste(out, objects, picture, pasted, dataset.pixels, rng)

    def _load(self, dataset: TableDataset, row: int, view: View, out: NDArray[np.uint8]) -> Objects:
        table, span = dataset.table, dataset.table.objects(row)
        if self.augmentation.is_fast:
            render(view, self._image(table, row, reduction_for(view)), out)
        else:
            view.render(self._image(table, row, 1).pixels, out)
        chosen = span.start + np.flatnonzero(dataset.trainable(span))
        return view.objects(table, chosen, dataset.pixels)

    def _image(self, table: AnnotationTable, row: int, factor: int) -> Reduced:
        """The first images that fit stay decoded. In a random order, no others would hit more.

        Each reduction is kept apart, so that a view's pixels do not depend on what came before.
        """
        path, size = table.image_path(row), table.size(row)
        if path.suffix.lower() not in JPEG_SUFFIXES or table.channels:
            factor = 1
        if (image := self._decoded.get(key := (path, size, factor))) is not None:
            return image
        image = (factor > 1 and open_reduced(path, size, factor)) or Reduced(table.image(row))
        needed = getattr(image.pixels, "nbytes", 0)
        with self._lock:
            if self.cache_bytes and needed <= self._room and key not in self._decoded:
                self._decoded[key], self._room = image, self._room - needed
        return image
