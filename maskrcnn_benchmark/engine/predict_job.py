"""The work of `maskrcnn predict`: detect in each input, and keep what is done however it ends."""

import hashlib
import shutil
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.data.media.finding import RESULT_FILES, TRACKS
from maskrcnn_benchmark.data.media.frames import Frame, count_frames
from maskrcnn_benchmark.data.media.images import calibration_of
from maskrcnn_benchmark.engine.detector import Detector
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import MediaFile, Tell
from maskrcnn_benchmark.predicting.measurements import NO_MEASUREMENTS, Measurements, measure
from maskrcnn_benchmark.predicting.pictures import DrawnCopy
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.prelabels import Prelabels
from maskrcnn_benchmark.predicting.progress import (
    PROGRESS,
    EarlierResults,
    InputProgress,
    Progress,
    key_of,
)
from maskrcnn_benchmark.predicting.results import LIMIT_REACHED, ImageResult, ResultWriter
from maskrcnn_benchmark.predicting.tables import Tables, doubt
from maskrcnn_benchmark.predicting.track_table import TrackTable
from maskrcnn_benchmark.predicting.tracked_video import TrackedVideo, Tracking
from maskrcnn_benchmark.utils.outputs import OutputFolder
from maskrcnn_benchmark.utils.signals import signals_held

_LINE_SECONDS = 10
"""The time between lines of progress, where there is no terminal to show a bar."""
_CANDIDATES = ".maskrcnn-candidates"
"""The folder with the detections of each tracked input, which stays until the command is done."""


