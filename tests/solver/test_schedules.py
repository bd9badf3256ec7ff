import math

import pytest
import torch
from tiny import tiny_config

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.solver import WarmupMultiStepLR, make_lr_scheduler, make_optimizer

SOLVER = {"BASE_LR": 0.1, "MAX_ITER": 12, "STEPS": (3, 8), "GAMMA": 0.5, "WARMUP_ITERS": 5}


def schedule(**options):
    cfg = tiny_config(settings={f"SOLVER.{k}": v for k, v in (SOLVER | options).items()})
    return make_lr_scheduler(cfg, make_optimizer(cfg, torch.nn.Linear(1, 1)))


def rates(scheduler, steps, group=0):
    seen = []
    for _ in range(steps):
        seen.append(scheduler.optimizer.param_groups[group]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(("group", "base"), [(0, 0.1), (1, 0.2)])
@pytest.mark.parametrize(
    ("method", "warm"),
    [
        ("linear", lambda base, t: base * (0.01 * (1 - t / 5) + t / 5)),
        ("constant", lambda base, t: base * 0.01),
        ("mlperf_linear", lambda base, t: base - (5 - t) * 0.01),
    ],
)
def test_multistep_follows_its_formula(method, warm, group, base):
    expected = [
        (warm(base, t) if t < 5 else base) * 0.5 ** ((t >= 3) + (t >= 8)) for t in range(12)
    ]
    scheduler = schedule(WARMUP_METHOD=method, WARMUP_FACTOR=0.01)
    assert rates(scheduler, 12, group) == pytest.approx(expected)


def test_cosine_falls_to_zero_and_stays_there():
    expected = [0.1 * math.cos(math.pi * t / 24) ** 2 for t in range(12)] + [0, 0]
    assert rates(schedule(LR_SCHEDULE="cosine", WARMUP_ITERS=0), 14) == pytest.approx(expected)


def test_the_warm_up_of_mlperf_is_never_negative():
    scheduler = schedule(WARMUP_METHOD="mlperf_linear", WARMUP_FACTOR=0.03)
    assert rates(scheduler, 3) == pytest.approx([0, 0, 0.01])


@pytest.mark.parametrize("changes", [{}, {"STEPS": (6,), "BASE_LR": 0.4}])
def test_a_restored_schedule_goes_on_under_its_own_settings(changes):
    first, second = schedule(), schedule(**changes)
    rates(first, 4)
    second.load_state_dict(first.state_dict())
    assert rates(second, 8) == rates(schedule(**changes), 12)[4:]


def test_bad_settings_are_named():
    optimizer = schedule().optimizer
    with pytest.raises(InputError, match=r"SOLVER.STEPS must ascend.*\(8, 3\)"):
        WarmupMultiStepLR(optimizer, [8, 3])
    with pytest.raises(InputError, match=r"linear.*not 'slow'"):
        WarmupMultiStepLR(optimizer, [3], warmup_method="slow")
