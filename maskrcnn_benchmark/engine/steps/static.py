"""The training step on batches of a few fixed shapes, which can be compiled and captured.

Batches are padded into buffers whose addresses never change. Gradients gather in one flat buffer
that the ranks average in one collective. So the ranks need not agree on their shapes, or on whether
compiling and capture worked.

No graph is trusted before its first replay has given what the eager step gives.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from maskrcnn_benchmark.engine.steps import graphs
from maskrcnn_benchmark.engine.steps.plain import (
    GraphStatus,
    Losses,
    Step,
    StepOptions,
    add_losses,
)
from maskrcnn_benchmark.engine.steps.shapes import Ladder, StaticBatch, static_shapes
from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.utils.devices import cudnn_search
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_ALIGNMENT = 16  # elements; fused optimizers are slower on tensors that start elsewhere
_MOST_COMPILED_SHAPES = 64
_TRIAL_RATE = 0.1
"""The rate at which an update is compared. At that of a warm-up, rounding would hide it."""
_TOLERANCE, _HALF_TOLERANCE, _NOISE_FACTOR = 2e-3, 3e-2, 4
"""A replay may differ by a share of a tensor's norm, and by a multiple of what eager runs do."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


@dataclass
class _Pass:
    """Forward and backward for one shape."""

    batch: StaticBatch
    work: Callable[[], Losses]
    replay: Callable[[], Losses] | None = None


