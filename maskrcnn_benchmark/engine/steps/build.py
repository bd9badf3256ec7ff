"""Choose how the training step runs, and warm it up on batches of noise and random objects."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
import torchvision
from packaging.version import Version
from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import TrainingLoader
from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.interface import BaseTrainingLoader
from maskrcnn_benchmark.data.loading.order import Request
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import padded
from maskrcnn_benchmark.engine.loop import HOOKS
from maskrcnn_benchmark.engine.prefetch import DeviceBatch, on_device
from maskrcnn_benchmark.engine.steps import graphs
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.shapes import Frame, ShapeBuckets
from maskrcnn_benchmark.engine.steps.static import StaticStep
from maskrcnn_benchmark.layers.deformable import Deformable
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.layers.norm import SYNCHRONISED
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import Network
from maskrcnn_benchmark.modeling.detector.query_based import QueryBased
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

_SYNTHETIC_OBJECTS = 7  # COCO's mean
_SAMPLED_IMAGES = 4000
"""The images at the start of a run whose sizes choose the shape buckets."""
_MAX_OBJECT_SLOTS = 2048
"""The most objects in an image that buffers are made for in advance."""
_STEPS_A_MINUTE = 1200
"""About what a GPU does while fine-tuning. It turns a time budget into the length of a run."""
_STEPS_FOR_A_SHAPE = 2000
"""The steps in which one more shape saves, in padding, the seconds that preparing it costs."""
_STEPS_FOR_A_SEARCH = 5000
"""The steps in which cuDNN's search on one shape, of about 15 s, pays for itself."""
_DEFORMS_ON_STREAM = Version("0.29.1")
"""The first torchvision whose deformable convolution runs on the current stream."""
_TORCH_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_post_accumulate_grad_hooks",
)


def build_step(
    cfg: Config,
    model: nn.Module,
    optimizer: Optimizer,
    device: torch.device,
    loader: BaseTrainingLoader | None,
    has_callbacks: bool = False,
) -> Step:
    """The run's step: the user's own, a static one if it can be compiled or captured, or eager.

    If `loader` is None, the batches are taken to be of the kind that `is_own_loader` accepts.
    """
    if device.type == "cpu":
        keep_freed_pages()
    if cfg.SOLVER.STEP:
        return STEPS[cfg.SOLVER.STEP](cfg, model, optimizer, device)
    options = StepOptions.of(cfg, model, device)
    network = unwrap(model)
    if options.compile and isinstance(network, QueryBased):
        logger.info("The step is not compiled, since the model is a query-based detector")
        options = replace(options, compile=False)
    obstacle = ""  # Why the step is not captured.
    if not graphs.can_capture(device):
        obstacle = f"the device {device.type} has no graphs"
    elif not cfg.SOLVER.CUDA_GRAPHS:
        obstacle = "SOLVER.CUDA_GRAPHS is False"
    is_static = options.compile or not obstacle
    if is_static:
        cause = _static_obstacle(cfg, network, optimizer, device, loader, has_callbacks)
        if cause:
            logger.info("The step is neither compiled nor captured, since %s", cause)
            is_static = False
            obstacle = cause
    if not obstacle:
        obstacle = _operator_obstacle(model, device, options.dtype)
        if obstacle:
            logger.info("The step is not captured, since %s", obstacle)

    step: Step
    if is_static:
        buckets, examples = _fitted_buckets(cfg, loader, device)
        if isinstance(network, QueryBased):
            buckets = replace(buckets, is_tight=True)
        options = _with_cudnn_search(options, cfg, network, device, len(buckets.frames))
        step = StaticStep(
            model, optimizer, device, options, buckets, capture=not obstacle, examples=examples
        )
    else:
        if device.type == "cuda":
            _, frames = _first_batches(loader)
            shapes = len(set(frames)) or math.inf
            options = _with_cudnn_search(options, cfg, network, device, shapes)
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


def _with_cudnn_search(
    options: StepOptions, cfg: Config, model: nn.Module, device: torch.device, shapes: float
) -> StepOptions:
    """Turn on cuDNN's search if the run is long enough for batches of this many `shapes`."""
    if options.search is not None or not isinstance(model, Network):
        return options
    searches = model.convolution_shapes(shapes, device)
    if searches < math.inf and searches * _STEPS_FOR_A_SEARCH <= _expected_steps(cfg):
        return replace(options, search=True)
    return options


