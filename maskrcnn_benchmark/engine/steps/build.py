"""Choose how the training step runs, and warm it up on batches of noise and random objects."""

import itertools
import logging
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import padded
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.static import Ladder, StaticStep
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.layers.norm import SYNCHRONISED
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.targets import Objects, Outlines, Targets
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.memory import keep_freed_pages
from maskrcnn_benchmark.utils.registry import Registry
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.trainer")

STEPS = Registry()
"""Users' steps. An entry is called with (cfg, model, optimizer, device), and gives a CustomStep."""

_OBJECTS = 7  # COCO's mean


def build_step(
    cfg: Config, model: nn.Module, optimizer: Optimizer, device: torch.device, loader: Any
) -> Step:
    """Without a `loader`, the batches are taken to be those of `is_own_loader`."""
    options = StepOptions.of(cfg, device)
    capture = cfg.SOLVER.CUDA_GRAPHS and device.type == "cuda"
    if device.type == "cpu":
        keep_freed_pages()
    if cfg.SOLVER.STEP:
        return STEPS[cfg.SOLVER.STEP](cfg, model, optimizer, device)
    if not (capture or options.compile):
        return Step(model, optimizer, device, options)
    if obstacle := _obstacle(unwrap(model), device, loader):
        logger.info("The step is neither compiled nor captured, since %s", obstacle)
        return Step(model, optimizer, device, options)
    if capture and operator_status(device) != "native":
        logger.info("The step is not captured, since fallback operators wait for the device")
        capture = False
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    return StaticStep(model, optimizer, device, options, ladder_of(cfg), capture)


def ladder_of(cfg: Config) -> Ladder:
    if size := cfg.INPUT.CROP_SIZE or cfg.INPUT.FIXED_SIZE:
        return Ladder(tuple(sorted(padded(size, cfg.DATALOADER.SIZE_DIVISIBILITY))))
    short_sides = np.ravel(cfg.INPUT.MIN_SIZE_TRAIN).tolist()
    long_side = cfg.INPUT.MAX_SIZE_TRAIN + 1  # Rounding can pass the cap by a pixel.
    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    return Ladder.between(short_sides, long_side, cfg.SOLVER.GRAPH_SHAPES, multiple)


def is_own_loader(loader: Any) -> bool:
    """Whether its batches are made here from files, and so have a known form."""
    return isinstance(getattr(loader, "source", None), TableBatches | ClassBatches)


def _obstacle(model: Any, device: torch.device, loader: Any) -> str:
    if loader is not None and not is_own_loader(loader):
        return "its batches come from your own code"
    if not (isinstance(model, Network) and model.has_fixed_shapes(device)):
        return (
            "its shapes depend on the data. That is so with Hub detectors, users' own components, "
            "batch norm in RoI heads, and where MODEL.ROI_HEADS.PADDING drops the padding"
        )
    if comm.get_world_size() > 1 and any(isinstance(m, SYNCHRONISED) for m in model.modules()):
        return "SyncBN needs all ranks to run the same passes"
    return ""


def largest_size(cfg: Config) -> tuple[int, int]:
    """The (width, height) of the largest wide training image."""
    if size := cfg.INPUT.CROP_SIZE or cfg.INPUT.FIXED_SIZE:
        return tuple(size)
    long_side = cfg.INPUT.MAX_SIZE_TRAIN
    return long_side, min(int(np.max(cfg.INPUT.MIN_SIZE_TRAIN)), long_side)


def warm_up(cfg: Config, step: Step) -> None:
    """Pay the step's one-off costs on synthetic batches: for a static step, those of each shape."""
    sizes = [largest_size(cfg)]
    if isinstance(step, StaticStep) and not cfg.INPUT.FIXED_SIZE:
        rungs = step.ladder.rungs
        short = step.ladder(sizes[0][1])
        pairs = itertools.product(reversed(rungs), repeat=2)
        mixed = not cfg.DATALOADER.ASPECT_RATIO_GROUPING
        sizes = [(width, height) for width, height in pairs if mixed or min(width, height) <= short]
    for size in sizes:
        images, targets = synthetic_batch(
            cfg, cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), size
        )
        step.warm_up(images.to(step.device), targets.to(step.device))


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
