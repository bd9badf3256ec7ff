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
    """Turn categories by id into classes with distinct names, and list the renamings as repairs.

    Where several share a name, the highest id keeps it, since Roboflow gives the lowest to an
    unused parent. The rule reads neither order nor use, so every split of a data set gets the same
    names.
    """
    given = {id: unicodedata.normalize("NFC", name).strip() for id, name in categories.items()}
    highest_ids = {name: id for id, name in sorted(given.items())}
    names = {
        id: name if highest_ids[name] == id else f"{name} (id {id})" for id, name in given.items()
    }
    repairs = [
        f"category shares its name, renamed: {name}"
        for id, name in names.items()
        if name != given[id]
    ]
    return Classes(tuple(names.values()), tuple(names)), repairs
