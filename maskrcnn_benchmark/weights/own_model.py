"""Weights that bring their architecture, and the recipe that fine-tunes it."""

from collections.abc import Mapping
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import ADOPTED, FIXED
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.files import find_config, read_settings
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector.hub import HUB_DETECTOR
from maskrcnn_benchmark.modeling.hub.kinds import KINDS, stored_description

_FAMILY = "MODEL.META_ARCHITECTURE"
_OF_THE_MACHINE = ("OUTPUT_DIR", "MODEL.DEVICE", "TRACKERS")
_CPU_SIDE = 512
"""The short side of DETR's recipe for a CPU."""
_OF_THE_MODEL = (
    *(_FAMILY, "MODEL.MASK_ON", "MODEL.HUB.", *ADOPTED, *FIXED),
    *("INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "INPUT.FIXED_SIZE", "INPUT.ANTIALIAS"),
)


def may_bring_model(cfg: Config) -> bool:
    """Whether the config leaves the architecture to its weights."""
    if cfg.MODEL.META_ARCHITECTURE == HUB_DETECTOR:
        return not cfg.MODEL.HUB.CONFIG
    marks = dict.fromkeys((_FAMILY, "MODEL.BACKBONE.CONV_BODY", "MODEL.RETINANET_ON"))
    return cfg.unset(marks) == marks


def own_settings(cfg: Config, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What a Hub detector's or detectron2's weights say, where `cfg` leaves it open."""
    saved = checkpoint.get("own_settings") or checkpoint.get("config", {})
    if saved.get("MODEL.RULES") == "detectron2" and may_bring_model(cfg):  # also in later runs
        theirs = {key: value for key, value in saved.items() if key not in _OF_THE_MACHINE}
        return {key: value for key, value in cfg.unset(theirs).items() if value != DEFAULTS[key]}
    if saved.get(_FAMILY) != HUB_DETECTOR:
        return {}
    if cfg.MODEL.META_ARCHITECTURE != HUB_DETECTOR and not may_bring_model(cfg):
        raise InputError(
            "These weights are of a Hub detector, which brings its own architecture, but the "
            "config describes another. Leave out --config-file and the settings of that model."
        )
    own = {key: value for key, value in saved.items() if key.startswith(_OF_THE_MODEL)}
    sizes = {key: None for key in DEFAULTS if key.startswith(("INPUT.MIN_SIZE", "INPUT.MAX_SIZE"))}
    if (fixed := cfg.unset(own).get("INPUT.FIXED_SIZE")) and cfg.unset(sizes) != sizes:
        raise InputError(
            f"This model stretches images to INPUT.FIXED_SIZE {tuple(fixed)}. Set that key in "
            f"place of {min(sizes.keys() - cfg.unset(sizes).keys())}."
        )
    return {key: value for key, value in cfg.unset(own).items() if value != DEFAULTS.get(key)}


def own_recipe(cfg: Config, checkpoint: Mapping[str, Any]) -> str:
    """The name of the shipped config that fine-tunes these weights, if they have one."""
    if not (settings := own_settings(cfg, checkpoint)) or "MODEL.HUB.CONFIG" not in settings:
        return ""
    cfg = cfg.clone()
    cfg.merge_from_other_cfg(settings)
    saved = DEFAULTS | checkpoint["config"]
    recipe = KINDS[stored_description(cfg)["model_type"]].recipe
    is_large = saved["INPUT.MIN_SIZE_TEST"] >= _CPU_SIDE
    is_large &= not (cfg.INPUT.FIXED_SIZE or cfg.MODEL.HUB.PAD_TO)
    is_slow = recipe == "detr" and is_large and not cfg.MODEL.DEVICE.startswith("cuda")
    return f"finetune/{recipe}{'_cpu' * is_slow}"


def recipe_settings(cfg: Config, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What that recipe and the weights say, where `cfg` leaves it open. The recipe comes first."""
    recipe = own_recipe(cfg, checkpoint)
    settings = read_settings(find_config(recipe)) if recipe else []
    return own_settings(cfg, checkpoint) | cfg.unset({s.key: s.written for s in settings})
