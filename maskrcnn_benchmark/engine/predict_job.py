"""The work of `maskrcnn predict`: detect in each input, and keep what is done however it ends."""

import hashlib
import shutil
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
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
from maskrcnn_benchmark.predicting.pictures import Drawing, DrawnCopy, draw_for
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
from maskrcnn_benchmark.predicting.tasks import Shot
from maskrcnn_benchmark.predicting.track_table import TrackTable
from maskrcnn_benchmark.predicting.tracked_video import TrackedVideo, Tracking
from maskrcnn_benchmark.predicting.tracking import WEAKEST_SCORE
from maskrcnn_benchmark.utils.outputs import OutputFolder
from maskrcnn_benchmark.utils.signals import signals_held

_LINE_SECONDS = 10
"""The time between lines of progress, where there is no terminal to show a bar."""
_CANDIDATES = ".maskrcnn-candidates"
"""The folder with the detections of each tracked input, which stays until the command is done."""


@dataclass(frozen=True)
class _Plan:
    """What is to be done for one input."""

    source: MediaFile
    key: str
    earlier: InputProgress
    """The results of a stopped try that are still valid."""
    picture: Path | None
    """Where to draw the input. It is None also if a whole drawn copy is there already."""
    drawn: str | None
    """The `InputProgress.picture` of the results."""


@dataclass(frozen=True)
class _Outcome:
    """All that is written of one image or frame."""

    shot: Shot
    result: ImageResult
    measurements: Measurements
    drawing: Drawing | None


