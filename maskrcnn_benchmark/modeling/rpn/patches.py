"""Run a stack of 3x3 convolutions at a few cells only. Shapes: R cells, C channels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.layers.convolution import conv2d, linear_of_maps
from maskrcnn_benchmark.layers.pyramid_pooling import pool


def convolve_at(
    maps: Sequence[Tensor], images: Tensor, cells: Tensor, convs: Sequence[nn.Conv2d]
) -> Tensor:
    """The output [R, C] of `convs`, with ReLU between them, at chosen cells of the `maps`.

    `images` and `cells` are [R]. `cells` count row by row through all levels.
    """
    *hidden_layers, last = convs
    x, inside = _patches(maps, images, cells, radius=len(convs))
    for conv in hidden_layers:
        x = conv2d(x * inside, conv.weight, conv.bias, relu=True)
        inside = inside[:, :, 1:-1, 1:-1]
    return linear_of_maps(x * inside, last.weight, last.bias)


def _patches(
    maps: Sequence[Tensor], images: Tensor, cells: Tensor, radius: int
) -> tuple[Tensor, Tensor]:
    """The features [R, C, side, side] around the cells, and which of them lie inside their map."""
    level = torch.zeros_like(cells)
    start = torch.zeros_like(cells)
    height = torch.zeros_like(cells)
    width = torch.zeros_like(cells)
    first = 0
    for index, feature in enumerate(maps):
        here = cells >= first
        level = level.masked_fill(here, index)
        start = start.masked_fill(here, first)
        height = height.masked_fill(here, feature.shape[2])
        width = width.masked_fill(here, feature.shape[3])
        first += feature.shape[2] * feature.shape[3]
    y, x = (cells - start) // width, (cells - start) % width

    # An aligned ROIAlign with one sample a bin reads whole pixels, from all levels in one call.
    boxes = torch.stack([x - radius, y - radius, x + radius + 1, y + radius + 1], dim=1).float()
    side = 2 * radius + 1
    planes = level * len(maps[0]) + images
    patches = pool(
        maps, boxes, planes, [1.0] * len(maps), (side, side), sampling_ratio=1, aligned=True
    )
    offsets = torch.arange(-radius, radius + 1, device=cells.device)
    rows, columns = y[:, None] + offsets, x[:, None] + offsets
    rows = (rows >= 0) & (rows < height[:, None])
    columns = (columns >= 0) & (columns < width[:, None])
    return patches, rows[:, None, :, None] & columns[:, None, None, :]
