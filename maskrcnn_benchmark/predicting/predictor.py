"""`Predict`, the one callable that gives detections: a model, or test-time views around one."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.loading.build import merged_views
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TestViews, resized_size
from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.modeling.detector import classes_of_model, describe
from maskrcnn_benchmark.modeling.detector.family import DetectionNetwork
from maskrcnn_benchmark.modeling.detector.hub import HubDetector
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.modeling.suppression import Suppressor
from maskrcnn_benchmark.predicting.crowds import LookingAgain
from maskrcnn_benchmark.predicting.tiles import Notes, Tiler
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.fields import MaskEncoding, mask_encoding
from maskrcnn_benchmark.structures.image_list import (
    ImageBatch,
    ImageList,
    InputFormat,
    slice_images,
    to_image_list,
)
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype, select_device
from maskrcnn_benchmark.utils.wrappers import unwrap

Predict = Callable[[ImageBatch], list[BoxList]]
"""A model, an ONNX file, or test-time views around a model."""

Model = nn.Module | ExportedModel


@dataclass(frozen=True)
class InViews:
    """A `Predict` that suppresses together what it finds in several views of each image.

    It takes images at their own size. Its results have the first view's size.
    """

    model: Any
    views: TestViews

    def __call__(self, images: ImageList) -> list[BoxList]:
        has_seam = isinstance(self.model, DetectionNetwork) and self.model.offers_candidates()
        merge = self._merge_candidates if has_seam else self._merge_detections
        pairs = zip(images.tensors, images.image_sizes, strict=True)
        return [merge(image[:, :height, :width]) for image, (height, width) in pairs]

    def _shown(self, image: Tensor) -> Iterator[tuple[ImageList, bool]]:
        """Each view as a batch, and whether it is mirrored."""
        for short, long, mirrored in self.views.views:
            size = resized_size(image.shape[2], image.shape[1], short, long)
            smoothly = self.views.antialias
            view = F.interpolate(image[None], size[::-1], mode="bilinear", antialias=smoothly)[0]
            view = view.flip(2) if mirrored else view
            yield to_image_list([view], self.views.size_divisible), mirrored

    def _merge_candidates(self, image: Tensor) -> BoxList:
        """Masks and keypoints are then predicted once, from the first view."""
        found: list[tuple[Rois, bool]] = []
        for batch, mirrored in self._shown(image):
            features = self.model.features(batch)
            if not found:
                first_features = features
            found.append((self.model.candidates(batch, features), mirrored))
        return self.model.finish(first_features, _joined(found))[0]

    def _merge_detections(self, image: Tensor) -> BoxList:
        """For a model that can only be called whole. Each detection keeps its view's fields."""
        results = [(self.model(batch)[0], mirrored) for batch, mirrored in self._shown(image)]
        first = results[0][0]
        if first.has_field("keypoints"):  # Which points swap in a mirror is not the model's to say.
            results = [(found, mirrored) for found, mirrored in results if not mirrored]
        views = []
        for found, mirrored in results:
            fields = _tensor_fields(found, mirrored, first.size)
            views.append((replace(Rois.of([found]), fields=fields), mirrored))
        suppress = Suppressor(self.views.nms_threshold, self.views.limit)
        (merged,) = suppress(_joined(views)).boxlists()
        if first.has_field("keypoints"):
            points = type(first.get_field("keypoints"))(merged.get_field("keypoints"), first.size)
            merged.add_field("keypoints", points)
        return merged


def _tensor_fields(found: BoxList, mirrored: bool, size: Sequence[int]) -> dict[str, Tensor]:
    """The fields as they would be in an upright view of this (width, height)."""
    fields = {name: v for name, v in found.extra_fields.items() if isinstance(v, Tensor)}
    if (masks := fields.get("mask")) is not None:
        if mask_encoding(found) is MaskEncoding.IMAGE_BITMAP:
            masks = F.interpolate(masks.byte(), (size[1], size[0])).to(masks.dtype)
        fields["mask"] = masks.flip(3) if mirrored else masks
    if mirrored and "mask_logits" in fields:
        fields["mask_logits"] = fields["mask_logits"].flip(2)
    if found.has_field("keypoints"):
        fields["keypoints"] = found.get_field("keypoints").resize(size).keypoints
    return fields


