"""Random inputs from which the kernels' self-checks are built."""

import torch
from torch import Tensor


def random_boxes(generator: torch.Generator, *shape: int, span: float = 100.0) -> Tensor:
    """Boxes [*shape, 4] that overlap each other often, and the edges of [0, span] sometimes."""
    corner = (torch.rand(*shape, 2, generator=generator) - 0.1) * span
    size = torch.rand(*shape, 2, generator=generator) * span / 2 + 1
    return torch.cat([corner, corner + size], dim=-1)
