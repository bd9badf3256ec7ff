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
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import mask_windows
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import MaskEncoding, mask_encoding

logger = logging.getLogger(__name__)

Picture = NDArray[np.uint8]
Colour = tuple[int, ...]
Rectangle = tuple[int, int, int, int]  # left, top, right, bottom

_MASK_OPACITY = 0.4
_CROWD = 50
"""Beyond this many objects, lines and captions get smaller, so that they cover no more."""
_WHITE = (255, 255, 255)
_BLACK = (16, 16, 16)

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
    parts: Sequence[str] = ("masks", "boxes", "keypoints", "captions"),
    window_of: Callable[[int], Window] | None = None,
) -> Picture:
    """A copy of `image` [H, W, 3], RGB, showing the detections that score `threshold` or more.

    `detections` are at the image's size. Label `n` is `class_names[n - 1]`. The fields read, all
    optional, are `labels`, `scores`, `keypoints`, and `mask` (M x M or pasted) or `masks`.
    `window_of` gives the mask of each row of `detections`, in place of those fields.
    """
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
    colours = [class_colour(label) for label in labels]
    boxes = shown.bbox.detach().round().int().tolist()
    scale = (width * height / max(len(shown) / _CROWD, 1)) ** 0.5
    line = max(round(scale / 400), 1)

    canvas = image.copy()
    if "masks" in parts:
        for (mask, x0, y0), colour in zip(windows, colours):
            _draw_mask(canvas, mask, x0, y0, colour, line)
    if "boxes" in parts:
        for box, colour in zip(boxes, colours):
            cv2.rectangle(canvas, box[:2], box[2:], colour, line)
    if "keypoints" in parts and shown.has_field("keypoints"):
        keypoints = shown.get_field("keypoints")
        limbs = getattr(keypoints, "CONNECTIONS", ())
        for points, colour in zip(keypoints.keypoints.tolist(), colours, strict=True):
            _draw_keypoints(canvas, points, limbs, colour, line)
    font_size = max(round(scale / 42), 10)
    taken = _Tags(4 * font_size)
    captions = _captions(shown, class_names) if "captions" in parts else []
    for box, (text, font_file), colour in zip(boxes, captions, colours):
        if text:
            font = load_font(font_file, font_size)
            tag = _draw_label(canvas, text, box, colour, font, taken)
            taken.add(tag)
    return canvas


def class_colour(label: int) -> Colour:
    """A label's colour. Steps of the golden ratio keep nearby labels' hues far apart."""
    rgb = colorsys.hsv_to_rgb((0.95 + 0.618034 * label) % 1, 0.78, 1.0)
    return tuple(round(255 * channel) for channel in rgb)


def _captions(shown: BoxList, class_names: Sequence[str]) -> list[tuple[str, str | None]]:
    """The text and the font file of each detection's caption."""
    names: list[tuple[str, str | None]] = [("", None)] * len(shown)
    scores = [""] * len(shown)
    if shown.has_field("labels"):
        known = dict(enumerate(class_names, 1))
        labels = shown.get_field("labels").tolist()
        names = [legible(known.get(n, f"class {n}"), f"class {n}") for n in labels]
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
        else:  # Pasted already. Soft masks of bytes reach 255.
            for mask in masks:
                yield (mask > (127 if mask.max() > 1 else 0.5)).numpy(), 0, 0
    elif shown.has_field("masks"):
        for instance in shown.get_field("masks"):
            yield (instance.get_mask_tensor() > 0.5).cpu().numpy(), 0, 0


def _draw_mask(
    canvas: Picture, mask: NDArray[np.bool_], x0: int, y0: int, colour: Colour, line: int
) -> None:
    """Tint and outline a mask whose window starts at `x0`, `y0`. `line` is a box's line width."""
    if not mask.any():
        return
    window = canvas[y0 : y0 + mask.shape[0], x0 : x0 + mask.shape[1]]
    window[mask] = window[mask] * (1 - _MASK_OPACITY) + np.array(colour) * _MASK_OPACITY
    contours, _ = cv2.findContours(
        mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x0, y0)
    )
    pale = [(channel + 255) // 2 for channel in colour]
    cv2.drawContours(canvas, contours, -1, pale, max(line // 2, 1), cv2.LINE_AA)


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


class _Tags:
    """The rectangles of the captions drawn so far, in a grid that finds the near ones quickly."""

    def __init__(self, cell: int) -> None:
        self._cell = cell
        self._grid: dict[tuple[int, int], list[Rectangle]] = defaultdict(list)

    def add(self, tag: Rectangle) -> None:
        for cell in self._cells(tag):
            self._grid[cell].append(tag)

    def covered_by(self, tag: Rectangle) -> int:
        """The area of the earlier tags that a new `tag` would cover."""
        near = {other for cell in self._cells(tag) for other in self._grid[cell]}
        return sum(_shared_area(tag, other) for other in near)

    def _cells(self, tag: Rectangle) -> Iterator[tuple[int, int]]:
        """The column and row of each grid cell that the tag touches."""
        left, top, right, bottom = (side // self._cell for side in tag)
        return product(range(left, right + 1), range(top, bottom + 1))


def _draw_label(
    canvas: Picture, text: str, box: list[int], colour: Colour, font: FreeTypeFont, taken: _Tags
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
