"""Turn the predictions for a video's frames into tracked ones.

An object's class, and whether it counts at all, are known only when its track has ended. So a file
is read twice. The first reading detects and links. The second, which needs no model, pairs each
frame with its final result.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO

import numpy as np
import torch

from maskrcnn_benchmark.data.media.frames import Frame
from maskrcnn_benchmark.data.media.video import Video
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting import candidate_file
from maskrcnn_benchmark.predicting.inputs import MediaFile
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.tables import doubt
from maskrcnn_benchmark.predicting.tracking import (
    NO_TRACK,
    WEAKEST_SCORE,
    Candidates,
    Sighting,
    Tracker,
    import_trackers,
)
from maskrcnn_benchmark.reporting.drawing import TRACK_IDS
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.fields import CUT, LABELS

_PAGE_RATE = 2.5
"""The pages of a stack have no times. At this rate, a lost track waits for five of them."""


def refuse_stills(files: Sequence[MediaFile]) -> None:
    """Raise an InputError unless all the files have frames to follow objects through."""
    if still := next((file for file in files if not file.has_frames), None):
        raise InputError(
            f"Objects are tracked through videos and stacks, but {still.path} is a single image. "
            "Name only videos and stacks, or join the images into one."
        )


class Tracking:
    """What the videos of one command share: the `threshold`, the `classes` to keep, and the ids."""

    def __init__(
        self, threshold: float | Mapping[str, float], classes: Sequence[str] | None
    ) -> None:
        import_trackers()  # A missing library is refused before any frame is read.
        self._threshold = threshold
        self._classes = classes
        self._ids = itertools.count(1)
        self.left_out: dict[int, str] = {}
        """The class of each track whose vote went to none of the `classes`, by the track's id."""

    def tracker(self, rate: float) -> Tracker:
        """Return a tracker for the next video, of which it gets `rate` frames for each second."""
        return Tracker(rate, self._ids)

    def candidates_of(self, everything: Prediction, time: float | None) -> Candidates:
        """Return the detections that a tracker needs, out of all that the model found."""
        is_confident = everything.passes(self._threshold)
        is_needed = is_confident | (everything.scores >= WEAKEST_SCORE)
        found = everything[is_needed].as_seen
        if not everything.filter(threshold=self._threshold).is_cut:
            found = found.copy_with_fields([name for name in found.fields() if name != CUT])
        height, width = everything.image.shape[:2]
        return Candidates(found, (width, height), is_confident[is_needed], time)

    def result(
        self,
        candidates: Candidates,
        sightings: Sequence[Sighting],
        show: Callable[[BoxList], Prediction],
    ) -> Prediction:
        """Return a frame's objects as they are now known. `show` puts detections on that frame.

        An object in a confirmed track has that track's id and class. Any other is kept as the model
        reported it, provided that it is confident.
        """
        labels = candidates.found.get_field(LABELS).numpy().astype(np.int64)
        track_ids = np.full(len(labels), NO_TRACK)
        is_kept = np.zeros(len(labels), np.bool_)
        for row, track in sightings:
            is_kept[row] = track.id != NO_TRACK or candidates.is_confident[row]
            if track.id != NO_TRACK:
                labels[row] = track.label
                track_ids[row] = track.id
        tracked = candidates.found.copy_with_fields(candidates.found.fields())
        tracked.add_field(LABELS, torch.from_numpy(labels))
        tracked.add_field(TRACK_IDS, torch.from_numpy(track_ids))
        found = show(tracked)[is_kept]
        if self._classes is None:
            return found
        for track_id, name in zip(track_ids[is_kept].tolist(), found.class_names, strict=True):
            if track_id != NO_TRACK and name not in self._classes:
                self.left_out[track_id] = name
        return found.filter(self._classes)


class TrackedVideo:
    """One video or stack between its two readings. Its detections lie in the open `file`.

    If a stopped command left some there, they are linked again, which gives the same tracks.
    """

    def __init__(self, tracking: Tracking, source: MediaFile, file: IO[bytes]) -> None:
        rate = Video(source.path, source.every).rate if source.is_video else _PAGE_RATE
        self._tracking = tracking
        self._tracker = tracking.tracker(float(rate))
        self._path = source.path
        self._file = file
        self._sightings = [self._tracker.update(one) for one, _ in candidate_file.read(file)]

    def __len__(self) -> int:
        """The number of frames that are linked."""
        return len(self._sightings)

    def add(self, everything: Prediction, frame: Frame) -> None:
        """Link the next frame, given all that the model found in it."""
        candidates = self._tracking.candidates_of(everything, frame.seconds)
        candidate_file.append(self._file, candidates, doubt(everything.scores))
        self._sightings.append(self._tracker.update(candidates))

    def results(
        self, frames: Iterator[Frame], show: Callable[[Frame, BoxList], Prediction]
    ) -> Iterator[tuple[Frame, Prediction, float]]:
        """Yield each linked frame of the second reading, with its objects and its doubt.

        `show` makes a prediction of a frame and of detections in it.
        """
        entries = candidate_file.read(self._file)
        for sightings, (candidates, doubt_of_frame) in zip(self._sightings, entries, strict=True):
            frame = next(frames, None)
            if frame is None or frame.pixels.shape[1::-1] != candidates.size:
                raise InputError(f"{self._path} changed while it was tracked. Repeat the command.")
            found = self._tracking.result(candidates, sightings, partial(show, frame))
            yield frame, found, doubt_of_frame
