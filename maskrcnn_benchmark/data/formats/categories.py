"""Turn the categories that a file lists into classes."""

import re
import unicodedata
from collections.abc import Mapping

from maskrcnn_benchmark.structures.classes import Classes

_BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
_IGNORED = re.compile(r"_*(ignored?([-_ ]?regions?)?|don'?t[-_ ]?care)_*", re.IGNORECASE)


def names_background(name: str) -> bool:
    """Whether a class's name says that its shapes are background, and not objects."""
    return bool(_BACKGROUND.fullmatch(name.strip()))


def names_ignored(name: str) -> bool:
    """Whether a class's name marks regions to ignore, as `__ignore__` and `DontCare` do."""
    return bool(_IGNORED.fullmatch(name.strip()))


def name_classes(categories: Mapping[int, str]) -> tuple[Classes, list[str]]:
    """Classes with distinct names, and the repairs that this took.

    Of namesakes, the highest id keeps the name: Roboflow gives the lowest to an unused parent.
    The rule reads neither order nor use, so every split of a data set gets the same names.
    """
    given = {id: unicodedata.normalize("NFC", name).strip() for id, name in categories.items()}
    owners = {name: id for id, name in sorted(given.items())}
    names = {id: name if owners[name] == id else f"{name} (id {id})" for id, name in given.items()}
    repairs = [
        f"category shares its name, renamed: {name}"
        for id, name in names.items()
        if name != given[id]
    ]
    return Classes(tuple(names.values()), tuple(names)), repairs
