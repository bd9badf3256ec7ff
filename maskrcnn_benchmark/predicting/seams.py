"""Join what overlapping tiles found into one image's detections.

A seam is a tile's edge that lies inside the image. A detection near a seam is left to the tile that
sees more around it. One that a seam cuts is a piece. It yields to a whole detection, or else is
joined with the object's other pieces.

Detections with rotated boxes are compared by those.

Shapes: N detections, T tiles, M the side of a mask, P pairs of detections.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.data.loading.views import View
from maskrcnn_benchmark.layers.rotated_overlap import bounds_meet, polygon_areas, polygon_overlaps
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import pasted_probabilities
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import (
    CUT,
    ROTATED,
    SUPPRESSED,
    MaskEncoding,
    cut_score_of,
    mask_encoding,
)
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes

Boxes = NDArray[np.float64]
"""[N, 4] x1, y1, x2, y2 in the image's pixels."""

_CUT_DISTANCE = 4
"""A box that ends within this many of the network's pixels of a seam was cut by it."""
_NEAR_SHARE = 1 / 12
"""The share of the overlap within which a detection is near a seam."""
_SAME_OBJECT_IOU = 0.5
"""The IoU, over what both tiles show, from which a piece is of the same object."""
_PIECE_WEIGHT = 0.5
"""The factor on a piece's score when it competes with whole detections."""
_LEAST_SCORE_RATIO = 0.25
"""Two pieces are joined only if the lower score is at least this share of the higher."""
_LEAST_GROWTH = 0.02
"""A piece shapes a joint rotated box only if it extends the object by this share of its size."""
_MASK_SIDE = 56
_EVERYWHERE = np.array([-np.inf, -np.inf, np.inf, np.inf])
"""The frame that clips nothing."""


@dataclass(frozen=True)
class Tile:
    """The detections in one window, with all coordinates in the whole image's pixels."""

    view: View
    boxlist_type: type[BoxList]
    boxes: Boxes
    fields: dict[str, Tensor]
    cut_score: float = 0.0
    """The value of the detections' field CUT, if they had it."""

    @staticmethod
    def of(view: View, found: BoxList) -> "Tile":
        """Move a view's detections into the image's pixels, and drop those in the padding.

        `found` is on the CPU. Its size is the view's, unless the window was padded.
        """
        ratios = np.divide(view.window[2:], view.size)
        start = np.array(view.window[:2])
        found = found.convert("xyxy")
        found.bbox = found.bbox.minimum(torch.tensor(view.size * 2) - found.pixels.extent)
        fields = {name: v for name, v in found.extra_fields.items() if isinstance(v, Tensor)}
        fields.pop("mask_logits", None)  # They span the window, and `mask` says the same.
        fields.pop(CUT, None)
        fields.pop(SUPPRESSED, None)
        if "mask" in fields:
            fields["mask"] = _box_masks(fields["mask"], found).half()
        if found.has_field("keypoints"):
            points = found.get_field("keypoints")
            places = points.keypoints[..., :2] * torch.tensor(ratios) + torch.tensor(start)
            logits = points.extra_fields.get("logits", torch.zeros(places.shape[:2]))
            fields["keypoints"] = torch.cat([places.float(), logits[..., None].float()], 2)
        if found.has_field(ROTATED):
            corners = found.get_field(ROTATED).corners
            fields[ROTATED] = corners * torch.tensor(ratios) + torch.tensor(start)
        boxes = found.bbox.double().numpy() * np.tile(ratios, 2) + np.tile(start, 2)
        has_area = (boxes[:, 2:] + found.pixels.extent * ratios / 2 > boxes[:, :2]).all(1)
        is_shown = (found.bbox[:, :2] < torch.tensor(view.size) - 1).all(1).numpy()
        tile = Tile(view, type(found), boxes, fields, cut_score_of(found))
        return tile[has_area & is_shown]

    def __getitem__(self, kept: NDArray[np.bool_]) -> "Tile":
        """The tile with only the selected detections."""
        fields = {name: values[torch.from_numpy(kept)] for name, values in self.fields.items()}
        return Tile(self.view, self.boxlist_type, self.boxes[kept], fields, self.cut_score)

    @property
    def scores(self) -> NDArray[np.float32]:
        """The detections' scores, or the objectness of proposals."""
        return self.fields["scores" if "scores" in self.fields else "objectness"].float().numpy()

    @property
    def labels(self) -> NDArray[np.int64]:
        """The detections' labels. Proposals all have label 1."""
        return self.fields.get("labels", torch.ones(len(self.boxes), dtype=torch.long)).numpy()

    @property
    def scale(self) -> float:
        """The network's pixels for each of the image's."""
        return self.view.size[0] / self.view.window[2]


