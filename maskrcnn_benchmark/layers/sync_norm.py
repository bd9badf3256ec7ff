"""Batch norm over all ranks where torch's own does not run: it needs a GPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskrcnn_benchmark.utils import comm


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


class CpuSyncBatchNorm(nn.BatchNorm2d):
    """Has the state of `nn.SyncBatchNorm`, whose subclasses DDP refuses on the CPU.

    In training every rank must call it, if only with an empty batch.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, channels: int) -> None:
        super().__init__(channels)

    def forward(self, x: Tensor) -> Tensor:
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
        scale = self.weight * (variance + self.eps).rsqrt()
        mean, scale, shift = (v.to(wide.dtype)[:, None, None] for v in (mean, scale, self.bias))
        return torch.addcmul(shift, wide - mean, scale).to(x.dtype)


def _moments(x: Tensor) -> tuple[int, Tensor, Tensor]:
    """The number of values in a channel of all ranks' `x`, and their means and variances [C]."""
    own = x.numel() // x.shape[1]
    centre = x.sum((0, 2, 3)) / max(own, 1)
    spread = (x - centre[:, None, None]).square().sum((0, 2, 3))
    # In float64 the squares can be taken about zero, so that one exchange is enough.
    centre = centre.double()
    parts = [torch.full_like(centre, own), own * centre, spread + own * centre.square()]
    counts, sums, squares = _SumOverRanks.apply(torch.stack(parts))
    count = int(counts.detach()[0])
    mean = sums / max(count, 1)
    return count, mean, (squares / max(count, 1) - mean.square()).clamp(min=0)


SYNCHRONISED = (nn.SyncBatchNorm, CpuSyncBatchNorm)
