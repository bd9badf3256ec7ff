"""Heads for masks, keypoints and rotated boxes, on a detector that has none of its own.

They read the detector's maps and boxes, so any family can carry them. By default they send it no
gradient, so that fresh heads cannot spoil a pretrained detector. Shapes: N images, G slots for
objects, S RoIs an image, C channels.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.layers.pyramid_pooling import Maps
from maskrcnn_benchmark.modeling.make_layers import AddedLayers, fan_out_normal, initialised
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.modeling.roi_heads.extractors import ConvExtractor
from maskrcnn_benchmark.modeling.roi_heads.head import Host, InstanceHead
from maskrcnn_benchmark.modeling.roi_heads.keypoint_head import build_keypoint_head
from maskrcnn_benchmark.modeling.roi_heads.mask_head.fitting import fitted_boxes
from maskrcnn_benchmark.modeling.roi_heads.mask_head.mask_head import MaskHead, build_mask_head
from maskrcnn_benchmark.modeling.roi_heads.rotated_head import RotatedHead
from maskrcnn_benchmark.modeling.roi_heads.rotated_refiner import RotatedRefiner
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import BoxBatch, Rois, box_sides, clip_boxes, take
from maskrcnn_benchmark.structures.fields import LABELS, ROTATED, SCORES, note_suppressed
from maskrcnn_benchmark.structures.image_list import FeatureMaps
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes
from maskrcnn_benchmark.structures.targets import Targets

MASK, KEYPOINT, OBB = "mask", "keypoint", "obb"
"""The names of the heads."""

_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)
_JITTER = 0.06
"""The deviation of each edge of a training RoI from its object's, as a share of the box's side."""
_MOST_COPIES = 4
"""The most RoIs that one object gives in a step."""


def _conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return initialised(
        nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2), fan_out_normal
    )


class _ChannelNorm(nn.LayerNorm):
    """Normalises each pixel of maps [N, C, H, W] by itself, so that padding changes nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Neck(nn.Module):
    """Turns any detector's maps, with the pixels for detail, into a pyramid of strides 4 to 32."""

    def __init__(
        self, pixel_channels: int, map_channels: Sequence[int], width: int, trains_maps: bool
    ) -> None:
        super().__init__()
        self.trains_maps = trains_maps
        self.stem = nn.Sequential(
            _conv(pixel_channels, 16, 3, stride=2),
            _ChannelNorm(16),
            nn.ReLU(),
            _conv(16, width, 3, stride=2),
            _ChannelNorm(width),
        )
        self.laterals = nn.ModuleList(
            nn.Sequential(_conv(channels, width, 1), _ChannelNorm(width))
            for channels in map_channels
        )
        self.fusion = nn.Sequential(nn.ReLU(), _conv(width, width, 3), nn.ReLU())

    def forward(self, seen: FeatureMaps) -> list[Tensor]:
        levels = [self.stem(seen.pixels.detach())]
        for lateral, level in zip(self.laterals, seen.maps, strict=True):
            levels.append(lateral(level if self.trains_maps else level.detach()))
        merged = levels.pop()
        for finer in reversed(levels):
            merged = finer + F.interpolate(merged, finer.shape[2:], mode="bilinear")
        pyramid = [self.fusion(merged)]
        while len(pyramid) < len(_SCALES):
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))
        return Maps(pyramid, seen.pixels)


def jittered_objects(targets: Targets, slots: int) -> Rois:
    """Training RoIs in `slots` slots an image: its objects' boxes, as a detector would miss them.

    An image with more objects than slots gives a random few. Their fields are `labels`, which is 0
    in an empty slot, and `matched_idxs`.
    """
    device = targets.boxes.device
    keys = torch.rand(targets.labels.shape, device=device).masked_fill(~targets.valid, 2)
    places = torch.arange(slots, device=device)
    counts = targets.counts[:, None]
    objects = keys.argsort(dim=1).gather(1, places % counts.clamp(min=1))
    valid = places < _MOST_COPIES * counts
    boxes = take(targets.boxes, objects)
    sides = box_sides(boxes, targets.pixels).repeat(1, 1, 2)
    boxes = boxes + sides * _JITTER * torch.randn_like(boxes).clamp(-3, 3)
    boxes = clip_boxes(boxes, targets.sizes[:, None], targets.pixels)
    fields = {LABELS: take(targets.labels, objects) * valid, "matched_idxs": objects}
    return BoxBatch(boxes, valid, fields, targets.sizes, targets.pixels).flatten()