class PredictJob:
    """Detects in the inputs of one `predict` command, and writes the results into a claimed folder.

    The job holds one image at a time, and reuses what a stopped try of the same command left.
    Images and frames without an id count on from `last_id`. `complain` is told of each input that
    fails, and the others go on. `parts` is what the pictures show, as in `Prediction.draw`.
    With `classes`, only the objects of those names are kept. With `tracking`, the objects of each
    input are followed, and its results are added when its last frame has been seen.
    """

    def __init__(
        self,
        detector: Detector,
        threshold: float | Mapping[str, float],
        folder: OutputFolder,
        labels: Prelabels | None,
        last_id: int,
        note: Tell,
        complain: Tell,
        parts: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        tracking: Tracking | None = None,
    ) -> None:
        self._detector = detector
        self._threshold = threshold
        self._folder = folder
        self._labels = labels
        self._last_id = last_id
        self._note = note
        self._complain = complain
        self._parts = parts
        self._classes = classes
        self._tracking = tracking
        command = f"{__version__} {detector.identity()} {threshold} {classes} {bool(tracking)}"
        self._earlier = EarlierResults(folder, command)
        self._progress = Progress.of(command)
        self._drafts = folder.draft_folder("results")
        self._results = ResultWriter(self._drafts, detector.classes)
        self._tables = Tables(detector.classes.names, has_tracks=bool(tracking))
        self.tracks = TrackTable()
        self.has_unfinished_video = False
        """Whether the input at hand has tracked frames that are in no result yet."""
        self.images = 0
        self.detections = 0
        self.cut_images: list[str] = []
        """The file name of each image or frame whose result a limit has cut."""
        self.kept = self._earlier.progress.count()
        """How many images and frames the folder's published results hold for this command."""

    def steps(
        self, sources: Sequence[MediaFile], pictures: Sequence[Path | None]
    ) -> Generator[None, None, None]:
        """Process the `sources`, and yield after each image or frame.

        `pictures` has the path of each source's drawn copy, or None to draw none.
        """
        for source, picture in zip(sources, pictures, strict=True):
            try:
                yield from self._process_input(source, picture)
            except InputError as error:
                self._complain(str(error))
            except (MemoryError, torch.OutOfMemoryError):
                self._complain(f"{source.path} needs more memory than there is. Try --tiles.")

    def _process_input(self, source: MediaFile, picture: Path | None) -> Iterator[None]:
        """Add one input's results, reusing valid earlier ones, and yield after each frame."""
        key = key_of(source)
        earlier = self._earlier.of_input(key)
        drawn = None
        if picture:
            drawn = ascii((str(picture.relative_to(self._folder.path)), self._parts))
        if drawn and drawn != earlier.picture:
            earlier = InputProgress()
        progress = InputProgress(picture=drawn)
        self._progress.inputs[key] = progress
        if self._tracking:
            yield from self._track_input(self._tracking, source, picture, progress)
        elif earlier.is_done and (not picture or self._folder.owns(picture)):
            for number, frame in enumerate(self._frames(source)):
                self._add(source, self._earlier.result(earlier, number), progress, frame)
                yield
        else:
            copy = None
            if picture:
                copy = DrawnCopy(self._folder, source, picture, self._parts, self._complain)
            with copy or nullcontext():
                for number, frame in enumerate(self._frames(source)):
                    if number < len(earlier.ids) and (not copy or copy.add_earlier(frame)):
                        result = self._earlier.result(earlier, number)
                    else:
                        found, result = self._predict(source, frame)
                        if copy:
                            copy.add(found, frame)
                    self._add(source, result, progress, frame)
                    yield
        progress.is_done = True

    def _track_input(
        self, tracking: Tracking, source: MediaFile, picture: Path | None, progress: InputProgress
    ) -> Iterator[None]:
        """Follow one input's objects, yielding after each frame, and then add all its results."""
        name = str(source.name)
        key = hashlib.sha256(f"{self._progress.command} {key_of(source)}".encode()).hexdigest()
        path = self._folder.path / _CANDIDATES / key
        path.parent.mkdir(exist_ok=True)
        with open(path, "a+b") as file:
            video = TrackedVideo(tracking, source, file)
            if len(video):
                self._note(f"{name}: going on after {len(video)} frame(s).")
            yield from (None for _ in range(len(video)))
            try:
                for frame in islice(self._frames(source), len(video), None):
                    video.add(self._detector.find(frame.pixels, 0, name=name, warns=False), frame)
                    self.has_unfinished_video = True
                    yield
            except InputError as error:  # The frames before a fault still give results.
                self._complain(str(error))

            copy = None
            if picture:
                copy = DrawnCopy(self._folder, source, picture, self._parts, self._complain)
                self._note(f"{name}: drawing {len(video)} frame(s) with their final tracks.")
            frames = self._detector.frames(source)
            show = partial(self._detector.prediction_of, name=name)
            with copy or nullcontext():
                for frame, found, doubt_of_frame in video.results(frames, show):
                    if copy:
                        copy.add(found, frame)
                    result = _result_of(source, frame, found, doubt_of_frame)
                    self._add(source, result, progress, frame)
        self.has_unfinished_video = False

    def _frames(self, source: MediaFile) -> Iterator[Frame]:
        """Yield an input's frames. Without a terminal, print now and then which one is reached."""
        is_counted = source.has_frames and not sys.stdout.isatty()
        count = count_frames(source.path, source.every) if is_counted else 0
        due = 0.0
        for number, frame in enumerate(self._detector.frames(source), 1):
            if is_counted and time.monotonic() >= due:
                length = f" of about {count}" if count else ""
                self._note(f"{source.name}: frame {number}{length}")
                due = time.monotonic() + _LINE_SECONDS
            yield frame

    def _predict(self, source: MediaFile, frame: Frame) -> tuple[Prediction, ImageResult]:
        """Return the detections that pass the threshold, and their records, as yet without ids."""
        name = str(source.name)
        everything = self._detector.find(frame.pixels, 0, name=name, warns=False)
        found = everything.filter(self._classes, self._threshold)
        found.frame = frame.number
        found.time = frame.seconds
        return found, _result_of(source, frame, found, doubt(everything.scores))

    def _measure(self, result: ImageResult, frame: Frame) -> Measurements:
        """Measure a result's detections in the frame's own values."""
        if not result.detections:
            return NO_MEASUREMENTS
        height, width = frame.pixels.shape[:2]
        calibration = calibration_of(frame.page, (width, height))
        return measure(result.detections, self._detector.original(frame), calibration)

    def _add(
        self, source: MediaFile, result: ImageResult, progress: InputProgress, frame: Frame
    ) -> None:
        """Give a result its id, and add it to all that is written."""
        measurements = self._measure(result, frame)
        if source.id is None:
            self._last_id += 1
        image_id = self._last_id if source.id is None else source.id
        result = replace(
            result,
            image=result.image | {"id": image_id},
            detections=[record | {"image_id": image_id} for record in result.detections],
        )
        with signals_held():
            self._results.add(result)
            self._tables.add(result, measurements, source.is_labelled)
            self.tracks.add(result)
            progress.ids.append(image_id)
            progress.doubts.append(result.doubt)
            self.images += 1
            self.detections += len(result.detections)
        if LIMIT_REACHED in result.image:
            self.cut_images.append(result.image["file_name"])
        if self._labels:
            try:
                self._labels.add(source, result, self._detector.classes, frame)
            except InputError as error:
                self._complain(str(error))

    def publish(self, is_complete: bool) -> None:
        """Publish the results so far, unless an earlier try of the same command got further.

        On a full disk, the JSON files appear without the tables.
        """
        with signals_held():
            self._results.close(is_complete)
            if not self.images or (not is_complete and self.images <= self.kept):
                return
            try:
                self._progress.write(self._drafts)
            except OSError:
                (self._drafts / PROGRESS).unlink(missing_ok=True)
            try:
                with nullcontext() if is_complete else suppress(OSError):
                    self._tables.write(self._drafts)
                    if self._tracking:
                        self.tracks.write(self._drafts)
            finally:
                outdated = [self._folder.path / name for name in (PROGRESS, *RESULT_FILES)]
                if self._folder.owns(self._folder.path / TRACKS):
                    outdated.append(self._folder.path / TRACKS)
                self._folder.publish_together(self._drafts, outdated)
                self.kept = self.images

    def finish(self) -> None:
        """Forget the progress, so that the same command starts anew."""
        (self._folder.path / PROGRESS).unlink(missing_ok=True)
        shutil.rmtree(self._folder.path / _CANDIDATES, ignore_errors=True)


def _result_of(source: MediaFile, frame: Frame, found: Prediction, doubt: float) -> ImageResult:
    """Return the records of an image or frame and of its detections, as yet without ids."""
    height, width = frame.pixels.shape[:2]
    image: dict[str, object] = {"id": None, "file_name": str(source.name)}
    if frame.number is not None:
        image["frame"] = frame.number
    if frame.time is not None:
        image["time"] = frame.seconds
    image |= {"width": width, "height": height}
    if source.source:
        image["source"] = source.source
    if found.is_cut:
        image[LIMIT_REACHED] = True
    return ImageResult(image, found.to_coco(), doubt)
