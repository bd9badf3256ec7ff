"""Put a model together with test-time views, higher limits and tiles, to detect in any image."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.loading.build import merged_views
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TestViews
from maskrcnn_benchmark.data.media.images import Raster
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import DetectionNetwork
from maskrcnn_benchmark.modeling.detector.self_contained import is_self_contained
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.modeling.roi_heads.head import annotating_from
from maskrcnn_benchmark.predicting.crowds import RetryWithHigherLimits
from maskrcnn_benchmark.predicting.runners import Capture, Model, Predict, Runner, runner_for
from maskrcnn_benchmark.predicting.tiles import OneTimeWarnings, Tiler
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat, slice_images
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype, select_device

BackbonePass = tuple[Tensor, Sequence[Tensor]]
"""A backbone's input [1, C, H, W], and the maps that it gave."""


def predicting(
    model: Model,
    device: torch.device,
    dtype: torch.dtype,
    views: TestViews | None = None,
    tiling: Tiling | None = None,
) -> AbstractContextManager[Predict]:
    """A block that gives the model as a `Predict`.

    An ONNX file and `views` take images at their own size. With a `tiling`, which has the model's
    limits, an image that fills them is tried again with higher ones, or marked as cut.
    """
    return _running(runner_for(model), device, dtype, views, tiling)


@contextmanager
def _running(
    runner: Runner,
    device: torch.device,
    dtype: torch.dtype,
    views: TestViews | None,
    tiling: Tiling | None,
) -> Iterator[Predict]:
    """`predicting` with a runner that may have been used before."""
    with runner.running(device, dtype, views) as predict:
        if tiling:
            yield RetryWithHigherLimits(predict, runner.tiling(tiling).limits)
        else:
            yield predict


def tiler_for(
    model: Model,
    tiling: Tiling,
    predict: Predict,
    device: torch.device,
    has_views: bool,
    warnings: OneTimeWarnings,
) -> Tiler:
    """Return a `Tiler` around the `Predict` that `predicting` gave for this model."""
    runner = runner_for(model)
    # A model that does its own resizing either applies one factor, or resizes to the test size.
    zooms = runner.resizes_images and bool(tiling.resize.scale) and not tiling.resize.fixed_size
    return Tiler(
        tiling=runner.tiling(tiling),
        predict=predict,
        device=device,
        warnings=warnings,
        zoom=tiling.resize.scale if zooms else 1.0,
        resizes=has_views or (runner.resizes_images and not zooms),
    )


