"""Initialised convolutions and linear layers, with the norm that a config asks for.

The original's factories, for users' own components, take no config. Their group norm follows the
config of the model that is being built, and outside any builder the global one, as in the original.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

from maskrcnn_benchmark.config import Config, cfg
from maskrcnn_benchmark.layers.convolution import ConvSequence
from maskrcnn_benchmark.layers.norm import Norm

Init = Callable[[Tensor], object]
"""A function that initialises a weight in place."""
Layer = TypeVar("Layer", nn.Conv2d, nn.ConvTranspose2d, nn.Linear)

fan_in_uniform: Init = partial(nn.init.kaiming_uniform_, a=1)
fan_in_normal: Init = partial(nn.init.kaiming_normal_, nonlinearity="relu")
fan_out_normal: Init = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
small_normal: Init = partial(nn.init.normal_, std=0.01)

_BUILDING: ContextVar[Config] = ContextVar("building")


class AddedLayers:
    """A base of the modules that no published weights have, and that must therefore learn fast."""


def initialised(layer: Layer, init: Init) -> Layer:
    """Initialise the layer's weight by `init` and its bias to zero, and return the layer."""
    init(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def make_norm(cfg: Config, kind: str) -> Norm:
    """A factory of norm layers of this `kind`, with the config's groups and epsilons."""
    group = cfg.MODEL.GROUP_NORM
    return Norm(
        kind,
        frozen_eps=cfg.MODEL.FROZEN_BN_EPS,
        groups=group.NUM_GROUPS,
        channels_per_group=group.DIM_PER_GP,
        group_eps=group.EPSILON,
        on_cpu=cfg.MODEL.DEVICE.startswith("cpu"),
    )


def section_norm(cfg: Config, section: str) -> Norm | None:
    """The factory of norm layers that `NORM` and `USE_GN` of `cfg.MODEL[section]` name, if any."""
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
    layers: list[nn.Module] = [initialised(conv, init)]
    if norm is not None:
        layers.append(norm(out_channels))
    if relu:
        layers.append(nn.ReLU(inplace=True))
    return layers


def conv_unit(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int = 1,
    dilation: int = 1,
    *,
    init: Init,
    norm: Norm | None = None,
    relu: bool = False,
) -> nn.Module:
    """`conv_layers` as one module. A lone convolution stays bare, as state dicts expect."""
    layers = conv_layers(
        in_channels, out_channels, kernel_size, stride, dilation, init=init, norm=norm, relu=relu
    )
    return layers[0] if len(layers) == 1 else ConvSequence(*layers)


def linear_unit(in_features: int, out_features: int, norm: Norm | None = None) -> nn.Module:
    """An initialised linear layer, followed by any `norm`, which replaces its bias."""
    layer = initialised(nn.Linear(in_features, out_features, bias=norm is None), fan_in_uniform)
    return layer if norm is None else nn.Sequential(layer, norm(out_features))


@contextmanager
def building(config: Config) -> Iterator[None]:
    """A block in which the original's factories, such as `group_norm`, follow `config`."""
    token = _BUILDING.set(config)
    try:
        yield
    finally:
        _BUILDING.reset(token)


def _group_norm_if(use_gn: bool) -> Norm | None:
    """The factory of the current config's group norm, or None without `use_gn`."""
    return make_norm(_BUILDING.get(cfg), "GN") if use_gn else None


def group_norm(out_channels: int, affine: bool = True, divisor: int = 1) -> nn.GroupNorm:
    """A group norm with the settings of MODEL.GROUP_NORM.

    `divisor` divides the channels, and the config's number or size of groups.
    """
    norm = make_norm(_BUILDING.get(cfg), "GN")
    channels = out_channels // divisor
    size = norm.channels_per_group // divisor
    norm = replace(norm, groups=norm.groups // divisor, channels_per_group=size)
    return nn.GroupNorm(norm.group_count(channels), channels, norm.group_eps, affine)


def make_conv3x3(
    in_channels: int,
    out_channels: int,
    dilation: int = 1,
    stride: int = 1,
    use_gn: bool = False,
    use_relu: bool = False,
    kaiming_init: bool = True,
) -> nn.Module:
    """An initialised, padded 3x3 convolution, with group norm and ReLU if they are asked for."""
    init = fan_out_normal if kaiming_init else small_normal
    layers = conv_layers(
        in_channels,
        out_channels,
        3,
        stride,
        dilation,
        init=init,
        norm=_group_norm_if(use_gn),
        relu=use_relu,
    )
    return _joined(layers)


def make_fc(dim_in: int, hidden_dim: int, use_gn: bool = False) -> nn.Module:
    """An initialised linear layer, with group norm if it is asked for."""
    return linear_unit(dim_in, hidden_dim, _group_norm_if(use_gn))


def conv_with_kaiming_uniform(
    use_gn: bool = False, use_relu: bool = False
) -> Callable[..., nn.Module]:
    """A maker of convolutions, such as `FPN` takes."""

    def make_conv(
        in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
    ) -> nn.Module:
        """A convolution, followed by GroupNorm and ReLU where those were asked for."""
        layers = conv_layers(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            dilation,
            init=fan_in_uniform,
            norm=_group_norm_if(use_gn),
            relu=use_relu,
        )
        return _joined(layers)

    return make_conv


def _joined(layers: list[nn.Module]) -> nn.Module:
    """The `layers` as one module: a lone layer itself, or else an `nn.Sequential`.

    It is not a `ConvSequence`, whose channels-last output old heads cannot `view`.
    """
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)
