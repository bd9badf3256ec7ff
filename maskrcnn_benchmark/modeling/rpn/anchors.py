"""Anchors, in the order level, row, column, ratio, size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import Pixels


def _detectron_cell(
    stride: int, sizes: Sequence[float], ratios: Sequence[float], pixels: Pixels
) -> Tensor:
    """Whole-pixel shapes of the cell's own area, scaled about the cell's centre."""
    shapes = []
    for ratio in ratios:
        width = round(math.sqrt(stride * stride / ratio))
        shapes += [(width * size / stride, round(width * ratio) * size / stride) for size in sizes]
    reach = torch.tensor(shapes, dtype=torch.float64) / 2
    return torch.cat([stride / 2 - reach, stride / 2 + reach - pixels.extent], dim=1).float()


def _torchvision_cell(sizes: Sequence[float], ratios: Sequence[float], pixels: Pixels) -> Tensor:
    """Exact shapes about the cell's corner, then rounded."""
    shapes = [
        (int(size) / ratio**0.5, int(size) * ratio**0.5) for ratio in ratios for size in sizes
    ]
    reach = (torch.tensor(shapes) / 2).round()
    return torch.cat([-reach, reach - pixels.extent], dim=1)


class AnchorGenerator(nn.Module):
    """`sizes` has one entry for each of several `strides`; a lone stride takes them all."""

    def __init__(
        self,
        sizes: Sequence[Any],
        ratios: Sequence[float],
        strides: Sequence[int],
        style: str,
        pixels: Pixels,
    ) -> None:
        super().__init__()
        levels = [sizes] if len(strides) == 1 else sizes
        levels = [np.ravel(level).astype(float).tolist() for level in levels]
        if len(levels) != len(strides) or len(set(map(len, levels))) != 1:
            raise InputError(
                f"ANCHOR_SIZES is {sizes} for the {len(strides)} strides {strides}. "
                "Give each stride one size, or each a list of equally many sizes."
            )
        self.strides, self.style = tuple(strides), style
        self.per_cell = len(levels[0]) * len(ratios)
        self.cell_anchors = nn.Module()
        for index, (stride, level) in enumerate(zip(strides, levels, strict=True)):
            if style == "detectron":
                cell = _detectron_cell(stride, level, ratios, pixels)
            else:
                cell = _torchvision_cell(level, ratios, pixels)
            self.cell_anchors.register_buffer(str(index), cell)

    def forward(self, features: Sequence[Tensor], image_size: tuple[int, int]) -> list[Tensor]:
        """Each level's anchors [A, 4], for a batch padded to `image_size` (height, width)."""
        if len(features) != len(self.strides):
            raise InputError(
                f"The backbone gives {len(features)} feature maps, but the anchors have the "
                f"strides {self.strides}. Set ANCHOR_STRIDE or ANCHOR_STRIDES to one for each map."
            )
        levels = []
        for index, (level, stride) in enumerate(zip(features, self.strides, strict=True)):
            cell = getattr(self.cell_anchors, str(index)).float()
            y, x = (
                torch.arange(cells, device=cell.device, dtype=cell.dtype)
                * (stride if self.style == "detectron" else side // cells)
                for cells, side in zip(level.shape[2:], image_size, strict=True)
            )
            y, x = torch.meshgrid(y, x, indexing="ij")
            levels.append((torch.stack([x, y, x, y], dim=2)[:, :, None] + cell).reshape(-1, 4))
        return levels


def by_anchor(prediction: Tensor, values: int) -> Tensor:
    """From a map [N, per_cell * values, H, W] to [N, A, values]; a view if it is channels-last."""
    return prediction.permute(0, 2, 3, 1).reshape(prediction.shape[0], -1, values)
