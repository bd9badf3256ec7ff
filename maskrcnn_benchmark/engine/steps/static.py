"""The training step on batches of a few fixed shapes, which can be compiled and captured.

Batches are padded into buffers whose addresses never change. Gradients gather in one flat buffer
that the ranks average in one collective. So the ranks need not agree on their shapes, or on whether
compiling and capture worked.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.engine.steps.plain import Losses, Step, StepOptions, add_losses
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.wrappers import unwrap

logger = logging.getLogger("maskrcnn_benchmark.trainer")

# The least that there is room for. Unused room costs memory, but next to no time.
_OBJECT_SLOTS, _OUTLINE_ENTRIES = 128, 2**20
_BY_OBJECT = ("boxes", "labels", "spans", "keypoints")
_OUTLINES = ("vertex_starts", "vertices", "run_ends")
_BARE = "classes"
"""A classifier's targets, which are one tensor."""
_ALIGNMENT = 16  # elements; fused optimizers are slower on tensors that start elsewhere
_MOST_COMPILED_SHAPES = 64

Shapes = tuple[tuple[int, ...], ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Ladder:
    """The lengths that a batch's sides are padded to. A side above them all stays as it is."""

    rungs: tuple[int, ...]

    @staticmethod
    def between(short_sides: Sequence[int], long_side: int, steps: int, multiple: int) -> "Ladder":
        """`steps` rungs for the short side, and as many above them for the long side."""
        least, most = min(short_sides), max(short_sides)
        sides = [*np.linspace(most, least, steps), *np.linspace(long_side, most, steps + 1)]
        multiple = max(multiple, 1)
        return Ladder(tuple(sorted({int(-(-side // multiple)) * multiple for side in sides})))

    def __call__(self, side: int) -> int:
        return (*self.rungs, side)[bisect_left(self.rungs, side)]


def _room(needed: int, least: int) -> int:
    while least < needed:
        least *= 4
    return least


def static_shapes(images: ImageBatch, targets: Targets | Tensor, ladder: Ladder) -> Shapes:
    """The shapes of the buffers for this batch: its pixels', then each target tensor's."""
    count, height, width, channels = images.pixels.shape
    shapes = [[count, ladder(height), ladder(width), channels]]
    for name, tensor in _named(targets).items():
        shapes.append(list(tensor.shape))
        if name in _BY_OBJECT:
            shapes[-1][1] = _room(tensor.shape[1], _OBJECT_SLOTS)
        elif name in _OUTLINES:
            shapes[-1][0] = _room(len(tensor), _OUTLINE_ENTRIES)
    return tuple(map(tuple, shapes))


class StaticBatch:
    """Holds any batch of these `static_shapes`. What an earlier one left behind is never read."""

    def __init__(self, shapes: Shapes, images: ImageBatch, targets: Targets | Tensor) -> None:
        tensors = zip(_named(targets).items(), shapes[1:], strict=True)
        buffers: dict[str, Any] = {name: like.new_zeros(shape) for (name, like), shape in tensors}
        self.targets: Any = (
            buffers[_BARE]
            if isinstance(targets, Tensor)
            else replace(targets, **buffers, sources=())
        )
        pixels, sizes = images.pixels.new_zeros(shapes[0]), torch.zeros_like(images.sizes)
        self.images = ImageBatch(pixels, sizes, (), images.input_format)

    def fill(self, images: ImageBatch, targets: Targets | Tensor) -> None:
        for buffer, values in zip(_tensors(self.images, self.targets), _tensors(images, targets)):
            buffer[tuple(map(slice, values.shape))].copy_(values)


def _tensors(images: ImageBatch, targets: Targets | Tensor) -> list[Tensor]:
    return [images.pixels, images.sizes, *_named(targets).values()]


def _named(targets: Targets | Tensor) -> dict[str, Tensor]:
    return {_BARE: targets} if isinstance(targets, Tensor) else targets.tensors()


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class Recorder:
    """CUDA graphs in one pool. A replay may overwrite any other's results, so copy them first."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.failure = ""
        """Why nothing more is captured."""

    def warm_up(self, work: Callable[[], Any]) -> None:
        """Run `work` on the stream of capture, so that libraries set themselves up for it."""
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            work()
        main.wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> Callable[[], T] | None:
        """A function that replays `work`, which has not run yet. None if it cannot be captured."""
        if self.failure:
            return None
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        random_state = torch.cuda.default_generators[main.device.index].clone_state()
        try:
            # Loader threads pin memory meanwhile, which the default mode would take for a fault.
            with torch.cuda.graph(graph, self._pool, self.stream, "thread_local"):
                result = work()
        except RuntimeError as error:
            # A broken capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(main)
            torch.cuda.default_generators[main.device.index].graphsafe_set_state(random_state)
            self.failure = first_line(error.__context__ or error)
            logger.warning("Going on without CUDA graphs, since capture failed: %s", self.failure)
            return None

        def replay() -> T:
            graph.replay()
            return result

        return replay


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
                self.without_effect(),
                torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_SHAPES),
            ):
                self._warm_up(work)
                replay = self.recorder.capture(work) if self.recorder else None
            self.passes[shapes, weight] = batch, replay or work
        return self.passes[shapes, weight]

    def _warm_up(self, work: Callable[[], Losses]) -> None:
        try:
            self.recorder.warm_up(work) if self.recorder else work()
        except torch._dynamo.exc.TorchDynamoException as error:
            logger.warning("Going on without compiling, which failed: %s", first_line(error))
            self.network, self.compiled = unwrap(self.model), False
            self._warm_up(work)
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
