"""A classifier's batches: (images, labels, indices) on the model's device."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.loading.interface import Batch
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
    """The distribution of a classifier's crops: which part of an image fills the input."""

    size: tuple[int, int]
    """The input's width and height."""
    short_side: int
    """The short side to which an image is resized before its centre is cut out."""
    views: Augmentation
    """The source of the colour jitter and of the choice to antialias."""
    area: tuple[float, float] = (1.0, 1.0)
    """The range of a random crop's share of the image's area. (1, 1) means a centre crop."""
    ratio: tuple[float, float] = (1.0, 1.0)
    """The range of a random crop's width over its height."""

    def draw(self, source: tuple[int, int], rng: np.random.Generator) -> View:
        """Draw a random crop, or the centre, of an image whose (width, height) is `source`."""
        window = self._random_window(source, rng) if self.area != (1, 1) else None
        if window is None:
            scale = max(self.short_side / min(source), *np.divide(self.size, source))
            width, height = (max(round(side / scale), 1) for side in self.size)
            window = (source[0] - width) // 2, (source[1] - height) // 2, width, height
        colours = self.views.draw_colours(rng)
        return View(source, self.size, colours=colours, antialias=self.views.antialias, crop=window)

    def _random_window(
        self, source: tuple[int, int], rng: np.random.Generator
    ) -> tuple[int, int, int, int] | None:
        """Draw a crop as x, y, width and height. None if no attempt fits into the image."""
        for _ in range(_ATTEMPTS):
            area = math.prod(source) * rng.uniform(min(self.area), max(self.area))
            ratio = math.exp(rng.uniform(*np.log(sorted(self.ratio))))
            width = round(math.sqrt(area * ratio))
            height = round(math.sqrt(area / ratio))
            if 0 < width <= source[0] and 0 < height <= source[1]:
                x, y = rng.integers([source[0] - width + 1, source[1] - height + 1]).tolist()
                return x, y, width, height
        return None


@dataclass
class DecodingReader:
    """Reads batches of images as bytes [N, H, W, 3] on the device, decoding them each time."""

    dataset: LabelledImages
    crops: Crops
    workers: int
    device: torch.device

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Tensor, list[int]]]:
        """Decode batches in threads, and yield each one's pixels on the device with its indices."""
        for pixels, indices in in_threads(map(self._plan_batch, batches), self.workers):
            yield pixels.to(self.device, non_blocking=True), indices

    def _plan_batch(self, batch: list[Request]) -> Work:
        """Allocate a batch, and return a job for each image and the function that finishes it."""
        width, height = self.crops.size
        pin = self.device.type == "cuda"
        pixels = torch.empty(len(batch), height, width, 3, dtype=torch.uint8, pin_memory=pin)
        jobs = [
            partial(self._load_into, index, seed, out)
            for (index, seed), out in zip(batch, pixels.numpy())
        ]
        return jobs, lambda _: (pixels, [index for index, _ in batch])

    def _load_into(self, index: int, seed: tuple[int, ...], out: NDArray[np.uint8]) -> None:
        """Decode one image, and render the crop that `seed` draws into `out`."""
        image = self.dataset.image(index)
        view = self.crops.draw((image.shape[1], image.shape[0]), np.random.default_rng(seed))
        view.render(image, out)


class ResidentReader:
    """Reads batches like a `DecodingReader`, from images decoded once and kept on the device."""

    def __init__(self, source: DecodingReader) -> None:
        """Decode the whole data set into one tensor on the device, or refuse if it is too large."""
        count = len(source.dataset)
        width, height = source.crops.size
        needed = count * height * width * 3
        if needed > _MOST_RESIDENT_BYTES:
            raise InputError(
                f"{count:,} images of {width}x{height} take {needed / 2**30:.0f} GiB, over "
                f"the limit of {_MOST_RESIDENT_BYTES >> 30}. Set DATALOADER.ON_DEVICE False."
            )
        self.pixels = torch.empty(count, height, width, 3, dtype=torch.uint8, device=source.device)
        starts = range(0, count, _DECODED_AT_ONCE)
        chunks = (range(start, min(start + _DECODED_AT_ONCE, count)) for start in starts)
        for pixels, indices in source([(i, (i,)) for i in chunk] for chunk in chunks):
            self.pixels[indices[0] : indices[-1] + 1] = pixels

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[tuple[Tensor, list[int]]]:
        """Yield each batch's pixels, taken from those on the device, with its indices."""
        for batch in batches:
            indices = [index for index, _ in batch]
            rows = torch.tensor(indices).to(self.pixels.device, non_blocking=True)
            yield self.pixels.index_select(0, rows), indices


