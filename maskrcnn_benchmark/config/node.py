"""The config tree: a yacs node whose merges inherit, convert, check and explain."""

import copy
import logging
import os
import reprlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from yacs.config import CfgNode

from maskrcnn_benchmark.config import forks, limits
from maskrcnn_benchmark.config.defaults import DEFAULTS
from maskrcnn_benchmark.config.detectron2.reading import is_detectron2s, translated
from maskrcnn_benchmark.config.files import OwnKey, Setting, named_settings
from maskrcnn_benchmark.config.imports import run_import
from maskrcnn_benchmark.config.sizes import end_of_recipe, raised_limits
from maskrcnn_benchmark.config.values import Unacceptable, convert
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import suggest

logger = logging.getLogger(__name__)

Values = Mapping[str, Any]
"""Settings by dotted key."""

_DETECTRON2 = "__detectron2__"
"""Where a config that was read from detectron2's keys keeps them, so that later merges can too."""


class Merge(NamedTuple):
    """What a merge did to a config."""

    sources: dict[str, Setting]
    """For each key that was set, the last setting that named it."""
    raised: dict[str, object]
    """The limits on image sizes that grew with the sizes that the user set."""


class Config(CfgNode):
    """Settings by attribute, as in `cfg.SOLVER.BASE_LR`. A merge that fails changes nothing."""

    # A fork's MODEL.BACKBONE.OUT_CHANNELS lives in MODEL.RESNETS, so BACKBONE refers to that
    # section. The link is made when either is stored, and is no part of a copy or a pickle.
    __slots__ = ("_resnets",)

    def __init__(
        self,
        init_dict: dict[str, object] | None = None,
        key_list: list[str] | None = None,
        new_allowed: bool = False,
    ):
        """Build the node as yacs does, then link its backbone section."""
        super().__init__(init_dict, key_list, new_allowed)
        self._link_backbone()

    def __setitem__(self, name: str, value: object) -> None:
        """Set the item, then link the backbone section again."""
        super().__setitem__(name, value)
        self._link_backbone()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__

    def __getattr__(self, name: str) -> Any:
        """Read a key, by its own name or by a fork's."""
        if name in self:
            return self[name]
        if renamed := self._renamed(name):
            section, key = renamed
            return getattr(section, key)
        key = forks.dotted_key(self, name)
        if key == "NHWC":  # Passed on to `load`, any value would be taken for `use_latest`.
            raise AttributeError("There is no NHWC: the layout is automatic. Remove its uses.")
        if key in forks.SPEED_ONLY:
            return False
        raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        """Set a key. A renamed key is set under its current name."""
        if renamed := self._renamed(name):
            section, key = renamed
            setattr(section, key, value)
        else:
            super().__setattr__(name, value)

    def _link_backbone(self) -> None:
        """If this is the MODEL section, give its BACKBONE a reference to its RESNETS."""
        if isinstance(self.get("BACKBONE"), Config) and "RESNETS" in self:
            object.__setattr__(self["BACKBONE"], "_resnets", self["RESNETS"])

    def _renamed(self, name: str) -> tuple[CfgNode, str] | None:
        """The section and the key that hold a fork's key `name`, if it is one."""
        key = forks.RENAMED.get(forks.dotted_key(self, name))
        if not key:
            return None
        section, _, name = key.rpartition(".")
        if section == "MODEL.RESNETS":
            return self._resnets, name
        return self[section] if section else self, name

    def clear(self) -> None:
        """Remove all keys, and forget any values that were read from detectron2's keys."""
        super().clear()
        self.__dict__.pop(_DETECTRON2, None)

    def value(self, key: str) -> Any:
        """The value of a dotted key."""
        return attrgetter(key)(self)

    def replaced(self, values: Values) -> "Config":
        """A copy with these values, which are not checked. It is frozen if this config is."""
        copied = self.clone()
        for key, value in values.items():
            is_tuple = isinstance(value, list) and isinstance(DEFAULTS.get(key), tuple)
            store(copied, key, tuple(value) if is_tuple else value)
        return copied

    def merged(self, values: Values) -> "Config":
        """A copy with values that were read from a file, which are checked and may be text."""
        copied = self.clone()
        copied.merge_from_other_cfg(values)
        return copied

    def overridden(self, overrides: Sequence[object]) -> "Config":
        """A copy with a user's `[KEY, VALUE, ...]`, which are checked as `merge_from_list` does."""
        copied = self.clone()
        copied.merge_from_list(overrides)
        return copied

    def merge_from_file(self, cfg_filename: str | os.PathLike[str]) -> None:
        """Apply a YAML file or a shipped config, after its `_BASE_`."""
        merge(self, named_settings(cfg_filename))

    def merge_from_list(self, cfg_list: Sequence[object]) -> None:
        """Apply `[KEY, VALUE, KEY, VALUE, ...]`; values may be text."""
        merge(self, as_settings(cfg_list))

    def merge_from_other_cfg(self, cfg_other: Values) -> None:
        """Apply another config, or a dictionary with nested or dotted keys."""
        values = flatten(cfg_other)
        base = named_settings(values.pop("_BASE_")) if "_BASE_" in values else []
        merge(self, [*base, *(Setting(OwnKey(key), value) for key, value in values.items())])


