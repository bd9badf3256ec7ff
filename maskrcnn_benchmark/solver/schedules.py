"""Schedules whose rate is a function of the step alone."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.errors import InputError

_WARMUP_METHODS = ("linear", "constant", "mlperf_linear")

Rate = float | Tensor
"""A learning rate. It is a tensor where the optimizer's step is captured."""


class Warmup(TypedDict):
    """The arguments of `WarmupSchedule` that describe its warm-up."""

    warmup_factor: float
    warmup_iters: int
    warmup_method: str


class WarmupSchedule(LRScheduler):
    """A schedule whose rate is the warmed-up base rate times a subclass's `decay`."""

    max_iter: int
    milestones: tuple[int, ...]
    warms_to_decayed_rate = False
    """Whether warm-up goes straight to the rate that is due when it ends, as in detectron2."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_factor: float,
        warmup_iters: int,
        warmup_method: str,
        last_epoch: int = -1,
    ) -> None:
        if warmup_method not in _WARMUP_METHODS:
            raise InputError(f"The warm-up is one of {_WARMUP_METHODS}, not {warmup_method!r}.")
        self.warmup_factor = warmup_factor
        self.warmup_iters = warmup_iters
        self.warmup_method = warmup_method
        super().__init__(optimizer, last_epoch)

    def decay(self, step: int) -> float:
        """The share of the base rate at `step`, apart from the warm-up."""
        raise NotImplementedError

    def get_lr(self) -> list[Rate]:
        """Each parameter group's rate at the current step."""
        step = self.last_epoch
        factor = self.warmup_factor
        if (
            self.warms_to_decayed_rate
            and self.warmup_method == "linear"
            and step < self.warmup_iters
        ):
            share = factor + (self.decay(self.warmup_iters) - factor) * step / self.warmup_iters
            return [base * share for base in self.base_lrs]
        return [self._warmed(base) * self.decay(step) for base in self.base_lrs]

    def _warmed(self, base: Rate) -> Rate:
        """The `base` rate as the warm-up lowers it at the current step."""
        left = self.warmup_iters - self.last_epoch
        if left <= 0:
            return base
        if self.warmup_method == "mlperf_linear":
            return max(base - left * self.warmup_factor, 0.0)
        if self.warmup_method == "constant":
            return base * self.warmup_factor
        return base * (1 - (1 - self.warmup_factor) * left / self.warmup_iters)

    def replan(
        self,
        max_iter: int | None = None,
        warmup_iters: int | None = None,
        milestones: Sequence[int] | None = None,
    ) -> None:
        """Change the lengths that are given, from the current step on."""
        if max_iter is not None:
            self.max_iter = max_iter
        if warmup_iters is not None:
            self.warmup_iters = warmup_iters
        if milestones is not None:
            self.milestones = tuple(milestones)
        self.load_state_dict({"last_epoch": self.last_epoch})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the saved step. This schedule's own settings stay, so changed ones apply."""
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate


class WarmupMultiStepLR(WarmupSchedule):
    """The rate is multiplied by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int],
        gamma: float = 0.1,
        warmup_factor: float = 1 / 3,
        warmup_iters: int = 500,
        warmup_method: str = "linear",
        last_epoch: int = -1,
    ) -> None:
        if list(milestones) != sorted(milestones):
            raise InputError(f"SOLVER.STEPS must ascend, but is {tuple(milestones)}.")
        self.milestones = tuple(milestones)
        self.gamma = gamma
        super().__init__(optimizer, warmup_factor, warmup_iters, warmup_method, last_epoch)

    def decay(self, step: int) -> float:
        """The rate's factor at this step: `gamma` to the power of the milestones reached."""
        return self.gamma ** bisect_right(self.milestones, step)


class WarmupCosineLR(WarmupSchedule):
    """The rate falls along half a cosine, to `end` times the base rate after `max_iter` steps."""

    def __init__(
        self, optimizer: Optimizer, max_iter: int, end: float = 0.0, **warmup: Unpack[Warmup]
    ) -> None:
        self.max_iter = max_iter
        self.end = end
        super().__init__(optimizer, **warmup)

    def decay(self, step: int) -> float:
        """The rate's factor at this step, which falls from 1 to `end` along half a cosine."""
        left = (1 + math.cos(math.pi * min(step / max(self.max_iter, 1), 1))) / 2
        return self.end + (1 - self.end) * left


class WarmupPolynomialLR(WarmupSchedule):
    """After the warm-up, the rate falls to `end_lr` over `max_iter - warmup_iters + 1` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        power: float,
        end_lr: float,
        **warmup: Unpack[Warmup],
    ) -> None:
        self.max_iter = max_iter
        self.power = power
        self.end_lr = end_lr
        super().__init__(optimizer, **warmup)

    def decay(self, step: int) -> float:
        """The rate's factor at this step, which falls polynomially from 1 after the warm-up."""
        done = max(step - self.warmup_iters, 0) / max(self.max_iter - self.warmup_iters + 1, 1)
        return max(1 - done, 0) ** self.power

    def get_lr(self) -> list[Rate]:
        """Each group's learning rate, which decays towards `end_lr` instead of zero."""
        fallen = 1 - self.decay(self.last_epoch)
        rates = zip(super().get_lr(), self.base_lrs, strict=True)
        return [rate + fallen * min(self.end_lr, base) for rate, base in rates]


class OneCycleLR(WarmupSchedule):
    """The rate rises from zero until `peak_at` of the run, then falls to `end` times its peak."""

    def __init__(self, optimizer: Optimizer, max_iter: int, peak_at: float, end: float) -> None:
        self.max_iter = max_iter
        self.peak_at = peak_at
        self.end = end
        super().__init__(optimizer, 1.0, 0, "constant")

    def decay(self, step: int) -> float:
        """The rate's factor at this step: linear from 0 to 1 at `peak_at`, then down to `end`."""
        progress = step / max(self.max_iter, 1)
        return float(np.interp(progress, (0, self.peak_at, 1), (0, 1, self.end)))


def make_lr_scheduler(cfg: Config, optimizer: Optimizer) -> WarmupSchedule:
    """The learning-rate schedule that SOLVER describes."""
    options = rescaled(cfg).SOLVER
    warmup: Warmup = {
        "warmup_factor": options.WARMUP_FACTOR,
        "warmup_iters": options.WARMUP_ITERS,
        "warmup_method": options.WARMUP_METHOD,
    }
    if options.LR_SCHEDULE == "one_cycle":
        return OneCycleLR(optimizer, options.MAX_ITER, options.PEAK_AT, options.END_LR_FACTOR)
    if options.LR_SCHEDULE == "polynomial":
        power = options.POLY_POWER
        end_lr = options.END_LR
        return WarmupPolynomialLR(optimizer, options.MAX_ITER, power, end_lr, **warmup)
    schedule: WarmupSchedule
    if options.LR_SCHEDULE == "cosine":
        schedule = WarmupCosineLR(optimizer, options.MAX_ITER, options.COSINE_END, **warmup)
    else:
        schedule = WarmupMultiStepLR(optimizer, options.STEPS, options.GAMMA, **warmup)
    schedule.warms_to_decayed_rate = follows_detectron2(cfg)
    return schedule
