"""The RoI heads' networks. A feature extractor maps (features, RoIs) to [R, out_channels, ...]."""

from collections.abc import Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.convolution import ConvSequence, conv_block, is_plain, linear_of_maps
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.modeling.backbone.resnet import make_stage
from maskrcnn_benchmark.modeling.make_layers import (
    conv_layers,
    conv_unit,
    fan_out_normal,
    initialised,
    linear_unit,
    section_norm,
    small_normal,
)
from maskrcnn_benchmark.modeling.poolers import Pooler, Regions, make_pooler
from maskrcnn_benchmark.modeling.roi_heads.used_slots import on_used_slots
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.utils.fast_path import FastPath


def _first_linear(x: Tensor, layer: nn.Module) -> Tensor:
    """Apply a linear `layer` to pooled maps [R, C, H, W], as if they were flattened."""
    if isinstance(layer, nn.Linear) and is_plain(layer, nn.Linear):
        return linear_of_maps(x, layer.weight, layer.bias)
    return layer(x.flatten(1))


class PooledNetwork(FastPath, nn.Module):
    """A feature extractor that pools each RoI and runs any convolutional `head` on the result."""

    fast_path = True

    def __init__(self, pooler: Pooler, head: nn.Module, out_channels: int) -> None:
        super().__init__()
        self.pooler = pooler
        self.head = head
        self.out_channels = out_channels

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        """Pool the proposals' features from the maps, and run the head on them."""
        return self.head(self.pooler(x, proposals))


class TwoLinearExtractor(FastPath, nn.Module):
    """The usual box feature extractor of an FPN: pooling, then two linear layers with ReLU."""

    fast_path = True

    def __init__(self, pooler: Pooler, in_channels: int, width: int, norm: Norm | None) -> None:
        super().__init__()
        self.pooler = pooler
        self.out_channels = width
        self.fc6 = linear_unit(in_channels * pooler.output_size[0] ** 2, width, norm)
        self.fc7 = linear_unit(width, width, norm)

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        """Pool the proposals' features, and apply two linear layers with ReLU."""
        return F.relu(self.fc7(F.relu(_first_linear(self.pooler(x, proposals), self.fc6))))


