"""One training step: forward, backward and update, with nothing read back from the device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.prefetch import BatchTargets
from maskrcnn_benchmark.solver.optimizers import gradient_limit
from maskrcnn_benchmark.structures.image_list import ImageList, slice_images
from maskrcnn_benchmark.utils.devices import autocast, cudnn_search, resolve_dtype

Losses = dict[str, Tensor]
"""Scalar losses by name. Their sum is minimised."""
StateDict = dict[str, Any]
"""What a checkpoint keeps of a step, a hook or the trainer: tensors and plain Python values."""

_FIRST_LOSS_SCALE = 2.0**12


@dataclass(frozen=True)
class StepOptions:
    """How a step computes: its precision, gradient accumulation, clipping and compilation."""

    dtype: torch.dtype = torch.float32
    clip: float = 0.0
    """The limit on the norm of all gradients together, or 0 for none."""
    passes: int = 1
    """The batch is split into this many micro-batches, whose gradients are averaged."""
    loss_scale_window: int = 1000
    """The steps without a float16 overflow after which the loss scale grows."""
    compile: bool = False
    clip_each: tuple[float, float] = (0.0, 0.0)
    """The limit on each parameter's gradient, and its norm: SOLVER.CLIP_EACH, CLIP_EACH_NORM."""
    search: bool | None = None
    """Whether cuDNN times its kernels for each new shape. None leaves torch's flag as it is."""

    @staticmethod
    def passes_of(cfg: Config) -> int:
        """The number of micro-batches over which the config accumulates gradients."""
        return cfg.SOLVER.ACCUMULATE_STEPS if cfg.SOLVER.ACCUMULATE_GRAD else 1

    @staticmethod
    def of(cfg: Config, model: nn.Module, device: torch.device) -> "StepOptions":
        """The options that the config sets for this model and device."""
        return StepOptions(
            dtype=resolve_dtype(cfg.DTYPE, device),
            clip=gradient_limit(cfg, model),
            passes=StepOptions.passes_of(cfg),
            loss_scale_window=cfg.SOLVER.LOSS_SCALE_WINDOW,
            compile=cfg.SOLVER.COMPILE,
            clip_each=(cfg.SOLVER.CLIP_EACH, cfg.SOLVER.CLIP_EACH_NORM),
            search={"always": True, "never": False}.get(cfg.SOLVER.CUDNN_SEARCH),
        )


@dataclass(frozen=True)
class GraphStatus:
    """How a step runs, as `summary.json` records it under `graphs`."""

    captured: bool = False
    """Whether the forward and backward passes are replayed from graphs."""
    count: int = 0
    """The graphs of those passes, one for each shape."""
    update: bool = False
    """Whether the optimizer's update is replayed too."""
    reason: str | None = None
    """Why the passes are not captured."""


