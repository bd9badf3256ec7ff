"""RF-DETR's masks, which are products of a query's vector and a map.

Only the products that are read get computed: a few points for matching, and whole masks of the
queries that were matched or detected. Shapes as in `matching`; D channels, P points.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.configs import LossConfig
from maskrcnn_benchmark.modeling.hub.matching import Pairs, Truth
from maskrcnn_benchmark.structures.targets import Targets

_OVERSAMPLING = 3
"""How many candidate points are drawn for each point of a mask's loss."""
_UNCERTAIN_SHARE = 0.75
"""The share of a loss's points that are the least certain candidates. The rest are random."""


class Factors(NamedTuple):
    """One layer's masks, not yet multiplied out: a mask is a query's vector times the maps."""

    vectors: Tensor  # [N, Q, D]
    maps: Tensor  # [N, D, H, W]
    bias: Tensor

    def logits(self, image: int, queries: Tensor) -> Tensor:
        """The mask logits [len(queries), H, W] of some `queries` of one image, in float32."""
        products = self.vectors[image].index_select(0, queries) @ self.maps[image].flatten(1)
        return products.to(self.bias).unflatten(1, self.maps.shape[2:]) + self.bias


def factors(network: Any, queries: Tensor, maps: Tensor) -> Factors:
    """The `Factors` of the queries' masks. This replaces the network's `get_mask_logits`."""
    vectors = network.query_features_proj(network.query_features_block(queries))
    return Factors(vectors, maps, network.segmentation_bias)


def _sample(maps: Tensor, points: Tensor) -> Tensor:
    """`maps` [K, D, H, W] at `points` [K, P, 2], which are shares of their sides: [K, D, P]."""
    return F.grid_sample(maps, 2 * points[:, :, None] - 1, align_corners=False)[..., 0]


def _dice(shared: Tensor, total: Tensor) -> Tensor:
    """The Dice loss, from the sum of two masks' product, `shared`, and that of both, `total`."""
    return 1 - (2 * shared + 1) / (total + 1)