class ConvLinearExtractor(FastPath, nn.Module):
    """A box feature extractor: pooling, convolutions, then a linear layer for each of `widths`."""

    fast_path = True

    def __init__(
        self, pooler: Pooler, convs: ConvSequence, conv_channels: int, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.pooler = pooler
        self.xconvs = convs
        self.out_channels = conv_channels * pooler.output_size[0] ** 2
        self.linears = [f"fc{6 + number}" for number in range(len(widths))]
        for name, width in zip(self.linears, widths, strict=True):
            self.add_module(name, linear_unit(self.out_channels, width))
            self.out_channels = width

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        """Pool the proposals' features, and apply the convolutions, then the linear layers."""
        hidden = self.xconvs(self.pooler(x, proposals))
        for name in self.linears:
            layer = getattr(self, name)
            hidden = F.relu(_first_linear(hidden, layer) if hidden.dim() == 4 else layer(hidden))
        return hidden.flatten(1)


@registry.ROI_MASK_FEATURE_EXTRACTORS.register("ResNet50Conv5ROIFeatureExtractor")
@registry.ROI_BOX_FEATURE_EXTRACTORS.register("ResNet50Conv5ROIFeatureExtractor")
def _last_resnet_stage(cfg: Config, in_channels: int) -> PooledNetwork:
    """Build the extractor of C4 models, which runs ResNet's last stage on each pooled RoI."""
    dilation = cfg.MODEL.RESNETS.RES5_DILATION
    stage, channels = make_stage(cfg, 3, in_channels, 1 if dilation > 1 else 2, dilation)
    head = nn.Sequential()
    head.add_module("layer4", stage)
    return PooledNetwork(make_pooler(cfg, "ROI_BOX_HEAD"), head, channels)


@registry.ROI_BOX_FEATURE_EXTRACTORS.register("FPN2MLPFeatureExtractor")
def _build_two_linear_extractor(cfg: Config, in_channels: int) -> TwoLinearExtractor:
    norm = section_norm(cfg, "ROI_BOX_HEAD")
    width = cfg.MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM
    if norm is not None and norm.kind != "GN":
        raise InputError(
            f"MODEL.ROI_BOX_HEAD.NORM is {norm.kind}, but FPN2MLPFeatureExtractor takes only GN. "
            "Use FPNXconv1fcFeatureExtractor, or clear NORM."
        )
    return TwoLinearExtractor(make_pooler(cfg, "ROI_BOX_HEAD"), in_channels, width, norm)


@registry.ROI_BOX_FEATURE_EXTRACTORS.register("FPNXconv1fcFeatureExtractor")
def _build_conv_linear_extractor(cfg: Config, in_channels: int) -> ConvLinearExtractor:
    options = cfg.MODEL.ROI_BOX_HEAD
    norm = section_norm(cfg, "ROI_BOX_HEAD")
    convs = ConvSequence()
    init = fan_out_normal if follows_detectron2(cfg) else small_normal
    for _ in range(options.NUM_STACKED_CONVS):
        convs.extend(
            conv_layers(
                in_channels,
                options.CONV_HEAD_DIM,
                kernel_size=3,
                dilation=options.DILATION,
                init=init,
                norm=norm,
                relu=True,
            )
        )
        in_channels = options.CONV_HEAD_DIM
    pooler = make_pooler(cfg, "ROI_BOX_HEAD")
    return ConvLinearExtractor(pooler, convs, in_channels, [options.MLP_HEAD_DIM] * options.NUM_FCS)


class BoxPredictor(FastPath, nn.Module):
    """The box head's last layers: logits [R, classes] and box codes [R, 4 * box_classes].

    It takes vectors, or maps, which it averages.
    """

    fast_path = True

    def __init__(self, in_channels: int, classes: int, box_classes: int) -> None:
        super().__init__()
        self.cls_score = initialised(nn.Linear(in_channels, classes), small_normal)
        tiny_normal = partial(nn.init.normal_, std=0.001)
        self.bbox_pred = initialised(nn.Linear(in_channels, 4 * box_classes), tiny_normal)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The class logits and box deltas of each RoI. Maps are average-pooled first."""
        x = x.mean((2, 3)) if x.dim() == 4 else x
        return self.cls_score(x), self.bbox_pred(x)


@registry.ROI_BOX_PREDICTOR.register("FastRCNNPredictor")
@registry.ROI_BOX_PREDICTOR.register("FPNPredictor")
def _build_box_predictor(cfg: Config, in_channels: int) -> BoxPredictor:
    classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    return BoxPredictor(in_channels, classes, 2 if cfg.MODEL.CLS_AGNOSTIC_BBOX_REG else classes)


class ConvExtractor(FastPath, nn.Module):
    """The feature extractor of masks and keypoints: pooling, then 3x3 convolutions with ReLU.

    The convolutions are named `<prefix>1`, `<prefix>2` and so on.
    """

    fast_path = True

    def __init__(
        self,
        pooler: Pooler,
        prefix: str,
        in_channels: int,
        widths: Sequence[int],
        dilation: int = 1,
        norm: Norm | None = None,
    ) -> None:
        super().__init__()
        self.pooler = pooler
        self.blocks = [f"{prefix}{number}" for number in range(1, len(widths) + 1)]
        for name, width in zip(self.blocks, widths, strict=True):
            unit = conv_unit(in_channels, width, 3, 1, dilation, init=fan_out_normal, norm=norm)
            self.add_module(name, unit)
            in_channels = width
        self.out_channels = in_channels

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        """Pool the proposals' features, and apply the 3x3 convolutions with ReLU."""
        pooled = self.pooler(x, proposals)
        if isinstance(proposals, Rois):
            return on_used_slots(self._convolve, self, proposals.valid, pooled)
        return self._convolve(pooled)

    def _convolve(self, hidden: Tensor) -> Tensor:
        for name in self.blocks:
            hidden = conv_block(hidden, getattr(self, name), relu=True)
        return hidden
