"""The real loop and hooks on a simulated clock, with steps and evaluations that only take time."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.engine import evaluator, loop
from maskrcnn_benchmark.engine.hooks import budget, validation
from maskrcnn_benchmark.engine.hooks.budget import TimeBudget
from maskrcnn_benchmark.engine.hooks.validation import EvaluationSchedule, FinalTest, Validation
from maskrcnn_benchmark.engine.steps.plain import StepOptions
from maskrcnn_benchmark.solver import make_lr_scheduler
from maskrcnn_benchmark.weights.migrations import migrate_trainer_state

SECONDS, LONGEST = 600, 5000
SPEEDS = {
    "steady": lambda now: 1,
    "slows for good": lambda now: 1 if now < 200 else 3,
    "slows late": lambda now: 1 if now < 400 else 2,
    "slow stretch": lambda now: 4 if 150 < now < 300 else 1,
    "speeds up": lambda now: 3 if now < 150 else 1,
}


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (loop, budget, validation, evaluator):
        monkeypatch.setattr(module, "time", clock)
    return clock


class Simulated(loop.Hook):
    """The step, the evaluator and a hook of a run whose steps take about a second."""

    device, options, preparations = torch.device("cpu"), StepOptions(), 0

    def __init__(self, clock, cost, slowness=SPEEDS["steady"], times=5, period=0, stop=0):
        self.clock, self.cost, self.slowness, self.stop = clock, cost, slowness, stop
        self.random, self.evaluated, self.rates = random.Random(0), [], []
        settings = {"MAX_MINUTES": SECONDS / 60, "MAX_ITER": LONGEST, "STEPS": (3750,)}
        cfg = tiny_config(settings={f"SOLVER.{key}": value for key, value in settings.items()})
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1.0)
        self.budget = TimeBudget(cfg.SOLVER, LONGEST)
        self.budget.limit_evaluations(self, EvaluationSchedule([(0, period)], times, False), True)
        tests = Validation(self, SimpleNamespace(write=lambda *_: None), self.budget.due, {})
        hooks = [self.budget, self, tests, FinalTest(tests)]
        scheduler, batches = make_lr_scheduler(cfg, self.optimizer), [([], [], None)] * LONGEST
        self.trainer = loop.Trainer(self, scheduler, batches, LONGEST, 0, hooks)

    def run(self):
        self.budget.apply(self.trainer)
        self.trainer.run()
        return self

    def resume(self, step, state):
        self.trainer.iteration = step
        self.trainer.scheduler.load_state_dict({"last_epoch": step})
        self.trainer.load_state_dict(state)
        return self.run()

    def work(self, seconds):
        for _ in range(10):
            self.clock.now += seconds / 10 * self.slowness(self.clock.now)

    def __call__(self, images, targets):
        self.optimizer.step()
        self.work(self.random.uniform(0.6, 1.2) if self.rates else 8)

    def after_step(self, trainer, record):
        self.work(0.1)
        self.rates.append(record.lr)
        if record.iteration == self.stop:
            trainer.status, self.saved = "interrupted", copy.deepcopy(trainer.state_dict())

    def forecast(self, model, seconds):
        self.work(min(seconds, self.cost))
        return self.cost * self.slowness(self.clock.now)

    def detect(self, model):
        self.evaluated.append(self.trainer.iteration)
        self.work(self.cost)

    def score(self, shares):
        return {"val": {}}

    def conclude(self, shares, results):
        pass


class Preparing(Simulated):
    """Steps take 0.2 s, and those in `new` take `each` seconds more, for a new shape."""

    def __init__(self, clock, new, each, at_start=0, **more):
        super().__init__(clock, 2, **more)
        self.new, self.each, self.at_start = new, each, at_start

    def before_train(self, trainer):
        self.preparations += bool(self.at_start)
        self.work(self.at_start)

    def __call__(self, images, targets):
        self.optimizer.step()
        self.preparations += self.iteration in self.new
        self.work(0.1 + self.each * (self.iteration in self.new))

    def check_schedule(self, seconds_of_steps):
        """The time went into steps, and the rate dropped once, after three quarters of them."""
        steps = self.trainer.iteration
        assert steps == pytest.approx((seconds_of_steps - 0.03 * SECONDS - 5 * 2) / 0.2, rel=0.07)
        assert self.rates.count(1.0) == pytest.approx(0.75 * steps, rel=0.05)
        assert self.rates[2:] == sorted(self.rates[2:], reverse=True)


NEW_SHAPES = (0, 1, 2, 3, 5, 6, 8, 11, 12, 40)


@pytest.mark.parametrize("each", [5, 20, 28])
def test_steps_that_prepare_a_shape_do_not_set_the_pace(clock, each, caplog):
    run = Preparing(clock, NEW_SHAPES, each).run()
    run.check_schedule(SECONDS - len(NEW_SHAPES) * each)
    assert 0.9 * SECONDS <= clock.now <= SECONDS and len(run.evaluated) == 5
    assert "Raise that" not in caplog.text


@pytest.mark.parametrize("delay", [0, 1])
def test_nor_do_those_that_wait_for_another_ranks_shape(clock, delay):
    first, other, sent = Preparing(clock, (), 0), TimeBudget(tiny_config().SOLVER, LONGEST), []
    other_step = SimpleNamespace(preparations=0)
    other_trainer = SimpleNamespace(step=other_step, evaluation_seconds=0.0, iteration=0)
    other.spent = 1.0
    other.before_train(other_trainer)
    other.before_step(other_trainer)

    class OtherRank(loop.Hook):
        def before_step(self, trainer):
            first.work(20 * (trainer.iteration - delay in NEW_SHAPES))
            other_step.preparations += trainer.iteration in NEW_SHAPES
            other._time_step(other_trainer)

    def gather(own):
        sent[:], other._new_times = other._new_times, []
        return [own, sent]

    first.trainer.hooks.append(OtherRank())
    first.trainer.channel.gather = gather
    first.run().check_schedule(SECONDS - len(NEW_SHAPES) * 20)


def test_a_resumed_run_prepares_its_shapes_again_and_keeps_its_rate(clock):
    first = Preparing(clock, (), 0, stop=1000).run()
    second = Preparing(clock, [1000 + step for step in NEW_SHAPES], 10)
    second.rates = list(first.rates)
    second.resume(1000, first.saved).check_schedule(SECONDS - len(NEW_SHAPES) * 10)


@pytest.mark.parametrize(("at_start", "counted"), [(200, 200), (900, 300)])
@pytest.mark.parametrize("is_in_step", [False, True])
def test_preparing_at_the_start_takes_at_most_half_the_budget(
    clock, caplog, at_start, counted, is_in_step
):
    run = Preparing(clock, (0,), at_start) if is_in_step else Preparing(clock, (), 0, at_start)
    run.run().check_schedule(SECONDS - counted)
    assert ("will overrun" in caplog.text) == (at_start > counted)


def test_a_run_that_only_prepares_shapes_ends_in_time_and_says_so(clock, caplog):
    Preparing(clock, range(LONGEST), 10).run()
    assert SECONDS <= clock.now <= 1.05 * SECONDS and "left little for training" in caplog.text


@pytest.mark.parametrize("speed", SPEEDS)
@pytest.mark.parametrize("cost", [1, 12, 30])
@pytest.mark.parametrize(("times", "period"), [(5, 0), (0, 10)])
def test_the_budget_is_kept_and_spent_on_training(clock, speed, cost, times, period):
    run = Simulated(clock, cost, SPEEDS[speed], times, period).run()
    assert 0.9 * SECONDS <= clock.now <= 1.05 * SECONDS
    assert len(run.evaluated) * cost <= SECONDS / 5
    if speed != "slows for good":  # No plan foresees that an evaluation takes thrice as long.
        assert run.trainer.evaluation_seconds <= SECONDS / 5
    assert run.evaluated[-1] == run.trainer.iteration
    assert run.rates[2:] == sorted(run.rates[2:], reverse=True) and run.rates[-1] < 1


@pytest.mark.parametrize(("cost", "count"), [(1, 5), (12, 5), (30, 2), (60, 1), (300, 1)])
def test_evaluations_are_thinned_only_as_needed(clock, cost, count):
    run = Simulated(clock, cost).run()
    assert len(run.evaluated) == count and 0.9 * SECONDS <= clock.now <= 1.05 * SECONDS


@pytest.mark.parametrize("cost, overruns", [(20, False), (150, False), (300, True), (700, True)])
def test_scoring_the_start_is_in_the_budget_and_leaves_some_training(clock, caplog, cost, overruns):
    run = Simulated(clock, cost)
    run.trainer.hook_of(Validation).scores_start = True
    run.run()
    assert run.evaluated[0] == 0 and run.trainer.train_seconds > 0.15 * SECONDS
    assert (clock.now > SECONDS) == overruns == ("overrun" in caplog.text)


def test_a_final_pass_that_cannot_fit_leaves_some_training(clock, caplog):
    run = Simulated(clock, 900).run()
    assert len(run.evaluated) == 1 and clock.now - 900 == pytest.approx(SECONDS / 4, rel=0.1)
    assert "will overrun" in caplog.text


@pytest.mark.parametrize("is_old", [False, True])
def test_a_resumed_run_keeps_its_plan(clock, is_old):
    first = Simulated(clock, 10, stop=300).run()
    state, before = first.saved["hooks"]["TimeBudget"], clock.now
    if is_old:
        state = {key: state[key] for key in ("given", "steps", "settled")}
        first.saved |= {"hooks": {"TimeBudget": state}, "checkpoint_seconds": 30.0}
        first.saved = migrate_trainer_state(first.saved, {}, 300)
    clock.now = 10_000
    second = Simulated(clock, 10)
    second.rates.append(1.0)
    second.resume(300, first.saved)
    assert second.trainer.iteration == state["steps"]
    assert len(first.evaluated + second.evaluated) == 5
    assert 0.9 * SECONDS <= before + clock.now - 10_000 <= 1.05 * SECONDS


def test_a_rank_with_another_clock_follows_the_first(clock):
    first, sent = Simulated(clock, 30, SPEEDS["slow stretch"]), []
    first.trainer.channel.broadcast = lambda value: sent.append(value) or value
    first.run()
    second = Simulated(clock, 1, lambda now: 7)
    second.trainer.channel.broadcast = lambda value: sent.pop(0)
    second.run()
    assert (second.evaluated, second.rates, sent) == (first.evaluated, first.rates, [])


@pytest.mark.slow
def test_a_sample_forecasts_the_pass_and_changes_no_weight(
    clock, maskrcnn, shapes, tmp_path, monkeypatch
):
    def slowly(self, found):
        clock.now += 7
        return found

    def forecast(*arguments):
        forecasts.append(real(*arguments))
        return forecasts[-1]

    real, forecasts = evaluator.Evaluator.forecast, []
    monkeypatch.setattr(evaluator.Evaluator, "_per_image", slowly)
    monkeypatch.setattr(evaluator.Evaluator, "forecast", forecast)
    weights = []
    for minutes in (0, 10):
        settings = THIN | shapes | {"OUTPUT_DIR": tmp_path / str(minutes), "SOLVER.MAX_ITER": 2}
        settings |= {"SOLVER.MAX_MINUTES": minutes, "SOLVER.EVALUATIONS": 2}
        settings |= {"MODEL.RESNETS.NORM": "BN"}
        model = "--config-file", "e2e_mask_rcnn_R_18_FPN_1x"
        assert maskrcnn("train", *model, *words(settings))[0] == 0
        weights.append(torch.load(tmp_path / f"{minutes}/model_final.pth")["model"])
    assert forecasts == [3 * 7]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