def default_config() -> Config:
    """A fresh copy of the defaults."""
    config = Config()
    for key, value in DEFAULTS.items():
        store(config, key, value)
    return config


def load_config(
    file: str | os.PathLike[str] | None = None, overrides: Sequence[object] = ()
) -> Config:
    """The defaults, then a file or a shipped config, then `KEY, VALUE` overrides. Not frozen."""
    config = default_config()
    in_file = named_settings(file) if file else []
    merge(config, [*in_file, *as_settings(overrides)], end_of_recipe(in_file))
    return config


def flatten(cfg: Values) -> dict[str, Any]:
    """A config as a flat dictionary of copied values by dotted key, which can be merged back."""
    flat = {}
    for name, value in cfg.items():
        if isinstance(value, Mapping):
            flat.update({f"{name}.{key}": leaf for key, leaf in flatten(value).items()})
        else:
            flat[name] = copy.deepcopy(value)
    return flat


def as_settings(words: Sequence[object]) -> list[Setting]:
    """The settings in a user's `[KEY, VALUE, KEY, VALUE, ...]`."""
    for key in words[::2]:
        if str(key).startswith("-"):
            raise InputError(f"Put the option {key} before the KEY VALUE overrides.")
        if "=" in str(key):
            raise InputError(f"Write the override {key} with a space in place of '='.")
    if len(words) % 2:
        raise InputError(
            f"Overrides come in KEY VALUE pairs, but got {list(words)}. "
            "Add the missing value, or quote one that contains spaces."
        )
    keys = [key if isinstance(key, str) else str(key) for key in words[::2]]
    return [Setting(key, value) for key, value in zip(keys, words[1::2])]


def _imported(config: Config, current: Values, settings: Sequence[Setting]) -> dict[str, object]:
    """Run new entries of IMPORTS. Returns its new value and the defaults of the keys added."""
    changes: dict[str, object] = {}
    entries = current.get("IMPORTS", ())
    for setting in settings:
        if setting.key != "IMPORTS":
            continue
        change = _resolve(config, current, setting)
        if not change:
            continue
        _, written_entries = change
        for written in written_entries:
            entry, keys = run_import(written, setting)
            changes |= {key: value for key, value in flatten(keys).items() if key not in current}
            entries = tuple(dict.fromkeys([*entries, entry]))
            changes["IMPORTS"] = entries
    return changes


