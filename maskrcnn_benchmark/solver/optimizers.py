"""Fused optimizers over a few groups of parameters. The first group has the base rate."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import ParamsT

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.modeling.class_layers import class_layers_of
from maskrcnn_benchmark.modeling.detector import depth_in_body
from maskrcnn_benchmark.modeling.make_layers import AddedLayers
from maskrcnn_benchmark.solver.muon import Muon, ParamGroup, gradients_of
from maskrcnn_benchmark.utils.spelling import select
from maskrcnn_benchmark.utils.wrappers import unwrap

_TIMM_CLIP = 5.0
_LEAST_HIDDEN = 32
_NORMS = (nn.modules.batchnorm._BatchNorm, nn.GroupNorm, nn.LayerNorm)


class LARS(Optimizer):
    """Layer-wise adaptive rate scaling, as MLPerf's ResNet benchmark defines it.

    A step is `v = momentum * v - lr * ratio * (g + decay * w)`, then `w += v`.
    A tensor's ratio is `trust * |w| / (|g| + decay * |w|)`, or 1 if either norm or `trust` is zero.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float, trust: float) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "trust": trust, "weight_decay": 0}
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [p for p in group["params"] if p.grad is not None]:
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Tensor], group: ParamGroup) -> None:
        """Take one step for these `weights` of `group`."""
        gradients = gradients_of(weights)
        decay = group["weight_decay"]
        steps = torch._foreach_add(gradients, weights, alpha=decay)
        if group["trust"]:
            w, g = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
            ratios = torch.where((w > 0) & (g > 0), group["trust"] * w / (g + decay * w), 1)
            torch._foreach_mul_(steps, ratios.unbind())
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, steps, alpha=-group["lr"])
        torch._foreach_add_(weights, velocities)


def _hidden_matrices(model: nn.Module) -> set[str]:
    """The names of the weights that Muon steps: those between two wide layers of features.

    Layers with rows for classes are left out, since those learn at their own pace.
    """
    last = class_layers_of(model)
    return {
        f"{name}.weight".lstrip(".")
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
        and name not in last
        and min(layer.weight.flatten(1).shape) >= _LEAST_HIDDEN
    }


class _GroupKey(NamedTuple):
    """What the parameters of one group have in common."""

    lr_factor: float
    is_bias: bool
    in_norm: bool
    is_matrix: bool


def _lr_factors(options: Config, model: nn.Module) -> dict[str, float]:
    """Each parameter's factor of the base rate by SOLVER.LR_FACTORS, by its name."""
    factors = {name: 1.0 for name, _ in model.named_parameters()}
    for entry in options.LR_FACTORS:
        pattern, number = entry.split("=")
        for name in select(factors, [pattern.strip()], "SOLVER.LR_FACTORS"):
            factors[name] *= float(number)
    return factors


def _added_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of the layers that start fresh whatever the weights are."""
    added = (module for module in model.modules() if isinstance(module, AddedLayers))
    return {parameter for module in added for parameter in module.parameters()}


def _added_factor(options: Config) -> float:
    """The factor that raises the base rate to SOLVER.HEADS_LR, for the optimizers that it suits."""
    if options.OPTIMIZER not in ("adam", "adamw", "muon") or not options.BASE_LR:
        return 1.0
    return max(options.HEADS_LR / options.BASE_LR, 1.0)


def _parameter_groups(options: Config, model: nn.Module) -> list[ParamGroup]:
    """Group the trainable parameters by their rate and weight decay. `options` is SOLVER."""
    in_norms: set[nn.Parameter] = set()
    if options.WEIGHT_DECAY_NORM >= 0:
        for module in model.modules():
            if isinstance(module, _NORMS):
                in_norms.update(module.parameters())
    factors = _lr_factors(options, model)
    matrices = _hidden_matrices(model) if options.OPTIMIZER == "muon" else set()
    added = _added_parameters(model)

    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        depth = depth_in_body(model, name)
        factor = factors[name]
        if depth is not None:
            factor *= options.BACKBONE_LR_FACTOR * options.LAYER_DECAY**depth
        elif parameter in added:
            factor *= _added_factor(options)
        is_matrix = name in matrices and (options.MUON_LAYERS == "all" or parameter in added)
        # LARS treats the scales of norms as it does biases.
        is_bias = parameter.dim() <= 1 if options.OPTIMIZER == "lars" else "bias" in name
        members[_GroupKey(factor, is_bias, parameter in in_norms, is_matrix)].append(parameter)

    groups = []
    for key in sorted(members, key=lambda k: (k.lr_factor != 1, k.is_bias, k.in_norm, k.is_matrix)):
        decay = options.WEIGHT_DECAY_BIAS if key.is_bias else options.WEIGHT_DECAY
        group: ParamGroup = {
            "params": members[key],
            "lr": options.BASE_LR * key.lr_factor * (options.BIAS_LR_FACTOR if key.is_bias else 1),
            "weight_decay": options.WEIGHT_DECAY_NORM if key.in_norm else decay,
        }
        if key.is_matrix:
            group["is_matrix"] = True
        groups.append(group)
    return groups


def make_optimizer(cfg: Config, model: nn.Module) -> Optimizer:
    """The optimizer that SOLVER describes, for the model's trainable parameters."""
    options = rescaled(cfg).SOLVER
    groups = _parameter_groups(options, model)
    if options.OPTIMIZER == "lars":
        for group in groups:
            group["trust"] = options.LARS_TRUST if group["params"][0].dim() > 1 else 0.0
        return LARS(groups, options.BASE_LR, options.MOMENTUM, options.LARS_TRUST)
    if options.OPTIMIZER == "muon":
        return Muon(groups, options.BASE_LR, options.MOMENTUM)
    fused = all(p.device.type in ("cpu", "cuda") for group in groups for p in group["params"])
    if options.OPTIMIZER != "sgd":
        kind = AdamW if options.OPTIMIZER == "adamw" else Adam
        return kind(groups, options.BASE_LR, fused=fused)
    nesterov = options.NESTEROV and options.MOMENTUM > 0
    optimizer = SGD(groups, options.BASE_LR, options.MOMENTUM, nesterov=nesterov, fused=fused)
    optimizer.register_step_pre_hook(start_momentum_at_zero)
    return optimizer


def start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """Create the momentum buffers, which fused SGD leaves unset if it skips its first step."""
    for group in optimizer.param_groups:
        if not group["momentum"]:
            continue
        for parameter in group["params"]:
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def gradient_limit(cfg: Config, model: nn.Module) -> float:
    """The cap on the gradient's norm, or 0. timm's ResNets diverge under plain SGD without one.

    The model learns from its starting weights whether it `needs_clipping`.
    """
    if cfg.SOLVER.CLIP_GRAD_NORM >= 0:
        return cfg.SOLVER.CLIP_GRAD_NORM
    return _TIMM_CLIP if getattr(unwrap(model), "needs_clipping", False) else 0.0
