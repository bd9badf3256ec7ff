"""Write a Hub detector as a folder that transformers' `from_pretrained` opens."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import classes_of_model
from maskrcnn_benchmark.modeling.detector.hub import HubDetector
from maskrcnn_benchmark.modeling.hub.kinds import quiet_transformers


def write_hub_folder(folder: Path, cfg: Config, model: Any) -> None:
    """The folder appears whole or not at all."""
    if not isinstance(model, HubDetector):
        raise InputError(
            f"--output is {folder}, but only a Hub detector can be written as a folder. "
            "Name a file that ends in .onnx or .safetensors."
        )
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Name a new or empty folder as --output.")
    classes = classes_of_model(model)
    names = classes.names if classes else ()
    names += tuple(f"LABEL_{n}" for n in range(len(names), model.class_count or 0))
    network = copy.deepcopy(model.active)
    network.config.id2label = dict(enumerate(names))
    network.config.label2id = {name: index for index, name in enumerate(names)}
    state = {key: tensor.clone().contiguous() for key, tensor in network.state_dict().items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with quiet_transformers() as library, tempfile.TemporaryDirectory(dir=folder.parent) as place:
        network.save_pretrained(draft := Path(place, "model"), state_dict=state)
        processor = getattr(library, f"{model.kind.processor}ImageProcessor")
        processor(**_preprocessing(cfg, model)).save_pretrained(draft)
        if folder.exists():
            folder.rmdir()
        os.replace(draft, folder)


def _preprocessing(cfg: Config, model: HubDetector) -> dict[str, Any]:
    form = model.input_adapter.wanted
    size = {"shortest_edge": cfg.INPUT.MIN_SIZE_TEST, "longest_edge": cfg.INPUT.MAX_SIZE_TEST}
    if model.fixed_size:
        size = dict(zip(("width", "height"), model.fixed_size, strict=True))
    settings = {"size": size, "do_normalize": True, "image_mean": form.mean, "image_std": form.std}
    if model.pad_to:
        settings |= {"do_pad": True, "pad_size": dict(zip(("width", "height"), model.pad_to))}
    return settings
