import copy

import pytest
import torch
from tiny import tiny_config
from torch import nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver import make_optimizer
from maskrcnn_benchmark.solver.muon import orthogonalised
from maskrcnn_benchmark.weights.optimizer_state import optimizer_state, restore_optimizer

SETTINGS = {"SOLVER.OPTIMIZER": "muon", "SOLVER.BASE_LR": 0.1, "SOLVER.WEIGHT_DECAY": 0.2}


def solver_of(model, kind="muon"):
    return make_optimizer(tiny_config(settings=SETTINGS | {"SOLVER.OPTIMIZER": kind}), model)


def take_step(model, optimizer, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(200, 40), nn.Linear(40, 3))


@pytest.mark.parametrize("shape", [(40, 300), (300, 40), (192, 500)])
@pytest.mark.parametrize("size", [1e-8, 1e6])
def test_singular_values_come_near_one_and_their_vectors_stay(shape, size):
    torch.manual_seed(0)
    given = size * torch.randn(2, *shape) * torch.linspace(0.1, 1, shape[0])[:, None]
    for before, after in zip(given, orthogonalised(given).float()):
        for old, new in zip(*(m.split(64 if len(m) == 192 else 999) for m in (before, after))):
            left, _, right = torch.linalg.svd(old, full_matrices=False)
            values = left.T @ new @ right.T
            assert values.diagonal().min() > 0.6 and values.diagonal().max() < 1.25
            assert (values - values.diagonal().diag()).abs().max() < 0.1
    assert not orthogonalised(torch.zeros(1, *shape)).any()


def test_steps_are_those_of_torchs_muon_and_adamw(model):
    twin, ours = copy.deepcopy(model), solver_of(model)
    start, adam = twin[0].weight.detach().clone(), solver_of(twin, "adamw")
    adam.param_groups[0]["params"].pop(0)
    muon = torch.optim.Muon([twin[0].weight], 0.1, 0.2, 0.9, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        take_step(model, ours, seed)
        take_step(twin, adam, seed)
        muon.step()
    assert (model[0].weight - twin[0].weight).norm() < 0.03 * (twin[0].weight - start).norm()
    torch.testing.assert_close([*model.parameters()][1:], [*twin.parameters()][1:])


@pytest.mark.slow
def test_rows_of_classes_are_left_to_adamw():
    wide = {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 40, "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 64}
    model = build_detection_model(tiny_config(settings=wide))
    groups = solver_of(model).param_groups
    matrices = {p for group in groups if group["is_matrix"] for p in group["params"]}
    box = model.roi_heads.box
    assert [name for name, p in box.named_parameters() if p in matrices] == [
        "feature_extractor.fc6.weight",
        "feature_extractor.fc7.weight",
    ]


def test_it_resumes_exactly_and_only_as_itself(model):
    optimizer = solver_of(model)
    take_step(model, optimizer, 0)
    twin, state = copy.deepcopy((model, optimizer_state(optimizer, model)))
    restore_optimizer(resumed := solver_of(twin), twin, state, "a.pth")
    take_step(model, optimizer, 1)
    take_step(twin, resumed, 1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="another kind of optimizer"):
        restore_optimizer(solver_of(twin, "sgd"), twin, state, "a.pth")