def buckets_from_config(cfg: Config) -> ShapeBuckets:
    """Shape buckets from the config's image sizes, for a run whose data may not be read yet."""
    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    if size := cfg.INPUT.CROP_SIZE or cfg.INPUT.FIXED_SIZE:
        return ShapeBuckets((padded(size[::-1], multiple),))
    short_sides = np.ravel(cfg.INPUT.MIN_SIZE_TRAIN).tolist()
    long_side = cfg.INPUT.MAX_SIZE_TRAIN + 1  # Rounding can pass the cap by a pixel.
    is_mixed = not cfg.DATALOADER.ASPECT_RATIO_GROUPING
    return ShapeBuckets.between(short_sides, long_side, cfg.SOLVER.GRAPH_SHAPES, multiple, is_mixed)


def _first_batches(loader: BaseTrainingLoader | None) -> tuple[list[list[Request]], list[Frame]]:
    """The requests for the run's first batches, alike on all ranks, and their padded sizes.

    Both are empty unless the batches come from annotation tables.
    """
    if not (isinstance(loader, TrainingLoader) and isinstance(loader.source, TableBatches)):
        return [], []
    count = _SAMPLED_IMAGES // loader.batch_size + 1
    batches = list(itertools.islice(loader.shares_of_all_ranks(), count))
    return batches, [loader.source.frame(batch) for batch in batches]


def _fitted_buckets(
    cfg: Config, loader: BaseTrainingLoader | None, device: torch.device
) -> tuple[ShapeBuckets, Callable[[], Iterable[DeviceBatch]]]:
    """Shape buckets for the loader, and a function that loads a batch of each, largest first."""
    batches, frames = _first_batches(loader)
    if not batches:
        return buckets_from_config(cfg), tuple
    assert isinstance(loader, TrainingLoader) and isinstance(loader.source, TableBatches)
    source = loader.source
    objects = max(dataset.table.most_objects() for dataset in source.datasets)
    if cfg.INPUT.TILE_SCALE:
        objects = 0  # A whole image's count says little about a tile's.
    elif source.paste_chance:
        objects *= 2
    shapes = int(np.clip(_expected_steps(cfg) / _STEPS_FOR_A_SHAPE, 1, cfg.SOLVER.GRAPH_SHAPES))
    buckets = ShapeBuckets.fitted(frames, shapes, min(objects, _MAX_OBJECT_SLOTS))
    examples = {buckets(*frame): batch for frame, batch in zip(frames, batches, strict=True)}
    requests = [examples[frame] for frame in sorted(examples, key=math.prod, reverse=True)]
    return buckets, lambda: on_device(source(requests), device)


def is_own_loader(loader: BaseTrainingLoader | None) -> bool:
    """Whether this package makes the loader's batches from files, so that their form is known."""
    return loader is not None and isinstance(loader.source, TableBatches | ClassBatches)


def _static_obstacle(
    cfg: Config,
    model: nn.Module,
    optimizer: Optimizer,
    device: torch.device,
    loader: BaseTrainingLoader | None,
    has_callbacks: bool,
) -> str:
    """Why the step can be neither compiled nor captured. Empty if it can.

    The model and the data are named first, since removing a hook would not help with them.
    """
    if obstacle := _shape_obstacle(model, device, loader):
        return obstacle
    if has_callbacks:
        return "your callbacks may change what a graph would freeze"
    return _hook_obstacle(cfg, model, optimizer)


def _hook_obstacle(cfg: Config, model: nn.Module, optimizer: Optimizer) -> str:
    """Which hook of the user's rules out a graph. Empty if none does.

    Such code would run only once, at capture, or change what a graph keeps as it was.
    """
    for name in cfg.SOLVER.HOOKS:
        if not getattr(HOOKS[name], "allows_graphs", False):
            return f"the hook {name!r} does not declare `allows_graphs = True`"
    for name, part in (*model.named_modules(), *model.named_parameters()):
        hooks = [hook for kind in _TORCH_HOOKS for hook in (getattr(part, kind, {}) or {}).values()]
        if not all(isinstance(model, QueryBased) and model.owns_hook(hook) for hook in hooks):
            return f"{name or 'the model'} has a hook of torch's"
    before = set(optimizer._optimizer_step_pre_hooks.values()) - {start_momentum_at_zero}
    if before or optimizer._optimizer_step_post_hooks:
        return "the optimizer has a hook"
    return ""


