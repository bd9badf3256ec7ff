"""The standard RPN head, which can also be evaluated at a few anchors alone.

Shapes: N images, S samples an image, R = N * S, C channels.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.convolution import conv2d, conv_block, linear_of_maps
from maskrcnn_benchmark.layers.pyramid_pooling import pool
from maskrcnn_benchmark.modeling.blocks import initialised, small_normal
from maskrcnn_benchmark.modeling.registry import RPN_HEADS

_CHANNEL_MULTIPLE = 8  # what matrix units want


class RPNHead(nn.Module):
    def __init__(self, channels: int, num_anchors: int, num_convs: int) -> None:
        super().__init__()
        convs = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(num_convs)]
        self.conv = initialised(convs[0], small_normal)
        self.more_convs = nn.ModuleList(initialised(conv, small_normal) for conv in convs[1:])
        self.cls_logits = initialised(nn.Conv2d(channels, num_anchors, 1), small_normal)
        self.bbox_pred = initialised(nn.Conv2d(channels, 4 * num_anchors, 1), small_normal)
        self.num_anchors = num_anchors

    def _predictor(self) -> tuple[Tensor, Tensor]:
        """Both predictors as one, so that the hidden map is read once."""
        assert self.cls_logits.bias is not None and self.bbox_pred.bias is not None
        spare = -5 * self.num_anchors % _CHANNEL_MULTIPLE
        weight = torch.cat([self.cls_logits.weight, self.bbox_pred.weight]).flatten(1)
        bias = torch.cat([self.cls_logits.bias, self.bbox_pred.bias])
        return F.pad(weight, (0, 0, 0, spare)), F.pad(bias, (0, spare))

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's logits [N, anchors, H, W] and box codes [N, 4 * anchors, H, W]."""
        weight, bias = self._predictor()
        logits, codes = [], []
        for level in x:
            for conv in (self.conv, *self.more_convs):
                level = conv_block(level, conv, relu=True)
            both = conv2d(level, weight[:, :, None, None], bias)
            logits.append(both[:, : self.num_anchors])
            codes.append(both[:, self.num_anchors : 5 * self.num_anchors])
        return logits, codes

    def at(self, x: Sequence[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives for `anchors` [N, S] alone: logits [N, S] and codes [N, S, 4].

        The loss reads a few hundred of an image's anchors, so only their patches need a gradient.
        """
        *convs, last = cast(list[nn.Conv2d], [self.conv, *self.more_convs])
        hidden, inside = _patches(x, anchors // self.num_anchors, reach=len(convs) + 1)
        for conv in convs:
            hidden = conv2d(hidden * inside, conv.weight, conv.bias, relu=True)
            inside = inside[:, :, 1:-1, 1:-1]
        hidden = F.relu(linear_of_maps(hidden * inside, last.weight, last.bias))
        both = F.linear(hidden, *self._predictor()).unflatten(0, anchors.shape)
        which = (anchors % self.num_anchors)[..., None]
        columns = self.num_anchors + 4 * which + torch.arange(4, device=anchors.device)
        return both.gather(2, which)[..., 0], both.gather(2, columns)


def _patches(maps: Sequence[Tensor], cells: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The features [R, C, side, side] around `cells` [N, S], which count through all levels.

    Also which of a patch's pixels [R, 1, side, side] lie inside its map.
    """
    level, start, height, width = (torch.zeros_like(cells) for _ in range(4))
    first = 0
    for index, feature in enumerate(maps):
        here = cells >= first
        level, start = level.masked_fill(here, index), start.masked_fill(here, first)
        height = height.masked_fill(here, feature.shape[2])
        width = width.masked_fill(here, feature.shape[3])
        first += feature.shape[2] * feature.shape[3]
    y, x = ((cells - start) // width).flatten(), ((cells - start) % width).flatten()
    planes = level * len(cells) + torch.arange(len(cells), device=cells.device)[:, None]

    # An aligned ROIAlign with one sample a bin reads whole pixels, from all levels in one call.
    boxes = torch.stack([x - reach, y - reach, x + reach + 1, y + reach + 1], dim=1).float()
    side = 2 * reach + 1
    patches = pool(maps, boxes, planes.flatten(), [1.0] * len(maps), (side, side), 1, True)
    offsets = torch.arange(-reach, reach + 1, device=cells.device)
    rows, columns = y[:, None] + offsets, x[:, None] + offsets
    rows = (rows >= 0) & (rows < height.reshape(-1, 1))
    columns = (columns >= 0) & (columns < width.reshape(-1, 1))
    return patches, rows[:, None, :, None] & columns[:, None, None, :]


@RPN_HEADS.register("SingleConvRPNHead")
def _build(cfg: Config, in_channels: int, num_anchors: int) -> RPNHead:
    return RPNHead(in_channels, num_anchors, cfg.MODEL.RPN.NUM_CONVS)
