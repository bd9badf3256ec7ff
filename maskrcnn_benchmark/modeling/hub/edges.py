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
    used: Tensor,
    pairs: Pairs,
    true_boxes: Tensor,
    ious: Tensor,
    count: Tensor,
    config: LossConfig,
) -> dict[str, Tensor]:
    """D-FINE's localisation and self-distillation losses, for the layers that have `pairs`.

    `edges` [L, N, Q, 4 B] are logits over offsets from the boxes `references`. They learn from the
    pairs' `true_boxes`, weighted by their `ious`, and from the last layer. Only the queries that
    are `used` [Q] count, and `count` divides the first loss.
    """
    layers = len(pairs.valid)
    edges = edges.unflatten(3, (4, -1))
    learning = edges[:layers]
    below, share = _two_bins(pairs.of_queries(references[:layers].detach()), true_boxes, config)
    likelihoods = pairs.of_queries(learning).log_softmax(4)
    lower, upper = likelihoods.gather(4, torch.stack([below, below + 1], 4)).unbind(4)
    errors = -torch.lerp(lower, upper, share).sum(3)

    students = F.log_softmax(learning / _TEMPERATURE, 4)
    teacher = F.softmax(edges[-1].detach() / _TEMPERATURE, 3)
    divergences = (torch.xlogy(teacher, teacher) - teacher * students).sum((3, 4))
    # Matched queries and the others each have a mean, which counts by the root of their number.
    matched = pairs.valid[0].sum()
    roots = torch.stack([matched, len(final_logits) * used.sum() - matched]).to(ious).sqrt()
    of_matched, of_others = torch.where(roots > 0, 1 / (roots * roots.sum()), 0)
    weights = (final_logits.detach().amax(2).sigmoid() * used * of_others).expand(layers, -1, -1)
    changes = ious * of_matched - pairs.of_queries(weights)
    distilled = (divergences * weights).sum() + pairs.total(pairs.of_queries(divergences) * changes)
    return {
        "loss_edges": config.weight_loss_fgl * pairs.total(errors * ious) / count,
        "loss_distillation": config.weight_loss_ddf * _TEMPERATURE**2 / 4 * distilled,
    }


def _two_bins(references: Tensor, true_boxes: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The two bins around the offset of each edge of `true_boxes` [..., 4] from its reference box.

    Returns the lower bin, and the share of the upper one.
    """
    scale = abs(config.reg_scale)
    half = config.max_num_bins // 2
    bound = abs(config.up) * scale
    steps = torch.arange(-half, half + 1, dtype=true_boxes.dtype, device=true_boxes.device)
    rising = (bound + 1) ** (steps.abs() / (half - 1)) - 1
    bins = steps.sign() * rising.masked_fill(steps.abs() == half, 2 * bound)

    centres, sides = references.chunk(2, -1)
    start, end = corners(true_boxes).chunk(2, -1)
    outwards = torch.cat([centres - start, end - centres], -1)
    offsets = outwards / (torch.cat([sides, sides], -1) / scale + 1e-16) - 0.5 * scale
    below = (torch.bucketize(offsets, bins, right=True) - 1).clamp(0, len(bins) - 2)
    return below, ((offsets - bins[below]) / bins.diff()[below]).clamp(0, 1)
