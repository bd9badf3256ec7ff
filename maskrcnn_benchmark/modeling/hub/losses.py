"""The losses of transformers' detectors, computed for all layers at once. Shapes as in `matching`.

Each term is weighted, and summed over the layers. The total and its gradient are transformers'.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.configs import LossConfig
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


class Denoising(TypedDict):
    """How transformers laid out the denoising queries, which are noised copies of objects."""

    dn_num_split: list[int]  # the number of denoising queries, and of the others
    dn_num_group: int  # the copies of each object
    dn_positive_idx: list[Tensor]  # each image's queries that should give their object back


@dataclass(frozen=True)
class Predictions:
    """What a network hands to its loss function, in float32. None marks what a model lacks."""

    logits: Tensor  # [N, Q, C] of the last decoder layer
    boxes: Tensor  # [N, Q, 4]
    layer_logits: Tensor | None = None  # [L, N, Q, C]; RT-DETR's kin have N before L
    layer_boxes: Tensor | None = None
    encoder_logits: Tensor | None = None  # [N, Q, C] of the encoder's proposals
    encoder_boxes: Tensor | None = None
    denoising: Denoising | None = None
    edges: Tensor | None = None  # [N, L, Q, 4 B] D-FINE's logits over B bins for each edge
    references: Tensor | None = None  # [N, L, Q, 4] the boxes that `edges` are offsets from
    masks: MaskLosses | None = None


Criterion = Callable[[Predictions, Truth, LossConfig], Losses]
"""The loss function of one kind of detector."""


def detr(found: Predictions, truth: Truth, config: LossConfig) -> Losses:
    """DETR's losses: cross-entropy with a class for "no object", and L1 and GIoU of boxes."""
    logits, boxes = _stacked(found, config.auxiliary_loss, encoder=False)
    costs = box_costs(boxes, truth, config.bbox_cost, config.giou_cost)
    pairs = match(costs - config.class_cost * of_labels(logits.detach().softmax(3), truth), truth)
    no_object = logits.shape[3] - 1
    labels = torch.full(logits.shape[:3], no_object, device=logits.device)
    labels[pairs.query_index] = pairs.of_objects(truth.labels)
    weights = torch.where(labels == no_object, config.eos_coefficient, 1.0)
    errors = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none")
    means = (errors.view_as(weights) * weights).sum((1, 2)) / weights.sum((1, 2))

    count = _mean_over_ranks(sum(truth.counts), logits)
    return {
        "loss_class": means.sum(),
        **_box_losses(
            boxes, truth, pairs, count, config.bbox_loss_coefficient, config.giou_loss_coefficient
        ),
    }


def lw_detr(found: Predictions, truth: Truth, config: LossConfig) -> Losses:
    """The losses of LW-DETR and RF-DETR: an IoU-aware class loss, boxes, and any masks.

    Each group of queries is matched on its own.
    """
    has_encoder = config.auxiliary_loss or not found.masks
    logits, boxes = _stacked(found, config.auxiliary_loss, has_encoder)
    costs = box_costs(boxes, truth, config.bbox_cost, config.giou_cost)
    costs += config.class_cost * focal_costs(logits, truth)
    if found.masks:
        costs += found.masks.costs(truth)
    pairs = match(costs, truth, config.group_detr)
    count = _mean_over_ranks(sum(truth.counts) * config.group_detr, logits)

    places = (*pairs.query_index, pairs.of_objects(truth.labels))
    probabilities = logits.sigmoid()
    alpha = config.focal_alpha
    quality = probabilities.detach()[places] ** alpha * _ious(boxes, truth, pairs) ** (1 - alpha)
    quality = quality.clamp(min=0.01)
    # From the logits: the logarithm of a probability that has rounded to 0 or 1 would be infinite.
    absent = (probabilities.square().index_put(places, 1 - quality) * F.logsigmoid(-logits)).sum()
    present = (quality * F.logsigmoid(logits[places])).sum()

    return {
        "loss_class": -config.class_loss_coefficient * (absent + present) / count,
        **_box_losses(
            boxes, truth, pairs, count, config.bbox_loss_coefficient, config.giou_loss_coefficient
        ),
        **(found.masks.losses(pairs, count) if found.masks else {}),
    }


