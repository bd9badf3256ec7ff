"""Paste the mask head's M x M probabilities into the image."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels
from maskrcnn_benchmark.structures.fields import EXACT, WIDENED


def pastes_exactly(boxes: BoxList) -> bool:
    """Whether these detections' masks span just their boxes.

    Otherwise the original's rule holds, which counts a box's last pixel in and rounds its corners.
    """
    if boxes.has_field(EXACT):
        return True
    return boxes.pixels is Pixels.CONTINUOUS and not boxes.has_field(WIDENED)


def paste_window(
    mask: Tensor, box: Tensor, image_size: Sequence[int], padding: int = 1
) -> tuple[Tensor, int, int]:
    """Stretch `mask` [M, M] over `box` (x1, y1, x2, y2) on an image of (width, height).

    Returns the float32 probabilities [h, w] of the window that lies inside the image, and the
    window's x0 and y0. The window of an inverted box, or of one outside the image, has no pixels.
    This is the original's rule.
    """
    side = mask.shape[-1]
    box = box.float()
    centre = (box[2:] + box[:2]) * 0.5
    half_sides = (box[2:] - box[:2]) * 0.5 * ((side + 2 * padding) / side)
    left, top, right, bottom = torch.cat([centre - half_sides, centre + half_sides]).long().tolist()
    width, height = max(right - left + 1, 0), max(bottom - top + 1, 0)

    x0, x1 = (min(max(x, 0), image_size[0]) for x in (left, left + width))
    y0, y1 = (min(max(y, 0), image_size[1]) for y in (top, top + height))
    if x0 == x1 or y0 == y1:
        return mask.new_zeros(0, 0, dtype=torch.float32), x0, y0
    padded = F.pad(mask.float(), [padding] * 4)
    stretched = F.interpolate(padded[None, None], (height, width), mode="bilinear")[0, 0]
    return stretched[y0 - top : y1 - top, x0 - left : x1 - left], x0, y0


def _exact_window(mask: Tensor, box: Tensor, image_size: Sequence[int]) -> tuple[Tensor, int, int]:
    """Stretch `mask` [M, M] over exactly its `box`, and return what `paste_window` does.

    The mask is sampled at the centres of pixels, with zeros around its grid.
    """
    side = mask.shape[-1]
    corners = box.nan_to_num().tolist()
    starts = []
    weights = []
    for low, high, size in zip(corners[:2], corners[2:], image_size, strict=True):
        cell = max(high - low, 1e-6) / side
        first, end = (
            min(max(math.floor(x), 0), size) for x in (low - cell / 2, high + cell / 2 + 1)
        )
        places = (torch.arange(first, max(end, first), device=mask.device) + 0.5 - low) / cell - 0.5
        gaps = places[:, None] - torch.arange(side, device=mask.device)
        weights.append((1 - gaps.abs()).clamp(min=0))
        starts.append(first)
    with torch.autocast(mask.device.type, enabled=False):
        return weights[1] @ mask.float() @ weights[0].T, starts[0], starts[1]


def mask_windows(
    masks: Tensor, boxes: BoxList, padding: int = 1
) -> Iterator[tuple[Tensor, int, int]]:
    """Stretch each of the `masks` [N, M, M] over its box, by the rule of its detections.

    Yields the probabilities [h, w] in a window of the image, and that window's x0 and y0.
    """
    paste = _exact_window if pastes_exactly(boxes) else partial(paste_window, padding=padding)
    for mask, box in zip(masks, boxes.convert("xyxy").bbox.cpu(), strict=True):
        yield paste(mask, box, boxes.size)


def pasted_probabilities(mask: Tensor) -> Tensor:
    """One mask that spans its image, in float32 from 0 to 1. Soft masks of bytes reach 255."""
    is_soft = mask.dtype == torch.uint8 and bool(mask.max() > 1)
    return mask.float() / 255 if is_soft else mask.float()


class Masker:
    """Turn masks [N, 1, M, M] into masks [N, 1, H, W] of their boxes' image.

    They are boolean, true above `threshold`. A negative threshold gives soft masks instead:
    uint8, with 255 for a probability of 1.
    """

    def __init__(self, threshold: float = 0.5, padding: int = 1) -> None:
        self.threshold = threshold
        self.padding = padding

    def forward_single_image(self, masks: Tensor, boxes: BoxList) -> Tensor:
        """Paste one image's `masks` [N, 1, M, M] into its `boxes`, which gives [N, 1, H, W]."""
        if len(masks) != len(boxes):
            raise ValueError(f"There are {len(masks)} masks for {len(boxes)} boxes.")
        width, height = boxes.size
        soft = self.threshold < 0
        pasted = masks.new_zeros(
            len(masks), 1, height, width, dtype=torch.uint8 if soft else torch.bool
        )
        for row, (window, x0, y0) in enumerate(mask_windows(masks[:, 0], boxes, self.padding)):
            pasted[row, 0, y0 : y0 + window.shape[0], x0 : x0 + window.shape[1]] = (
                (window * 255).round() if soft else window > self.threshold
            )
        return pasted

    def __call__(
        self, masks: Sequence[Tensor] | Tensor, boxes: Sequence[BoxList] | BoxList
    ) -> list[Tensor]:
        """Paste for several images: both arguments hold one entry an image."""
        images = [boxes] if isinstance(boxes, BoxList) else boxes
        if len(masks) != len(images):
            raise ValueError(f"There are masks for {len(masks)} images, boxes for {len(images)}.")
        return [self.forward_single_image(masks[row], image) for row, image in enumerate(images)]
