"""Muon (Jordan et al.): a matrix steps along its momentum with all singular values near one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from maskrcnn_benchmark.utils.devices import resolve_dtype

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_BLOCK = 64
"""Rows are made orthogonal in blocks of this many, whose cost stays linear in the weights."""
_ADAM_STEP = 0.2
"""The usual root mean square of an AdamW step, which Muon's is scaled to. So they share a rate."""


ParamGroup = dict[str, Any]
"""One of an optimizer's `param_groups`: its parameters and their settings."""


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of those `weights` that have one."""
    return [weight.grad for weight in weights if weight.grad is not None]


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` [N, rows, columns] near one, by Newton-Schulz steps.

    The iteration is stable in bfloat16.
    """
    shape = matrices.shape
    if shape[1] > shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices.reshape(-1, shape[1] if shape[1] % _BLOCK else _BLOCK, shape[2])
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    if resolve_dtype("auto", x.device) == torch.bfloat16:
        x = x.bfloat16()
    a, b, c = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a)
    return x.reshape(shape)


class Muon(Optimizer):
    """An optimizer that takes Muon's step, with Nesterov momentum, in groups with `is_matrix`.

    The other groups take AdamW's.
    """

    can_be_captured = True
    """A rate may be a tensor, and a step reads nothing back from the device."""

    def __init__(self, params: ParamsT, lr: float, momentum: float) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": 0, "is_matrix": False}
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update the groups of matrices with Muon, and the other groups with Adam."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            if not weights:
                continue
            if group["is_matrix"]:
                self._step_matrices(weights, group)
            else:
                self._step_adam(weights, group)
        return loss

    def _state_tensors(self, weights: list[Tensor], name: str) -> list[Tensor]:
        """Each weight's state called `name`, which starts at zero."""
        for weight in weights:
            if name not in self.state[weight]:
                zeros = torch.zeros((), device=weight.device)
                self.state[weight][name] = zeros if name == "step" else torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def _step_adam(self, weights: list[Tensor], group: ParamGroup) -> None:
        """Take AdamW's step for these `weights` of `group`."""
        means = self._state_tensors(weights, "exp_avg")
        squares = self._state_tensors(weights, "exp_avg_sq")
        # Loading a state leaves the counts on the CPU, where the fused kernel cannot read them.
        for weight, count in zip(weights, self._state_tensors(weights, "step"), strict=True):
            self.state[weight]["step"] = count.to(weight.device)
        counts = self._state_tensors(weights, "step")
        adamw(
            weights,
            gradients_of(weights),
            means,
            squares,
            [],
            counts,
            fused=weights[0].device.type in ("cpu", "cuda"),
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            capturable=group.get("capturable", False),
        )

    def _step_matrices(self, weights: list[Tensor], group: ParamGroup) -> None:
        """Take Muon's step for these `weights`. Those of one shape are orthogonalised together."""
        rate = group["lr"]
        gradients = gradients_of(weights)
        velocities = self._state_tensors(weights, "momentum_buffer")
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        lookaheads = torch._foreach_lerp(gradients, velocities, group["momentum"])
        by_shape = defaultdict(list)
        for weight, lookahead in zip(weights, lookaheads, strict=True):
            matrix = lookahead.flatten(1)
            by_shape[matrix.shape].append((weight, matrix))

        moved = []
        steps = []
        for shape, pairs in by_shape.items():
            directions = orthogonalised(torch.stack([matrix for _, matrix in pairs]))
            directions = directions.to(weights[0].dtype, memory_format=torch.contiguous_format)
            directions *= rate * (_ADAM_STEP * max(shape) ** 0.5)
            for (weight, _), direction in zip(pairs, directions, strict=True):
                moved.append(weight)
                steps.append(direction.reshape_as(weight))
        torch._foreach_mul_(moved, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(moved, steps)
