"""Predicted masks to COCO's compressed run lengths, without pasting them into whole images."""

import numpy as np
import pycocotools.mask
import torch
import torch.nn.functional as F
from torch import Tensor

from maskrcnn_benchmark.layers.native import Field, Kernel, launch


def _native(
    masks: Tensor, windows: Tensor, spans: Tensor, width: int, height: int, threshold: float
) -> list[str]:
    """Each mask's compressed counts, by the native kernel. The arguments are those of `_twin`."""
    lengths = torch.empty(len(masks), dtype=torch.long)
    widest = int((windows[:, 2] - windows[:, 0]).max().clamp(0, width)) + 1
    capacity = 16 * widest  # enough for all but very ragged masks, which get a second pass
    while True:
        text = torch.empty(len(masks), capacity, dtype=torch.uint8)
        sizes = [len(masks), masks.shape[-1], width, height, capacity]
        fields: list[Field] = [masks, windows, spans, text, lengths, *sizes, threshold]
        launch("mask_encoding", "encode_masks", fields)
        if lengths.max() <= capacity:
            rows = zip(text.numpy(), lengths.tolist(), strict=True)
            return [row[:length].tobytes().decode() for row, length in rows]
        capacity = int(lengths.max())


def bilinear_weights(places: Tensor, side: int) -> Tensor:
    """The weights [P, side] of a row of cells at `places` [P], where the row is 0 to `side`."""
    gaps = (places - 0.5).clamp(0, side - 1)[:, None] - torch.arange(side, device=places.device)
    return (1 - gaps.abs()).clamp(min=0)


def _pixel_weights(pixels: range, start: Tensor, end: Tensor, side: int) -> Tensor:
    """Bilinear weights [pixels, side] of the cells of a grid that reaches from `start` to `end`."""
    centres = torch.arange(pixels.start, pixels.stop) + 0.5
    return bilinear_weights((side / (end - start) * (centres - start)).nan_to_num(), side)


def _twin(
    masks: Tensor, windows: Tensor, spans: Tensor, width: int, height: int, threshold: float
) -> list[str]:
    """Each mask's compressed counts in an image of `width` x `height`, in plain PyTorch.

    A mask is drawn within its row of `windows` [R, 4], which are inclusive pixel corners. `spans`
    [R, 4] say where its grid starts and ends, measured from the window's first corner.
    """
    counts = []
    for mask, (x1, y1, x2, y2), span in zip(masks, windows.tolist(), spans, strict=True):
        left = max(x1, 0)
        top = max(y1, 0)
        right = min(x2 + 1, width)
        bottom = min(y2 + 1, height)
        edges = np.zeros(0, np.int64)
        if left < right and top < bottom:
            across = _pixel_weights(range(left - x1, right - x1), span[0], span[2], len(mask))
            down = _pixel_weights(range(top - y1, bottom - y1), span[1], span[3], len(mask))
            visible = down @ mask @ across.T
            columns = np.zeros((right - left, height), np.bool_)
            columns[:, top:bottom] = (visible > threshold).numpy().T
            changes = np.diff(columns.ravel(), prepend=False, append=False)
            edges = left * height + np.flatnonzero(changes)
        lengths = np.diff(edges[edges < width * height], prepend=0, append=width * height)
        runs = {"size": [height, width], "counts": lengths.tolist()}
        counts.append(pycocotools.mask.frPyObjects(runs, height, width)["counts"].decode())
    return counts


KERNEL = Kernel("mask_encoding", _native, _twin)


def encode_masks(
    probabilities: Tensor,
    boxes: Tensor,
    width: int,
    height: int,
    threshold: float = 0.5,
    is_exact: bool = False,
) -> list[str]:
    """COCO's compressed counts of masks [R, M, M], pasted into `boxes` [R, 4] as by `Masker`.

    With `is_exact`, a mask spans just its box. Otherwise it spans whole pixels, as in the original.
    """
    if len(probabilities) == 0:
        return []
    side = probabilities.shape[-1]
    if probabilities.shape != (len(boxes), side, side):
        raise ValueError(f"expected {len(boxes)} square masks, got {list(probabilities.shape)}")
    masks = F.pad(probabilities.detach().cpu().float(), (1, 1, 1, 1)).contiguous()
    boxes = boxes.detach().cpu().float().nan_to_num().clamp(-1e6, 1e6)
    centre = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    half = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((side + 2) / side)
    corners = torch.cat([centre - half, centre + half], dim=1)
    windows = (corners.floor() if is_exact else corners).long()
    if not is_exact:
        corners = (windows + torch.tensor([0, 0, 1, 1])).float()
    spans = corners - windows[:, :2].repeat(1, 2)
    return KERNEL(masks, windows, spans, int(width), int(height), float(threshold))
