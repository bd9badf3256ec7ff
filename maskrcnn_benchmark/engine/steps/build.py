"""Choose how the training step runs, and warm it up on batches of noise and random objects."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torchvision
from packaging.version import Version
from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import padded
from maskrcnn_benchmark.engine.loop import HOOKS
from maskrcnn_benchmark.engine.prefetch import on_device
from maskrcnn_benchmark.engine.steps import graphs
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.shapes import Frame, Ladder
from maskrcnn_benchmark.engine.steps.static import StaticStep
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.layers.norm import SYNCHRONISED
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.solver.optimizers import start_momentum_at_zero
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.targets import Objects, Outlines, Targets
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import tf32_products
from maskrcnn_benchmark.utils.memory import keep_freed_pages
from maskrcnn_benchmark.utils.registry import Registry
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.trainer")

STEPS = Registry()
"""Users' steps. An entry is called with (cfg, model, optimizer, device), and gives a CustomStep."""

_OBJECTS = 7  # COCO's mean
_SAMPLED_IMAGES, _MOST_ROOM = 4000, 2048
_STEPS_A_MINUTE = 1200
"""About what a GPU does while fine-tuning. It turns a time budget into the length of a run."""
_STEPS_FOR_A_SHAPE = 2000
"""The steps in which one more shape saves, in padding, the seconds that preparing it costs."""
_STEPS_FOR_A_SEARCH = 5000
"""The steps in which cuDNN's search on one shape, of about 15 s, pays for itself."""
_DEFORMS_ON_STREAM = Version("0.29.1")
_TORCH_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    "_post_accumulate_grad_hooks",
)


def build_step(
    cfg: Config,
    model: nn.Module,
    optimizer: Optimizer,
    device: torch.device,
    loader: Any,
    has_callbacks: bool = False,
) -> Step:
    """Without a `loader`, the batches are taken to be those of `is_own_loader`."""
    if device.type == "cpu":
        keep_freed_pages()
    if cfg.SOLVER.STEP:
        return STEPS[cfg.SOLVER.STEP](cfg, model, optimizer, device)
    options = StepOptions.of(cfg, model, device)
    network = unwrap(model)
    if not graphs.can_capture(device):
        obstacle = f"the device {device.type} has no graphs"
    else:
        obstacle = "" if cfg.SOLVER.CUDA_GRAPHS else "SOLVER.CUDA_GRAPHS is False"
    is_static = options.compile or not obstacle
    if is_static and (
        cause := _eager_cause(cfg, network, optimizer, device, loader, has_callbacks)
    ):
        logger.info("The step is neither compiled nor captured, since %s", cause)
        is_static = False
        obstacle = cause
    if not obstacle and (obstacle := _unsafe_operators(model, device, options.dtype)):
        logger.info("The step is not captured, since %s", obstacle)

    step: Step
    if is_static:
        ladder, requests = _fitted_ladder(cfg, loader)

        def examples() -> Iterator[Any]:
            return on_device(loader.source(requests), device) if requests else iter(())

        options = _with_search(options, cfg, network, device, len(ladder.rungs))
        step = StaticStep(model, optimizer, device, options, ladder, not obstacle, examples)
    else:
        if device.type == "cuda":
            shapes = len(set(_first_batches(loader)[1])) or math.inf
            options = _with_search(options, cfg, network, device, shapes)
        step = Step(model, optimizer, device, options)
    step.obstacle = obstacle
    return step


def _expected_steps(cfg: Config) -> float:
    """The steps that the run will take, as far as is known before any is timed."""
    if cfg.MLPERF.LOG:
        return math.inf  # It prepares before its clock starts, so that any gain is worth it.
    if cfg.SOLVER.MAX_MINUTES:
        return min(cfg.SOLVER.MAX_ITER, _STEPS_A_MINUTE * cfg.SOLVER.MAX_MINUTES)
    return cfg.SOLVER.MAX_ITER


def _with_search(
    options: StepOptions, cfg: Config, model: nn.Module, device: torch.device, shapes: float
) -> StepOptions:
    """Turn on cuDNN's search if the run is long enough for batches of this many `shapes`."""
    if options.search is not None or not isinstance(model, Network):
        return options
    searches = model.convolution_shapes(shapes, device)
    if searches < math.inf and searches * _STEPS_FOR_A_SEARCH <= _expected_steps(cfg):
        return replace(options, search=True)
    return options


