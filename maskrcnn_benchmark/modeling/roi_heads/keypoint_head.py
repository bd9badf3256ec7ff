"""The keypoint head. Shapes: R RoIs, K keypoints, M cells a side."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.operators import operator
from maskrcnn_benchmark.modeling import registry
from maskrcnn_benchmark.modeling.assignment import masked_mean
from maskrcnn_benchmark.modeling.class_layers import ClassLayers
from maskrcnn_benchmark.modeling.make_layers import fan_out_normal, initialised, section_norm
from maskrcnn_benchmark.modeling.poolers import make_pooler
from maskrcnn_benchmark.modeling.roi_heads.extractors import ConvExtractor
from maskrcnn_benchmark.modeling.roi_heads.head import Host, InstanceHead, check_resolution
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.fields import EXACT
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath


@operator("enlarged_peaks")
def enlarged_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Find the maximum of each heat map, after enlarging it to the size of its box.

    Each box's `maps` [R, K, M, M] are resized bicubically to its height and width in `sizes` [R,
    2]. Returns the maxima [R, K] and their places [R, K], which count the pixels row by row.
    """
    maxima, places = _empty_results(maps, sizes)
    for row, size in enumerate(sizes.tolist()):
        enlarged = F.interpolate(maps[row, None], size, mode="bicubic")
        maxima[row], places[row] = enlarged[0].flatten(1).max(1)
    return maxima, places


