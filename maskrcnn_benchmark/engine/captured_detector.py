"""Replay the part of a detector whose shapes are fixed, as a CUDA graph for each shape of batch.

That part is the backbone with the RPN and the box head, or with RetinaNet's head. It launches most
of a pass's kernels, so on a GPU the host would otherwise decide the speed.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import nn

from maskrcnn_benchmark.engine.steps import graphs
from maskrcnn_benchmark.layers import pyramid_pooling
from maskrcnn_benchmark.layers.nms import KERNEL as NMS_KERNEL
from maskrcnn_benchmark.modeling.detector.family import BOXES
from maskrcnn_benchmark.modeling.detector.retinanet import AnchorNetwork, FixedPart
from maskrcnn_benchmark.modeling.detector.self_contained import is_self_contained
from maskrcnn_benchmark.modeling.suppression import candidates_factor
from maskrcnn_benchmark.predicting.runners import Predict
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch

logger = logging.getLogger(__name__)

_EAGER_PASSES = 2
"""A shape is captured when it has come more often than this, since a capture takes time too."""
_MOST_GRAPHS = 8


def captured(model: nn.Module, device: torch.device) -> Predict:
    """Return the model as a `CapturedDetector` if graphs can serve it, and otherwise as it is."""
    is_anchored = isinstance(model, AnchorNetwork) and model.outputs.task == BOXES
    if not (is_anchored and graphs.can_capture(device)):
        return model
    assert isinstance(model, AnchorNetwork)
    kernels = NMS_KERNEL, pyramid_pooling.FORWARD
    if any(kernel.fallback_cause(device) for kernel in kernels):  # Their twins wait for the device.
        return model
    return CapturedDetector(model, device)


class _Graph(NamedTuple):
    """The `images` that a graph reads, and what replays it."""

    images: ImageBatch
    replay: Callable[[], FixedPart]

    def run(self, images: ImageBatch) -> FixedPart:
        self.images.pixels.copy_(images.pixels)
        self.images.sizes.copy_(images.sizes)
        return self.replay()


class CapturedDetector:
    """A `Predict` for a model whose weights stay as they are.

    Each graph's first replay must give what the model gives eagerly. After any failure, all graphs
    are dropped, and the model runs eagerly.
    """

    def __init__(self, model: AnchorNetwork, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._recorder: graphs.Recorder | None = None
        self._sightings: Counter[Hashable] = Counter()
        self._lock = threading.Lock()
        """Held from a replay until its results have been read, since the next overwrites them."""
        self.graphs: dict[Hashable, _Graph] = {}
        self.failure = ""
        """Why graphs are no longer used, if they are not."""

    def __call__(self, images: ImageBatch) -> list[BoxList]:
        are_bytes = isinstance(images, ImageBatch) and images.normalised is None
        is_usual = are_bytes and candidates_factor() == 1
        if self.failure or not is_usual or not is_self_contained(self._model):
            return self._model(images)
        kind = self._device.type
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = images.pixels.shape, precision
        with self._lock:
            self._sightings[key] += 1
            is_due = self._sightings[key] > _EAGER_PASSES and len(self.graphs) < _MOST_GRAPHS
            if key in self.graphs:
                return self._model.detect_from(self.graphs[key].run(images))
            part = self._model.fixed_part(images)
            if is_due and not self.failure:
                self._capture(key, images, part)
            return self._model.detect_from(part)

    def _capture(self, key: Hashable, images: ImageBatch, expected: FixedPart) -> None:
        """Capture a graph on other pixels and sizes, and keep it if it replays as `expected`."""
        sizes = (images.sizes - 1).clamp(min=1)
        own = ImageBatch(~images.pixels, sizes, images.image_sizes, images.input_format)
        try:
            self._recorder = self._recorder or graphs.Recorder(self._device)
            self._recorder.warm_up(lambda: self._model.fixed_part(own))
            graph = _Graph(own, self._recorder.capture(lambda: self._model.fixed_part(own)))
            self.graphs[key] = graph
            torch.testing.assert_close(
                graph.run(images).tensors(), expected.tensors(), equal_nan=True
            )
        except AssertionError:
            self._give_up("a replay differs from the eager model")
        except RuntimeError as error:
            first_line = str(error.__context__ or error).partition("\n")[0]
            self._give_up(f"capture failed with {first_line}")

    def _give_up(self, cause: str) -> None:
        logger.warning("Going on without CUDA graphs, since %s", cause)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.failure = cause
        self.graphs.clear()
        self._recorder = None
