"""Compare an exported model with the eager one, in onnxruntime and in any other runtime.

Another build of Pillow or OpenCV may round a pixel otherwise, which can change what NMS keeps.
So the resized images are compared first, and the eager model is then given the graph's.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.loading.views import padded
from maskrcnn_benchmark.errors import ExportError
from maskrcnn_benchmark.export.batching import batched
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.export.engines import ONNXRUNTIME, cause_of
from maskrcnn_benchmark.export.extent import ignoring_padding
from maskrcnn_benchmark.export.resizing import resizing_graph, resizing_rule
from maskrcnn_benchmark.export.runtime import Session, Tensors
from maskrcnn_benchmark.export.tracing import outputs_of
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.structures.image_list import ImageBatch, InputFormat
from maskrcnn_benchmark.utils.imports import import_extra

if TYPE_CHECKING:
    from onnx import ModelProto

Image = NDArray[np.uint8]

_GREY_LEVELS = 2
"""How far resized pixels may differ. An exact half can round either way, once on each axis."""
_TOLERANCES = {
    "labels": 0,
    "scores": 1e-3,
    "boxes": 0.1,
    "masks": 1e-2,
    "mask_logits": 4e-2,  # as much as changes a probability by 1e-2
    "keypoints": 1.5,  # A peak can fall between two pixels.
    "keypoint_logits": 1e-2,
    "obb": 0.1,
}
_IN_PIXELS = ("boxes", "keypoints", "obb")
"""The outputs whose tolerances are in pixels of the resized image."""
_PIXEL_NOISE = 0.01
_LAYER_NOISE = 1e-5
"""Whatever such slight noise changes in the eager model's result was decided by rounding."""
_LAYERS = (F.linear, F.conv2d, F.conv_transpose2d, torch.ops.maskrcnn.fused_conv2d.default)
_COMPARISONS = ("gt", "ge", "__gt__", "__ge__")


def textured(height: int, width: int) -> Image:
    """Draw a test image of coloured ellipses on a grainy ground, the same each time."""
    rng = np.random.default_rng(0)
    ground = rng.integers(256, size=(6, 8, 3), dtype=np.uint8)
    image = cv2.resize(ground, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(12):
        centre = rng.uniform(0, (width, height)).tolist()
        axes = (rng.uniform(0.1, 0.4, 2) * min(height, width)).tolist()
        angle = rng.uniform(0, 180)
        colour = rng.integers(256, size=3).tolist()
        cv2.ellipse(image, (centre, axes, angle), colour, -1)
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)


def unmatched(first: Tensors, second: Tensors, pixel: float) -> int:
    """Count the detections of either side that have no match within tolerance on the other.

    `pixel` is the size of one of the resized image's pixels, in the units of the boxes.
    """
    counts = len(first["scores"]), len(second["scores"])
    alike = torch.ones(counts, dtype=torch.bool)
    for name, tolerance in _TOLERANCES.items():
        if name in first:
            rows, columns = alike.nonzero(as_tuple=True)
            gaps = (first[name][rows] - second[name][columns]).abs()[..., None].flatten(1)
            unit = pixel if name in _IN_PIXELS else 1
            alike[rows, columns] = (gaps <= tolerance * unit).all(1)
    return sum(counts) - 2 * int(min(alike.any(0).sum(), alike.any(1).sum()))


class _NoisyLayers(TorchFunctionMode):
    """A mode in which convolutions and linear layers err a little, as another library's would."""

    def __init__(self, seed: int, sign: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.sign = sign

    def noise(self, like: Tensor) -> Tensor:
        """Draw standard normal noise of this shape, with the mode's seed and sign."""
        return self.sign * torch.randn(like.shape, generator=self.generator)

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """Call the torch function, and add relative noise to its result if it is a layer."""
        result = func(*args, **(kwargs or {}))
        if func in _LAYERS:
            result.mul_(1 + _LAYER_NOISE * self.noise(result))
        return result


class _WithoutThreshold(TorchFunctionMode):
    """A mode in which `x > threshold` means `x > 0`, so that a model keeps detections of any score.

    `applied_to` makes the same change in an ONNX graph.
    """

    def __init__(self, cfg: Config) -> None:
        self.threshold: float = attrgetter(describe(cfg).threshold_key)(cfg)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor | float] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """Call the torch function, with 0 in place of the score threshold in a comparison."""
        if getattr(func, "__name__", "") in _COMPARISONS and len(args) == 2:
            values, bound = args
            if isinstance(values, Tensor) and self._is_threshold(values.dtype, bound):
                args = (values, 0.0)
        return func(*args, **(kwargs or {}))

    def _is_threshold(self, dtype: object, value: Tensor | NDArray[np.generic] | float) -> bool:
        """Whether a comparison of this `dtype` is of float32 values with the score threshold."""
        is_scalar = dtype in (torch.float32, np.float32) and np.ndim(value) == 0
        return is_scalar and bool(np.float32(value) == np.float32(self.threshold))

    def applied_to(self, proto: "ModelProto") -> "ModelProto":
        """Return a copy of an ONNX model that compares with 0 in place of the score threshold."""
        arrays = import_extra("onnx", "export").numpy_helper
        proto = copy.deepcopy(proto)
        scalars = {v.name: arrays.to_array(v) for v in proto.graph.initializer if not v.dims}
        proto.graph.initializer.append(arrays.from_array(np.zeros((), np.float32), "no_threshold"))
        for node in proto.graph.node:
            if node.op_type in ("Greater", "GreaterOrEqual") and node.input[1] in scalars:
                value = scalars[node.input[1]]
                if self._is_threshold(value.dtype, value):
                    node.input[1] = "no_threshold"
        return proto


