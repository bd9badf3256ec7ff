"""Join what overlapping tiles found into one image's detections.

A detection near a seam is left to the tile that sees more around it. One that a seam cuts yields to
a whole one, or else is joined with its other pieces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.data.loading.views import View
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import CUT, MaskEncoding, cut_score_of, mask_encoding
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints

Boxes = NDArray[np.float64]
"""[N, 4] x1, y1, x2, y2 in the image's pixels."""

_CUT = 4
"""A box that ends within this many of the network's pixels of a seam was cut by it."""
_NEAR = 1 / 12
"""The share of the overlap within which a detection is near a seam."""
_SAME = 0.5
"""The IoU, over what both tiles show, from which a piece is of the same object."""
_PIECE_WEIGHT, _LIKE_SCORES = 0.5, 0.25
_MASK_SIDE = 56


@dataclass(frozen=True)
class Tile:
    """What one window found, with boxes and keypoints in the image's pixels."""

    view: View
    kind: type[BoxList]
    boxes: Boxes
    fields: dict[str, Tensor]
    cut_score: float = 0.0
    """The value of the detections' field CUT, if they had it."""

    @staticmethod
    def of(view: View, found: BoxList) -> "Tile":
        """`found` is on the CPU. Its size is the view's, unless the window was padded."""
        ratios, start = np.divide(view.window[2:], view.size), np.array(view.window[:2])
        found = found.convert("xyxy")
        found.bbox = found.bbox.minimum(torch.tensor(view.size * 2) - found.pixels.extent)
        fields = {name: v for name, v in found.extra_fields.items() if isinstance(v, Tensor)}
        fields.pop("mask_logits", None)  # They span the window, and `mask` says the same.
        fields.pop(CUT, None)
        if "mask" in fields:
            fields["mask"] = _in_boxes(fields["mask"], found).half()
        if found.has_field("keypoints"):
            points = found.get_field("keypoints")
            places = points.keypoints[..., :2] * torch.tensor(ratios) + torch.tensor(start)
            logits = points.extra_fields.get("logits", torch.zeros(places.shape[:2]))
            fields["keypoints"] = torch.cat([places.float(), logits[..., None].float()], 2)
        boxes = found.bbox.double().numpy() * np.tile(ratios, 2) + np.tile(start, 2)
        has_area = (boxes[:, 2:] + found.pixels.extent * ratios / 2 > boxes[:, :2]).all(1)
        is_shown = (found.bbox[:, :2] < torch.tensor(view.size) - 1).all(1).numpy()
        return Tile(view, type(found), boxes, fields, cut_score_of(found))[has_area & is_shown]

    def __getitem__(self, kept: NDArray[np.bool_]) -> "Tile":
        fields = {name: values[torch.from_numpy(kept)] for name, values in self.fields.items()}
        return Tile(self.view, self.kind, self.boxes[kept], fields, self.cut_score)

    @property
    def scores(self) -> NDArray[np.float32]:
        return self.fields["scores" if "scores" in self.fields else "objectness"].float().numpy()

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.fields.get("labels", torch.ones(len(self.boxes), dtype=torch.long)).numpy()

    @property
    def scale(self) -> float:
        return self.view.size[0] / self.view.window[2]


def _in_boxes(masks: Tensor, found: BoxList) -> Tensor:
    """[N, 1, M, M], also from masks that are pasted into the window."""
    if mask_encoding(found) is MaskEncoding.BOX_PROBABILITIES:
        return masks
    frame = found.bbox.new_tensor([0, 0, *found.size]).expand_as(found.bbox)
    return _resampled(masks.float(), frame, found.bbox, _MASK_SIDE)


def _resampled(masks: Tensor, old: Tensor, new: Tensor, side: int) -> Tensor:
    """Masks [N, 1, h, w] that span the boxes `old` [N, 4], as they lie within the boxes `new`."""
    if not len(masks):
        return masks.new_zeros(0, 1, side, side)
    sides = (old[:, 2:] - old[:, :2]).clamp(min=1e-3)
    shifts = (new[:, :2] + new[:, 2:] - old[:, :2] - old[:, 2:]) / sides
    affine = torch.cat([((new[:, 2:] - new[:, :2]) / sides).diag_embed(), shifts[..., None]], 2)
    grid = F.affine_grid(affine.float(), [len(masks), 1, side, side], align_corners=False)
    return F.grid_sample(masks, grid, align_corners=False)


def _frames(tiles: Sequence[Tile]) -> Boxes:
    """Each tile's window, without an end where it meets the image's own border."""
    frames = np.array([tile.view.window for tile in tiles], np.float64)
    frames[:, 2:] += frames[:, :2]
    frames[:, :2][frames[:, :2] <= 0] = -np.inf
    frames[:, 2:][frames[:, 2:] >= tiles[0].view.source] = np.inf
    return frames


def _clearances(boxes: Boxes, frames: Boxes) -> NDArray[np.float64]:
    """[N, T]: how far each box is from each frame's nearest seam; negative if it crosses one."""
    return ((boxes[:, None] - frames) * (1, 1, -1, -1)).min(2)


def _meeting(frames: Boxes, frame: Boxes) -> NDArray[np.bool_]:
    return np.all((frames[:, :2] < frame[2:]) & (frames[:, 2:] > frame[:2]), axis=1)


def owned(tiles: Sequence[Tile], overlap: float) -> list[Tile]:
    """The tiles of one level, without what another of them sees further from its seams."""
    frames, kept = _frames(tiles), []
    for tile, frame in zip(tiles, frames, strict=True):
        near = max(_NEAR * overlap, _CUT) / tile.scale
        best = _clearances(tile.boxes, frames[_meeting(frames, frame)]).max(1)
        kept.append(tile[(_clearances(tile.boxes, frame[None])[:, 0] >= near) | (best < 2 * near)])
    return kept


