"""The part of apex's `amp` that training scripts used, over torch's own mixed precision."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.errors import InputError

__all__ = ["init", "initialize", "scale_loss"]

_LEVELS = ("O0", "O1", "O2", "O3")

T = TypeVar("T")
Models = nn.Module | list[nn.Module]
Optimizers = Optimizer | list[Optimizer]


class _Scaling:
    """Dynamic loss scaling for one optimizer, whose `step` it takes over.

    Between a script's calls, gradients are never scaled.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        """Create a loss scaler, and make the optimizer's `step` go through it."""
        self.optimizer = optimizer
        self.pending = False
        """Whether the gradients come from a scaled loss, and no step has used them yet."""
        self.scaler = torch.amp.GradScaler(optimizer.param_groups[0]["params"][0].device.type)
        plain_step: Callable[..., object] = optimizer.step

        @functools.wraps(plain_step)
        def step(*args: object, **kwargs: object) -> object:
            """The optimizer's step, which the scaler skips if a scaled loss overflowed."""
            if not self.pending:
                return plain_step(*args, **kwargs)
            self.pending = False
            self.multiply_gradients(self.scaler.get_scale())
            result = self.scaler.step(optimizer, *args, **kwargs)
            self.scaler.update()
            return result

        vars(optimizer).update(step=step, amp_scaling=self)

    def multiply_gradients(self, factor: float) -> None:
        """Multiply all of the optimizer's gradients by `factor`, in place."""
        groups = self.optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, factor)


def _as_list(value: T | list[T] | tuple[T, ...] | None) -> list[T]:
    """One value, several or None as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def initialize(
    models: Models,
    optimizers: Optimizers | None = None,
    enabled: bool = True,
    opt_level: str = "O1",
    **_: object,
) -> Models | tuple[Models, Optimizers]:
    """Set up mixed precision in place, and return the models and any optimizers.

    Every level but O0 runs the models under float16 autocast, with a dynamic loss scale.
    """
    if opt_level not in _LEVELS:
        raise InputError(f"opt_level is one of {', '.join(_LEVELS)}, not {opt_level!r}.")
    if enabled and opt_level != "O0":
        for model in _as_list(models):
            device = next(model.parameters()).device.type
            autocast = torch.autocast(device, torch.float16, cache_enabled=False)
            model.forward = autocast(model.forward)
        for optimizer in _as_list(optimizers):
            _Scaling(optimizer)
    return models if optimizers is None else (models, optimizers)


@contextmanager
def scale_loss(loss: Tensor, optimizers: Optimizers, **_: object) -> Iterator[Tensor]:
    """Yield the scaled loss, on which to call `backward`.

    After the block the gradients are unscaled, so they can be clipped or added to.
    """
    scalings = [each.amp_scaling for each in _as_list(optimizers) if hasattr(each, "amp_scaling")]
    if not scalings:
        yield loss
        return
    scale = min(scaling.scaler.get_scale() for scaling in scalings)
    for scaling in scalings:
        scaling.scaler.scale(loss.detach())  # A scaler sets itself up when it first scales.
        scaling.multiply_gradients(scale)
    yield loss.float() * scale
    for scaling in scalings:
        scaling.multiply_gradients(1 / scale)
        scaling.pending = True


def init(enabled: bool = True, **_: object) -> None:
    """Turn on float16 autocast on CUDA from here on. Test scripts make this older apex call."""
    if enabled:
        torch.set_autocast_cache_enabled(False)
        torch.set_autocast_enabled("cuda", True)
