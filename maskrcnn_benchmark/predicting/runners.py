"""`Runner`, the one interface to a model that is either a torch module or an exported file."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TestViews
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.layers.prepared import PreparedWeights
from maskrcnn_benchmark.modeling.detector import classes_of_model
from maskrcnn_benchmark.predicting.to_host import to_host
from maskrcnn_benchmark.predicting.views import MultiViewDetector
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.utils.devices import autocast
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.storage import weights_checksum

Model = nn.Module | ExportedModel

Predict = Callable[[ImageBatch], list[BoxList]]
"""A function from a batch to each image's detections, such as a model or views around one."""


class Runner(Protocol):
    """What predicting and scoring ask of a model, whatever runs it. `runner_for` gives one."""

    @property
    def module(self) -> nn.Module | None:
        """The torch module without its wrappers, or None if the model has none."""

    @property
    def classes(self) -> Classes | None:
        """What the labels mean, if that is known."""

    @property
    def resizes_images(self) -> bool:
        """Whether the model does its own resizing, and so takes images at their own size."""

    def tasks(self, configured: tuple[str, ...]) -> tuple[str, ...]:
        """Return the tasks to score the model on, given those that the config describes."""

    def tiling(self, configured: Tiling) -> Tiling:
        """Return the config's tiling with the model's training scale and built-in limits."""

    def refuse_unsupported(self, cfg: Config) -> None:
        """Raise an InputError for test settings that this kind of model cannot follow."""

    def checksum(self) -> str:
        """Return a text that is the same for the same weights."""

    def notice_changes(self) -> None:
        """Forget what follows from weights whose values have changed since the last use."""

    def running(
        self, device: torch.device, dtype: torch.dtype, views: TestViews | None
    ) -> AbstractContextManager[Predict]:
        """Return a context in which the model is a `Predict`, using `dtype` and `views` if able."""


Capture = Callable[[nn.Module, torch.device], Predict]
"""Wraps a model in a `Predict` that may replay graphs of its weights as they are."""


def runner_for(model: Model, capture: Capture | None = None) -> Runner:
    """Wrap either kind of model in the interface that both share."""
    if isinstance(model, ExportedModel):
        return ExportedRunner(model)
    return EagerRunner(model, capture)


class EagerRunner:
    """The `Runner` of a torch module, which may be compiled or inside DistributedDataParallel.

    It keeps the module's prepared weights from one use to the next, until a weight changes.
    """

    resizes_images = False

    def __init__(self, model: nn.Module, capture: Capture | None = None) -> None:
        self.model = model
        self._capture = capture
        self._prepared: tuple[PreparedWeights, Predict] | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy prepares its own weights."""
        return EagerRunner, (self.model, self._capture)

    @property
    def module(self) -> nn.Module:
        """The model without its distributed wrapper."""
        return unwrap(self.model)

    @property
    def classes(self) -> Classes | None:
        return classes_of_model(self.model)

    def tasks(self, configured: tuple[str, ...]) -> tuple[str, ...]:
        """Return the `configured` tasks, since the module was built from that config."""
        return configured

    def tiling(self, configured: Tiling) -> Tiling:
        """Return the config's tiling with the module's training scale and number of queries."""
        return configured.for_model(self.module)

    def refuse_unsupported(self, cfg: Config) -> None:
        """Refuse nothing, since a module follows every test setting."""

    def checksum(self) -> str:
        """Return the checksum of the module's state dict."""
        return weights_checksum(self.model.state_dict())

    def notice_changes(self) -> None:
        """Drop outdated prepared weights. `running` notices only the writes that torch counts."""
        prepared = self._prepared
        if prepared and not prepared[0].have_same_values():
            self._prepared = None

    @contextmanager
    def running(
        self, device: torch.device, dtype: torch.dtype, views: TestViews | None
    ) -> Iterator[Predict]:
        """Yield the module as a `Predict`: in evaluation mode, in `dtype`, and over any `views`."""
        with evaluating(self.model) as bare:
            prepared = self._prepared
            if prepared is None or not prepared[0].are_of(bare):
                captured = self._capture(bare, device) if self._capture else bare
                prepared = PreparedWeights(bare), captured
                self._prepared = prepared
            weights, detect = prepared
            if views:
                detect = MultiViewDetector(bare, views)

            def predict(images: ImageBatch) -> list[BoxList]:
                """Detect in the images under autocast. The results are on the CPU."""
                with torch.no_grad(), autocast(device, dtype), weights.in_use():
                    results = detect(images)
                    are_boxes = len(results) > 0 and isinstance(results[0], BoxList)
                    return to_host(results) if are_boxes and device.type != "cpu" else results

            yield predict


@dataclass(frozen=True)
class ExportedRunner:
    """The `Runner` of an ONNX file, which brings its own classes, tasks and resizing."""

    model: ExportedModel
    module = None
    resizes_images = True

    @property
    def classes(self) -> Classes:
        return self.model.classes

    def tasks(self, configured: tuple[str, ...]) -> tuple[str, ...]:
        """Return the tasks for which the file has outputs, whatever the config describes."""
        return self.model.tasks

    def tiling(self, configured: Tiling) -> Tiling:
        """Return the config's tiling with the training scale and limits that the file states.

        Tiles that have a scale are no larger than a static file's input, so they keep that scale.
        """
        tiling = configured.for_model(self.model)
        canvas = self.model.session.canvas
        if canvas and tiling.resize.scale:
            width, height = map(min, tiling.tile, canvas)
            return replace(tiling, tile=(width, height))
        return tiling

    def refuse_unsupported(self, cfg: Config) -> None:
        """Raise an InputError for test settings that the file's graph cannot follow."""
        self.model.refuse_unsupported(cfg)

    def checksum(self) -> str:
        """Return the CRC-32 of the whole file, and the runtime."""
        source = self.model.source
        content = source.read_bytes() if isinstance(source, Path) else source
        return f"{zlib.crc32(content)} in {self.model.runtime}"

    def notice_changes(self) -> None:
        """Do nothing, since the file's weights are fixed."""

    def running(
        self, device: torch.device, dtype: torch.dtype, views: TestViews | None
    ) -> AbstractContextManager[Predict]:
        """Return a context that yields the file itself, whose graph fixes all three arguments."""
        return nullcontext(self.model)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the unwrapped model in evaluation mode, without gradients.

    Afterwards each module has its own mode back.
    """
    training = [module for module in model.modules() if module.training]
    was_benchmarking = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # Test shapes vary too much to search kernels for each.
    try:
        with torch.no_grad():
            yield unwrap(model).eval() if training else unwrap(model)
    finally:
        torch.backends.cudnn.benchmark |= was_benchmarking  # Another thread may have ended first.
        for module in training:
            module.training = True
