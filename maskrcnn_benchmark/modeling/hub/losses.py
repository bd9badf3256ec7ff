"""The losses of transformers' detectors, computed for all layers at once. Shapes as in `matching`.

Each term is weighted, and summed over the layers. The total and its gradient are transformers'.
Nothing is read from the device. A class loss is first taken as if no query had an object, and then
corrected at the pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.configs import LossConfig
from maskrcnn_benchmark.modeling.hub.denoising import Denoising
from maskrcnn_benchmark.modeling.hub.edges import edge_losses
from maskrcnn_benchmark.modeling.hub.masks import MaskLosses
from maskrcnn_benchmark.modeling.hub.matching import (
    Pairs,
    Truth,
    box_costs,
    focal_costs,
    match,
    most_voted,
    of_labels,
    overlaps,
)
from maskrcnn_benchmark.modeling.unlabelled import without_loss
from maskrcnn_benchmark.utils import comm

Losses = dict[str, Tensor]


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
    likelihoods = logits.log_softmax(3)
    of_no_object = likelihoods[..., -1]
    if truth.unlabelled is not None:  # An object of such a class is no mistake either.
        is_wrong = F.pad(~truth.unlabelled, (0, 1))[:, None]
        of_no_object = likelihoods.masked_fill(is_wrong, -torch.inf).logsumexp(3)
    of_no_object = config.eos_coefficient * of_no_object
    changes = pairs.of_classes(likelihoods, truth) - pairs.of_queries(of_no_object)
    errors = -of_no_object.sum((1, 2)) - torch.where(pairs.valid, changes, 0).sum((1, 2))
    matched = pairs.valid.sum((1, 2)).to(errors)
    means = errors / (matched + config.eos_coefficient * (of_no_object[0].numel() - matched))

    count = truth.mean_count.clamp(min=1)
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
    count = (truth.mean_count * config.group_detr).clamp(min=1)

    def if_absent(logits: Tensor) -> Tensor:
        """The focal loss of a score without an object. From the logit, it is always finite."""
        return logits.sigmoid().square() * F.softplus(logits)

    logits = without_loss(logits, _unknown(logits, truth, pairs))
    matched = pairs.of_classes(logits, truth)
    alpha = config.focal_alpha
    quality = matched.detach().sigmoid() ** alpha * _ious(boxes, truth, pairs) ** (1 - alpha)
    present = F.binary_cross_entropy_with_logits(matched, quality.clamp(min=0.01), reduction="none")
    errors = if_absent(logits).sum() + pairs.total(present - if_absent(matched))

    return {
        "loss_class": config.class_loss_coefficient * errors / count,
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
    noised = found.denoising.length if found.denoising else 0  # the first queries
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

    def edge_terms(queries: slice, used: Tensor, pairs: Pairs, count: Tensor) -> Losses:
        """The edge losses of these `queries` in the `pairs`' layers, if the model has any."""
        if not (has_edges and config.auxiliary_loss and len(pairs.valid)):
            return {}
        return edge_losses(
            edges=edges[:, :, queries],
            references=references[:, :, queries],
            final_logits=logits[-1, :, queries],
            used=used,
            pairs=pairs,
            true_boxes=pairs.of_objects(truth.boxes),
            ious=_ious(boxes[: len(pairs.valid), :, queries], truth, pairs),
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
    count = truth.mean_count.clamp(min=1)
    if counts_its_matches(config):
        box_pairs = most_voted(pairs, costs.shape)
        box_count = mean_over_ranks(box_pairs.valid[0].sum().to(count)).clamp(min=1)
    else:
        box_pairs = pairs
        box_count = count
    l1_weight = config.weight_loss_bbox
    giou_weight = config.weight_loss_giou
    every = pairs.valid.new_ones(costs.shape[2])
    terms = {
        "loss_class": _quality_loss(query_logits, query_boxes, every, truth, pairs, config) / count,
        **_box_losses(query_boxes, truth, box_pairs, box_count, l1_weight, giou_weight),
        **edge_terms(slice(noised, None), every, box_pairs.in_first(layers - 1), box_count),
        "loss_denoising": logits.new_zeros(()),
    }
    if found.denoising and config.auxiliary_loss:
        pairs = found.denoising.pairs(layers)
        used = found.denoising.used
        count = count * found.denoising.groups
        noised_logits = logits[:layers, :, :noised]
        noised_boxes = boxes[:layers, :, :noised]
        further = _box_losses(noised_boxes, truth, pairs, count, l1_weight, giou_weight)
        further |= edge_terms(slice(noised), used, pairs, count)
        classes = _quality_loss(noised_logits, noised_boxes, used, truth, pairs, config) / count
        terms["loss_denoising"] = sum(further.values(), classes)
    return terms


def counts_its_matches(config: LossConfig) -> bool:
    """Whether box losses are divided by the number of queries that any layer matched, as DEIMv2's.

    The ranks can share that number only in the middle of a pass.
    """
    return getattr(config, "use_dense_one_to_one", False)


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


def mean_over_ranks(count: Tensor) -> Tensor:
    """The mean of the scalar `count` over the ranks.

    Validation stays on its rank, since ranks have different numbers of batches.
    """
    ranks = comm.get_world_size()
    if ranks == 1 or not torch.is_grad_enabled():
        return count
    share = count / ranks
    dist.all_reduce(share)
    return share


def _unknown(logits: Tensor, truth: Truth, pairs: Pairs) -> Tensor | None:
    """Which of the `logits` are of an unlabelled class, in a query without an object."""
    if truth.unlabelled is None:
        return None
    objects = logits.new_zeros(logits.shape[:3])
    objects = objects.scatter_add(2, pairs.queries, pairs.valid.to(objects))
    return truth.unlabelled[:, None] & (objects == 0)[..., None]


def _ious(boxes: Tensor, truth: Truth, pairs: Pairs) -> Tensor:
    """The IoU [L, N, K] of each pair's predicted and true box, without a gradient."""
    return overlaps(pairs.of_queries(boxes.detach()), pairs.of_objects(truth.boxes))[0]


def _box_losses(
    boxes: Tensor, truth: Truth, pairs: Pairs, count: Tensor, l1: float, giou: float
) -> Losses:
    """The pairs' L1 and GIoU losses, weighted by `l1` and `giou`, and divided by `count`."""
    found = pairs.of_queries(boxes)
    true_boxes = pairs.of_objects(truth.boxes)
    return {
        "loss_bbox": l1 * pairs.total((found - true_boxes).abs().sum(3)) / count,
        "loss_giou": giou * pairs.total(1 - overlaps(found, true_boxes)[1]) / count,
    }


def _quality_loss(
    logits: Tensor, boxes: Tensor, used: Tensor, truth: Truth, pairs: Pairs, config: LossConfig
) -> Tensor:
    """The summed class loss by which the queries that are `used` [Q] learn the IoU of their box.

    It is the varifocal loss, or DEIM's matchability-aware loss.
    """
    gamma = config.focal_loss_gamma
    logits = without_loss(logits, _unknown(logits, truth, pairs))
    matched = pairs.of_classes(logits, truth)
    ious = _ious(boxes, truth, pairs)
    if hasattr(config, "weight_loss_mal"):
        alpha = 1 if config.mal_alpha is None else config.mal_alpha
        present = F.binary_cross_entropy_with_logits(matched, ious**gamma, reduction="none")
        factor = config.weight_loss_mal
    else:
        alpha = config.focal_loss_alpha
        present = F.binary_cross_entropy_with_logits(matched, ious, ious, reduction="none")
        factor = config.weight_loss_vfl

    def if_absent(logits: Tensor) -> Tensor:
        """The loss of a score without an object."""
        return alpha * logits.detach().sigmoid() ** gamma * F.softplus(logits)

    absent = (if_absent(logits).sum(3) * used).sum()
    return factor * (absent + pairs.total(present - if_absent(matched)))