class RuntimeMismatch(ExportError):
    """A runtime computes something other than the eager model does."""

    def __init__(self, runtime: str, message: str) -> None:
        super().__init__(message)
        self.runtime = runtime


@contextmanager
def _explaining_runtime_errors(runtime: str, name: str) -> Iterator[None]:
    """Turn any error of a runtime into an ExportError that names the image it failed on."""
    try:
        yield
    except Exception as error:  # The runtimes' errors have no other base in common.
        raise RuntimeMismatch(runtime, f"On {name}, {runtime} fails: {cause_of(error)}.") from error


class _Comparison:
    """Compares an eager model with its ONNX model in some runtimes, on one image at a time."""

    def __init__(
        self, cfg: Config, model: nn.Module, proto: "ModelProto", runtimes: Sequence[str]
    ) -> None:
        """Open sessions for the exported detector, and for its resizing graph if it has one."""
        self.model = model
        self.rule = resizing_rule(cfg)
        self.input_format = InputFormat.of(cfg.INPUT)
        self.size_divisible = cfg.DATALOADER.SIZE_DIVISIBILITY
        content = proto.SerializeToString()
        self.sessions = {}
        for runtime in runtimes:
            with _explaining_runtime_errors(runtime, "loading"):
                self.sessions[runtime] = Session(content, runtime)
        self.canvas = self.sessions[runtimes[0]].canvas
        self.resize = None if self.canvas else Session(resizing_graph(cfg).SerializeToString())

    def _resized(self, name: str, image: Image) -> ImageBatch:
        """The batch that the graph makes of an image. It must be like the eager model's own."""
        assert self.resize is not None
        graph_pixels = self.resize(image)["resized"].float()
        batch = self.rule.batch(image, self.input_format, self.size_divisible)
        height, width = batch.image_sizes[0]
        pixels = batch.pixels[0, :height, :width]
        if graph_pixels.shape != pixels.shape or (graph_pixels - pixels).abs().max() > _GREY_LEVELS:
            raise ExportError(f"On {name}, onnxruntime resizes otherwise than the eager model.")
        pixels.copy_(graph_pixels)
        return batch

    def _on_canvas(self, canvas: Canvas, image: Image) -> ImageBatch:
        """The batch of an image that fits into a static file's input, padded as in that file."""
        height, width, channels = image.shape
        sides = padded(canvas[::-1], self.size_divisible)
        pixels = torch.zeros(1, *sides, channels, dtype=torch.uint8)
        pixels[0, :height, :width] = torch.from_numpy(image)
        sizes = [(height, width)]
        return ImageBatch(pixels, torch.tensor(sizes).float(), sizes, self.input_format)

    def __call__(self, name: str, image: Image) -> tuple[int, str]:
        """Return the number of detections and a line about them, or raise if the models differ."""
        if self.canvas:
            image = self.canvas.fit(image, self.rule)
        name = f"{name}, {image.shape[1]}x{image.shape[0]}"
        batch = self._on_canvas(self.canvas, image) if self.canvas else self._resized(name, image)
        height, width = batch.image_sizes[0]
        ratios = torch.tensor([image.shape[1] / width, image.shape[0] / height])
        pixel = max(image.shape[:2]) / max(height, width)

        @torch.no_grad()
        def run_eager_model(given: Tensor) -> Tensors:
            """The PyTorch model's outputs for these pixels, in the form of the exported ones."""
            images = ImageBatch(given, batch.sizes, batch.image_sizes, self.input_format)
            if not self.canvas:
                return outputs_of(self.model(images)[0], ratios)
            with ignoring_padding(self.model, images, self.size_divisible):
                return outputs_of(self.model(images)[0], ratios)

        def changes_by_noise() -> Iterator[int]:
            """For each of a few draws of faint noise, how many detections it changes."""
            for seed, sign in itertools.product((0, 1), (1, -1)):
                with _NoisyLayers(seed, sign) as mode:
                    noisy = run_eager_model(batch.pixels + _PIXEL_NOISE * mode.noise(batch.pixels))
                yield unmatched(wanted, noisy, pixel)

        wanted = run_eager_model(batch.pixels)
        count = len(wanted["scores"])
        different = {}
        counts = {}
        for runtime, session in self.sessions.items():
            with _explaining_runtime_errors(runtime, name):
                found = session(image)
            counts[runtime] = len(found["scores"])
            different[runtime] = unmatched(wanted, found, pixel)
        most = max(different.values())
        if not most:
            return count, f"{name}: {count} detections, as in the eager model"
        allowed = 0
        for changed in changes_by_noise():
            allowed = max(allowed, 2 * changed)
            if most <= allowed:
                line = f"{name}: {count} detections; they differ as little as rounding explains"
                return count, line
        runtime = next(runtime for runtime in different if different[runtime] > allowed)
        raise RuntimeMismatch(
            runtime,
            f"On {name}, {runtime} has {counts[runtime]} detections and the eager model {count}, "
            f"and {different[runtime]} of them have no match.",
        )


