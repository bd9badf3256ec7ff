"""Batches of noise and random objects, for warming up and timing without touching data."""

from typing import Any

import numpy as np
import torch

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import padded
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.structures.image_batch import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.objects import Objects, Outlines
from maskrcnn_benchmark.structures.pixels import Pixels
from maskrcnn_benchmark.structures.targets import Targets

_OBJECTS = 7  # COCO's mean


def synthetic_batch(cfg: Config, count: int, size: tuple[int, int]) -> tuple[ImageBatch, Any]:
    """`count` images of this (width, height), in the form that the loader gives them."""
    rng = np.random.default_rng(0)
    shape = count, *padded(size[::-1], cfg.DATALOADER.SIZE_DIVISIBILITY), len(cfg.INPUT.PIXEL_MEAN)
    pixels = torch.from_numpy(rng.integers(256, size=shape, dtype=np.uint8))
    sizes = [size[::-1]] * count
    images = ImageBatch(pixels, torch.tensor(sizes).float(), sizes, InputFormat.of(cfg.INPUT))
    if describe(cfg).classifies:
        return images, torch.from_numpy(rng.integers(cfg.MODEL.CLASSIFIER.NUM_CLASSES, size=count))
    objects = [_objects(cfg, size, rng) for _ in range(count)]
    return images, Targets.collate(objects, Pixels(cfg.MODEL.BOX_CONVENTION))


def _objects(cfg: Config, size: tuple[int, int], rng: np.random.Generator) -> Objects:
    corner = rng.uniform(0, 0.5, (_OBJECTS, 2))
    boxes = np.hstack([corner, corner + rng.uniform(0.1, 0.45, (_OBJECTS, 2))]) * np.tile(size, 2)
    objects = Objects(size, boxes.astype(np.float32), np.ones(_OBJECTS, np.int64))
    outputs = describe(cfg)
    if outputs.masks:
        numbers = np.arange(_OBJECTS + 1, dtype=np.int32)
        spans = np.pad(np.stack([numbers[:-1], numbers[1:]], 1), ((0, 0), (0, 2)))
        triangles = objects.boxes[:, [0, 1, 2, 1, 2, 3]].reshape(-1, 2)
        objects.outlines = Outlines(spans, vertex_starts=3 * numbers, vertices=triangles)
    if outputs.keypoints:
        points = np.ones((_OBJECTS, outputs.keypoints, 3), np.float32)
        points[..., :2] = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
        objects.keypoints = points
    return objects
