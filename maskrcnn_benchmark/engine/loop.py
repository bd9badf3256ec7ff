"""The training loop. Everything else that happens during a run is a hook."""

import copy
import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from maskrcnn_benchmark.engine.distributed import Channel
from maskrcnn_benchmark.engine.faults import TRAINING_MEMORY, explaining_memory
from maskrcnn_benchmark.engine.prefetch import Pace, on_device
from maskrcnn_benchmark.engine.steps.plain import Losses, Step
from maskrcnn_benchmark.utils.comm import get_rank
from maskrcnn_benchmark.utils.devices import tf32_products
from maskrcnn_benchmark.utils.registry import Registry
from maskrcnn_benchmark.utils.seeds import seed_everything

logger = logging.getLogger("maskrcnn_benchmark.trainer")

HOOKS = Registry()
"""Users' hooks. An entry is called with the config, and gives a Hook or a list of them."""

_STEP_STREAM = 2


@dataclass
class StepRecord:
    iteration: int
    """Steps done, this one included."""
    losses: Losses
    """On the device: reading one waits for the step."""
    lr: float
    indices: Sequence[int] | None
    images: int
    seconds: float
    """The wait for data included."""
    data_seconds: float


@dataclass
class Evaluation:
    iteration: int
    """The step that was scored. In the background, training has gone on since."""
    results: dict[str, Any]
    """data set -> task -> metric -> fraction."""


class Hook:
    """Every rank calls each method, in the order of the trainer's hooks."""

    state_key: ClassVar[str]
    """Where checkpoints keep a built-in hook's state. It is part of their format, so it stays."""

    allows_graphs: ClassVar[bool] = False
    """Of a user's hook: it changes nothing in the model, or calls `trainer.step.reset()` then."""

    def before_train(self, trainer: "Trainer") -> None:
        """Called once, after any saved state was restored."""

    def before_step(self, trainer: "Trainer") -> None:
        """`trainer.iteration` steps are done."""

    def after_step(self, trainer: "Trainer", record: StepRecord) -> None:
        """To end the run, set `trainer.status` on all ranks."""

    def settle(self, trainer: "Trainer") -> None:
        """Catch up with the device and raise any fault. Called before each save and evaluation."""

    def before_evaluation(self, trainer: "Trainer") -> None:
        """The model is about to be run on the test sets."""

    def after_evaluation(self, trainer: "Trainer", evaluation: Evaluation) -> None:
        """To end the run with the model that was scored, set `trainer.status`."""

    def publishing(self) -> AbstractContextManager[Any]:
        """A block in which the model holds the weights that are to be scored or saved."""
        return nullcontext()

    def after_train(self, trainer: "Trainer") -> None:
        """Called unless the run failed."""

    def close(self) -> None:
        """Always called."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps for this hook, as tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back a `state_dict` that was not empty."""


SomeHook = TypeVar("SomeHook", bound=Hook)


class Trainer:
    def __init__(
        self,
        step: Step,
        scheduler: Any,
        loader: Iterable[Any],
        max_iter: int,
        seed: int,
        hooks: Sequence[Hook],
    ) -> None:
        self.step, self.scheduler, self.loader = step, scheduler, loader
        self.model, self.optimizer, self.device = step.model, step.optimizer, step.device
        self.max_iter, self.seed, self.hooks = max_iter, seed, list(hooks)
        self.ranking = ""
        """The metric that ranks evaluations in place of the headline, if they have it."""
        self.iteration = self.images = 0
        """Steps, and this rank's images, so far."""
        self.train_seconds = self.data_seconds = 0.0
        """Spent in steps, without evaluation and checkpoints; and of that, waiting for data."""
        self.evaluation_seconds = self.checkpoint_seconds = 0.0
        """For which training stood still."""
        self.channel = Channel("control")
        self.status = ""
        """Why the run ends: completed, target_reached or interrupted. Empty while it goes on."""

    def run(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.step.close)
            for hook in self.hooks:
                stack.callback(hook.close)
                hook.before_train(self)
            batches = stack.enter_context(closing(self._batches()))
            self.model.train()
            pace = Pace(self.device)
            while self.iteration < self.max_iter and not self.status:
                for hook in self.hooks:
                    hook.before_step(self)
                if (record := self._advance(batches, pace)) is None:
                    break
                for hook in self.hooks:
                    hook.after_step(self, record)
            self.status = self.status or "completed"
            self.settle()
            for hook in self.hooks:
                hook.after_train(self)

    def _batches(self) -> Generator[Any, None, None]:
        """A hook may replace `loader` before a step."""
        loader = None
        while loader is not self.loader:
            with closing(on_device(loader := self.loader, self.device)) as batches:
                for batch in batches:
                    yield batch
                    if loader is not self.loader:
                        break

    def _advance(self, batches: Any, pace: Pace) -> StepRecord | None:
        started = time.perf_counter()
        if (batch := next(batches, None)) is None:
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
        pace.step()
        seconds = time.perf_counter() - started
        self.iteration += 1
        self.images += len(targets)
        self.train_seconds += seconds
        self.data_seconds += waited
        return StepRecord(self.iteration, losses, lr, indices, len(targets), seconds, waited)

    def hook_of(self, kind: type[SomeHook]) -> SomeHook | None:
        return next((hook for hook in self.hooks if isinstance(hook, kind)), None)

    def settle(self) -> None:
        for hook in self.hooks:
            hook.settle(self)

    @contextmanager
    def published(self) -> Iterator[None]:
        """The model as it is scored and saved: with EMA, it holds the averaged weights."""
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.publishing())
            yield

    def bookmark(self) -> Callable[[], None]:
        """A function that takes the run back to this step. The time spent since still counts."""
        parts = [part for part in (self.model, self.optimizer, self.scheduler) if part is not None]
        states = copy.deepcopy([part.state_dict() for part in (*parts, self)])
        iteration = self.iteration

        def go_back() -> None:
            counters = {name: getattr(self, name) for name in self._COUNTERS}
            for part, state in zip(parts, states):
                part.load_state_dict(state)
            self.load_state_dict(states[-1] | counters)
            self.iteration = iteration

        return go_back

    _COUNTERS = (
        "images",
        "train_seconds",
        "data_seconds",
        "evaluation_seconds",
        "checkpoint_seconds",
    )

    def _named_hooks(self) -> dict[str, Hook]:
        """The hooks that have state. A user's goes by `own` and the name of its class."""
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

    def state_dict(self) -> dict[str, Any]:
        hooks = {name: hook.state_dict() for name, hook in self._named_hooks().items()}
        return {
            **{
                name: getattr(self, name)
                for name in ("seed", "status", "max_iter", *self._COUNTERS)
            },
            "step": self.step.state_dict(),
            "ranking": self.ranking,
            "hooks": {name: state for name, state in hooks.items() if state},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The seed and the status are for the caller to take or leave."""
        for name in self._COUNTERS:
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
