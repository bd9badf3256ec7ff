"""Anchors: the reference boxes that a dense head scores and refines at each cell of a feature map.

They come in the order level, row, column, ratio, size. detectron2 swaps the last two. Shapes: N
images, A anchors of a level, H x W cells.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import Pixels


def _detectron_cell(
    stride: int, sizes: Sequence[float], ratios: Sequence[float], pixels: Pixels
) -> Tensor:
    """The anchors [per_cell, 4] of the first cell, by Detectron's rule.

    Each ratio gives a whole-pixel shape of the cell's own area, which is then scaled to each size
    about the cell's centre.
    """
    shapes = []
    for ratio in ratios:
        width = round(math.sqrt(stride * stride / ratio))
        height = round(width * ratio)
        shapes += [(width * size / stride, height * size / stride) for size in sizes]
    half_sides = torch.tensor(shapes, dtype=torch.float64) / 2
    return torch.cat(
        [stride / 2 - half_sides, stride / 2 + half_sides - pixels.extent], dim=1
    ).float()


def _torchvision_cell(sizes: Sequence[float], ratios: Sequence[float], pixels: Pixels) -> Tensor:
    """The anchors [per_cell, 4] of the first cell, by torchvision's rule.

    They are exact shapes about the cell's corner, rounded to whole pixels.
    """
    shapes = [
        (int(size) / ratio**0.5, int(size) * ratio**0.5) for ratio in ratios for size in sizes
    ]
    half_sides = (torch.tensor(shapes) / 2).round()
    return torch.cat([-half_sides, half_sides - pixels.extent], dim=1)


def _detectron2_cell(
    sizes: Sequence[float], ratios: Sequence[float], centre: float, pixels: Pixels
) -> Tensor:
    """The anchors [per_cell, 4] of the first cell, unrounded, about (`centre`, `centre`)."""
    shapes = [(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios]
    half_sides = torch.tensor(shapes) / 2
    return torch.cat([-half_sides, half_sides - pixels.extent], dim=1) + centre


def _flat(numbers: ArrayLike | Sequence[ArrayLike]) -> list[float]:
    """One number, or nested lists of them, as a flat list."""
    return np.asarray(numbers).ravel().astype(float).tolist()


class AnchorGenerator(nn.Module):
    """Lays a grid of anchors over each feature map.

    `sizes` has one entry for each of several `strides`; a lone stride takes them all. `ratios` is
    one list for all strides, or a list for each. `style` is MODEL.ANCHOR_STYLE.
    """

    def __init__(
        self,
        sizes: Sequence[ArrayLike],
        ratios: Sequence[ArrayLike],
        strides: Sequence[int],
        style: str,
        pixels: Pixels,
        offset: float = 0.0,
    ) -> None:
        """Check the sizes and ratios, and compute the anchors of one cell for each level."""
        super().__init__()
        levels = [_flat(level) for level in ([sizes] if len(strides) == 1 else sizes)]
        if len(levels) != len(strides) or len(set(map(len, levels))) != 1:
            raise InputError(
                f"ANCHOR_SIZES is {sizes} for the {len(strides)} strides {strides}. "
                "Give each stride one size, or each a list of equally many sizes."
            )
        if ratios and isinstance(ratios[0], Sequence):
            level_ratios = [_flat(level) for level in ratios]
        else:
            level_ratios = [_flat(ratios)] * len(strides)
        if len(level_ratios) != len(strides) or len(set(map(len, level_ratios))) != 1:
            raise InputError(
                f"ASPECT_RATIOS is {ratios} for {len(strides)} strides. Give one list of numbers, "
                "or each stride a list of equally many."
            )
        self.strides = tuple(strides)
        self.style = style
        self.per_cell = len(levels[0]) * len(level_ratios[0])
        self.cell_anchors = nn.Module()
        for index, stride in enumerate(strides):
            if style == "detectron":
                cell = _detectron_cell(stride, levels[index], level_ratios[index], pixels)
            elif style == "detectron2":
                cell = _detectron2_cell(levels[index], level_ratios[index], offset * stride, pixels)
            else:
                cell = _torchvision_cell(levels[index], level_ratios[index], pixels)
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
    """The feature maps at the indices `maps` (MODEL.RPN.MAPS), or all if it is empty."""
    if max(maps, default=0) >= len(features):
        raise InputError(f"MODEL.RPN.MAPS is {maps}, but the backbone has {len(features)} maps.")
    return [features[index] for index in maps] if maps else features


def by_anchor(prediction: Tensor, values: int) -> Tensor:
    """Reshape a map [N, per_cell * values, H, W] to one row an anchor, [N, A, values].

    The result is a view if the map is channels-last.
    """
    return prediction.permute(0, 2, 3, 1).reshape(prediction.shape[0], -1, values)