class ClassBatches:
    """Loads a classifier's batches, and in training shifts, flips and mixes them on the device."""

    def __init__(self, cfg: Config, dataset: LabelledImages, is_train: bool) -> None:
        """Set up the crops, the augmentation and the image reader that the config asks for."""
        self.options = cfg.INPUT
        self.is_train = is_train
        self.classes = cfg.MODEL.CLASSIFIER.NUM_CLASSES
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.labels = dataset.labels
        self.views = augmentation(cfg, is_train)
        _check_config(cfg)
        crops = Crops(cfg.INPUT.FIXED_SIZE, cfg.INPUT.MIN_SIZE_TEST, self.views)
        if is_train:
            crops = Crops(crops.size, 0, self.views, cfg.INPUT.CROP_AREA, cfg.INPUT.CROP_RATIO)
        decoded = DecodingReader(dataset, crops, cfg.DATALOADER.NUM_WORKERS, self.device)
        self.source = ResidentReader(decoded) if cfg.DATALOADER.ON_DEVICE else decoded
        self.steps = cfg.SOLVER.MAX_ITER
        """The run's length, a share of which CutMix waits for."""

    def __call__(self, batches: Iterable[list[Request]]) -> Iterator[Batch]:
        """Yield the images, class labels and indices of each batch, augmented if in training."""
        batches, copies = itertools.tee(batches)
        for (pixels, indices), requests in zip(self.source(batches), copies):
            _, seed = requests[0]
            labels = torch.from_numpy(self.labels[indices]).to(self.device, non_blocking=True)
            if self.is_train:
                pixels, labels = self._augmented(pixels, labels, seed)
            yield self._image_batch(pixels), labels, indices

    def sample(self, count: int) -> ImageBatch:
        """Load up to `count` images from all over the data set, neither shifted nor mixed."""
        indices = np.random.default_rng(0).permutation(len(self.labels))[:count].tolist()
        ((pixels, _),) = self.source([[(index, (index,)) for index in indices]])
        return self._image_batch(pixels)

    def _augmented(
        self, pixels: Tensor, labels: Tensor, seed: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Shift and flip a batch, and apply CutMix once the run is far enough along."""
        options = self.options
        rng = np.random.default_rng([*seed, _BATCH_STREAM])
        pixels = shift_and_flip(pixels, options.PAD_AND_CROP, self.views.flip_chances, rng)
        if options.CUTMIX_SIZE and Seed(*seed).step >= options.CUTMIX_START * self.steps:
            return cutmix(pixels, labels, options.CUTMIX_SIZE, self.classes, rng)
        return pixels, labels

    def _image_batch(self, pixels: Tensor) -> ImageBatch:
        """Wrap pixels [N, H, W, 3] as the model's input."""
        count, height, width, _ = pixels.shape
        sizes = torch.tensor([[height, width]] * count, dtype=torch.float32)
        on_device = sizes.to(self.device, non_blocking=True)
        return ImageBatch(
            pixels, on_device, [(height, width)] * count, InputFormat.of(self.options)
        )


def _check_config(cfg: Config) -> None:
    """Refuse input settings that a classifier's loader cannot follow."""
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
    for key, is_set in refused.items():
        if is_set:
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
    """Shift each image of [N, H, W, 3] at random by up to `padding` pixels, and flip it.

    The edges are reflected. `flip_chances` are horizontal and vertical. One gather does it all.
    """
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
    """Paste into each image a square of this `side` from the image before it in the batch.

    Returns the mixed pixels and the soft labels, [N, K]: each class's share of each image.
    """
    count, height, width, _ = pixels.shape
    inside = []
    for length in (height, width):
        offsets = np.arange(length) - rng.integers(length - side + 1, size=(count, 1))
        covered = torch.from_numpy((offsets >= 0) & (offsets < side))
        inside.append(covered.to(pixels.device, non_blocking=True))
    square = inside[0][:, :, None, None] & inside[1][:, None, :, None]
    one_hot = F.one_hot(labels, classes).float()
    shares = one_hot.lerp(one_hot.roll(1, 0), side * side / (height * width))
    return torch.where(square, pixels.roll(1, 0), pixels), shares
