"""A second look at each rotated box, in a crop that is turned with it. Shapes: R boxes.

Seen so, every object lies the same way, and only small corrections are left to learn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.layers.pyramid_pooling import Maps
from maskrcnn_benchmark.modeling.assignment import masked_mean
from maskrcnn_benchmark.modeling.make_layers import fan_in_normal, initialised
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.rotated_boxes import corners_of, side_vectors
from maskrcnn_benchmark.utils.fast_path import FastPath

_SIDE = 12
"""The cells a side of a crop's features. Its pixels are sampled twice as finely."""
_CONTEXT = 1.6
"""The sides of a crop, over those of its box."""
_WIDTH = 32
_HIDDEN = 128
_USUAL_ERRORS = (0.06, 0.06, 0.12, 0.12, 0.1)
"""The unit of each correction: of the centre along each side, of their logarithms, of the angle."""
_LOSS_WEIGHTS = (2.0, 2.0, 1.0, 1.0, 1.0)
_NOISE = 1.2
"""How far true boxes are moved for training, in those units."""
_LOOKS = 2
"""How often a detection is corrected."""


class Rectangles(NamedTuple):
    """Rotated boxes as `centres` [R, 2], `sides` [R, 2] and `angles` [R] in radians."""

    centres: Tensor
    sides: Tensor
    angles: Tensor

    @staticmethod
    def of(corners: Tensor) -> "Rectangles":
        """The rectangles nearest to boxes [R, 4, 2], each with its longer side as its width."""
        first, second = side_vectors(corners)
        lengths = torch.stack([first.norm(dim=1), second.norm(dim=1)], 1).clamp(min=1)
        along = torch.where(lengths[:, :1] >= lengths[:, 1:], first, second)
        sides = torch.stack([lengths.amax(1), lengths.amin(1)], 1)
        return Rectangles(corners.mean(1), sides, torch.atan2(along[:, 1], along[:, 0]))

    def corners(self) -> Tensor:
        return corners_of(self.centres, self.sides, self.angles)

    def axes(self) -> Tensor:
        """The unit vectors [R, 2, 2] along each box's width and along its height."""
        cos, sin = self.angles.cos(), self.angles.sin()
        return torch.stack([cos, sin, -sin, cos], 1).unflatten(1, (2, 2))

    def moved(self, changes: Tensor) -> "Rectangles":
        """The boxes after `changes` [R, 5], which `changes_to` describes."""
        shifts = ((changes[:, :2] * self.sides)[..., None] * self.axes()).sum(1)
        sides = self.sides * changes[:, 2:4].clamp(-1, 1).exp()
        return Rectangles(self.centres + shifts, sides, self.angles + changes[:, 4])

    def changes_to(self, other: "Rectangles") -> Tensor:
        """What leads to the `other` boxes by the least turn, [R, 5].

        That is the shift along each side as a share of it, the logarithm of each side's growth,
        and the turn.
        """
        quarters = ((other.angles - self.angles) / (math.pi / 2)).round()
        turns = other.angles - self.angles - quarters * (math.pi / 2)
        sides = torch.where(quarters[:, None] % 2 == 1, other.sides.flip(1), other.sides)
        shifts = ((other.centres - self.centres)[:, None] * self.axes()).sum(2) / self.sides
        return torch.cat([shifts, (sides / self.sides).log(), turns[:, None]], 1)


def _turned_crops(
    maps: Tensor, frame: Tensor, boxes: Rectangles, images: Tensor, side: int
) -> Tensor:
    """Sample a crop [R, C, side, side] around each box, from `maps` of images [N, C, H, W].

    `frame` is the width and height in pixels that the maps span. They are stacked into one image,
    since each box belongs to any of them.
    """
    count, channels, height, width = maps.shape
    steps = ((torch.arange(side, device=maps.device) + 0.5) / side - 0.5) * _CONTEXT
    along, across = (boxes.axes() * boxes.sides[..., None])[:, None, None].unbind(3)
    points = boxes.centres[:, None, None] + steps[:, None] * along + steps[:, None, None] * across
    x, y = (points / frame).unbind(3)
    y = (y.clamp(0.5 / height, 1 - 0.5 / height) + images[:, None, None]) / count
    grid = 2 * torch.stack([x, y], 3).flatten(0, 1)[None] - 1
    stacked = maps.float().transpose(0, 1).reshape(1, channels, count * height, width)
    crops = F.grid_sample(stacked, grid, padding_mode="border", align_corners=False)
    return crops[0].unflatten(1, (boxes.angles.shape[0], side)).transpose(0, 1)


