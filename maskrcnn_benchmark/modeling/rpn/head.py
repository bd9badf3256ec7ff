"""The standard RPN head, which can also be evaluated at a few anchors alone.

Shapes: N images, S samples an image, R = N * S, C channels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.convolution import conv2d, conv_block
from maskrcnn_benchmark.modeling.blocks import initialised, small_normal
from maskrcnn_benchmark.modeling.registry import RPN_HEADS
from maskrcnn_benchmark.modeling.rpn.patches import convolve_at
from maskrcnn_benchmark.utils.fast_path import FastPath

_CHANNEL_MULTIPLE = 8  # what matrix units want


class RPNHead(FastPath, nn.Module):
    fast_path = True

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
        images = torch.arange(len(anchors), device=anchors.device)[:, None].expand_as(anchors)
        cells = (anchors // self.num_anchors).flatten()
        hidden = F.relu(convolve_at(x, images.flatten(), cells, [self.conv, *self.more_convs]))
        both = F.linear(hidden, *self._predictor()).unflatten(0, anchors.shape)
        which = (anchors % self.num_anchors)[..., None]
        columns = self.num_anchors + 4 * which + torch.arange(4, device=anchors.device)
        return both.gather(2, which)[..., 0], both.gather(2, columns)


@RPN_HEADS.register("SingleConvRPNHead")
def _build(cfg: Config, in_channels: int, num_anchors: int) -> RPNHead:
    return RPNHead(in_channels, num_anchors, cfg.MODEL.RPN.NUM_CONVS)
