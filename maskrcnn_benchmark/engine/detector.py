"""A trained model, ready for a user's images."""

import copy
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import intensity_range_of
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import Data, name_given_classes, with_test_data
from maskrcnn_benchmark.data.media.bands import picture_of
from maskrcnn_benchmark.data.media.channels import channels_of, shown_channels_of
from maskrcnn_benchmark.data.media.finding import is_video
from maskrcnn_benchmark.data.media.frames import Frame, read_frames
from maskrcnn_benchmark.data.media.images import (
    GivenImage,
    LargeValues,
    Raster,
    given_values,
    left_out_of,
    original_values,
    to_rgb,
)
from maskrcnn_benchmark.data.media.intensities import Values
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.arguments import (
    OneImage,
    Overrides,
    Threshold,
    as_words,
    channels_last,
    check_every,
    check_threshold,
    files_and_images,
    is_one_image,
)
from maskrcnn_benchmark.engine.captured_detector import captured
from maskrcnn_benchmark.engine.evaluator import Results, build_evaluator
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.export.checksum import ends_with_checksum
from maskrcnn_benchmark.export.runtime import ExportedModel, refuse_idle_runtime
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile
from maskrcnn_benchmark.predicting.pipeline import detect_each
from maskrcnn_benchmark.predicting.prediction import Prediction, labels_of
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.predicting.runners import Model
from maskrcnn_benchmark.predicting.tasks import (
    FileWork,
    ImageTask,
    Original,
    Shot,
    by_file,
    pixel_count_of,
)
from maskrcnn_benchmark.predicting.tracked_video import TrackedVideo, Tracking, refuse_stills
from maskrcnn_benchmark.predicting.tracking import WEAKEST_SCORE, Tracker
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.outputs import publishing_file
from maskrcnn_benchmark.weights.trained import Trained

logger = logging.getLogger(__name__)

R = TypeVar("R")

_MOST_SHOWN_CLASSES = 10


