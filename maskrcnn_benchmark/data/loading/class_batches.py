"""A classifier's batches: (images, labels, indices) on the model's device."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.loading.class_sources import Crops, Decoded, Resident
from maskrcnn_benchmark.data.loading.threads import Request, Seed
from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.image_batch import ImageBatch, InputFormat

_BATCH_STREAM = 1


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