def rt_detr(found: Predictions, truth: Truth, config: LossConfig) -> Losses:
    """The losses of RT-DETR and its kin: scores, boxes, and the same for denoising queries.

    D-FINE and DEIMv2 add the losses of edges.
    """
    assert found.layer_logits is not None and found.layer_boxes is not None
    assert found.encoder_logits is not None and found.encoder_boxes is not None
    noised = found.denoising["dn_num_split"][0] if found.denoising else 0  # the first queries
    has_edges = hasattr(config, "max_num_bins")
    logits = found.layer_logits.transpose(0, 1)
    boxes = found.layer_boxes.transpose(0, 1)
    encoder_boxes = found.encoder_boxes
    layers = len(logits)
    if has_edges:
        assert found.edges is not None and found.references is not None
        boxes = boxes.clamp(0, 1)
        encoder_boxes = encoder_boxes.clamp(0, 1)
        edges = found.edges.transpose(0, 1)
        references = found.references.transpose(0, 1)
        layers = len(edges)  # One fewer, and transformers pairs them with the first logits.

    def stacked(values: Tensor, encoder: Tensor) -> Tensor:
        """The ordinary queries' values of each output that has a loss, the last layer's last."""
        ordinary = values[:, :, noised:]
        further = [ordinary[: layers - 1], encoder[None]] if config.auxiliary_loss else []
        return torch.cat([*further, ordinary[-1:]])

    def edge_terms(queries: slice, used: int, pairs: Pairs, count: Tensor) -> Losses:
        """The edge losses of these `queries` in the first `used` layers, if the model has any."""
        if not (has_edges and config.auxiliary_loss and used):
            return {}
        pairs = pairs.where(pairs.layers < used)
        ious = _ious(boxes[:, :, queries], truth, pairs)
        return edge_losses(
            edges=edges[:, :, queries],
            references=references[:, :, queries],
            final_logits=logits[-1, :, queries],
            layers=used,
            pairs=pairs,
            true_boxes=pairs.of_objects(truth.boxes),
            ious=ious,
            count=count,
            config=config,
        )

    query_logits = stacked(logits, found.encoder_logits)
    query_boxes = stacked(boxes, encoder_boxes)
    if config.use_focal_loss:
        class_costs = focal_costs(query_logits, truth, config.matcher_alpha, config.matcher_gamma)
    else:
        class_costs = -of_labels(query_logits.detach().softmax(3), truth)
    costs = box_costs(query_boxes, truth, config.matcher_bbox_cost, config.matcher_giou_cost)
    pairs = match(costs + config.matcher_class_cost * class_costs, truth)
    count = _mean_over_ranks(sum(truth.counts), logits)
    if getattr(config, "use_dense_one_to_one", False):
        box_pairs = most_voted(pairs, costs.shape)
        box_count = _mean_over_ranks(len(box_pairs.slots) // len(costs), logits)
    else:
        box_pairs = pairs
        box_count = count
    l1_weight = config.weight_loss_bbox
    giou_weight = config.weight_loss_giou
    terms = {
        "loss_class": _quality_loss(query_logits, query_boxes, truth, pairs, config) / count,
        **_box_losses(query_boxes, truth, box_pairs, box_count, l1_weight, giou_weight),
        **edge_terms(slice(noised, None), layers - 1, box_pairs, box_count),
        "loss_denoising": logits.new_zeros(()),
    }
    if found.denoising and noised and config.auxiliary_loss:
        pairs = _denoising_pairs(found.denoising, truth, layers)
        count = count * found.denoising["dn_num_group"]
        noised_logits = logits[:layers, :, :noised]
        noised_boxes = boxes[:layers, :, :noised]
        further = _box_losses(noised_boxes, truth, pairs, count, l1_weight, giou_weight)
        further |= edge_terms(slice(noised), layers, pairs, count)
        classes = _quality_loss(noised_logits, noised_boxes, truth, pairs, config) / count
        terms["loss_denoising"] = sum(further.values(), classes)
    return terms


def _stacked(found: Predictions, layers: bool, encoder: bool) -> tuple[Tensor, Tensor]:
    """Stack the logits and the boxes of the outputs that have a loss, to [L, N, Q, ...].

    The final ones come first, then with `layers` the earlier layers', and with `encoder` the
    encoder's.
    """
    parts = [(found.logits[None], found.boxes[None])]
    if layers:
        assert found.layer_logits is not None and found.layer_boxes is not None
        parts.append((found.layer_logits[:-1], found.layer_boxes[:-1]))
    if encoder:
        assert found.encoder_logits is not None and found.encoder_boxes is not None
        parts.append((found.encoder_logits[None], found.encoder_boxes[None]))
    logits, boxes = map(torch.cat, zip(*parts, strict=True))
    return logits, boxes


def _mean_over_ranks(count: int, like: Tensor) -> Tensor:
    """The mean of `count` over the ranks, at least 1, as a scalar of the type of `like`.

    Validation stays on its rank, since ranks have different numbers of batches.
    """
    total = like.new_full((), count)
    ranks = comm.get_world_size()
    if torch.is_grad_enabled() and ranks > 1:
        dist.all_reduce(total)
        total /= ranks
    return total.clamp(min=1)


def _ious(boxes: Tensor, truth: Truth, pairs: Pairs) -> Tensor:
    """The IoU [M] of each pair's predicted and true box, without a gradient."""
    return overlaps(pairs.of_queries(boxes.detach()), pairs.of_objects(truth.boxes))[0]


def _box_losses(
    boxes: Tensor, truth: Truth, pairs: Pairs, count: Tensor, l1: float, giou: float
) -> Losses:
    """The pairs' L1 and GIoU losses, weighted by `l1` and `giou`, and divided by `count`."""
    found = pairs.of_queries(boxes)
    true_boxes = pairs.of_objects(truth.boxes)
    return {
        "loss_bbox": l1 * (found - true_boxes).abs().sum() / count,
        "loss_giou": giou * (1 - overlaps(found, true_boxes)[1]).sum() / count,
    }


def _quality_loss(
    logits: Tensor, boxes: Tensor, truth: Truth, pairs: Pairs, config: LossConfig
) -> Tensor:
    """The summed class loss by which scores learn the IoU of their box.

    It is the varifocal loss, or DEIM's matchability-aware loss.
    """
    places = (*pairs.query_index, pairs.of_objects(truth.labels))
    ious = _ious(boxes, truth, pairs)
    target_scores = torch.zeros_like(logits)
    gamma = config.focal_loss_gamma
    weights = logits.detach().sigmoid() ** gamma
    if hasattr(config, "weight_loss_mal"):
        weights *= 1 if config.mal_alpha is None else config.mal_alpha
        target_scores[places] = ious**gamma
        weights[places] = 1
        factor = config.weight_loss_mal
    else:
        weights *= config.focal_loss_alpha
        target_scores[places] = ious
        weights[places] = ious
        factor = config.weight_loss_vfl
    return factor * F.binary_cross_entropy_with_logits(
        logits, target_scores, weights, reduction="sum"
    )


def _denoising_pairs(denoising: Denoising, truth: Truth, layers: int) -> Pairs:
    """Pair each denoising query with the object that it is a noised copy of, in every layer."""
    groups = denoising["dn_num_group"]
    queries = torch.cat(denoising["dn_positive_idx"])
    images = [image for image, count in enumerate(truth.counts) for _ in range(groups * count)]
    slots = [slot for count in truth.counts for slot in [*range(count)] * groups]
    return in_every_layer(layers, queries.new_tensor(images), queries, queries.new_tensor(slots))
