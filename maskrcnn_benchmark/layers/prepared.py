"""What prediction derives from a model's weights once, such as a convolution with its norm folded.

The results are kept beside the model and never in it, so its state and its training are untouched.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

P = ParamSpec("P")
R = TypeVar("R")


class PreparedWeights:
    """The results of `prepared` functions for a model's weights as they are now."""

    def __init__(self, model: nn.Module) -> None:
        tensors = _tensors_of(model)
        self._stamps = list(map(_stamp, tensors))
        self._floats = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self._fingerprints = _fingerprints(self._floats)
        self._constants = {id(tensor): tensor for tensor in tensors}
        """The model's tensors and all results. Holding them keeps their ids from being reused."""
        self._results: dict[Hashable, object] = {}
        self._uses = 0

    def are_of(self, model: nn.Module) -> bool:
        """Whether the model has the same tensors, and torch has counted no write to them."""
        return list(map(_stamp, _tensors_of(model))) == self._stamps

    def have_same_values(self) -> bool:
        """Whether those tensors still have their values. This reads them all.

        torch does not count a write through `.data`, a replayed graph or batch norm's own update.
        """
        return all(map(torch.equal, _fingerprints(self._floats), self._fingerprints))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A block in which this thread's `prepared` functions keep their results here."""
        before = _active.weights
        self._uses += 1
        _active.weights = self
        try:
            yield
        finally:
            _active.weights = before

    def has_used_before(self, tensor: Tensor) -> bool:
        """Whether the tensor is fixed, and this is not the model's first pass."""
        return self._uses > 1 and id(tensor) in self._constants

    def result_of(self, function: Callable[..., R], arguments: tuple[object, ...]) -> R:
        """Call the function, or look up its result if all tensors among its arguments are fixed."""
        key = function, *(id(x) if isinstance(x, Tensor) else x for x in arguments)
        if key in self._results:
            return cast(R, self._results[key])
        result = function(*arguments)
        if all(id(x) in self._constants for x in arguments if isinstance(x, Tensor)):
            self._constants.update((id(x), x) for x in tree_leaves(result) if isinstance(x, Tensor))
            self._results[key] = result
        return result


class _Active(threading.local):
    weights: PreparedWeights | None = None


_active = _Active()


def is_preparing() -> bool:
    """Whether this thread predicts with prepared weights. A compiled model never does."""
    if torch.compiler.is_compiling():
        return False
    return _active.weights is not None and not torch.is_grad_enabled()


def is_reused(tensor: Tensor) -> bool:
    """Whether a costly `prepared` form of this tensor pays, which it does not for one image."""
    weights = _active.weights if is_preparing() else None
    return weights is not None and weights.has_used_before(tensor)


def prepared(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator for a function of weights, whose result prediction computes only once.

    The arguments are positional, and are tensors or can be hashed. No caller may change the result.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        if named or not is_preparing():
            return function(*arguments, **named)
        assert _active.weights is not None
        return _active.weights.result_of(function, arguments)

    return call


def _tensors_of(model: nn.Module) -> list[Tensor]:
    """The model's ordinary parameters and buffers. What follows from others is never kept."""
    tensors = (
        tensor
        for module in model.modules()
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    )
    return [x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided]


def _stamp(tensor: Tensor) -> tuple[int, int, int]:
    """Numbers that change when a tensor is replaced, moved or written to."""
    return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _fingerprints(tensors: list[Tensor]) -> list[Tensor]:
    """For each device, a vector that changes with any value of the tensors on it.

    It has each row's sum, with uneven factors so that a change of order shows too.
    """
    vectors = []
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        on_device = [tensor for tensor in tensors if tensor.device == device]
        parts = [tensor.flatten() for tensor in on_device if tensor.ndim < 2]
        matrices = [tensor for tensor in on_device if tensor.ndim >= 2]
        longest = max((matrix.shape[1:].numel() for matrix in matrices), default=0)
        factors = torch.arange(longest, device=device).sin() + 2
        with torch.autocast(device.type, enabled=False):
            for matrix in matrices:
                rows = matrix.flatten(1)
                parts.append(rows @ factors[: rows.shape[1]].to(rows.dtype))
            vectors.append(torch.cat(parts).nan_to_num())
    return vectors
