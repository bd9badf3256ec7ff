"""Augmentation: draw a view of an image, and apply it to pixels and to objects alike.

A size is (width, height), and a shape is (height, width).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.data.loading.cut_objects import fit_to_masks, fitted_to_masks
from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.data.rotation import area_within
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.structures.segmentation_mask import HALF
from maskrcnn_benchmark.structures.targets import Objects, Outlines
from maskrcnn_benchmark.utils.imports import torchvision

Adjustable = TypeVar("Adjustable", Image.Image, torch.Tensor)

_ADJUSTMENTS = ("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue")
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(len(_ADJUSTMENTS))
_BAND_PIXELS = 2**21
TILES_AT_OBJECTS = 0.5
"""The share of training tiles that are laid over an object."""
_LARGEST_IN_CROP = 0.8
"""The most that such an object may fill of the tile's width and height."""
_FLIPS = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)


@dataclass(frozen=True)
class View:
    """One way to show an image: a crop, a new size, flips and colour adjustments."""

    source: tuple[int, int]
    """The stored image's width and height."""
    size: tuple[int, int]
    """The width and height as shown."""
    flips: tuple[bool, bool] = (False, False)
    """Whether the image is mirrored left to right, and top to bottom."""
    colours: tuple[tuple[int, float], ...] = ()
    """Colour adjustments in order, each as its place in `_ADJUSTMENTS` and its factor."""
    antialias: bool = True
    crop: tuple[int, int, int, int] | None = None
    """The part of the stored image that is shown: x, y, width and height."""
    least_shown: float = 0.0
    """The share of its box that a crop must show for an object to count."""
    as_detectron2: bool = False
    """Pillow also enlarges, and labelled keypoints move to the centres of their pixels."""
    degrees: float = 0.0
    """A clockwise turn about the centre, after all else. Only `turning.Turn` applies it."""

    @property
    def window(self) -> tuple[int, int, int, int]:
        """The part of the stored image that is shown, be it all: x, y, width and height."""
        return self.crop or (0, 0, *self.source)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width as shown."""
        return self.size[1], self.size[0]

    def render(self, image: Raster, out: NDArray[np.uint8], exact: bool = False) -> None:
        """Draw `image` into the top left corner of `out`.

        With `exact`, Pillow enlarges too, as in the original. OpenCV is faster, and rounds to
        within one grey level of it.
        """
        _, _, width, height = self.window
        is_cut = bool(self.crop) or not isinstance(image, np.ndarray)
        # The original adjusts colours before it resizes. A crop has fewer pixels afterwards.
        image = self._cropped(image) if is_cut else self._adjust_array_colours(np.asarray(image))
        if self.antialias and (
            exact or self.as_detectron2 or self.size[0] < width or self.size[1] < height
        ):
            # Only Pillow averages when it shrinks, as the original's training did.
            image = _resized_by_pillow(image, self.size)
        if is_cut:
            image = self._adjust_array_colours(image)
        if any(self.flips):
            flip_code = -1 if all(self.flips) else int(self.flips[0])
            image = np.asarray(cv2.flip(image, flip_code))
        window = out[: self.size[1], : self.size[0]]
        cv2.resize(image, self.size, dst=window, interpolation=cv2.INTER_LINEAR)

    def _cropped(self, image: Raster) -> NDArray[np.uint8]:
        """Cut the view's window out of an image.

        A large window is also shrunk to the view's width, band by band, as Pillow's resizing
        begins.
        """
        x, y, width, height = self.window
        if width * height <= _BAND_PIXELS or width <= self.size[0]:
            return image[y : y + height, x : x + width]
        rows = math.ceil(_BAND_PIXELS / width)
        narrowed = np.empty((height, self.size[0], image.shape[2]), np.uint8)
        for top in range(0, height, rows):
            band = image[y + top : y + min(top + rows, height), x : x + width]
            size = self.size[0], len(band)
            if self.antialias:
                band = _resized_by_pillow(band, size)
            cv2.resize(band, size, dst=narrowed[top : top + rows], interpolation=cv2.INTER_LINEAR)
        return narrowed

    def _adjust_array_colours(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if not self.colours:
            return image
        if image.shape[2] > 3:
            return adjust_bands(image, self.colours)
        picture = Image.fromarray(image)
        for which, factor in self.colours:
            picture = _adjusted(picture, which, factor)
        return np.asarray(picture)

    def planes(self, image: torch.Tensor) -> torch.Tensor:
        """Render a tensor [C, H, W] in 0..1. Colour adjustments change its first three channels."""
        x, y, width, height = self.window
        image = (
            image[:, y : y + height, x : x + width]
            if self.crop
            else self._adjust_tensor_colours(image)
        )
        resize = torchvision.transforms.functional.resize
        image = resize(image, list(self.shape), antialias=self.antialias)
        if self.crop:
            image = self._adjust_tensor_colours(image)
        return image.flip([axis for axis, flip in zip((2, 1), self.flips) if flip])

    def _adjust_tensor_colours(self, image: torch.Tensor) -> torch.Tensor:
        """Apply the view's colour jitter to the first three channels of the image."""
        for which, factor in self.colours:
            image = torch.cat([_adjusted(image[:3], which, factor), image[3:]])
        return image

    def boxlist(self, target: BoxList) -> BoxList:
        """The target as this view shows it, without the objects that a crop hides."""
        if self.crop:
            x, y, width, height = self.crop
            boxes = target.convert("xywh").bbox.double().numpy()
            shown = self.shows(boxes)
            target = target[torch.from_numpy(shown)].crop((x, y, x + width, y + height))
            target = target.resize(self.size).clip_to_image(remove_empty=False)
            target = fitted_to_masks(target, self._cuts(boxes[shown]))
        else:
            target = target.resize(self.size)
        for method in compress(_FLIPS, self.flips):
            target = target.transpose(method)
        return target

    def objects(self, table: AnnotationTable, chosen: NDArray[np.int64], pixels: Pixels) -> Objects:
        """The table's `chosen` objects as this view shows them, without those that a crop hides.

        `chosen` are ascending indices of objects of one image.
        """
        if self.crop:
            chosen = chosen[self.shows(table.boxes[chosen])]
            if table.is_rotated:
                chosen = chosen[self._shows_rotated(table.vertices.reshape(-1, 4, 2)[chosen])]
        start, sides = np.split(table.boxes[chosen].astype(np.float32), 2, axis=1)
        corners = np.stack([start, start + np.maximum(sides - pixels.extent, 0)], axis=1)
        first, extent = np.split(np.array(self.window, np.float32), 2)
        corners = self.to_view(corners.clip(first, first + extent - pixels.extent), pixels)
        objects = Objects(self.size, np.sort(corners, axis=1).reshape(-1, 4), table.labels[chosen])
        if len(table.vertices) or len(table.run_ends):
            # A rotated box's corners are positions, whichever convention upright boxes follow.
            convention = Pixels.CONTINUOUS if table.is_rotated else pixels
            objects.outlines = self._outlines(table, chosen, convention)
        if table.keypoints.shape[1]:
            points = table.keypoints[chosen].astype(np.float32)
            if self.as_detectron2:
                points[..., :2] += 0.5
            if self.crop:
                places = points[..., :2] - first
                points[..., 2] *= ((places >= 0) & (places <= extent)).all(-1)
            points[..., :2] = self.to_view(points[..., :2], pixels)
            if sum(self.flips) == 1:
                points = np.take_along_axis(points, table.swaps_of(chosen)[..., None], 1)
            objects.keypoints = points * (points[..., 2:] > 0)
        if self.crop and not table.is_rotated:
            return objects.where(fit_to_masks(objects, self._cuts(table.boxes[chosen]), pixels))
        return objects

    def _cuts(self, boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the window hides a part of each box that the image shows."""
        shown = self._sides_within(boxes, self.window)
        return np.asarray((shown < self._sides_within(boxes)).any(1))

    def _sides_within(
        self, boxes: NDArray[np.float64], window: tuple[int, int, int, int] | None = None
    ) -> NDArray[np.float64]:
        """The width and height of each box after it is clipped to a window, or to the image."""
        x, y, width, height = window or (0, 0, *self.source)
        corners = np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        return np.diff(corners.clip((x, y), (x + width, y + height)), axis=0)[0]

    def shows(self, boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the window shows enough of each box, given as x, y, width and height."""
        shown, whole = self._sides_within(boxes, self.window), self._sides_within(boxes)
        is_wide = (shown * np.divide(self.size, self.window[2:]) >= 1).all(1)
        return is_wide & (shown.prod(1) >= self.least_shown * whole.prod(1))

    def _shows_rotated(self, corners: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the window shows enough of each rotated box [G, 4, 2].

        It may show much of the upright box around one, and none of the box itself.
        """
        places = corners - self.window[:2]
        is_shown: NDArray[np.bool_] = np.all((places >= 0) & (places <= self.window[2:]), (1, 2))
        for number in np.flatnonzero(~is_shown):
            shown = area_within(corners[number], self.window)
            whole = area_within(corners[number], (0, 0, *self.source))
            is_shown[number] = shown > 0 and shown >= self.least_shown * whole
        return is_shown

    def to_view(self, points: NDArray[np.floating], pixels: Pixels) -> NDArray[np.float32]:
        """Map points [..., 2] from the stored image's coordinates to the view's."""
        ratios = np.divide(self.size, self.window[2:]).astype(np.float32)
        scaled = (points.astype(np.float32) - np.array(self.window[:2], np.float32)) * ratios
        mirrored = np.array(self.size, np.float32) - scaled - pixels.extent
        return np.where(self.flips, mirrored, scaled)

    def _outlines(
        self, table: AnnotationTable, chosen: NDArray[np.int64], pixels: Pixels
    ) -> Outlines:
        """The polygons and run-length masks of the `chosen` objects, placed in the view."""
        pairs = np.stack([chosen, chosen + 1], axis=1)
        spans = np.hstack([table.polygon_starts[pairs], table.run_starts[pairs]])
        if len(chosen) == 0:
            return Outlines(spans.astype(np.int32))
        first_polygon, _, first_run, _ = spans[0]
        _, end_polygon, _, end_run = spans[-1]
        starts = table.vertex_starts[first_polygon : end_polygon + 1]
        frame = [float(side) for side in self.source]
        for start, side, size, flip in zip(self.window[:2], self.window[2:], self.size, self.flips):
            frame += [-side / size, start + side] if flip else [side / size, start]
        return Outlines(
            (spans - np.repeat([first_polygon, first_run], 2)).astype(np.int32),
            (*frame, HALF),
            (starts - starts[0]).astype(np.int32),
            self.to_view(table.vertices[starts[0] : starts[-1]], pixels),
            table.run_ends[first_run:end_run],
        )


def _adjusted(image: Adjustable, which: int, factor: float) -> Adjustable:
    """Apply one of torchvision's colour `_ADJUSTMENTS`."""
    return getattr(torchvision.transforms.functional, _ADJUSTMENTS[which])(image, factor)


def _resized_by_pillow(image: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resize an image bilinearly. Pillow has no mode for bands, so it gets them one by one."""
    if image.ndim == 3 and image.shape[2] > 3:
        return np.dstack([_resized_by_pillow(band, size) for band in np.moveaxis(image, 2, 0)])
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def adjust_bands(
    image: NDArray[np.uint8], colours: tuple[tuple[int, float], ...]
) -> NDArray[np.uint8]:
    """Apply a view's brightness and contrast to each band. Bands have no saturation or hue."""
    factors = dict(colours)
    brightness = factors.get(BRIGHTNESS, 1.0)
    contrast = factors.get(CONTRAST, 1.0)
    means = image.mean(axis=0).mean(axis=0)
    levels = brightness * (means + contrast * (np.arange(256)[:, None] - means))
    return np.asarray(cv2.LUT(image, levels.round().clip(0, 255).astype(np.uint8)[None]))


@dataclass(frozen=True)
class Augmentation:
    """The distribution of views. Testing has one size and nothing random."""

    min_sizes: tuple[int, ...]
    """The lengths to choose the short side from."""
    max_size: int
    """The cap on the long side."""
    flip_chances: tuple[float, float] = (0.0, 0.0)
    """The probabilities of a horizontal and of a vertical flip."""
    jitter: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """The largest changes of brightness, contrast, saturation and hue."""
    fixed_size: tuple[int, int] | None = None
    """The width and height that every image is stretched to, in place of the sizes above."""
    antialias: bool = True
    scale_jitter: tuple[float, float] = (1.0, 1.0)
    crop_size: tuple[int, int] | None = None
    """The largest width and height of a view. A larger image is cropped at random."""
    least_shown: float = 0.0
    window: tuple[str, float, float] | None = None
    """INPUT.WINDOW_TYPE and WINDOW_SIZE."""
    as_detectron2: bool = False
    scale: float = 0.0
    """INPUT.TILE_SCALE, which takes the place of the sizes."""
    is_fast: bool = False
    """INPUT.FAST_TRAIN, which the loader of annotation tables follows."""
    at_objects: float = 0.0
    """The share of crops that are laid over an object."""
    quarter_turns: bool = False
    turn_chance: float = 0.0
    """The probability of a turn by up to `turn_degrees`, on top of any quarter turns."""
    turn_degrees: float = 0.0

    def sizes(self, source: tuple[int, int]) -> list[tuple[int, int]]:
        """Each width and height that the image can get, before any scale jitter and crop."""
        if self.scale:
            return [(max(round(source[0] * self.scale), 1), max(round(source[1] * self.scale), 1))]
        resize = evenly_resized if self.as_detectron2 else resized_size
        return [self.fixed_size or resize(*source, side, self.max_size) for side in self.min_sizes]

    def batch(self, image: Raster, form: InputFormat, multiple: int) -> ImageBatch:
        """Make a batch of one image [H, W, C] as a test loader does, padded to a `multiple`."""
        view = self.draw((image.shape[1], image.shape[0]), np.random.default_rng(0))
        sizes = [view.shape]
        pixels = torch.zeros(1, *padded(sizes[0], multiple), image.shape[2], dtype=torch.uint8)
        view.render(image, pixels.numpy()[0])
        return ImageBatch(pixels, torch.tensor(sizes).float(), sizes, form)

    def draw_colours(self, rng: np.random.Generator) -> tuple[tuple[int, float], ...]:
        """Draw the colour adjustments of a view, in a random order. See `View.colours`."""
        colours = []
        for which in rng.permutation(len(self.jitter)).tolist():
            if reach := self.jitter[which]:
                limits = (-reach, reach) if which == HUE else (max(1 - reach, 0), 1 + reach)
                colours.append((which, float(rng.uniform(*limits))))
        return tuple(colours)

    def _draw_window(
        self, source: tuple[int, int], rng: np.random.Generator
    ) -> tuple[int, int, int, int]:
        """Draw the crop that INPUT.WINDOW_TYPE takes before resizing: x, y, width and height."""
        if self.window is None:
            return 0, 0, *source
        kind, height, width = self.window
        whole = np.array(source)
        sides = np.array([width, height])
        if kind == "relative_range":
            sides = rng.uniform(sides.clip(max=1), 1)
        if kind == "absolute_range":
            least = whole.clip(max=int(sides.min()))
            most = whole.clip(max=int(sides.max()))
            sides = rng.integers(least, most + 1)
        if kind.startswith("relative"):
            sides = whole * sides + 0.5
        sides = sides.astype(int).clip(1, whole)
        x, y = rng.integers(whole - sides + 1).tolist()
        return x, y, int(sides[0]), int(sides[1])

    def draw(
        self,
        source: tuple[int, int],
        rng: np.random.Generator,
        boxes: NDArray[np.float64] | None = None,
    ) -> View:
        """Draw a random view of an image whose size is `source`.

        `boxes` are the image's objects as x, y, width and height. Some training tiles are laid over
        one of them.
        """
        window = self._draw_window(source, rng)
        window_size = window[2:]
        sizes = self.sizes(window_size)
        size = sizes[rng.integers(len(sizes))]
        horizontal, vertical = (rng.random(2) < self.flip_chances).tolist()
        colours = self.draw_colours(rng)
        crop = window if self.window else None
        if self.crop_size or self.scale_jitter != (1, 1):
            factor = rng.uniform(min(self.scale_jitter), max(self.scale_jitter))
            box = None
            room = self.crop_size or size
            if boxes is not None and len(boxes) and rng.random() < self.at_objects:
                box = boxes[rng.integers(len(boxes))]
            if box is not None and self.scale:
                # An object that no crop could hold is learned as a coarser level will show it.
                fitting = _LARGEST_IN_CROP * np.min(room / box[2:].clip(1)) / self.scale
                factor *= min(fitting, 1)
            scaled = np.multiply(size, factor).round().clip(1)
            shown = np.minimum(scaled, room)
            sides = (shown / scaled * window_size).round().clip(1).astype(int)
            start = rng.integers(window_size - sides + 1)
            if box is not None:
                start = box[:2] - window[:2] + rng.random(2) * (box[2:] - sides)
                start = start.clip(0, window_size - sides).astype(int)
            crop = (*(start + window[:2]).tolist(), *sides.tolist())
            size = int(shown[0]), int(shown[1])
        return View(
            source,
            size,
            flips=(horizontal, vertical),
            colours=colours,
            antialias=self.antialias,
            crop=crop,
            least_shown=self.least_shown,
            as_detectron2=self.as_detectron2,
            degrees=self._draw_turn(rng),
        )

    def _draw_turn(self, rng: np.random.Generator) -> float:
        """Draw a view's turn in degrees. Without turns, this takes no random number."""
        degrees = 90.0 * int(rng.integers(4)) if self.quarter_turns else 0.0
        if self.turn_chance and rng.random() < self.turn_chance:
            degrees += rng.uniform(-self.turn_degrees, self.turn_degrees)
        return degrees

    def windows(self, sizes: NDArray[np.integer]) -> NDArray[np.float64]:
        """How many tiles it takes to cover each image of these `sizes` [I, 2]: at least 1, [I].

        A tile counts as large as a test image. The result is not rounded.
        """
        area = math.prod(self.fixed_size or (max(self.min_sizes) * 4 / 3, max(self.min_sizes)))
        return ((sizes * self.scale).prod(1) / area).clip(1)


def overview(image: Raster, long_side: int) -> NDArray[np.uint8]:
    """A whole image as an array. Only one that is read by window is shrunk to `long_side`."""
    if isinstance(image, np.ndarray):
        return image
    width, height = image.shape[1], image.shape[0]
    view = View((width, height), evenly_resized(width, height, min(width, height), long_side))
    shrunk = np.empty((*view.shape, image.shape[2]), np.uint8)
    view.render(image, shrunk)
    return shrunk


def augmentation(cfg: Config, is_train: bool) -> Augmentation:
    """The distribution of views that the config's INPUT keys ask for, in training or testing."""
    options = cfg.INPUT
    for key in ("FIXED_SIZE", "CROP_SIZE"):
        if len(options[key]) not in (0, 2):
            raise InputError(f"INPUT.{key} is {options[key]}. Give a width and a height.")
    testing = Augmentation(
        min_sizes=(options.MIN_SIZE_TEST,),
        max_size=options.MAX_SIZE_TEST,
        fixed_size=options.FIXED_SIZE,
        antialias=options.ANTIALIAS,
        as_detectron2=follows_detectron2(cfg),
        scale=options.TILE_SCALE,
    )
    if not is_train:
        return testing
    min_sizes = tuple(np.ravel(options.MIN_SIZE_TRAIN).tolist())
    tile = None
    if options.TILE_SCALE:
        tile = options.FIXED_SIZE or (max(min_sizes), max(min_sizes))
    return replace(
        testing,
        min_sizes=min_sizes,
        max_size=options.MAX_SIZE_TRAIN,
        flip_chances=(options.HORIZONTAL_FLIP_PROB_TRAIN, options.VERTICAL_FLIP_PROB_TRAIN),
        jitter=(options.BRIGHTNESS, options.CONTRAST, options.SATURATION, options.HUE),
        scale_jitter=options.SCALE_JITTER,
        crop_size=options.CROP_SIZE or tile,
        least_shown=options.LEAST_SHOWN,
        window=(options.WINDOW_TYPE, *options.WINDOW_SIZE) if options.WINDOW_TYPE else None,
        is_fast=options.FAST_TRAIN,
        at_objects=max(options.CROP_AT_OBJECTS, TILES_AT_OBJECTS if options.TILE_SCALE else 0),
        quarter_turns=options.QUARTER_TURNS,
        turn_chance=options.TURN_PROB_TRAIN,
        turn_degrees=options.TURN_DEGREES,
    )


@dataclass(frozen=True)
class TestViews:
    """The settings of test-time augmentation. A loader with them leaves images unresized."""

    __test__ = False

    views: tuple[tuple[int, int, bool], ...]
    """For each view: its short side, the cap on its long side, and whether it is mirrored."""
    antialias: bool
    size_divisible: int
    nms_threshold: float
    limit: int
    """The most detections of one image, after the views are merged."""


def resized_size(width: int, height: int, min_size: int, max_size: int | None) -> tuple[int, int]:
    """The (width, height) whose short side is `min_size`, or less if `max_size` demands it.

    The short side is rounded first and the long side follows from it, so the long side can pass
    `max_size` a little, as it does in the original. A `min_size` of 0 keeps the size.
    """
    if not min_size:
        return width, height
    short, long = sorted((width, height))
    if max_size is not None and long / short * min_size > max_size:
        min_size = round(max_size * short / long)
        if min_size == 0:  # A sliver: one pixel across would be too long.
            return (1, max_size) if width < height else (max_size, 1)
    stretched = int(min_size * long / short)
    return (min_size, stretched) if width < height else (stretched, min_size)


def evenly_resized(width: int, height: int, min_size: int, max_size: int) -> tuple[int, int]:
    """The (width, height) whose short side is `min_size`, within `max_size`, by detectron2's rule.

    Unlike in `resized_size`, both sides take one factor, and are then rounded half up.
    """
    factor = min_size / min(width, height) if min_size else 1
    sides = [side * factor for side in (width, height)]
    if min_size and max(sides) > max_size:
        sides = [side * (max_size / max(sides)) for side in sides]
    return max(int(sides[0] + 0.5), 1), max(int(sides[1] + 0.5), 1)


def padded(sides: Sequence[int], multiple: int) -> tuple[int, int]:
    """Both `sides`, rounded up to a `multiple` if that is positive."""
    multiple = max(multiple, 1)
    first, second = ((side + multiple - 1) // multiple * multiple for side in sides)
    return first, second
