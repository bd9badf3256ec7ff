"""A trained model, ready for a user's images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self, overload

import torch

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.given_data import name_given_classes
from maskrcnn_benchmark.data.media.images import GivenImage, to_rgb
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.predictor import Model, Predictor
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.weights.trained import Trained

Overrides = Mapping[str, Any] | Iterable[Any]
"""Config values by key, or `KEY, VALUE, KEY, VALUE, ...`."""


class Detector:
    """Made by `Detector.load` or `fit`. Label `n` is `class_names[n - 1]`."""

    def __init__(self, cfg: Config, model: Model) -> None:
        self._predictor = Predictor(cfg, model)
        self.cfg, self.model, self.device = cfg, model, self._predictor.device
        self._classes = self._predictor.classes
        numbered = Classes.numbered(describe(cfg).class_count(cfg) or 1)
        self.classes = self._classes or numbered
        self.class_names = list(self.classes.names)
        self.results: dict[str, Metrics] = {}
        """After `fit`, the run's `results[dataset][task][metric]`."""

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        overrides: Overrides = (),
        *,
        device: str | torch.device | None = None,
        config_file: str | os.PathLike[str] | None = None,
    ) -> Self:
        """From a checkpoint, a run's folder, or an exported file.

        `config_file` takes the place of the config in the file, which older ones do not have.
        """
        words = as_words(overrides)
        if os.fspath(path).lower().endswith(".onnx"):
            if words or config_file or str(device or "cpu") != "cpu":
                raise InputError(
                    f"{path} holds its settings, and runs on the CPU. Export anew to change them."
                )
            exported = ExportedModel(os.path.expanduser(path))
            return cls(load_config(None, ["MODEL.DEVICE", "cpu"]), exported)
        words += ["MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", False]
        words += ["MODEL.DEVICE", str(device)] if device is not None else []
        trained = Trained(path, config_file, words)
        name_given_classes(trained.cfg, model := trained.build())
        return cls(trained.cfg, model)

    @overload
    def predict(  # type: ignore[overload-overlap]  # Text and arrays are iterable too.
        self, images: GivenImage, threshold: float = ..., features: bool = ...
    ) -> Prediction: ...

    @overload
    def predict(
        self, images: Iterable[GivenImage], threshold: float = ..., features: bool = ...
    ) -> list[Prediction]: ...

    def predict(self, images: Any, threshold: float = 0.5, features: bool = False) -> Any:
        """The detections that score `threshold` or more: for one image, or a list for several.

        An image is a path, a PIL image, or an RGB, grey or RGBA array with the channels last.
        """
        check_threshold(threshold)
        is_one = isinstance(images, str | bytes) or hasattr(images, "shape")
        if is_one or not isinstance(images, Iterable):
            return self._predict(images, threshold, features)
        return [self._predict(image, threshold, features) for image in images]

    def _predict(self, image: GivenImage, threshold: float, features: bool) -> Prediction:
        pixels = to_rgb(image)
        found = self._predictor.detect(pixels, features)
        if not found.has_field("scores"):  # A model of proposals only.
            found.add_field("scores", found.get_field("objectness"))
            found.add_field("labels", torch.ones(len(found), dtype=torch.int64))
        scores, labels = found.get_field("scores"), found.get_field("labels")
        # A head may have more outputs than the data had classes. Scoring leaves those out too.
        classes = self._classes or Classes.numbered(max([1, *labels.tolist()]))
        known = (labels >= 1) & (labels <= len(classes))
        wanted = (scores >= threshold) & known & found.bbox.isfinite().all(1)
        order = scores.argsort(descending=True, stable=True)
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        return Prediction(pixels, found[order[wanted[order]]], classes, name)

    def __repr__(self) -> str:
        names = ", ".join(self.class_names[:10]) + ", ..." * (len(self.class_names) > 10)
        return f"<Detector of {names} on {self.device}>"


def as_words(overrides: Overrides) -> list[Any]:
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides {overrides!r} as a dictionary, {{KEY: VALUE}}.")
    if isinstance(overrides, Mapping):
        overrides = [word for pair in flatten(overrides).items() for word in pair]
    return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in overrides]


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold}, but scores go from 0 to 1.")
