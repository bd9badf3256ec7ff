"""Run a model over one rank's share of a data set."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from maskrcnn_benchmark.engine.faults import TESTING_MEMORY, explaining_memory
from maskrcnn_benchmark.engine.prefetch import on_device
from maskrcnn_benchmark.evaluation.detections import Detections, to_detections
from maskrcnn_benchmark.predicting.views import detect_in_views
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.devices import autocast
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.inference")

_ENCODERS = 4


@dataclass
class Share:
    """By index in the data set. Masks may still be being encoded."""

    predictions: dict[int, Any] = field(default_factory=dict)
    detections: dict[int, Future[Detections]] = field(default_factory=dict)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[Any]:
    """The bare model in evaluation mode. Afterwards each module has its own mode back."""
    modes = {module: module.training for module in model.modules()}
    searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with torch.no_grad():
            yield unwrap(model).eval()
    finally:
        torch.backends.cudnn.benchmark = searching  # Test shapes vary too much to search each.
        for module, training in modes.items():
            module.training = training


def detect(
    model: Any, loader: Any, name: str, masks: bool, device: torch.device, dtype: torch.dtype
) -> Share:
    """`model` is in evaluation mode, or is any function from a batch to its BoxLists."""
    logger.info("Start evaluation on %s dataset(%d images).", name, len(loader.dataset))
    if views := getattr(loader, "views", None):
        model = partial(detect_in_views, model, views)
    share, started = Share(), time.perf_counter()
    encoders = ThreadPoolExecutor(_ENCODERS if device.type == "cuda" else 1, "encoder")
    batches = ((images, None, indices) for images, _, indices in loader)
    for images, _, indices in progress(on_device(batches, device), f"Testing {name}", len(loader)):
        memory = explaining_memory(f"on {name}", loader, images, indices, TESTING_MEMORY)
        with memory, autocast(device, dtype):
            found: Sequence[BoxList] = model(images)
        for index, prediction in zip(map(int, indices), found, strict=True):
            info = loader.dataset.get_img_info(index)
            size = int(info["width"]), int(info["height"])
            prediction = share.predictions[index] = prediction.to("cpu")
            share.detections[index] = encoders.submit(to_detections, prediction, size, masks)
    encoders.shutdown(wait=False)
    seconds = time.perf_counter() - started
    each = seconds / max(len(share.predictions), 1)
    logger.info("Model inference time: %.1f s (%.4f s / img per device)", seconds, each)
    return share


def classify(model: Any, loader: Any, name: str, device: torch.device, dtype: torch.dtype) -> Share:
    logger.info("Start evaluation on %s dataset(%d images).", name, len(loader.dataset))
    share = Share()
    for images, _, indices in progress(loader, f"Testing {name}", len(loader)):
        memory = explaining_memory(f"on {name}", loader, images, indices, TESTING_MEMORY)
        with memory, autocast(device, dtype):
            logits = model(images)
        share.predictions.update(
            zip(indices, logits.topk(min(5, logits.shape[1])).indices.tolist())
        )
    return share


def summed_losses(
    model: Any, loader: Any, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, float], int]:
    """The training losses of a model that is `evaluating`, summed over images, and their number.

    Batch norms keep their stored statistics. Batches with classes that the model lacks are skipped.
    """
    for module in model.modules():
        module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
    sums: dict[str, float] = defaultdict(float)
    count, classes = 0, getattr(model, "class_count", None)
    for images, targets, _ in on_device(loader, device):
        if classes and Targets.of(targets).labels.max() > classes:
            continue
        with autocast(device, dtype):
            losses = model(images, targets)
        count += len(targets)
        for name, loss in losses.items():
            sums[name] += float(loss) * len(targets)
    return dict(sums), count
