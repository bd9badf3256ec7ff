"""Run a stack of 3x3 convolutions at a few cells only. Shapes: R cells, C channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.convolution import conv2d, linear_of_maps
from maskrcnn_benchmark.layers.pyramid_pooling import pool


def convolve_at(
    maps: Sequence[Tensor], images: Tensor, cells: Tensor, convs: Sequence[Any]
) -> Tensor:
    """The output [R, C] of `convs`, with ReLU between them. `cells` count through all levels."""
    *hidden_layers, last = convs
    x, inside = _patches(maps, images, cells, reach=len(convs))
    for conv in hidden_layers:
        x = conv2d(x * inside, conv.weight, conv.bias, relu=True)
        inside = inside[:, :, 1:-1, 1:-1]
    return linear_of_maps(x * inside, last.weight, last.bias)


def _patches(
    maps: Sequence[Tensor], images: Tensor, cells: Tensor, reach: int
) -> tuple[Tensor, Tensor]:
    """The features [R, C, side, side] around the cells, and which of them lie inside their map."""
    level, start, height, width = (torch.zeros_like(cells) for _ in range(4))
    first = 0
    for index, feature in enumerate(maps):
        here = cells >= first
        level, start = level.masked_fill(here, index), start.masked_fill(here, first)
        height = height.masked_fill(here, feature.shape[2])
        width = width.masked_fill(here, feature.shape[3])
        first += feature.shape[2] * feature.shape[3]
    y, x = (cells - start) // width, (cells - start) % width

    # An aligned ROIAlign with one sample a bin reads whole pixels, from all levels in one call.
    boxes = torch.stack([x - reach, y - reach, x + reach + 1, y + reach + 1], dim=1).float()
    side, planes = 2 * reach + 1, level * len(maps[0]) + images
    patches = pool(maps, boxes, planes, [1.0] * len(maps), (side, side), 1, True)
    offsets = torch.arange(-reach, reach + 1, device=cells.device)
    rows, columns = y[:, None] + offsets, x[:, None] + offsets
    rows = (rows >= 0) & (rows < height[:, None])
    columns = (columns >= 0) & (columns < width[:, None])
    return patches, rows[:, None, :, None] & columns[:, None, None, :]
