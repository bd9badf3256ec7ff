"""Anchors, in the order level, row, column, ratio, size. detectron2 swaps the last two."""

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


def _exact_cell(
    sizes: Sequence[float], ratios: Sequence[float], centre: float, pixels: Pixels
) -> Tensor:
    shapes = [(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios]
    reach = torch.tensor(shapes) / 2
    return torch.cat([-reach, reach - pixels.extent], dim=1) + centre


class AnchorGenerator(nn.Module):
    """`sizes` has one entry for each of several `strides`; a lone stride takes them all."""

    def __init__(
        self,
        sizes: Sequence[Any],
        ratios: Sequence[Any],
        strides: Sequence[int],
        style: str,
        pixels: Pixels,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        levels = [sizes] if len(strides) == 1 else sizes
        levels = [np.ravel(level).astype(float).tolist() for level in levels]
        if len(levels) != len(strides) or len(set(map(len, levels))) != 1:
            raise InputError(
                f"ANCHOR_SIZES is {sizes} for the {len(strides)} strides {strides}. "
                "Give each stride one size, or each a list of equally many sizes."
            )
        each = ratios if ratios and isinstance(ratios[0], Sequence) else [ratios] * len(strides)
        if len(each) != len(strides) or len({np.size(own) for own in each}) != 1:
            raise InputError(
                f"ASPECT_RATIOS is {ratios} for {len(strides)} strides. Give one list of numbers, "
                "or each stride a list of equally many."
            )
        self.strides, self.style = tuple(strides), style
        self.per_cell = len(levels[0]) * len(each[0])
        self.cell_anchors = nn.Module()
        for index, (stride, level, own) in enumerate(zip(strides, levels, each, strict=True)):
            if style == "detectron":
                cell = _detectron_cell(stride, level, own, pixels)
            elif style == "detectron2":
                cell = _exact_cell(level, own, offset * stride, pixels)
            else:
                cell = _torchvision_cell(level, own, pixels)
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
                * (side // cells if self.style == "torchvision" else stride)
                for cells, side in zip(level.shape[2:], image_size, strict=True)
            )
            y, x = torch.meshgrid(y, x, indexing="ij")
            levels.append((torch.stack([x, y, x, y], dim=2)[:, :, None] + cell).reshape(-1, 4))
        return levels


def chosen_maps(features: Sequence[Tensor], maps: Sequence[int]) -> Sequence[Tensor]:
    """Carry out MODEL.RPN.MAPS."""
    if max(maps, default=0) >= len(features):
        raise InputError(f"MODEL.RPN.MAPS is {maps}, but the backbone has {len(features)} maps.")
    return [features[index] for index in maps] if maps else features


def by_anchor(prediction: Tensor, values: int) -> Tensor:
    """From a map [N, per_cell * values, H, W] to [N, A, values]; a view if it is channels-last."""
    return prediction.permute(0, 2, 3, 1).reshape(prediction.shape[0], -1, values)
