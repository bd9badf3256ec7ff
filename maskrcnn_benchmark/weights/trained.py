"""The one way from a trained model's name to its config and its network."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.conventions import FIXED, fitted_input, follows_detectron2
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.limits import CANDIDATES, GROWING, growing_in, limits_set_by
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.structures.model_info import ModelInfo, set_info
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.importers.detectron2 import own_config
from maskrcnn_benchmark.weights.importers.hub import hub_folder
from maskrcnn_benchmark.weights.matching import layers
from maskrcnn_benchmark.weights.own_model import own_settings
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.sources import read_source

logger = logging.getLogger(__name__)

_REMEDY = "Name a trained checkpoint of this config with --ckpt or MODEL.WEIGHT."


class Trained:
    """A model that was read, with its `cfg` and the `source` of its weights, but not yet built.

    `model` is a run's folder, a weights file or a name. Without one, the weights are the last
    checkpoint in OUTPUT_DIR or else MODEL.WEIGHT, as in the original. `config`, a config or its
    file, takes the place of the one that the weights hold.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None,
        config: Config | str | os.PathLike[str] | None = None,
        overrides: Sequence[Any] = (),
    ) -> None:
        config = config or (own_config(os.fspath(model)) if model else None)
        if isinstance(config, Config):
            cfg = config.clone()
            cfg.defrost()
            cfg.merge_from_list(overrides)
        else:
            cfg = load_config(config, overrides)
        folder = RunFolder(cfg.OUTPUT_DIR)
        is_named = follows_detectron2(cfg) and {"MODEL.WEIGHT", "MODEL.WEIGHTS"} & {*overrides[::2]}
        if not (model or is_named) and folder.has_checkpoint():
            self.source, self._checkpoint = folder.read_latest(cfg)
        elif model or cfg.MODEL.WEIGHT:
            self.source = weights_at(model) if model else cfg.MODEL.WEIGHT
            self._checkpoint = read_source(self.source, cfg)
        else:
            raise InputError(f"There is no checkpoint in {cfg.OUTPUT_DIR!r}. {_REMEDY}")
        if model and not config:
            if "config" not in self._checkpoint:
                raise InputError(
                    f"{self.source} does not hold its config. Name one with --config-file."
                )
            here = {"MODEL.DEVICE": cfg.MODEL.DEVICE, "OUTPUT_DIR": Path(self.source).parent}
            cfg = stored_config(self._checkpoint["config"] | here, overrides)
        match_conventions(cfg, self._checkpoint)
        cfg.merge_from_other_cfg(fitted_input(cfg, self._checkpoint.get("config", {})))
        if CANDIDATES in limits_set_by(overrides[::2]) and GROWING not in overrides[::2]:
            cfg.TEST.GROWING_LIMITS = tuple(x for x in cfg.TEST.GROWING_LIMITS if x != CANDIDATES)
        self.cfg = cfg

    def build(self) -> nn.Module:
        """The network with all its weights, on the CPU and in evaluation mode."""
        model = build_detection_model(self.cfg)
        checkpointer = DetectronCheckpointer(self.cfg, model)
        checkpointer.restore(self.source, self._checkpoint, resume=False)
        if "origin" in self._checkpoint and (unused := _unused(checkpointer.report.skipped)):
            raise InputError(
                f"The config has no place for {layers(unused)} of {self.source}. Use its own."
            )
        if missing := checkpointer.report.fresh:
            raise InputError(f"{self.source} has no weights for {layers(missing)}. {_REMEDY}")
        # No checkpointer takes these over or saves them, since further training outdates them.
        set_info(model, thresholds=ModelInfo.from_dict(self._checkpoint).thresholds)
        return model.eval()


def _unused(skipped: Sequence[str]) -> list[str]:
    """Those that would change the result. A mask or keypoint head may be turned off."""
    return [
        key for key in skipped if not key.startswith(("roi_heads.mask.", "roi_heads.keypoint."))
    ]


def weights_at(path: str | os.PathLike[str]) -> str:
    """Of a folder: its best model, its newest checkpoint, or else one that was copied there."""
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        if "://" not in path and not os.path.exists(path):
            raise InputError(
                f"{path} does not exist. Name a checkpoint, a run's folder, or hf://OWNER/NAME."
            )
        return path
    if hub_folder(Path(path)):
        return path
    folder = RunFolder(path)
    folder.mention_newer_run()
    if file := folder.model_path():
        return str(file)
    raise InputError(
        f"There is no checkpoint in {path}, nor a config.json of transformers. Name the file, or "
        "a run's OUTPUT_DIR."
    )


def stored_config(stored: Mapping[str, Any], overrides: Sequence[Any] = ()) -> Config:
    """A config from stored settings, which may be a stranger's: only `overrides` may name code."""
    cfg = load_config(None, overrides)
    cfg.set_new_allowed(True)  # for the keys that a script or a module added
    cfg.merge_from_other_cfg({key: v for key, v in stored.items() if key not in NAMES_CODE})
    cfg.set_new_allowed(False)
    parsed = flatten(cfg)  # A file's stored values are text.
    cfg.TEST.GROWING_LIMITS = growing_in({key: parsed[key] for key in stored if key in parsed})
    cfg.merge_from_user(None, overrides, is_stored=True)
    return cfg


def match_conventions(cfg: Config, checkpoint: Mapping[str, Any]) -> None:
    """Fill in the model that the weights bring, and carry out MODEL.MATCH_WEIGHTS."""
    cfg.merge_from_other_cfg(own_settings(cfg, checkpoint))
    conventions = checkpoint.get("conventions", {}) if cfg.MODEL.MATCH_WEIGHTS else {}
    for key in conventions.keys() & FIXED:
        name, value = key.removeprefix("MODEL."), conventions[key]
        if value != cfg.MODEL[name]:
            logger.info("The weights need %s %s, in place of %s", key, value, cfg.MODEL[name])
            cfg.MODEL[name] = value