class StaticStep(Step):
    """Takes the batches of annotation tables.

    Its first call prepares the shapes of all `examples`, and any other is prepared when it comes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        device: torch.device,
        options: StepOptions,
        ladder: Ladder,
        capture: bool,
        examples: Callable[[], Iterable[Any]] = tuple,
    ) -> None:
        super().__init__(model, optimizer, device, options)
        self.ladder, self.capture, self.compiled = ladder, capture, options.compile
        self.examples, self.group = examples, getattr(model, "process_group", None)
        self.failure = ""
        """Why all graphs were dropped."""
        self._has_broken_capture = False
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
        self.recorder = graphs.Recorder(self.device) if self.capture and not self.failure else None
        self.passes: dict[Any, _Pass] = {}
        self._update: Callable[[], None] | None = None
        self._retired_update: Callable[[], None] | None = None
        """An update's graph that is out of date. It must live as long as the other graphs do."""
        self._settings, self._has_examples = self._solver_settings(), False
        self._has_state = self._has_tried_update = False
        self._rates = torch.zeros(len(self.optimizer.param_groups), device=self.device).unbind()

    def graph_status(self) -> GraphStatus:
        count = sum(one.replay is not None for one in self.passes.values())
        if count:
            return GraphStatus(captured=True, count=count, update=self._update is not None)
        if not self.capture:
            return GraphStatus(reason=self.obstacle)
        waiting = "no step gave finite gradients" if self.passes else "no step was taken"
        return GraphStatus(reason=self.failure or waiting)

    def release(self) -> None:
        self.passes = {}
        self.recorder = self._update = self._retired_update = None

    def __call__(self, images: Any, targets: Any) -> Losses:
        try:
            return self._step(images, targets)
        except torch.OutOfMemoryError as error:
            if not self._has_broken_capture:
                raise
            raise TrainingError(
                "Out of memory after a failed capture, whose memory torch does not give back. "
                "Start again with SOLVER.CUDA_GRAPHS False."
            ) from error

    def _step(self, images: Any, targets: Any) -> Losses:
        for example in () if self._has_examples else self.examples():
            self.warm_up(*example[:2])
        self._has_examples, parts = True, list(self.split(images, targets))
        prepared = [self._prepared(*part) for part in parts]
        for parameter, gradient in zip(self.trained, self.gradients, strict=True):
            parameter.grad = gradient
        self.flat.zero_()
        total = Losses()
        for (images, targets, _), one in zip(parts, prepared, strict=True):
            one.batch.fill(images, targets)
            losses = (one.replay or one.work)()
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
        leaves = [*self._stand_ins.values()]
        with cudnn_search(self.options.search):
            objective, losses = self.losses(batch.images, batch.targets, weight)
            found = torch.autograd.grad(objective, leaves, materialize_grads=True)
        # One gradient in another layout would turn the fused sum into a kernel for each.
        alike = [
            new if new.stride() == old.stride() else torch.empty_like(old).copy_(new)
            for new, old in zip(found, self.gradients, strict=True)
        ]
        torch._foreach_add_(self.gradients, alike)
        return losses

    def _prepared(self, images: Any, targets: Any, weight: float) -> _Pass:
        shapes = static_shapes(images, targets, self.ladder)
        if (shapes, weight) not in self.passes:
            logger.info("Preparing the step for %d images of %dx%d", *shapes[0][:3])
            self.preparations += 1
            batch = StaticBatch(shapes, images, targets)
            batch.fill(images, targets)
            one = self.passes[shapes, weight] = _Pass(
                batch, partial(self._accumulate, batch, weight)
            )
            more_shapes = torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_SHAPES)
            with self._timing_preparation(), more_shapes:
                self._warm_up(one.work)
        one = self.passes[shapes, weight]
        if self.recorder and not one.replay:
            self.preparations += 1
            one.batch.fill(images, targets)
            with self._timing_preparation(), self._or_eagerly():
                self._capture_pass(one)
        return one

    def _warm_up(self, work: Callable[[], Losses]) -> None:
        try:
            with self.without_effect():
                self.recorder.warm_up(work) if self.recorder else work()
        except torch._dynamo.exc.TorchDynamoException as error:
            logger.warning("Going on without compiling, which failed: %s", first_line(error))
            self.network, self.compiled = unwrap(self.model), False
            self._warm_up(work)
        except torch.OutOfMemoryError:
            if not any(one.replay for one in self.passes.values()):
                raise
            self._drop_graphs("their memory leaves no room for this shape")

    def _capture_pass(self, one: _Pass) -> None:
        def outcome(run: Callable[[], Losses]) -> dict[str, Tensor]:
            self.flat.zero_()
            with self.without_effect():
                losses = run()
            named = dict(zip(self._names("the gradient of "), self.gradients, strict=True))
            return {name: tensor.clone() for name, tensor in (losses | named).items()}

        assert self.recorder is not None
        expected = outcome(one.work)
        if not _norms([*expected.values()]).isfinite().all():
            return  # Float16 overflows while its scale settles. A later batch can prove a graph.
        noise = _gaps(outcome(one.work), expected)
        # Other pixels are captured, so that whatever the graph leaves out is wrong afterwards.
        one.batch.images.pixels.bitwise_not_()
        try:
            with self.without_effect():
                replay = self.recorder.capture(one.work)
        finally:
            one.batch.images.pixels.bitwise_not_()
        self._compare(outcome(replay), expected, noise)
        one.replay = replay

    def _names(self, prefix: str) -> list[str]:
        names = {parameter: name for name, parameter in unwrap(self.model).named_parameters()}
        return [prefix + names.get(p, f"parameter {n}") for n, p in enumerate(self.trained)]

    def _compare(self, found: dict[str, Tensor], expected: dict[str, Tensor], noise: Any) -> None:
        share = _TOLERANCE if self.options.dtype == torch.float32 else _HALF_TOLERANCE
        sizes = _norms([*expected.values()])
        is_off = ~(_gaps(found, expected) <= share * sizes + _NOISE_FACTOR * noise)
        if names := [name for name, differs in zip(expected, is_off.tolist()) if differs]:
            raise _Mismatch(f"a replay differs from the eager step in {names[0]}")

    @contextmanager
    def _or_eagerly(self) -> Iterator[None]:
        try:
            yield
        except _Mismatch as error:
            self._drop_graphs(str(error))
        except RuntimeError as error:
            self._has_broken_capture = not isinstance(error, torch.OutOfMemoryError)
            self._drop_graphs(f"capture failed with {first_line(error.__context__ or error)}")

    def _drop_graphs(self, cause: str) -> None:
        logger.warning("Going on without CUDA graphs, since %s", cause)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.failure = cause
        self.recorder = self._update = self._retired_update = None
        self.preparations += 1
        for one in self.passes.values():
            one.replay = None  # The pool goes with the last graph.

    def _solver_settings(self) -> tuple[Any, ...]:
        """What the update's graph holds on to."""
        groups = self.optimizer.param_groups
        plain = [{k: v for k, v in group.items() if k not in ("lr", "params")} for group in groups]
        return id(self.optimizer.state), plain

    def update(self) -> None:
        """Updates run eagerly until one has created the optimizer's state."""
        is_due = self.recorder and not self._has_tried_update
        if is_due and self._can_capture_update() and self.flat.norm().isfinite():
            if self._has_state:
                with self._timing_preparation():
                    self._capture_update()
            self._has_state = True
        if self._update and self._settings != self._solver_settings():
            logger.info("The update is no longer captured, since the optimizer's settings change")
            self._retired_update = self._update
            self._update = None
        if self._update:
            self._replay_update(self._update)
        else:
            super().update()

    def _can_capture_update(self) -> bool:
        """Whether the update takes its rates from tensors, and reads nothing from the device.

        That is so with torch's fused optimizers, and with any that declares `can_be_captured`.
        Only the fused ones can skip a float16 overflow without asking the host.
        """
        if all(group.get("fused") for group in self.optimizer.param_groups):
            return True
        return getattr(self.optimizer, "can_be_captured", False) and not self.scaler.is_enabled()

    def _replay_update(self, replay: Callable[[], None]) -> None:
        for rate, group in zip(self._rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        replay()

    def _capture_update(self) -> None:
        """A replay and an eager update are compared, and both taken back."""
        assert self.recorder is not None
        self.preparations, self._has_tried_update = self.preparations + 1, True
        weights, groups = [p.detach() for p in self.trained], self.optimizer.param_groups
        scaling = [value for value in vars(self.scaler).values() if isinstance(value, Tensor)]
        states = tree_leaves([self.optimizer.state[p] for p in self.trained])
        live = [*weights, self.flat, *scaling, *(x for x in states if isinstance(x, Tensor))]
        before, rates = [tensor.clone() for tensor in live], [group["lr"] for group in groups]

        def changes(update: Callable[[], None]) -> dict[str, Tensor]:
            torch._foreach_copy_(live, before)
            update()
            moves = [new - old for new, old in zip(weights, before)]
            return dict(zip(self._names("the update of "), moves, strict=True))

        for group in groups:
            group["lr"] = _TRIAL_RATE
        with self._or_eagerly():
            expected = changes(super().update)
            with _rates_on_device(self.optimizer, self._rates):
                replay = self.recorder.capture(super().update)
            found = changes(partial(self._replay_update, replay))
            # A change is rounded as its weight is.
            self._compare(found, expected, torch.finfo().eps * _norms(weights))
            self._update, self._settings = replay, self._solver_settings()
        torch._foreach_copy_(live, before)
        getattr(self.scaler, "_per_optimizer_states", {}).clear()  # A failure may be halfway.
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


class _Mismatch(Exception):
    pass


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([norm.float() for norm in torch._foreach_norm(list(tensors))])


def _gaps(first: dict[str, Tensor], second: dict[str, Tensor]) -> Tensor:
    return _norms([first[name] - tensor for name, tensor in second.items()])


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
