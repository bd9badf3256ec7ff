"""Write a Hub detector as a folder that transformers' `from_pretrained` opens.

What transformers has no place for, such as thresholds and the record of the training images, is in
the metadata of the weights file. So it is gone once transformers saves other weights there.
"""

import copy
import json
import logging
from pathlib import Path

import safetensors.torch
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import classes_of_model
from maskrcnn_benchmark.modeling.detector.hub import HubDetector
from maskrcnn_benchmark.modeling.hub.kinds import quiet_transformers
from maskrcnn_benchmark.utils.outputs import publishing_folder
from maskrcnn_benchmark.weights.importers.hub import CONFIG, UNSMOOTHED_PROCESSOR, WEIGHTS
from maskrcnn_benchmark.weights.portable import without_sources
from maskrcnn_benchmark.weights.storage import Checkpoint, weights_checksum, write_safetensors

logger = logging.getLogger(__name__)

_SMOOTHING_PROCESSOR = "DeformableDetrImageProcessor"
"""A processor that antialiases, and reads scores as RF-DETR's own does, with no softmax."""


def write_hub_folder(folder: Path, cfg: Config, model: nn.Module, checkpoint: Checkpoint) -> None:
    """Write a Hub detector, with its image processor, as a folder in transformers' format.

    The folder appears whole or not at all. `checkpoint` describes the model, without paths.
    """
    if not isinstance(model, HubDetector):
        raise InputError(
            f"--output is {folder}, but only a Hub detector can be written as a folder. "
            "Name a file that ends in .onnx or .safetensors."
        )
    if obstacle := _obstacle(cfg, model):
        raise InputError(
            f"transformers would not predict as this model does, since {obstacle}. Name a file "
            "that ends in .safetensors or .onnx as --output."
        )
    if model.attached is not None:
        logger.warning(
            "%s finds only upright boxes, since transformers has no place for the attached heads. "
            "A .safetensors or .onnx file keeps them.",
            folder,
        )
    classes = classes_of_model(model)
    names = classes.names if classes else ()
    names += tuple(f"LABEL_{n}" for n in range(len(names), model.class_count or 0))
    network = copy.deepcopy(model.active)
    network.config.id2label = dict(enumerate(names))
    network.config.label2id = {name: index for index, name in enumerate(names)}
    state = {key: tensor.clone().contiguous() for key, tensor in network.state_dict().items()}
    origin = weights_checksum(state)
    with publishing_folder(folder, origin) as draft, quiet_transformers() as library:
        try:
            network.save_pretrained(draft, state_dict=state)
        except safetensors.SafetensorError as error:  # It hides the system's own error.
            raise OSError(f"{folder} was not written: {error}") from error
        _add_description(draft, checkpoint)
        processor = getattr(library, _processor_name(cfg, model))
        processor(**_processor_arguments(cfg, model)).save_pretrained(draft)


def _obstacle(cfg: Config, model: HubDetector) -> str:
    """Why transformers and its image processors cannot predict as the model does, or ""."""
    if cfg.INPUT.INTENSITY_RANGE:
        return "it cannot apply INPUT.INTENSITY_RANGE to deep images"
    if cfg.INPUT.CHANNELS:
        return "it cannot choose INPUT.CHANNELS"
    if cfg.INPUT.TILE_SCALE or cfg.TEST.TILE_SCALE or cfg.TEST.TILES == "always":
        return "it cannot cut images into tiles"
    if cfg.TEST.BBOX_AUG.ENABLED:
        return "it has no test-time augmentation (TEST.BBOX_AUG.ENABLED)"
    if model.input_adapter.wanted.bgr255:
        return "it gives the network RGB, and INPUT.TO_BGR255 is set"
    if not cfg.INPUT.ANTIALIAS and _processor_name(cfg, model) != UNSMOOTHED_PROCESSOR:
        return "it antialiases when it shrinks an image, and INPUT.ANTIALIAS is off"
    return ""


def _processor_name(cfg: Config, model: HubDetector) -> str:
    """The class name of the image processor that resizes as the model does."""
    name = f"{model.kind.processor}ImageProcessor"
    if name == UNSMOOTHED_PROCESSOR and cfg.INPUT.ANTIALIAS:
        return _SMOOTHING_PROCESSOR
    return name


def _add_description(draft: Path, checkpoint: Checkpoint) -> None:
    """Add the checkpoint's description to the files that transformers wrote, and drop any path."""
    tensors = safetensors.torch.load((draft / WEIGHTS).read_bytes())
    write_safetensors(draft / WEIGHTS, {**checkpoint, "model": tensors})
    description = without_sources(json.loads((draft / CONFIG).read_bytes()))
    (draft / CONFIG).write_text(json.dumps(description, indent=2) + "\n")


def _processor_arguments(cfg: Config, model: HubDetector) -> dict[str, object]:
    """The arguments of an image processor that resizes and normalises as the model does."""
    form = model.input_adapter.wanted
    size = {"shortest_edge": cfg.INPUT.MIN_SIZE_TEST, "longest_edge": cfg.INPUT.MAX_SIZE_TEST}
    if model.fixed_size:
        size = dict(zip(("width", "height"), model.fixed_size, strict=True))
    settings: dict[str, object] = {
        "size": size,
        "do_normalize": True,
        "image_mean": form.mean,
        "image_std": form.std,
    }
    if model.pad_to:
        settings |= {"do_pad": True, "pad_size": dict(zip(("width", "height"), model.pad_to))}
    return settings