class Detector:
    """A trained model that predicts on images, scores itself on data, and exports itself.

    `Detector.load` and `fit` make one. Label `n` is `class_names[n - 1]`.
    """

    def __init__(self, cfg: Config, model: Model, source: str = "") -> None:
        self.cfg = cfg
        self.model = model
        self._source = source
        self._predictor = Predictor(cfg, model, captured)
        self._runner = self._predictor.runner
        self._intensity_range = intensity_range_of(cfg)
        self._channels = channels_of(cfg)
        self._shown_channels = shown_channels_of(cfg)
        self.device = self._predictor.device
        self._named_classes = self._predictor.classes
        self.classes = self._named_classes or Classes.numbered(describe(cfg).class_count(cfg) or 1)
        self.class_names = list(self.classes.names)
        self.has_masks = "segm" in self._runner.tasks(("segm",) if describe(cfg).masks else ())
        self.limits = self._predictor.tiling.limits
        self.results: dict[str, Metrics] = {}
        """After `fit`, the run's `results[dataset][task][metric]`."""
        stored = info_of(model).thresholds
        self.thresholds: dict[str, float] = {}
        """The suggested threshold of each class, if the model's run stored them."""
        if len(stored) == len(self.classes):
            self.thresholds = dict(zip(self.class_names, stored))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        overrides: Overrides = (),
        *,
        device: str | torch.device | None = None,
        config_file: str | os.PathLike[str] | None = None,
        tiles: bool | None = None,
        runtime: str | None = None,
    ) -> Self:
        """Load a detector from a checkpoint, a run's folder, or an exported file.

        `config_file` takes the place of the config in the file, which older ones do not have.
        `tiles` turns tiles on or off, where the model would decide. `runtime` runs an ONNX file,
        and is `onnxruntime`, `onnxruntime:PROVIDER`, `openvino` or `openvino:DEVICE`.
        """
        refuse_idle_runtime(os.fspath(path), runtime)
        words = as_words(overrides)
        if tiles is not None:
            words += ["TEST.TILES", "always" if tiles else "never"]
        if os.fspath(path).lower().endswith(".onnx"):
            if config_file or str(device or "cpu") != "cpu":
                raise InputError(
                    f"{path} holds its settings. Export anew to change them. To run it elsewhere "
                    "than on the CPU, choose a runtime."
                )
            source = os.path.abspath(os.path.expanduser(path))
            exported = ExportedModel(source, runtime)
            return cls(exported.config_for(Request(overrides=words)), exported, source)
        words += ["MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", False]
        if device is not None:
            words += ["MODEL.DEVICE", str(device)]
        trained = Trained(path, config_file, words)
        model = trained.build()
        name_given_classes(trained.cfg, model)
        return cls(trained.cfg, model, os.path.abspath(trained.source))

    @overload
    def predict(  # type: ignore[overload-overlap]  # Text and arrays are iterable too.
        self, images: GivenImage, threshold: Threshold = ..., features: bool = ...
    ) -> Prediction: ...

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, images: torch.Tensor, threshold: Threshold = ..., features: bool = ...
    ) -> Any: ...

    @overload
    def predict(
        self, images: Iterable[GivenImage], threshold: Threshold = ..., features: bool = ...
    ) -> list[Prediction]: ...

    def predict(self, images: Any, threshold: Threshold = 0.5, features: bool = False) -> Any:
        """Return the detections that score `threshold` or more in one image, or a list for several.

        An image is a path, a PIL image, an array with the channels last, or a tensor with the
        channels first. A tensor [N, C, H, W] is several.
        """
        lowest = self.lowest_scores(threshold)
        if is_one_image(images):
            return self._find_in_given(images, lowest, features)
        tasks = (self._task_of(image, lowest) for image in images)
        results = []
        with closing(
            detect_each(self._predictor, tasks, self.least_score(lowest), features)
        ) as done:
            for task, error in done:
                if error:
                    raise error
                results.append(self._warn_if_cut(task.result))
        return results

    def stream(
        self,
        inputs: Any,
        threshold: Threshold = 0.5,
        features: bool = False,
        *,
        classes: str | Iterable[str] | None = None,
        every: int = 1,
        track: bool = False,
        rate: float = 30.0,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each image, page and frame.

        `inputs` is a folder, a video, an annotation file, an image, or any iterable of those. Each
        is taken only at its turn. Within a folder or a video, a few images are detected ahead.
        With `classes`, only the objects of those names are kept. With `every`, only every such
        frame is read: of each video and stack, and of the images that are given in memory.

        With `track`, predictions have `track_ids`. A file is then detected to its end before its
        first frame is yielded. Images in memory are the frames of one live video, which has `rate`
        frames a second, and are yielded at once with what is known by then.
        """
        lowest = self.lowest_scores(threshold)
        wanted = self.wanted_classes(classes)
        check_every(every)
        if not 0 < rate < math.inf:
            raise InputError(f"The rate is {rate}. Give the frames in a second, such as 30.")
        if is_one_image(inputs):
            inputs = [inputs]
        if track:
            tracking = Tracking(lowest, wanted)
            weakest = min(self.least_score(lowest), WEAKEST_SCORE)
            live = tracking.tracker(rate / every)
        for given in files_and_images(inputs, every):
            if not track:
                found = self._stream_one(given, lowest, features)
                yield from (one.filter(wanted) if wanted else one for one in found)
            elif isinstance(given, Inputs):
                for file in given.files:
                    tracked = self._track_file(file, tracking, weakest, features)
                    yield from map(self._warn_if_cut, tracked)
            else:
                yield self._warn_if_cut(self._track_live(given, tracking, live, weakest, features))

    def _stream_one(
        self, given: Inputs | OneImage, lowest: float | Mapping[str, float], features: bool
    ) -> Iterator[Prediction]:
        """Yield the prediction for an image in memory, or for each frame of some files."""
        if not isinstance(given, Inputs):
            yield self._find_in_given(given, lowest, features)
            return
        with closing(self.find_in_files(given.files, _as_found, lowest, features)) as files:
            for _, everything in chain.from_iterable(files):
                yield self._warn_if_cut(everything.filter(threshold=lowest))

    def _track_file(
        self, source: MediaFile, tracking: Tracking, weakest: float, features: bool
    ) -> Iterator[Prediction]:
        """Follow the objects of a video or a stack to its end, and yield each frame's result."""
        refuse_stills([source])
        name = str(source.path)
        fault = None
        with tempfile.TemporaryFile() as file:
            video = TrackedVideo(tracking, source, file)
            try:
                files = self.find_in_files([source], _as_found, weakest, features)
                with closing(files):
                    for shot, everything in next(files):
                        video.add(everything, shot.frame)
            except InputError as error:  # The frames before a fault still give results.
                fault = error
            show = partial(self.prediction_of, name=name)
            for frame, found, _ in video.results(self.frames(source), show):
                found.original = self.original(frame)
                yield found
        if fault:
            raise fault

    def _track_live(
        self, image: OneImage, tracking: Tracking, tracker: Tracker, weakest: float, features: bool
    ) -> Prediction:
        """Link the next frame of a live video, and return its objects as they are known now."""
        everything = self._find_in_given(image, weakest, features, warns=False)
        candidates = tracking.candidates_of(everything, time=None)
        show = partial(self._prediction, everything.image, name=None)
        found = tracking.result(candidates, tracker.update(candidates), show)
        found.original = everything.original
        return found

    def evaluate(self, data: Data | None = None, overrides: Overrides = ()) -> Results:
        """Score the model as `maskrcnn test` does, and return `results[dataset][task][metric]`.

        Without `data`, the model is scored on the test data of its run. No file is written.
        """
        words = as_words(overrides)
        fixed = [key for key in words[::2] if str(key).startswith(("MODEL.", "INPUT."))]
        if fixed:
            raise InputError(f"The model is already built. Give {fixed[0]} to Detector.load.")
        cfg = self.cfg.overridden(["OUTPUT_DIR", "", *words])
        self._runner.refuse_unsupported(cfg)
        with reading_once():
            cfg = with_test_data(cfg, data, words, record_of(self.model))
            evaluator = build_evaluator(cfg, self.model, self.device, distributed=False)
        return evaluator(self.model)

    def export(
        self,
        output: str | os.PathLike[str],
        image: GivenImage | None = None,
        *,
        batch: bool = False,
        int8: bool = False,
        data: Data | None = None,
        max_ap_loss: float | None = None,
        static: tuple[int, int] | None = None,
        runtime: str | None = None,
    ) -> Path:
        """Write what `maskrcnn export` writes with the flags of these names, and give its path."""
        # The exporter loads much of the compiler, which prediction has no use for.
        from maskrcnn_benchmark.engine.int8 import Int8
        from maskrcnn_benchmark.export.writing import OnnxOptions, export_model, refuse_replacing

        quantise = Int8.of(int8, data, max_ap_loss, overrides=(), tell=logger.info)
        options = OnnxOptions(batch, quantise, static, runtime)
        path = Path(output).expanduser()
        refuse_replacing(self._source, path)
        module = self._runner.module
        if module is not None:

            def load(overrides: list[object]) -> tuple[Config, nn.Module]:
                """The config with these overrides, and a copy of the model on the CPU."""
                return self.cfg.overridden(overrides), copy.deepcopy(module).cpu()

            return export_model(load, output, image, logger.info, options)
        if options != OnnxOptions():
            raise InputError("An ONNX file is copied as it is. Load its checkpoint to change it.")
        if path.suffix.lower() != ".onnx":
            raise InputError(f"An ONNX file cannot become {path}. Load its checkpoint.")
        with publishing_file(path, ends_with_checksum) as draft:
            shutil.copyfile(self._source, draft)
        return path

    def identity(self) -> str:
        """Return a text that is the same for the same weights, classes and settings."""
        return repr((self._runner.checksum(), self.classes, flatten(self.cfg)))

    def lowest_scores(self, threshold: Threshold) -> float | Mapping[str, float]:
        """Check a threshold, look up "auto", and return it for `Prediction.filter`."""
        lowest = self.thresholds if threshold == "auto" else threshold
        if threshold == "auto" and not lowest:
            raise InputError(
                f"{self._source or 'This model'} holds no suggested thresholds. They are stored "
                "when a run with validation data ends. Give a number as the threshold, such as "
                "the one in the report of `maskrcnn test MODEL --data PATH`."
            )
        values = lowest.values() if isinstance(lowest, Mapping) else [lowest]
        for value in values:
            check_threshold(value)
        return lowest

    def wanted_classes(self, classes: str | Iterable[str] | None) -> list[str] | None:
        """Check the names of the classes to keep, and return them as a list. None keeps all."""
        if classes is None:
            return None
        names = [classes] if isinstance(classes, str) else list(classes)
        if not labels_of(names, self.classes):
            raise InputError("The list of classes to keep is empty. Name one, or give None.")
        return names

    def frames(self, file: MediaFile) -> Generator[Frame, None, None]:
        """Read an image, or each page of a stack or frame of a video, as this model sees it."""
        return read_frames(file.path, file.size, self._intensity_range, self._channels, file.every)

    def original(self, frame: Frame) -> Values | LargeValues:
        """Return all channels of one of `frames`, in the file's own values."""
        return original_values(frame.page, frame.pixels, self._channels)

    def _find_in_given(
        self,
        image: OneImage,
        lowest: float | Mapping[str, float],
        features: bool,
        warns: bool = True,
    ) -> Prediction:
        """Return the detections that score `lowest` or more in one image that a user gave."""
        task = self._task_of(image, lowest)
        task.finish(
            self._predictor.detect(task.read(), features, task.name, self.least_score(lowest))
        )
        return self._warn_if_cut(task.result) if warns else task.result

    def _task_of(
        self, image: OneImage, lowest: float | Mapping[str, float]
    ) -> ImageTask[Prediction]:
        """Return the work for one image of any kind that a user may give."""
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else None

        def conclude(pixels: Raster, original: Original, found: BoxList) -> Prediction:
            result = self._everything(pixels, found, name).filter(threshold=lowest)
            result.original = original
            return result

        if name is not None:
            if is_video(Path(name)):
                raise InputError(f"{name} is a video. Give it to `stream`.")
            pixel_count = pixel_count_of(os.path.expanduser(name))
            return ImageTask(name, pixel_count, partial(self._read, image), conclude)
        read = self._read(image)  # At once, since a camera may reuse the memory for its next frame.
        return ImageTask("An image", math.prod(read[0].shape[:2]), lambda: read, conclude)

    def _read(self, image: OneImage) -> tuple[Raster, Original]:
        """Return a given image as the model sees it, and in its own values."""
        if isinstance(image, torch.Tensor):
            image = channels_last(image, keeps_floats=bool(self._intensity_range))
        pixels = to_rgb(image, self._intensity_range, self._channels)
        if part := left_out_of(image, self._channels):
            self._predictor.warnings.warn(part, f"An image is read without {part}")
        return pixels, given_values(image, pixels, self._channels)

    def find_in_files(
        self,
        files: Sequence[MediaFile],
        conclude: Callable[[Shot, Prediction | None], R],
        lowest: float | Mapping[str, float],
        features: bool = False,
        name_of: Callable[[MediaFile], str] = lambda file: str(file.path),
        known_frames: Callable[[MediaFile], int] = lambda _: 0,
    ) -> Generator[Iterator[R], None, None]:
        """Yield for each file what `conclude` makes of its frames, in any thread, and in order.

        `conclude` gets all detections, of which only those that score `lowest` have true masks and
        keypoints. For a file's `known_frames` it gets None. A file's results end with its error.
        """

        def with_prediction(shot: Shot, found: BoxList | None) -> R:
            name = name_of(shot.source)
            return conclude(shot, None if found is None else self._of_shot(shot, found, name))

        work = FileWork(self.frames, self.original, name_of, known_frames, with_prediction)
        run = partial(
            detect_each, self._predictor, lowest=self.least_score(lowest), features=features
        )
        return by_file(files, work, run)

    def find_boxes(self, pixels: Raster, name: str) -> Prediction:
        """Return all detections in pixels read for this model. Masks and keypoints mean nothing."""
        return self._everything(pixels, self._predictor.detect(pixels, False, name, 1.0), name)

    def find_in_shot(self, shot: Shot, name: str) -> Prediction:
        """Return all detections in a frame that `find_in_files` took for known."""
        return self._of_shot(shot, self._predictor.detect(shot.frame.pixels, name=name), name)

    def _of_shot(self, shot: Shot, found: BoxList, name: str) -> Prediction:
        """Return the model's detections in a frame as a prediction."""
        everything = self._everything(shot.frame.pixels, found, name)
        everything.frame = shot.frame.number
        everything.time = shot.frame.seconds
        everything.original = shot.original
        return everything

    def least_score(self, lowest: float | Mapping[str, float]) -> float:
        """The score below which this threshold keeps no detection of any class."""
        if not isinstance(lowest, Mapping):
            return float(lowest)
        if not self._named_classes:
            return 0.0
        return float(min(lowest.get(name, 0) for name in self.class_names))

    def _everything(self, pixels: Raster, found: BoxList, name: str | None) -> Prediction:
        """Return the model's detections in these pixels as a prediction, best first."""
        if not found.has_field("scores"):  # A model of proposals only.
            found.add_field("scores", found.get_field("objectness"))
            found.add_field("labels", torch.ones(len(found), dtype=torch.int64))
        labels = found.get_field("labels")
        # A head may have more outputs than the data had classes. Scoring leaves those out too.
        is_known = (labels >= 1) & (labels <= len(self._classes_of(found)))
        is_wanted = is_known & found.bbox.isfinite().all(1)
        order = found.get_field("scores").argsort(descending=True, stable=True)
        found = found[order[is_wanted[order]]]
        picture = picture_of(pixels, self._shown_channels)
        return self._prediction(picture, found, name)

    def prediction_of(self, frame: Frame, found: BoxList, name: str) -> Prediction:
        """Return the prediction of detections that were found earlier in this frame."""
        result = self._prediction(picture_of(frame.pixels, self._shown_channels), found, name)
        result.frame = frame.number
        result.time = frame.seconds
        return result

    def _prediction(self, picture: Raster, found: BoxList, name: str | None) -> Prediction:
        """Put detections on the picture of their image, and name their classes."""
        return Prediction(picture, found, self._classes_of(found), name)

    def _classes_of(self, found: BoxList) -> Classes:
        """Return the model's classes or, if it names none, numbered ones for all these labels."""
        if self._named_classes:
            return self._named_classes
        return Classes.numbered(max([len(self.classes), *found.get_field("labels").tolist()]))

    def _warn_if_cut(self, result: Prediction) -> Prediction:
        """Warn, once for the detector, of a result that a limit has cut, and return that result."""
        if result.is_cut:
            self._predictor.warnings.warn(
                "limit",
                f"{result.file_name or 'An image'} fills a limit of the model, so objects may be "
                f"missing. Each such prediction has `is_cut`. {self.limits.remedy()}",
            )
        return result

    def __repr__(self) -> str:
        names = ", ".join(self.class_names[:_MOST_SHOWN_CLASSES])
        if len(self.class_names) > _MOST_SHOWN_CLASSES:
            names += ", ..."
        return f"<Detector of {names} on {self.device}>"


def _as_found(shot: Shot, everything: Prediction | None) -> tuple[Shot, Prediction]:
    """What `find_in_files` gives, where no frame is known before."""
    assert everything is not None
    return shot, everything
