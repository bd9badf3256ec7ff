"""What an exported model keeps of its run: all that it predicts with, and no path."""

import json
import re
from collections.abc import Mapping
from typing import Any

from maskrcnn_benchmark.config.defaults import DEFAULTS, KEYS, PATH
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import recipe_of
from maskrcnn_benchmark.weights.storage import Checkpoint

_CATALOG_NAME = re.compile(r"[\w-]+")
_ABSOLUTE_PATH = re.compile(r"~?/.|[A-Za-z]:[/\\]|\\\\\w")
_DATA_KEYS = ("DATASETS.TRAIN", "DATASETS.TEST")
_SOURCE_KEY = "_name_or_path"
"""Where transformers notes the folder that a model or its backbone was loaded from."""


def without_paths(checkpoint: Checkpoint) -> Checkpoint:
    """A checkpoint that says nothing of the files and folders of the machine that trained it."""
    portable = dict(checkpoint)
    portable["config"] = _portable_settings(checkpoint["config"])
    if "data_record" in checkpoint:
        portable["data_record"] = portable_record(checkpoint["data_record"])
    return portable


def portable_record(record: Mapping[str, object]) -> dict[str, object]:
    """A data record without its test sets, which are named after their folders."""
    return {field: value for field, value in record.items() if field != "scored"}


def without_sources(description: Mapping[str, object]) -> dict[str, object]:
    """A config of transformers without the folders that it and its parts were loaded from."""
    return {
        key: without_sources(value) if isinstance(value, Mapping) else value
        for key, value in description.items()
        if key != _SOURCE_KEY
    }


def _portable_settings(settings: Mapping[str, Any]) -> dict[str, object]:
    """The settings without those that hold paths. A path in a user's own key is an InputError."""
    portable: dict[str, object] = {}
    architecture_key = recipe_of(settings.get("MODEL.META_ARCHITECTURE", "")).architecture_key
    for key, value in settings.items():
        if key not in DEFAULTS and _holds_path(value):
            raise InputError(
                f"{key} is {value!r}, and an exported model holds no path of this machine. Export "
                f'it with the override {key} "", and set the key again wherever it is needed.'
            )
        if key in _DATA_KEYS:
            portable[key] = [entry for entry in value if _CATALOG_NAME.fullmatch(entry)]
        elif key == architecture_key and value:
            portable[key] = json.dumps(without_sources(json.loads(value)), separators=(",", ":"))
        elif key not in DEFAULTS or KEYS[key].rule is not PATH:
            portable[key] = value
    # This key may name a data set. The checkpoint holds the names that were read from it.
    portable.pop("MODEL.CLASS_NAMES", None)
    return portable


def _holds_path(value: object) -> bool:
    """Whether a setting is, or lists, an absolute path of any system or one in a home folder."""
    if isinstance(value, list | tuple):
        return any(map(_holds_path, value))
    return isinstance(value, str) and bool(_ABSOLUTE_PATH.match(value))
