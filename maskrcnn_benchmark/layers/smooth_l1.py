"""The smooth L1 loss under the original's signature, in at least float32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def smooth_l1_loss(
    input: Tensor, target: Tensor, beta: float = 1 / 9, size_average: bool = True
) -> Tensor:
    dtype = torch.promote_types(torch.result_type(input, target), torch.float32)
    input, target = input.to(dtype), target.to(dtype)
    return F.smooth_l1_loss(input, target, beta=beta, reduction="mean" if size_average else "sum")
