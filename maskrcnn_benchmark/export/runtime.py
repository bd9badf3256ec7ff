"""Run an exported model in onnxruntime or OpenVINO, and read what it says of itself."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.loading.views import Augmentation
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.export.checksum import verify
from maskrcnn_benchmark.export.engines import (
    ONNXRUNTIME,
    cause_of,
    is_openvino,
    open_model,
    require_runtime,
)
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels, boxlist_type
from maskrcnn_benchmark.structures.fields import EXACT, REFINED, ROTATED, SUPPRESSED, WIDENED
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.model_info import STORED_TYPES, ModelInfo
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes
from maskrcnn_benchmark.utils.input_paths import ONNX_REMEDY, require_onnx_file
from maskrcnn_benchmark.weights.kinds import other_kind
from maskrcnn_benchmark.weights.migrations import migrate_onnx_metadata

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
"""A graph's outputs by name."""

CHECKED_IN = "checked_in"
"""The key in a file's metadata of the runtimes that its export has checked it in."""

_PREFIXES_FROM_FILE = ("INPUT.", "MODEL.ROI_HEADS.")
"""The stored settings that replace the request's, whatever it says."""
_GRAPH_KEYS = ("TEST.DETECTIONS_PER_IMG",)
"""Settings outside MODEL and INPUT that are built into the graph."""
_READER_KEYS = ("INPUT.INTENSITY_RANGE", "INPUT.CHANNELS", "INPUT.SHOWN_CHANNELS")
"""Settings in INPUT that apply as an image is read, before the graph sees it."""
_BATCH_INPUTS = ["images", "sizes"]
_STATIC_INPUTS = ["image", "size"]
_TASKS = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints", "obb": "obb"}


def needs_tiles(cfg: Config) -> bool:
    """Whether the model was trained on windows, and its graph takes only their size."""
    return bool(cfg.INPUT.TILE_SCALE and cfg.INPUT.FIXED_SIZE)


def refuse_idle_runtime(model_name: str, runtime: str | None) -> None:
    """Raise an InputError if a runtime is given for something other than an ONNX file."""
    if runtime and not model_name.lower().endswith(".onnx"):
        raise InputError(
            f"The runtime {runtime} runs ONNX files. Write one with `maskrcnn export`, and name "
            "that as the model."
        )


class Session:
    """Runs an ONNX model from a path or bytes, in a `runtime` that `require_runtime` knows.

    The model's inputs are `image`, or `images` and `sizes`, or those of a static file.
    """

    def __init__(self, model: str | Path | bytes, runtime: str = ONNXRUNTIME) -> None:
        self.session, shapes, self.names, self.metadata = open_model(model, runtime)
        self.inputs = list(shapes)
        *sides, self.channels = shapes[self.inputs[0]]
        self.canvas = Canvas(*reversed(sides)) if self.inputs == _STATIC_INPUTS else None
        """The size of a static file's input. Its images must fit into that."""

    def __call__(self, image: NDArray[np.uint8]) -> Tensors:
        """Return the outputs for one image [H, W, C]."""
        return self.run_batch(image[None], [image.shape[:2]])[0]

    def run_batch(self, padded: NDArray[np.uint8], sizes: Sequence[Sequence[int]]) -> list[Tensors]:
        """Return the outputs for each image of a batch [B, H, W, C], of these heights and widths.

        A file for images of more than 8 bits gets the values that it turns back into these bytes.
        """
        given: NDArray[np.generic] = padded
        if limits := json.loads(self.metadata.get("intensity_range", "[]")):
            middles = np.linspace(limits[::2], limits[1::2], 513, dtype=np.float32)[1::2]
            given = middles[padded, np.arange(middles.shape[1])]
        if self.canvas:
            return [self._run_static(image, size) for image, size in zip(given, sizes, strict=True)]
        if self.inputs != _BATCH_INPUTS:
            pairs = zip(given, sizes, strict=True)
            return [self._run(image=image[:height, :width]) for image, (height, width) in pairs]
        found = self._run(images=given, sizes=np.array(sizes, np.int64))
        indices = found.pop("image_indices")
        return [{k: rows[indices == n] for k, rows in found.items()} for n in range(len(sizes))]

    def _run_static(self, image: NDArray[np.generic], size: Sequence[int]) -> Tensors:
        """Run a static file on an image of this height and width, and drop the padding rows."""
        assert self.canvas is not None
        height, width = size
        missing = (0, self.canvas.height - height), (0, self.canvas.width - width), (0, 0)
        filled = np.pad(image[:height, :width], missing)
        found = self._run(image=filled, size=np.array(size, np.int64))
        return {name: rows[found["labels"] > 0] for name, rows in found.items()}

    def _run(self, **inputs: NDArray[np.generic]) -> Tensors:
        """Run the graph once on its named inputs."""
        arrays = self.session.run(None, {k: np.ascontiguousarray(v) for k, v in inputs.items()})
        return dict(zip(self.names, map(torch.from_numpy, arrays), strict=True))