def merged(tiles: Sequence[Tile], nms_threshold: float) -> BoxList:
    """One image's detections from its tiles, of any levels."""
    frames = _frames(tiles)
    cut = [_clearances(t.boxes, f[None])[:, 0] < _CUT / t.scale for t, f in zip(tiles, frames)]
    boxes, is_cut = np.vstack([tile.boxes for tile in tiles]), np.concatenate(cut)
    ranks = np.concatenate([tile.scores for tile in tiles]) * np.where(is_cut, _PIECE_WEIGHT, 1)
    fields = {name: torch.cat([tile.fields[name] for tile in tiles]) for name in tiles[0].fields}
    pairs = _same_objects(tiles, frames, cut, nms_threshold if nms_threshold > 0 else _SAME)

    # Every detection follows a stronger one of the same object, or leads.
    leaders, pieces = np.arange(len(boxes)), dict[int, list[int]]()
    ordered = [(a, b) if (ranks[a], b) > (ranks[b], a) else (b, a) for a, b in pairs]
    for strong, weak in sorted(ordered, key=lambda pair: -ranks[pair[0]]):
        leader, follower = int(leaders[strong]), int(leaders[weak])
        if leader == follower or not (leader == strong or is_cut[strong]):
            continue
        if is_cut[strong] and is_cut[weak] and is_cut[leader] and is_cut[follower]:
            leader, follower = sorted((leader, follower), key=lambda row: (-ranks[row], row))
            joining = pieces.pop(follower, [follower])
            pieces.setdefault(leader, [leader]).extend(joining)
            leaders[joining] = leader
        elif follower == weak and (leader == strong or is_cut[weak]):
            leaders[pieces.pop(weak, [weak])] = leader
    for leader, rows in pieces.items():
        _join(leader, rows, boxes, fields)

    kept, size = np.flatnonzero(leaders == np.arange(len(boxes))), tiles[0].view.source
    found = tiles[0].kind(torch.from_numpy(boxes[kept]), size).clip_to_image(remove_empty=False)
    for name in list(fields):
        values: Any = fields.pop(name)[kept]
        if name == "keypoints":
            values = predicted_keypoints(values[..., :2], values[..., 2], size)
        found.add_field(name, values)
    if cut_score := max(tile.cut_score for tile in tiles):
        found.add_field(CUT, torch.full((len(found),), cut_score))
    return found


def _same_objects(
    tiles: Sequence[Tile], frames: Boxes, cut: Sequence[NDArray[np.bool_]], nms_threshold: float
) -> Iterator[tuple[int, int]]:
    """Pairs of detections of two tiles, by their rows among those of all tiles."""
    starts = np.cumsum([0, *map(len, cut)])
    has_any = np.diff(starts) > 0
    labels, scores = [tile.labels for tile in tiles], [tile.scores for tile in tiles]
    for a in np.flatnonzero(has_any).tolist():
        for b in np.flatnonzero(_meeting(frames[:a], frames[a]) & has_any[:a]).tolist():
            # A box is compared with a piece only as far as that piece's tile shows it.
            first, second = tiles[a].boxes[:, None], tiles[b].boxes[None]
            first = np.where(cut[b][None, :, None], _within(first, frames[b]), first)
            second = np.where(cut[a][:, None, None], _within(second, frames[a]), second)
            overlaps = _iou(first, second) * (labels[a][:, None] == labels[b])
            pieces = cut[a][:, None].astype(int) + cut[b]
            same = overlaps > np.where(pieces, _SAME, nms_threshold)
            if (joins := same & (pieces == 2)).any():
                high = np.maximum.outer(scores[a], scores[b]).clip(1e-9)
                likeness = np.minimum.outer(scores[a], scores[b]) / high
                fit = overlaps * likeness * (joins & (likeness >= _LIKE_SCORES))
                is_best = (fit == fit.max(0)) & (fit == fit.max(1, keepdims=True)) & (fit > 0)
                same &= ~joins | is_best
            rows, columns = np.nonzero(same)
            yield from zip((rows + starts[a]).tolist(), (columns + starts[b]).tolist())


def _within(boxes: Boxes, frame: Boxes) -> Boxes:
    return boxes.clip(np.tile(frame[:2], 2), np.tile(frame[2:], 2))


def _iou(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    def area(start: Boxes, end: Boxes) -> NDArray[np.float64]:
        return (end - start).clip(0).prod(-1)

    starts, ends = (first[..., :2], second[..., :2]), (first[..., 2:], second[..., 2:])
    shared = area(np.maximum(*starts), np.minimum(*ends))
    one, other = map(area, starts, ends)
    return shared / (one + other - shared).clip(1e-9)


def _join(leader: int, rows: list[int], boxes: Boxes, fields: dict[str, Tensor]) -> None:
    """The strongest piece gets the box, the mask and the best keypoints of all `rows`."""
    parts = torch.from_numpy(boxes[rows])
    whole = torch.cat([parts[:, :2].amin(0), parts[:, 2:].amax(0)])
    boxes[leader] = whole.numpy()
    if (masks := fields.get("mask")) is not None:
        placed = _resampled(masks[rows].float(), parts, whole.expand_as(parts), masks.shape[-1])
        masks[leader] = placed.amax(0)
    if (points := fields.get("keypoints")) is not None:
        best = points[rows][..., 2].argmax(0)
        points[leader] = points[rows][best, torch.arange(len(best))]
