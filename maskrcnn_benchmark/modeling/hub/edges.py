"""D-FINE's losses on the distribution of each edge of a box. Shapes as in `matching`; B bins."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.configs import LossConfig
from maskrcnn_benchmark.modeling.hub.matching import Pairs, corners

_TEMPERATURE = 5


def edge_losses(
    edges: Tensor,
    references: Tensor,
    final_logits: Tensor,
    layers: int,
    pairs: Pairs,
    true_boxes: Tensor,
    ious: Tensor,
    count: Tensor,
    config: LossConfig,
) -> dict[str, Tensor]:
    """D-FINE's localisation and self-distillation losses, for the first `layers` of `edges`.

    `edges` [L, N, Q, 4 B] are logits over offsets from the boxes `references`. They learn from the
    pairs' `true_boxes` [M, 4], weighted by `ious` [M], and from the last layer. `count` divides the
    first loss.
    """
    edges = edges.unflatten(3, (4, -1))
    target_bins = _two_bins(pairs.of_queries(references.detach()), true_boxes, config)
    errors = -(target_bins * pairs.of_queries(edges).log_softmax(2)).sum((1, 2))

    students = F.log_softmax(edges[:layers] / _TEMPERATURE, 4)
    teacher = F.softmax(edges[-1].detach() / _TEMPERATURE, 3).expand_as(students)
    divergences = F.kl_div(students, teacher, reduction="none").sum((3, 4)) * _TEMPERATURE**2 / 4
    # Matched queries and the others each have a mean, which counts by the root of their number.
    matched = len(ious) // layers
    roots = matched**0.5, (divergences[0].numel() - matched) ** 0.5
    of_matched, of_others = (1 / (root * sum(roots)) if root else 0 for root in roots)
    weights = (final_logits.detach().sigmoid().amax(2) * of_others).repeat(layers, 1, 1)
    weights[pairs.query_index] = ious * of_matched
    return {
        "loss_edges": config.weight_loss_fgl * (errors * ious).sum() / count,
        "loss_distillation": config.weight_loss_ddf * (divergences * weights).sum(),
    }


def _two_bins(references: Tensor, true_boxes: Tensor, config: LossConfig) -> Tensor:
    """The target distributions [M, 4, B] of the edges of `true_boxes`.

    Each edge's offset from its reference box is shared between the two bins around it.
    """
    scale = abs(config.reg_scale)
    half = config.max_num_bins // 2
    bound = abs(config.up) * scale
    rising = [(bound + 1) ** (step / (half - 1)) - 1 for step in range(1, half)] + [2 * bound]
    bins = true_boxes.new_tensor([*(-value for value in reversed(rising)), 0, *rising])

    centres = references[:, :2].repeat(1, 2)
    sides = references[:, 2:].repeat(1, 2)
    outwards = (corners(true_boxes) - centres) * true_boxes.new_tensor([-1, -1, 1, 1])
    offsets = outwards / (sides / scale + 1e-16) - 0.5 * scale
    below = (torch.bucketize(offsets, bins, right=True) - 1).clamp(0, len(bins) - 2)
    share = ((offsets - bins[below]) / bins.diff()[below]).clamp(0, 1)[..., None]
    return F.one_hot(below, len(bins)) * (1 - share) + F.one_hot(below + 1, len(bins)) * share
