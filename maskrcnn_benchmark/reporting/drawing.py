"""Draw boxes, masks, keypoints and labels on an image, in a font that has the labels' letters."""

import colorsys
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

from maskrcnn_benchmark.data.rle import Window
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import (
    mask_windows,
    pasted_probabilities,
)
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import ROTATED, MaskEncoding, mask_encoding

logger = logging.getLogger(__name__)

Picture = NDArray[np.uint8]
Colour = tuple[int, ...]
Rectangle = tuple[int, int, int, int]  # left, top, right, bottom

PARTS = ("boxes", "outlines", "fills", "keypoints", "captions")
"""What a picture can show of each object."""
TRACK_IDS = "track_ids"
"""The field, int64 [R], with the id of each detection's track from 1, or -1 for no track."""
_MASK_OPACITY = 0.4
_CROWD = 50
"""Beyond this many objects, lines and captions get smaller, so that they cover no more."""
_MOST_CAPTIONS = 25
_MOST_COVERED = 0.25
"""A picture is crowded if it has more captions, or if they cover more of its objects' area."""
_FEW_CAPTIONS = 5
"""This many are drawn however much they cover."""
_TOUCHING = 2
"""Boxes that are no more pixels apart than this count as touching."""
_SHADES = ((0.78, 1.0), (0.3, 1.0), (1.0, 0.6), (0.5, 0.75), (1.0, 0.85), (0.6, 0.45))
"""The saturations and values that tell touching objects of one class apart."""
_WHITE = (255, 255, 255)
_BLACK = (16, 16, 16)
_GREY = (160, 160, 160)

# Pillow's own font has little beyond ASCII. It looks for these in the system's font folders.
_INSTALLED = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "NotoSansDevanagari-Regular.ttf",
    "NotoSansThai-Regular.ttf",
    "FreeSans.ttf",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)
_NO_CHARACTER = "\U0010ffff"


def draw_detections(
    image: Picture,
    detections: BoxList,
    class_names: Sequence[str],
    threshold: float = 0.5,
    parts: Sequence[str] | None = None,
    window_of: Callable[[int], Window] | None = None,
) -> Picture:
    """A copy of `image` [H, W, 3], RGB, showing the detections that score `threshold` or more.

    `detections` are at the image's size. Label `n` is `class_names[n - 1]`. The fields read, all
    optional, are `labels`, `scores`, `track_ids`, `keypoints`, `obb`, and `mask` (M x M or pasted)
    or `masks`. `window_of` gives the mask of each row of `detections`, in place of those fields.

    `parts` are some of `PARTS`, or "masks" for outlines and fills. By default all are drawn, but a
    crowded picture has no captions, and no boxes around masks.
    """
    check_parts(parts or ())
    height, width = image.shape[:2]
    if tuple(detections.size) != (width, height):
        raise ValueError(
            f"The detections are on an image of {tuple(detections.size)}, but this one is "
            f"{(width, height)}. Call detections.resize({(width, height)}) first."
        )
    shown = detections.to("cpu").convert("xyxy")
    rows: torch.Tensor = shown.area().argsort(descending=True, stable=True)  # Small ones on top.
    if shown.has_field("scores"):
        rows = rows[shown.get_field("scores")[rows] >= threshold]
    shown = shown[rows]
    windows = map(window_of, rows.tolist()) if window_of else _mask_windows(shown)
    labels = shown.get_field("labels").tolist() if shown.has_field("labels") else [0] * len(shown)
    boxes = shown.bbox.detach().round().int().tolist()
    has_masks = bool(window_of) or shown.has_field("mask") or shown.has_field("masks")
    colours = [class_colour(label) for label in labels]
    if shown.has_field(TRACK_IDS):
        track_ids = shown.get_field(TRACK_IDS).tolist()
        colours = [class_colour(id) if id > 0 else _GREY for id in track_ids]
    elif has_masks:
        colours = _distinct_colours(boxes, labels, len(class_names), max(width, height))
    line, font_size = _line_and_font_size(shown)
    if parts is None:
        parts = default_parts(shown, class_names, has_masks)

    canvas = image.copy()
    has_fills = "fills" in parts or "masks" in parts
    has_outlines = "outlines" in parts or "masks" in parts
    if has_fills or has_outlines:
        for (mask, x0, y0), colour in zip(windows, colours):
            if has_fills:
                _fill_mask(canvas, Window(mask, x0, y0), colour)
            if has_outlines:
                _outline_mask(canvas, Window(mask, x0, y0), colour, line, is_filled=has_fills)
    if "boxes" in parts:
        for ring, colour in zip(box_rings(shown), colours):
            cv2.polylines(canvas, [ring], True, colour, line)
    if "keypoints" in parts and shown.has_field("keypoints"):
        keypoints = shown.get_field("keypoints")
        limbs = getattr(keypoints, "CONNECTIONS", ())
        for points, colour in zip(keypoints.keypoints.tolist(), colours, strict=True):
            _draw_keypoints(canvas, points, limbs, colour, line)
    taken = _Rectangles(4 * font_size)
    captions = _captions(shown, class_names) if "captions" in parts else []
    for box, (text, font_file), colour in zip(boxes, captions, colours):
        if text:
            font = load_font(font_file, font_size)
            tag = _draw_label(canvas, text, box, colour, font, taken)
            taken.add(tag)
    return canvas