class Predictor:
    """Prepares RGB images [H, W, 3] exactly as test images are, and detects in them."""

    def __init__(self, cfg: Config, model: Model, capture: Capture | None = None) -> None:
        """Put the model on its device in eval mode, and set up its resizing, tiles and views."""
        if describe(cfg).classifies:
            raise InputError(
                "This model is a classifier, and finds no objects. Score it with `maskrcnn test`, "
                "or give it to a detector as MODEL.WEIGHT."
            )
        self.cfg = cfg
        self.model = model
        self.runner = runner_for(model, capture)
        self.device = select_device(cfg.MODEL.DEVICE)
        if self.runner.module is not None:
            self.runner.module.to(self.device).eval()
        self.classes = self.runner.classes
        self.dtype = resolve_dtype(cfg.DTYPE, self.device)
        self.views = merged_views(cfg, self.classes)
        self.tiling = self.runner.tiling(Tiling.of(cfg))
        self.warnings = OneTimeWarnings()
        self.resize = self.tiling.resize
        if self.views or self.runner.resizes_images:  # Images keep their own size.
            self.resize = replace(self.resize, min_sizes=(0,), fixed_size=None, scale=0.0)

    @property
    def batch_size(self) -> int:
        """How many images of one shape to detect in at once. A CPU gains nothing from several."""
        return 1 if self.device.type == "cpu" else self.tiling.batch_size

    def detects_side_by_side(self) -> bool:
        """Whether several threads may detect at once, and gain from that."""
        if torch.is_autocast_enabled("cpu"):  # The caller's own holds only in its thread.
            return False
        return self.device.type == "cpu" and self._is_self_contained()

    def _is_self_contained(self) -> bool:
        return self.runner.module is not None and is_self_contained(self.runner.module)

    def prepare(self, image: Raster) -> ImageBatch:
        """Resize and pad one image into a batch on the device."""
        return cast(ImageBatch, self._resized(image).to(self.device))

    def render(self, image: Raster) -> ImageBatch | None:
        """Resize and pad one image into a batch on the CPU. An image for tiles gives None."""
        return None if self.tiling.scales(_size_of(image)) else self._resized(image)

    def _resized(self, image: Raster) -> ImageBatch:
        resize = self.resize
        if math.prod(image.shape[:2]) > MAX_PIXELS:
            resize = replace(self.tiling.resize, scale=0.0)
        input_format = InputFormat.of(self.cfg.INPUT)
        return resize.batch(image, input_format, self.cfg.DATALOADER.SIZE_DIVISIBILITY)

    def __call__(self, image: NDArray[np.uint8]) -> BoxList:
        """Return the detections in the image's own pixels, on the CPU. Masks span their boxes."""
        return self.detect(image).resize(_size_of(image))

    def detect(
        self, image: Raster, features: bool = False, name: str = "An image", lowest: float = 0.0
    ) -> BoxList:
        """Return the detections on the CPU. Their size need not be the image's.

        `features` adds the field of that name. `name` is what warnings call the image. The masks
        and keypoints of detections that score less than `lowest` may mean nothing.
        """
        self.runner.notice_changes()
        rendered = self.render(image)
        if rendered is None:
            return self.detect_in_tiles(image, features, name)
        (found,) = self.detect_rendered([rendered], features, lowest)
        self.note_shrinking(image, name)
        return found

    def detect_rendered(
        self, rendered: Sequence[ImageBatch], features: bool, lowest: float
    ) -> list[BoxList]:
        """`detect` in one batch, for results of `render` that have one shape."""
        batch = ImageBatch(
            torch.cat([image.pixels for image in rendered]),
            torch.cat([image.sizes for image in rendered]),
            [image.image_sizes[0] for image in rendered],
            rendered[0].input_format,
        )
        if lowest and not self._is_self_contained():
            lowest = 0.0
        with self._predicting(features) as predict, annotating_from(lowest):
            results = predict(cast(ImageBatch, batch.to(self.device)))
        return [found.to("cpu") for found in results]

    def detect_in_tiles(
        self, image: Raster, features: bool, name: str, stopped: threading.Event | None = None
    ) -> BoxList:
        """`detect` for an image that is not rendered whole. It gives up once `stopped` is set.

        All detections get their masks, since a weak piece of an object may join a strong one.
        """
        with self._predicting(features) as predict:

            def unless_stopped(tiles: ImageBatch) -> list[BoxList]:
                if stopped and stopped.is_set():
                    raise CancelledError
                return predict(tiles)

            has_views = self.views is not None
            tiler = tiler_for(
                self.model, self.tiling, unless_stopped, self.device, has_views, self.warnings
            )
            return tiler(image, name)

    def note_shrinking(self, image: Raster, name: str) -> None:
        """Warn if an image that was seen whole is much shrunk, and might gain from tiles."""
        tiler = Tiler(self.tiling, lambda _: [], self.device, self.warnings)
        tiler.note_shrinking(name, _size_of(image))

    @contextmanager
    def _predicting(self, features: bool) -> Iterator[Predict]:
        """Yield the model as a `Predict`, which with `features` adds the field of that name."""
        with _running(self.runner, self.device, self.dtype, self.views, self.tiling) as predict:
            yield partial(self._predict_with_features, predict) if features else predict

    def _predict_with_features(self, predict: Predict, images: ImageBatch) -> list[BoxList]:
        """Call `predict`, and give each detection a vector in the field `features`.

        The vector is the family's own if it has one, and is otherwise pooled from the backbone.
        """
        module = self.runner.module
        if isinstance(module, DetectionNetwork) and module.features_field:
            results = predict(images)
            for found in results:
                found.add_field("features", found.get_field(module.features_field))
            return results

        backbone = getattr(module, "backbone", None)
        if module is None or not isinstance(backbone, nn.Module):
            raise InputError("This model has no `backbone` to pool features from. Leave them out.")
        results = []
        for row in range(len(images.image_sizes)):
            with _recording_first_pass(backbone) as passes:
                (found,) = predict(cast(ImageBatch, slice_images(images, slice(row, row + 1))))
            with autocast(self.device, self.dtype):
                vectors = _box_features(module, passes[0], found.to(self.device))
            found.add_field("features", vectors.cpu())
            results.append(found)
        return results


def _size_of(image: Raster) -> tuple[int, int]:
    """The width and the height of an image."""
    return image.shape[1], image.shape[0]


@contextmanager
def _recording_first_pass(backbone: nn.Module) -> Iterator[list[BackbonePass]]:
    """Yield a list that gets the input and the maps of the backbone's first pass in this thread."""
    passes: list[BackbonePass] = []
    thread = threading.get_ident()

    def record(module: nn.Module, inputs: Sequence[Tensor], maps: Sequence[Tensor]) -> None:
        """Keep the input and the feature maps of this thread's first pass through the module."""
        if not passes and threading.get_ident() == thread:
            passes.append((inputs[0], maps))

    with backbone.register_forward_hook(record):
        yield passes


def _box_features(model: nn.Module, backbone_pass: BackbonePass, found: BoxList) -> Tensor:
    """Return a feature vector [R, D] for each box.

    The vectors come from the first part of the model that has a method `box_features`, or else are
    the means of the backbone's maps over the boxes.
    """
    pixels, maps = backbone_pass
    methods = (getattr(part, "box_features", None) for part in model.modules())
    extract: Callable[[Sequence[Tensor], Rois], Tensor] | None = next(filter(None, methods), None)
    if extract is None:
        finest_stride = 2 ** round(math.log2(max(pixels.shape[2:]) / max(maps[0].shape[2:])))
        scales = [1 / (finest_stride << level) for level in range(len(maps))]
        pooler = Pooler(output_size=7, scales=scales, sampling_ratio=2)
        pooler.aligned = True
        extract = pooler
    pooled = extract(maps, Rois.of([found])).float()
    return pooled.mean((2, 3)) if pooled.dim() == 4 else pooled
