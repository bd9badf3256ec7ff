"""Optimizers and learning-rate schedules."""

from maskrcnn_benchmark.solver.optimizers import make_optimizer
from maskrcnn_benchmark.solver.schedules import WarmupMultiStepLR, make_lr_scheduler

__all__ = ["WarmupMultiStepLR", "make_lr_scheduler", "make_optimizer"]
