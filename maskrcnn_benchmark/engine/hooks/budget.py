"""Turn a time budget into a number of steps, and into the evaluations that it can afford.

The *pace* is the seconds that a recent step took. From it, the hook forecasts when the run will
end, and sets the number of steps so that it ends just inside the budget. The plan follows the pace
freely at first. Once it is *firm*, it changes only when its forecast misses by more than a
tolerance. A step that *prepares* a shape, by warming up, compiling or capturing, uses up time but
says nothing about the pace.

The constants below are fractions of the budget, unless they say otherwise.
"""

import logging
import time
from collections import deque
from typing import NamedTuple, cast

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.interface import as_training_loader
from maskrcnn_benchmark.engine.evaluator import Evaluator
from maskrcnn_benchmark.engine.hooks.validation import EvaluationSchedule
from maskrcnn_benchmark.engine.loop import Evaluation, Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.plain import StateDict
from maskrcnn_benchmark.solver.schedules import WarmupSchedule

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_FIRM_AFTER = 0.1
"""The plan may become firm once this much is spent."""
_MIN_PACED_STEPS = 20
_MIN_PACED_TIME = 0.25
"""For a firm plan, the pace must also rest on that many steps, or on this much time."""
_STARTUP_LIMIT = 0.5
"""The fraction of the time left that preparing the first step may use up. Any more overruns."""
_TARGET = 0.97
"""When a plan aims to end the run."""
_TOLERANCE = 0.03
"""By how much the forecast of a firm plan may miss the target."""
_PACE_ERROR = 0.1
"""The relative error of the pace, which adds to the tolerance in proportion to the time left."""
_EVALUATION_LIMIT = 0.19
"""What all evaluations may take. It is under a fifth, since one can take longer than the last."""
_MIN_TRAINING = 0.25
"""What is spent on training, however long the final evaluation is."""
_PACE_WINDOW = 0.04
"""The stretch over which the pace is averaged."""
_SAMPLE_TIME = 0.01
"""For how long a sample of the test images is timed, to estimate an evaluation."""
_RETIME_WITHIN = 0.15
"""A stale estimate of an evaluation is renewed once less than this is left for training."""
_SCORING_FACTOR = 1.1
"""A sample cannot be scored, so its time is multiplied by this."""
_PREPARE_LESS = "Raise that, or set SOLVER.COMPILE and SOLVER.CUDA_GRAPHS False."


class _StepTime(NamedTuple):
    """How long one step took on one rank."""

    seconds: float
    has_prepared: bool
    """Whether the rank prepared a shape in this step or the one before."""


class _Plan(NamedTuple):
    """What rank 0 decides for all ranks."""

    steps: int
    """The length of the whole run."""
    is_firm: bool
    evaluates_now: bool


class _Pace:
    """The durations of the steps since this start, from which the next ones are predicted."""

    def __init__(self, window_seconds: float) -> None:
        self.window_seconds = window_seconds
        self.times: deque[float] = deque(maxlen=2000)
        """The seconds of the latest steps in which no rank prepared a shape."""
        self.total_seconds = 0.0
        """The sum over all such steps."""
        self.preparing_seconds = 0.0
        """The sum over the other steps."""

    def add(self, own: list[_StepTime], of_all_ranks: list[list[_StepTime]]) -> bool:
        """Count this rank's steps. Returns whether any rank prepared a shape in one of them."""
        before = self.preparing_seconds
        for step, *on_ranks in zip(own, *of_all_ranks, strict=True):
            if step.has_prepared or any(other.has_prepared for other in on_ranks):
                self.preparing_seconds += step.seconds
            else:
                self.times.append(step.seconds)
                self.total_seconds += step.seconds
        return self.preparing_seconds > before

    def seconds_per_step(self) -> float:
        """The mean over the window, without the longest step, which may hold a one-off cost."""
        recent: list[float] = []
        total = 0.0
        for seconds in reversed(self.times):
            if total >= self.window_seconds and len(recent) >= 3:
                break
            recent.append(seconds)
            total += seconds
        if len(recent) <= 1:
            return total
        return (total - max(recent)) / (len(recent) - 1)

    def is_unreliable(self) -> bool:
        """Whether too little has been timed to go by, as in the first steps after resuming."""
        return self.total_seconds < self.window_seconds / 2


