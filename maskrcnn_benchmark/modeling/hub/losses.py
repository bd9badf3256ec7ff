"""The losses of transformers' detectors, computed for all layers at once. Shapes as in `matching`.

Each term is weighted, and summed over the layers. The total and its gradient are transformers'.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.edges import edge_losses
from maskrcnn_benchmark.modeling.hub.masks import MaskLosses
from maskrcnn_benchmark.modeling.hub.matching import (
    Pairs,
    Truth,
    box_costs,
    focal_costs,
    in_every_layer,
    match,
    most_voted,
    of_labels,
    overlaps,
)
from maskrcnn_benchmark.utils import comm

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Predictions:
    """What a network hands to its loss function, in float32."""

    logits: Tensor
    boxes: Tensor
    layer_logits: Any = None
    layer_boxes: Any = None
    encoder_logits: Any = None
    encoder_boxes: Any = None
    denoising: Any = None
    edges: Any = None
    references: Any = None
    masks: MaskLosses | None = None


Criterion = Callable[[Predictions, Truth, Any], Losses]
"""Its last argument is transformers' config."""


def detr(found: Predictions, truth: Truth, config: Any) -> Losses:
    logits, boxes = _stacked(found, config.auxiliary_loss, encoder=False)
    costs = box_costs(boxes, truth, config.bbox_cost, config.giou_cost)
    pairs = match(costs - config.class_cost * of_labels(logits.detach().softmax(3), truth), truth)
    nothing = logits.shape[3] - 1
    labels = torch.full(logits.shape[:3], nothing, device=logits.device)
    labels[pairs[:3]] = pairs.wanted(truth.labels)
    weights = torch.where(labels == nothing, config.eos_coefficient, 1.0)
    errors = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none")
    means = (errors.view_as(weights) * weights).sum((1, 2)) / weights.sum((1, 2))
    factors = config.bbox_loss_coefficient, config.giou_loss_coefficient
    count = _mean_over_ranks(sum(truth.counts), logits)
    return {"loss_class": means.sum(), **_box_losses(boxes, truth, pairs, count, *factors)}


def lw_detr(found: Predictions, truth: Truth, config: Any) -> Losses:
    """Also RF-DETR's. Each group of queries is matched on its own."""
    has_encoder = config.auxiliary_loss or not found.masks
    logits, boxes = _stacked(found, config.auxiliary_loss, has_encoder)
    costs = box_costs(boxes, truth, config.bbox_cost, config.giou_cost)
    costs += config.class_cost * focal_costs(logits, truth)
    if found.masks:
        costs += found.masks.costs(truth)
    pairs = match(costs, truth, config.group_detr)
    count = _mean_over_ranks(sum(truth.counts) * config.group_detr, logits)

    places, chances = (*pairs[:3], pairs.wanted(truth.labels)), logits.sigmoid()
    alpha = config.focal_alpha
    quality = chances.detach()[places] ** alpha * _ious(boxes, truth, pairs) ** (1 - alpha)
    quality = quality.clamp(min=0.01)
    # From the logits: the logarithm of a chance that has rounded to 0 or 1 would be infinite.
    absent = (chances.square().index_put(places, 1 - quality) * F.logsigmoid(-logits)).sum()
    present = (quality * F.logsigmoid(logits[places])).sum()
    factors = config.bbox_loss_coefficient, config.giou_loss_coefficient
    return {
        "loss_class": -config.class_loss_coefficient * (absent + present) / count,
        **_box_losses(boxes, truth, pairs, count, *factors),
        **(found.masks.losses(pairs, count) if found.masks else {}),
    }