class RotatedRefiner(FastPath, nn.Module):
    """Corrects rotated boxes, from the pixels and the finest map."""

    fast_path = True
    usual_errors: Tensor
    weights: Tensor

    def __init__(self, pixel_channels: int, map_channels: int) -> None:
        super().__init__()
        self.narrow = initialised(nn.Conv2d(map_channels, _WIDTH // 2, 1), fan_in_normal)
        self.from_maps = initialised(nn.Conv2d(_WIDTH // 2, _WIDTH, 1), fan_in_normal)
        self.from_pixels = initialised(nn.Conv2d(pixel_channels, _WIDTH, 4, 2, 1), fan_in_normal)
        self.convs = nn.Sequential(
            nn.GroupNorm(1, _WIDTH),
            nn.ReLU(),
            initialised(nn.Conv2d(_WIDTH, _WIDTH, 3, 1, 1), fan_in_normal),
            nn.ReLU(),
            initialised(nn.Conv2d(_WIDTH, 2 * _WIDTH, 4, 2, 1), fan_in_normal),
            nn.ReLU(),
            nn.Flatten(),
            initialised(nn.Linear(2 * _WIDTH * (_SIDE // 2) ** 2, _HIDDEN), fan_in_normal),
            nn.LayerNorm(_HIDDEN),
        )
        self.from_sides = nn.Linear(2, _HIDDEN, bias=False)
        self.outputs = initialised(nn.Linear(_HIDDEN, len(_USUAL_ERRORS)), nn.init.zeros_)
        self.register_buffer("usual_errors", torch.tensor(_USUAL_ERRORS), persistent=False)
        self.register_buffer("weights", torch.tensor(_LOSS_WEIGHTS), persistent=False)

    def loss(self, maps: Sequence[Tensor], guesses: Tensor, corners: Tensor, rois: Rois) -> Tensor:
        """The smooth L1 loss of the changes that lead to the true `corners` [R, 4, 2].

        Half of the boxes start from the first stage's `guesses`, and the others near the truth.
        """
        truth = Rectangles.of(corners)
        noise = torch.randn_like(corners.flatten(1)[:, :5]) * (_NOISE * self.usual_errors)
        is_guess, is_reversed = torch.rand(2, corners.shape[0], device=corners.device) < 0.5
        starts = torch.where(is_guess[:, None, None], guesses, truth.moved(noise).corners())
        boxes = Rectangles.of(starts)
        boxes = boxes._replace(angles=boxes.angles + math.pi * is_reversed)
        wanted = torch.where(rois.valid[:, None], boxes.changes_to(truth), 0)
        changes = self._changes(maps, self.narrow(maps[0]), boxes, rois.images)
        errors = F.smooth_l1_loss(changes, wanted, reduction="none", beta=0.02)
        return masked_mean((errors * self.weights).sum(1), rois.valid)

    def forward(self, maps: Sequence[Tensor], corners: Tensor, images: Tensor) -> Tensor:
        """The corrected `corners` [R, 4, 2] of boxes in these `images` [R].

        Each correction is the mean of two, for which the box is seen from either end.
        """
        narrow = self.narrow(maps[0])
        boxes = Rectangles.of(corners)
        for _ in range(_LOOKS):
            forwards = self._changes(maps, narrow, boxes, images)
            reverse = boxes._replace(angles=boxes.angles + math.pi)
            backwards = self._changes(maps, narrow, reverse, images)
            backwards = torch.cat([-backwards[:, :2], backwards[:, 2:]], 1)
            boxes = boxes.moved((forwards + backwards) / 2)
        return boxes.corners()

    def _changes(
        self, maps: Sequence[Tensor], narrow: Tensor, boxes: Rectangles, images: Tensor
    ) -> Tensor:
        """The changes [R, 5] to the `boxes`. `narrow` is the finest map with fewer channels."""
        assert isinstance(maps, Maps) and maps.pixels is not None
        pixels = maps.pixels
        frame = torch.stack([pixels.new_full((), side) for side in pixels.shape[:1:-1]]).float()
        of_pixels = _turned_crops(pixels, frame, boxes, images, 2 * _SIDE)
        of_pixels = F.layer_norm(of_pixels, of_pixels.shape[1:], eps=1e-3)
        of_maps = _turned_crops(narrow, frame, boxes, images, _SIDE)
        hidden = self.convs(self.from_pixels(of_pixels) + self.from_maps(of_maps))
        outputs = self.outputs(F.relu(hidden + self.from_sides(boxes.sides.log() - 3))).float()
        return outputs * self.usual_errors