class TimeBudget(Hook):
    """Shortens a schedule of `longest` steps, with its drops and its warm-up, to fit MAX_MINUTES.

    Rank 0's clock decides. Evaluations are dropped but never made smaller, so their scores stay
    comparable.
    """

    state_key = "TimeBudget"

    def __init__(self, solver: Config, longest: int) -> None:
        """Start the clock on SOLVER.MAX_MINUTES, with a plan of `longest` steps."""
        self.solver = solver
        self.longest = longest
        self.seconds = 60 * solver.MAX_MINUTES
        """The whole budget."""

        # The plan.
        self.steps = longest
        self.is_firm = False
        self._past_drops: list[int] = []
        """The steps at which the learning rate has dropped. A longer plan does not undo them."""
        self._next_review = 0
        """The step at which the plan is next checked against the clock."""

        # The clock.
        self.spent = 0.0
        """Seconds from this hook's making to the latest step, with everything between them."""
        self._last_tick = time.perf_counter()
        self._evaluation_seconds_at_tick = 0.0
        self._pace = _Pace(_PACE_WINDOW * self.seconds)
        self._new_times: list[_StepTime] = []
        """The steps since the last review, which are not yet in `_pace`."""

        # The start, and the preparation of shapes.
        self._first_step: int | None = None
        self._startup_allowance = 0.0
        """The seconds that the start may still take from the budget."""
        self._preparations = 0
        self._has_just_prepared = False

        # The evaluations.
        self._evaluator: Evaluator | None = None
        self._schedule = EvaluationSchedule.never()
        self._has_final_test = False
        self.closing_evaluations = 0.0
        """What is scored after the final evaluation, as a multiple of that."""
        self._cost_in_steps = 0.0
        """How long one evaluation takes. It is kept in steps, to follow the machine's speed."""
        self._cost_timed_at = 0
        """The step at which that was measured, or 0 if it was not."""
        self._pace_when_timed = 0.0
        self._granted_step = 0
        """The latest step for which an evaluation was granted."""
        self._spread_count = 0
        """How many of the evenly spread evaluations have come due."""
        self._evaluation_started = 0.0

    def limit_evaluations(
        self, evaluator: Evaluator, schedule: EvaluationSchedule, final_test: bool
    ) -> None:
        """Count these evaluations against the budget. `due` then says which of them take place."""
        self._evaluator = evaluator
        self._schedule = schedule
        self._has_final_test = final_test

    def due(self, trainer: Trainer) -> bool:
        """Whether the step that was just done is to be evaluated."""
        if trainer.iteration >= self.steps:
            return self._schedule(trainer)
        return trainer.iteration == self._granted_step

    def apply(self, trainer: Trainer) -> None:
        """Give the planned length to the trainer, its loader and its learning-rate schedule."""
        full_warmup = self.solver.WARMUP_ITERS
        warmup = min(full_warmup, max(round(full_warmup * self._shrinkage()), self.steps // 10))
        trainer.max_iter = self.steps
        as_training_loader(trainer.loader).replan(self.steps)
        scheduler = cast(WarmupSchedule, trainer.scheduler)  # No other kind gets a budget.
        scheduler.replan(self.steps, warmup, self._milestones())

    def _shrinkage(self) -> float:
        """The planned length as a fraction of the full schedule's."""
        return self.steps / max(self.longest, 1)

    def _milestones(self) -> list[int]:
        """The steps at which the learning rate drops: the past ones, and the rest as planned."""
        remaining = self.solver.STEPS[len(self._past_drops) :]
        return sorted(self._past_drops + [round(step * self._shrinkage()) for step in remaining])

    def before_train(self, trainer: Trainer) -> None:
        """Count the time that earlier starts spent, and the evaluations that are still to come."""
        if not self.spent:  # A run that had no budget so far has spent what the trainer counted.
            self.spent = (
                trainer.train_seconds + trainer.evaluation_seconds + trainer.checkpoint_seconds
            )
        self._evaluation_seconds_at_tick = trainer.evaluation_seconds
        self._spread_count = self._schedule.spread_count(trainer.iteration, self.steps)

    def before_step(self, trainer: Trainer) -> None:
        """Before the first step, charge the time that the start has taken."""
        if self._first_step is not None:
            return
        self._first_step = trainer.iteration + 1
        self._preparations = trainer.step.preparations
        starting = self._tick(trainer)
        if not trainer.iteration:
            self._refund_slow_scoring(trainer.evaluation_seconds)
        self._startup_allowance = _STARTUP_LIMIT * max(self.seconds - self.spent + starting, 0)
        self._refund_slow_start(starting, has_prepared=bool(self._preparations))

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Time the step. Review the plan now and then, and whenever an evaluation comes due."""
        done = record.iteration
        self._time_step(trainer)
        if done == self._first_step and self._has_just_prepared:
            self._refund_slow_start(self._new_times[-1].seconds, has_prepared=True)
        if done >= self.steps:
            return
        # A new plan moves the evenly spread steps, but each of them is still evaluated once.
        spread_count = self._schedule.spread_count(done, self.steps)
        wants_evaluation = spread_count > self._spread_count or self._schedule.is_periodic(done)
        self._spread_count = max(spread_count, self._spread_count)
        if wants_evaluation or done >= self._next_review:
            self._review(trainer, wants_evaluation)

    def before_evaluation(self, trainer: Trainer) -> None:
        """Start timing the evaluation."""
        self._evaluation_started = time.perf_counter()

    def after_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """Take this evaluation's duration as the cost of the next."""
        if self._pace.times:
            self._set_cost(time.perf_counter() - self._evaluation_started, evaluation.iteration)

    def after_train(self, trainer: Trainer) -> None:
        """Warn if preparing shapes took over half of the budget."""
        if self._pace.preparing_seconds > self.seconds / 2:
            logger.warning(
                "Steps that prepared a shape took %.0f s of SOLVER.MAX_MINUTES, which left "
                "little for training. %s",
                self._pace.preparing_seconds,
                _PREPARE_LESS,
            )

    def _tick(self, trainer: Trainer) -> float:
        """Add the time since the last tick to `spent`. Returns the part that was no evaluation."""
        now = time.perf_counter()
        passed = now - self._last_tick
        evaluating = trainer.evaluation_seconds - self._evaluation_seconds_at_tick
        self._last_tick = now
        self._evaluation_seconds_at_tick = trainer.evaluation_seconds
        self.spent += passed
        return max(passed - evaluating, 1e-6)

    def _time_step(self, trainer: Trainer) -> None:
        """Record how long the last step took, and whether it prepared a shape.

        The step after a preparation is marked too. The host runs ahead of a GPU, so other ranks
        may feel the cost only then.
        """
        has_prepared = trainer.step.preparations != self._preparations
        seconds = self._tick(trainer)
        self._new_times.append(_StepTime(seconds, has_prepared or self._has_just_prepared))
        self._preparations = trainer.step.preparations
        self._has_just_prepared = has_prepared

    def _refund_slow_scoring(self, seconds: float) -> None:
        """Take back as much of the starting weights' `seconds` as would leave too little training.

        The final evaluation is taken to last as long.
        """
        room = max((_TARGET - _MIN_TRAINING) * self.seconds - seconds, 0)
        if seconds > room:
            self.spent -= seconds - room
            logger.warning(
                "Running the starting weights took %.0f s, so this run may overrun "
                "SOLVER.MAX_MINUTES. Raise that, or test on fewer images.",
                seconds,
            )

    def _refund_slow_start(self, seconds: float, has_prepared: bool) -> None:
        """Take back from `spent` what these `seconds` of the start exceed its allowance by."""
        excess = max(seconds - self._startup_allowance, 0)
        self.spent -= excess
        self._startup_allowance -= seconds - excess
        if excess and has_prepared:
            logger.warning(
                "Preparing the step took %.0f s, so this run will overrun SOLVER.MAX_MINUTES. %s",
                seconds,
                _PREPARE_LESS,
            )

    def _review(self, trainer: Trainer, wants_evaluation: bool) -> None:
        """Update the pace and the cost of an evaluation, and have all ranks adopt rank 0's plan."""
        done = trainer.iteration
        channel = trainer.channel
        new_times = self._new_times
        self._new_times = []
        has_prepared = channel.broadcast(self._pace.add(new_times, channel.gather(new_times)))
        self._next_review = done + 1
        if not has_prepared:
            self._next_review += min(done // 8, self.steps // 200)
        if self._evaluator and channel.broadcast(self._needs_cost_estimate(done, wants_evaluation)):
            self._estimate_cost(trainer, self._evaluator)
        self._adopt(trainer, channel.broadcast(self._plan(trainer, wants_evaluation)))

    def _adopt(self, trainer: Trainer, plan: _Plan) -> None:
        """Follow a plan from this step on. The first firm plan and large changes are logged."""
        done = trainer.iteration
        if plan.evaluates_now:
            self._granted_step = done
        differs_much = abs(plan.steps - self.steps) > self.steps / 10
        if plan.is_firm and (not self.is_firm or differs_much):
            logger.info("Planning %d steps for %g minutes", plan.steps, self.solver.MAX_MINUTES)
        if plan.steps != self.steps:
            if self.is_firm:
                self._past_drops = [step for step in self._milestones() if step <= done]
            self.steps = plan.steps
            self.apply(trainer)
        self.is_firm = plan.is_firm

    def _may_become_firm(self) -> bool:
        """Whether enough of the run has been timed to commit to a plan."""
        knows_pace = (
            len(self._pace.times) >= _MIN_PACED_STEPS
            or self._pace.total_seconds >= _MIN_PACED_TIME * self.seconds
        )
        return knows_pace and self.spent >= _FIRM_AFTER * self.seconds

    def _set_cost(self, seconds: float, step: int) -> None:
        """Record that an evaluation takes `seconds`, as measured after `step`."""
        self._cost_timed_at = step
        self._pace_when_timed = self._pace.seconds_per_step()
        self._cost_in_steps = seconds / self._pace_when_timed

    def _needs_cost_estimate(self, done: int, wants_evaluation: bool) -> bool:
        """Whether to time a sample of the test images now.

        That is done once early, and again before a stale cost would decide the run's end. The
        cost follows the number of detections, and is wrong if the speed changed meanwhile.
        """
        if not self._pace.times:
            return False
        if self.is_firm and self._pace.is_unreliable() and not wants_evaluation:
            return False
        if not self._cost_timed_at:
            return wants_evaluation or self._may_become_firm()
        pace = self._pace.seconds_per_step()
        closing_seconds = self._cost_in_steps * pace * (1 + self.closing_evaluations)
        left = _TARGET * self.seconds - self.spent - closing_seconds
        is_old = self._cost_timed_at < done / 2
        has_slowed = 0 < self._pace_when_timed < pace / 1.5
        return self.is_firm and (is_old or has_slowed) and left < _RETIME_WITHIN * self.seconds

    def _estimate_cost(self, trainer: Trainer, evaluator: Evaluator) -> None:
        """Set the cost of an evaluation from the slowest rank's time for a sample of images."""
        trainer.finish_pending()
        started = time.perf_counter()
        with trainer.published():
            forecast = evaluator.forecast(trainer.model, _SAMPLE_TIME * self.seconds)
        seconds = trainer.channel.maximum(round(1000 * (_SCORING_FACTOR * forecast))) / 1000
        if self.solver.TEST_PERIOD and not self._cost_timed_at:
            seconds *= 2  # Those evaluations make a second pass, for the losses.
        self._set_cost(seconds, trainer.iteration)
        trainer.evaluation_seconds += time.perf_counter() - started
        self._tick(trainer)
        if seconds > (1 - _MIN_TRAINING) * self.seconds and self._has_final_test:
            logger.warning(
                "The final evaluation alone takes about %.0f s, so this run will overrun "
                "SOLVER.MAX_MINUTES. Raise that, or test on fewer images.",
                seconds,
            )

    def _plan(self, trainer: Trainer, wants_evaluation: bool) -> _Plan:
        """Decide by this rank's clock how long the run is, and whether this step is evaluated."""
        done = trainer.iteration
        pace = self._pace.seconds_per_step()

        # All of these are in seconds.
        target = _TARGET * self.seconds
        one_evaluation = self._cost_in_steps * pace
        evaluation_limit = _EVALUATION_LIMIT * self.seconds
        evaluates_at_end = self._has_final_test or self._schedule.times or self._schedule.at_end
        final_evaluation = one_evaluation if evaluates_at_end else 0.0
        # The final evaluation counts twice, since the machine may slow down.
        spare = evaluation_limit - trainer.evaluation_seconds - 2 * final_evaluation
        closing = final_evaluation + one_evaluation * self.closing_evaluations

        evaluates_now = (
            wants_evaluation
            and bool(self._pace.times)
            and one_evaluation <= min(spare, target - self.spent - closing)
            # The limit is released as the run goes on, which spreads the evaluations.
            and trainer.evaluation_seconds + one_evaluation <= evaluation_limit * done / self.steps
        )

        if len(self._pace.times) < 2 or (self.is_firm and self._pace.is_unreliable()):
            # There is no pace to go by, so the plan stays unless the time is up.
            is_late = self.spent + closing >= (_TARGET + _TOLERANCE) * self.seconds
            return _Plan(done + 1 if is_late else self.steps, self.is_firm, evaluates_now)

        wanted_count = int(evaluates_now) + self._schedule.between(done, self.steps)
        affordable_count = max(spare, 0) // (one_evaluation or 1)
        reserve = min(wanted_count, affordable_count) * one_evaluation + closing
        reserve = min(reserve, (_TARGET - _MIN_TRAINING) * self.seconds)

        forecast = (self.spent + (self.steps - done) * pace + reserve) / self.seconds
        tolerance = _TOLERANCE + _PACE_ERROR * max(1 - self.spent / self.seconds, 0)
        if self.is_firm and abs(forecast - _TARGET) <= tolerance:
            return _Plan(self.steps, True, evaluates_now)
        steps = done + max(int((target - self.spent - reserve) / pace), 1)
        is_firm = self.is_firm or self._may_become_firm()
        return _Plan(min(steps, self.longest), is_firm, evaluates_now)

    def state_dict(self) -> StateDict:
        """The plan of steps, the time spent, the cost of an evaluation and the past rate drops."""
        return {
            "given": [self.solver.MAX_MINUTES, self.longest],
            "steps": self.steps,
            "settled": self.is_firm,
            "spent": self.spent,
            "evaluation": [self._cost_in_steps, self._cost_timed_at, self._granted_step],
            "drops": list(self._past_drops),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the time spent, and also the plan unless the budget or the schedule is new."""
        self.spent = state["spent"]
        self._cost_in_steps, self._cost_timed_at, self._granted_step = state["evaluation"]
        if state["given"] == [self.solver.MAX_MINUTES, self.longest]:
            self.steps = state["steps"]
            self.is_firm = state["settled"]
            self._past_drops = list(state["drops"])