def _box_masks(masks: Tensor, found: BoxList) -> Tensor:
    """Return masks [N, 1, M, M] that span their boxes, also from ones pasted into the window."""
    if mask_encoding(found) is MaskEncoding.BOX_PROBABILITIES:
        return masks
    frame = found.bbox.new_tensor([0, 0, *found.size]).expand_as(found.bbox)
    probabilities = torch.empty(masks.shape)
    for row, mask in enumerate(masks):
        probabilities[row] = pasted_probabilities(mask)
    return _resampled(probabilities, frame, found.bbox, _MASK_SIDE)


def _resampled(masks: Tensor, old: Tensor, new: Tensor, side: int) -> Tensor:
    """Resample masks [N, 1, h, w] that span the boxes `old` [N, 4], to span the boxes `new`."""
    if not len(masks):
        return masks.new_zeros(0, 1, side, side)
    sides = (old[:, 2:] - old[:, :2]).clamp(min=1e-3)
    shifts = (new[:, :2] + new[:, 2:] - old[:, :2] - old[:, 2:]) / sides
    affine = torch.cat([((new[:, 2:] - new[:, :2]) / sides).diag_embed(), shifts[..., None]], 2)
    grid = F.affine_grid(affine.float(), [len(masks), 1, side, side], align_corners=False)
    return F.grid_sample(masks, grid, align_corners=False)


def _frames(tiles: Sequence[Tile]) -> Boxes:
    """Return each tile's window [T, 4], with the sides on the image's border moved to infinity."""
    frames = np.array([tile.view.window for tile in tiles], np.float64)
    frames[:, 2:] += frames[:, :2]
    frames[:, :2][frames[:, :2] <= 0] = -np.inf
    frames[:, 2:][frames[:, 2:] >= tiles[0].view.source] = np.inf
    return frames


def _clearances(boxes: Boxes, frames: Boxes) -> NDArray[np.float64]:
    """Return each box's distance [N, T] to each frame's nearest seam, negative if it crosses it."""
    return ((boxes[:, None] - frames) * (1, 1, -1, -1)).min(2)


def _overlapping(frames: Boxes, frame: Boxes) -> NDArray[np.bool_]:
    """Mark the `frames` [T, 4] that overlap one `frame` [4]."""
    return np.all((frames[:, :2] < frame[2:]) & (frames[:, 2:] > frame[:2]), axis=1)


def drop_near_seams(tiles: Sequence[Tile], overlap: float) -> list[Tile]:
    """Drop each detection near a seam that another tile of this level sees well clear of its own.

    `overlap` is that of neighbouring tiles, in the network's pixels.
    """
    frames = _frames(tiles)
    kept = []
    for tile, frame in zip(tiles, frames, strict=True):
        near = max(_NEAR_SHARE * overlap, _CUT_DISTANCE) / tile.scale
        clearance = _clearances(tile.boxes, frame[None])[:, 0]
        best_clearance = _clearances(tile.boxes, frames[_overlapping(frames, frame)]).max(1)
        kept.append(tile[(clearance >= near) | (best_clearance < 2 * near)])
    return kept


def merge_tiles(tiles: Sequence[Tile], nms_threshold: float) -> BoxList:
    """Merge an image's tiles, of any levels, into its detections, with each object once."""
    frames = _frames(tiles)
    cut_by_tile = [
        _clearances(tile.boxes, frame[None])[:, 0] < _CUT_DISTANCE / tile.scale
        for tile, frame in zip(tiles, frames)
    ]
    is_cut = np.concatenate(cut_by_tile)
    boxes = np.vstack([tile.boxes for tile in tiles])
    scores = np.concatenate([tile.scores for tile in tiles])
    fields = {name: torch.cat([tile.fields[name] for tile in tiles]) for name in tiles[0].fields}

    iou_threshold = nms_threshold if nms_threshold > 0 else _SAME_OBJECT_IOU
    pairs = _duplicate_pairs(tiles, frames, cut_by_tile, iou_threshold)
    strengths = scores * np.where(is_cut, _PIECE_WEIGHT, 1)
    leaders, pieces = _group_duplicates(pairs, strengths, is_cut)
    for leader, rows in pieces.items():
        _join_pieces(leader, rows, boxes, fields)

    kept = np.flatnonzero(leaders == np.arange(len(boxes)))
    size = tiles[0].view.source
    found = tiles[0].boxlist_type(torch.from_numpy(boxes[kept]), size)
    found = found.clip_to_image(remove_empty=False)
    for name in list(fields):
        values = fields.pop(name)[kept]
        if name == "keypoints":
            found.add_field(name, predicted_keypoints(values[..., :2], values[..., 2], size))
        elif name == ROTATED:
            found.add_field(name, RotatedBoxes(values.float(), size))
        else:
            found.add_field(name, values)
    if cut_score := max(tile.cut_score for tile in tiles):
        found.add_field(CUT, torch.full((len(found),), cut_score))
    return found


