"""Turn a time budget into a number of steps, and into the evaluations that it can afford."""

import logging
import time
from collections import deque
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.hooks.validation import Timetable
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_SETTLED_AT = 0.1
"""The share of the budget after which the plan stands, for as long as its forecast is good."""
_ENOUGH_STEPS, _ENOUGH_SHARE = 20, 0.25
"""Before that, the pace must also rest on this many steps, or on this share of the budget."""
_FOR_START = 0.5
"""The share of the time left that preparing the first step may use up. Any more overruns."""
_AIM, _SLACK = 0.97, 0.03
"""The share that a plan aims for, and by how much its forecast may miss that."""
_NOISE = 0.1
"""The error of the pace, which adds to the slack in proportion to the time left."""
_FOR_EVALUATION = 0.19
"""Less than a fifth, since an evaluation can take longer than the one before."""
_LEAST_TRAINING = 0.25
"""The share that is spent on training, however long the final evaluation is."""
_WINDOW, _SAMPLE = 0.04, 0.01
"""The shares over which the pace is averaged, and for which a sample of test images is timed."""
_SCORING = 1.1
"""A sample cannot be scored, so its time is multiplied by this."""
_PREPARE_LESS = "Raise that, or set SOLVER.COMPILE and SOLVER.CUDA_GRAPHS False."


