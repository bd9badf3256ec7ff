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
from maskrcnn_benchmark.utils.fast_path import FastPath


def _first_linear(x: Tensor, layer: nn.Module) -> Tensor:
    if isinstance(layer, nn.Linear) and is_plain(layer, nn.Linear):
        return linear_of_maps(x, layer.weight, layer.bias)
    return layer(x.flatten(1))


class PooledNetwork(FastPath, nn.Module):
    """Any convolutional `head` over pooled features."""

    fast_path = True

    def __init__(self, pooler: Pooler, head: nn.Module, out_channels: int) -> None:
        super().__init__()
        self.pooler, self.head, self.out_channels = pooler, head, out_channels

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        return self.head(self.pooler(x, proposals))


class TwoLinearExtractor(FastPath, nn.Module):
    fast_path = True

    def __init__(self, pooler: Pooler, in_channels: int, width: int, norm: Norm | None) -> None:
        super().__init__()
        self.pooler, self.out_channels = pooler, width
        self.fc6 = linear_unit(in_channels * pooler.output_size[0] ** 2, width, norm)
        self.fc7 = linear_unit(width, width, norm)

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        return F.relu(self.fc7(F.relu(_first_linear(self.pooler(x, proposals), self.fc6))))


class ConvLinearExtractor(FastPath, nn.Module):
    fast_path = True

    def __init__(
        self, pooler: Pooler, convs: ConvSequence, conv_channels: int, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.pooler, self.xconvs = pooler, convs
        self.out_channels = conv_channels * pooler.output_size[0] ** 2
        self.linears = [f"fc{6 + number}" for number in range(len(widths))]
        for name, width in zip(self.linears, widths, strict=True):
            self.add_module(name, linear_unit(self.out_channels, width))
            self.out_channels = width

    def forward(self, x: Sequence[Tensor], proposals: Regions) -> Tensor:
        hidden = self.xconvs(self.pooler(x, proposals))
        for name in self.linears:
            layer = getattr(self, name)
            hidden = F.relu(_first_linear(hidden, layer) if hidden.dim() == 4 else layer(hidden))
        return hidden.flatten(1)


@registry.ROI_MASK_FEATURE_EXTRACTORS.register("ResNet50Conv5ROIFeatureExtractor")
@registry.ROI_BOX_FEATURE_EXTRACTORS.register("ResNet50Conv5ROIFeatureExtractor")
def _last_resnet_stage(cfg: Config, in_channels: int) -> PooledNetwork:
    dilation = cfg.MODEL.RESNETS.RES5_DILATION
    stage, channels = make_stage(cfg, 3, in_channels, 1 if dilation > 1 else 2, dilation)
    head = nn.Sequential()
    head.add_module("layer4", stage)
    return PooledNetwork(make_pooler(cfg, "ROI_BOX_HEAD"), head, channels)


@registry.ROI_BOX_FEATURE_EXTRACTORS.register("FPN2MLPFeatureExtractor")
def _two_linear(cfg: Config, in_channels: int) -> TwoLinearExtractor:
    norm, width = section_norm(cfg, "ROI_BOX_HEAD"), cfg.MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM
    if norm is not None and norm.kind != "GN":
        raise InputError(
            f"MODEL.ROI_BOX_HEAD.NORM is {norm.kind}, but FPN2MLPFeatureExtractor takes only GN. "
            "Use FPNXconv1fcFeatureExtractor, or clear NORM."
        )
    return TwoLinearExtractor(make_pooler(cfg, "ROI_BOX_HEAD"), in_channels, width, norm)


@registry.ROI_BOX_FEATURE_EXTRACTORS.register("FPNXconv1fcFeatureExtractor")
def _convs_and_linear(cfg: Config, in_channels: int) -> ConvLinearExtractor:
    options, norm = cfg.MODEL.ROI_BOX_HEAD, section_norm(cfg, "ROI_BOX_HEAD")
    convs, init = ConvSequence(), fan_out_normal if follows_detectron2(cfg) else small_normal
    for _ in range(options.NUM_STACKED_CONVS):
        shape = in_channels, options.CONV_HEAD_DIM, 3, 1, options.DILATION
        convs.extend(conv_layers(*shape, init=init, norm=norm, relu=True))
        in_channels = options.CONV_HEAD_DIM
    pooler = make_pooler(cfg, "ROI_BOX_HEAD")
    return ConvLinearExtractor(pooler, convs, in_channels, [options.MLP_HEAD_DIM] * options.NUM_FCS)


class BoxPredictor(FastPath, nn.Module):
    """From vectors, or the means of maps, to logits [R, classes] and codes [R, 4 * box_classes]."""

    fast_path = True

    def __init__(self, in_channels: int, classes: int, box_classes: int) -> None:
        super().__init__()
        self.cls_score = initialised(nn.Linear(in_channels, classes), small_normal)
        tiny_normal = partial(nn.init.normal_, std=0.001)
        self.bbox_pred = initialised(nn.Linear(in_channels, 4 * box_classes), tiny_normal)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.mean((2, 3)) if x.dim() == 4 else x
        return self.cls_score(x), self.bbox_pred(x)


@registry.ROI_BOX_PREDICTOR.register("FastRCNNPredictor")
@registry.ROI_BOX_PREDICTOR.register("FPNPredictor")
def _build(cfg: Config, in_channels: int) -> BoxPredictor:
    classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    return BoxPredictor(in_channels, classes, 2 if cfg.MODEL.CLS_AGNOSTIC_BBOX_REG else classes)


class ConvExtractor(FastPath, nn.Module):
    """3x3 convolutions with ReLU, named `<prefix>1`, `<prefix>2` and so on."""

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
        hidden = self.pooler(x, proposals)
        for name in self.blocks:
            hidden = conv_block(hidden, getattr(self, name), relu=True)
        return hidden
