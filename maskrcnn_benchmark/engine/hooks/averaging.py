"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.plain import StateDict
from maskrcnn_benchmark.utils.wrappers import unwrap


class WeightAverage(Hook):
    """Keeps a moving average of the trained weights and batch-norm statistics.

    The average is what gets scored and saved, and the model ends with it. It is updated every
    `period` steps, once the fraction `start` of the run is done.
    The decay grows towards `decay`, so that a short run averages over its last tenth or so.
    """

    state_key = "WeightAverage"

    def __init__(self, model: nn.Module, decay: float, period: int, start: float) -> None:
        """Start the average as a copy of the trainable weights and batch norm statistics."""
        self.decay = decay
        self.period = period
        self.start = start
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
        self._swapped = False
        self._updates = 0

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Every `period` steps from the start of averaging, move the average to the weights."""
        has_started = record.iteration >= self.start * trainer.max_iter
        if has_started and record.iteration % self.period == 0:
            decay = min(self.decay, self._updates / (self._updates + 9))
            torch._foreach_lerp_(list(self._other.values()), list(self._live.values()), 1 - decay)
            self._updates += 1

    def _swap(self) -> None:
        """Exchange the model's weights with the average, if there is one yet.

        The values move in place, since optimizers and captured graphs hold on to the memory.
        """
        self._swapped = not self._swapped
        if not self._updates:
            return
        for name, live in self._live.items():
            kept = live.clone()
            live.copy_(self._other[name])
            self._other[name].copy_(kept)

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """A block in which the model holds the average."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def close(self) -> None:
        """Leave the average in the model."""
        self._swap()

    def state_dict(self) -> StateDict:
        """The weights that are out of the model, whether they are swapped, and the update count."""
        return {"other": self._other, "swapped": self._swapped, "updates": self._updates}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the average. If it was saved inside the model, swap the trained weights in."""
        for name, other in self._other.items():
            other.copy_(state["other"].get(name, self._live[name]))
        self._swapped = state["swapped"]
        self._updates = state["updates"]
        if self._swapped:
            self._swap()
