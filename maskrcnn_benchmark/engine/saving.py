"""Checkpoints during a run."""

import time
from typing import Any

import torch

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.errors import TrainingError


class Saver(Hook):
    """Saves every `period` steps, if that is positive, and at the end.

    `arguments` are the script's own entries; their `iteration` is kept up to date.
    """

    def __init__(self, checkpointer: Any, period: int, arguments: dict[str, Any], on: bool) -> None:
        self.checkpointer, self.period, self.arguments = checkpointer, period, arguments
        self.on = on and checkpointer is not None

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        self.arguments["iteration"] = record.iteration
        if self.period > 0 and record.iteration % self.period == 0:
            trainer.settle()
            if trainer.iteration == record.iteration:  # Else late scores took the run back.
                self.save(trainer, f"model_{record.iteration:07d}")

    def after_train(self, trainer: Trainer) -> None:
        self.save(trainer, "model_final")

    def save(self, trainer: Trainer, name: str) -> None:
        if not self.on:
            return
        started = time.perf_counter()
        self.arguments["iteration"] = trainer.iteration
        # The last update is in no loss yet.
        largest = torch.nn.utils.get_total_norm(trainer.step.parameters, torch.inf)
        if not largest.isfinite():
            raise TrainingError(
                f"After step {trainer.iteration}, the weights are not finite, and were not saved. "
                "Lower SOLVER.BASE_LR or set SOLVER.CLIP_GRAD_NORM."
            )
        progress = {"iteration": trainer.iteration, "trainer": trainer.state_dict()}
        self.checkpointer.save(name, **self.arguments | progress)
        trainer.checkpoint_seconds += time.perf_counter() - started
