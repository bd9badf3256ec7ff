"""A model with its solver, and what they take from the training data before the first step."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.catalog import check_class_count, classes_of
from maskrcnn_benchmark.modeling.backbone.speedy import Whitening
from maskrcnn_benchmark.utils.wrappers import unwrap

_WHITENING_PIXELS = 5_000_000


@dataclass
class Parts:
    """What a script, or `train`, has built before training starts."""

    cfg: Config
    model: nn.Module
    optimizer: Optimizer
    scheduler: Any
    checkpointer: Any
    device: torch.device
    arguments: dict[str, Any] = field(default_factory=dict)
    """`iteration`, and whatever else `checkpointer.load` returned."""


def fit_schedule(parts: Parts, loader: Any) -> None:
    """Turn the settings that count epochs into steps, now that the data's size is known."""
    options = parts.cfg.SOLVER
    options.MAX_ITER = len(loader)
    options.WARMUP_ITERS = (
        round(options.WARMUP_EPOCHS * loader.iters_per_epoch) or options.WARMUP_ITERS
    )
    parts.scheduler.replan(options.MAX_ITER, options.WARMUP_ITERS, options.STEPS)


def label_model(parts: Parts, loader: Any) -> None:
    """Tell the model, and so its checkpoints, what its labels mean."""
    if classes := classes_of([getattr(loader, "dataset", None)]):  # type: ignore[list-item]
        check_class_count(parts.cfg, classes)
        bare = unwrap(parts.model)
        if rows := getattr(parts.checkpointer, "class_rows", None):
            rows.carry_over(bare, classes.names)
            parts.checkpointer.class_rows = None
        bare.class_names, bare.class_ids = list(classes.names), list(classes.ids)


def fit_whitening(parts: Parts, loader: Any) -> None:
    """Where the model has such a layer, and no weights have filled it."""
    bare = unwrap(parts.model)
    for layer in bare.modules():
        if isinstance(layer, Whitening) and not layer.fitted and hasattr(loader.source, "sample"):
            count = _WHITENING_PIXELS // math.prod(parts.cfg.INPUT.FIXED_SIZE) + 1
            layer.fit(bare.input_adapter(loader.source.sample(count)))