def _joined(views: Sequence[tuple[Rois, bool]]) -> Rois:
    """The RoIs of all views of one image, mirrored back and in the first view's pixels."""
    first, placed = views[0][0], []
    for rois, mirrored in views:
        boxes = rois.boxes.clone()
        if mirrored:
            boxes[:, 0::2] = rois.sizes[0, 1] - rois.pixels.extent - rois.boxes[:, 0::2].flip(1)
        placed.append(replace(rois, boxes=boxes * (first.sizes / rois.sizes).flip(1).repeat(1, 2)))
    columns = ("boxes", "valid", "images", "ranks")
    joined: Any = {name: torch.cat([getattr(rois, name) for rois in placed]) for name in columns}
    fields = {name: torch.cat([rois.fields[name] for rois in placed]) for name in first.fields}
    return replace(first, **joined, fields=fields)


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
    model: Model,
    device: torch.device,
    dtype: torch.dtype,
    views: TestViews | None = None,
    tiling: Tiling | None = None,
) -> Iterator[Predict]:
    """The model as a `Predict`. An ONNX file and `views` take images at their own size.

    With a `tiling`, which has the model's limits, a crowded image is looked at again or marked.
    """
    with ExitStack() as stack:
        bare = model if isinstance(model, ExportedModel) else stack.enter_context(evaluating(model))
        is_exported = isinstance(bare, ExportedModel)
        detect = InViews(bare, views) if views and not is_exported else bare

        def predict(images: ImageBatch) -> list[BoxList]:
            with autocast(device, torch.float32 if is_exported else dtype):
                return detect(images)

        yield LookingAgain(predict, tiling.for_model(bare).limits) if tiling else predict


def tiler_for(
    model: Any,
    tiling: Tiling,
    predict: Predict,
    device: torch.device,
    has_views: bool,
    notes: Notes,
) -> Tiler:
    """Tiles around the `Predict` that `predicting` gave for this model."""
    is_exported = isinstance(model, ExportedModel)
    zoom = tiling.resize.scale if is_exported and not tiling.resize.fixed_size else 0.0
    resizes = has_views or (is_exported and not zoom)
    return Tiler(
        tiling.for_model(model if is_exported else unwrap(model)),
        predict,
        device,
        notes,
        zoom or 1.0,
        resizes,
    )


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
        self.tiling, self.notes = Tiling.of(cfg).for_model(model), Notes()
        self.resize = self.tiling.resize
        if self.views or isinstance(model, ExportedModel):
            self.resize = replace(self.resize, min_sizes=(0,), fixed_size=None, scale=0.0)

    def prepare(self, image: Raster) -> Any:
        """A batch of this one image, on the device."""
        form, multiple = InputFormat.of(self.cfg.INPUT), self.cfg.DATALOADER.SIZE_DIVISIBILITY
        resize = self.resize
        if math.prod(image.shape[:2]) > MAX_PIXELS:
            resize = replace(self.tiling.resize, scale=0.0)
        return resize.batch(image, form, multiple).to(self.device)

    def __call__(self, image: NDArray[np.uint8]) -> BoxList:
        """Detections in the image's own pixels, on the CPU. Masks are those of their boxes."""
        return self.detect(image).resize((image.shape[1], image.shape[0]))

    def detect(self, image: Raster, features: bool = False, name: str = "An image") -> BoxList:
        """Detections on the CPU, at any size. `features` adds that field."""
        size = image.shape[1], image.shape[0]
        with predicting(self.model, self.device, self.dtype, self.views, self.tiling) as predict:
            predict = partial(self._with_features, predict) if features else predict
            has_views = self.views is not None
            tiler = tiler_for(self.model, self.tiling, predict, self.device, has_views, self.notes)
            if tiler.tiling.scales(size):
                return tiler(image, name)
            found = predict(self.prepare(image))[0].to("cpu")
        tiler.note_shrinking(name, size)
        return found

    def _with_features(self, predict: Predict, images: ImageBatch) -> list[BoxList]:
        if isinstance(self.model, HubDetector):
            results = predict(images)
            features = [found.get_field("query_features") for found in results]
        else:
            results, features = [], []
            for row in range(len(images.image_sizes)):
                with _recording_backbone(self.model) as passes:
                    results += predict(cast(ImageBatch, slice_images(images, slice(row, row + 1))))
                with autocast(self.device, self.dtype):
                    features.append(_box_features(self.model, *passes[0], results[-1]))
        for found, values in zip(results, features, strict=True):
            found.add_field("features", values)
        return results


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
