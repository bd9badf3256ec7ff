"""A classifier's batches: (images, labels, indices) on the model's device."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.loading.order import Request, Seed
from maskrcnn_benchmark.data.loading.views import Augmentation, View, augmentation
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.utils.threads import Work, in_threads

_BATCH_STREAM = 1
_ATTEMPTS = 10
_MOST_RESIDENT_BYTES = 8 * 2**30
_DECODED_AT_ONCE = 256


@dataclass(frozen=True)
class Crops:
    """Which part of an image fills the input, whose (width, height) is `size`."""

    size: tuple[int, int]
    short_side: int
    """The short side to which an image is resized before its centre is cut out."""
    look: Augmentation
    """The source of the colour jitter and of the choice to antialias."""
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
    """Gives requested images as bytes [N, H, W, 3] on the device, decoding them each time."""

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
    """Gives the same as `Decoded`, from images that are decoded once and kept on the device."""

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


class ClassBatches:
    def __init__(self, cfg: Config, dataset: LabelledImages, is_train: bool) -> None:
        self.options, self.is_train = cfg.INPUT, is_train
        self.classes, self.device = cfg.MODEL.CLASSIFIER.NUM_CLASSES, torch.device(cfg.MODEL.DEVICE)
        self.labels, self.look = dataset.labels, augmentation(cfg, is_train)
        _check(cfg)
        crops = Crops(cfg.INPUT.FIXED_SIZE, cfg.INPUT.MIN_SIZE_TEST, self.look)
        if is_train:
            crops = Crops(crops.size, 0, self.look, cfg.INPUT.CROP_AREA, cfg.INPUT.CROP_RATIO)
        decoded = Decoded(dataset, crops, cfg.DATALOADER.NUM_WORKERS, self.device)
        self.source = Resident(decoded) if cfg.DATALOADER.ON_DEVICE else decoded
        self.steps = cfg.SOLVER.MAX_ITER
        """The run's length, a share of which CutMix waits for."""

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Any, Any, Any]]:
        batches, copies = itertools.tee(batches)
        for (pixels, indices), ((_, seed), *_) in zip(self.source(batches), copies):
            labels = torch.from_numpy(self.labels[indices]).to(self.device, non_blocking=True)
            if self.is_train:
                pixels, labels = self._augmented(pixels, labels, seed)
            yield self._batch(pixels), labels, indices

    def sample(self, count: int) -> ImageBatch:
        """Up to `count` images from all over the data set, neither shifted nor mixed."""
        indices = np.random.default_rng(0).permutation(len(self.labels))[:count].tolist()
        ((pixels, _),) = self.source([[(index, (index,)) for index in indices]])
        return self._batch(pixels)

    def _augmented(
        self, pixels: Tensor, labels: Tensor, seed: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        options, rng = self.options, np.random.default_rng([*seed, _BATCH_STREAM])
        pixels = shift_and_flip(pixels, options.PAD_AND_CROP, self.look.flip_chances, rng)
        if options.CUTMIX_SIZE and Seed(*seed).step >= options.CUTMIX_START * self.steps:
            return cutmix(pixels, labels, options.CUTMIX_SIZE, self.classes, rng)
        return pixels, labels

    def _batch(self, pixels: Tensor) -> ImageBatch:
        count, height, width, _ = pixels.shape
        sizes = torch.tensor([[height, width]] * count, dtype=torch.float32)
        on_device = sizes.to(self.device, non_blocking=True)
        return ImageBatch(
            pixels, on_device, [(height, width)] * count, InputFormat.of(self.options)
        )


def _check(cfg: Config) -> None:
    options = cfg.INPUT
    if not options.FIXED_SIZE:
        raise InputError("A classifier needs INPUT.FIXED_SIZE. Give a width and a height.")
    if min(options.FIXED_SIZE) < options.CUTMIX_SIZE:
        raise InputError(
            f"INPUT.CUTMIX_SIZE is above INPUT.FIXED_SIZE {options.FIXED_SIZE}. Lower it."
        )
    refused = {
        "INPUT.TRANSFORMS": options.TRANSFORMS,
        "INPUT.COPY_PASTE_PROB_TRAIN": options.COPY_PASTE_PROB_TRAIN,
        "INPUT.SCALE_JITTER": options.SCALE_JITTER != (1, 1),
        "DATALOADER.REPEAT_THRESHOLD": cfg.DATALOADER.REPEAT_THRESHOLD,
        "DATASETS.HOLD_OUT": cfg.DATASETS.HOLD_OUT,
    }
    if key := next(filter(refused.get, refused), None):
        raise InputError(f"{key} is for detectors. Remove it from a classifier's config.")
    per_image = options.CROP_AREA != (1, 1) or any(augmentation(cfg, True).jitter)
    if per_image and cfg.DATALOADER.ON_DEVICE:
        raise InputError(
            "INPUT.CROP_AREA and colour jitter apply as an image is decoded, which "
            "DATALOADER.ON_DEVICE does only once. Set that False."
        )


def shift_and_flip(
    pixels: Tensor, padding: int, flip_chances: tuple[float, float], rng: np.random.Generator
) -> Tensor:
    """Reflect `padding` pixels at the edges of [N, H, W, 3], crop back and flip, in one gather."""
    count, height, width, channels = pixels.shape
    places = []
    for side, chance in zip((width, height), flip_chances, strict=True):
        padded = np.pad(np.arange(side), padding, "reflect")
        shown = padded[rng.integers(2 * padding + 1, size=(count, 1)) + np.arange(side)]
        shown = np.where(rng.random((count, 1)) < chance, shown[:, ::-1], shown)
        places.append(torch.from_numpy(shown).to(pixels.device, non_blocking=True))
    columns, rows = places
    rows = rows + height * torch.arange(count, device=pixels.device)[:, None]
    flat = (rows[:, :, None] * width + columns[:, None]).flatten()
    return pixels.reshape(-1, channels).index_select(0, flat).view_as(pixels)


def cutmix(
    pixels: Tensor, labels: Tensor, side: int, classes: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Each image takes a square from the one before it. Gives the classes' shares, [N, K]."""
    count, height, width, _ = pixels.shape
    inside = []
    for length in (height, width):
        offsets = np.arange(length) - rng.integers(length - side + 1, size=(count, 1))
        covered = torch.from_numpy((offsets >= 0) & (offsets < side))
        inside.append(covered.to(pixels.device, non_blocking=True))
    square = inside[0][:, :, None, None] & inside[1][:, None, :, None]
    own = F.one_hot(labels, classes).float()
    shares = own.lerp(own.roll(1, 0), side * side / (height * width))
    return torch.where(square, pixels.roll(1, 0), pixels), shares
