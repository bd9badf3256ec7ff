"""Evaluation during a run, and stopping at a target."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from maskrcnn_benchmark.engine.distributed import share_statistics
from maskrcnn_benchmark.engine.evaluator import Evaluator, Results, Share
from maskrcnn_benchmark.engine.hooks.monitor import Monitor
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.evaluation.results import PER_CLASS, main_score
from maskrcnn_benchmark.modeling.detector.family import CLASSIFICATION
from maskrcnn_benchmark.utils.seeds import seed_everything
from maskrcnn_benchmark.utils.threads import in_thread

logger = logging.getLogger("maskrcnn_benchmark.trainer")


def meets(results: Results, targets: Mapping[str, float]) -> bool:
    """Whether the first data set has the target AP or top-1 of each task that was scored."""
    metrics = next(iter(results.values()))
    scored = [task for task in targets if task in metrics]
    return bool(scored) and all(
        metrics[task]["top1" if task == CLASSIFICATION else "AP"] >= targets[task]
        for task in scored
    )


@dataclass(frozen=True)
class Timetable:
    """Whether a step is to be evaluated."""

    periods: Sequence[tuple[int, int]]
    """Each as its first step and the steps between; 0 is never."""
    times: int
    """Evenly spread over the run, and so also at its end."""
    at_end: bool

    @property
    def repeats(self) -> bool:
        return any(period for _, period in self.periods) or self.times > 1

    def __call__(self, trainer: Trainer) -> bool:
        step, last = trainer.iteration, max(trainer.max_iter, 1)
        spread = self.part(step, last) > self.part(step - 1, last)
        return spread or (self.at_end and step == last) or self.is_periodic(step)

    def part(self, step: int, last: int) -> int:
        """How many of the evenly spread evaluations lie at or before `step`."""
        return step * self.times // max(last, 1)

    def is_periodic(self, step: int) -> bool:
        return any(n and step >= first and not (step - first) % n for first, n in self.periods)

    def between(self, step: int, last: int) -> int:
        """The evaluations after `step` and before `last`. Those that coincide count twice."""
        periodic = (range(first, last, n) for first, n in self.periods if n)
        count = sum(len(steps) - bisect_right(steps, step) for steps in periodic)
        return count + self.part(last - 1, last) - self.part(step, last)


@dataclass
class _Pending:
    iteration: int
    results: Future[Results]
    losses: dict[str, float]
    go_back: Callable[[], None]


class Validation(Hook):
    """Evaluates at the steps that are `due`, and stops at `targets` if there are any.

    In the `background`, training goes on while detections are scored. If the scores then end the
    run, it goes back to their step, so the outcome is the same.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        monitor: Monitor,
        due: Callable[[Trainer], bool],
        targets: Mapping[str, float],
        loss_period: int = 0,
        background: bool = False,
    ) -> None:
        self.evaluator, self.monitor, self.due = evaluator, monitor, due
        self.targets, self.loss_period, self.background = targets, loss_period, background
        self.latest = Evaluation(-1, {})
        self.shares: list[Share] = []
        self._pending: _Pending | None = None

    def before_train(self, trainer: Trainer) -> None:
        """A checkpoint is written before its step is evaluated, and the targets may be new."""
        if trainer.iteration and self.due(trainer):
            self.evaluate(trainer, False)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        if self._pending and not trainer.channel.maximum(not self._pending.results.done()):
            trainer.settle()
        if self.due(trainer) and not trainer.status:
            trainer.settle()
            if not trainer.status:
                self.evaluate(trainer, self.background)

    def evaluate(self, trainer: Trainer, background: bool) -> None:
        started = time.perf_counter()
        for hook in trainer.hooks:
            hook.before_evaluation(trainer)
        self.shares = []  # frees the last pass before the next is made
        with trainer.published():
            share_statistics(trainer.model)
            self.shares = self.evaluator.detect(trainer.model)
            losses = self._losses(trainer)
        scoring = partial(self.evaluator.score, self.shares)
        if background:
            self._pending = _Pending(
                trainer.iteration, in_thread(scoring), losses, trainer.bookmark()
            )
        else:
            self._announce(trainer, Evaluation(trainer.iteration, scoring()), losses)
        trainer.evaluation_seconds += time.perf_counter() - started

    def settle(self, trainer: Trainer) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        started = time.perf_counter()
        evaluation = Evaluation(pending.iteration, pending.results.result())
        if self._announce(trainer, evaluation, pending.losses):
            pending.go_back()
        trainer.evaluation_seconds += time.perf_counter() - started

    def _losses(self, trainer: Trainer) -> dict[str, float]:
        if not self.loss_period or trainer.iteration % self.loss_period:
            return {}
        seed_everything(trainer.seed)
        losses = self.evaluator.losses(trainer.model)
        terms = "  ".join(f"{name}: {value:.4f}" for name, value in losses.items())
        logger.info("[Validation]  iter: %d  %s", trainer.iteration, terms)
        return losses

    def _announce(self, trainer: Trainer, evaluation: Evaluation, losses: dict[str, float]) -> bool:
        """Returns whether the scores end the run."""
        self.latest, before, trainer.status = evaluation, trainer.status, ""
        self.monitor.write(evaluation.iteration, headline(evaluation.results) | losses)
        if meets(evaluation.results, self.targets):
            logger.info("Target reached after step %d", evaluation.iteration)
            trainer.status = "target_reached"
        for hook in trainer.hooks:
            hook.after_evaluation(trainer, evaluation)
        ended, trainer.status = bool(trainer.status), trainer.status or before
        return ended

    def conclude(self, trainer: Trainer) -> None:
        """Make the results and the files those of the model as it stands."""
        if self.latest.iteration != trainer.iteration:
            self.evaluate(trainer, False)
        self.evaluator.conclude(self.shares, self.latest.results)


class FinalTest(Hook):
    """Comes after the last save, so that a fault in testing cannot lose the model."""

    def __init__(self, validation: Validation) -> None:
        self.validation = validation

    def after_train(self, trainer: Trainer) -> None:
        if trainer.status != "interrupted":
            self.validation.conclude(trainer)


class EarlyStopping(Hook):
    """Ends the run after `patience` evaluations in a row below the best."""

    state_key = "EarlyStopping"

    def __init__(self, patience: int, by_mean: bool = False) -> None:
        self.by_mean = by_mean
        self.patience, self.scores = patience, dict[int, float]()

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        name, score = main_score(evaluation.results, trainer.ranking, self.by_mean)
        self.scores[evaluation.iteration] = score
        scores = list(self.scores.values())
        stalled = max(scores[-self.patience :]) < max(scores)
        if stalled and evaluation.iteration < trainer.max_iter:
            logger.info("Stopping early: %s has not been %.4f again", name, max(scores))
            trainer.status = "completed"

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores = dict(state["scores"])


def headline(results: Results) -> dict[str, Any]:
    """Everything but the classes' figures, as `dataset/task/metric`."""
    return {
        f"{name}/{task}/{metric}": value
        for name, tasks in results.items()
        for task, metrics in tasks.items()
        for metric, value in metrics.items()
        if not metric.startswith(PER_CLASS)
    }
