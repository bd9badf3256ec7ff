"""Choose how the training step runs."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.step import Step, StepOptions


def build_step(
    cfg: Config, model: nn.Module, optimizer: Optimizer, device: torch.device, loader: Any
) -> Step:
    return Step(model, optimizer, device, StepOptions.of(cfg, device))
