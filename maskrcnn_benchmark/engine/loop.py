"""The training loop. Everything else that happens during a run is a hook."""

import copy
import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from torch.optim.lr_scheduler import LRScheduler

from maskrcnn_benchmark.engine.distributed import Channel
from maskrcnn_benchmark.engine.faults import TRAINING_MEMORY, explaining_memory
from maskrcnn_benchmark.engine.prefetch import BatchIterable, DeviceBatch, HostThrottle, on_device
from maskrcnn_benchmark.engine.steps.plain import Losses, StateDict, Step
from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.utils.comm import get_rank
from maskrcnn_benchmark.utils.devices import tf32_products
from maskrcnn_benchmark.utils.registry import Registry
from maskrcnn_benchmark.utils.seeds import seed_everything

logger = logging.getLogger("maskrcnn_benchmark.trainer")

HOOKS = Registry()
"""Users' hooks. An entry is called with the config, and gives a Hook or a list of them."""

_STEP_STREAM = 2
"""Sets the random numbers of the steps apart from others that come from the run's seed."""
_COUNTERS = ("images", "train_seconds", "data_seconds", "evaluation_seconds", "checkpoint_seconds")
"""The trainer's running totals, which checkpoints keep."""


@dataclass
class StepRecord:
    """What one training step did, as hooks get it."""

    iteration: int
    """Steps done, this one included."""
    losses: Losses
    """The named losses. They are on the device, so reading one waits for the step."""
    lr: float
    indices: Sequence[int] | None
    """The batch's indices in the data set, if the loader gives them."""
    images: int
    """The number of images in this rank's batch."""
    seconds: float
    """How long the step took, the wait for data included."""
    data_seconds: float
    """How long the step waited for its batch."""


@dataclass
class Evaluation:
    """The scores of the model after one step."""

    iteration: int
    """The step that was scored. If it was scored in the background, training has gone on since."""
    results: dict[str, Metrics]
    """data set -> task -> metric -> fraction."""


class Hook:
    """Code that runs at fixed points of a run. Override the methods that you need.

    Every rank calls each method, in the order of the trainer's hooks.
    """

    state_key: ClassVar[str]
    """Where checkpoints keep a built-in hook's state. It is part of their format, so it stays."""

    allows_graphs: ClassVar[bool] = False
    """Whether the step may be captured as a graph although a user's hook of this class runs.

    The hook must then change nothing in the model, or call `trainer.step.reset()` when it does.
    """

    def before_train(self, trainer: "Trainer") -> None:
        """Called once, after any saved state was restored."""

    def before_step(self, trainer: "Trainer") -> None:
        """Called before each step, when `trainer.iteration` steps are done."""

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        """Called after each step. To end the run, set `trainer.status` on all ranks."""

    def finish_pending(self, trainer: "Trainer") -> None:
        """Wait for work on the device or in the background, and raise any fault that it shows.

        Called before each save and evaluation.
        """

    def before_evaluation(self, trainer: "Trainer") -> None:
        """Called before the model is run on the test sets."""

    def after_evaluation(self, trainer: "Trainer", evaluation: Evaluation) -> None:
        """Called with the scores. To end the run with the scored model, set `trainer.status`."""

    def publishing(self) -> AbstractContextManager[object]:
        """A block in which the model holds the weights that are to be scored or saved."""
        return nullcontext()

    def after_train(self, trainer: "Trainer") -> None:
        """Called after the last step, unless the run failed."""

    def close(self) -> None:
        """Called at the very end, even if the run failed."""

    def state_dict(self) -> StateDict:
        """What a checkpoint keeps for this hook, as tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Take back a `state_dict` that was not empty."""


SomeHook = TypeVar("SomeHook", bound=Hook)


