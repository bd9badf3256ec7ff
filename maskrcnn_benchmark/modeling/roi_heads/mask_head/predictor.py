"""The mask head's last layers. Shapes: R RoIs, D hidden channels, M pixels a side."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.convolution import conv2d
from maskrcnn_benchmark.modeling.blocks import fan_out_normal, initialised
from maskrcnn_benchmark.modeling.registry import ROI_MASK_PREDICTOR
from maskrcnn_benchmark.utils.fast_path import FastPath


class MaskPredictor(FastPath, nn.Module):
    """A 1x1 convolution to the classes; with a `hidden` width, it follows a 2x enlargement."""

    fast_path = True

    def __init__(self, in_channels: int, hidden: int | None, classes: int) -> None:
        super().__init__()
        self.conv5_mask: nn.ConvTranspose2d | None = None
        if hidden:
            enlarge = nn.ConvTranspose2d(in_channels, hidden, 2, 2)
            self.conv5_mask = initialised(enlarge, fan_out_normal)
        last = nn.Conv2d(hidden or in_channels, classes, 1)
        self.mask_fcn_logits = initialised(last, fan_out_normal)

    def forward(self, x: Tensor) -> Tensor:
        """The logits of all classes, [R, classes, M, M]."""
        return self.mask_fcn_logits(x if self.conv5_mask is None else F.relu(self.conv5_mask(x)))

    def of_classes(self, x: Tensor, labels: Tensor) -> Tensor:
        """What `forward` gives for each RoI's own class, [R, M, M]."""
        count, _, height, width = x.shape
        last, factor = self.mask_fcn_logits, 1
        if (enlarge := self.conv5_mask) is not None:
            # Its windows do not overlap, so it is a 1x1 convolution to four pixels' channels.
            assert enlarge.bias is not None
            weight = enlarge.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]
            x, factor = conv2d(x, weight, enlarge.bias.repeat(4), relu=True), 2
        assert last.bias is not None
        hidden = x.permute(0, 2, 3, 1).reshape(count, height * width * factor**2, last.in_channels)
        rows = last.weight.flatten(1).index_select(0, labels)
        logits = (
            torch.bmm(hidden, rows[:, :, None]) + last.bias.index_select(0, labels)[:, None, None]
        )
        logits = logits.view(count, height, width, factor, factor).transpose(2, 3)
        return logits.reshape(count, height * factor, width * factor)


@ROI_MASK_PREDICTOR.register("MaskRCNNC4Predictor")
def _enlarging(cfg: Config, in_channels: int) -> MaskPredictor:
    hidden = (in_channels, *cfg.MODEL.ROI_MASK_HEAD.CONV_LAYERS)[-1]
    return MaskPredictor(in_channels, hidden, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES)


@ROI_MASK_PREDICTOR.register("MaskRCNNConv1x1Predictor")
def _plain(cfg: Config, in_channels: int) -> MaskPredictor:
    return MaskPredictor(in_channels, None, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES)
