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

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from maskrcnn_benchmark.engine.prefetch import BatchTargets, DeviceBatch
from maskrcnn_benchmark.engine.steps import graphs
from maskrcnn_benchmark.engine.steps.plain import (
    GraphStatus,
    Losses,
    Step,
    StepOptions,
    add_losses,
)
from maskrcnn_benchmark.engine.steps.shapes import ShapeBuckets, Shapes, StaticBatch, static_shapes
from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.modeling.detector.query_based import QueryBased
from maskrcnn_benchmark.modeling.roi_heads.used_slots import skipping_unused_slots
from maskrcnn_benchmark.structures.image_list import ImageBatch, ImageList
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.devices import cudnn_search
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_ALIGNMENT = 16  # elements; fused optimizers are slower on tensors that start elsewhere
_MOST_COMPILED_SHAPES = 64
_TRIAL_RATE = 0.1
"""The learning rate at which an update is checked. At that of a warm-up, rounding would hide it."""
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 3e-2
"""The fraction of a tensor's norm by which a replay may differ, in float32 and in 16 bits."""
_NOISE_FACTOR = 4
"""A replay may further differ by this multiple of the difference between two eager runs."""


def first_line(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


@dataclass
class _Pass:
    """The forward and backward pass for batches of one shape."""

    batch: StaticBatch
    work: Callable[[], Losses]
    """Runs the pass eagerly on what `batch` holds."""
    replay: Callable[[], Losses] | None = None
    """Replays the pass from its graph, once that has been checked."""


class StaticStep(Step):
    """A step that pads the batches of annotation tables to `buckets`, to compile or capture it.

    Its first call prepares the shapes of all `examples`, and any other is prepared when it comes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        device: torch.device,
        options: StepOptions,
        buckets: ShapeBuckets,
        capture: bool,
        examples: Callable[[], Iterable[DeviceBatch]] = tuple,
    ) -> None:
        """Set up a step with no graphs yet, and compile the network if the options ask for it."""
        super().__init__(model, optimizer, device, options)
        self.buckets = buckets
        self.capture = capture
        self.compiled = options.compile
        self.examples = examples
        self.group = getattr(model, "process_group", None)
        self.failure = ""
        """Why all graphs were dropped."""
        self._has_broken_capture = False
        self.network = unwrap(model)
        self._shares_counts = isinstance(self.network, QueryBased)
        if options.compile:
            self.network = torch.compile(self.network, fullgraph=True, dynamic=False)
        self.forward = self._forward
        self.reset()

    def reset(self) -> None:
        """Lay out the gradients of the parameters that train now in one buffer, and start anew."""
        super().reset()
        self.trained = [p for p in self.parameters if p.requires_grad]
        lengths = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in self.trained]
        self.flat_gradients = self.trained[0].new_zeros(sum(lengths))
        self.gradients = [
            part.as_strided(p.shape, p.stride())
            for p, part in zip(self.trained, self.flat_gradients.split(lengths), strict=True)
        ]
        # Aliases share the parameters' memory, but not the hooks and streams that DDP gave them.
        self._aliases = {p: nn.Parameter(p.detach()) for p in self.trained}
        self._used: set[int] = set()
        """The places in `trained` of the parameters that some pass has given a gradient."""
        self.recorder = graphs.Recorder(self.device) if self.capture and not self.failure else None
        self.passes: dict[tuple[Shapes, float], _Pass] = {}
        """The prepared passes, by their buffers' shapes and their weight in the batch."""
        self._update: Callable[[], None] | None = None
        """Replays the optimizer's update, once that is captured."""
        self._retired_update: Callable[[], None] | None = None
        """An update's graph that is out of date. It must live as long as the other graphs do."""
        self._settings = self._solver_settings()
        self._has_prepared_examples = False
        self._has_optimizer_state = False
        self._has_tried_update = False
        self._rates = torch.zeros(len(self.optimizer.param_groups), device=self.device).unbind()

    def graph_status(self) -> GraphStatus:
        """How many CUDA graphs are captured, or why none is."""
        count = sum(shape_pass.replay is not None for shape_pass in self.passes.values())
        if count:
            return GraphStatus(captured=True, count=count, update=self._update is not None)
        if not self.capture:
            return GraphStatus(reason=self.obstacle)
        waiting = "no step gave finite gradients" if self.passes else "no step was taken"
        return GraphStatus(reason=self.failure or waiting)

    def release(self) -> None:
        """Drop the prepared passes and their graphs, which frees their memory."""
        self.passes = {}
        self.recorder = self._update = self._retired_update = None

    def __call__(self, images: ImageList, targets: BatchTargets) -> Losses:
        """Take one training step, and return its losses."""
        try:
            return self._step(images, targets)
        except torch.OutOfMemoryError as error:
            if not self._has_broken_capture:
                raise
            raise TrainingError(
                "Out of memory after a failed capture, whose memory torch does not give back. "
                "Start again with SOLVER.CUDA_GRAPHS False."
            ) from error

    def _step(self, images: ImageList, targets: BatchTargets) -> Losses:
        """Run or replay each micro-batch's pass, average the ranks' gradients, and update."""
        if not self._has_prepared_examples:
            for example_images, example_targets, _ in self.examples():
                self.warm_up(example_images, example_targets)
            self._has_prepared_examples = True
        parts = list(self._split_padded(images, targets))
        prepared = [self._prepared_pass(*part) for part in parts]
        for place, parameter in enumerate(self.trained):
            # As in the eager step, an unused parameter has no gradient, and so does not decay.
            parameter.grad = self.gradients[place] if place in self._used else None
        self.flat_gradients.zero_()
        total = Losses()
        for (part_images, part_targets, _), shape_pass in zip(parts, prepared, strict=True):
            shape_pass.batch.fill(part_images, part_targets)
            if self._shares_counts and self.group is not None:
                shape_pass.batch.share_count(self.group)
            run = shape_pass.replay or shape_pass.work
            losses = run()
            copies = torch.stack(list(losses.values()))  # The next replay overwrites the losses.
            add_losses(total, dict(zip(losses, copies, strict=True)))
        if self.group is not None:
            dist.all_reduce(self.flat_gradients.div_(self.group.size()), group=self.group)
        self.update()
        return total

    def warm_up(self, images: ImageList, targets: BatchTargets) -> None:
        """Prepare the passes for this batch's shapes, without updating the weights."""
        for part in self._split_padded(images, targets):
            self._prepared_pass(*part)

    def _split_padded(
        self, images: ImageList, targets: BatchTargets
    ) -> Iterator[tuple[ImageBatch, Targets | Tensor, float]]:
        """`split` for this package's own batches, the only kind that static buffers can hold."""
        for part_images, part_targets, weight in self.split(images, targets):
            assert isinstance(part_images, ImageBatch)
            assert isinstance(part_targets, Targets | Tensor)
            yield part_images, part_targets, weight

    def _forward(self, images: ImageList, targets: BatchTargets) -> Losses:
        """Call the model, without DDP, on the aliases of its trained parameters."""
        named = self.network.named_parameters()
        weights: dict[str, Tensor] = {
            name: self._aliases[p] for name, p in named if p in self._aliases
        }
        return torch.func.functional_call(self.network, weights, (images, targets))

    def _accumulate(self, batch: StaticBatch, weight: float) -> Losses:
        """Add the batch's gradients to `flat_gradients`, and return its weighted losses."""
        leaves = list(self._aliases.values())
        run_first = self.recorder.run_first if self.recorder else graphs.run_first
        with (
            cudnn_search(self.options.search),
            skipping_unused_slots(run_first),
            torch.autograd.set_multithreading_enabled(False),  # `run_first` needs this thread.
        ):
            objective, losses = self.losses(batch.images, batch.targets, weight)
            found = torch.autograd.grad(objective, leaves, allow_unused=True)
        used = [place for place, gradient in enumerate(found) if gradient is not None]
        self._used.update(used)
        totals = [self.gradients[place] for place in used]
        # One gradient in another layout would turn the fused sum into a kernel for each.
        alike = [
            new if new.stride() == old.stride() else torch.empty_like(old).copy_(new)
            for new, old in zip((found[place] for place in used), totals, strict=True)
        ]
        torch._foreach_add_(totals, alike)
        return losses

    def _prepared_pass(self, images: ImageBatch, targets: Targets | Tensor, weight: float) -> _Pass:
        """The pass for this batch's shape. A new one is first warmed up, compiled and captured."""
        shapes = static_shapes(images, targets, self.buckets)
        if (shapes, weight) not in self.passes:
            count, height, width = shapes[0][:3]
            logger.info("Preparing the step for %d images of %dx%d", count, height, width)
            self.preparations += 1
            batch = StaticBatch(shapes, images, targets)
            batch.fill(images, targets)
            work = partial(self._accumulate, batch, weight)
            self.passes[shapes, weight] = _Pass(batch, work)
            more_shapes = torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_SHAPES)
            with self._timing_preparation(), more_shapes:
                self._warm_up_pass(work)
        shape_pass = self.passes[shapes, weight]
        if self.recorder and not shape_pass.replay:
            self.preparations += 1
            shape_pass.batch.fill(images, targets)
            with self._timing_preparation(), self._falling_back_to_eager():
                self._capture_pass(shape_pass)
        return shape_pass

    def _warm_up_pass(self, work: Callable[[], Losses]) -> None:
        """Run a pass once, without effect. Compilation or graphs that make it fail are given up."""
        try:
            with self.without_effect():
                if self.recorder:
                    self.recorder.warm_up(work)
                else:
                    work()
        except torch._dynamo.exc.TorchDynamoException as error:
            logger.warning("Going on without compiling, which failed: %s", first_line(error))
            self.network = unwrap(self.model)
            self.compiled = False
            self._warm_up_pass(work)
        except torch.OutOfMemoryError:
            if not any(shape_pass.replay for shape_pass in self.passes.values()):
                raise
            self._drop_graphs("their memory leaves no room for this shape")

    def _capture_pass(self, shape_pass: _Pass) -> None:
        """Capture a pass as a graph, and keep that if it gives the eager losses and gradients."""

        def outcome(run: Callable[[], Losses]) -> dict[str, Tensor]:
            """Copies of the losses and gradients that `run` gives, by name."""
            self.flat_gradients.zero_()
            with self.without_effect():
                losses = run()
            named = dict(
                zip(self._parameter_names("the gradient of "), self.gradients, strict=True)
            )
            return {name: tensor.clone() for name, tensor in (losses | named).items()}

        assert self.recorder is not None
        expected = outcome(shape_pass.work)
        if not _norms([*expected.values()]).isfinite().all():
            return  # Float16 overflows while its scale settles. A later batch can prove a graph.
        noise = _distances(outcome(shape_pass.work), expected)
        # Other pixels are captured, so that whatever the graph leaves out is wrong afterwards.
        shape_pass.batch.images.pixels.bitwise_not_()
        try:
            with self.without_effect():
                replay = self.recorder.capture(shape_pass.work)
        finally:
            shape_pass.batch.images.pixels.bitwise_not_()
        self._check_replay(outcome(replay), expected, noise)
        shape_pass.replay = replay

    def _parameter_names(self, prefix: str) -> list[str]:
        """The name of each trained parameter after `prefix`, for messages."""
        names = {parameter: name for name, parameter in unwrap(self.model).named_parameters()}
        return [prefix + names.get(p, f"parameter {n}") for n, p in enumerate(self.trained)]

    def _check_replay(
        self, found: dict[str, Tensor], expected: dict[str, Tensor], noise: Tensor
    ) -> None:
        """Raise `_Mismatch` if a replay's tensors differ from the eager step's by too much.

        `noise` has, for each tensor, the difference that rounding alone explains.
        """
        tolerance = _TOLERANCE if self.options.dtype == torch.float32 else _HALF_TOLERANCE
        allowed = tolerance * _norms(list(expected.values())) + _NOISE_FACTOR * noise
        is_off = ~(_distances(found, expected) <= allowed)  # NaN is off too.
        if names := [name for name, differs in zip(expected, is_off.tolist()) if differs]:
            raise _Mismatch(f"a replay differs from the eager step in {names[0]}")

    @contextmanager
    def _falling_back_to_eager(self) -> Iterator[None]:
        """Drop all graphs, and go on, if a capture in the block fails or replays wrongly."""
        try:
            yield
        except _Mismatch as error:
            self._drop_graphs(str(error))
        except RuntimeError as error:
            self._has_broken_capture = not isinstance(error, torch.OutOfMemoryError)
            self._drop_graphs(f"capture failed with {first_line(error.__context__ or error)}")

    def _drop_graphs(self, cause: str) -> None:
        """Run eagerly from now on, and warn of the `cause`."""
        logger.warning("Going on without CUDA graphs, since %s", cause)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.failure = cause
        self.recorder = self._update = self._retired_update = None
        self.preparations += 1
        for shape_pass in self.passes.values():
            shape_pass.replay = None  # The pool goes with the last graph.

    def _solver_settings(self) -> tuple[int, list[dict[str, object]]]:
        """What a captured update depends on: the optimizer's state object and hyperparameters."""
        groups = self.optimizer.param_groups
        plain = [{k: v for k, v in group.items() if k not in ("lr", "params")} for group in groups]
        return id(self.optimizer.state), plain

    def update(self) -> None:
        """Update the weights, from a graph if possible.

        Updates run eagerly until one has created the optimizer's state.
        """
        is_due = self.recorder and not self._has_tried_update
        if is_due and self._can_capture_update() and self.flat_gradients.norm().isfinite():
            if self._has_optimizer_state:
                with self._timing_preparation():
                    self._capture_update()
            self._has_optimizer_state = True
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
        """Copy the current learning rates to the device, and replay the update."""
        for rate, group in zip(self._rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        replay()

    def _capture_update(self) -> None:
        """Capture the optimizer's update, and keep the graph if it does what the eager one does.

        Both trial updates are taken back.
        """
        assert self.recorder is not None
        self.preparations += 1
        self._has_tried_update = True
        weights = [p.detach() for p in self.trained]
        groups = self.optimizer.param_groups
        scaling = [value for value in vars(self.scaler).values() if isinstance(value, Tensor)]
        leaves = tree_leaves([self.optimizer.state.get(p) for p in self.trained])
        states = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        live = [*weights, self.flat_gradients, *scaling, *states]
        before = [tensor.clone() for tensor in live]
        rates = [group["lr"] for group in groups]

        def changes(update: Callable[[], None]) -> dict[str, Tensor]:
            """How `update` moves each weight, starting from the state before the trials."""
            torch._foreach_copy_(live, before)
            update()
            moves = [new - old for new, old in zip(weights, before)]
            return dict(zip(self._parameter_names("the update of "), moves, strict=True))

        for group in groups:
            group["lr"] = _TRIAL_RATE
        with self._falling_back_to_eager():
            expected = changes(super().update)
            with _rates_on_device(self.optimizer, self._rates):
                replay = self.recorder.capture(super().update)
            found = changes(partial(self._replay_update, replay))
            # A change is rounded as its weight is.
            self._check_replay(found, expected, torch.finfo().eps * _norms(weights))
            self._update = replay
            self._settings = self._solver_settings()
        torch._foreach_copy_(live, before)
        getattr(self.scaler, "_per_optimizer_states", {}).clear()  # A failure may be halfway.
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


class _Mismatch(Exception):
    """A graph's replay gave another result than the eager step."""


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each tensor, as one float32 vector."""
    return torch.stack([norm.float() for norm in torch._foreach_norm(list(tensors))])


def _distances(first: dict[str, Tensor], second: dict[str, Tensor]) -> Tensor:
    """The norm of the difference between the tensors of each name, in the order of `second`."""
    return _norms([first[name] - tensor for name, tensor in second.items()])


@contextmanager
def _rates_on_device(optimizer: Optimizer, rates: tuple[Tensor, ...]) -> Iterator[None]:
    """Have the optimizer take its learning rates from the tensors `rates` during the block.

    A graph would keep a number's value for ever, but reads a tensor at each replay.
    """
    settings = [dict(group) for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group.update(lr=rate, capturable=True)
    try:
        yield
    finally:
        for group, before in zip(optimizer.param_groups, settings, strict=True):
            group.clear()
            group.update(before)
