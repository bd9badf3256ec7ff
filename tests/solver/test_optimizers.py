import pytest
import torch
from tiny import tiny_config
from torch import nn

from maskrcnn_benchmark.solver import make_optimizer

RATES = {
    "SOLVER.BASE_LR": 0.1,
    "SOLVER.BIAS_LR_FACTOR": 3.0,
    "SOLVER.WEIGHT_DECAY": 0.02,
    "SOLVER.WEIGHT_DECAY_BIAS": 0.005,
    "SOLVER.MOMENTUM": 0.8,
}


def optimizer_of(model, kind="sgd"):
    return make_optimizer(tiny_config(settings=RATES | {"SOLVER.OPTIMIZER": kind}), model)


def rate_and_decay(name):
    return (0.3, 0.005) if "bias" in name else (0.1, 0.02)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1)).double()


def test_biases_have_their_own_settings_and_frozen_layers_none(model):
    model[0].requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = optimizer_of(model).param_groups
    assert [[names[p] for p in group["params"]] for group in groups] == [
        ["1.weight", "2.weight"],
        ["1.bias", "2.bias"],
    ]
    assert [group["lr"] for group in groups] == pytest.approx([0.1, 0.3])
    assert [group["weight_decay"] for group in groups] == [0.02, 0.005]


def test_a_model_without_biases_has_one_group():
    assert len(optimizer_of(nn.Linear(2, 2, bias=False)).param_groups) == 1


def test_sgd_follows_its_formula(model):
    optimizer = optimizer_of(model)
    expected = {name: p.detach().clone() for name, p in model.named_parameters()}
    velocity = dict.fromkeys(expected, 0.0)
    for _ in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter)
            rate, decay = rate_and_decay(name)
            velocity[name] = 0.8 * velocity[name] + parameter.grad + decay * expected[name]
            expected[name] = expected[name] - rate * velocity[name]
        optimizer.step()
    torch.testing.assert_close(dict(model.state_dict()), expected)


@pytest.mark.parametrize("kind", ["adam", "adamw"])
def test_the_first_step_of_adam_follows_its_formula(model, kind):
    optimizer, expected = optimizer_of(model, kind), {}
    for name, parameter in model.named_parameters():
        parameter.grad, before = torch.randn_like(parameter), parameter.detach()
        rate, decay = rate_and_decay(name)
        inside, outside = (decay, 0) if kind == "adam" else (0, decay)
        gradient = parameter.grad + inside * before
        expected[name] = before - rate * (gradient / (gradient.abs() + 1e-8) + outside * before)
    optimizer.step()
    torch.testing.assert_close(dict(model.state_dict()), expected)


def test_an_overflow_in_the_first_step_leaves_no_momentum():
    model = nn.Linear(64, 64, bias=False)
    optimizer, scaler = optimizer_of(model), torch.amp.GradScaler("cpu")
    before = model.weight.detach().clone()
    scaler.scale(model.weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert torch.equal(model.weight, before)
    assert not optimizer.state[model.weight]["momentum_buffer"].any()
