"""The part of apex's `amp` that training scripts used, over torch's own mixed precision."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.errors import InputError

__all__ = ["init", "initialize", "scale_loss"]

_LEVELS = ("O0", "O1", "O2", "O3")


class _Scaling:
    """Takes over an optimizer's `step`. Between a script's calls, gradients are never scaled."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.pending = optimizer, False
        self.scaler = torch.amp.GradScaler(optimizer.param_groups[0]["params"][0].device.type)
        plain = optimizer.step

        @functools.wraps(plain)
        def step(*args: Any, **kwargs: Any) -> Any:
            if not self.pending:
                return plain(*args, **kwargs)
            self.pending = False
            self.multiply(self.scaler.get_scale())
            result = self.scaler.step(optimizer, *args, **kwargs)
            self.scaler.update()
            return result

        optimizer.step, optimizer.amp_scaling = step, self

    def multiply(self, factor: float) -> None:
        groups = self.optimizer.param_groups
        if gradients := [p.grad for group in groups for p in group["params"] if p.grad is not None]:
            torch._foreach_mul_(gradients, factor)


def _each(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def initialize(
    models: nn.Module | list[nn.Module],
    optimizers: Optimizer | list[Optimizer] | None = None,
    enabled: bool = True,
    opt_level: str = "O1",
    **_: Any,
) -> Any:
    """Every level but O0 runs the models under float16 autocast, with a dynamic loss scale."""
    if opt_level not in _LEVELS:
        raise InputError(f"opt_level is one of {', '.join(_LEVELS)}, not {opt_level!r}.")
    if enabled and opt_level != "O0":
        for model in _each(models):
            device = next(model.parameters()).device.type
            model.forward = torch.autocast(device, torch.float16, cache_enabled=False)(
                model.forward
            )
        for optimizer in _each(optimizers):
            _Scaling(optimizer)
    return models if optimizers is None else (models, optimizers)


@contextmanager
def scale_loss(loss: Tensor, optimizers: Optimizer | list[Optimizer], **_: Any) -> Iterator[Tensor]:
    """Call `backward` on what this yields. Afterwards the gradients can be clipped or added to."""
    scalings = [each.amp_scaling for each in _each(optimizers) if hasattr(each, "amp_scaling")]
    if not scalings:
        yield loss
        return
    scale = min(scaling.scaler.get_scale() for scaling in scalings)
    for scaling in scalings:
        scaling.scaler.scale(loss.detach())  # A scaler sets itself up when it first scales.
        scaling.multiply(scale)
    yield loss.float() * scale
    for scaling in scalings:
        scaling.multiply(1 / scale)
        scaling.pending = True


def init(enabled: bool = True, **_: Any) -> None:
    """apex's older call, which test scripts make: float16 autocast on CUDA from here on."""
    if enabled:
        torch.set_autocast_cache_enabled(False)
        torch.set_autocast_enabled("cuda", True)
