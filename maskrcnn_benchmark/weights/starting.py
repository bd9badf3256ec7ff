"""Settings that follow from weights."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.conventions import FIXED
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import DownloadError, InputError
from maskrcnn_benchmark.weights.checkpointer import Checkpointer, DetectronCheckpointer
from maskrcnn_benchmark.weights.names import BEST, FINAL
from maskrcnn_benchmark.weights.sources import read_source

logger = logging.getLogger(__name__)


def weights_at(path: str | os.PathLike[str]) -> str:
    """Of a folder, the checkpoint that `maskrcnn test` takes, or else one that was copied there."""
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        if "://" not in path and not os.path.exists(path):
            raise InputError(f"{path} does not exist. Name a checkpoint or a run's folder.")
        return path
    last = Checkpointer(nn.Module(), save_dir=path).get_checkpoint_file()
    for name in (Path(last).name, f"{FINAL}.pth", f"{BEST}.pth"):
        if (file := Path(path, name)).is_file():
            return str(file)
    raise InputError(f"There is no checkpoint in {path}. Name the file, or a run's OUTPUT_DIR.")


def saved_config(
    checkpoint: Mapping[str, Any], source: str, overrides: Sequence[Any] = ()
) -> Config:
    """The config in a checkpoint, for this machine. Only `overrides` may name code."""
    if "config" not in checkpoint:
        raise InputError(f"{source} does not hold its config. Name one with --config-file.")
    cfg = load_config(None, overrides)
    wanted = flatten(cfg).keys() - {"MODEL.DEVICE", *NAMES_CODE}
    cfg.merge_from_other_cfg({k: v for k, v in checkpoint["config"].items() if k in wanted})
    cfg.OUTPUT_DIR = os.path.dirname(source) or "."
    cfg.merge_from_list(overrides)
    return cfg


def suit_weights(cfg: Config, source: str | None = None) -> Config:
    """`cfg`, or a copy with MODEL.FALLBACK_WEIGHT and MODEL.MATCH_WEIGHTS carried out.

    The weights are `source`, or else OUTPUT_DIR's last checkpoint, or else MODEL.WEIGHT.
    """
    if not (cfg.MODEL.FALLBACK_WEIGHT or cfg.MODEL.MATCH_WEIGHTS):
        return cfg
    cfg = cfg.clone()
    cfg.defrost()
    model, folder = cfg.MODEL, DetectronCheckpointer(cfg, nn.Module(), save_dir=cfg.OUTPUT_DIR)
    if source or folder.has_checkpoint():
        checkpoint = read_source(source, cfg) if source else folder.read_latest()[1]
        if checkpoint.get("config", {}).get("MODEL.WEIGHT") == model.FALLBACK_WEIGHT != "":
            model.WEIGHT = model.FALLBACK_WEIGHT
    else:
        try:
            checkpoint = read_source(model.WEIGHT, cfg) if model.WEIGHT else {}
        except DownloadError as error:
            if not model.FALLBACK_WEIGHT:
                raise
            logger.warning("%s Starting from %s instead.", error, model.FALLBACK_WEIGHT)
            model.WEIGHT = model.FALLBACK_WEIGHT
            checkpoint = read_source(model.WEIGHT, cfg)
    brought = checkpoint.get("conventions", {}) if model.MATCH_WEIGHTS else {}
    for key in brought.keys() & FIXED:
        if brought[key] != model[name := key.removeprefix("MODEL.")]:
            logger.info("The weights bring %s %s, in place of %s", key, brought[key], model[name])
            model[name] = brought[key]
    return cfg