def _shape_obstacle(
    model: nn.Module, device: torch.device, loader: BaseTrainingLoader | None
) -> str:
    """Why the model or its data rules out a static step. Empty if neither does."""
    if loader is not None and not is_own_loader(loader):
        return "its batches come from your own code"
    if isinstance(model, QueryBased) and (obstacle := model.graph_obstacle()):
        return obstacle
    if not (isinstance(model, Network) and model.has_fixed_shapes(device)):
        return (
            "its shapes depend on the data. That is so with users' own components, "
            "with batch norm in RoI heads, and where MODEL.ROI_HEADS.PADDING drops the padding"
        )
    if comm.get_world_size() > 1 and any(isinstance(m, SYNCHRONISED) for m in model.modules()):
        return "SyncBN needs all ranks to run the same passes"
    return ""


def _operator_obstacle(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    """Which of the model's operators a CUDA graph cannot hold. Empty if it can hold all."""
    if operator_status(device, dtype) != "native":
        return "fallback operators wait for the device"
    kinds = Deformable, torchvision.ops.DeformConv2d
    is_deformable = any(isinstance(module, kinds) for module in model.modules())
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
        sizes = [frame[::-1] for frame in sorted(step.buckets.frames, key=math.prod, reverse=True)]
    count = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
    for size in sizes:
        images, targets = synthetic_batch(cfg, count, size)
        with tf32_products(step.device, step.options.dtype):
            step.warm_up(images.to(step.device), targets.to(step.device))


def synthetic_batch(
    cfg: Config, count: int, size: tuple[int, int]
) -> tuple[ImageBatch, Targets | torch.Tensor]:
    """A batch of `count` noise images of this (width, height), with random targets."""
    rng = np.random.default_rng(0)
    height, width = padded(size[::-1], cfg.DATALOADER.SIZE_DIVISIBILITY)
    shape = (count, height, width, InputFormat.of(cfg.INPUT).channels)
    pixels = torch.from_numpy(rng.integers(256, size=shape, dtype=np.uint8))
    sizes = [size[::-1]] * count
    images = ImageBatch(pixels, torch.tensor(sizes).float(), sizes, InputFormat.of(cfg.INPUT))
    if describe(cfg).classifies:
        return images, torch.from_numpy(rng.integers(cfg.MODEL.CLASSIFIER.NUM_CLASSES, size=count))
    objects = [_synthetic_objects(cfg, size, rng) for _ in range(count)]
    return images, Targets.collate(objects, Pixels(cfg.MODEL.BOX_CONVENTION))


def _synthetic_objects(cfg: Config, size: tuple[int, int], rng: np.random.Generator) -> Objects:
    """Random boxes for one image, with triangles as masks and centres as keypoints if needed."""
    corners = rng.uniform(0, 0.5, (_SYNTHETIC_OBJECTS, 2))
    extents = rng.uniform(0.1, 0.45, (_SYNTHETIC_OBJECTS, 2))
    boxes = np.hstack([corners, corners + extents]) * np.tile(size, 2)
    objects = Objects(size, boxes.astype(np.float32), np.ones(_SYNTHETIC_OBJECTS, np.int64))
    outputs = describe(cfg)
    if outputs.masks:
        numbers = np.arange(_SYNTHETIC_OBJECTS + 1, dtype=np.int32)
        spans = np.pad(np.stack([numbers[:-1], numbers[1:]], 1), ((0, 0), (0, 2)))
        triangles = objects.boxes[:, [0, 1, 2, 1, 2, 3]].reshape(-1, 2)
        objects.outlines = Outlines(spans, vertex_starts=3 * numbers, vertices=triangles)
    if outputs.keypoints:
        points = np.ones((_SYNTHETIC_OBJECTS, outputs.keypoints, 3), np.float32)
        points[..., :2] = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
        objects.keypoints = points
    return objects
