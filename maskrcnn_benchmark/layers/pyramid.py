"""Pool from feature maps, with one gradient buffer for all heads that do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.pyramid_pooling import empty_map, pool_pyramid, spread


class Pyramid(list[Tensor]):
    """Feature maps whose poolings all add their gradients into one set of buffers.

    Left to autograd, each head would fill a full-size gradient of its own, to be summed later.
    """

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self._gradients: dict[int, Tensor] = {}
        super().__init__(_CollectGradients.apply(self._gradients, *maps))

    def pool(self, boxes: Tensor, planes: Tensor, *settings: Any) -> Tensor:
        """`pool_pyramid` of the first levels, as many as there are scales."""
        maps = self[: len(settings[0])]
        return _PoolInto.apply(self._gradients, boxes, planes, settings, *maps)


class _CollectGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: dict[int, Tensor], *maps: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return tuple(level.view_as(level) for level in maps)

    @staticmethod
    def backward(ctx: Any, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        totals = []
        for level, other in enumerate(others):
            own = ctx.gradients.pop(level, None)
            totals.append(other if own is None else own if other is None else own.add_(other))
        return None, *totals


class _PoolInto(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gradients: dict[int, Tensor],
        boxes: Tensor,
        planes: Tensor,
        settings: tuple[Any, ...],
        *maps: Tensor,
    ) -> Tensor:
        ctx.gradients, ctx.settings = gradients, settings
        ctx.shapes = [level.shape for level in maps]
        ctx.save_for_backward(boxes, planes)
        return pool_pyramid(list(maps), boxes, planes, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        scales, _, sampling_ratio, aligned = ctx.settings
        accumulate = bool(ctx.gradients)
        for level, shape in enumerate(ctx.shapes):
            if level not in ctx.gradients:
                buffer = empty_map(gradient, shape)
                ctx.gradients[level] = buffer.zero_() if accumulate else buffer
        maps = [ctx.gradients[level] for level in range(len(scales))]
        spread(gradient, maps, *ctx.saved_tensors, scales, sampling_ratio, aligned, accumulate)
        return (None,) * (4 + len(maps))


def share_gradients(maps: Sequence[Tensor]) -> Sequence[Tensor]:
    """`maps` as a `Pyramid` where that helps. A compiler fuses the sums by itself."""
    if torch.compiler.is_compiling() or type(maps[0]) is not Tensor or not maps[0].requires_grad:
        return maps
    return Pyramid(maps) if len({level.dtype for level in maps}) == 1 else maps


def pool(
    maps: Sequence[Tensor],
    boxes: Tensor,
    planes: Tensor,
    scales: Sequence[float],
    size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """`pool_pyramid` of the first `len(scales)` of any sequence of maps."""
    settings = list(scales), list(size), sampling_ratio, aligned
    if isinstance(maps, Pyramid):
        return maps.pool(boxes.detach(), planes, *settings)
    levels = [level.to(maps[0].dtype) for level in maps[: len(scales)]]
    return pool_pyramid(levels, boxes.detach(), planes, *settings)
