"""The settings that a weights file brings: its architecture, its conventions and its input."""

import logging

from maskrcnn_benchmark.config.conventions import FITTED_INPUT, FIXED
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.files import find_config, read_settings
from maskrcnn_benchmark.config.settings import Origin, Settings
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import recipe_of
from maskrcnn_benchmark.weights.storage import Checkpoint

logger = logging.getLogger(__name__)

_FAMILY = "MODEL.META_ARCHITECTURE"
_ARCHITECTURE_MARKS = (_FAMILY, "MODEL.BACKBONE.CONV_BODY", "MODEL.RETINANET_ON")
"""Settings that set any of these keys describe a model of their own."""
_SHARED_BOX = "MODEL.CLS_AGNOSTIC_BBOX_REG"
_SHARED_MASK = "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC"
_MACHINE_KEYS = ("OUTPUT_DIR", "MODEL.DEVICE", "TRACKERS")
_SIZE_KEYS = sorted(key for key in DEFAULTS if key.startswith(("INPUT.MIN_SIZE", "INPUT.MAX_SIZE")))


def may_bring_model(settings: Settings) -> bool:
    """Whether the settings leave the architecture to the weights."""
    if key := recipe_of(settings.cfg.MODEL.META_ARCHITECTURE).architecture_key:
        return not settings.cfg.value(key)
    return all(map(settings.is_open, _ARCHITECTURE_MARKS))


def model_settings(settings: Settings, checkpoint: Checkpoint) -> dict[str, object]:
    """The model that the weights bring, as values for the keys that the `settings` leave open.

    Only detectron2's weights, and those of a family with an `architecture_key`, bring one.
    """
    stored = checkpoint.get("own_settings") or checkpoint.get("config", {})
    family = stored.get(_FAMILY, "")
    recipe = recipe_of(family)
    if not may_bring_model(settings):
        if recipe.architecture_key and family != settings.cfg.MODEL.META_ARCHITECTURE:
            raise InputError(
                f"These weights are of a {recipe.title}, which brings its own architecture, but "
                "the config describes another. Leave out --config-file and the settings of that "
                "model."
            )
        return {}
    if stored.get("MODEL.RULES") == "detectron2":
        brought = {key: value for key, value in stored.items() if key not in _MACHINE_KEYS}
    else:
        brought = {k: v for k, v in stored.items() if k.startswith(recipe.weights_keys)}
        _refuse_other_sizes(settings, brought.get("INPUT.FIXED_SIZE"))
    return {k: v for k, v in settings.only_open(brought).items() if v != DEFAULTS[k]}


def _refuse_other_sizes(settings: Settings, fixed_size: tuple[int, int] | None) -> None:
    """Refuse a short or long side that was set for weights which stretch images to one size."""
    given = [key for key in _SIZE_KEYS if not settings.is_open(key)]
    if given and fixed_size and settings.is_open("INPUT.FIXED_SIZE"):
        raise InputError(
            f"This model stretches images to INPUT.FIXED_SIZE {tuple(fixed_size)}. Set that key "
            f"in place of {given[0]}."
        )


def recipe_for_weights(settings: Settings, checkpoint: Checkpoint) -> str:
    """The name of the shipped config that fine-tunes the model that the weights bring, or ""."""
    brought = model_settings(settings, checkpoint)
    cfg = settings.filled(brought, Origin.WEIGHTS).cfg
    recipe = recipe_of(cfg.MODEL.META_ARCHITECTURE)
    if recipe.architecture_key not in brought:
        return ""
    return recipe.config_for_weights(cfg, checkpoint["config"])


def recipe_settings(settings: Settings, checkpoint: Checkpoint) -> dict[str, object]:
    """What that recipe says of the keys that the `settings` leave open. The values may be text.

    What suits the model's size overrules a recipe's file, but no other layer. A program's config
    that names the family is taken to hold its recipe already, since nothing shows which of its
    default values are meant.
    """
    name = recipe_for_weights(settings, checkpoint)
    if not name or settings.origin(_FAMILY) is Origin.PROGRAM:
        return {}
    values = settings.only_open({s.key: s.written for s in read_settings(find_config(name))})
    cfg = settings.filled(model_settings(settings, checkpoint), Origin.WEIGHTS).cfg
    for key, value in recipe_of(cfg.MODEL.META_ARCHITECTURE).size_settings(cfg).items():
        if settings.origin(key) in (Origin.DEFAULT, Origin.RECIPE):
            values[key] = value
    if settings.origin("MODEL.WEIGHT") is Origin.PROGRAM:
        logger.warning(
            "The config names no model, so the recipe %s sets these keys, which had their default "
            "values: %s. To keep a default, start from load_config(%r, overrides).",
            name,
            ", ".join(values),
            name,
        )
    return values


def with_weights(settings: Settings, checkpoint: Checkpoint, trains: bool = False) -> Settings:
    """The settings with the model that the weights bring, and with MODEL.MATCH_WEIGHTS carried out.

    If the model `trains`, its recipe comes before the weights' own values.
    """
    brought = model_settings(settings, checkpoint)
    if trains:
        settings = settings.filled(recipe_settings(settings, checkpoint), Origin.RECIPE)
    settings = _with_shared_layers(settings.filled(brought, Origin.WEIGHTS), checkpoint)
    if not settings.cfg.MODEL.MATCH_WEIGHTS:
        return settings
    conventions = {k: v for k, v in checkpoint.get("conventions", {}).items() if k in FIXED}
    for key, value in conventions.items():
        given = settings.cfg.value(key)
        if given != value and settings.origin(key) is Origin.OVERRIDE:
            logger.info(
                "Ignoring your %s %s, since the weights were trained with %s", key, given, value
            )
    return settings.imposed(conventions, Origin.WEIGHTS)


def _with_shared_layers(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """The settings in which classes share a box and a mask just if they do in the weights.

    Otherwise those layers would start fresh, which MODEL.KEEP_CLASSES cannot allow.
    """
    stored = checkpoint.get("config", {})
    cfg = settings.cfg
    if stored.get(_FAMILY) != cfg.value(_FAMILY):
        return settings
    keys = [_SHARED_BOX]
    if stored.get("MODEL.MASK_ON") and cfg.MODEL.MASK_ON:
        keys.append(_SHARED_MASK)
    differing = {
        key: stored[key] for key in keys if stored.get(key, cfg.value(key)) != cfg.value(key)
    }
    for key, value in differing.items():
        if cfg.MODEL.MATCH_WEIGHTS and settings.origin(key) is not Origin.OVERRIDE:
            settings = settings.imposed({key: value}, Origin.WEIGHTS)
        elif cfg.MODEL.KEEP_CLASSES:
            raise InputError(
                f"The weights were trained with {key} {value}, and MODEL.KEEP_CLASSES needs "
                f"their layers. Set {key} {value}."
            )
    return settings


def with_stored_heads(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """The settings for using a checkpoint's own model: no heads are attached if it took none."""
    if checkpoint.get("config", {}).get("MODEL.HEADS.ATTACH", True):
        return settings
    return settings.filled({"MODEL.HEADS.ATTACH": False}, Origin.RUN)


def with_fitted_input(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """The settings with the channels, intensities and tile scale that the weights trained on."""
    stored = checkpoint.get("config", {})
    return settings.filled(
        {key: stored[key] for key in FITTED_INPUT if stored.get(key)}, Origin.RUN
    )
