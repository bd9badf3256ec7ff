"""The region proposal network. Shapes: N images, A anchors, S samples an image."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.matching import BACKGROUND
from maskrcnn_benchmark.modeling.assignment import (
    Sampler,
    Thresholds,
    masked_mean,
)
from maskrcnn_benchmark.modeling.box_coder import make_coder
from maskrcnn_benchmark.modeling.box_loss import BoxLoss
from maskrcnn_benchmark.modeling.make_layers import building
from maskrcnn_benchmark.modeling.registry import RPN_HEADS
from maskrcnn_benchmark.modeling.rpn.anchors import AnchorGenerator, by_anchor
from maskrcnn_benchmark.modeling.rpn.head import RPNHead
from maskrcnn_benchmark.modeling.rpn.proposals import ProposalSelector, with_truth
from maskrcnn_benchmark.modeling.rpn.retinanet import build_retinanet
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import take
from maskrcnn_benchmark.structures.image_batch import padded_size, sizes_of
from maskrcnn_benchmark.structures.image_list import ImageList
from maskrcnn_benchmark.structures.pixels import Pixels
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath, has_fast_path


class RPN(FastPath, nn.Module):
    fast_path = True

    def __init__(
        self,
        anchor_generator: AnchorGenerator,
        head: nn.Module,
        thresholds: Thresholds,
        sampler: Sampler,
        straddle: float,
        box_loss: BoxLoss,
        train_selector: ProposalSelector | None,
        test_selector: ProposalSelector,
    ) -> None:
        """Without a `train_selector`, training proposes nothing, as no head would use it."""
        super().__init__()
        self.anchor_generator, self.head = anchor_generator, head
        self.thresholds, self.sampler, self.straddle = thresholds, sampler, straddle
        self.train_selector, self.test_selector = train_selector, test_selector
        self.coder, self.box_loss = test_selector.coder, box_loss

    def forward(
        self,
        images: ImageList,
        features: Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> tuple[Sequence[BoxList], dict[str, Tensor]]:
        """The proposals and, in training, the losses."""
        anchors, sizes = self.anchor_generator(features, padded_size(images)), sizes_of(images)
        if not has_fast_path(self.head):  # Old heads call `view` on their maps.
            features = [level.contiguous() for level in features]
        if not self.training:
            logits, codes = self.head(features)
            with torch.no_grad():
                return self.test_selector(anchors, logits, codes, sizes), {}
        assert targets is not None
        truth = Targets.of(targets)
        is_sparse = isinstance(self.head, RPNHead) and self.head.fast_path
        dense = None if is_sparse else self.head(features)
        losses = self._losses(torch.cat(anchors), features, dense, truth, sizes)
        if self.train_selector is None:
            return [], losses
        with torch.no_grad():
            logits, codes = dense or self.head(features)
            proposals = self.train_selector(anchors, logits, codes, sizes)
        return with_truth(proposals, truth), losses

    def has_fixed_shapes(self, device: torch.device) -> bool:
        return has_fast_path(self.head)

    def _losses(
        self, anchors: Tensor, features: Sequence[Tensor], dense: Any, truth: Targets, sizes: Tensor
    ) -> dict[str, Tensor]:
        matches = self.thresholds.match(anchors, truth)
        positive, negative = matches >= 0, matches == BACKGROUND
        if self.straddle >= 0:
            usable = self._inside(anchors, sizes)
            positive, negative = positive & usable, negative & usable
        index, valid, positive = self.sampler(positive, negative)

        if isinstance(self.head, RPNHead) and dense is None:
            logits, codes = self.head.at(features, index)
        else:
            logits = take(torch.cat([by_anchor(level, 1) for level in dense[0]], 1), index)[..., 0]
            codes = take(torch.cat([by_anchor(level, 4) for level in dense[1]], 1), index)
        objects = take(truth.boxes, take(matches, index).clamp(min=0).long())
        box_losses = self.box_loss(codes, anchors[index], objects, positive)
        score_losses = F.binary_cross_entropy_with_logits(
            logits.float(), positive.float(), reduction="none"
        )
        return {
            "loss_objectness": masked_mean(score_losses, valid),
            "loss_rpn_box_reg": masked_mean(box_losses, valid),
        }

    def _inside(self, anchors: Tensor, sizes: Tensor) -> Tensor:
        """Which anchors [N, A] leave their image by at most `straddle`."""
        x1, y1, x2, y2 = anchors.t().contiguous()
        limits = sizes + (self.straddle + 1 - self.coder.pixels.extent)
        height, width = limits[..., None].unbind(1)
        return (torch.minimum(x1, y1) >= -self.straddle) & (x2 < width) & (y2 < height)


def build_rpn(cfg: Config, in_channels: int) -> nn.Module:
    if cfg.MODEL.RETINANET_ON:
        return build_retinanet(cfg, in_channels)
    options, pixels = cfg.MODEL.RPN, Pixels(cfg.MODEL.BOX_CONVENTION)
    shapes = options.ANCHOR_SIZES, options.ASPECT_RATIOS, options.ANCHOR_STRIDE
    anchors = AnchorGenerator(*shapes, cfg.MODEL.ANCHOR_STYLE, pixels)
    coder = make_coder((1.0, 1.0, 1.0, 1.0), pixels)

    def selector(phase: str) -> ProposalSelector:
        return ProposalSelector(
            coder,
            options[f"PRE_NMS_TOP_N_{phase}"],
            options[f"POST_NMS_TOP_N_{phase}"],
            options[f"FPN_POST_NMS_TOP_N_{phase}"],
            options.FPN_POST_NMS_PER_BATCH and phase == "TRAIN",
            options.NMS_THRESH,
            options.MIN_SIZE,
        )

    with building(cfg):
        head = RPN_HEADS[options.RPN_HEAD](cfg, in_channels, anchors.per_cell)
    return RPN(
        anchors,
        head,
        Thresholds(options.BG_IOU_THRESHOLD, options.FG_IOU_THRESHOLD, True, pixels),
        Sampler(options.BATCH_SIZE_PER_IMAGE, options.POSITIVE_FRACTION),
        options.STRADDLE_THRESH,
        BoxLoss.of(options, coder, 1 / 9),
        None if cfg.MODEL.RPN_ONLY else selector("TRAIN"),
        selector("TEST"),
    )