class ExportedModel:
    """A file that `maskrcnn export` wrote, called as an eager model is.

    It takes images at their own size. The file resizes them, or for a static file this class does.
    """

    def __init__(self, model: str | Path | bytes, runtime: str | None = None) -> None:
        """Open an ONNX detector, and read its classes, settings and limits from its metadata."""
        self.runtime = (runtime or ONNXRUNTIME).lower()
        require_runtime(self.runtime)
        self.name = "The ONNX model" if isinstance(model, bytes) else str(model)
        self.source = model if isinstance(model, bytes) else Path(model).expanduser()
        """The file's path, or its content."""
        self.session = _open_detector(self.source, self.name, self.runtime)
        try:
            metadata = migrate_onnx_metadata(self.session.metadata)
            stored = {key: json.loads(metadata[key]) for key in STORED_TYPES if key in metadata}
            if not {"class_names", "class_ids"} <= stored.keys():
                raise KeyError("The metadata lacks the classes.")
            self.model_info = ModelInfo.from_dict(stored)
            self.classes = self.model_info.classes
            self.pixels = Pixels(metadata["box_convention"])
            self._settings = json.loads(metadata["settings"])
            limits = json.loads(metadata["limits"])
            self.exported_limits = Limits(**limits | {"growing": (), "is_exported": True})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name} does not state its classes and box convention. {ONNX_REMEDY}"
            ) from error
        self.is_exact = metadata.get("rules") == "detectron2"
        self.is_widened = metadata["original_pasting"] == "true"
        self.is_refined = metadata.get("mask_refinement", "0") != "0"
        self.tasks = tuple(task for output, task in _TASKS.items() if output in self.session.names)
        self._vouch_for_runtime(metadata.get(CHECKED_IN))
        self._has_shrunk = False
        if canvas := self.session.canvas:
            logger.warning(
                "%s takes %s pixels. Each image is resized as for the model's checkpoint, shrunk "
                "if it then does not fit, and padded at the bottom and right",
                self.name,
                canvas,
            )

    def _vouch_for_runtime(self, checked_in: str | None) -> None:
        """Refuse a runtime that is known to be wrong for this file, and warn of an untried one."""
        if checked_in is None and is_openvino(self.runtime):
            raise InputError(
                f"{self.name} is from an earlier release, whose files find other objects in "
                f"OpenVINO. Export it again, or run it in {ONNXRUNTIME}."
            )
        if self.runtime not in (ONNXRUNTIME, f"{ONNXRUNTIME}:cpu", *json.loads(checked_in or "[]")):
            logger.warning(
                "%s was not checked in %s when it was exported. Compare its scores there with "
                "those in %s",
                self.name,
                self.runtime,
                ONNXRUNTIME,
            )

    def config_for(self, request: Request) -> Config:
        """Resolve the request with the file's settings, and refuse overrides that cannot apply."""
        for key in request.given_keys:
            if key.startswith(("MODEL.", "INPUT.", *_GRAPH_KEYS)) and key not in _READER_KEYS:
                raise InputError(f"{self.name} holds its settings. Export anew to change {key}.")
        stored = self._settings.items()
        scoring = {key: value for key, value in stored if key.startswith("TEST.")}
        fixed = {key: value for key, value in stored if key.startswith(_PREFIXES_FROM_FILE)}
        values = fixed | request.settings.only_open(scoring) | {"MODEL.DEVICE": "cpu"}
        cfg = request.settings.cfg.merged(values).overridden(request.overrides)
        self.refuse_unsupported(cfg)
        return cfg

    def refuse_unsupported(self, cfg: Config) -> None:
        """Refuse the settings that the model's checkpoint would follow, and its graph cannot."""
        if cfg.TEST.BBOX_AUG.ENABLED:
            raise InputError(
                f"{self.name} resizes images itself, so it has no test-time augmentation. Leave "
                "out TEST.BBOX_AUG.ENABLED, or use the model's checkpoint."
            )
        if needs_tiles(cfg) and cfg.TEST.TILES == "never":
            raise InputError(
                f"{self.name} takes one window of a fixed size, and would squeeze a whole image "
                "into that. Leave out --no-tiles (TEST.TILES never), or use the model's checkpoint."
            )

    def __call__(self, images: ImageBatch) -> list[BoxList]:
        """Return each image's detections, in its own pixels."""
        if (channels := images.pixels.shape[3]) != self.session.channels:
            raise InputError(
                f"{self.name} reads {self.session.channels} channels, but these images have "
                f"{channels} channels."
            )
        pixels = images.pixels.cpu().numpy()
        if self.session.canvas:
            sized = zip(pixels, images.image_sizes, strict=True)
            return [self._detect_fitted(image[:height, :width]) for image, (height, width) in sized]
        by_image = self.session.run_batch(pixels, images.image_sizes)
        pairs = zip(by_image, images.image_sizes, strict=True)
        return [self._boxlist(outputs, (width, height)) for outputs, (height, width) in pairs]

    def _detect_fitted(self, image: NDArray[np.uint8]) -> BoxList:
        """Fit an image into a static file's input, and return its detections in its own pixels."""
        canvas = self.session.canvas
        assert canvas is not None
        fixed_size = tuple(self._settings["INPUT.FIXED_SIZE"])
        rule = Augmentation(
            min_sizes=(self._settings["INPUT.MIN_SIZE_TEST"],),
            max_size=self._settings["INPUT.MAX_SIZE_TEST"],
            fixed_size=canvas if fixed_size else None,
            antialias=self._settings["INPUT.ANTIALIAS"],
            as_detectron2=self.is_exact,
            scale=0.0 if fixed_size else self._settings["INPUT.TILE_SCALE"],
        )
        source = image.shape[1], image.shape[0]
        fitted = canvas.fit(image, rule)
        size = fitted.shape[1], fitted.shape[0]
        if size != (wanted := rule.sizes(source)[0]) and not self._has_shrunk:
            self._has_shrunk = True
            logger.warning(
                "%s sees an image of %dx%d at %dx%d, where its checkpoint would at %dx%d. So small "
                "objects may be missed. Export it with a larger --static size",
                self.name,
                *source,
                *size,
                *wanted,
            )
        outputs = self.session(fitted)
        outputs["boxes"] *= (torch.tensor(source) / torch.tensor(size)).repeat(2)
        return self._boxlist(outputs, source)

    def _boxlist(self, outputs: Tensors, size: tuple[int, int]) -> BoxList:
        """Convert the outputs for an image of this (width, height) to an eager model's result."""
        found = boxlist_type(self.pixels)(outputs["boxes"], size)
        found.add_field("scores", outputs["scores"])
        found.add_field("labels", outputs["labels"])
        if self.is_exact:
            found.add_field(EXACT, torch.ones(len(found), dtype=torch.bool))
        if self.is_widened:
            found.add_field(WIDENED, torch.ones(len(found), dtype=torch.bool))
        if "masks" in outputs:
            found.add_field("mask", outputs["masks"])
            if self.is_refined:
                found.add_field(REFINED, torch.ones(len(found), dtype=torch.bool))
        if "mask_logits" in outputs:
            found.add_field("mask_logits", outputs["mask_logits"])
        if "keypoints" in outputs:
            points, logits = outputs["keypoints"], outputs["keypoint_logits"]
            found.add_field("keypoints", predicted_keypoints(points, logits, found.size))
        if "obb" in outputs:
            found.add_field(ROTATED, RotatedBoxes(outputs["obb"], found.size))
        if "suppressed" in outputs:
            found.add_field(SUPPRESSED, outputs["suppressed"])
        return found


def _open_detector(source: Path | bytes, name: str, runtime: str) -> Session:
    """Load an ONNX file, or raise an InputError if it is damaged or has no detector's outputs."""
    if isinstance(source, Path):
        require_onnx_file(name)
    try:
        verify(source, name)
        session = Session(source, runtime)
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"{name} may not be read.") from None
    except Exception as error:  # The runtimes' errors have no other base in common.
        kind = other_kind(source, onnx=True) if isinstance(source, Path) else None
        if kind:
            raise InputError(kind) from error
        raise InputError(f"{name} cannot be loaded: {cause_of(error)}. {ONNX_REMEDY}") from error
    outputs = set(session.names)
    expected = [_BATCH_INPUTS] if "image_indices" in outputs else [["image"], _STATIC_INPUTS]
    if session.inputs not in expected or not {"boxes", "scores", "labels"} <= outputs:
        raise InputError(f"{name} does not map `image` to boxes, scores and labels. {ONNX_REMEDY}")
    return session