class PredictJob:
    """Detects in the inputs of one `predict` command, and writes the results into a claimed folder.

    The job holds a few images at a time, and reuses what a stopped try of the same command left.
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
        self._source_count = 0
        self._sources_begun = 0
        self._line_due = 0.0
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
        self._source_count = len(sources)
        plans = {source: self._plan(source, picture) for source, picture in zip(sources, pictures)}
        if self._tracking:
            for source in sources:
                with self._taking(plans[source]) as progress:
                    yield from self._track_input(self._tracking, plans[source], progress)
            return
        files = self._detector.find_in_files(
            sources,
            lambda shot, everything: self._conclude(plans[shot.source], shot, everything),
            self._threshold,
            name_of=_name_of,
            known_frames=lambda source: len(plans[source].earlier.ids),
        )
        with closing(files):
            for source, outcomes in zip(sources, files, strict=True):
                with self._taking(plans[source]) as progress:
                    yield from self._add_input(plans[source], outcomes, progress)

    def _plan(self, source: MediaFile, picture: Path | None) -> _Plan:
        """Find out which of an input's earlier results are valid, and whether to draw it."""
        key = key_of(source)
        earlier = self._earlier.of_input(key)
        drawn = None
        if picture:
            drawn = ascii((str(picture.relative_to(self._folder.path)), self._parts))
        if picture and earlier.ids and not self._tracking:
            is_there = self._folder.owns(picture)
            if drawn != earlier.picture or not is_there:
                earlier = InputProgress()
            elif earlier.is_done:
                picture = None
        return _Plan(source, key, earlier, picture, drawn)

    @contextmanager
    def _taking(self, plan: _Plan) -> Iterator[InputProgress]:
        """A block that adds one input's results. If it fails, the user is told, and no more."""
        self._sources_begun += 1
        progress = InputProgress(picture=plan.drawn)
        self._progress.inputs[plan.key] = progress
        try:
            yield progress
            progress.is_done = True
        except InputError as error:
            self._complain(str(error))
        except (MemoryError, torch.OutOfMemoryError):
            self._complain(f"{plan.source.path} needs more memory than there is. Try --tiles.")

    def _conclude(self, plan: _Plan, shot: Shot, everything: Prediction | None) -> _Outcome:
        """Make a frame's records, measurements and drawing. Any thread may do that.

        Without detections, the records are those of the earlier try.
        """
        if everything is None:
            result = self._earlier.result(plan.earlier, shot.index)
            return _Outcome(shot, result, _measured(result, shot), None)
        found = everything.filter(self._classes, self._threshold)
        return self._outcome_of(plan, shot, found, doubt(everything.scores))

    def _outcome_of(self, plan: _Plan, shot: Shot, found: Prediction, doubt: float) -> _Outcome:
        """Make the records, measurements and drawing of the detections that are kept."""
        result = _result_of(shot.source, shot.frame, found, doubt)
        drawing = None
        if plan.picture:
            drawing = draw_for(found, shot.source, plan.picture, self._parts)
        return _Outcome(shot, result, _measured(result, shot), drawing)

    def _add_input(
        self, plan: _Plan, outcomes: Iterable[_Outcome], progress: InputProgress
    ) -> Iterator[None]:
        """Add one input's results and drawings, and yield after each frame."""
        copy = None
        if plan.picture:
            copy = DrawnCopy(self._folder, plan.source, plan.picture, self._complain)
        with copy or nullcontext():
            for outcome in outcomes:
                shot = outcome.shot
                if copy and outcome.drawing is None and not copy.add_earlier(shot.frame):
                    everything = self._detector.find_in_shot(shot, _name_of(plan.source))
                    outcome = self._conclude(plan, shot, everything)
                if copy and outcome.drawing is not None:
                    copy.add(outcome.drawing, shot.frame)
                self._add(outcome, progress)
                if not self._tracking:
                    self._note_progress(shot)
                yield

    def _track_input(
        self, tracking: Tracking, plan: _Plan, progress: InputProgress
    ) -> Iterator[None]:
        """Follow one input's objects, yielding after each frame, and then add all its results."""
        source = plan.source
        name = str(source.name)
        key = hashlib.sha256(f"{self._progress.command} {key_of(source)}".encode()).hexdigest()
        path = self._folder.path / _CANDIDATES / key
        path.parent.mkdir(exist_ok=True)
        with open(path, "a+b") as file:
            video = TrackedVideo(tracking, source, file)
            if len(video):
                self._note(f"{name}: going on after {len(video)} frame(s).")
            known = len(video)
            files = self._detector.find_in_files(
                [source],
                lambda shot, everything: (shot, everything),
                min(self._detector.least_score(self._threshold), WEAKEST_SCORE),
                name_of=_name_of,
                known_frames=lambda _: known,
            )
            try:
                with closing(files):
                    for shot, everything in next(files):
                        if everything is not None:
                            video.add(everything, shot.frame)
                            self.has_unfinished_video = True
                        self._note_progress(shot)
                        yield
            except InputError as error:  # The frames before a fault still give results.
                self._complain(str(error))

            if plan.picture:
                self._note(f"{name}: drawing {len(video)} frame(s) with their final tracks.")
            for _ in self._add_input(plan, self._tracked_outcomes(plan, video), progress):
                pass
        self.has_unfinished_video = False

    def _tracked_outcomes(self, plan: _Plan, video: TrackedVideo) -> Iterator[_Outcome]:
        """Read a tracked input again, and yield the outcome of each frame."""
        show = partial(self._detector.prediction_of, name=_name_of(plan.source))
        results = video.results(self._detector.frames(plan.source), show)
        for index, (frame, found, doubt_of_frame) in enumerate(results):
            shot = Shot(plan.source, index, frame, self._detector.original(frame))
            yield self._outcome_of(plan, shot, found, doubt_of_frame)

    def _note_progress(self, shot: Shot) -> None:
        """Without a terminal, print now and then which image or frame is reached."""
        source = shot.source
        is_due = time.monotonic() >= self._line_due or (source.has_frames and shot.index == 0)
        if sys.stdout.isatty() or not is_due:
            return
        self._line_due = time.monotonic() + _LINE_SECONDS
        places = []
        if source.has_frames:
            count = count_frames(source.path, source.every)
            places.append(f"frame {shot.index + 1}" + (f" of about {count}" if count else ""))
        if self._source_count > 1:
            places.append(f"file {self._sources_begun} of {self._source_count}")
        if places:
            self._note(f"{source.name}: {', '.join(places)}")

    def _add(self, outcome: _Outcome, progress: InputProgress) -> None:
        """Give a result its id, and add it to all that is written."""
        source = outcome.shot.source
        result = outcome.result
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
            self._tables.add(result, outcome.measurements, source.is_labelled)
            self.tracks.add(result)
            progress.ids.append(image_id)
            progress.doubts.append(result.doubt)
            self.images += 1
            self.detections += len(result.detections)
        if LIMIT_REACHED in result.image:
            self.cut_images.append(result.image["file_name"])
        if self._labels:
            try:
                self._labels.add(source, result, self._detector.classes, outcome.shot.frame)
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


def _name_of(source: MediaFile) -> str:
    return str(source.name)


def _measured(result: ImageResult, shot: Shot) -> Measurements:
    """Measure a result's detections in the frame's own values."""
    if not result.detections:
        return NO_MEASUREMENTS
    height, width = shot.frame.pixels.shape[:2]
    calibration = calibration_of(shot.frame.page, (width, height))
    return measure(result.detections, shot.original, calibration)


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
