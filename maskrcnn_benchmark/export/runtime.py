"""Run an exported model in onnxruntime, on the CPU, with as many threads as torch."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checksum import verify
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.structures.bounding_box import BoxList, Pixels, boxlist_type
from maskrcnn_benchmark.structures.fields import EXACT, ROTATED, SUPPRESSED, WIDENED
from maskrcnn_benchmark.structures.image_list import ImageBatch
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.model_info import STORED_TYPES, ModelInfo
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.input_paths import ONNX_REMEDY, require_onnx_file
from maskrcnn_benchmark.weights.kinds import other_kind
from maskrcnn_benchmark.weights.migrations import migrate_onnx_metadata

Tensors = dict[str, Tensor]
"""A graph's outputs by name."""

_PREFIXES_FROM_FILE = ("INPUT.", "MODEL.ROI_HEADS.")
"""The stored settings that replace the request's, whatever it says."""
_GRAPH_KEYS = ("TEST.DETECTIONS_PER_IMG",)
"""Settings outside MODEL and INPUT that are built into the graph."""
_READER_KEYS = ("INPUT.INTENSITY_RANGE", "INPUT.CHANNELS", "INPUT.SHOWN_CHANNELS")
"""Settings in INPUT that apply as an image is read, before the graph sees it."""
_BATCH_INPUTS = ["images", "sizes"]
_TASKS = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints", "obb": "obb"}


def needs_tiles(cfg: Config) -> bool:
    """Whether the model was trained on windows, and its graph takes only their size."""
    return bool(cfg.INPUT.TILE_SCALE and cfg.INPUT.FIXED_SIZE)


class Session:
    """Runs any ONNX model whose input is `image`, or `images` and `sizes`, from a path or bytes."""

    def __init__(self, model: str | Path | bytes) -> None:
        runtime = import_extra("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self.inputs = [value.name for value in self.session.get_inputs()]
        self.channels: int = self.session.get_inputs()[0].shape[-1]
        self.names = [output.name for output in self.session.get_outputs()]
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map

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
        if self.inputs != _BATCH_INPUTS:
            pairs = zip(given, sizes, strict=True)
            return [self._run(image=image[:height, :width]) for image, (height, width) in pairs]
        found = self._run(images=given, sizes=np.array(sizes, np.int64))
        indices = found.pop("image_indices")
        return [{k: rows[indices == n] for k, rows in found.items()} for n in range(len(sizes))]

    def _run(self, **inputs: NDArray[np.generic]) -> Tensors:
        """Run the graph once on its named inputs."""
        arrays = self.session.run(None, {k: np.ascontiguousarray(v) for k, v in inputs.items()})
        return dict(zip(self.names, map(torch.from_numpy, arrays), strict=True))


class ExportedModel:
    """A file that `maskrcnn export` wrote, called as an eager model is.

    It takes images at their own size, since the file resizes them.
    """

    def __init__(self, model: str | Path | bytes) -> None:
        """Open an ONNX detector, and read its classes, settings and limits from its metadata."""
        import_extra("onnxruntime", "export")
        self.name = "The ONNX model" if isinstance(model, bytes) else str(model)
        self.source = model if isinstance(model, bytes) else Path(model).expanduser()
        """The file's path, or its content."""
        self.session = _open_detector(self.source, self.name)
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
        self.tasks = tuple(task for output, task in _TASKS.items() if output in self.session.names)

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
        by_image = self.session.run_batch(images.pixels.cpu().numpy(), images.image_sizes)
        pairs = zip(by_image, images.image_sizes, strict=True)
        return [self._boxlist(outputs, (width, height)) for outputs, (height, width) in pairs]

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


def _open_detector(source: Path | bytes, name: str) -> Session:
    """Load an ONNX file, or raise an InputError if it is damaged or has no detector's outputs."""
    if isinstance(source, Path):
        require_onnx_file(name)
    try:
        verify(source, name)
        session = Session(source)
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"{name} may not be read.") from None
    except Exception as error:  # onnxruntime's errors have no other base in common.
        kind = other_kind(source, onnx=True) if isinstance(source, Path) else None
        if kind:
            raise InputError(kind) from error
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"{name} cannot be loaded: {cause}. {ONNX_REMEDY}") from error
    outputs = set(session.names)
    expected_inputs = _BATCH_INPUTS if "image_indices" in outputs else ["image"]
    if session.inputs != expected_inputs or not {"boxes", "scores", "labels"} <= outputs:
        raise InputError(f"{name} does not map `image` to boxes, scores and labels. {ONNX_REMEDY}")
    return session
