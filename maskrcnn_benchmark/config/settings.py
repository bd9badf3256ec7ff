"""Settings that know where each of their values came from, and the one merge of their layers.

From the weakest layer to the strongest:

    defaults < the model that the weights bring < a recipe, a config file or a resumed run
             < choices from the data, the weights and the machine < the user's overrides

Values that follow from those, such as a rescaled schedule or a drawn seed, are imposed last.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.files import OwnKey, Setting, named_settings
from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.config.node import (
    Config,
    Merge,
    Values,
    as_settings,
    default_config,
    flatten,
    load_config,
    merge,
)
from maskrcnn_benchmark.config.sizes import end_of_recipe

logger = logging.getLogger(__name__)


class Origin(StrEnum):
    """Where a setting's value came from. Users read these words, and runs store them."""

    DEFAULT = "default"
    WEIGHTS = "weights"
    RECIPE = "recipe"
    FILE = "config file"
    PROGRAM = "program"
    """A Config object that a program passed."""
    RUN = "earlier run"
    DATA = "data"
    MACHINE = "machine"
    OVERRIDE = "override"
    DERIVED = "other settings"


@dataclass(frozen=True)
class Settings:
    """A frozen config, and the origin of each key that any layer has set."""

    cfg: Config
    origins: Mapping[str, Origin]

    @staticmethod
    def of(cfg: Config) -> "Settings":
        """The settings of a program's config, which has set the keys that lack their default."""
        return Request(base=cfg).settings

    def origin(self, key: str) -> Origin:
        """The layer that gave a dotted key its value."""
        return self.origins.get(key, Origin.DEFAULT)

    def is_open(self, key: str) -> bool:
        """Whether this is a built-in key that no layer has set."""
        return key in DEFAULTS and key not in self.origins

    def only_open(self, values: Values) -> dict[str, object]:
        """The `values` whose keys no layer has set."""
        return {key: value for key, value in values.items() if self.is_open(key)}

    def filled(self, values: Values, origin: Origin) -> "Settings":
        """A copy with the `values` as its weakest layer. They are checked, and may be text."""
        values = self.only_open(values)
        if not values:
            return self
        return Settings(self.cfg.merged(values), {**self.origins, **dict.fromkeys(values, origin)})

    def imposed(self, values: Values, origin: Origin) -> "Settings":
        """A copy with the `values` as its strongest layer. An unchanged key keeps its origin."""
        changed = {key: value for key, value in values.items() if self.cfg.value(key) != value}
        if not changed:
            return self
        origins = {**self.origins, **dict.fromkeys(changed, origin)}
        return Settings(self.cfg.replaced(changed), origins)


class Choice(NamedTuple):
    """A value that was chosen for the user, and what it was chosen from."""

    value: Any
    origin: Origin


@dataclass(frozen=True)
class Request:
    """The layers of one command's settings, before they are merged."""

    file: str | os.PathLike[str] | None = None
    """A config file, or the name of a shipped config."""
    overrides: Sequence[object] = ()
    """The user's `[KEY, VALUE, KEY, VALUE, ...]`."""
    base: Config | None = None
    """A program's config, which takes the place of the defaults."""
    stored: Values = field(default_factory=dict)
    """The settings in a checkpoint, which take the place of `file`. They may be a stranger's, so
    their keys that name code are dropped."""
    choices: Mapping[str, Choice] = field(default_factory=dict)
    is_recipe: bool = False
    """Whether `file` was chosen for the user."""

    def is_given(self, key: str) -> bool:
        """Whether the user's overrides name this key."""
        return key in self.given_keys

    @property
    def given_keys(self) -> list[str]:
        """The keys of the user's overrides, as they were written."""
        return [str(key) for key in self.overrides[::2]]

    def choosing(self, values: Values, origin: Origin) -> "Request":
        """A copy with these choices added, which the user's overrides still overrule."""
        choices = {key: Choice(value, origin) for key, value in values.items()}
        return replace(self, choices={**self.choices, **choices})

    @property
    def settings(self) -> Settings:
        """All layers, merged. A fault in any of them is an InputError."""
        return self._merged[0]

    def warn_of_sizes(self) -> None:
        """Tell the user which limits grew with the sizes that they set, and which do nothing."""
        settings, merged = self._merged
        for key, value in merged.raised.items():
            logger.warning("%s becomes %s, to suit the INPUT.MIN_SIZE that is set.", key, value)
        for key in self.given_keys:
            if settings.cfg.INPUT.FIXED_SIZE and key.startswith(
                ("INPUT.MIN_SIZE", "INPUT.MAX_SIZE")
            ):
                logger.warning("%s has no effect, since INPUT.FIXED_SIZE is set.", key)

    @cached_property
    def _merged(self) -> tuple[Settings, Merge]:
        """The settings of all layers, and the merge's account of which limits it raised."""
        chosen = [Setting(OwnKey(key), choice.value) for key, choice in self.choices.items()]
        overrides = as_settings(self.overrides)
        if self.stored:
            cfg = self._stored_config()
            origins = dict.fromkeys(self.stored.keys() - NAMES_CODE, Origin.RUN)
            merged = merge(cfg, [*chosen, *overrides], first_of_user=0)
        else:
            cfg = default_config() if self.base is None else self.base.clone()
            origins = dict.fromkeys(_keys_off_default(cfg), Origin.PROGRAM)
            in_file = named_settings(self.file) if self.file else []
            merged = merge(cfg, [*in_file, *chosen, *overrides], end_of_recipe(in_file))
        for key, setting in merged.sources.items():
            origins[key] = self._origin_of(setting)
        origins |= dict.fromkeys(merged.raised, Origin.DERIVED)
        for key in _keys_off_default(cfg):
            origins.setdefault(key, Origin.DERIVED)
        cfg.freeze()
        return Settings(cfg, origins), merged

    def _stored_config(self) -> Config:
        """The stored settings as a config, with the keys that the user's IMPORTS add."""
        cfg = load_config(None, self.overrides)
        cfg.set_new_allowed(True)  # A script or a module may have added keys.
        cfg.merge_from_other_cfg({k: v for k, v in self.stored.items() if k not in NAMES_CODE})
        cfg.set_new_allowed(False)
        return cfg

    def _origin_of(self, setting: Setting) -> Origin:
        """The layer of the last setting that named a key."""
        if not setting.file and self.is_given(setting.key):
            return Origin.OVERRIDE
        if not setting.file and setting.key in self.choices:
            return self.choices[setting.key].origin
        # What is translated from detectron2's keys has lost its file.
        if not self.file:
            return Origin.OVERRIDE
        return Origin.RECIPE if self.is_recipe else Origin.FILE


def _keys_off_default(cfg: Config) -> list[str]:
    """The keys that were added to a config, or whose values are not their defaults."""
    values = flatten(cfg)
    return [key for key in values if key not in DEFAULTS or values[key] != DEFAULTS[key]]
