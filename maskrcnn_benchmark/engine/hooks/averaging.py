"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.utils.wrappers import unwrap


class WeightAverage(Hook):
    """Of what training changes, batch-norm statistics included. The model ends with the average.

    The decay grows towards `decay`, so that a short run averages over its last tenth or so.
    """

    state_key = "WeightAverage"

    def __init__(self, model: nn.Module, decay: float, period: int, start: float) -> None:
        self.decay, self.period, self.start = decay, period, start
        bare = unwrap(model)
        self._live: dict[str, Tensor] = {
            name: p.detach() for name, p in bare.named_parameters() if p.requires_grad
        }
        for prefix, module in bare.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                buffers = module.named_buffers(prefix)
                self._live |= {name: b for name, b in buffers if b.is_floating_point()}
        self._other = {name: tensor.clone() for name, tensor in self._live.items()}
        """The average; or while that is in the model, the weights that are trained."""
        self._swapped, self._updates = False, 0

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        if record.iteration >= self.start * trainer.max_iter and not record.iteration % self.period:
            decay = min(self.decay, self._updates / (self._updates + 9))
            torch._foreach_lerp_([*self._other.values()], [*self._live.values()], 1 - decay)
            self._updates += 1

    def _swap(self) -> None:
        """In place, since optimizers and captured graphs hold on to the memory."""
        self._swapped = not self._swapped
        for name, live in self._live.items() if self._updates else ():
            kept = live.clone()
            live.copy_(self._other[name])
            self._other[name].copy_(kept)

    @contextmanager
    def publishing(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def close(self) -> None:
        self._swap()

    def state_dict(self) -> dict[str, Any]:
        return {"other": self._other, "swapped": self._swapped, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, other in self._other.items():
            other.copy_(state["other"].get(name, self._live[name]))
        self._swapped, self._updates = state["swapped"], state["updates"]
        if self._swapped:
            self._swap()
