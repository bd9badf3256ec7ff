import numpy as np
import pytest
import torch
from torch import nn

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    return nn.Sequential(*layers).double()


def rates(cfg, steps):
    optimizer = make_optimizer(cfg, network())
    scheduler = make_lr_scheduler(cfg, optimizer)
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


def test_lars_follows_mlperfs_formula():
    model, decay = network(), 0.01
    model[2].weight.data.zero_()
    cfg = load_config("pretrain/resnet50_mlperf", ["SOLVER.WEIGHT_DECAY", decay])
    optimizer = make_optimizer(cfg, model)
    weights = [p.detach().numpy().copy() for p in model.parameters()]
    velocities = [np.zeros_like(w) for w in weights]
    for rate in (0.5, 3.0, 0.1):
        for group in optimizer.param_groups:
            group["lr"] = rate
        for parameter, w, v in zip(model.parameters(), weights, velocities):
            parameter.grad = torch.randn_like(parameter) * (parameter is not model[3].weight)
            step = g = parameter.grad.numpy()
            if w.ndim > 1:
                size, slope = np.linalg.norm(w), np.linalg.norm(g)
                trust = 0.001 * size / (slope + decay * size) if size and slope else 1
                step = trust * (g + decay * w)
            v[:] = 0.9 * v - rate * step
            w += v
        optimizer.step()
        for parameter, w in zip(model.parameters(), weights):
            np.testing.assert_allclose(parameter.detach(), w, rtol=1e-12)


def test_polynomial_decay():
    cfg = load_config("pretrain/resnet50_mlperf", ["SOLVER.MAX_ITER", 50, "SOLVER.WARMUP_ITERS", 8])
    wanted = [10.5 * t / 8 for t in range(8)]
    wanted += [(10.5 - 1e-4) * (1 - t / 43) ** 2 + 1e-4 for t in range(44)] + [1e-4]
    assert list(rates(cfg, 53)) == pytest.approx(wanted, rel=1e-12)


def test_one_cycle():
    wanted = [t / 230 if t < 230 else 1 - 0.975 * (t - 230) / 770 for t in range(1001)]
    found = list(rates(load_config("pretrain/cifar10_speedrun"), 1001))
    assert found == pytest.approx([1.76 / 512 * share for share in wanted], rel=1e-12)


def test_the_speed_runs_update_is_nesterovs_with_faster_biases():
    ours, theirs = network(), network()
    optimizer = make_optimizer(load_config("pretrain/cifar10_speedrun"), ours)
    rate, decay = 1.76 / 512, 1.08 * 6.45e-4 * 512
    groups = [
        {"params": [p], "lr": rate * factor, "weight_decay": decay / factor}
        for name, p in theirs.named_parameters()
        for factor in [58 if "bias" in name else 1]
    ]
    reference = torch.optim.SGD(groups, momentum=0.85, nesterov=True)
    for _ in range(3):
        for own, other in zip(ours.parameters(), theirs.parameters()):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-6)