def default_parts(shown: BoxList, class_names: Sequence[str], has_masks: bool) -> Sequence[str]:
    """The parts to draw of these objects: all of them, or fewer if the picture is crowded."""
    _, font_size = _line_and_font_size(shown)
    if not _is_crowded(_captions(shown, class_names), font_size, float(shown.area().sum())):
        return PARTS
    return ("outlines", "fills", "keypoints") if has_masks else ("boxes", "keypoints")


def _line_and_font_size(shown: BoxList) -> tuple[int, int]:
    """The width of lines and the size of captions, in pixels, for a picture of these objects."""
    width, height = shown.size
    scale = (width * height / max(len(shown) / _CROWD, 1)) ** 0.5
    return max(round(scale / 400), 1), max(round(scale / 42), 10)


def box_rings(objects: BoxList) -> NDArray[np.int32]:
    """The corners [R, 4, 2] to draw: of the rotated boxes, or without those of the upright ones."""
    corners = objects.bbox[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(-1, 4, 2)
    if objects.has_field(ROTATED):
        corners = objects.get_field(ROTATED).corners
    return corners.detach().round().int().contiguous().numpy()


def check_parts(parts: Sequence[str]) -> None:
    """Raise an InputError unless these are all names of what a picture can show."""
    if isinstance(parts, str):
        raise InputError(f"Give the parts to draw as a list, such as [{parts!r}].")
    for part in parts:
        if part not in (*PARTS, "masks"):
            raise InputError(f"A picture has no part {part!r}. Choose from {', '.join(PARTS)}.")


def class_colour(label: int, shade: int = 0) -> Colour:
    """A label's colour. Steps of the golden ratio keep nearby labels' hues far apart."""
    rgb = colorsys.hsv_to_rgb((0.95 + 0.618034 * label) % 1, *_SHADES[shade % len(_SHADES)])
    return tuple(round(255 * channel) for channel in rgb)


def _distinct_colours(
    boxes: Sequence[Sequence[int]], labels: Sequence[int], class_count: int, side: int
) -> list[Colour]:
    """A colour for each object, unlike those of the objects whose boxes touch its own.

    With several classes, the hue still tells the class. `side` is the picture's longer one.
    """
    has_one_class = class_count <= 1 and len(set(labels)) <= 1
    placed = _Rectangles(side // 32 + 1)
    variants_at: dict[tuple[int, Rectangle], set[int]] = defaultdict(set)
    colours = []
    for box, label in zip(np.clip(boxes, 0, side).tolist(), labels, strict=True):
        left, top, right, bottom = box
        reach = left, top, right + _TOUCHING + 1, bottom + _TOUCHING + 1
        used = {n for other in placed.overlapping(reach) for n in variants_at[label, other]}
        variant = min(set(range(len(used) + 1)) - used)
        placed.add(reach)
        variants_at[label, reach].add(variant)
        colours.append(
            class_colour(label + variant) if has_one_class else class_colour(label, variant)
        )
    return colours


def _is_crowded(captions: Sequence[tuple[str, str | None]], font_size: int, area: float) -> bool:
    """Whether these captions would hide too much of objects whose boxes have this total `area`."""
    if len(captions) > _MOST_CAPTIONS:
        return True
    length = sum(load_font(file, font_size).getlength(text) for text, file in captions)
    return len(captions) > _FEW_CAPTIONS and 1.5 * font_size * length > _MOST_COVERED * area


def _captions(shown: BoxList, class_names: Sequence[str]) -> list[tuple[str, str | None]]:
    """The text and the font file of each detection's caption."""
    names: list[tuple[str, str | None]] = [("", None)] * len(shown)
    scores = [""] * len(shown)
    if shown.has_field("labels"):
        known = dict(enumerate(class_names, 1))
        labels = shown.get_field("labels").tolist()
        names = [legible(known.get(n, f"class {n}"), f"class {n}") for n in labels]
    if shown.has_field(TRACK_IDS):
        for row, id in enumerate(shown.get_field(TRACK_IDS).tolist()):
            if id > 0:
                name, font = names[row]
                names[row] = f"#{id} {name}", font
    if shown.has_field("scores"):
        scores = [f"{score:.0%}" for score in shown.get_field("scores").tolist()]
    return [(f"{name} {score}".strip(), font) for (name, font), score in zip(names, scores)]


def _mask_windows(shown: BoxList) -> Iterator[tuple[NDArray[np.bool_], int, int]]:
    """Each instance's mask in a window of the image, and that window's x0 and y0."""
    if shown.has_field("mask"):
        masks = shown.get_field("mask").detach()[:, 0]
        if mask_encoding(shown) is MaskEncoding.BOX_PROBABILITIES:
            for window, x0, y0 in mask_windows(masks, shown):
                yield (window > 0.5).numpy(), x0, y0
        else:
            for mask in masks:
                yield (pasted_probabilities(mask) > 0.5).numpy(), 0, 0
    elif shown.has_field("masks"):
        for instance in shown.get_field("masks"):
            yield (instance.get_mask_tensor() > 0.5).cpu().numpy(), 0, 0


def _fill_mask(canvas: Picture, window: Window, colour: Colour) -> None:
    """Tint a mask's pixels."""
    mask = window.mask
    if mask.any():
        part = canvas[window.place]
        levels = np.arange(256)[:, None] * (1 - _MASK_OPACITY) + np.array(colour) * _MASK_OPACITY
        tinted = cv2.LUT(part, levels.astype(np.uint8)[None])
        part[:] = cv2.copyTo(tinted, mask.astype(np.uint8), part.copy())


def _outline_mask(
    canvas: Picture, window: Window, colour: Colour, line: int, is_filled: bool
) -> None:
    """Draw a mask's outline, which is paler around a fill. `line` is a box's line width."""
    mask, x0, y0 = window
    if not mask.any():
        return
    contours, _ = cv2.findContours(
        mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x0, y0)
    )
    if is_filled:
        colour = tuple((channel + 255) // 2 for channel in colour)
    cv2.drawContours(canvas, contours, -1, colour, max(line // 2, 1), cv2.LINE_AA)


def _draw_keypoints(
    canvas: Picture,
    points: list[list[float]],
    limbs: Sequence[Sequence[int]],
    colour: Colour,
    line: int,
) -> None:
    """Draw one object's visible points, and the `limbs` between them, `line` pixels wide."""
    places = {k: (round(x), round(y)) for k, (x, y, visibility) in enumerate(points) if visibility}
    for start, end in limbs:
        if start in places and end in places:
            cv2.line(canvas, places[start], places[end], _WHITE, line, cv2.LINE_AA)
    for place in places.values():
        cv2.circle(canvas, place, 2 * line + 1, _WHITE, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, place, 2 * line, colour, cv2.FILLED, cv2.LINE_AA)


class _Rectangles:
    """The rectangles of captions or of boxes, in a grid that finds the near ones quickly."""

    def __init__(self, cell: int) -> None:
        self._cell = cell
        self._grid: dict[tuple[int, int], list[Rectangle]] = defaultdict(list)

    def add(self, tag: Rectangle) -> None:
        for cell in self._cells(tag):
            self._grid[cell].append(tag)

    def overlapping(self, tag: Rectangle) -> list[Rectangle]:
        """The earlier rectangles that share some area with a new one."""
        near = {other for cell in self._cells(tag) for other in self._grid[cell]}
        return [other for other in near if _shared_area(tag, other)]

    def covered_by(self, tag: Rectangle) -> int:
        """The area of the earlier tags that a new `tag` would cover."""
        return sum(_shared_area(tag, other) for other in self.overlapping(tag))

    def _cells(self, tag: Rectangle) -> Iterator[tuple[int, int]]:
        """The column and row of each grid cell that the tag touches."""
        left, top, right, bottom = (side // self._cell for side in tag)
        return product(range(left, right + 1), range(top, bottom + 1))


def _draw_label(
    canvas: Picture,
    text: str,
    box: list[int],
    colour: Colour,
    font: FreeTypeFont,
    taken: _Rectangles,
) -> Rectangle:
    """Write `text` on a tag at the edge of `box`, where it covers least of `taken`. Return it."""
    size = int(font.size)
    margin = max(size // 4, 2)
    width = round(font.getlength(text)) + 2 * margin
    height = size + 2 * margin
    left = max(min(box[0], canvas.shape[1] - width), 0)
    places = []
    for wanted_top in (box[1] - height, box[1], box[3] - height, box[3]):
        top = max(min(wanted_top, canvas.shape[0] - height), 0)
        places.append((left, top, left + width, top + height))
    tag = min(places, key=taken.covered_by)
    ink = _BLACK if np.dot(colour, (0.299, 0.587, 0.114)) > 125 else _WHITE
    label = Image.new("RGB", (width, height), colour)
    ImageDraw.Draw(label).text((margin, height // 2), text, ink, font, anchor="lm")
    window = canvas[tag[1] : tag[3], tag[0] : tag[2]]
    window[:] = np.asarray(label)[: window.shape[0], : window.shape[1]]
    return tag


def _shared_area(first: Rectangle, second: Rectangle) -> int:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return max(width, 0) * max(height, 0)


@lru_cache(4096)
def legible(name: str, stand_in: str) -> tuple[str, str | None]:
    """The text to draw for `name`, and its font's file; None is Pillow's own font.

    If no font has its letters, the text is `name` without accents, or else `stand_in`.
    """
    text = " ".join(unicodedata.normalize("NFC", name).split())
    for file, font in _candidates():
        if _covers(font, text):
            return text, file
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    plain = plain if plain.isascii() else stand_in
    logger.warning(
        "No font was found for the class %r, so pictures call it %r. "
        "Set MASKRCNN_FONT to a font file that has its letters.",
        name,
        plain,
    )
    return plain, None


@lru_cache(64)
def load_font(file: str | None, size: int) -> FreeTypeFont:
    """The font in `file` at this size. A `file` of None is Pillow's own font."""
    if file:
        return ImageFont.truetype(file, size)
    return cast(FreeTypeFont, ImageFont.load_default(size))  # It is one whenever it has a size.


def _candidates() -> Iterator[tuple[str | None, FreeTypeFont]]:
    """The fonts to try, each with its file: MASKRCNN_FONT, Pillow's own, then installed ones."""
    if chosen := os.environ.get("MASKRCNN_FONT"):
        try:
            yield chosen, load_font(chosen, 16)
        except OSError:
            raise InputError(f"MASKRCNN_FONT is {chosen}, which is not a font file.") from None
    yield None, load_font(None, 16)
    for file in _INSTALLED:
        with suppress(OSError):
            yield file, load_font(file, 16)


def _covers(font: FreeTypeFont, text: str) -> bool:
    """Whether the font has these characters. It draws all that it lacks as the same sign."""
    missing = bytes(font.getmask(_NO_CHARACTER))
    return all(bytes(font.getmask(letter)) != missing for letter in set(text) - {" "})
