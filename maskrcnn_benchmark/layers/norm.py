"""Normalisation layers, and the choice between them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.sync_norm import CpuSyncBatchNorm


class FrozenBatchNorm2d(nn.Module):
    """Batch norm with fixed statistics and scales. As in the original, `eps` starts at zero."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        self.eps = 0.0
        self.register_buffer("weight", torch.ones(n))
        self.register_buffer("bias", torch.zeros(n))
        self.register_buffer("running_mean", torch.zeros(n))
        self.register_buffer("running_var", torch.ones(n))

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, torch.addcmul(self.bias, self.running_mean, scale, value=-1)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = (values.to(x.dtype)[:, None, None] for values in self.scale_and_shift())
        return torch.addcmul(shift, x, scale)

    def adopt(self, conventions: dict[str, Any]) -> None:
        self.eps = conventions.get("MODEL.FROZEN_BN_EPS", self.eps)


@dataclass(frozen=True)
class Norm:
    """Makes norm layers of one kind: FrozenBN, BN, SyncBN or GN."""

    kind: str
    frozen_eps: float = 0.0
    groups: int = 32
    channels_per_group: int = -1
    group_eps: float = 1e-5
    on_cpu: bool = False

    def __call__(self, channels: int) -> nn.Module:
        if self.kind == "FrozenBN":
            layer = FrozenBatchNorm2d(channels)
            layer.eps = self.frozen_eps
            return layer
        if self.kind == "GN":
            return nn.GroupNorm(self.group_count(channels), channels, self.group_eps)
        synchronised = CpuSyncBatchNorm if self.on_cpu else nn.SyncBatchNorm
        return {"BN": nn.BatchNorm2d, "SyncBN": synchronised}[self.kind](channels)

    def group_count(self, channels: int) -> int:
        by_size = self.channels_per_group > 0
        divisor = self.channels_per_group if by_size else self.groups
        if divisor <= 0 or channels % divisor:
            key = "DIM_PER_GP" if by_size else "NUM_GROUPS"
            raise InputError(
                f"MODEL.GROUP_NORM.{key} is {divisor}, but a layer has {channels} channels. "
                "Choose a value that divides them."
            )
        return channels // divisor if by_size else divisor
