"""One reading of `instances[item]` for containers that are not a single tensor."""

from typing import Any

import torch


def selected_rows(item: Any, count: int) -> list[int]:
    """The rows, out of `count`, named by an integer, a slice, indices or a boolean mask."""
    if isinstance(item, torch.Tensor):
        item = (item.bool() if item.dtype == torch.uint8 else item).cpu()
    return torch.arange(count)[item].reshape(-1).tolist()
