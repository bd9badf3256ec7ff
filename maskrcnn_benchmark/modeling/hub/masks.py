"""RF-DETR's masks, which are products of a query's vector and a map.

Only the products that are read get computed: a few points for matching, and whole masks of the
queries that were matched or detected. Shapes as in `matching`; D channels, P points.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.modeling.hub.matching import Pairs, Truth
from maskrcnn_benchmark.structures.targets import Targets

_CANDIDATES, _UNSURE = 3, 0.75
"""This share of a loss's points are the least certain of so many times as many."""


class Factors(NamedTuple):
    vectors: Tensor  # [N, Q, D]
    maps: Tensor  # [N, D, H, W]
    bias: Tensor

    def logits(self, image: int, queries: Tensor) -> Tensor:
        """[len(queries), H, W] in float32."""
        products = self.vectors[image, queries] @ self.maps[image].flatten(1)
        return products.to(self.bias).unflatten(1, self.maps.shape[2:]) + self.bias


def factors(network: Any, queries: Tensor, maps: Tensor) -> Factors:
    """Takes the place of the network's `get_mask_logits`."""
    vectors = network.query_features_proj(network.query_features_block(queries))
    return Factors(vectors, maps, network.segmentation_bias)


def _sample(maps: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """`maps` [K, D, H, W] at `points` [K, P, 2], which are shares of their sides: [K, D, P]."""
    return F.grid_sample(maps, 2 * points[:, :, None] - 1, mode, align_corners=False)[..., 0]


def _dice(shared: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * shared + 1) / (total + 1)


class MaskLosses:
    """For the `layers` that have a loss. The images lie in a `frame` of this height and width."""

    def __init__(
        self, layers: Sequence[Factors], targets: Targets, frame: Sequence[int], config: Any
    ) -> None:
        self.layers, self.config = layers, config
        device, counts = targets.boxes.device, targets.counts.tolist()
        self.wanted, self.has_mask = [], []
        for image, (count, size) in enumerate(zip(counts, targets.sizes, strict=True)):
            slots = torch.arange(count, device=device)
            images, whole = torch.full_like(slots, image), F.pad(size.flip(0), (2, 0))
            drawn = targets.draw_masks(images, slots, whole.expand(count, 4), max(frame))
            self.wanted.append(drawn.to(layers[0].bias))
            self.has_mask.append(targets.has_mask(images, slots))
        self.stretch = (targets.sizes.new_tensor(frame) / targets.sizes).flip(1)

        # Points are drawn as transformers draws them, so that one seed gives the same losses.
        (images_count, queries, _), (height, width) = (
            layers[0].vectors.shape,
            layers[0].maps.shape[2:],
        )
        ratio, groups = config.mask_point_sample_ratio, config.group_detr
        pairs = groups * sum(min(count, queries // groups) for count in counts)
        points = max(height, height * width // ratio)
        self.unsure = int(_UNSURE * points)
        shapes = [(1, max(4 * images_count * queries // ratio, 1))]
        shapes += [(pairs, _CANDIDATES * points), (pairs, points - self.unsure)]
        self.points = [[torch.rand(*shape, 2, device=device) for shape in shapes] for _ in layers]

    def _truth_at(self, image: int, points: Tensor) -> Tensor:
        """[count, P]: all of an image's masks at `points` [P, 2]."""
        return _sample(self.wanted[image][None], points[None] * self.stretch[image], "nearest")[0]

    @torch.no_grad()
    def costs(self, truth: Truth) -> Tensor:
        """[L, N, Q, G]. An object without a mask costs nothing."""
        costs = truth.boxes.new_zeros(
            len(self.layers), *self.layers[0].vectors.shape[:2], truth.boxes.shape[1]
        )
        for layer, (vectors, maps, bias) in enumerate(self.layers):
            points = self.points[layer][0]
            inside = _sample(torch.ones_like(maps[:1, :1]).to(bias), points)[0]
            for image, count in enumerate(truth.counts):
                if not count:
                    continue
                logits = vectors[image].to(bias) @ _sample(maps[image, None].to(bias), points)[0]
                logits += bias * inside
                wanted, chances = self._truth_at(image, points[0]), logits.sigmoid()
                entropy = (F.softplus(logits).sum(1, True) - logits @ wanted.T) / logits.shape[1]
                dice = _dice(chances @ wanted.T, chances.sum(1, True) + wanted.sum(1))
                both = self.config.mask_class_loss_coefficient * entropy
                both += self.config.mask_dice_loss_coefficient * dice
                costs[layer, image, :, :count] = both * self.has_mask[image]
        return costs

    def losses(self, pairs: Pairs, count: Tensor) -> dict[str, Tensor]:
        images, found, wanted, known = range(len(self.wanted)), [], [], []
        for number, layer in enumerate(self.layers):
            own = pairs.where(pairs.layers == number)
            rows = [own.images == image for image in images]
            logits = torch.cat([layer.logits(n, own.queries[rows[n]]) for n in images])[:, None]
            _, candidates, random = self.points[number]
            certainty = _sample(logits.detach(), candidates)[:, 0].abs()
            chosen = certainty.topk(self.unsure, largest=False).indices
            points = torch.cat([candidates.take_along_dim(chosen[..., None], 1), random], 1)
            found.append(_sample(logits, points)[:, 0])
            for n in images:
                slots, places = own.slots[rows[n]], points[rows[n]] * self.stretch[n]
                wanted.append(_sample(self.wanted[n][slots, None], places, "nearest")[:, 0])
                known.append(self.has_mask[n][slots])
        logits, goals, weights = torch.cat(found), torch.cat(wanted), torch.cat(known) / count
        entropy = F.binary_cross_entropy_with_logits(logits, goals, reduction="none").mean(1)
        chances = logits.sigmoid()
        dice = _dice((chances * goals).sum(1), (chances + goals).sum(1))
        return {
            "loss_mask": self.config.mask_class_loss_coefficient * (entropy * weights).sum(),
            "loss_dice": self.config.mask_dice_loss_coefficient * (dice * weights).sum(),
        }


def within_boxes(logits: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Probabilities [K, 1, side, side] of masks [K, H, W] in `boxes`, as shares of their sides."""
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side
    x, y = (boxes[:, n, None] + steps * (boxes[:, n + 2] - boxes[:, n])[:, None] for n in (0, 1))
    grid = torch.stack([x[:, None].expand(-1, side, -1), y[:, :, None].expand(-1, -1, side)], 3)
    return F.grid_sample(logits[:, None], 2 * grid - 1, "bilinear", "border", False).sigmoid()
