"""Requested images as bytes [N, H, W, 3] on the device: decoded each time, or only once."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.loading.threads import Request, Work, in_threads
from maskrcnn_benchmark.data.loading.views import Augmentation, View
from maskrcnn_benchmark.errors import InputError

_ATTEMPTS = 10
_MOST_RESIDENT_BYTES = 8 * 2**30
_DECODED_AT_ONCE = 256


@dataclass(frozen=True)
class Crops:
    """Which part of an image fills the input, whose (width, height) is `size`."""

    size: tuple[int, int]
    short_side: int
    """A central crop is cut after resizing to this."""
    look: Augmentation
    """For its colours and its antialiasing."""
    area: tuple[float, float] = (1.0, 1.0)
    ratio: tuple[float, float] = (1.0, 1.0)

    def draw(self, source: tuple[int, int], rng: np.random.Generator) -> View:
        window = self._random(source, rng) if self.area != (1, 1) else None
        if window is None:
            scale = max(self.short_side / min(source), *np.divide(self.size, source))
            width, height = (max(round(side / scale), 1) for side in self.size)
            window = (source[0] - width) // 2, (source[1] - height) // 2, width, height
        colours = self.look.draw_colours(rng)
        return View(source, self.size, colours=colours, antialias=self.look.antialias, crop=window)

    def _random(
        self, source: tuple[int, int], rng: np.random.Generator
    ) -> tuple[int, int, int, int] | None:
        for _ in range(_ATTEMPTS):
            area = math.prod(source) * rng.uniform(min(self.area), max(self.area))
            ratio = math.exp(rng.uniform(*np.log(sorted(self.ratio))))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= source[0] and 0 < height <= source[1]:
                x, y = rng.integers([source[0] - width + 1, source[1] - height + 1]).tolist()
                return x, y, width, height
        return None


@dataclass
class Decoded:
    dataset: LabelledImages
    crops: Crops
    workers: int
    device: torch.device

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Tensor, list[int]]]:
        for pixels, indices in in_threads(map(self._work, batches), self.workers):
            yield pixels.to(self.device, non_blocking=True), indices

    def _work(self, batch: list[Request]) -> Work:
        shape = len(batch), *self.crops.size[::-1], 3
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        jobs = [partial(self._fill, *request, out) for request, out in zip(batch, pixels.numpy())]
        return jobs, lambda _: (pixels, [index for index, _ in batch])

    def _fill(self, index: int, seed: tuple[int, ...], out: NDArray[np.uint8]) -> None:
        image = self.dataset.image(index)
        view = self.crops.draw((image.shape[1], image.shape[0]), np.random.default_rng(seed))
        view.render(image, out)


class Resident:
    def __init__(self, source: Decoded) -> None:
        count, size = len(source.dataset), source.crops.size
        if (needed := count * math.prod(size) * 3) > _MOST_RESIDENT_BYTES:
            raise InputError(
                f"{count:,} images of {size[0]}x{size[1]} take {needed / 2**30:.0f} GiB, over "
                f"the limit of {_MOST_RESIDENT_BYTES >> 30}. Set DATALOADER.ON_DEVICE False."
            )
        self.pixels = torch.empty(count, *size[::-1], 3, dtype=torch.uint8, device=source.device)
        starts = range(0, count, _DECODED_AT_ONCE)
        chunks = (range(start, min(start + _DECODED_AT_ONCE, count)) for start in starts)
        for pixels, indices in source([(i, (i,)) for i in chunk] for chunk in chunks):
            self.pixels[indices[0] : indices[-1] + 1] = pixels

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Tensor, list[int]]]:
        for batch in batches:
            indices = [index for index, _ in batch]
            rows = torch.tensor(indices).to(self.pixels.device, non_blocking=True)
            yield self.pixels.index_select(0, rows), indices
