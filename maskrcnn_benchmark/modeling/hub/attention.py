"""Faster attention for transformers' networks while they train on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskrcnn_benchmark.layers.deformable_attention import deformable_attention

_LEAST_CHANNELS = 32
"""The fewest channels of a head with which products gain from bfloat16."""
_MOST_KEYS = 1024
"""The most keys for which all of a layer's probabilities are kept for the backward pass."""


def _trains_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.requires_grad


def _sample_evenly(
    module: nn.Module,
    values: Tensor,
    sizes_on_device: Tensor,
    sizes: Sequence[Sequence[int]],
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    step: int,
) -> Tensor:
    """The `forward` of the deformable attention that has as many points in each level."""
    if not _trains_on_cpu(weights):
        arguments = values, sizes_on_device, sizes, starts, locations, weights, step
        return type(module).forward(module, *arguments)
    points = [weights.shape[4]] * len(sizes)
    return deformable_attention(values, locations.flatten(3, 4), weights.flatten(3), sizes, points)


def _sample_by_level(
    original: Callable[..., Tensor],
    values: Tensor,
    sizes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str,
) -> Tensor:
    """The core of D-FINE's deformable attention, whose levels each have their number of points."""
    if not _trains_on_cpu(weights) or method != "default":
        return original(values, sizes, locations, weights, points, method)
    return deformable_attention(values, locations, weights, sizes, points)


def _dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **options: Any
) -> Tensor:
    """`scaled_dot_product_attention` in bfloat16, for which torch's fused kernel needs AMX.

    Without AMX, separate products are several times as fast. Where they do not suit, the fused
    kernel runs in float32, which is also faster.
    """
    channels = query.shape[-1]
    is_plain = all(not isinstance(option, Tensor) and not option for option in options.values())
    if is_plain and channels >= _LEAST_CHANNELS and key.shape[-2] <= _MOST_KEYS:
        scaled = query * (channels**-0.5 if scale is None else scale)
        return (scaled @ key.mT).softmax(-1) @ value
    with torch.autocast("cpu", enabled=False):
        wide = query.float(), key.float(), value.float()
        return F.scaled_dot_product_attention(*wide, scale=scale, **options).bfloat16()


class _WithoutFusedAttention(TorchFunctionMode):
    """A block in which `_dot_product_attention` replaces torch's."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        is_attention = func is F.scaled_dot_product_attention and len(args) == 3
        if is_attention and args[0].dtype == torch.bfloat16 and _trains_on_cpu(args[0]):
            func = _dot_product_attention
        return func(*args, **(kwargs or {}))


def _attend(module: nn.Module, *arguments: object, **named: object) -> object:
    """The `forward` of a layer of dot-product attention."""
    if not (module.training and torch.is_autocast_enabled("cpu")):
        return type(module).forward(module, *arguments, **named)
    with _WithoutFusedAttention():
        return type(module).forward(module, *arguments, **named)


def speed_up_attention(network: nn.Module) -> None:
    """Patch the attention layers of `network` in place."""
    for module in network.modules():
        if type(module).__name__ == "MultiScaleDeformableAttention":
            module.forward = MethodType(_sample_evenly, module)
        elif core := vars(module).get("ms_deformable_attn_core"):
            vars(module)["ms_deformable_attn_core"] = partial(_sample_by_level, core)
        elif hasattr(module, "q_proj") and not torch.cpu._is_amx_tile_supported():
            module.forward = MethodType(_attend, module)