def _group_duplicates(
    pairs: Iterable[tuple[int, int]], strengths: NDArray[np.floating], is_cut: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], dict[int, list[int]]]:
    """Give each detection a leader: a stronger detection of the same object, or else itself.

    Returns each row's leader [N], and for each leader that is a piece the rows to join into it.
    """
    leaders = np.arange(len(strengths))
    pieces: dict[int, list[int]] = {}
    # The stronger of a pair comes first. Of two equals, that is the earlier row.
    ordered = [(a, b) if (strengths[a], b) > (strengths[b], a) else (b, a) for a, b in pairs]
    for strong, weak in sorted(ordered, key=lambda pair: -strengths[pair[0]]):
        leader, follower = int(leaders[strong]), int(leaders[weak])
        if leader == follower or not (leader == strong or is_cut[strong]):
            continue
        if is_cut[strong] and is_cut[weak] and is_cut[leader] and is_cut[follower]:
            leader, follower = sorted((leader, follower), key=lambda row: (-strengths[row], row))
            joining = pieces.pop(follower, [follower])
            pieces.setdefault(leader, [leader]).extend(joining)
            leaders[joining] = leader
        elif follower == weak and (leader == strong or is_cut[weak]):
            leaders[pieces.pop(weak, [weak])] = leader
    return leaders, pieces


