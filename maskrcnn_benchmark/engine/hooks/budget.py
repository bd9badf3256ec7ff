"""Turn a time budget into a number of steps."""

import logging
from collections import deque
from statistics import fmean, median
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_SETTLED_AT = 0.1
"""The share of the budget after which the plan stands."""
_AIM, _OVERRUN = 0.95, 1.08
"""The share that the plan aims for, and the forecast at which it is cut short after all."""


class TimeBudget(Hook):
    """Shortens a schedule of `longest` steps, with its drops and its warm-up, to fit MAX_MINUTES.

    `reserve` is the guessed cost of all evaluations, in steps.
    """

    state_key = "TimeBudget"

    def __init__(self, solver: Config, longest: int, reserve: float) -> None:
        self.solver, self.longest, self.reserve = solver, longest, reserve
        self.steps, self.settled = longest, False
        self._times: deque[float] = deque(maxlen=400)
        self._next_look = 0

    def apply(self, trainer: Trainer) -> None:
        share = self.steps / max(self.longest, 1)
        warmup = self.solver.WARMUP_ITERS
        warmup = min(warmup, max(round(warmup * share), self.steps // 10))
        trainer.max_iter = self.steps
        if replan := getattr(trainer.loader, "replan", None):
            replan(self.steps)
        drops = [round(step * share) for step in self.solver.STEPS]
        trainer.scheduler.replan(self.steps, warmup, drops)

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        self._times.append(record.seconds)
        done = record.iteration
        if len(self._times) < 2 or done < self._next_look or done >= self.steps:
            return
        self._next_look = done + 1 + min(done // 8, self.steps // 20)
        before = self.steps, self.settled
        self.steps, self.settled = trainer.channel.broadcast(self._plan(trainer))
        if (self.steps, self.settled) != before:
            self.apply(trainer)
            if self.settled:
                logger.info("Planning %d steps for %g minutes", self.steps, self.solver.MAX_MINUTES)

    def _plan(self, trainer: Trainer) -> tuple[int, bool]:
        recent = list(self._times)[len(self._times) // 2 :]
        usual = 3 * median(recent)  # Longer steps paid a one-off cost.
        pace = fmean(seconds for seconds in recent if seconds <= usual)
        budget, done = 60 * self.solver.MAX_MINUTES, trainer.iteration
        spent = trainer.train_seconds + trainer.evaluation_seconds + trainer.checkpoint_seconds
        reserved = self.reserve * (1 - done / self.steps)
        if self.settled and spent + (self.steps - done + reserved) * pace <= _OVERRUN * budget:
            return self.steps, True
        room = (_AIM * budget - spent) / pace
        steps = done + max(int(max(room - reserved, room / 2)), 1)
        return min(steps, self.longest), self.settled or spent >= _SETTLED_AT * budget

    def state_dict(self) -> dict[str, Any]:
        given = [self.solver.MAX_MINUTES, self.longest]
        return {"given": given, "steps": self.steps, "settled": self.settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["given"] == self.state_dict()["given"]:
            self.steps, self.settled = state["steps"], state["settled"]
