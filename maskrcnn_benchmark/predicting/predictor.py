"""From images in memory to their detections, prepared exactly as test images are."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.build import merged_views
from maskrcnn_benchmark.data.loading.views import augmentation, padded
from maskrcnn_benchmark.engine.detection import evaluating
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.predicting.box_features import box_features, recording_maps
from maskrcnn_benchmark.predicting.views import detect_in_views
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_batch import ImageBatch, InputFormat
from maskrcnn_benchmark.utils.devices import autocast, resolve_dtype, select_device
from maskrcnn_benchmark.utils.memory import keep_freed_pages


class Predictor:
    def __init__(self, cfg: Config, model: nn.Module) -> None:
        if describe(cfg).classifies:
            raise InputError(
                "This model is a classifier, and finds no objects. Score it with `maskrcnn test`, "
                "or give it to a detector as MODEL.WEIGHT."
            )
        self.cfg, self.device = cfg, select_device(cfg.MODEL.DEVICE)
        self.model, self.dtype = model.to(self.device).eval(), resolve_dtype(cfg.DTYPE, self.device)
        if self.device.type == "cpu":
            keep_freed_pages()
        self.views, self.resize = merged_views(cfg), augmentation(cfg, False)
        if self.views:
            self.resize = replace(self.resize, min_sizes=(0,))
        self.input_format, self.multiple = (
            InputFormat.of(cfg.INPUT),
            cfg.DATALOADER.SIZE_DIVISIBILITY,
        )

    def prepare(self, image: NDArray[np.uint8]) -> ImageBatch:
        """A batch of one RGB image [H, W, 3], on the device."""
        view = self.resize.draw((image.shape[1], image.shape[0]), np.random.default_rng(0))
        sizes: Sequence[Sequence[int]] = [view.size[::-1]]
        pixels = torch.zeros(1, *padded(sizes[0], self.multiple), image.shape[2], dtype=torch.uint8)
        view.render(np.ascontiguousarray(image), pixels.numpy()[0])
        on_device = pixels.to(self.device), torch.tensor(sizes, device=self.device).float()
        return ImageBatch(*on_device, sizes, self.input_format)

    def __call__(self, image: NDArray[np.uint8]) -> BoxList:
        """In the image's own pixels, on the CPU. Masks are still those of their boxes."""
        return self.detect(image).resize((image.shape[1], image.shape[0]))

    def detect(self, image: NDArray[np.uint8], features: bool = False) -> BoxList:
        """At the size that the model saw, on the CPU. `features` adds the field of that name."""
        with evaluating(self.model) as model, autocast(self.device, self.dtype):
            detect = partial(detect_in_views, model, self.views) if self.views else model
            with ExitStack() as stack:
                maps = stack.enter_context(recording_maps(model)) if features else []
                (found,) = detect(self.prepare(image))
            if features:
                found.add_field("features", box_features(self.cfg, model, maps, found))
        return found.to("cpu")