def _test_images(cfg: Config, image: Image | None) -> dict[str, Image]:
    """Return the images to check on, by name: `image` or a drawn one, a resized copy, a blank."""
    name = "--image"
    if image is None:
        name = "a textured image"
        colours = np.arange(InputFormat.of(cfg.INPUT).channels) % 3
        image = textured(480, 640).take(colours, axis=2)
    other_size = (301, 437) if image.shape[1] >= image.shape[0] else (437, 301)
    planes = cv2.split(image)  # OpenCV averages over areas in at most four channels at once.
    second = np.dstack([cv2.resize(p, other_size, interpolation=cv2.INTER_AREA) for p in planes])
    return {
        name: image,
        "a second size": second.astype(np.uint8),
        "a blank image": np.zeros_like(image),
    }


def check(
    cfg: Config,
    model: nn.Module,
    proto: "ModelProto",
    image: Image | None = None,
    runtimes: Sequence[str] = (ONNXRUNTIME,),
) -> Iterator[str]:
    """Check that an ONNX model detects what the eager one does, and yield a line for each image.

    A difference raises an ExportError. `cfg` asks for float32 on the CPU, and unpasted masks.
    """
    model = copy.deepcopy(model).eval()
    compare = _Comparison(cfg, model, proto, runtimes)
    images = _test_images(cfg, image)
    total = 0
    for name, pixels in images.items():
        count, line = compare(name, pixels)
        total += count
        yield line
    if not total:  # Two empty results would agree whatever the networks computed.
        mode = _WithoutThreshold(cfg)
        compare = _Comparison(cfg, model, mode.applied_to(proto), runtimes)
        name, pixels = next(iter(images.items()))
        with mode:
            _, line = compare(f"{name} without the score threshold", pixels)
        yield line


def check_batch(cfg: Config, single: "ModelProto", image: Image | None = None) -> str:
    """Check that `batched(single)` gives the rows of `single` for images of mixed sizes.

    Returns a line that says so, or raises an ExportError.
    """
    images = list(_test_images(cfg, image).values())
    sizes = [one.shape[:2] for one in images]
    height, width = np.max(sizes, 0)
    filled = np.full((len(images), height, width, images[0].shape[2]), 255, np.uint8)
    for slot, one in zip(filled, images, strict=True):
        slot[: one.shape[0], : one.shape[1]] = one
    wanted = Session(single.SerializeToString()).run_batch(filled, sizes)
    if not any(len(rows["scores"]) for rows in wanted):
        single = _WithoutThreshold(cfg).applied_to(single)
        wanted = Session(single.SerializeToString()).run_batch(filled, sizes)
    name = f"a batch of {len(images)} images of mixed sizes"
    with _explaining_runtime_errors(ONNXRUNTIME, name):
        found = Session(batched(single).SerializeToString()).run_batch(filled, sizes)
    pairs = zip(wanted, found, strict=True)
    different = sum(unmatched(alone, in_batch, pixel=1) for alone, in_batch in pairs)
    if different:
        raise ExportError(f"On {name}, {different} detections differ from those of single images.")
    return f"{name}: {sum(len(rows['scores']) for rows in found)} detections, as one by one"