def merge(config: Config, settings: Sequence[Setting], first_of_user: int | None = None) -> Merge:
    """Check the settings and apply them to the config in order, or raise InputError and apply none.

    Those before the index `first_of_user` are a recipe's or a run's, whose limits on image sizes
    grow with the sizes that the later ones set.
    """
    start = first_of_user
    current = flatten(config)
    detectron2_values = config.__dict__.get(_DETECTRON2)
    is_ours = all(isinstance(setting.key, OwnKey) for setting in settings)
    if (detectron2_values and not is_ours) or is_detectron2s(settings, current):
        settings, detectron2_values = translated(settings, detectron2_values, current)
        start = None
    chosen = {setting.key for setting in settings if isinstance(setting.key, OwnKey)}
    chosen -= {setting.key for setting in settings if not isinstance(setting.key, OwnKey)}
    settings = [setting._replace(key=str(setting.key)) for setting in settings]
    changes = _imported(config, current, settings)
    current |= changes
    origins: dict[str, Setting] = {}
    ignored = set()
    before = None
    for number, setting in enumerate(settings):
        if number == start:
            before = current | changes
        if setting.key == "IMPORTS" or config.key_is_deprecated(setting.key):
            continue
        if config.key_is_renamed(setting.key):
            config.raise_key_rename_error(setting.key)
        if setting.key in forks.SPEED_ONLY and setting.key not in current:
            ignored.add(setting.key)
        elif change := _resolve(config, current, setting):
            key, value = change
            earlier = origins.get(key)
            if earlier and setting.file and earlier.file == setting.file and changes[key] != value:
                raise InputError(
                    f"{setting.place}{setting.key} contradicts {earlier.key} on line "
                    f"{earlier.line}; they are the same setting. Remove one."
                )
            changes[key] = value
            origins[key] = setting
    given = {setting.key for setting in settings[start:]}
    raised = raised_limits(before, current | changes, given) if before else {}
    for key, value in (changes | raised).items():
        store(config, key, value)
    _hold_limits(config, {key: origins[key] for key in origins.keys() - chosen})
    config.__dict__[_DETECTRON2] = detectron2_values
    if ignored:
        logger.warning(
            "Ignoring keys that only tuned a fork's speed: %s", ", ".join(sorted(ignored))
        )
    return Merge(origins, raised)


def _hold_limits(config: Config, given: Mapping[str, Setting]) -> None:
    """Take each limit on detections that the user sets out of TEST.GROWING_LIMITS.

    It stays in that list if the same source sets both.
    """
    growing = flatten(config).get(limits.GROWING)  # The config may be only one section.
    stated = given.get(limits.GROWING)
    keys = [key for key, setting in given.items() if not stated or setting.file != stated.file]
    # Proposals are a matter of speed, which recipes and training commands choose for usual images.
    held = limits.limits_set_by(keys) - {limits.CANDIDATES}
    if growing and held:
        store(config, limits.GROWING, tuple(limit for limit in growing if limit not in held))


def _resolve(config: Config, current: Values, setting: Setting) -> tuple[str, Any] | None:
    """Check a setting. Return the key that it changes and its new value, or None if none."""
    key, written = setting.key, setting.written
    try:
        # A key that a script added under a fork's name keeps the meaning that the script gives it.
        if key in DEFAULTS or key not in current:
            translated = forks.translate(key, written)
            if translated is None:
                return None
            key, written = translated
        if key in current:
            return key, convert(key, written, current[key])
    except Unacceptable as wanted:
        raise InputError(
            f"{setting.place}{setting.key} must be {wanted}, but is {reprlib.repr(written)}."
        ) from None
    if inside := [known for known in current if known.startswith(key + ".")]:
        if written is None:
            return None
        raise InputError(f"{setting.place}{key} is a section. Set a key in it, like {inside[0]}.")
    if _allows_new(config, key):
        return key, convert(key, written)
    raise InputError(f"{setting.place}{key} is not a config key.{suggest(key, current)}")


def _allows_new(node: CfgNode, key: str) -> bool:
    """Whether the deepest existing section on the way to `key` has yacs's `new_allowed`."""
    for name in key.split(".")[:-1]:
        if name not in node:
            break
        node = node[name]
        if not isinstance(node, CfgNode):
            return False
    return node.is_new_allowed()


def store(node: Config, key: str, value: object) -> None:
    """Set a dotted key without any check, and add the sections that it needs."""
    *sections, name = key.split(".")
    for section in sections:
        if section not in node:
            node[section] = Config(new_allowed=node.is_new_allowed())
        node = node[section]
    node[name] = copy.deepcopy(value)