class TimeBudget(Hook):
    """Shortens a schedule of `longest` steps, with its drops and its warm-up, to fit MAX_MINUTES.

    Rank 0's clock decides. An evaluation's cost is kept in steps, so it follows the machine's
    speed. Evaluations are dropped but never made smaller, so their scores stay comparable.
    A step in which any rank prepares a shape uses up time, but says nothing about the pace.
    """

    state_key = "TimeBudget"

    def __init__(self, solver: Config, longest: int) -> None:
        self.solver, self.longest, self.seconds = solver, longest, 60 * solver.MAX_MINUTES
        self.steps, self.settled = longest, False
        self.spent = 0.0
        """Seconds from this hook's making to the latest step, with everything between them."""
        self._clock, self._has_started = time.perf_counter(), False
        self._evaluator: Evaluator | None = None
        self._timetable, self._final_test = Timetable((), 0, False), False
        self._cost, self._timed_at, self._granted = 0.0, 0, 0
        """One evaluation in steps, the step at which it was timed, and the last to be evaluated."""
        self._timed_pace = 0.0
        self.closing_evaluations = 0.0
        """What is scored after the final evaluation, as a multiple of that."""
        self._drops: list[int] = []
        """The drops of the rate that have happened. A longer plan does not undo them."""
        self._times: deque[float] = deque(maxlen=2000)
        self._paced_seconds = self._one_off_seconds = 0.0
        """Since this start: the sum of all `_times`, and that of the other steps."""
        self._unsorted: list[tuple[float, bool]] = []
        """Each step's seconds since the last look, and whether this rank had a one-off cost."""
        self._next_look = 0

    def ration(self, evaluator: Evaluator, timetable: Timetable, final_test: bool) -> None:
        """Take charge of the evaluations, which then follow `due`."""
        self._evaluator, self._timetable, self._final_test = evaluator, timetable, final_test

    def due(self, trainer: Trainer) -> bool:
        if trainer.iteration >= self.steps:
            return self._timetable(trainer)
        return trainer.iteration == self._granted

    def apply(self, trainer: Trainer) -> None:
        share = self.steps / max(self.longest, 1)
        warmup = self.solver.WARMUP_ITERS
        warmup = min(warmup, max(round(warmup * share), self.steps // 10))
        trainer.max_iter = self.steps
        if replan := getattr(trainer.loader, "replan", None):
            replan(self.steps)
        trainer.scheduler.replan(self.steps, warmup, self._milestones())

    def _milestones(self) -> list[int]:
        share, later = self.steps / max(self.longest, 1), self.solver.STEPS[len(self._drops) :]
        return sorted([*self._drops, *(round(step * share) for step in later)])

    def before_train(self, trainer: Trainer) -> None:
        # A run that had no budget so far has spent the time that the trainer counted.
        self.spent = self.spent or (
            trainer.train_seconds + trainer.evaluation_seconds + trainer.checkpoint_seconds
        )
        self._evaluating = trainer.evaluation_seconds
        self._part = self._timetable.part(trainer.iteration, self.steps)

    def before_step(self, trainer: Trainer) -> None:
        if self._has_started:
            return
        self._has_started, self._has_just_prepared = True, False
        self._preparations = trainer.step.preparations
        self._for_start = _FOR_START * max(self.seconds - self.spent, 0)
        self._first_step = trainer.iteration + 1
        self._excuse(self._tick(trainer), bool(self._preparations))

    def _excuse(self, seconds: float, has_prepared: bool) -> None:
        """What the start takes beyond its share is not counted."""
        self.spent -= (excess := max(seconds - self._for_start, 0))
        self._for_start -= seconds - excess
        if excess and has_prepared:
            logger.warning(
                "Preparing the step took %.0f s, so this run will overrun SOLVER.MAX_MINUTES. %s",
                *(seconds, _PREPARE_LESS),
            )

    def _tick(self, trainer: Trainer) -> float:
        """Count the time since the last call. Returns what was not spent on evaluation."""
        clock, evaluating = time.perf_counter(), trainer.evaluation_seconds
        passed, evaluated = clock - self._clock, evaluating - self._evaluating
        self._clock, self._evaluating, self.spent = clock, evaluating, self.spent + passed
        return max(passed - evaluated, 1e-6)

    def _note_step(self, trainer: Trainer) -> None:
        """The host runs ahead of a GPU, so other ranks may feel a cost in the next step."""
        has_prepared = trainer.step.preparations != self._preparations
        self._unsorted.append((self._tick(trainer), has_prepared or self._has_just_prepared))
        self._preparations, self._has_just_prepared = trainer.step.preparations, has_prepared

    def _sort_steps(self, trainer: Trainer) -> bool:
        """Keep the times of the steps that no rank held up. Returns whether there were others."""
        own, self._unsorted, before = self._unsorted, [], self._one_off_seconds
        for step in zip(own, *trainer.channel.gather(own), strict=True):
            seconds = step[0][0]
            if any(is_one_off for _, is_one_off in step):
                self._one_off_seconds += seconds
            else:
                self._times.append(seconds)
                self._paced_seconds += seconds
        return self._one_off_seconds > before

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        self._note_step(trainer)
        if record.iteration == self._first_step and self._has_just_prepared:
            self._excuse(*self._unsorted[-1])
        if (done := record.iteration) >= self.steps:
            return
        # A new plan moves the evenly spread steps, but each part is still evaluated once.
        part = self._timetable.part(done, self.steps)
        wanted = part > self._part or self._timetable.is_periodic(done)
        self._part = max(part, self._part)
        if not wanted and done < self._next_look:
            return
        is_unsteady = trainer.channel.broadcast(self._sort_steps(trainer))
        self._next_look = done + 1 + (0 if is_unsteady else min(done // 8, self.steps // 200))
        if self._evaluator and trainer.channel.broadcast(self._needs_timing(trainer, wanted)):
            self._time_a_sample(trainer, self._evaluator)
        steps, settled, granted = trainer.channel.broadcast(self._plan(trainer, wanted))
        if granted:
            self._granted = done
        if settled and (not self.settled or abs(steps - self.steps) > self.steps / 10):
            logger.info("Planning %d steps for %g minutes", steps, self.solver.MAX_MINUTES)
        if steps != self.steps:
            if self.settled:
                self._drops = [step for step in self._milestones() if step <= done]
            self.steps = steps
            self.apply(trainer)
        self.settled = settled

    def before_evaluation(self, trainer: Trainer) -> None:
        self._evaluation_started = time.perf_counter()

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        if self._times:
            self._note_cost(time.perf_counter() - self._evaluation_started, evaluation.iteration)

    def after_train(self, trainer: Trainer) -> None:
        if self._one_off_seconds > self.seconds / 2:
            logger.warning(
                "Steps that prepared a shape took %.0f s of SOLVER.MAX_MINUTES, which left "
                "little for training. %s",
                *(self._one_off_seconds, _PREPARE_LESS),
            )

    def _note_cost(self, seconds: float, step: int) -> None:
        self._timed_at, self._timed_pace = step, self._pace()
        self._cost = seconds / self._timed_pace

    def _is_warming_up(self) -> bool:
        """The first steps after resuming say too little about the pace."""
        return self._paced_seconds < _WINDOW * self.seconds / 2

    def _may_settle(self) -> bool:
        return self.spent >= _SETTLED_AT * self.seconds and (
            len(self._times) >= _ENOUGH_STEPS or self._paced_seconds >= _ENOUGH_SHARE * self.seconds
        )

    def _needs_timing(self, trainer: Trainer, wanted: bool) -> bool:
        """Once early, and again before a cost that may be out of date decides the run's end.

        The cost follows the number of detections, and is wrong if the speed changed meanwhile.
        """
        done, pace = trainer.iteration, self._pace()
        if not self._times or (self.settled and self._is_warming_up() and not wanted):
            return False
        if not self._timed_at:
            return wanted or self._may_settle()
        left = _AIM * self.seconds - self.spent - self._cost * pace * (1 + self.closing_evaluations)
        is_stale = self._timed_at < done / 2 or 0 < self._timed_pace < pace / 1.5
        return self.settled and is_stale and left < 0.15 * self.seconds

    def _time_a_sample(self, trainer: Trainer, evaluator: Evaluator) -> None:
        trainer.settle()
        started = time.perf_counter()
        with trainer.published():
            seconds = _SCORING * evaluator.forecast(trainer.model, _SAMPLE * self.seconds)
        seconds = trainer.channel.maximum(round(1000 * seconds)) / 1000
        if self.solver.TEST_PERIOD and not self._timed_at:
            seconds *= 2  # Those evaluations make a second pass, for the losses.
        self._note_cost(seconds, trainer.iteration)
        trainer.evaluation_seconds += time.perf_counter() - started
        self._tick(trainer)
        if seconds > (1 - _LEAST_TRAINING) * self.seconds and self._final_test:
            logger.warning(
                "The final evaluation alone takes about %.0f s, so this run will overrun "
                "SOLVER.MAX_MINUTES. Raise that, or test on fewer images.",
                seconds,
            )

    def _pace(self) -> float:
        """The seconds of a recent step. The longest is left out, as it may hold a one-off cost."""
        recent, total = list[float](), 0.0
        for seconds in reversed(self._times):
            if total >= _WINDOW * self.seconds and len(recent) >= 3:
                break
            recent.append(seconds)
            total += seconds
        return (total - max(recent)) / (len(recent) - 1) if len(recent) > 1 else total

    def _plan(self, trainer: Trainer, wanted: bool) -> tuple[int, bool, bool]:
        """The run's steps, whether they stand, and whether this step is evaluated."""
        done, pace, timetable = trainer.iteration, self._pace(), self._timetable
        cost, allowed = self._cost * pace, _FOR_EVALUATION * self.seconds
        final = cost if self._final_test or timetable.times or timetable.at_end else 0.0
        spare = allowed - trainer.evaluation_seconds - 2 * final  # The machine may slow down.
        final += cost * self.closing_evaluations
        granted = (
            wanted
            and bool(self._times)
            and cost <= min(spare, _AIM * self.seconds - self.spent - final)
            # What is allowed is released as the run goes on, which spreads the evaluations.
            and trainer.evaluation_seconds + cost <= allowed * done / self.steps
        )
        if len(self._times) < 2 or (self.settled and self._is_warming_up()):
            is_late = self.spent + final >= (_AIM + _SLACK) * self.seconds
            return done + 1 if is_late else self.steps, self.settled, granted
        count = min(granted + timetable.between(done, self.steps), max(spare, 0) // (cost or 1))
        reserve = min(count * cost + final, (_AIM - _LEAST_TRAINING) * self.seconds)
        forecast = (self.spent + (self.steps - done) * pace + reserve) / self.seconds
        slack = _SLACK + _NOISE * max(1 - self.spent / self.seconds, 0)
        if self.settled and abs(forecast - _AIM) <= slack:
            return self.steps, True, granted
        steps = done + max(int((_AIM * self.seconds - self.spent - reserve) / pace), 1)
        return min(steps, self.longest), self.settled or self._may_settle(), granted

    def state_dict(self) -> dict[str, Any]:
        return {
            "given": [self.solver.MAX_MINUTES, self.longest],
            "steps": self.steps,
            "settled": self.settled,
            "spent": self.spent,
            "evaluation": [self._cost, self._timed_at, self._granted],
            "drops": list(self._drops),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.spent = state["spent"]
        self._cost, self._timed_at, self._granted = state["evaluation"]
        if state["given"] == self.state_dict()["given"]:
            self.steps, self.settled = state["steps"], state["settled"]
            self._drops = list(state["drops"])
