"""Compare an exported model in onnxruntime with the eager one.

Two libraries may round a resized pixel differently, and one such pixel can change what NMS keeps.
So the resized images are compared first, and the eager model is then given the graph's.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import ExportError
from maskrcnn_benchmark.export.batching import batched
from maskrcnn_benchmark.export.onnx_file import outputs_of, resizing_graph, resizing_rule
from maskrcnn_benchmark.export.runtime import Session, Tensors
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.utils.imports import import_extra

Image = NDArray[np.uint8]

_GREY_LEVELS = 2
"""An exact half can round either way, once in each direction."""
_TOLERANCES = {
    "labels": 0,
    "scores": 1e-3,
    "boxes": 0.1,
    "masks": 1e-2,
    "mask_logits": 4e-2,  # as much as changes a probability by 1e-2
    "keypoints": 1.5,  # A peak can fall between two pixels.
    "keypoint_logits": 1e-2,
}
_IN_PIXELS = ("boxes", "keypoints")
"""Their tolerances are in pixels of the resized image."""
_PIXEL_NOISE, _LAYER_NOISE = 0.01, 1e-5
"""What so little changes in the eager model's result was decided by rounding."""
_LAYERS = (F.linear, F.conv2d, F.conv_transpose2d, torch.ops.maskrcnn.fused_conv2d.default)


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


class _Shaken(TorchFunctionMode):
    """Within this mode, convolutions and linear layers err a little, as another library's would."""

    def __init__(self, seed: int, sign: int) -> None:
        self.generator, self.sign = torch.Generator().manual_seed(seed), sign

    def noise(self, like: Tensor) -> Tensor:
        return self.sign * torch.randn(like.shape, generator=self.generator)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _LAYERS:
            result.mul_(1 + _LAYER_NOISE * self.noise(result))
        return result