def ladder_of(cfg: Config) -> Ladder:
    """For a run whose data may not be looked at yet."""
    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    if size := cfg.INPUT.CROP_SIZE or cfg.INPUT.FIXED_SIZE:
        return Ladder((padded(size[::-1], multiple),))
    short_sides = np.ravel(cfg.INPUT.MIN_SIZE_TRAIN).tolist()
    long_side = cfg.INPUT.MAX_SIZE_TRAIN + 1  # Rounding can pass the cap by a pixel.
    is_mixed = not cfg.DATALOADER.ASPECT_RATIO_GROUPING
    return Ladder.between(short_sides, long_side, cfg.SOLVER.GRAPH_SHAPES, multiple, is_mixed)


def _first_batches(loader: Any) -> tuple[list[Any], list[Frame]]:
    """The requests for the run's first batches, alike on all ranks, and their padded sizes.

    Both are empty unless the batches come from annotation tables.
    """
    if not isinstance(getattr(loader, "source", None), TableBatches):
        return [], []
    count = _SAMPLED_IMAGES // loader.batch_size + 1
    batches = list(itertools.islice(loader.shares_of_all_ranks(), count))
    return batches, [loader.source.frame(batch) for batch in batches]


def _fitted_ladder(cfg: Config, loader: Any) -> tuple[Ladder, list[Any]]:
    """The shapes to pad to, and a request for one batch of each, largest first."""
    batches, frames = _first_batches(loader)
    if not batches:
        return ladder_of(cfg), []
    most = max(dataset.table.most_objects() for dataset in loader.source.datasets)
    most *= 0 if cfg.INPUT.TILE_SCALE else 2 if loader.source.paste_chance else 1
    shapes = int(np.clip(_expected_steps(cfg) / _STEPS_FOR_A_SHAPE, 1, cfg.SOLVER.GRAPH_SHAPES))
    ladder = Ladder.fitted(frames, shapes, min(most, _MOST_ROOM))
    examples = {ladder(*frame): batch for frame, batch in zip(frames, batches, strict=True)}
    return ladder, [examples[rung] for rung in sorted(examples, key=math.prod, reverse=True)]


def is_own_loader(loader: Any) -> bool:
    """Whether its batches are made here from files, and so have a known form."""
    return isinstance(getattr(loader, "source", None), TableBatches | ClassBatches)


def _eager_cause(
    cfg: Config,
    model: nn.Module,
    optimizer: Optimizer,
    device: torch.device,
    loader: Any,
    has_callbacks: bool,
) -> str:
    """Why the step can be neither compiled nor captured. Empty if it can.

    The model and the data are named first, since removing a hook would not help with them.
    """
    if obstacle := _obstacle(model, device, loader):
        return obstacle
    if has_callbacks:
        return "your callbacks may change what a graph would freeze"
    return _hooked(cfg, model, optimizer)


def _hooked(cfg: Config, model: nn.Module, optimizer: Optimizer) -> str:
    """The user's code that would run once at capture, or change what a graph keeps as it was."""
    for name in cfg.SOLVER.HOOKS:
        if not getattr(HOOKS[name], "allows_graphs", False):
            return f"the hook {name!r} does not declare `allows_graphs = True`"
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if any(getattr(part, kind, None) for kind in _TORCH_HOOKS):
            return f"{name or 'the model'} has a hook of torch's"
    before = set(optimizer._optimizer_step_pre_hooks.values()) - {start_momentum_at_zero}
    return "the optimizer has a hook" * bool(before or optimizer._optimizer_step_post_hooks)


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


def _unsafe_operators(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    if operator_status(device, dtype) != "native":
        return "fallback operators wait for the device"
    is_deformable = any(isinstance(m, torchvision.ops.DeformConv2d) for m in model.modules())
    if is_deformable and Version(torchvision.__version__) < _DEFORMS_ON_STREAM:
        return (
            f"torchvision before {_DEFORMS_ON_STREAM} leaves deformable convolutions out of a graph"
        )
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
        sizes = [rung[::-1] for rung in sorted(step.ladder.rungs, key=math.prod, reverse=True)]
    for size in sizes:
        images, targets = synthetic_batch(
            cfg, cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), size
        )
        with tf32_products(step.device, step.options.dtype):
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