class Step:
    """The eager training step: forward pass, backward pass and optimizer update."""

    preparations = 0
    """The shapes prepared and graphs dropped so far. A step that raises it paid a one-off cost."""
    preparation_seconds = 0.0
    """The time spent so far on warming up, compiling and capturing."""
    obstacle = "the step is your own"
    """What keeps this step from being captured."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, device: torch.device, options: StepOptions
    ) -> None:
        """Collect the optimizer's parameters, and create a loss scaler that is on for float16."""
        self.model = model
        self.optimizer = optimizer
        self.device = device
        self.options = options
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.scaler = torch.amp.GradScaler(
            device.type,
            _FIRST_LOSS_SCALE,
            growth_interval=options.loss_scale_window,
            enabled=options.dtype == torch.float16,
        )
        self.forward: Callable[..., Losses] = model
        self.optimizers = [optimizer]
        self.iteration = 0
        """Steps done before this one. The trainer sets it."""

    def __call__(self, images: ImageList, targets: BatchTargets) -> Losses:
        """Train on one batch that is on the model's device. Returns its losses, detached."""
        self._clear_gradients()
        parts = list(self.split(images, targets))
        total = Losses()
        for number, (images, targets, weight) in enumerate(parts, 1):
            # DDP averages the gradients over the ranks only in the last pass.
            no_sync = getattr(self.model, "no_sync", None) if number < len(parts) else None
            with no_sync() if no_sync else nullcontext():
                add_losses(total, self.backpropagate(images, targets, weight))
        self.update()
        return total

    def _clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def reset(self) -> None:
        """Drop the gradients and any graphs. Call it after changing what is trained."""
        self._clear_gradients()

    def warm_up(self, images: ImageList, targets: BatchTargets) -> None:
        """Pay the one-off costs of such a batch now. Nothing is learned from it."""
        with self._timing_preparation(), self.without_effect():
            for part in self.split(images, targets):
                self.backpropagate(*part)
        self._clear_gradients()

    @contextmanager
    def _timing_preparation(self) -> Iterator[None]:
        """Add the block's duration to `preparation_seconds`."""
        started = time.perf_counter()
        yield
        self.preparation_seconds += time.perf_counter() - started

    def graph_status(self) -> GraphStatus:
        """Whether the step is replayed from CUDA graphs, and if not, why."""
        return GraphStatus(reason=self.obstacle)

    def release(self) -> None:
        """Give back the memory that only training needs, once the run is over."""

    @contextmanager
    def without_effect(self) -> Iterator[None]:
        """Passes in this block leave the model's buffers and the random state as they were."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    def split(
        self, images: ImageList, targets: BatchTargets
    ) -> Iterator[tuple[ImageList, BatchTargets, float]]:
        """Split a batch into micro-batches: images, targets, and their fraction of the batch."""
        count = len(targets)
        passes = min(self.options.passes, count)
        if passes == 1:
            yield images, targets, 1.0
            return
        for number in range(passes):
            rows = slice(number * count // passes, (number + 1) * count // passes)
            part = slice_images(images, rows) if isinstance(images, ImageList) else images[rows]
            yield part, targets[rows], (rows.stop - rows.start) / count

    def losses(
        self, images: ImageList, targets: BatchTargets, weight: float
    ) -> tuple[Tensor, Losses]:
        """Run the forward pass. Returns the scaled sum to differentiate, and the detached terms.

        Both are multiplied by `weight`, the micro-batch's fraction of the batch.
        """
        with autocast(self.device, self.options.dtype):
            losses = self.forward(images, targets)
        terms = torch.stack([loss.float().reshape(()) for loss in losses.values()]) * weight
        return self.scaler.scale(terms.sum()), dict(zip(losses, terms.detach(), strict=True))

    def backpropagate(self, images: ImageList, targets: BatchTargets, weight: float) -> Losses:
        """Add one micro-batch's gradients to the parameters', and return its weighted losses."""
        with cudnn_search(self.options.search):
            objective, losses = self.losses(images, targets, weight)
            objective.backward()
        return losses

    def update(self) -> None:
        """Clip the gradients, step each optimizer, and adjust the loss scale."""
        for optimizer in self.optimizers:
            if self.options.clip or self.options.clip_each[0]:
                self.scaler.unscale_(optimizer)
                self._clip([p for group in optimizer.param_groups for p in group["params"]])
            self.scaler.step(optimizer)
        self.scaler.update()

    def _clip(self, trained: list[Tensor]) -> None:
        """Clip each parameter's gradient by value or by norm, and then the norm of them all."""
        limit, order = self.options.clip_each
        if limit and not order:
            nn.utils.clip_grad_value_(trained, limit)
        elif limit:
            for parameter in filter(Tensor.numel, trained):  # An empty one has no maximum.
                nn.utils.clip_grad_norm_(parameter, limit, order if order > 0 else torch.inf)
        if self.options.clip:
            nn.utils.clip_grad_norm_(trained, self.options.clip)

    def close(self) -> None:
        """Release whatever the step has opened. The trainer calls it when the run ends."""

    def state_dict(self) -> StateDict:
        """The loss scaler's state."""
        return {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the loss scaler, but keep the growth interval of the current options."""
        if state.get("scaler"):
            window = {"growth_interval": self.options.loss_scale_window}
            self.scaler.load_state_dict(state["scaler"] | window)


def add_losses(total: Losses, more: Losses) -> None:
    """Add each loss of `more` to that of the same name in `total`."""
    for name, loss in more.items():
        total[name] = total[name] + loss if name in total else loss
