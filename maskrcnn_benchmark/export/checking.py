"""Compare an exported model in onnxruntime with the eager one.

Two libraries may round a resized pixel differently, and one such pixel can change what NMS keeps.
So the resized images are compared first, and the eager model is then given the graph's.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import ExportError
from maskrcnn_benchmark.export.graph import deciding_head
from maskrcnn_benchmark.export.onnx_file import MIN_SCORE, resizing_graph
from maskrcnn_benchmark.export.runtime import Session, Tensors
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_batch import ImageBatch

Image = NDArray[np.uint8]

_GREY_LEVELS = 2
"""An exact half can round either way, once in each direction."""
_TOLERANCES = {
    "labels": 0,
    "scores": 1e-3,
    "boxes": 0.1,
    "masks": 1e-2,
    "keypoints": 1.5,  # A peak can fall between two pixels.
    "keypoint_logits": 1e-2,
}
_IN_PIXELS = ("boxes", "keypoints")
"""Their tolerances are in pixels of the resized image."""
_PIXEL_NOISE, _LOGIT_NOISE = 0.01, 1e-4
"""What so little changes in the eager model's result was decided by rounding."""


def textured(height: int, width: int) -> Image:
    """Coloured ellipses on a grainy ground, the same each time."""
    rng = np.random.default_rng(0)
    ground = rng.integers(256, size=(6, 8, 3), dtype=np.uint8)
    image = cv2.resize(ground, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(12):
        centre = rng.uniform(0, (width, height)).tolist()
        axes = (rng.uniform(0.1, 0.4, 2) * min(height, width)).tolist()
        cv2.ellipse(
            image, (centre, axes, rng.uniform(0, 180)), rng.integers(256, size=3).tolist(), -1
        )
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)


def outputs_of(found: BoxList) -> Tensors:
    """The eager model's detections under the graph's names."""
    outputs = {"boxes": found.bbox} | {key: found.get_field(key) for key in ("scores", "labels")}
    if found.has_field("mask"):
        outputs["masks"] = found.get_field("mask")
    if found.has_field("keypoints"):
        points = found.get_field("keypoints")
        outputs["keypoints"] = points.keypoints[..., :2]
        outputs["keypoint_logits"] = points.get_field("logits")
    return outputs


def unmatched(first: Tensors, second: Tensors, pixel: float) -> int:
    """How many detections of either side have no like on the other. `pixel` scales tolerances."""
    counts = len(first["scores"]), len(second["scores"])
    alike = torch.ones(counts, dtype=torch.bool)
    for name, tolerance in _TOLERANCES.items():
        if name in first:
            rows, columns = alike.nonzero(as_tuple=True)
            gaps = (first[name][rows] - second[name][columns]).abs()[..., None].flatten(1)
            alike[rows, columns] = (gaps <= tolerance * (pixel if name in _IN_PIXELS else 1)).all(1)
    return sum(counts) - 2 * int(min(alike.any(0).sum(), alike.any(1).sum()))


@contextmanager
def _shaken(model: Any, batch: ImageBatch, seed: int, sign: int) -> Iterator[ImageBatch]:
    """`batch` with faint noise. Within the block, the logits that get ranked have some too."""
    generator = torch.Generator().manual_seed(seed)

    def shake(values: Any, size: float = _LOGIT_NOISE) -> Any:
        if isinstance(values, tuple):  # logits and box codes
            return shake(values[0]), values[1]
        if isinstance(values, list):
            return list(map(shake, values))
        return values + sign * size * torch.randn(values.shape, generator=generator)

    noisy = copy.copy(batch)
    noisy.pixels = shake(batch.pixels, _PIXEL_NOISE)
    with ExitStack() as hooks:
        for part in model.rpn.head, *(head.predictor for head in dict(model.roi_heads).values()):
            hooks.enter_context(part.register_forward_hook(lambda _, __, output: shake(output)))
        yield noisy


class _Comparison:
    def __init__(self, cfg: Config, model: Any, proto: Any) -> None:
        self.predictor = Predictor(cfg, model)
        self.detect = Session(proto.SerializeToString())
        self.resize = Session(resizing_graph(cfg).SerializeToString())

    def __call__(self, name: str, image: Image) -> tuple[int, str]:
        """The number of detections, and a line about them."""
        name = f"{name}, {image.shape[1]}x{image.shape[0]}"
        pixels = self.resize(image)["resized"]
        model, batch = self.predictor.model, self.predictor.prepare(image)
        height, width = batch.image_sizes[0]
        own = batch.pixels[0, :height, :width]
        if pixels.shape != own.shape or (pixels - own).abs().max() > _GREY_LEVELS:
            raise ExportError(f"On {name}, onnxruntime resizes otherwise than the eager model.")
        own.copy_(pixels)

        @torch.no_grad()
        def eager(given: ImageBatch) -> Tensors:
            return outputs_of(model(given)[0].resize((image.shape[1], image.shape[0])))

        wanted, found, pixel = eager(batch), self.detect(image), max(image.shape) / max(own.shape)
        count = len(found["scores"])
        if not (different := unmatched(wanted, found, pixel)):
            return count, f"{name}: {count} detections, as in the eager model"
        unsettled = 0
        for seed, sign in itertools.product((0, 1), (1, -1)):
            with _shaken(model, batch, seed, sign) as noisy:
                unsettled = max(unsettled, unmatched(wanted, eager(noisy), pixel))
        if different > 2 * unsettled:
            raise ExportError(
                f"On {name}, onnxruntime has {count} detections and the eager model "
                f"{len(wanted['scores'])}, and {different} of them have no match."
            )
        return count, f"{name}: {count} detections; they differ as little as rounding explains"


def check(cfg: Config, model: Any, proto: Any, image: Image | None = None) -> Iterator[str]:
    """A line for each image that passes. `cfg` asks for float32 on the CPU, and unpasted masks."""
    compare = _Comparison(cfg, model, proto)
    name, image = ("a textured image", textured(480, 640)) if image is None else ("--image", image)
    other_size = (301, 437) if image.shape[1] >= image.shape[0] else (437, 301)
    second = np.asarray(cv2.resize(image, other_size, interpolation=cv2.INTER_AREA), np.uint8)
    images = {name: image, "a second size": second, "a blank image": np.zeros_like(image)}
    total = 0
    for case in images.items():
        count, line = compare(*case)
        total += count
        yield line
    if not total:  # Two empty results would agree whatever the networks computed.
        model, proto = copy.deepcopy(model), copy.deepcopy(proto)
        head = deciding_head(model)
        head.rules = replace(head.rules, min_score=0.0)
        (stored,) = (value for value in proto.graph.initializer if value.name == MIN_SCORE)
        stored.raw_data = np.float32(0).tobytes()
        yield _Comparison(cfg, model, proto)(f"{name} without the score threshold", image)[1]
