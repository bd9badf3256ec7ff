"""Initialised convolutions and linear layers, with the norm that a config asks for."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.convolution import ConvSequence
from maskrcnn_benchmark.layers.norm import Norm

Init = Callable[[Tensor], Any]
Layer = TypeVar("Layer", nn.Conv2d, nn.ConvTranspose2d, nn.Linear)

fan_in_uniform: Init = partial(nn.init.kaiming_uniform_, a=1)
fan_out_normal: Init = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
small_normal: Init = partial(nn.init.normal_, std=0.01)


def initialised(layer: Layer, init: Init) -> Layer:
    init(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def make_norm(cfg: Config, kind: str) -> Norm:
    group = cfg.MODEL.GROUP_NORM
    groups = group.NUM_GROUPS, group.DIM_PER_GP, group.EPSILON
    return Norm(kind, cfg.MODEL.FROZEN_BN_EPS, *groups, on_cpu=cfg.MODEL.DEVICE.startswith("cpu"))


def section_norm(cfg: Config, section: str) -> Norm | None:
    """What `NORM` and `USE_GN` of `cfg.MODEL[section]` ask for."""
    options = cfg.MODEL[section]
    kind = options.NORM or ("GN" if options.get("USE_GN") else "")
    return make_norm(cfg, kind) if kind else None


def conv_layers(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int = 1,
    dilation: int = 1,
    *,
    init: Init,
    norm: Norm | None = None,
    relu: bool = False,
) -> list[nn.Module]:
    """A size-preserving convolution, then its norm and ReLU. A norm replaces the bias."""
    padding = dilation * (kernel_size - 1) // 2
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, dilation, bias=norm is None
    )
    layers = [initialised(conv, init), norm and norm(out_channels), relu and nn.ReLU(inplace=True)]
    return [layer for layer in layers if isinstance(layer, nn.Module)]


def conv_unit(*args: Any, **kwargs: Any) -> nn.Module:
    """`conv_layers` as one module. A lone convolution stays bare, as state dicts expect."""
    layers = conv_layers(*args, **kwargs)
    return layers[0] if len(layers) == 1 else ConvSequence(*layers)


def linear_unit(in_features: int, out_features: int, norm: Norm | None = None) -> nn.Module:
    layer = initialised(nn.Linear(in_features, out_features, bias=norm is None), fan_in_uniform)
    return layer if norm is None else nn.Sequential(layer, norm(out_features))