class _WithoutThreshold(TorchFunctionMode):
    """Within this mode, and in the graph that `lowered` gives, `x > threshold` means `x > 0`."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("gt", "ge", "__gt__", "__ge__") and len(args) == 2:
            args = (args[0], 0.0) if self._is_threshold(args[0].dtype, args[1]) else args
        return func(*args, **(kwargs or {}))

    def _is_threshold(self, dtype: Any, value: Any) -> bool:
        is_scalar = dtype in (torch.float32, np.float32) and np.ndim(value) == 0
        return is_scalar and bool(np.float32(value) == np.float32(self.threshold))

    def lowered(self, proto: Any) -> Any:
        arrays, proto = import_extra("onnx", "export").numpy_helper, copy.deepcopy(proto)
        scalars = {v.name: arrays.to_array(v) for v in proto.graph.initializer if not v.dims}
        proto.graph.initializer.append(arrays.from_array(np.zeros((), np.float32), "no_threshold"))
        for node in proto.graph.node:
            if node.op_type in ("Greater", "GreaterOrEqual") and node.input[1] in scalars:
                value = scalars[node.input[1]]
                if self._is_threshold(value.dtype, value):
                    node.input[1] = "no_threshold"
        return proto


@contextmanager
def _running(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no other base in common.
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise ExportError(f"On {name}, onnxruntime fails: {cause}.") from error


class _Comparison:
    def __init__(self, cfg: Config, model: Any, proto: Any) -> None:
        self.model, self.rule = model, resizing_rule(cfg)
        self.form, self.multiple = InputFormat.of(cfg.INPUT), cfg.DATALOADER.SIZE_DIVISIBILITY
        self.detect = Session(proto.SerializeToString())
        self.resize = Session(resizing_graph(cfg).SerializeToString())

    def __call__(self, name: str, image: Image) -> tuple[int, str]:
        """The number of detections, and a line about them."""
        name = f"{name}, {image.shape[1]}x{image.shape[0]}"
        pixels = self.resize(image)["resized"].float()
        batch = self.rule.batch(image, self.form, self.multiple)
        height, width = batch.image_sizes[0]
        own = batch.pixels[0, :height, :width]
        if pixels.shape != own.shape or (pixels - own).abs().max() > _GREY_LEVELS:
            raise ExportError(f"On {name}, onnxruntime resizes otherwise than the eager model.")
        own.copy_(pixels)

        ratios = torch.tensor([image.shape[1] / width, image.shape[0] / height])

        @torch.no_grad()
        def eager(given: Tensor) -> Tensors:
            images = ImageBatch(given, batch.sizes, batch.image_sizes, self.form)
            return outputs_of(self.model(images)[0], ratios)

        wanted, pixel = eager(batch.pixels), max(image.shape) / max(own.shape)
        with _running(name):
            found = self.detect(image)
        count = len(found["scores"])
        if not (different := unmatched(wanted, found, pixel)):
            return count, f"{name}: {count} detections, as in the eager model"
        unsettled = 0
        for seed, sign in itertools.product((0, 1), (1, -1)):
            with _Shaken(seed, sign) as shaken:
                noisy = eager(batch.pixels + _PIXEL_NOISE * shaken.noise(batch.pixels))
            unsettled = max(unsettled, unmatched(wanted, noisy, pixel))
        if different > 2 * unsettled:
            raise ExportError(
                f"On {name}, onnxruntime has {count} detections and the eager model "
                f"{len(wanted['scores'])}, and {different} of them have no match."
            )
        return count, f"{name}: {count} detections; they differ as little as rounding explains"


def _cases(image: Image | None) -> dict[str, Image]:
    name, image = ("a textured image", textured(480, 640)) if image is None else ("--image", image)
    other_size = (301, 437) if image.shape[1] >= image.shape[0] else (437, 301)
    second = np.asarray(cv2.resize(image, other_size, interpolation=cv2.INTER_AREA), np.uint8)
    return {name: image, "a second size": second, "a blank image": np.zeros_like(image)}


def check(cfg: Config, model: Any, proto: Any, image: Image | None = None) -> Iterator[str]:
    """A line for each image that passes. `cfg` asks for float32 on the CPU, and unpasted masks."""
    model = copy.deepcopy(model).eval()
    compare = _Comparison(cfg, model, proto)
    images, total = _cases(image), 0
    for case in images.items():
        count, line = compare(*case)
        total += count
        yield line
    if not total:  # Two empty results would agree whatever the networks computed.
        mode = _WithoutThreshold(attrgetter(describe(cfg).threshold_key)(cfg))
        compare = _Comparison(cfg, model, mode.lowered(proto))
        name, image = next(iter(images.items()))
        with mode:
            _, line = compare(f"{name} without the score threshold", image)
        yield line


def check_batch(cfg: Config, single: Any, image: Image | None = None) -> str:
    """A line, if `batched(single)` gives the rows of `single` for images of mixed sizes."""
    images = list(_cases(image).values())
    sizes = [one.shape[:2] for one in images]
    padded = np.full((len(images), *np.max(sizes, 0), 3), 255, np.uint8)
    for place, one in zip(padded, images, strict=True):
        place[: one.shape[0], : one.shape[1]] = one
    wanted = Session(single.SerializeToString()).each(padded, sizes)
    if not any(len(rows["scores"]) for rows in wanted):
        single = _WithoutThreshold(attrgetter(describe(cfg).threshold_key)(cfg)).lowered(single)
        wanted = Session(single.SerializeToString()).each(padded, sizes)
    name = f"a batch of {len(images)} images of mixed sizes"
    with _running(name):
        found = Session(batched(single).SerializeToString()).each(padded, sizes)
    if different := sum(unmatched(*pair, 1) for pair in zip(wanted, found, strict=True)):
        raise ExportError(f"On {name}, {different} detections differ from those of single images.")
    return f"{name}: {sum(len(rows['scores']) for rows in found)} detections, as one by one"
