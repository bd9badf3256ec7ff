"""Evaluation during a run, and stopping at a target."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Self

from maskrcnn_benchmark.engine.distributed import share_statistics
from maskrcnn_benchmark.engine.evaluator import Evaluator, RankOutput, Results
from maskrcnn_benchmark.engine.hooks.monitor import Monitor
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.plain import StateDict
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
class EvaluationSchedule:
    """The steps after which the model is evaluated."""

    periods: Sequence[tuple[int, int]]
    """Periodic evaluations, each as its first step and its period. A period of 0 is never."""
    times: int
    """How many evaluations are spread evenly over the run. The last of them is at its end."""
    at_end: bool
    """Whether the last step is evaluated in any case."""

    @classmethod
    def never(cls) -> Self:
        """The schedule without any evaluation."""
        return cls(periods=(), times=0, at_end=False)

    @property
    def repeats(self) -> bool:
        """Whether the run may be evaluated more than once."""
        return any(period for _, period in self.periods) or self.times > 1

    def __call__(self, trainer: Trainer) -> bool:
        """Whether the step that was just done is to be evaluated."""
        step = trainer.iteration
        last = max(trainer.max_iter, 1)
        is_spread = self.spread_count(step, last) > self.spread_count(step - 1, last)
        return is_spread or (self.at_end and step == last) or self.is_periodic(step)

    def spread_count(self, step: int, last: int) -> int:
        """How many of the evenly spread evaluations lie at or before `step`."""
        return step * self.times // max(last, 1)

    def is_periodic(self, step: int) -> bool:
        """Whether one of the `periods` falls on `step`."""
        return any(
            period and step >= first and (step - first) % period == 0
            for first, period in self.periods
        )

    def between(self, step: int, last: int) -> int:
        """How many evaluations lie after `step` and before `last`. Coinciding ones count twice."""
        periodic = (range(first, last, period) for first, period in self.periods if period)
        count = sum(len(steps) - bisect_right(steps, step) for steps in periodic)
        return count + self.spread_count(last - 1, last) - self.spread_count(step, last)


@dataclass
class _PendingEvaluation:
    """An evaluation that is being scored in the background."""

    iteration: int
    results: Future[Results]
    losses: dict[str, float]
    go_back: Callable[[], None]
    """Takes the run back to the step that is scored."""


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
        scores_start: bool = False,
    ) -> None:
        self.evaluator = evaluator
        self.monitor = monitor
        self.due = due
        self.targets = targets
        self.loss_period = loss_period
        """The period, in steps, at which an evaluation also computes the losses. 0 is never."""
        self.background = background
        self.scores_start = scores_start
        """Whether the starting weights are evaluated, as those of step 0."""
        self.latest = Evaluation(-1, {})
        self.outputs: list[RankOutput] = []
        """This rank's predictions for each test set, from the latest evaluation."""
        self._pending: _PendingEvaluation | None = None

    def before_train(self, trainer: Trainer) -> None:
        """Evaluate the starting weights, or the step that a run resumes from if that is due.

        A checkpoint is written before its step is evaluated, and the targets may be new.
        """
        if self.scores_start:
            logger.info("The starting weights know these classes, so they are scored first")
        if self.scores_start or (trainer.iteration and self.due(trainer)):
            self.evaluate(trainer, background=False)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Collect the background scores once all ranks have them, and evaluate if that is due."""
        if self._pending and not trainer.channel.maximum(not self._pending.results.done()):
            trainer.finish_pending()
        if self.due(trainer) and not trainer.status:
            trainer.finish_pending()
            if not trainer.status:
                self.evaluate(trainer, self.background)

    def evaluate(self, trainer: Trainer, background: bool) -> None:
        """Run the model on the test sets, and score it now or in the `background`."""
        started = time.perf_counter()
        for hook in trainer.hooks:
            hook.before_evaluation(trainer)
        self.outputs = []  # frees the last pass before the next is made
        with trainer.published():
            share_statistics(trainer.model)
            self.outputs = self.evaluator.detect(trainer.model)
            losses = self._validation_losses(trainer)
        scoring = partial(self.evaluator.score, self.outputs)
        if background:
            self._pending = _PendingEvaluation(
                trainer.iteration, in_thread(scoring), losses, trainer.bookmark()
            )
        else:
            self._announce(trainer, Evaluation(trainer.iteration, scoring()), losses)
        trainer.evaluation_seconds += time.perf_counter() - started

    def finish_pending(self, trainer: Trainer) -> None:
        """Wait for the background scores. If they end the run, go back to the step they are of."""
        pending = self._pending
        self._pending = None
        if pending is None:
            return
        started = time.perf_counter()
        evaluation = Evaluation(pending.iteration, pending.results.result())
        if self._announce(trainer, evaluation, pending.losses):
            pending.go_back()
        trainer.evaluation_seconds += time.perf_counter() - started

    def _validation_losses(self, trainer: Trainer) -> dict[str, float]:
        """Compute and log the losses on the test sets, if `loss_period` falls on this step."""
        if not self.loss_period or trainer.iteration % self.loss_period:
            return {}
        seed_everything(trainer.seed)
        losses = self.evaluator.losses(trainer.model)
        terms = "  ".join(f"{name}: {value:.4f}" for name, value in losses.items())
        logger.info("[Validation]  iter: %d  %s", trainer.iteration, terms)
        return losses

    def _announce(self, trainer: Trainer, evaluation: Evaluation, losses: dict[str, float]) -> bool:
        """Give the scores to the monitor and to all hooks. Returns whether they end the run."""
        self.latest = evaluation
        earlier_status = trainer.status
        trainer.status = ""  # So that a status which these scores set can be told from it.
        self.monitor.write(evaluation.iteration, _flat_metrics(evaluation.results) | losses)
        if evaluation.iteration and meets(evaluation.results, self.targets):
            logger.info("Target reached after step %d", evaluation.iteration)
            trainer.status = "target_reached"
        for hook in trainer.hooks:
            hook.after_evaluation(trainer, evaluation)
        ends_run = bool(trainer.status)
        if not ends_run:
            trainer.status = earlier_status
        return ends_run

    def conclude(self, trainer: Trainer) -> None:
        """Evaluate the model as it stands, unless that has been done, and write the final files."""
        if self.latest.iteration != trainer.iteration:
            self.evaluate(trainer, background=False)
        self.evaluator.conclude(self.outputs, self.latest.results)


class FinalTest(Hook):
    """Evaluates the last model at the end of a run.

    It comes after the last save, so that a fault in testing cannot lose the model.
    """

    def __init__(self, validation: Validation) -> None:
        self.validation = validation

    def after_train(self, trainer: Trainer) -> None:
        """Conclude the validation with the last model, unless the run was interrupted."""
        if trainer.status != "interrupted":
            self.validation.conclude(trainer)


class EarlyStopping(Hook):
    """Ends the run after `patience` evaluations in a row below the best."""

    state_key = "EarlyStopping"

    def __init__(self, patience: int, by_mean: bool = False) -> None:
        self.by_mean = by_mean
        self.patience = patience
        self.scores: dict[int, float] = {}
        """The main score of each evaluation, by step."""

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """End the run if none of the last `patience` evaluations reached the best score.

        The starting weights do not count, since scores often dip until the rate has decayed.
        """
        if not evaluation.iteration:
            return
        name, score = main_score(evaluation.results, trainer.ranking, self.by_mean)
        self.scores[evaluation.iteration] = score
        scores = list(self.scores.values())
        stalled = max(scores[-self.patience :]) < max(scores)
        if stalled and evaluation.iteration < trainer.max_iter:
            logger.info("Stopping early: %s has not been %.4f again", name, max(scores))
            trainer.status = "completed"

    def state_dict(self) -> StateDict:
        """The main score of each evaluation so far."""
        return {"scores": self.scores.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self.scores = dict(state["scores"])


def _flat_metrics(results: Results) -> dict[str, float]:
    """All metrics but those of single classes, under names of the form `dataset/task/metric`."""
    return {
        f"{name}/{task}/{metric}": value
        for name, tasks in results.items()
        for task, metrics in tasks.items()
        for metric, value in metrics.items()
        if not metric.startswith(PER_CLASS)
    }