class AttachedHeads(AddedLayers, nn.Module):
    """The heads that are `names`d, on a neck over maps that have `map_channels`."""

    def __init__(
        self, cfg: Config, names: Sequence[str], pixel_channels: int, map_channels: Sequence[int]
    ) -> None:
        super().__init__()
        options = cfg.MODEL.HEADS
        width = options.CHANNELS
        self.slots = options.ROIS_PER_IMAGE
        self.reach = options.FIT_BOXES
        self.neck = Neck(pixel_channels, map_channels, width, options.TRAIN_MAPS)
        host = Host(cfg.MODEL.ROI_HEADS.PADDING, most_positives=self.slots)
        cfg = _on_the_neck(cfg)
        self.heads = nn.ModuleDict()
        if MASK in names:
            self.heads[MASK] = build_mask_head(cfg, width, host)
        if KEYPOINT in names:
            self.heads[KEYPOINT] = build_keypoint_head(cfg, width, host)
        if OBB in names:
            pooler = Pooler(9, _SCALES, sampling_ratio=2)
            pooler.aligned = pooler.has_own_alignment = True
            extractor = ConvExtractor(pooler, "conv", width, (width, width))
            refiner = RotatedRefiner(pixel_channels, width)
            self.heads[OBB] = RotatedHead(extractor, refiner, host, options.ROTATED_NMS)

    def _heads(self) -> list[InstanceHead]:
        return [head for head in self.heads.values() if isinstance(head, InstanceHead)]

    def has_fixed_shapes(self, device: torch.device) -> bool:
        """Whether the heads train on padded RoIs on `device`, so that a step can be captured."""
        return all(head.keeps_padding(device) for head in self._heads())

    def losses(self, seen: FeatureMaps, targets: Targets) -> dict[str, Tensor]:
        pyramid = self.neck(seen)
        samples = jittered_objects(targets, self.slots)
        losses = {}
        for head in self._heads():
            losses.update(head.losses(pyramid, None, samples, targets))
        return losses

    def annotate(self, seen: FeatureMaps, found: list[BoxList]) -> list[BoxList]:
        """The detections with the heads' fields, less those that a rotated box suppresses."""
        pyramid = self.neck(seen)
        for head in self._heads():
            if isinstance(head, RotatedHead):
                found = _rotated(head, pyramid, found)
            elif isinstance(head, MaskHead) and self.reach:
                found = _fitted(head, pyramid, found, self.reach)
        rois = _as_rois(found)
        for head in self._heads():
            if not isinstance(head, RotatedHead):
                head.annotate(pyramid, rois, found)
        return found


def _as_rois(found: Sequence[BoxList]) -> Rois:
    """All images' detections as RoIs, with their scores and labels."""
    fields = {
        name: torch.cat([boxes.get_field(name) for boxes in found]) for name in (SCORES, LABELS)
    }
    return replace(Rois.of(found), fields=fields)


def _fitted(
    head: MaskHead, pyramid: Sequence[Tensor], found: list[BoxList], reach: float
) -> list[BoxList]:
    """Each image's detections, with their boxes fitted to their masks by up to `reach` pixels."""
    rois = _as_rois(found)
    rows = head.rows_to_annotate(rois)
    if rows is None:
        corners = fitted_boxes(head, pyramid, rois, reach)
    else:
        corners = rois.boxes.index_put((rows,), fitted_boxes(head, pyramid, rois.take(rows), reach))
    found = [boxes.convert("xyxy") for boxes in found]
    for boxes, (part,) in zip(found, rois.by_image(corners), strict=True):
        boxes.bbox = part
    return found


def _rotated(head: RotatedHead, pyramid: Sequence[Tensor], found: list[BoxList]) -> list[BoxList]:
    """Each image's detections that survive rotated NMS, with `obb` and `suppressed`."""
    rois = _as_rois(found)
    survivors = []
    for boxes, (corners, kept) in zip(found, rois.by_image(*head.detect(pyramid, rois))):
        rows = kept.nonzero()[:, 0]
        removed_scores = boxes.get_field(SCORES) * ~kept
        boxes = boxes[rows]
        note_suppressed(boxes, removed_scores)
        boxes.add_field(ROTATED, RotatedBoxes(corners[rows], boxes.size))
        survivors.append(boxes)
    return survivors


def _on_the_neck(cfg: Config) -> Config:
    """The config with R-CNN's mask and keypoint heads set up for the neck's pyramid."""
    options = cfg.MODEL.HEADS
    pooling = {
        "SHARE_BOX_FEATURE_EXTRACTOR": False,
        "POOLER_SCALES": _SCALES,
        "POOLER_SAMPLING_RATIO": 2,
        "POOLER_TYPE": "ROIAlignV2",
        "CONV_LAYERS": (options.CHANNELS,) * 4,
        "NORM": "",
    }
    masks = pooling | {
        "FEATURE_EXTRACTOR": "MaskRCNNFPNFeatureExtractor",
        "PREDICTOR": "MaskRCNNC4Predictor",
        "POOLER_RESOLUTION": options.MASK_RESOLUTION // 2,
        "RESOLUTION": options.MASK_RESOLUTION // 2 * 2,
        "CLS_AGNOSTIC": True,
        "START_AT_CHANCE": True,
        "BATCH_SIZE_PER_IMAGE": 0,
        "SLOTS_PER_IMAGE": 0,
    }
    keypoints = pooling | {"POOLER_RESOLUTION": 14, "RESOLUTION": 56}
    values = {f"MODEL.ROI_MASK_HEAD.{name}": value for name, value in masks.items()}
    values |= {f"MODEL.ROI_KEYPOINT_HEAD.{name}": value for name, value in keypoints.items()}
    return cfg.replaced(values | {"MODEL.ROI_HEADS.FIRST_MAP": 0})
