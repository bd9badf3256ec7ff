"""`Predict`, the one callable that gives detections, and its use on images in memory."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import merged_views
from maskrcnn_benchmark.data.loading.views import TestViews, augmentation
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.predicting.views import InViews
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.image_batch import ImageBatch, InputFormat
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype, select_device
from maskrcnn_benchmark.utils.wrappers import unwrap

Predict = Callable[[ImageBatch], list[BoxList]]
"""A model, an ONNX file, or test-time views around a model."""

Model = nn.Module | ExportedModel


@contextmanager
def evaluating(model: nn.Module) -> Iterator[Any]:
    """The bare model in evaluation mode. Afterwards each module has its own mode back."""
    modes = {module: module.training for module in model.modules()}
    searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with torch.no_grad():
            yield unwrap(model).eval()
    finally:
        torch.backends.cudnn.benchmark = searching  # Test shapes vary too much to search each.
        for module, training in modes.items():
            module.training = training


@contextmanager
def predicting(
    model: Model, device: torch.device, dtype: torch.dtype, views: TestViews | None = None
) -> Iterator[Predict]:
    """The model as a `Predict`. An ONNX file and `views` take images at their own size."""
    if isinstance(model, ExportedModel):
        yield model
        return
    with evaluating(model) as bare:
        detect = InViews(bare, views) if views else bare

        def predict(images: ImageBatch) -> list[BoxList]:
            with autocast(device, dtype):
                return detect(images)

        yield predict


class Predictor:
    """Prepares RGB images [H, W, 3] exactly as test images are, and detects in one at a time."""

    def __init__(self, cfg: Config, model: Model) -> None:
        if describe(cfg).classifies:
            raise InputError(
                "This model is a classifier, and finds no objects. Score it with `maskrcnn test`, "
                "or give it to a detector as MODEL.WEIGHT."
            )
        self.cfg, self.device = cfg, select_device(cfg.MODEL.DEVICE)
        self.model: Any = model.to(self.device).eval() if isinstance(model, nn.Module) else model
        self.classes = (
            model.classes if isinstance(model, ExportedModel) else classes_of_model(model)
        )
        self.dtype, self.views = (
            resolve_dtype(cfg.DTYPE, self.device),
            merged_views(cfg, self.classes),
        )
        self.resize = augmentation(cfg, False)
        if self.views or isinstance(model, ExportedModel):
            self.resize = replace(self.resize, min_sizes=(0,))

    def prepare(self, image: NDArray[np.uint8]) -> Any:
        """A batch of this one image, on the device."""
        form, multiple = InputFormat.of(self.cfg.INPUT), self.cfg.DATALOADER.SIZE_DIVISIBILITY
        return self.resize.batch(image, form, multiple).to(self.device)

    def __call__(self, image: NDArray[np.uint8]) -> BoxList:
        """Detections in the image's own pixels, on the CPU. Masks are those of their boxes."""
        return self.detect(image).resize((image.shape[1], image.shape[0]))

    def detect(self, image: NDArray[np.uint8], features: bool = False) -> BoxList:
        """Detections at the size that the model saw, on the CPU. `features` adds that field."""
        with ExitStack() as stack:
            predict = stack.enter_context(
                predicting(self.model, self.device, self.dtype, self.views)
            )
            passes = stack.enter_context(_recording_backbone(self.model)) if features else []
            (found,) = predict(self.prepare(image))
            if features:
                with autocast(self.device, self.dtype):
                    found.add_field("features", _box_features(self.model, *passes[0], found))
        return found.to("cpu")


@contextmanager
def _recording_backbone(model: Any) -> Iterator[list[tuple[Tensor, Sequence[Tensor]]]]:
    """Yields a list that gets the input and maps of the backbone's first pass in this thread."""
    if not isinstance(getattr(model, "backbone", None), nn.Module):
        raise InputError("This model has no `backbone` to pool features from. Leave them out.")
    passes: list[tuple[Tensor, Sequence[Tensor]]] = []
    thread = threading.get_ident()

    def record(module: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        if not passes and threading.get_ident() == thread:
            passes.append((inputs[0], output))

    with model.backbone.register_forward_hook(record):
        yield passes


def _box_features(model: nn.Module, x: Tensor, maps: Sequence[Tensor], found: BoxList) -> Tensor:
    """[R, D]: what a part's `box_features` gives, or else the mean of the maps over each box."""
    extract: Any = next(
        (m.box_features for m in model.modules() if hasattr(m, "box_features")), None
    )
    if extract is None:
        finest = 2 ** round(math.log2(max(x.shape[2:]) / max(maps[0].shape[2:])))
        extract = Pooler(7, [1 / (finest << level) for level in range(len(maps))], 2)
        extract.aligned = True
    pooled = extract(maps, Rois.of([found])).float()
    return pooled.mean((2, 3)) if pooled.dim() == 4 else pooled
