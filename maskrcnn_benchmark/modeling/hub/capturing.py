"""Run transformers' networks as a CUDA graph needs: with no wait for the device, and no cache."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class WithoutWaiting(TorchFunctionMode):
    """A block in which the few calls by which the networks wait are replaced.

    They upload the sizes of their maps, and check them on the device. They also ask whether all
    values are finite, or all pixels are inside the image, only to skip a clamp or a mask that
    would change nothing.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], list):
            return _filled(args[0], kwargs.get("dtype"), kwargs.get("device"))
        if func is Tensor.__setitem__ and isinstance(args[2], int) and _is_element(args[1]):
            args[0][args[1]].fill_(args[2])
            return None
        if func is Tensor._is_all_true:  # A check of sizes. The operators after it repeat it.
            return np.True_
        if func is Tensor.all and len(args) == 1 and not kwargs:
            return np.False_
        return func(*args, **kwargs)


def _is_element(index: object) -> bool:
    """Whether `index` is a plain number for each dimension that it names."""
    return isinstance(index, tuple) and all(isinstance(part, int) for part in index)


def _filled(values: object, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    """A tensor of these nested `values`, which reach the device as the arguments of kernels."""
    if isinstance(values, Sequence):
        return torch.stack([_filled(part, dtype, device) for part in values])
    assert isinstance(values, int | float)
    return torch.full((), values, dtype=dtype, device=device)


def bypass_caches(network: nn.Module) -> None:
    """Have the network make its anchors and position embeddings anew in each pass of training.

    transformers' caches may drop a tensor, which a graph would go on reading.
    """
    for module in network.modules():
        for name in vars(type(module)):
            if name.startswith("_cached_"):
                setattr(module, name, partial(_uncached_in_training, module, name))


def _uncached_in_training(
    module: nn.Module, name: str, *arguments: object, **named: object
) -> object:
    """Call the module's cached static method `name`, in training without its cache."""
    cached = getattr(type(module), name)
    return (inspect.unwrap(cached) if module.training else cached)(*arguments, **named)
