"""Masks as fine as the image: the cells of a coarse mask that its outline crosses are redrawn.

Shapes: R RoIs, M cells a side of the coarse mask, K chosen cells of a RoI, F points a side of a
cell, C channels.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.layers.convolution import conv_block
from maskrcnn_benchmark.layers.mask_encoding import bilinear_weights
from maskrcnn_benchmark.layers.pyramid_pooling import Maps, pool
from maskrcnn_benchmark.modeling.assignment import masked_mean
from maskrcnn_benchmark.modeling.make_layers import AddedLayers, fan_in_normal, initialised
from maskrcnn_benchmark.structures.box_batch import Rois, box_sides, take
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.utils.fast_path import FastPath

_DETAIL_CHANNELS = 16
_HIDDEN = 32
_OUTLINE_LENGTH = 6
"""The cells that are redrawn, in sides of the coarse mask. A circle crosses about four sides."""
_TRAINING_POINTS = 512
"""About how many points of each RoI a step learns from."""
_LEAST_TRAINING_CELLS = 6
_POINTS_AT_ONCE = 2**19
"""Prediction takes as many RoIs at a time as have this many points, which need about 0.3 GB."""
_FADE = 0.25
"""Corrections fade out over this range of doubt, so that a near tie of cells changes nothing."""
_USUAL_DEVIATION = 0.225
"""The deviation of the pixels of photographs, where white is 1."""

_DenseMaps = tuple[Tensor, Tensor]
"""The pixels at a deviation near 1, and the map of stride 2."""


class _Cells(NamedTuple):
    """Some cells of each RoI's coarse mask, which has `side` cells a side."""

    places: Tensor  # [R, K] counted row by row
    side: int
    boxes: Tensor  # [R K, 4] in the image

    @staticmethod
    def of(rois: Rois, places: Tensor, side: int) -> "_Cells":
        steps = box_sides(rois.boxes, rois.pixels)[:, None] / side
        corners = rois.boxes[:, None, :2] + torch.stack([places % side, places // side], 2) * steps
        return _Cells(places, side, torch.cat([corners, corners + steps], 2).flatten(0, 1))


class MaskRefiner(AddedLayers, FastPath, nn.Module):
    """Divides each cell of a mask into `factor` x `factor` points, and corrects the doubtful cells.

    A point sees its own pixel, a map of stride 2 that joins the pixels with the finest of the
    detector's maps, and what the mask head made of its cell. At first it corrects nothing.
    """

    fast_path = True

    def __init__(self, cfg: Config, map_channels: int, head_channels: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.first_map = cfg.MODEL.ROI_HEADS.FIRST_MAP
        form = InputFormat.of(cfg.INPUT)
        self.deviations = form.std
        self.white = 255 if form.bgr255 else 1
        width = _DETAIL_CHANNELS
        self.stem = initialised(nn.Conv2d(form.channels, width, 4, 2, 1), fan_in_normal)
        self.lateral = initialised(nn.Conv2d(map_channels, width, 1), fan_in_normal)
        self.detail = initialised(nn.Conv2d(width, width, 3, 1, 1), fan_in_normal)
        self.from_point = initialised(nn.Linear(width + form.channels + 1, _HIDDEN), fan_in_normal)
        self.from_cell = initialised(nn.Linear(head_channels, _HIDDEN), nn.init.zeros_)
        self.hidden = initialised(nn.Linear(_HIDDEN, _HIDDEN), fan_in_normal)
        self.correction = initialised(nn.Linear(_HIDDEN, 1), nn.init.zeros_)

    def adopt(self, conventions: Mapping[str, object]) -> None:
        """Note the scale of the pixels that the loaded weights expect."""
        deviations = conventions.get("INPUT.PIXEL_STD", self.deviations)
        self.deviations = tuple(cast("Sequence[float]", deviations))
        if "INPUT.TO_BGR255" in conventions:
            self.white = 255 if conventions["INPUT.TO_BGR255"] else 1

    def loss(
        self, features: Sequence[Tensor], x: Tensor, coarse: Tensor, rois: Rois, targets: Targets
    ) -> Tensor:
        """Cross-entropy plus Dice loss, at the points of a few of each RoI's doubtful cells.

        `x` [R, C, H, W] are the mask head's features, and `coarse` [R, M, M] its logits.
        """
        coarse = coarse.detach()
        places, _ = _doubtful_cells(coarse)
        count = max(_TRAINING_POINTS // self.factor**2, _LEAST_TRAINING_CELLS)
        drawn = torch.rand(places.shape, device=places.device).argsort(dim=1)[:, :count]
        cells = _Cells.of(rois, places.gather(1, drawn), coarse.shape[-1])
        start = self._interpolated(coarse, cells.places)
        logits = start + self._corrections(self._dense_maps(features), x, start, rois, cells)

        images, slots = (
            values[:, None].expand_as(drawn).flatten()
            for values in (rois.images, rois.fields["matched_idxs"])
        )
        wanted = targets.draw_masks(images, slots, cells.boxes, self.factor).view_as(logits)
        losses = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        # Cross-entropy alone leaves the points of a thin line under a half for long.
        weights = rois.valid[:, None, None]
        found = logits.sigmoid() * weights
        dice = 1 - (2 * (found * wanted).sum() + 1) / (found.sum() + (wanted * weights).sum() + 1)
        return masked_mean(losses.mean((1, 2)), rois.valid) + dice

    def forward(self, features: Sequence[Tensor], x: Tensor, coarse: Tensor, rois: Rois) -> Tensor:
        """The logits [R, M F, M F] of the fine masks. The arguments are those of `loss`."""
        maps = self._dense_maps(features)
        side = coarse.shape[-1]
        at_once = max(_POINTS_AT_ONCE // (_OUTLINE_LENGTH * side * self.factor**2), 1)
        if torch.compiler.is_exporting() or len(coarse) <= at_once:
            return self._refined(maps, x, coarse, rois)
        fine = coarse.new_empty(len(coarse), side * self.factor, side * self.factor)
        for rows in torch.arange(len(coarse), device=coarse.device).split(at_once):
            fine[rows] = self._refined(maps, x[rows], coarse[rows], rois.take(rows))
        return fine

    def _refined(self, maps: _DenseMaps, x: Tensor, coarse: Tensor, rois: Rois) -> Tensor:
        """What `forward` gives, for all these RoIs at once."""
        side = coarse.shape[-1]
        cells, strengths = _doubtful_cells(coarse)
        start = self._interpolated(coarse, cells)
        corrections = self._corrections(maps, x, start, rois, _Cells.of(rois, cells, side))
        corrections = corrections * strengths[..., None]
        by_cell = coarse.new_zeros(coarse.shape[0], side * side, self.factor**2)
        by_cell = by_cell.scatter(1, cells[..., None].expand_as(corrections), corrections)
        by_row = by_cell.unflatten(2, (self.factor, self.factor)).unflatten(1, (side, side))
        fine = by_row.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        weights = _interpolation(side, self.factor, coarse.device)
        with torch.autocast(coarse.device.type, enabled=False):
            return fine + weights @ coarse @ weights.T

    def _interpolated(self, coarse: Tensor, cells: Tensor) -> Tensor:
        """The coarse logits at the points [R, K, F F] of the `cells` [R, K]."""
        side = coarse.shape[-1]
        steps = torch.arange(-1, 2, device=cells.device)
        rows = ((cells // side)[..., None] + steps).clamp(0, side - 1)
        columns = ((cells % side)[..., None] + steps).clamp(0, side - 1)
        around = (rows[..., None] * side + columns[..., None, :]).flatten(1)
        values = coarse.flatten(1).gather(1, around).unflatten(1, (cells.shape[1], 9))
        weights = _interpolation(3, self.factor, coarse.device)[self.factor : 2 * self.factor]
        both = (weights[:, None, :, None] * weights[None, :, None, :]).flatten(2).flatten(0, 1)
        with torch.autocast(coarse.device.type, enabled=False):
            return values @ both.T

    def _corrections(
        self, maps: _DenseMaps, x: Tensor, start: Tensor, rois: Rois, chosen: _Cells
    ) -> Tensor:
        """What to add to the logits `start` [R, K, F F] of the `chosen` cells."""
        pixels, detail = maps
        cells, side, boxes = chosen
        planes = torch.where(rois.valid, rois.images, -1)[:, None].expand_as(cells).flatten()
        size = self.factor, self.factor
        sampled = [
            pool([level], boxes, planes, [scale], size, 1, True).permute(0, 2, 3, 1).flatten(0, 2)
            for level, scale in ((detail, 0.5), (pixels, 1.0))
        ]
        probabilities = (2 * start.sigmoid() - 1).flatten()[:, None]
        points = torch.cat([part.to(detail.dtype) for part in (*sampled, probabilities)], 1)

        height, width = x.shape[2:]
        places = (cells // side * height // side) * width + cells % side * width // side
        of_cells = take(self.from_cell(x.permute(0, 2, 3, 1).flatten(1, 2)), places)
        hidden = self.from_point(points).view(*start.shape, _HIDDEN) + of_cells[:, :, None]
        return self.correction(F.relu(self.hidden(F.relu(hidden))))[..., 0].float()

    def _dense_maps(self, features: Sequence[Tensor]) -> _DenseMaps:
        """The maps that the points of all RoIs are read from."""
        if not isinstance(features, Maps) or features.pixels is None:
            raise InputError(
                "Refined masks need the images' pixels. Take the maps from "
                "`model.features(images)`, or set MODEL.ROI_MASK_HEAD.REFINEMENT 0."
            )
        pixels = features.pixels * (fmean(self.deviations) / self.white / _USUAL_DEVIATION)
        own = conv_block(pixels, self.stem, relu=False)
        lateral = conv_block(features[self.first_map], self.lateral, relu=False)
        joined = F.relu(own + F.interpolate(lateral, own.shape[2:]))
        return pixels, conv_block(joined, self.detail, relu=False)


def _doubtful_cells(coarse: Tensor) -> tuple[Tensor, Tensor]:
    """The cells [R, K] around which a mask is least decided, and how much [R, K] to correct each.

    The mean of a cell and its neighbours is undecided at a sharp edge too, and along a line that
    is too thin to fill a cell.
    """
    side = coarse.shape[-1]
    with_spare = F.pad(coarse.sigmoid(), (0, 0, 0, 0, 0, 1))  # OpenVINO cannot pool no masks.
    nearby = F.avg_pool2d(with_spare[:, None], 3, 1, 1)[:-1].flatten(1)
    doubts = (nearby * (1 - nearby) + 1e-6).log()
    doubts, cells = doubts.topk(min(_OUTLINE_LENGTH, side) * side)
    return cells, ((doubts - doubts[:, -1:]) / _FADE).clamp(max=1)


def _interpolation(side: int, factor: int, device: torch.device) -> Tensor:
    """The weights [side F, side] that enlarge a row of cells linearly by `factor`."""
    return bilinear_weights((torch.arange(side * factor, device=device) + 0.5) / factor, side)
