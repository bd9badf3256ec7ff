"""Normalisation layers, and the choice between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.native import AutogradContext
from maskrcnn_benchmark.utils import comm


def scale_and_shift(statistics: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """The factor and offset [C] that a batch norm with fixed `statistics` amounts to.

    The statistics are its weight, bias, running mean and running variance.
    """
    gain, bias, mean, variance = statistics
    scale = gain * (variance + eps).rsqrt()
    return scale, torch.addcmul(bias, mean, scale, value=-1)


class FrozenBatchNorm2d(nn.Module):
    """Batch norm with fixed statistics and scales. As in the original, `eps` starts at zero."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        self.eps = 0.0
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full((n,), float(value)))

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *rest: Any, **named: Any
    ) -> None:
        """Also take the state of a batch norm that was trained, which has counted its batches."""
        state_dict.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"

    def statistics(self) -> list[Tensor]:
        """The weight, bias, running mean and running variance."""
        return [self.weight, self.bias, self.running_mean, self.running_var]

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """The factor and offset [C] that this layer applies to each channel."""
        return scale_and_shift(self.statistics(), self.eps)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = (values.to(x.dtype)[:, None, None] for values in self.scale_and_shift())
        return torch.addcmul(shift, x, scale)

    def adopt(self, conventions: dict[str, Any]) -> None:
        """Take the `eps` that the loaded weights were trained with."""
        self.eps = conventions.get("MODEL.FROZEN_BN_EPS", self.eps)


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel of a map."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply layer norm over the channels of each pixel of [N, C, H, W]."""
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class LevelNorms(nn.ModuleList):
    """Batch norm with one scale and shift, but separate statistics for each pyramid level."""

    def __init__(self, norm: "Norm", channels: int, levels: int) -> None:
        """Build one norm for each pyramid level, with a weight and a bias that all share."""
        super().__init__(norm(channels) for _ in range(levels))
        for level in self:
            level.weight = level.bias = None  # type: ignore[assignment]
        self.weight, self.bias = (
            nn.Parameter(torch.ones(channels)),
            nn.Parameter(torch.zeros(channels)),
        )
        self.level = 0
        """The level of the next input. The caller sets it."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalise with the current level's statistics, then apply the shared weight and bias."""
        return torch.addcmul(
            self.bias[:, None, None], self[self.level](x), self.weight[:, None, None]
        )


@dataclass(frozen=True)
class Norm:
    """Makes norm layers of one kind: FrozenBN, BN, SyncBN, GN or LN."""

    kind: str
    frozen_eps: float = 0.0
    groups: int = 32
    channels_per_group: int = -1
    group_eps: float = 1e-5
    on_cpu: bool = False

    def __call__(self, channels: int) -> nn.Module:
        """Build a normalisation layer of this kind for that many channels."""
        if self.kind == "FrozenBN":
            layer = FrozenBatchNorm2d(channels)
            layer.eps = self.frozen_eps
            return layer
        if self.kind == "GN":
            return nn.GroupNorm(self.group_count(channels), channels, self.group_eps)
        if self.kind == "LN":
            return ChannelNorm(channels, 1e-6)
        synchronised = CpuSyncBatchNorm if self.on_cpu else nn.SyncBatchNorm
        return {"BN": nn.BatchNorm2d, "SyncBN": synchronised}[self.kind](channels)

    def group_count(self, channels: int) -> int:
        """The number of groups in a group norm of `channels`. Raises InputError if they do not
        divide.
        """
        by_size = self.channels_per_group > 0
        divisor = self.channels_per_group if by_size else self.groups
        if divisor <= 0 or channels % divisor:
            key = "DIM_PER_GP" if by_size else "NUM_GROUPS"
            raise InputError(
                f"MODEL.GROUP_NORM.{key} is {divisor}, but a layer has {channels} channels. "
                "Choose a value that divides them."
            )
        return channels // divisor if by_size else divisor


class _SumOverRanks(torch.autograd.Function):
    """A sum over all ranks that can be differentiated."""

    @staticmethod
    def forward(ctx: AutogradContext, values: Tensor) -> Tensor:
        """Sum the values over all ranks."""
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> Tensor:
        """Sum the gradient over all ranks."""
        return _SumOverRanks.apply(gradient)


class CpuSyncBatchNorm(nn.BatchNorm2d):
    """Batch norm over all ranks without a GPU, which torch's local_count needs.

    It has the state of `nn.SyncBatchNorm`, whose subclasses DDP refuses on the CPU. In training
    every rank must call it, if only with an empty batch.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor) -> Tensor:
        """Apply batch norm, in training with the statistics of all ranks' batches."""
        if not self.training or comm.get_world_size() == 1:
            return super().forward(x)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        count, mean, variance = _moments(wide)
        with torch.no_grad():
            self.num_batches_tracked.add_(1)
            if count > 1:
                self.running_mean.lerp_(mean.to(self.running_mean), self.momentum)
                unbiased = variance * (count / (count - 1))
                self.running_var.lerp_(unbiased.to(self.running_var), self.momentum)
        scale, shift = (variance + self.eps).rsqrt(), torch.zeros_like(mean)
        if self.weight is not None:
            scale = self.weight * scale
            shift = self.bias
        mean, scale, shift = (v.to(wide.dtype)[:, None, None] for v in (mean, scale, shift))
        return torch.addcmul(shift, wide - mean, scale).to(x.dtype)


def _moments(x: Tensor) -> tuple[int, Tensor, Tensor]:
    """The number of values in a channel of all ranks' `x`, and their means and variances [C]."""
    local_count = x.numel() // x.shape[1]
    centre = x.sum((0, 2, 3)) / max(local_count, 1)
    spread = (x - centre[:, None, None]).square().sum((0, 2, 3))
    # In float64 the squares can be taken about zero, so that one exchange is enough.
    centre = centre.double()
    parts = [
        torch.full_like(centre, local_count),
        local_count * centre,
        spread + local_count * centre.square(),
    ]
    counts, sums, squares = _SumOverRanks.apply(torch.stack(parts))
    count = int(counts.detach()[0])
    mean = sums / max(count, 1)
    return count, mean, (squares / max(count, 1) - mean.square()).clamp(min=0)


SYNCHRONISED = (nn.SyncBatchNorm, CpuSyncBatchNorm)