class Trainer:
    """The training loop: takes a batch, calls the step, and calls the hooks around it."""

    def __init__(
        self,
        step: Step,
        scheduler: LRScheduler | None,
        loader: BatchIterable,
        max_iter: int,
        seed: int,
        hooks: Sequence[Hook],
    ) -> None:
        self.step = step
        self.scheduler = scheduler
        self.loader = loader
        self.model = step.model
        self.optimizer = step.optimizer
        self.device = step.device
        self.max_iter = max_iter
        self.seed = seed
        self.hooks = list(hooks)
        self.ranking = ""
        """The metric that ranks evaluations in place of the headline, if they have it."""
        self.iteration = 0
        """The steps done so far."""
        self.images = 0
        """The images that this rank has trained on so far."""
        self.train_seconds = 0.0
        """The time spent in steps, without evaluation and checkpoints."""
        self.data_seconds = 0.0
        """The part of `train_seconds` that was spent waiting for data."""
        self.evaluation_seconds = 0.0
        """The time for which training stood still for evaluation."""
        self.checkpoint_seconds = 0.0
        """The time for which training stood still for checkpoints."""
        self.channel = Channel("control")
        self.status = ""
        """Why the run ends: completed, target_reached or interrupted. Empty while it goes on."""

    def run(self) -> None:
        """Train until `max_iter`, the end of the loader, or a hook sets `status`."""
        with ExitStack() as stack:
            stack.callback(self.step.close)
            for hook in self.hooks:
                stack.callback(hook.close)
                hook.before_train(self)
            batches = stack.enter_context(closing(self._batches()))
            self.model.train()
            throttle = HostThrottle(self.device)
            while self.iteration < self.max_iter and not self.status:
                for hook in self.hooks:
                    hook.before_step(self)
                record = self._advance(batches, throttle)
                if record is None:
                    break
                for hook in self.hooks:
                    hook.after_step(self, record)
            self.status = self.status or "completed"
            self.finish_pending()
            for hook in self.hooks:
                hook.after_train(self)

    def _batches(self) -> Generator[DeviceBatch, None, None]:
        """Yield batches on the device. If a hook replaces `loader`, go on with the new one."""
        loader = None
        while loader is not self.loader:
            loader = self.loader
            with closing(on_device(loader, self.device)) as batches:
                for batch in batches:
                    yield batch
                    if loader is not self.loader:
                        break

    def _advance(self, batches: Iterator[DeviceBatch], throttle: HostThrottle) -> StepRecord | None:
        """Train on the next batch, and count the step. Returns None if no batch is left."""
        started = time.perf_counter()
        batch = next(batches, None)
        if batch is None:
            return None
        images, targets, indices = batch
        waited = time.perf_counter() - started
        seed_everything(self.seed, _STEP_STREAM, self.iteration, get_rank())
        lr = float(self.optimizer.param_groups[0]["lr"])
        self.step.iteration = self.iteration
        when = f"at step {self.iteration + 1}"
        with (
            explaining_memory(when, self.loader, images, indices, TRAINING_MEMORY),
            tf32_products(self.device, self.step.options.dtype),
        ):
            losses = self.step(images, targets)
        if self.scheduler is not None:
            self.scheduler.step()
        throttle.step()
        seconds = time.perf_counter() - started
        self.iteration += 1
        self.images += len(targets)
        self.train_seconds += seconds
        self.data_seconds += waited
        return StepRecord(
            iteration=self.iteration,
            losses=losses,
            lr=lr,
            indices=indices,
            images=len(targets),
            seconds=seconds,
            data_seconds=waited,
        )

    def hook_of(self, kind: type[SomeHook]) -> SomeHook | None:
        """The first of the hooks that is of this class, if any."""
        return next((hook for hook in self.hooks if isinstance(hook, kind)), None)

    def finish_pending(self) -> None:
        """Have every hook finish its pending work, such as checking losses or scoring."""
        for hook in self.hooks:
            hook.finish_pending(self)

    @contextmanager
    def published(self) -> Iterator[None]:
        """A block in which the model holds the weights to score and save: with EMA, the average."""
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.publishing())
            yield

    def bookmark(self) -> Callable[[], None]:
        """Copy the run's state, and return a function that takes the run back to it.

        The time spent in between still counts.
        """
        parts = [part for part in (self.model, self.optimizer, self.scheduler) if part is not None]
        part_states, trainer_state = copy.deepcopy(
            ([part.state_dict() for part in parts], self.state_dict())
        )
        iteration = self.iteration

        def go_back() -> None:
            """Return to the bookmarked state and step. The counters keep their present values."""
            counters = self._counters()
            for part, state in zip(parts, part_states):
                part.load_state_dict(state)
            self.load_state_dict(trainer_state | counters)
            self.iteration = iteration

        return go_back

    def _counters(self) -> dict[str, float]:
        """The running totals of images and seconds, by name."""
        return {name: getattr(self, name) for name in _COUNTERS}

    def _named_hooks(self) -> dict[str, Hook]:
        """The hooks that have state, by their key in checkpoints.

        The key of a user's hook is `own` and the name of its class.
        """
        named: dict[str, Hook] = {}
        for hook in self.hooks:
            kind = type(hook)
            if kind.state_dict is Hook.state_dict:
                continue
            name = vars(kind).get("state_key", f"own {kind.__name__}")
            while name in named:
                name += "+"
            named[name] = hook
        return named

    def state_dict(self) -> StateDict:
        """The run's seed, status and counters, with the states of its step and its hooks."""
        hooks = {name: hook.state_dict() for name, hook in self._named_hooks().items()}
        return {
            "seed": self.seed,
            "status": self.status,
            "max_iter": self.max_iter,
            **self._counters(),
            "step": self.step.state_dict(),
            "ranking": self.ranking,
            "hooks": {name: state for name, state in hooks.items() if state},
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the counters, the step and the hooks, but not the seed or the status."""
        for name in _COUNTERS:
            setattr(self, name, state[name])
        self.ranking = state["ranking"]
        self.step.load_state_dict(state["step"])
        hooks = self._named_hooks()
        for name, saved in state["hooks"].items():
            if name in hooks:
                hooks[name].load_state_dict(saved)
            else:
                logger.warning(
                    "The checkpoint has state of the hook %r, which this run lacks", name
                )
