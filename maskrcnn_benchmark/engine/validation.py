"""Evaluation during a run, and stopping at a target."""

import logging
from collections.abc import Mapping
from typing import Any

from maskrcnn_benchmark.engine.detection import Share
from maskrcnn_benchmark.engine.evaluator import Evaluator, Results
from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.monitor import Monitor
from maskrcnn_benchmark.evaluation.results import PER_CLASS
from maskrcnn_benchmark.utils.seeds import seed_everything

logger = logging.getLogger("maskrcnn_benchmark.trainer")


def meets(results: Results, targets: Mapping[str, float]) -> bool:
    """Whether the first data set has each task's target AP. Tasks not scored do not count."""
    metrics = next(iter(results.values()))
    scored = [task for task in targets if task in metrics]
    return bool(scored) and all(metrics[task]["AP"] >= targets[task] for task in scored)


class Validation(Hook):
    """Evaluates every `period` steps, and every `epoch` steps against `targets`; 0 is never."""

    def __init__(
        self,
        evaluator: Evaluator,
        monitor: Monitor,
        period: int,
        epoch: int,
        targets: Mapping[str, float],
    ) -> None:
        self.evaluator, self.monitor = evaluator, monitor
        self.period, self.epoch, self.targets = period, epoch, targets
        self.results: Results = {}
        self.iteration = -1
        """The step that `results` describe."""
        self._shares: list[Share] = []

    def before_train(self, trainer: Trainer) -> None:
        """A checkpoint is written before its step is evaluated, and the targets may be new."""
        if trainer.iteration:
            self._evaluate_if_due(trainer)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        self._evaluate_if_due(trainer)

    def _evaluate_if_due(self, trainer: Trainer) -> None:
        if any(n > 0 and trainer.iteration % n == 0 for n in (self.period, self.epoch)):
            self.evaluate(trainer)
            if self.epoch and meets(self.results, self.targets):
                logger.info("Target reached after step %d", trainer.iteration)
                trainer.status = "target_reached"

    def evaluate(self, trainer: Trainer) -> None:
        trainer.settle()
        self._shares = []  # frees the last pass before the next is made
        self._shares = self.evaluator.detect(trainer.model)
        self.results, self.iteration = self.evaluator.score(self._shares), trainer.iteration
        losses = {}
        if self.period > 0 and self.iteration % self.period == 0:
            seed_everything(trainer.seed)
            losses = self.evaluator.losses(trainer.model)
            terms = "  ".join(f"{name}: {value:.4f}" for name, value in losses.items())
            logger.info("[Validation]  iter: %d  %s", self.iteration, terms)
        self.monitor.write(self.iteration, headline(self.results) | losses)

    def conclude(self, trainer: Trainer) -> None:
        """Make the results and the files those of the model as it stands."""
        if self.iteration != trainer.iteration:
            self.evaluate(trainer)
        self.evaluator.conclude(self._shares, self.results)


class FinalTest(Hook):
    """Comes after the last save, so that a fault in testing cannot lose the model."""

    def __init__(self, validation: Validation) -> None:
        self.validation = validation

    def after_train(self, trainer: Trainer) -> None:
        if trainer.status != "interrupted":
            self.validation.conclude(trainer)


def headline(results: Results) -> dict[str, Any]:
    """Everything but the classes' figures, as `dataset/task/metric`."""
    return {
        f"{name}/{task}/{metric}": value
        for name, tasks in results.items()
        for task, metrics in tasks.items()
        for metric, value in metrics.items()
        if not metric.startswith(PER_CLASS)
    }