def _empty_results(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Uninitialised tensors with the shapes and dtypes of the results of `enlarged_peaks`."""
    return maps.new_empty(maps.shape[:2]), sizes.new_empty(maps.shape[:2])


torch.library.register_fake("maskrcnn::enlarged_peaks", _empty_results)


class KeypointPredictor(FastPath, nn.Module):
    """Turns each RoI's features into heat maps [R, K, M, M], at four times their resolution."""

    fast_path = True

    def __init__(self, in_channels: int, keypoints: int) -> None:
        super().__init__()
        enlarge = nn.ConvTranspose2d(in_channels, keypoints, 4, 2, 1)
        self.kps_score_lowres = initialised(enlarge, fan_out_normal)
        self.out_channels = keypoints

    def forward(self, x: Tensor) -> Tensor:
        """The logits of each keypoint's heatmap, at four times the input's resolution."""
        logits = self.kps_score_lowres(x).float().contiguous()
        return F.interpolate(logits, scale_factor=2, mode="bilinear")


def _inside(points: Tensor, boxes: Tensor) -> Tensor:
    """Which of `points` [R, K, 3] are labelled and within their `boxes` [R, 4], edges included."""
    place = points[..., :2]
    within = (place >= boxes[:, None, :2]) & (place <= boxes[:, None, 2:])
    return within.all(2) & (points[..., 2] > 0)


def target_cells(points: Tensor, boxes: Tensor, side: int) -> Tensor:
    """The cell [R, K] of each point in its box's heat map. Meaningless for points outside."""
    scale = side / (boxes[:, None, 2:] - boxes[:, None, :2])
    cells = ((points[..., :2] - boxes[:, None, :2]) * scale).floor().nan_to_num(side)
    x, y = cells.clamp(0, side - 1).long().unbind(2)
    return y * side + x


def find_peaks(logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Decode heat maps `logits` [R, K, M, M] to points [R, K, 2] in the image, and their logits.

    Each map is first enlarged to the size of its box.
    """
    sides = (boxes[:, 2:] - boxes[:, :2]).nan_to_num().clamp(min=1)
    grids = sides.ceil().long()
    maxima, places = enlarged_peaks(logits, grids.flip(1))
    cells = torch.stack([places % grids[:, :1], places // grids[:, :1]], dim=2)
    points = (cells + 0.5) * (sides / grids)[:, None] + boxes[:, None, :2]
    return points, maxima


class KeypointHead(InstanceHead):
    """Predicts a heat map for each keypoint of each detection.

    With `exact`, it follows detectron2's conventions, and its detections get the field `exact`.
    """

    def __init__(
        self,
        extractor: nn.Module,
        predictor: nn.Module,
        host: Host,
        slots: int,
        *,
        options: Config,
        exact: bool,
    ) -> None:
        super().__init__(extractor, predictor, host, slots)
        self.resolution = options.RESOLUTION
        self.count = options.NUM_CLASSES
        self.exact = exact
        self.weight = options.LOSS_WEIGHT
        self.over_visible = options.MEAN_OVER_VISIBLE

    def class_layers(self) -> ClassLayers:
        """Declare the last layer as sized for the task, with a row for each keypoint."""
        return {"predictor.kps_score_lowres": None}

    def losses(
        self,
        features: Sequence[Tensor],
        box_features: Tensor | None,
        samples: Rois,
        targets: Targets,
    ) -> dict[str, Tensor]:
        """The heat maps' cross-entropy, for the labelled keypoints inside positive samples."""
        truth = targets.keypoints
        if truth.shape[2] == 0:  # No image of the batch has any.
            truth = truth.new_zeros(*truth.shape[:2], self.count, 3)
        if truth.shape[2] != self.count:
            raise InputError(
                f"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES is {self.count}, but the objects have "
                f"{truth.shape[2]} keypoints. Set it to their number."
            )
        objects = samples.images, samples.fields["matched_idxs"]
        boxes = samples.boxes if self.exact else targets.boxes[objects]
        selected = _inside(truth[objects], boxes).any(1)
        selected = selected & (samples.fields["labels"] > 0)
        x, rois = self.extract_selected(features, box_features, samples, selected)
        logits = self.predictor(x).float()
        check_resolution("ROI_KEYPOINT_HEAD", self.resolution, logits)
        points = truth[rois.images, rois.fields["matched_idxs"]]
        cells = target_cells(points, rois.boxes, self.resolution)
        losses = -logits.flatten(2).log_softmax(2).gather(2, cells[..., None])[..., 0]
        divisor = None if self.over_visible else len(targets) * self.slots_per_image * self.count
        visible = _inside(points, rois.boxes) & rois.valid[:, None]
        return {"loss_kp": self.weight * masked_mean(losses, visible, divisor)}

    def annotate_all(self, features: Sequence[Tensor], rois: Rois, found: list[BoxList]) -> None:
        """Give the detections the field `keypoints`, which has the field `logits`."""
        logits = self.predictor(self.extract(features, rois)).detach().float()
        peaks = rois.by_image(*find_peaks(logits, rois.boxes.detach()))
        for boxes, (points, maxima) in zip(found, peaks, strict=True):
            boxes.add_field("keypoints", predicted_keypoints(points, maxima, boxes.size))
            if self.exact:
                boxes.add_field(EXACT, torch.ones_like(maxima[:, 0], dtype=torch.bool))


@registry.ROI_KEYPOINT_FEATURE_EXTRACTORS.register("KeypointRCNNFeatureExtractor")
def _build_keypoint_extractor(cfg: Config, in_channels: int) -> ConvExtractor:
    widths = cfg.MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS
    norm = section_norm(cfg, "ROI_KEYPOINT_HEAD")
    pooler = make_pooler(cfg, "ROI_KEYPOINT_HEAD")
    return ConvExtractor(pooler, "conv_fcn", in_channels, widths, norm=norm)


@registry.ROI_KEYPOINT_PREDICTOR.register("KeypointRCNNPredictor")
def _build_keypoint_predictor(cfg: Config, in_channels: int) -> KeypointPredictor:
    return KeypointPredictor(in_channels, cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES)


def build_keypoint_head(cfg: Config, in_channels: int, host: Host) -> KeypointHead:
    options = cfg.MODEL.ROI_KEYPOINT_HEAD
    extractor = host.extractor
    slots = host.most_positives
    if extractor is None or not options.SHARE_BOX_FEATURE_EXTRACTOR:
        make = registry.ROI_KEYPOINT_FEATURE_EXTRACTORS[options.FEATURE_EXTRACTOR]
        extractor = make(cfg, in_channels)
    predictor = registry.ROI_KEYPOINT_PREDICTOR[options.PREDICTOR](cfg, extractor.out_channels)
    return KeypointHead(
        extractor, predictor, host, slots, options=options, exact=follows_detectron2(cfg)
    )
