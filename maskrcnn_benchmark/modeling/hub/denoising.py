"""The denoising queries of RT-DETR and its kin, which are noised copies of the batch's objects.

Let m be the most objects in one image. The queries come in groups of 2 m: first m copies that
should give their objects back, then m with more noise that should find nothing. Since m stays on
the device, their number may be fixed, and the queries beyond the last whole group are then unused.
Shapes as in `matching`; D denoising queries.
"""

import torch
from torch import Tensor, nn

from maskrcnn_benchmark.modeling.hub.configs import DenoisingConfig
from maskrcnn_benchmark.modeling.hub.matching import Pairs, Truth, corners
from maskrcnn_benchmark.structures.box_batch import take

_LOGIT_EPS = 1e-5


class Denoising:
    """One batch's denoising queries. If `is_padded`, their number follows from shapes alone."""

    def __init__(
        self, truth: Truth, embedding: nn.Module, config: DenoisingConfig, is_padded: bool
    ) -> None:
        self.truth = truth
        self.embedding = embedding
        self.config = config
        most = truth.counts.max()
        self._span = most.clamp(min=1)
        self.groups = (config.num_denoising // self._span).clamp(min=1)
        needed = 2 * most * self.groups
        slots = truth.labels.shape[1]
        self.length = 2 * max(config.num_denoising, slots) if is_padded else int(needed)
        self._places = torch.arange(self.length, device=most.device)
        self.used = self._places < needed
        """Which queries [D] belong to a group."""

    def draw(self) -> tuple[Tensor, Tensor]:
        """The queries' embedded classes [N, D, channels], and the logits of their boxes [N, D, 4].

        The noise is drawn as transformers draws it, so that one seed gives the same losses.
        """
        config = self.config
        slots = (self._places % self._span).expand(len(self.truth.counts), -1)
        is_object = self.used & (slots < self.truth.counts[:, None])
        labels = take(self.truth.labels, slots).int()
        if config.label_noise_ratio > 0:
            chances = torch.rand_like(labels, dtype=torch.float32)
            others = torch.randint_like(labels, config.num_labels)
            labels = torch.where(chances < config.label_noise_ratio / 2, others, labels)
        labels = labels.masked_fill(~is_object, config.num_labels)
        boxes = take(self.truth.boxes, slots) * is_object[..., None]
        if config.box_noise_scale > 0:
            boxes = _logits(self._moved(boxes))
        return self.embedding(labels), boxes

    def _moved(self, boxes: Tensor) -> Tensor:
        """The `boxes` with each edge moved by up to half a side, or in a negative by half more."""
        is_negative = self._places // self._span % 2
        signs = 2 * torch.randint_like(boxes, 2) - 1
        steps = signs * (torch.rand_like(boxes) + is_negative[:, None])
        reach = boxes[..., 2:].repeat(1, 1, 2) * (self.config.box_noise_scale / 2)
        start, end = (corners(boxes) + steps * reach).clamp(0, 1).chunk(2, 2)
        return torch.cat([(start + end) / 2, end - start], 2)

    def attention_mask(self, ordinary: int) -> Tensor:
        """The additive mask of self-attention for these queries, followed by `ordinary` others.

        Every query sees the ordinary ones, and only its own group sees a denoising query.
        """
        places = torch.arange(self.length + ordinary, device=self._places.device)
        groups = (places // (2 * self._span)).masked_fill(places >= self.length, -1)
        is_hidden = (groups[:, None] != groups) & (places < self.length)
        return torch.zeros_like(is_hidden, dtype=torch.float32).masked_fill(is_hidden, -torch.inf)

    def pairs(self, layers: int) -> Pairs:
        """Pair each copy that should give its object back with that object, in every layer."""
        copies = self._places[: self.length // 2]
        groups = copies // self._span
        slots = copies % self._span
        valid = (groups < self.groups) & (slots < self.truth.counts[:, None])
        queries = (2 * self._span * groups + slots) * valid
        return Pairs.in_every_layer(layers, queries, slots.expand_as(valid), valid)


def _logits(shares: Tensor) -> Tensor:
    """The inverse of the sigmoid, kept finite as in the networks."""
    shares = shares.clamp(0, 1)
    return (shares.clamp(min=_LOGIT_EPS) / (1 - shares).clamp(min=_LOGIT_EPS)).log()


def decode_with_denoising(
    decoder: nn.Module,
    *,
    inputs_embeds: Tensor,
    reference_points: Tensor,
    denoising: Denoising | None = None,
    **named: object,
) -> object:
    """The `forward` of transformers' decoder, with any `denoising` queries before the others."""
    if denoising is not None:
        classes, boxes = denoising.draw()
        named["encoder_attention_mask"] = denoising.attention_mask(inputs_embeds.shape[1])
        inputs_embeds = torch.cat([classes, inputs_embeds], 1)
        reference_points = torch.cat([boxes, reference_points], 1)
    return type(decoder).forward(
        decoder, inputs_embeds=inputs_embeds, reference_points=reference_points, **named
    )
