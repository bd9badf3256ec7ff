"""Link the detections of successive frames into tracks, each with one id and one class.

The library `trackers` does the association, by ByteTrack, which sees boxes and no classes. This
module merges what a model reports twice, decides which tracks count, and votes on their classes.

A detection is confident if it passes the user's threshold. Only those start a track. Weaker ones
continue a track whose object is blurred or partly hidden.

Shapes: R candidates of one frame, P pairs of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pycocotools.mask
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.layers.rotated_overlap import paired_iou
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.boxlist_ops import boxlist_iou
from maskrcnn_benchmark.structures.fields import LABELS, MASK, ROTATED, SCORES
from maskrcnn_benchmark.utils.imports import import_extra

NO_TRACK = -1
"""The track id of a detection that is in no confirmed track."""
WEAKEST_SCORE = 0.1
"""The lowest score that continues a track, as in ByteTrack's paper."""

_MEMORY_SECONDS = 2.0
_MEMORY_FRAMES = 3.5
"""A lost track waits for its object for those seconds, or these frames if they last longer."""
_CONFIRMING_SECONDS = 0.1
_CONFIRMING_FRAMES = 3
"""A track counts once it was confident for those seconds, and in at least these frames."""
_LOW_RATE = 5
"""Below this many frames a second, an object may pass in two frames, so one fewer confirms it."""
_SURE_SCORE = 0.7
_UNSURE_SECONDS = 0.5
"""A track that has never reached that score must be confident for these seconds, and in twice the
frames. Noise hovers around the threshold, and passes it now and then. The library starts no track
at all below that score."""
_LIBRARY_RATE = 30
"""The library takes a track's memory as a number of frames at this rate."""
_MARGIN_PER_SECOND = 2.5
_WIDEST_MARGIN = 0.5
"""For matching, boxes are widened by a share of their sides that grows with the time between two
frames. A new track has no speed yet, and would lose an object that has moved by its own length."""
_LIKELY_DUPLICATE = 0.7
_CERTAIN_DUPLICATE = 0.9
"""From the first IoU on, two detections are one object. Up to the second, the weaker may still be
an object that passes behind the other, if it is confident and a track expects it there."""
_DISTINCT_MASKS = 0.3
"""Masks with a lower IoU are of two objects, however alike their boxes are."""


@dataclass(frozen=True)
class Candidates:
    """The detections of one frame that a `Tracker` chooses from."""

    found: BoxList
    """The detections, best first, at the size that the model saw."""
    size: tuple[int, int]
    """The frame's width and height."""
    is_confident: NDArray[np.bool_]  # [R]
    time: float | None
    """The seconds since the first frame, or None if the frames are evenly spaced."""


@dataclass
class Track:
    """What is known of one object so far. It has an `id` once it is confirmed."""

    id: int = NO_TRACK
    confident_frames: int = 0
    best_score: float = 0.0
    votes: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each label, the sum of the scores with which the object was given that label."""

    @property
    def label(self) -> int:
        """The label that leads the vote."""
        return max(self.votes, key=self.votes.__getitem__)


class Sighting(NamedTuple):
    """One object in one frame: its row among the frame's candidates, and its track."""

    row: int
    track: Track


def import_trackers() -> ModuleType:
    """Import the library, or raise an InputError that says how to install it."""
    return import_extra("trackers", "track")


