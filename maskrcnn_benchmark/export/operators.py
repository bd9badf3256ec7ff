"""Standard ONNX operators that torch has no way to ask for. They are good for tracing only.

While a graph is traced, each returns a stand-in of the right type and rank. No branch reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

OPSET = 18
"""The first in which Resize can antialias."""

PEAKS = "Peaks"
"""A node in a domain of its own, which `onnx_file` turns into a Scan over `PEAKS_BODY`."""

PEAKS_BODY = """
peaks (float[K, M, M] heat, int64[2] grid) => (float[K, 2] peak) {
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    maps = Unsqueeze (heat, first)
    kept = Shape <end = 2> (maps)
    wanted = Concat <axis = 0> (kept, grid)
    enlarged = Resize <mode = "cubic"> (maps, , , wanted)
    rows = Flatten <axis = 2> (enlarged)
    height = ReduceMax (rows, second)
    index = ArgMax <axis = 1> (rows)
    place = Cast <to = 1> (index)
    peak = Concat <axis = 1> (height, place)
}
"""

_NEVER = -1e30
"""Below every score and logit."""


@dataclass(frozen=True)
class _Operator:
    name: str
    stand_in: Tensor
    attributes: dict[str, Any]
    """Each name ends in its type: `_i`, `_f` or `_s`."""


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: _Operator, *inputs: Tensor | None) -> Tensor:
        return operator.stand_in.clone()

    @staticmethod
    def symbolic(graph: Any, operator: _Operator, *inputs: Any) -> Any:
        absent = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        given = (absent if value is None else value for value in inputs)
        output = graph.op(operator.name, *given, **operator.attributes)
        kind = torch.TensorType.create_from_tensor(operator.stand_in)
        return output.setType(kind.with_sizes([None] * operator.stand_in.dim()))


def _node(name: str, stand_in: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    return _Node.apply(_Operator(name, stand_in, attributes), *inputs)


def resize(maps: Tensor, sides: Tensor, antialias: bool) -> Tensor:
    """Bilinearly, from `maps` [1, 3, H, W] to the height and width in `sides`."""
    shape = torch.cat([torch.tensor([1, 3]), sides])
    rule = {"mode_s": "linear", "antialias_i": int(antialias), "exclude_outside_i": int(antialias)}
    return _node("Resize", torch.zeros(shape.tolist()), maps, None, None, shape, **rule)


def roi_align(
    level: Tensor, boxes: Tensor, scale: float, size: Sequence[int], samples: int, aligned: bool
) -> Tensor:
    """From `level` [1, C, H, W] and `boxes` [R, 4] to [R, C, *size]."""
    return _node(
        "RoiAlign",
        torch.zeros(boxes.shape[0], level.shape[1], *size),
        level,
        boxes,
        torch.zeros_like(boxes[:, 0], dtype=torch.long),
        coordinate_transformation_mode_s="half_pixel" if aligned else "output_half_pixel",
        output_height_i=size[0],
        output_width_i=size[1],
        sampling_ratio_i=max(samples, 0),
        spatial_scale_f=scale,
    )


def nms(
    boxes: Tensor, scores: Tensor, valid: Tensor, threshold: float, extent: float, limit: int
) -> tuple[Tensor, Tensor]:
    """The segments and places of the survivors among `boxes` [S, K, 4], `limit` a segment.

    All valid boxes survive, without limit, unless `threshold` is positive.
    """
    if threshold <= 0:
        threshold, limit = 1.0, torch.iinfo(torch.int32).max
    kept = _node(
        "NonMaxSuppression",
        torch.zeros(1, 3, dtype=torch.long),
        boxes + torch.tensor([0.0, 0.0, extent, extent]),
        torch.where(valid, scores, torch.tensor(2 * _NEVER))[:, None],
        torch.tensor([limit]),
        torch.tensor([min(float(threshold), 1.0)]),
        torch.tensor([_NEVER]),
    )
    return kept[:, 0], kept[:, 2]


def best(scores: Tensor, count: int) -> Tensor:
    """The places of the `count` highest `scores` [K], best first, or of all if there are fewer."""
    return scores.topk(torch.minimum(torch.tensor(count), scores.shape[0])).indices  # type: ignore[arg-type]


def peaks(logits: Tensor, grids: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima [R, K] of `logits` [R, K, M, M] at the sizes `grids` [R, 2], and their places."""
    found = _node(f"maskrcnn::{PEAKS}", torch.zeros(*logits.shape[:2], 2), logits, grids)
    return found[..., 0], found[..., 1].long()
