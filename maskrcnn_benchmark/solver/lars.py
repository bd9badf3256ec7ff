"""Layer-wise adaptive rate scaling, as MLPerf's ResNet benchmark defines it."""

from typing import Any

import torch
from torch.optim import Optimizer


class LARS(Optimizer):
    """`v = momentum * v - lr * ratio * (g + decay * w)`, then `w += v`.

    A tensor's ratio is `trust * |w| / (|g| + decay * |w|)`, or 1 if either norm or `trust` is zero.
    """

    def __init__(self, params: Any, lr: float, momentum: float, trust: float) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "trust": trust, "weight_decay": 0}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [p for p in group["params"] if p.grad is not None]:
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        gradients, decay = [p.grad for p in weights], group["weight_decay"]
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