def _duplicate_pairs(
    tiles: Sequence[Tile], frames: Boxes, cut: Sequence[NDArray[np.bool_]], nms_threshold: float
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of detections in two tiles that are of one object, as rows among all tiles'.

    `cut` marks each tile's pieces. A piece pairs with only its best match among another's pieces.
    """
    starts = np.cumsum([0, *map(len, cut)])
    has_any = np.diff(starts) > 0
    labels = [tile.labels for tile in tiles]
    scores = [tile.scores for tile in tiles]
    iou = _upright_iou
    piece_threshold = _SAME_OBJECT_IOU
    if ROTATED in tiles[0].fields:
        iou = _rotated_iou
        piece_threshold = min(piece_threshold, nms_threshold)
    for a in np.flatnonzero(has_any).tolist():
        for b in np.flatnonzero(_overlapping(frames[:a], frames[a]) & has_any[:a]).tolist():
            # A box is compared with a piece only as far as that piece's tile shows it.
            shown_by_a = np.where(cut[a][:, None], frames[a], _EVERYWHERE)
            shown_by_b = np.where(cut[b][:, None], frames[b], _EVERYWHERE)
            overlaps = iou(tiles[a], tiles[b], shown_by_a, shown_by_b)
            overlaps *= labels[a][:, None] == labels[b]
            piece_counts = cut[a][:, None].astype(int) + cut[b]
            same = overlaps > np.where(piece_counts, piece_threshold, nms_threshold)
            joins = same & (piece_counts == 2)
            if joins.any():
                higher = np.maximum.outer(scores[a], scores[b]).clip(1e-9)
                score_ratios = np.minimum.outer(scores[a], scores[b]) / higher
                fit = overlaps * score_ratios * (joins & (score_ratios >= _LEAST_SCORE_RATIO))
                is_best = (fit == fit.max(0)) & (fit == fit.max(1, keepdims=True)) & (fit > 0)
                same &= ~joins | is_best
            rows, columns = np.nonzero(same)
            yield from zip((rows + starts[a]).tolist(), (columns + starts[b]).tolist())


def _upright_iou(a: Tile, b: Tile, shown_by_a: Boxes, shown_by_b: Boxes) -> NDArray[np.float64]:
    """Return the IoU of each box of `a` with each of `b`, each clipped to the other's frame."""
    first = _clipped(a.boxes[:, None], shown_by_b[None])
    second = _clipped(b.boxes[None], shown_by_a[:, None])
    return _iou(first, second)


def _rotated_iou(a: Tile, b: Tile, shown_by_a: Boxes, shown_by_b: Boxes) -> NDArray[np.float64]:
    """Return the IoU of each rotated box of `a` with each of `b`, within the frames of both.

    Unlike an upright box, a rotated one may reach beyond its own tile.
    """
    first, second = a.fields[ROTATED], b.fields[ROTATED]
    rows, columns = np.nonzero(bounds_meet(first, second).numpy())
    frames = _clipped(shown_by_a[rows], shown_by_b[columns])
    first = _clipped_polygons(first.numpy()[rows], frames)
    second = _clipped_polygons(second.numpy()[columns], frames)
    overlaps = np.zeros((len(a.boxes), len(b.boxes)))
    partners = torch.arange(len(rows))[:, None].expand(-1, 2)
    overlaps[rows, columns] = polygon_overlaps(partners, first, second).numpy()
    return overlaps


def _clipped(boxes: Boxes, frames: Boxes) -> Boxes:
    return boxes.clip(np.tile(frames[..., :2], 2), np.tile(frames[..., 2:], 2))


def _clipped_polygons(corners: NDArray[np.float64], frames: Boxes) -> Tensor:
    """Return the part [P, 20, 2] of each rotated box [P, 4, 2] that lies in its frame [P, 4].

    Each edge gets a vertex where it crosses a side of the frame. The vertices outside then move
    onto the frame's border, where they enclose nothing.
    """
    edges = np.roll(corners, -1, axis=1) - corners
    steps = np.tile(np.where(edges == 0, 1, edges), 2)
    crossings = ((frames[:, None] - np.tile(corners, 2)) / steps).clip(0, 1)
    shares = np.pad(np.sort(crossings), ((0, 0), (0, 0), (1, 0)))
    points = corners[:, :, None] + shares[..., None] * edges[:, :, None]
    clipped = points.reshape(-1, 20, 2).clip(frames[:, None, :2], frames[:, None, 2:])
    return torch.from_numpy(clipped)


def _iou(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """Return the IoU of two arrays of boxes [..., 4] that broadcast against each other."""

    def area(start: Boxes, end: Boxes) -> NDArray[np.float64]:
        """The area of the boxes with these corners, or 0 where they are inverted."""
        return (end - start).clip(0).prod(-1)

    shared_start = np.maximum(first[..., :2], second[..., :2])
    shared_end = np.minimum(first[..., 2:], second[..., 2:])
    shared = area(shared_start, shared_end)
    first_area = area(first[..., :2], first[..., 2:])
    second_area = area(second[..., :2], second[..., 2:])
    return shared / (first_area + second_area - shared).clip(1e-9)


def _join_pieces(leader: int, rows: list[int], boxes: Boxes, fields: dict[str, Tensor]) -> None:
    """Give row `leader`, in place, the joint shapes and the best keypoints of all `rows`."""
    parts = torch.from_numpy(boxes[rows])
    whole = torch.cat([parts[:, :2].amin(0), parts[:, 2:].amax(0)])
    boxes[leader] = whole.numpy()
    if "mask" in fields:
        masks = fields["mask"]
        placed = _resampled(masks[rows].float(), parts, whole.expand_as(parts), masks.shape[-1])
        masks[leader] = placed.amax(0)
    if ROTATED in fields:
        fields[ROTATED][leader] = _joint_corners(fields[ROTATED][rows], parts)
    if "keypoints" in fields:
        points = fields["keypoints"]
        best = points[rows][..., 2].argmax(0)
        points[leader] = points[rows][best, torch.arange(len(best))]


def _joint_corners(corners: Tensor, boxes: Tensor) -> Tensor:
    """Return the smallest rotated box [4, 2] around pieces with these `corners` and `boxes`.

    A small piece says little of its object's angle, so one that larger pieces cover is left out.
    """
    outwards = boxes * torch.tensor([-1, -1, 1, 1])
    reach = outwards.amax(0)
    slack = _LEAST_GROWTH * (reach[:2] + reach[2:]).max()
    used: list[int] = []
    for row in polygon_areas(corners).argsort(descending=True).tolist():
        if not used or (outwards[row] > outwards[used].amax(0) + slack).any():
            used.append(row)
    points = corners[used].reshape(-1, 2).float().numpy()
    return torch.from_numpy(cv2.boxPoints(cv2.minAreaRect(points)))