def rt_detr(found: Predictions, truth: Truth, config: Any) -> Losses:
    """Also that of D-FINE, which adds the losses of edges, and of DEIMv2."""
    noised = found.denoising["dn_num_split"][0] if found.denoising else 0
    has_edges = hasattr(config, "max_num_bins")
    logits, boxes = (values.transpose(0, 1) for values in (found.layer_logits, found.layer_boxes))
    encoder_boxes, layers = found.encoder_boxes, len(logits)
    if has_edges:
        boxes, encoder_boxes = boxes.clamp(0, 1), encoder_boxes.clamp(0, 1)
        edges, references = found.edges.transpose(0, 1), found.references.transpose(0, 1)
        layers = len(edges)  # One fewer, and transformers pairs them with the first logits.

    def stacked(values: Tensor, encoder: Tensor) -> Tensor:
        own = values[:, :, noised:]
        further = [own[: layers - 1], encoder[None]] if config.auxiliary_loss else []
        return torch.cat([*further, own[-1:]])

    def edge_terms(queries: slice, used: int, pairs: Pairs, count: Tensor) -> Losses:
        if not (has_edges and config.auxiliary_loss and used):
            return {}
        pairs = pairs.where(pairs.layers < used)
        ious = _ious(boxes[:, :, queries], truth, pairs)
        parts = edges[:, :, queries], references[:, :, queries], logits[-1, :, queries]
        return edge_losses(*parts, used, pairs, pairs.wanted(truth.boxes), ious, count, config)

    own_logits, own_boxes = stacked(logits, found.encoder_logits), stacked(boxes, encoder_boxes)
    if config.use_focal_loss:
        class_costs = focal_costs(own_logits, truth, config.matcher_alpha, config.matcher_gamma)
    else:
        class_costs = -of_labels(own_logits.detach().softmax(3), truth)
    costs = box_costs(own_boxes, truth, config.matcher_bbox_cost, config.matcher_giou_cost)
    pairs = box_pairs = match(costs + config.matcher_class_cost * class_costs, truth)
    count = box_count = _mean_over_ranks(sum(truth.counts), logits)
    if getattr(config, "use_dense_one_to_one", False):
        box_pairs = most_voted(pairs, costs.shape)
        box_count = _mean_over_ranks(len(box_pairs.slots) // len(costs), logits)
    factors = config.weight_loss_bbox, config.weight_loss_giou
    terms = {
        "loss_class": _quality_loss(own_logits, own_boxes, truth, pairs, config) / count,
        **_box_losses(own_boxes, truth, box_pairs, box_count, *factors),
        **edge_terms(slice(noised, None), layers - 1, box_pairs, box_count),
        "loss_denoising": logits.new_zeros(()),
    }
    if noised and config.auxiliary_loss:
        pairs = _denoising_pairs(found.denoising, truth, layers)
        count = count * found.denoising["dn_num_group"]
        copies = logits[:layers, :, :noised], boxes[:layers, :, :noised]
        further = _box_losses(copies[1], truth, pairs, count, *factors)
        further |= edge_terms(slice(noised), layers, pairs, count)
        classes = _quality_loss(*copies, truth, pairs, config) / count
        terms["loss_denoising"] = sum(further.values(), classes)
    return terms


def _stacked(found: Predictions, layers: bool, encoder: bool) -> tuple[Tensor, Tensor]:
    """Logits and boxes [L, N, Q, ...]: the final ones, the earlier layers', the encoder's."""
    parts = [(found.logits[None], found.boxes[None])]
    if layers:
        parts.append((found.layer_logits[:-1], found.layer_boxes[:-1]))
    if encoder:
        parts.append((found.encoder_logits[None], found.encoder_boxes[None]))
    logits, boxes = map(torch.cat, zip(*parts, strict=True))
    return logits, boxes


def _mean_over_ranks(count: int, like: Tensor) -> Tensor:
    """At least 1. Validation stays on its rank, since ranks have different numbers of batches."""
    total = like.new_full((), count)
    if torch.is_grad_enabled() and (ranks := comm.get_world_size()) > 1:
        dist.all_reduce(total)
        total /= ranks
    return total.clamp(min=1)


def _ious(boxes: Tensor, truth: Truth, pairs: Pairs) -> Tensor:
    return overlaps(pairs.predicted(boxes.detach()), pairs.wanted(truth.boxes))[0]


def _box_losses(
    boxes: Tensor, truth: Truth, pairs: Pairs, count: Tensor, l1: float, giou: float
) -> Losses:
    found, wanted = pairs.predicted(boxes), pairs.wanted(truth.boxes)
    return {
        "loss_bbox": l1 * (found - wanted).abs().sum() / count,
        "loss_giou": giou * (1 - overlaps(found, wanted)[1]).sum() / count,
    }


def _quality_loss(logits: Tensor, boxes: Tensor, truth: Truth, pairs: Pairs, config: Any) -> Tensor:
    """Scores learn the IoU of their box: the varifocal loss, or DEIM's matchability-aware loss."""
    places, ious = (*pairs[:3], pairs.wanted(truth.labels)), _ious(boxes, truth, pairs)
    goals, gamma = torch.zeros_like(logits), config.focal_loss_gamma
    weights = logits.detach().sigmoid() ** gamma
    if hasattr(config, "weight_loss_mal"):
        weights *= 1 if config.mal_alpha is None else config.mal_alpha
        goals[places], weights[places], factor = ious**gamma, 1, config.weight_loss_mal
    else:
        weights *= config.focal_loss_alpha
        goals[places], weights[places], factor = ious, ious, config.weight_loss_vfl
    return factor * F.binary_cross_entropy_with_logits(logits, goals, weights, reduction="sum")


def _denoising_pairs(denoising: dict[str, Any], truth: Truth, layers: int) -> Pairs:
    """Each noised copy of an object belongs to that object."""
    groups, queries = denoising["dn_num_group"], torch.cat(denoising["dn_positive_idx"])
    images = [image for image, count in enumerate(truth.counts) for _ in range(groups * count)]
    slots = [slot for count in truth.counts for slot in [*range(count)] * groups]
    return in_every_layer(layers, queries.new_tensor(images), queries, queries.new_tensor(slots))
