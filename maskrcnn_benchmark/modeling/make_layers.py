"""The original's layer factories, for users' own components.

Their signatures have no config. Group norm follows the config of the model that is being built,
and outside any builder the global one, as in the original.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from torch import nn

from maskrcnn_benchmark.config import Config, cfg
from maskrcnn_benchmark.layers.norm import Norm
from maskrcnn_benchmark.modeling import blocks

_BUILDING: ContextVar[Config] = ContextVar("building")


@contextmanager
def building(config: Config) -> Iterator[None]:
    """A block in which the factories follow `config`."""
    token = _BUILDING.set(config)
    try:
        yield
    finally:
        _BUILDING.reset(token)


def _norm(use_gn: bool) -> Norm | None:
    return blocks.make_norm(_BUILDING.get(cfg), "GN") if use_gn else None


def group_norm(out_channels: int, affine: bool = True, divisor: int = 1) -> nn.GroupNorm:
    """`divisor` divides the channels, and the config's number or size of groups."""
    norm, channels = blocks.make_norm(_BUILDING.get(cfg), "GN"), out_channels // divisor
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
    init = blocks.fan_out_normal if kaiming_init else blocks.small_normal
    shape = in_channels, out_channels, 3, stride, dilation
    return _joined(blocks.conv_layers(*shape, init=init, norm=_norm(use_gn), relu=use_relu))


def make_fc(dim_in: int, hidden_dim: int, use_gn: bool = False) -> nn.Module:
    return blocks.linear_unit(dim_in, hidden_dim, _norm(use_gn))


def conv_with_kaiming_uniform(
    use_gn: bool = False, use_relu: bool = False
) -> Callable[..., nn.Module]:
    """A maker of convolutions, such as `FPN` takes."""

    def make_conv(
        in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
    ) -> nn.Module:
        shape = in_channels, out_channels, kernel_size, stride, dilation
        init = blocks.fan_in_uniform
        return _joined(blocks.conv_layers(*shape, init=init, norm=_norm(use_gn), relu=use_relu))

    return make_conv


def _joined(layers: list[nn.Module]) -> nn.Module:
    """Not a `ConvSequence`, whose channels-last output old heads cannot `view`."""
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)
