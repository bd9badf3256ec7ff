"""A trained model, ready for a user's images."""

import copy
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, overload

import torch

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import intensity_range_of
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import Data, name_given_classes, with_test_data
from maskrcnn_benchmark.data.media.channels import channels_of
from maskrcnn_benchmark.data.media.frames import Frame, read_frames
from maskrcnn_benchmark.data.media.images import GivenImage, Raster, left_out_of, to_rgb
from maskrcnn_benchmark.data.record import record_of
from maskrcnn_benchmark.engine.evaluator import Results, build_evaluator
from maskrcnn_benchmark.engine.int8 import Int8
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.export.checksum import ends_with_checksum
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.export.writing import export_model, refuse_replacing
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.predictor import Model, Predictor
from maskrcnn_benchmark.predicting.tensors import channels_last
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.outputs import publishing_file
from maskrcnn_benchmark.weights.storage import weights_checksum
from maskrcnn_benchmark.weights.trained import Trained

logger = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | Iterable[Any]
"""Config values by key, or `KEY, VALUE, KEY, VALUE, ...`."""
Threshold = float | Literal["auto"] | Mapping[str, float]
"""The lowest score: one for all classes, those stored with the model, or by class name."""


class Detector:
    """Made by `Detector.load` or `fit`. Label `n` is `class_names[n - 1]`."""

    def __init__(self, cfg: Config, model: Model, source: str = "") -> None:
        self._source = source
        self._predictor = Predictor(cfg, model)
        self.cfg, self.model, self.device = cfg, model, self._predictor.device
        self._classes, self._range = self._predictor.classes, intensity_range_of(cfg)
        self._channels = channels_of(cfg)
        numbered = Classes.numbered(describe(cfg).class_count(cfg) or 1)
        self.classes = self._classes or numbered
        self.class_names = list(self.classes.names)
        self.limits = self._predictor.tiling.limits
        self.results: dict[str, Metrics] = {}
        """After `fit`, the run's `results[dataset][task][metric]`."""
        stored = info_of(model).thresholds
        is_sound = len(stored) == len(self.classes)
        self.thresholds: dict[str, float] = dict(zip(self.class_names, stored if is_sound else []))
        """The suggested threshold of each class, if the model's run stored them."""

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        overrides: Overrides = (),
        *,
        device: str | torch.device | None = None,
        config_file: str | os.PathLike[str] | None = None,
        tiles: bool | None = None,
    ) -> Self:
        """From a checkpoint, a run's folder, or an exported file.

        `config_file` takes the place of the config in the file, which older ones do not have.
        `tiles` turns tiles on or off, where the model would decide.
        """
        words = as_words(overrides)
        words += [] if tiles is None else ["TEST.TILES", "always" if tiles else "never"]
        if os.fspath(path).lower().endswith(".onnx"):
            if config_file or str(device or "cpu") != "cpu":
                raise InputError(
                    f"{path} holds its settings, and runs on the CPU. Export anew to change them."
                )
            exported = ExportedModel(source := os.path.abspath(os.path.expanduser(path)))
            return cls(exported.config_for(Request(overrides=words)), exported, source)
        words += ["MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", False]
        words += ["MODEL.DEVICE", str(device)] if device is not None else []
        trained = Trained(path, config_file, words)
        name_given_classes(trained.cfg, model := trained.build())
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
        """The detections that score `threshold` or more: for one image, or a list for several.

        An image is a path, a PIL image, or an RGB, grey or RGBA array with the channels last or
        tensor with the channels first. A tensor [N, C, H, W] is several.
        """
        lowest = self.lowest_scores(threshold)
        if _is_one(images):
            return self._find_in_given(images, lowest, features)
        return [self._find_in_given(image, lowest, features) for image in images]

    def stream(
        self, inputs: Any, threshold: Threshold = 0.5, features: bool = False
    ) -> Iterator[Prediction]:
        """One prediction for each image, page and frame, which is read only when its turn comes.

        `inputs` is a folder, a video, an annotation file, an image, or any iterable of those.
        """
        lowest = self.lowest_scores(threshold)
        for given in [inputs] if _is_one(inputs) else inputs:
            if not isinstance(given, str | os.PathLike):
                yield self._find_in_given(given, lowest, features)
                continue
            for file in Inputs([os.fspath(given)], _refuse, logger.warning).files:
                for frame in self.frames(file):
                    found = self.find(frame.pixels, lowest, features, str(file.path))
                    found.frame = frame.number
                    yield found

    def evaluate(self, data: Data | None = None, overrides: Overrides = ()) -> Results:
        """The `results[dataset][task][metric]` that `maskrcnn test` gives. No file is written.

        Without `data`, the model is scored on the test data of its run.
        """
        words = as_words(overrides)
        if fixed := [key for key in words[::2] if key.startswith(("MODEL.", "INPUT."))]:
            raise InputError(f"The model is already built. Give {fixed[0]} to Detector.load.")
        cfg = self.cfg.overridden(["OUTPUT_DIR", "", *words])
        if isinstance(self.model, ExportedModel):
            self.model.refuse_unsupported(cfg)
        with reading_once():
            cfg = with_test_data(cfg, data, words, record_of(self.model))
            evaluator = build_evaluator(cfg, self.model, self.device, False)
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
    ) -> Path:
        """Write what `maskrcnn export` writes with the flags of these names, and give its path."""
        quantise = Int8.of(int8, data, max_ap_loss, (), logger.info)
        refuse_replacing(self._source, path := Path(output).expanduser())
        if not isinstance(model := self.model, ExportedModel):
            return export_model(
                lambda words: (self.cfg.overridden(words), copy.deepcopy(model).cpu()),
                *(output, image, logger.info, batch, quantise),
            )
        if batch or int8:
            raise InputError("An ONNX file is copied as it is. Load its checkpoint to change it.")
        if path.suffix.lower() != ".onnx":
            raise InputError(f"An ONNX file cannot become {path}. Load its checkpoint.")
        with publishing_file(path, ends_with_checksum) as draft:
            shutil.copyfile(self._source, draft)
        return path

    def identity(self) -> str:
        """A text that is the same for the same weights, classes and settings."""
        if isinstance(self.model, ExportedModel):
            weights = str(zlib.crc32(Path(self._source).read_bytes()))
        else:
            weights = weights_checksum(self.model.state_dict())
        return repr((weights, self.classes, flatten(self.cfg)))

    def lowest_scores(self, threshold: Threshold) -> float | Mapping[str, float]:
        """The threshold as `Prediction.filter` takes it."""
        if threshold == "auto" and not self.thresholds:
            raise InputError(
                f"{self._source or 'This model'} holds no suggested thresholds. They are stored "
                "when a run with validation data ends. Give a number as the threshold, such as "
                "the one in the report of `maskrcnn test MODEL --data PATH`."
            )
        lowest: Any = self.thresholds if threshold == "auto" else threshold
        for value in lowest.values() if isinstance(lowest, Mapping) else [lowest]:
            check_threshold(value)
        return lowest

    def frames(self, file: MediaFile) -> Iterator[Frame]:
        """An image, or each page of a stack or frame of a video, as this model sees it."""
        return read_frames(file.path, file.size, self._range, self._channels)

    def _find_in_given(
        self, image: GivenImage | torch.Tensor, lowest: float | Mapping[str, float], features: bool
    ) -> Prediction:
        if isinstance(image, torch.Tensor):
            image = channels_last(image, is_deep=bool(self._range))
        pixels = to_rgb(image, self._range, self._channels)
        if part := left_out_of(image, self._channels):
            self._predictor.notes.once(part, f"An image is read without {part}")
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        return self.find(pixels, lowest, features, name)

    def find(
        self,
        pixels: Raster,
        lowest: float | Mapping[str, float],
        features: bool = False,
        name: str | None = None,
        warns: bool = True,
    ) -> Prediction:
        """`predict` for pixels that were read for this model, which messages call `name`.

        A caller that reports the results that a limit has cut turns `warns` off.
        """
        found = self._predictor.detect(pixels, features, name or "An image")
        if not found.has_field("scores"):  # A model of proposals only.
            found.add_field("scores", found.get_field("objectness"))
            found.add_field("labels", torch.ones(len(found), dtype=torch.int64))
        scores, labels = found.get_field("scores"), found.get_field("labels")
        # A head may have more outputs than the data had classes. Scoring leaves those out too.
        classes = self._classes or Classes.numbered(max([len(self.classes), *labels.tolist()]))
        known = (labels >= 1) & (labels <= len(classes))
        wanted = known & found.bbox.isfinite().all(1)
        order = scores.argsort(descending=True, stable=True)
        result = Prediction(pixels, found[order[wanted[order]]], classes, name).filter(None, lowest)
        if result.is_cut and warns:
            self._predictor.notes.once(
                "limit",
                f"{name or 'An image'} fills a limit of the model, so objects may be missing. Each "
                f"such prediction has `is_cut`. {self.limits.remedy()}",
            )
        return result

    def __repr__(self) -> str:
        names = ", ".join(self.class_names[:10]) + ", ..." * (len(self.class_names) > 10)
        return f"<Detector of {names} on {self.device}>"


def _is_one(images: Any) -> bool:
    if isinstance(images, torch.Tensor):
        return images.ndim != 4
    is_one = isinstance(images, str | bytes) or hasattr(images, "shape")
    return is_one or not isinstance(images, Iterable)


def _refuse(message: str) -> NoReturn:
    raise InputError(message)


def as_words(overrides: Overrides) -> list[Any]:
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides {overrides!r} as a dictionary, {{KEY: VALUE}}.")
    if isinstance(overrides, Mapping):
        overrides = [word for pair in flatten(overrides).items() for word in pair]
    return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in overrides]


def check_threshold(threshold: float) -> None:
    if isinstance(threshold, str):
        raise InputError(f"The threshold is {threshold!r}. Give a number from 0 to 1, or auto.")
    if not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold}, but scores go from 0 to 1.")
