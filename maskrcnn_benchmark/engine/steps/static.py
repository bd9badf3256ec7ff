"""The training step on batches of a few fixed shapes, which can be compiled and captured.

Gradients gather in one flat buffer that the ranks average in one collective. So the ranks need
not agree on their shapes, or on whether compiling and capture worked.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.engine.steps.graphs import Recorder, first_line
from maskrcnn_benchmark.engine.steps.plain import Losses, Step, StepOptions, add_losses
from maskrcnn_benchmark.structures.static_batch import Ladder, StaticBatch, static_shapes
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_ALIGNMENT = 16  # elements; fused optimizers are slower on tensors that start elsewhere
_MOST_COMPILED_SHAPES = 64


class StaticStep(Step):
    """Takes the batches of annotation tables. Each shape is prepared when it first comes."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        device: torch.device,
        options: StepOptions,
        ladder: Ladder,
        capture: bool,
    ) -> None:
        super().__init__(model, optimizer, device, options)
        self.ladder, self.capture, self.compiled = ladder, capture, options.compile
        self.group = getattr(model, "process_group", None)
        self.network: Any = unwrap(model)
        if options.compile:
            self.network = torch.compile(self.network, fullgraph=True, dynamic=False)
        self.forward = self._forward
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.trained = [p for p in self.parameters if p.requires_grad]
        lengths = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in self.trained]
        self.flat = self.trained[0].new_zeros(sum(lengths))
        self.gradients = [
            part.as_strided(p.shape, p.stride())
            for p, part in zip(self.trained, self.flat.split(lengths), strict=True)
        ]
        # Stand-ins share the parameters' memory, but not the hooks and streams that DDP gave them.
        self._stand_ins = {p: nn.Parameter(p.detach()) for p in self.trained}
        self.recorder = Recorder(self.device) if self.capture else None
        self.passes: dict[Any, tuple[StaticBatch, Callable[[], Losses]]] = {}
        self._update: Callable[[], None] | None = None
        self._updates = 0
        self._rates = torch.zeros(len(self.optimizer.param_groups), device=self.device).unbind()

    def __call__(self, images: Any, targets: Any) -> Losses:
        parts = list(self.split(images, targets))
        prepared = [self._prepared(*part) for part in parts]
        for parameter, gradient in zip(self.trained, self.gradients, strict=True):
            parameter.grad = gradient
        self.flat.zero_()
        total = Losses()
        for (images, targets, _), (batch, run) in zip(parts, prepared, strict=True):
            batch.fill(images, targets)
            losses = run()
            add_losses(total, dict(zip(losses, torch.stack([*losses.values()]), strict=True)))
        if self.group is not None:
            dist.all_reduce(self.flat.div_(self.group.size()), group=self.group)
        self.update()
        return total

    def warm_up(self, images: Any, targets: Any) -> None:
        for part in self.split(images, targets):
            self._prepared(*part)

    def _forward(self, images: Any, targets: Any) -> Losses:
        named = self.network.named_parameters()
        weights: Any = {name: self._stand_ins[p] for name, p in named if p in self._stand_ins}
        return torch.func.functional_call(self.network, weights, (images, targets))

    def _accumulate(self, batch: StaticBatch, weight: float) -> Losses:
        objective, losses = self.losses(batch.images, batch.targets, weight)
        leaves = [*self._stand_ins.values()]
        found = torch.autograd.grad(objective, leaves, materialize_grads=True)
        # One gradient in another layout would turn the fused sum into a kernel for each.
        alike = [
            new if new.stride() == old.stride() else torch.empty_like(old).copy_(new)
            for new, old in zip(found, self.gradients, strict=True)
        ]
        torch._foreach_add_(self.gradients, alike)
        return losses

    def _prepared(self, images: Any, targets: Any, weight: float) -> tuple[StaticBatch, Any]:
        shapes = static_shapes(images, targets, self.ladder)
        if (shapes, weight) not in self.passes:
            logger.info("Preparing the step for %d images of %dx%d", *shapes[0][:3])
            batch = StaticBatch(shapes, images, targets)
            batch.fill(images, targets)
            work = partial(self._accumulate, batch, weight)
            with (
                self.rehearsal(),
                torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_SHAPES),
            ):
                self._rehearse(work)
                replay = self.recorder.capture(work) if self.recorder else None
            self.passes[shapes, weight] = batch, replay or work
        return self.passes[shapes, weight]

    def _rehearse(self, work: Callable[[], Losses]) -> None:
        try:
            self.recorder.rehearse(work) if self.recorder else work()
        except torch._dynamo.exc.TorchDynamoException as error:
            logger.warning("Going on without compiling, which failed: %s", first_line(error))
            self.network, self.compiled = unwrap(self.model), False
            self._rehearse(work)
        except torch.OutOfMemoryError:
            if self.recorder is None or not self.passes:
                raise
            logger.warning(
                "Going on without CUDA graphs, whose memory leaves no room for this shape"
            )
            self.recorder = self._update = None
            self.passes.clear()  # The pool goes with the last graph.

    def update(self) -> None:
        """The first update runs eagerly, as it creates the optimizer's state."""
        groups = self.optimizer.param_groups
        self._updates += 1
        if self._updates == 2 and self.recorder and all(group.get("fused") for group in groups):
            with _rates_on_device(self.optimizer, self._rates):
                self._update = self.recorder.capture(super().update)
        if self._update is None:
            return super().update()
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        self._update()


@contextmanager
def _rates_on_device(optimizer: Optimizer, rates: tuple[Tensor, ...]) -> Iterator[None]:
    """A graph would keep a number's value for ever, but reads a tensor at each replay."""
    settings = [dict(group) for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group.update(lr=rate, capturable=True)
    try:
        yield
    finally:
        for group, before in zip(optimizer.param_groups, settings, strict=True):
            group.clear()
            group.update(before)
