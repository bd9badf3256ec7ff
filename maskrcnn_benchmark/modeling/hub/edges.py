"""D-FINE's losses on the distribution of each edge of a box. Shapes as in `matching`; B bins."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.matching import Pairs, corners

_TEMPERATURE = 5


def edge_losses(
    edges: Tensor,
    references: Tensor,
    final_logits: Tensor,
    layers: int,
    pairs: Pairs,
    wanted: Tensor,
    ious: Tensor,
    count: Tensor,
    config: Any,
) -> dict[str, Tensor]:
    """The first `layers` of `edges` [L, N, Q, 4 B] learn from the boxes and from the last layer."""
    edges = edges.unflatten(3, (4, -1))
    goals = _two_bins(pairs.predicted(references.detach()), wanted, config)
    errors = -(goals * pairs.predicted(edges).log_softmax(2)).sum((1, 2))

    pupils = F.log_softmax(edges[:layers] / _TEMPERATURE, 4)
    teacher = F.softmax(edges[-1].detach() / _TEMPERATURE, 3).expand_as(pupils)
    gaps = F.kl_div(pupils, teacher, reduction="none").sum((3, 4)) * _TEMPERATURE**2 / 4
    # Matched queries and the others each have a mean, which counts by the root of their number.
    matched = len(ious) // layers
    roots = matched**0.5, (gaps[0].numel() - matched) ** 0.5
    of_matched, of_others = (1 / (root * sum(roots)) if root else 0 for root in roots)
    weights = (final_logits.detach().sigmoid().amax(2) * of_others).repeat(layers, 1, 1)
    weights[pairs[:3]] = ious * of_matched
    return {
        "loss_edges": config.weight_loss_fgl * (errors * ious).sum() / count,
        "loss_distillation": config.weight_loss_ddf * (gaps * weights).sum(),
    }


def _two_bins(references: Tensor, wanted: Tensor, config: Any) -> Tensor:
    """[M, 4, B]: each edge's offset from its reference box, shared between the bins around it."""
    scale, half = abs(config.reg_scale), config.max_num_bins // 2
    reach = abs(config.up) * scale
    rising = [(reach + 1) ** (step / (half - 1)) - 1 for step in range(1, half)] + [2 * reach]
    bins = wanted.new_tensor([*(-value for value in reversed(rising)), 0, *rising])

    centres, sides = references[:, :2].repeat(1, 2), references[:, 2:].repeat(1, 2)
    outwards = (corners(wanted) - centres) * wanted.new_tensor([-1, -1, 1, 1])
    offsets = outwards / (sides / scale + 1e-16) - 0.5 * scale
    below = (torch.bucketize(offsets, bins, right=True) - 1).clamp(0, len(bins) - 2)
    share = ((offsets - bins[below]) / bins.diff()[below]).clamp(0, 1)[..., None]
    return F.one_hot(below, len(bins)) * (1 - share) + F.one_hot(below + 1, len(bins)) * share
