"""The region proposal network.

Shapes: N images, L levels, A anchors, K candidates of a level, S samples an image.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.layers.convolution import conv2d, conv_block
from maskrcnn_benchmark.layers.matching import BACKGROUND
from maskrcnn_benchmark.layers.nms import batched_nms
from maskrcnn_benchmark.layers.prepared import prepared
from maskrcnn_benchmark.modeling.assignment import Sampler, Thresholds, masked_mean
from maskrcnn_benchmark.modeling.box_coder import BoxCoder, BoxLoss, make_coder
from maskrcnn_benchmark.modeling.make_layers import building, initialised, small_normal
from maskrcnn_benchmark.modeling.registry import RPN_HEADS
from maskrcnn_benchmark.modeling.rpn.anchors import AnchorGenerator, by_anchor, chosen_maps
from maskrcnn_benchmark.modeling.rpn.patches import convolve_at
from maskrcnn_benchmark.modeling.rpn.retinanet import build_retinanet
from maskrcnn_benchmark.modeling.suppression import candidates_factor
from maskrcnn_benchmark.modeling.unlabelled import objectness_weights
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.box_batch import BoxBatch, box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.image_list import ImageList, padded_size, sizes_of
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath, has_fast_path
from maskrcnn_benchmark.utils.symbols import greater, lesser

_CHANNEL_MULTIPLE = 8
"""Matrix units are fastest where the number of channels is a multiple of this."""

HeadOutput = tuple[Sequence[Tensor], Sequence[Tensor]]
"""Each level's logits [N, anchors, H, W] and box codes [N, 4 * anchors, H, W]."""


@dataclass(frozen=True)
class ProposalSelector:
    """Turns scored anchors into proposals, in shapes that do not depend on the scores."""

    coder: BoxCoder
    before_nms: int
    """How many proposals enter NMS, for each pyramid level of each image."""
    after_nms: int
    """How many of those are kept after NMS."""
    over_levels: int
    """How many proposals are kept in the end, of all levels together."""
    per_batch: bool
    """Whether `over_levels` counts the whole batch rather than each image."""
    nms_threshold: float
    min_size: float
    excludes_min_size: bool = False
    """Whether a box with a side of exactly `min_size` is too small, as in detectron2."""

    def with_raised_limits(self) -> "ProposalSelector":
        """This selector with the limits that `raising_limits` asks for."""
        if (factor := candidates_factor()) == 1:
            return self
        return replace(
            self,
            before_nms=self.before_nms * factor,
            after_nms=self.after_nms * factor,
            over_levels=self.over_levels * factor,
        )

    def __call__(
        self,
        anchors: Sequence[Tensor],
        logits: Sequence[Tensor],
        codes: Sequence[Tensor],
        sizes: Tensor,
    ) -> BoxBatch:
        """Decode the best anchors of each level, and keep the boxes that survive NMS.

        `logits` and `codes` are the head's maps, and `sizes` [N, 2] the images' heights and widths.
        The proposals have the field `objectness`.
        """
        pixels = self.coder.pixels
        lengths = [level.shape[0] for level in anchors]  # symbols, in an export
        count = lesser(self.before_nms, reduce(greater, lengths))
        levels = [
            _best_anchors(level_anchors, level_logits, level_codes, count)
            for level_anchors, level_logits, level_codes in zip(anchors, logits, codes, strict=True)
        ]
        best = torch.stack(levels, dim=1)  # [N, L, K, 9]
        scores = best[..., 0]
        boxes = self.coder.decode(best[..., 1:5], best[..., 5:])
        boxes = clip_boxes(boxes, sizes[:, None, None], pixels)
        is_large = torch.gt if self.excludes_min_size else torch.ge
        valid = (scores > -torch.inf) & is_large(box_sides(boxes, pixels), self.min_size).all(-1)
        if self.nms_threshold > 0:
            valid = batched_nms(
                boxes.flatten(0, 1),
                valid.flatten(0, 1),
                None,
                self.nms_threshold,
                pixels.extent,
                self.after_nms,
            )
        valid = valid.reshape(len(sizes), -1)
        # Ranked by logit, which still tells apart what a sigmoid rounds to 1.
        found = BoxBatch(boxes.flatten(1, 2), valid, {"logit": scores.flatten(1)}, sizes, pixels)
        if len(anchors) == 1:
            found = found.best("logit", self.after_nms if self.nms_threshold > 0 else count)
        elif self.per_batch:
            keys = found.fields["logit"].masked_fill(~valid, -torch.inf).flatten()
            top = keys.topk(min(self.over_levels, len(keys)), sorted=False).indices
            chosen = torch.zeros_like(keys, dtype=torch.bool).index_fill(0, top, True)
            found = replace(found, valid=valid & chosen.view_as(valid))
        else:
            found = found.best("logit", self.over_levels)
        return replace(found, fields={"objectness": found.fields["logit"].sigmoid()})


