"""Tell detectron2's settings from this project's, and put this project's in their place."""

import logging
from collections.abc import Collection, Sequence
from functools import cache

from maskrcnn_benchmark.config import defaults
from maskrcnn_benchmark.config.detectron2.keys import DEFAULTS, WITHOUT_EFFECT, value_of
from maskrcnn_benchmark.config.detectron2.translation import Values, translate
from maskrcnn_benchmark.config.files import OwnKey, Setting
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import suggest

logger = logging.getLogger(__name__)

_ORIGINALS = {"MODEL.WEIGHT", "MODEL.BACKBONE.CONV_BODY"}
_LEFT_OUT = {
    "TEST.PRECISE_BN.ENABLED": "batch norms keep their running statistics",
    "TEST.KEYPOINT_OKS_SIGMAS": "keypoints are scored as docs/data.md says",
}
_OURS_FOR = {
    "MODEL.WEIGHTS": "MODEL.WEIGHT",
    "MODEL.ROI_HEADS.NUM_CLASSES": "MODEL.ROI_BOX_HEAD.NUM_CLASSES",
}
"""Keys that a later setting overrules under detectron2's name."""


def is_detectron2s(settings: Sequence[Setting], known: Collection[str] = defaults.DEFAULTS) -> bool:
    """Whether these settings are written for detectron2. `known` are this project's keys.

    The first file with a key that only one of the two projects has decides.
    """
    files = dict.fromkeys(setting.file for setting in settings if setting.file)
    for file in files:
        keys = {setting.key for setting in settings if setting.file == file}
        theirs = {
            k for k in keys if k not in known and (k in DEFAULTS or k.startswith(WITHOUT_EFFECT))
        }
        ours = {k for k in keys if k in known and k not in DEFAULTS and k.startswith("MODEL.")}
        if theirs or ours:
            # Forks of the original have a VERSION too, and detectron2's files have stray keys.
            is_mostly_theirs = not ours & _ORIGINALS or len(theirs - {"VERSION"}) > len(ours)
            return not ours or ("VERSION" in theirs and is_mostly_theirs)
    return False


def translated(
    settings: Sequence[Setting], earlier: Values | None, known: Collection[str]
) -> tuple[list[Setting], Values]:
    """The settings in this project's terms, and all of detectron2's values after them.

    With `earlier` values, only what changes is set again. This project's own keys come last.
    """
    values = dict(earlier or DEFAULTS)
    ours = []  # The settings of this project's keys.
    named = []  # The settings of detectron2's keys.
    for setting in settings:
        key = setting.key
        if key in DEFAULTS and not isinstance(key, OwnKey):
            values[key] = value_of(setting)
            named.append(setting)
        elif key in known or any(other.key == "IMPORTS" for other in settings):
            ours.append(setting)
        elif setting.written is None and any(name.startswith(f"{key}.") for name in DEFAULTS):
            continue  # an empty section
        elif not key.startswith(WITHOUT_EFFECT):
            raise InputError(
                f"{setting.place}{key} is a key neither of detectron2 nor of this project. Keys "
                f"of its projects are not supported.{suggest(key, [*DEFAULTS, *known])}"
            )
    before = _translate(earlier, ()) if earlier else {}
    after = _translate(values, named)
    keys = {setting.key for setting in named}
    for key in keys & _LEFT_OUT.keys():
        if values[key]:
            _warn_once(key)
    changed = {k: v for k, v in after.items() if k in keys or before.get(k, ...) != v}
    # A file names the device that it was written on. An override names the one that is wanted.
    changed |= {s.key: s.written for s in named if s.key == "MODEL.DEVICE" and not s.file}
    last = {_OURS_FOR.get(s.key, s.key): n for n, s in enumerate(settings)}
    kept = [s for s in ours if settings[last[s.key]] in ours or s.key not in changed]
    return [*(Setting(key, value) for key, value in changed.items()), *kept], values


@cache
def _warn_once(key: str) -> None:
    """Warn, once for each key, that a key of detectron2 has no effect here."""
    logger.warning("detectron2's %s has no effect: %s.", key, _LEFT_OUT[key])


def _translate(values: Values, named: Sequence[Setting]) -> Values:
    """Translate detectron2's values. An error starts with the place of the `named` one at fault."""
    try:
        return translate(values)
    except InputError as error:
        places = [setting.place for setting in named if f"'s {setting.key} " in str(error)]
        raise InputError("".join(places[-1:]) + str(error)) from None
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        files = [f"{setting.file}: " for setting in named if setting.file]
        raise InputError(
            f"{''.join(files[-1:])}a list among detectron2's settings has the wrong length or "
            f"kind of values ({error}). Compare it with its default."
        ) from None
