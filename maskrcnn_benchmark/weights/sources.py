"""From what MODEL.WEIGHT says to a checkpoint in this project's terms."""

from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.utils.wrappers import bare_key
from maskrcnn_benchmark.weights import imagenet, torchvision_detectors
from maskrcnn_benchmark.weights.files import read_checkpoint


def read_source(source: str, cfg: Config | None) -> dict[str, Any]:
    if source.startswith("hf://"):
        checkpoint = imagenet.read_from_hub(source)
    else:
        checkpoint = read_checkpoint(Path(source).expanduser())
    state = checkpoint["model"] = {bare_key(k): v for k, v in checkpoint["model"].items()}
    if "format_version" not in checkpoint and imagenet.is_resnet(state):
        return imagenet.import_resnet(state)
    if torchvision_detectors.is_detector(state):
        return torchvision_detectors.import_detector(state)
    return checkpoint
