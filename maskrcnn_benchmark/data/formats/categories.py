"""Turn the categories that a file lists into classes and keypoint names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints

_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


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


def name_keypoints(listed: Sequence[Sequence[str]], count: int) -> tuple[str, ...]:
    """The first category's list of `count` names. Seventeen unnamed points are COCO's."""
    for names in (*listed, PersonKeypoints.NAMES):
        if len(names) == count:
            return tuple(names)
    return tuple(str(number) for number in range(1, count + 1))


def mirror_keypoints(names: Sequence[str]) -> tuple[int, ...]:
    """Pair names such as left_eye and right_eye, or l_paw and r_paw. Others map to themselves."""
    indices = {name.lower(): index for index, name in enumerate(names)}
    flips = list(range(len(names)))
    for name, index in indices.items():
        flips[index] = indices.get(_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name), index)
    return tuple(flips)