class Tracker:
    """Follows the objects of one video, of which it is given `rate` frames for each second.

    Confirmed tracks take their ids from `ids`, which the trackers of several videos can share.
    """

    def __init__(self, rate: float, ids: Iterator[int]) -> None:
        trackers = import_trackers()
        memory = max(_MEMORY_SECONDS, _MEMORY_FRAMES / rate)
        # The library uses scores only to tell confident detections from weak ones. It gets 1 and 0
        # in their place, since each class may have a threshold of its own.
        self._library = trackers.ByteTrackTracker(
            lost_track_buffer=round(memory * _LIBRARY_RATE),
            frame_rate=rate,
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
            minimum_consecutive_frames=2,
            iou=trackers.BIoU(min(_MARGIN_PER_SECOND / rate, _WIDEST_MARGIN)),
        )
        self._confirming_frames = max(_CONFIRMING_FRAMES, round(_CONFIRMING_SECONDS * rate))
        if rate < _LOW_RATE:
            self._confirming_frames -= 1
        self._unsure_frames = max(2 * self._confirming_frames, round(_UNSURE_SECONDS * rate))
        self._ids = ids
        self._tracks: dict[object, Track] = {}
        """The track of each of the library's live tracklets."""

    def update(self, candidates: Candidates) -> list[Sighting]:
        """Take the next frame, and return its objects, best first.

        Later frames may still confirm their tracks, or change those tracks' labels.
        """
        is_confident = candidates.is_confident
        leaders, overlaps = _group_duplicates(candidates)
        is_leader = leaders == np.arange(len(leaders))
        may_be_behind = is_confident & ~is_leader & (overlaps < _CERTAIN_DUPLICATE)
        tracks = self._associate(candidates, is_leader | may_be_behind, is_leader & is_confident)

        labels = candidates.found.get_field(LABELS).tolist()
        scores = candidates.found.get_field(SCORES).tolist()
        ballots: dict[int, dict[int, float]] = defaultdict(dict)
        for row, leader in enumerate(leaders.tolist()):
            # Rows are best first, so an object votes for each label with its best score for it.
            ballots[row if row in tracks else leader].setdefault(labels[row], scores[row])

        sightings = [Sighting(row, tracks[row]) for row in sorted(tracks)]
        for row, track in sightings:
            for label, score in ballots[row].items():
                track.votes[label] += score
            track.confident_frames += bool(is_confident[row])
            track.best_score = max(track.best_score, scores[row])
            if track.id == NO_TRACK and self._is_confirmed(track):
                track.id = next(self._ids)
        return sightings

    def _is_confirmed(self, track: Track) -> bool:
        """Whether the track has been confident for long enough to count as an object."""
        is_sure = track.best_score >= _SURE_SCORE
        needed = self._confirming_frames if is_sure else self._unsure_frames
        return track.confident_frames >= needed

    def _associate(
        self, candidates: Candidates, is_offered: NDArray[np.bool_], may_start: NDArray[np.bool_]
    ) -> dict[int, Track]:
        """Give the offered rows to the library, and return the track of each that has one."""
        import supervision

        rows = np.flatnonzero(is_offered)
        found = candidates.found.copy_with_fields([]).convert("xyxy").resize(candidates.size)
        boxes = found.bbox.numpy().astype(np.float64)
        boxes[:, 2:] += found.pixels.extent
        offered = supervision.Detections(
            xyxy=boxes[rows], confidence=may_start[rows].astype(np.float32), data={"row": rows}
        )
        linked = self._library.update(offered, timestamp=candidates.time)

        tracklets = self._library.tracks
        newborn = [tracklet for tracklet in tracklets if tracklet not in self._tracks]
        self._tracks = {tracklet: self._tracks.get(tracklet) or Track() for tracklet in tracklets}
        by_number = {tracklet.tracker_id: self._tracks[tracklet] for tracklet in tracklets}
        tracks = {}
        for row, number in zip(linked.data.get("row", ()), linked.tracker_id, strict=True):
            if number >= 0:
                tracks[int(row)] = by_number[number]
        # The library numbers a tracklet only in its second frame. It starts one for each confident
        # row that is left over, in their order.
        left_over = [row for row in np.flatnonzero(may_start).tolist() if row not in tracks]
        for row, tracklet in zip(left_over, newborn, strict=True):
            tracks[row] = self._tracks[tracklet]
        return tracks


def _group_duplicates(candidates: Candidates) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return for each candidate the row [R] of the best one on its object, and their IoU [R].

    This is NMS across all classes, in which a confident detection beats any weak one.
    """
    count = len(candidates.found)
    ranks = np.arange(count) + count * ~candidates.is_confident
    pairs, ious = _overlapping_pairs(candidates.found, ranks)
    leaders = np.arange(count)
    overlaps = np.ones(count)
    for index in np.argsort(ranks[pairs[:, 0]], kind="stable"):
        better, worse = pairs[index]
        if leaders[better] == better and leaders[worse] == worse:
            leaders[worse] = better
            overlaps[worse] = ious[index]
    return leaders, overlaps


def _overlapping_pairs(
    found: BoxList, ranks: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.floating]]:
    """Return the pairs [P, 2] of rows that are likely duplicates, and their IoU [P].

    The row with the lower rank is first. The IoU is that of the rotated boxes, if there are any.
    """
    upright = boxlist_iou(found, found).numpy()
    pairs = np.argwhere((upright > 0) & (ranks[:, None] < ranks))
    ious = upright[pairs[:, 0], pairs[:, 1]]
    if found.has_field(ROTATED):
        corners = found.get_field(ROTATED).corners[torch.from_numpy(pairs)]
        ious = paired_iou(corners[:, 0], corners[:, 1]).numpy()
    is_duplicate = ious >= _LIKELY_DUPLICATE
    pairs = pairs[is_duplicate]
    ious = ious[is_duplicate]
    if not found.has_field(MASK) or not len(pairs):
        return pairs, ious
    is_distinct = _have_distinct_masks(found, pairs)
    return pairs[~is_distinct], ious[~is_distinct]


def _have_distinct_masks(found: BoxList, pairs: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether the masks of each pair [P] show two objects. An empty mask shows none."""
    width, height = map(round, found.size)
    encoded = to_detections(found, (width, height), masks=True).masks or []
    masks = [{"size": [height, width], "counts": counts} for counts in encoded]
    is_distinct = []
    for first, second in pairs:
        iou = pycocotools.mask.iou([masks[first]], [masks[second]], [False])[0, 0]
        areas = pycocotools.mask.area([masks[first], masks[second]])
        is_distinct.append(iou < _DISTINCT_MASKS and areas.all())
    return np.array(is_distinct, np.bool_)
