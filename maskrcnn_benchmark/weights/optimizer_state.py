"""An optimizer's state by parameter name, so that it survives another grouping."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.wrappers import unwrap

OptimizerState = dict[str, Any]
"""An optimizer's `state_dict`, with its parameters' `names` if this project saved it."""
_Value = TypeVar("_Value")

_KIND = {"betas", "trust", "is_matrix"}
"""The settings that tell Adam, LARS and Muon from SGD."""


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters, in the order in which its state numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    """The model's name for each of the optimizer's parameters, or `#N` for one that it lacks."""
    known = {parameter: name for name, parameter in unwrap(model).named_parameters()}
    return [known.get(p, f"#{index}") for index, p in enumerate(_parameters(optimizer))]


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> OptimizerState:
    """The optimizer's `state_dict`, with the names of its parameters under `names`."""
    return {**optimizer.state_dict(), "names": _names(optimizer, model)}


def _saved_names(saved: OptimizerState, optimizer: Optimizer, model: nn.Module) -> list[str]:
    """The name of each parameter in a saved state. They are inferred if it does not state them."""
    if "names" in saved:
        return saved["names"]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes == [len(group["params"]) for group in optimizer.param_groups]:
        return _names(optimizer, model)
    # The original has one group for each trainable parameter, in the model's order.
    return [name for name, p in unwrap(model).named_parameters() if p.requires_grad]


def restore_optimizer(
    optimizer: Optimizer, model: nn.Module, saved: OptimizerState, source: str
) -> None:
    """Give the optimizer the saved momenta and the like, matched by the parameters' names.

    Rates, decays and other settings stay the optimizer's. `source` names the file in errors.
    """
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    names = _saved_names(saved, optimizer, model)
    if len(names) != len(keys):
        raise InputError(
            f"The optimizer in {source} trained {len(keys)} tensors, but this model trains "
            f"{len(names)}. Freeze the same layers, or start a new run from it as MODEL.WEIGHT."
        )
    if _KIND & saved["param_groups"][0].keys() != _KIND & optimizer.param_groups[0].keys():
        raise InputError(
            f"{source} was trained with another kind of optimizer. Restore SOLVER.OPTIMIZER, "
            "or start a new run from it as MODEL.WEIGHT."
        )
    by_name = {name: saved["state"].get(key) for name, key in zip(names, keys, strict=True)}
    state = {}
    named = zip(_names(optimizer, model), _parameters(optimizer))
    for index, (name, parameter) in enumerate(named):
        if entries := by_name.get(name):
            state[index] = {
                k: _laid_out_like(parameter, v, name, source) for k, v in entries.items()
            }
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _laid_out_like(parameter: Tensor, value: _Value, name: str, source: str) -> _Value | Tensor:
    """A copy of a saved state tensor in the parameter's memory layout. Scalars stay as they are.

    Fused optimizers walk a parameter and its state in memory order, so the layouts must agree.
    """
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    if value.shape != parameter.shape:
        raise InputError(
            f"The optimizer state in {source} does not fit {name}. "
            "Start a new run from the file as MODEL.WEIGHT."
        )
    return torch.empty_like(parameter).copy_(value)