class MaskLosses:
    """One batch's mask costs and mask losses, for the decoder `layers` that have a loss.

    The images lie in a square frame of this `side`. If `is_padded`, every slot of every image is
    computed, and otherwise only those with objects. All random points are drawn on construction.
    """

    def __init__(
        self,
        layers: Sequence[Factors],
        targets: Targets,
        side: int,
        config: LossConfig,
        is_padded: bool,
    ) -> None:
        """Draw the true masks, and the random points at which each layer's masks are compared."""
        self.layers = layers
        self.config = config
        device = targets.boxes.device
        counts = [targets.boxes.shape[1]] * len(targets) if is_padded else targets.counts.tolist()
        self.true_masks = []
        self.has_mask = []
        for image, (count, size) in enumerate(zip(counts, targets.sizes, strict=True)):
            slots = torch.arange(count, device=device)
            images = torch.full_like(slots, image)
            whole = F.pad(size.flip(0), (2, 0))
            self.true_masks.append(targets.draw_masks(images, slots, whole.expand(count, 4), side))
            self.has_mask.append(targets.has_mask(images, slots))
        self.stretch = (side / targets.sizes).flip(1)

        # Points are drawn as transformers draws them, so that one seed gives the same losses.
        images_count, queries, _ = layers[0].vectors.shape
        height, width = layers[0].maps.shape[2:]
        ratio = config.mask_point_sample_ratio
        groups = config.group_detr
        self.rows = [groups * min(count, queries // groups) for count in counts]
        """How many of each image's pairs are computed."""
        pairs = sum(self.rows)
        points = max(height, height * width // ratio)
        self.uncertain_points = int(_UNCERTAIN_SHARE * points)
        shapes = [(1, max(4 * images_count * queries // ratio, 1))]
        shapes += [(pairs, _OVERSAMPLING * points), (pairs, points - self.uncertain_points)]
        self.points = [[torch.rand(*shape, 2, device=device) for shape in shapes] for _ in layers]

    def _truth_at(self, image: int, slots: Tensor, points: Tensor) -> Tensor:
        """The values [K, P] of an image's true masks in `slots` [K], at `points` [K or 1, P, 2]."""
        masks = self.true_masks[image]
        side = masks.shape[1]
        pixels = (points * self.stretch[image] * side).long()
        x, y = pixels.clamp(max=side - 1).unbind(2)
        return (masks[slots[:, None], y, x] * (pixels < side).all(2)).to(points)

    @torch.no_grad()
    def costs(self, truth: Truth) -> Tensor:
        """The mask cost [L, N, Q, G] of matching each query to each object.

        An object without a mask costs nothing.
        """
        costs = truth.boxes.new_zeros(
            len(self.layers), *self.layers[0].vectors.shape[:2], truth.boxes.shape[1]
        )
        for layer, (vectors, maps, bias) in enumerate(self.layers):
            points = self.points[layer][0]
            inside = _sample(torch.ones_like(maps[:1, :1]).to(bias), points)[0]
            for image, count in enumerate(map(len, self.true_masks)):
                if not count:
                    continue
                logits = vectors[image].to(bias) @ _sample(maps[image, None].to(bias), points)[0]
                logits += bias * inside
                true_masks = self._truth_at(image, torch.arange(count, device=bias.device), points)
                probabilities = logits.sigmoid()
                entropy = F.softplus(logits).sum(1, True) - logits @ true_masks.T
                entropy /= logits.shape[1]
                dice = _dice(
                    probabilities @ true_masks.T, probabilities.sum(1, True) + true_masks.sum(1)
                )
                both = self.config.mask_class_loss_coefficient * entropy
                both += self.config.mask_dice_loss_coefficient * dice
                costs[layer, image, :, :count] = both * self.has_mask[image]
        return costs

    def losses(self, pairs: Pairs, count: Tensor) -> dict[str, Tensor]:
        """The pairs' cross-entropy and Dice losses at sampled points, divided by `count`."""
        # The valid pairs come first, in the order of their queries, as transformers has them.
        last = self.layers[0].vectors.shape[1]
        order = pairs.queries.masked_fill(~pairs.valid, last).argsort(dim=2, stable=True)
        queries, slots, valid = (part.gather(2, order) for part in pairs)
        found = []
        true_masks = []
        known = []
        for number, layer in enumerate(self.layers):
            masks = [layer.logits(n, queries[number, n, :rows]) for n, rows in enumerate(self.rows)]
            logits = torch.cat(masks)[:, None]
            _, candidates, random = self.points[number]
            certainty = _sample(logits.detach(), candidates)[:, 0].abs()
            chosen = certainty.topk(self.uncertain_points, largest=False).indices
            points = torch.cat([candidates.take_along_dim(chosen[..., None], 1), random], 1)
            found.append(_sample(logits, points)[:, 0])
            for image, places in enumerate(points.split(self.rows)):
                rows = number, image, slice(len(places))
                true_masks.append(self._truth_at(image, slots[rows], places))
                known.append(self.has_mask[image][slots[rows]] & valid[rows])
        logits = torch.cat(found)
        true_values = torch.cat(true_masks)
        weights = torch.cat(known) / count
        entropy = F.binary_cross_entropy_with_logits(logits, true_values, reduction="none").mean(1)
        probabilities = logits.sigmoid()
        dice = _dice((probabilities * true_values).sum(1), (probabilities + true_values).sum(1))
        return {
            "loss_mask": self.config.mask_class_loss_coefficient * (entropy * weights).sum(),
            "loss_dice": self.config.mask_dice_loss_coefficient * (dice * weights).sum(),
        }


def within_boxes(logits: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Crop whole-image mask `logits` [K, H, W] to probabilities [K, 1, side, side] in `boxes`.

    The boxes [K, 4] are corners, as shares of the image's sides.
    """
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side
    x, y = (boxes[:, n, None] + steps * (boxes[:, n + 2] - boxes[:, n])[:, None] for n in (0, 1))
    grid = torch.stack([x[:, None].expand(-1, side, -1), y[:, :, None].expand(-1, -1, side)], 3)
    return F.grid_sample(
        logits[:, None], 2 * grid - 1, mode="bilinear", padding_mode="border", align_corners=False
    ).sigmoid()
