"""From what MODEL.WEIGHT says to a checkpoint in this project's terms."""

import os
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.config.catalog import load_catalog
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.wrappers import bare_key
from maskrcnn_benchmark.weights import downloads as cache
from maskrcnn_benchmark.weights.importers import detectron, imagenet
from maskrcnn_benchmark.weights.importers import torchvision as torchvision_detectors
from maskrcnn_benchmark.weights.matching import ANCHORS
from maskrcnn_benchmark.weights.storage import read_checkpoint

_OF_THE_ORIGINAL = {
    "MODEL.BOX_CONVENTION": "inclusive",
    "MODEL.ANCHOR_STYLE": "detectron",
    "MODEL.ROI_ALIGN_ALIGNED": False,
}


def read_source(source: str, cfg: Config | None) -> dict[str, Any]:
    if not source.startswith("catalog://"):
        return _read_location(
            source, bool(cfg and cfg.MODEL.BACKBONE.CONV_BODY.startswith("timm/"))
        )
    name = source.removeprefix("catalog://")
    checkpoint = _read_location(_look_up(name, cfg or default_config()))
    if known := detectron.catalog_conventions(name):
        checkpoint["conventions"] = known | checkpoint.get("conventions", {})
    return checkpoint


def _look_up(name: str, cfg: Config) -> str:
    catalog = getattr(load_catalog(cfg), "ModelCatalog", None)
    try:
        location = catalog and catalog.get(name)
    except (KeyError, RuntimeError):  # as copies of the original's catalog raise
        location = None
    if not location:
        raise InputError(
            f"{cfg.PATHS_CATALOG} has no ModelCatalog that knows {name!r}. "
            "Add it there, or set MODEL.WEIGHT to a file or URL."
        )
    return os.fspath(location)


def _read_location(source: str, for_timm: bool = False) -> dict[str, Any]:
    if source.startswith("torchvision://"):
        name = source.removeprefix("torchvision://")
        checkpoint = cache.read_torch_hub_url(torchvision_detectors.published(name).url)
        return torchvision_detectors.import_detector(checkpoint["model"], name)
    if source.startswith("hf://"):
        checkpoint = imagenet.read_from_hub(source, for_timm)
    elif source.lower().startswith(("http://", "https://")):
        checkpoint = cache.read_url(source)
    else:
        checkpoint = read_checkpoint(Path(source).expanduser())
    state = checkpoint["model"] = {bare_key(k): v for k, v in checkpoint["model"].items()}
    if for_timm and not any("body." in key for key in state):
        return imagenet.import_timm(state)
    if "format_version" not in checkpoint and imagenet.is_resnet(state):
        return imagenet.import_resnet(state)
    if torchvision_detectors.is_detector(state):
        return torchvision_detectors.import_detector(state)
    # A bare state dict may be of either project, but only the original's checkpoints lack a format.
    is_originals = "format_version" not in checkpoint and "optimizer" in checkpoint
    if is_originals and any(ANCHORS in key for key in state):
        checkpoint.setdefault("conventions", _OF_THE_ORIGINAL)
    return checkpoint