def _best_anchors(anchors: Tensor, logits: Tensor, codes: Tensor, count: int) -> Tensor:
    """A level's best anchors [N, count, 9]: logit, code and box. Padding has the logit -inf."""
    scores = by_anchor(logits, 1)[..., 0].float()
    scores, index = scores.topk(lesser(count, scores.shape[1]))
    per_cell = logits.shape[1]
    width = logits.shape[3]
    cells = index // per_cell
    images = torch.arange(len(index), device=index.device)[:, None]
    codes = codes.unflatten(1, (per_cell, 4))
    chosen = codes[images, index % per_cell, :, cells // width, cells % width].float()
    padding = count - index.shape[1]
    scores = F.pad(scores, (0, padding), value=-torch.inf)
    rest = F.pad(torch.cat([chosen, anchors[index]], dim=2), (0, 0, 0, padding))
    return torch.cat([scores[..., None], rest], dim=2)


def _with_more(proposals: BoxBatch, boxes: Tensor, valid: Tensor) -> BoxBatch:
    """The proposals with `boxes` [N, G, 4] appended, at an objectness of 1."""
    objectness = F.pad(proposals.fields["objectness"], (0, boxes.shape[1]), value=1.0)
    boxes = torch.cat([proposals.boxes, boxes], 1)
    valid = torch.cat([proposals.valid, valid], 1)
    return replace(proposals, boxes=boxes, valid=valid, fields={"objectness": objectness})


@prepared
def _joined(
    first_weight: Tensor, second_weight: Tensor, first_bias: Tensor, second_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one 1x1 convolution with the outputs of two, and then padding."""
    weight = torch.cat([first_weight, second_weight]).flatten(1)
    bias = torch.cat([first_bias, second_bias])
    padding = -len(bias) % _CHANNEL_MULTIPLE
    return F.pad(weight, (0, 0, 0, padding))[:, :, None, None], F.pad(bias, (0, padding))


class RPNHead(FastPath, nn.Module):
    """The standard head, which can also be evaluated at a few anchors alone."""

    fast_path = True

    def __init__(self, channels: int, num_anchors: int, widths: Sequence[int]) -> None:
        """Build 3x3 convolutions of these widths, then the objectness and box layers."""
        super().__init__()
        convs = [nn.Conv2d(*pair, 3, padding=1) for pair in pairwise([channels, *widths])]
        channels = widths[-1]
        self.conv = initialised(convs[0], small_normal)
        self.more_convs = nn.ModuleList(initialised(conv, small_normal) for conv in convs[1:])
        self.cls_logits = initialised(nn.Conv2d(channels, num_anchors, 1), small_normal)
        self.bbox_pred = initialised(nn.Conv2d(channels, 4 * num_anchors, 1), small_normal)
        self.num_anchors = num_anchors

    def _predictor(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of `cls_logits` and `bbox_pred`, joined into one layer.

        That way the hidden map is read once.
        """
        scores = self.cls_logits
        boxes = self.bbox_pred
        assert scores.bias is not None and boxes.bias is not None
        return _joined(scores.weight, boxes.weight, scores.bias, boxes.bias)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's logits [N, anchors, H, W] and box codes [N, 4 * anchors, H, W]."""
        weight, bias = self._predictor()
        logits = []
        codes = []
        for level in x:
            for conv in (self.conv, *self.more_convs):
                level = conv_block(level, conv, relu=True)
            both = conv2d(level, weight, bias)
            logits.append(both[:, : self.num_anchors])
            codes.append(both[:, self.num_anchors : 5 * self.num_anchors])
        return logits, codes

    def at(self, x: Sequence[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives for `anchors` [N, S] alone: logits [N, S] and codes [N, S, 4].

        The loss reads a few hundred of an image's anchors, so only their patches need a gradient.
        """
        images = torch.arange(len(anchors), device=anchors.device)[:, None].expand_as(anchors)
        cells = (anchors // self.num_anchors).flatten()
        hidden = F.relu(convolve_at(x, images.flatten(), cells, [self.conv, *self.more_convs]))
        weight, bias = self._predictor()
        both = F.linear(hidden, weight.flatten(1), bias).unflatten(0, anchors.shape)
        which = (anchors % self.num_anchors)[..., None]
        columns = self.num_anchors + 4 * which + torch.arange(4, device=anchors.device)
        return both.gather(2, which)[..., 0], both.gather(2, columns)


@RPN_HEADS.register("SingleConvRPNHead")
def _build_rpn_head(cfg: Config, in_channels: int, num_anchors: int) -> RPNHead:
    widths = cfg.MODEL.RPN.CONV_WIDTHS or [-1] * cfg.MODEL.RPN.NUM_CONVS
    return RPNHead(in_channels, num_anchors, [in_channels if w < 0 else w for w in widths])


@dataclass(frozen=True)
class RpnRules:
    """The settings by which an RPN labels anchors and learns from them."""

    thresholds: Thresholds
    sampler: Sampler
    straddle: float
    """Anchors that leave the image by more pixels are ignored. A negative value keeps all."""
    box_loss: BoxLoss
    objectness_weight: float
    maps: tuple[int, ...]
    """The indices of the feature maps that the RPN reads. Empty means all."""
    appends_truth: bool
    """Whether the true boxes join the proposals in training."""
    as_detectron2: bool
    """Whether losses are divided by the sampler's full size, however few anchors were drawn."""


class RPN(FastPath, nn.Module):
    """The region proposal network, which proposes boxes that may hold an object of any class.

    Without a `train_selector`, training proposes nothing, as no head would use it.
    """

    fast_path = True

    def __init__(
        self,
        anchor_generator: AnchorGenerator,
        head: nn.Module,
        rules: RpnRules,
        train_selector: ProposalSelector | None,
        test_selector: ProposalSelector,
    ) -> None:
        super().__init__()
        self.anchor_generator = anchor_generator
        self.head = head
        self.train_selector = train_selector
        self.test_selector = test_selector
        self.coder = test_selector.coder
        self.rules = rules

    def forward(
        self,
        images: ImageList,
        features: Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> tuple[Sequence[BoxList], dict[str, Tensor]]:
        """The proposals and, in training, the losses."""
        features = chosen_maps(features, self.rules.maps)
        anchors = self.anchor_generator(features, padded_size(images))
        sizes = sizes_of(images)
        if not has_fast_path(self.head):  # Old heads call `view` on their maps.
            features = [level.contiguous() for level in features]
        if not self.training:
            logits, codes = self.head(features)
            with torch.no_grad():
                return self.test_selector.with_raised_limits()(anchors, logits, codes, sizes), {}
        assert targets is not None
        truth = Targets.of(targets)
        is_sparse = isinstance(self.head, RPNHead) and has_fast_path(self.head)
        dense = None if is_sparse else self.head(features)
        losses = self._losses(torch.cat(anchors), features, dense, truth, sizes)
        if self.train_selector is None:
            return [], losses
        with torch.no_grad():
            logits, codes = dense or self.head(features)
            proposals = self.train_selector(anchors, logits, codes, sizes)
        if self.rules.appends_truth:
            proposals = _with_more(proposals, truth.boxes, truth.valid)
        return proposals, losses

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether a training step's shapes are independent of the data, so it can be captured."""
        return has_fast_path(self.head)

    def _losses(
        self,
        anchors: Tensor,
        features: Sequence[Tensor],
        dense: HeadOutput | None,
        truth: Targets,
        sizes: Tensor,
    ) -> dict[str, Tensor]:
        """The objectness and box losses of a random sample of the `anchors` [A, 4].

        `dense` is the head's output at all anchors. If it is None, the head runs at the sample
        only.
        """
        rules = self.rules
        matches = rules.thresholds.match(anchors, truth)
        positive = matches >= 0
        negative = matches == BACKGROUND
        if rules.straddle >= 0:
            usable = self._inside(anchors, sizes)
            positive = positive & usable
            negative = negative & usable
        index, valid, positive = rules.sampler(positive, negative)

        if isinstance(self.head, RPNHead) and dense is None:
            logits, codes = self.head.at(features, index)
        else:
            assert dense is not None
            logit_maps, code_maps = dense
            all_logits = torch.cat([by_anchor(level, 1) for level in logit_maps], 1)
            logits = take(all_logits, index)[..., 0]
            all_codes = torch.cat([by_anchor(level, 4) for level in code_maps], 1)
            codes = take(all_codes, index)
        objects = take(truth.boxes, take(matches, index).clamp(min=0).long())
        box_losses = rules.box_loss(codes, anchors[index], objects, positive)
        score_losses = F.binary_cross_entropy_with_logits(
            logits.float(), positive.float(), reduction="none"
        )
        if truth.labelled is not None:
            unknown = ~positive & ~truth.labelled.all(1, keepdim=True)
            score_losses = score_losses * objectness_weights(logits.float(), unknown)
        count = len(valid) * rules.sampler.size if rules.as_detectron2 else None
        return {
            "loss_objectness": rules.objectness_weight * masked_mean(score_losses, valid, count),
            "loss_rpn_box_reg": masked_mean(box_losses, valid, count),
        }

    def _inside(self, anchors: Tensor, sizes: Tensor) -> Tensor:
        """Which anchors [N, A] leave their image by at most `straddle`."""
        x1, y1, x2, y2 = anchors.t().contiguous()
        straddle = self.rules.straddle
        margin = 0 if self.rules.as_detectron2 else 1 - self.coder.pixels.extent
        limits = sizes + straddle + margin
        height, width = limits[..., None].unbind(1)
        return (torch.minimum(x1, y1) >= -straddle) & (x2 < width) & (y2 < height)


def build_rpn(cfg: Config, in_channels: int) -> nn.Module:
    """The dense head that `cfg` describes: an `RPN`, or RetinaNet's with MODEL.RETINANET_ON."""
    if cfg.MODEL.RETINANET_ON:
        return build_retinanet(cfg, in_channels)
    options = cfg.MODEL.RPN
    pixels = Pixels(cfg.MODEL.BOX_CONVENTION)
    anchors = AnchorGenerator(
        sizes=options.ANCHOR_SIZES,
        ratios=options.ASPECT_RATIOS,
        strides=options.ANCHOR_STRIDE,
        style=cfg.MODEL.ANCHOR_STYLE,
        pixels=pixels,
        offset=cfg.MODEL.ANCHOR_OFFSET,
    )
    coder = make_coder(options.BBOX_REG_WEIGHTS, pixels)

    def selector(phase: str) -> ProposalSelector:
        """The selector for the phase "TRAIN" or "TEST"."""
        return ProposalSelector(
            coder=coder,
            before_nms=options[f"PRE_NMS_TOP_N_{phase}"],
            after_nms=options[f"POST_NMS_TOP_N_{phase}"],
            over_levels=options[f"FPN_POST_NMS_TOP_N_{phase}"],
            per_batch=options.FPN_POST_NMS_PER_BATCH and phase == "TRAIN",
            nms_threshold=options.NMS_THRESH,
            min_size=options.MIN_SIZE,
            excludes_min_size=follows_detectron2(cfg),
        )

    with building(cfg):
        head = RPN_HEADS[options.RPN_HEAD](cfg, in_channels, anchors.per_cell)
    rules = RpnRules(
        thresholds=Thresholds(
            options.BG_IOU_THRESHOLD, options.FG_IOU_THRESHOLD, rescue=True, pixels=pixels
        ),
        sampler=Sampler(options.BATCH_SIZE_PER_IMAGE, options.POSITIVE_FRACTION),
        straddle=options.STRADDLE_THRESH,
        box_loss=BoxLoss.of(options, coder, options.SMOOTH_L1_BETA),
        objectness_weight=options.OBJECTNESS_WEIGHT,
        maps=options.MAPS,
        appends_truth=cfg.MODEL.ROI_HEADS.APPEND_TRUTH,
        as_detectron2=follows_detectron2(cfg),
    )
    train_selector = None if cfg.MODEL.RPN_ONLY else selector("TRAIN")
    return RPN(anchors, head, rules, train_selector, selector("TEST"))
