"""The classes that labels stand for, and matching their names across spellings."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace

_UNSEEN = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f]")
"""What shows nothing, although Unicode counts it as printable."""
_VOC_NAMES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
"""Many COCO models are published with these names in place of COCO's."""


@dataclass(frozen=True)
class Classes:
    """The foreground classes. Label `n` is `names[n - 1]`; label 0 is the background."""

    names: tuple[str, ...]
    ids: tuple[int, ...]
    """Each class's category id in the annotation file."""
    keypoints: tuple[tuple[str, ...], ...] = ()
    """The names of each class's keypoints, in order. Empty if no class has any."""

    def __len__(self) -> int:
        return len(self.names)

    def keypoints_of(self, label: int) -> tuple[str, ...]:
        """The names of the keypoints of the class with this `label`. Empty if it has none."""
        return self.keypoints[label - 1] if label <= len(self.keypoints) else ()

    def with_keypoints_of(self, others: Iterable["Classes"]) -> "Classes":
        """These classes, with missing keypoint names filled in from `others`.

        A class without keypoints takes those of the first class of the same name that has some.
        """
        lists: dict[str, tuple[str, ...]] = {}
        for classes in (self, *others):
            named = {
                name: points for name, points in zip(classes.names, classes.keypoints) if points
            }
            lists = named | lists
        keypoints = tuple(lists.get(name, ()) for name in self.names)
        return replace(self, keypoints=keypoints if any(keypoints) else ())

    def by_id(self) -> "Classes":
        """These classes in the order of their ids, which is how detectron2 numbers them."""
        order = sorted(range(len(self)), key=self.ids.__getitem__)
        keypoints = tuple(self.keypoints_of(n + 1) for n in order) if self.keypoints else ()
        return Classes(tuple(self.names[n] for n in order), tuple(sorted(self.ids)), keypoints)

    def spelled_as(self, other: "Classes") -> "Classes":
        """These classes, under the names that `other` has for them where it spells them its way.

        A name stays as it is if either side has two that it could be, such as `a` and `A`.
        """
        ours = _by_plain_name(set(self.names) - set(other.names))
        theirs = _by_plain_name(set(other.names) - set(self.names))
        renamed = {
            names[0]: theirs[plain][0]
            for plain, names in ours.items()
            if len(names) == len(theirs.get(plain, ())) == 1
        }
        return replace(self, names=tuple(renamed.get(name, name) for name in self.names))

    def extended_by(self, other: "Classes") -> "Classes":
        """These classes, spelled as `other` spells them, and then the further ones of `other`."""
        return Classes.union([self.spelled_as(other), other])

    @staticmethod
    def numbered(count: int) -> "Classes":
        """Classes called "class 1" to "class `count`", for weights that do not name theirs."""
        labels = range(1, count + 1)
        return Classes(tuple(f"class {label}" for label in labels), tuple(labels))

    @staticmethod
    def union(lists: Iterable["Classes"]) -> "Classes":
        """The classes of all `lists`, with every name once, in order.

        A class whose id is already taken gets a new one.
        """
        ids: dict[str, int] = {}
        taken: set[int] = set()
        lists = list(lists)
        for classes in lists:
            for name, wanted in zip(classes.names, classes.ids, strict=True):
                if name not in ids:
                    ids[name] = max(taken) + 1 if wanted in taken else wanted
                    taken.add(ids[name])
        return Classes(tuple(ids), tuple(ids.values())).with_keypoints_of(lists)


def plain_name(name: str) -> str:
    """A key that is the same for the usual spellings of one class."""
    plain = _as_seen(name).replace("_", "")
    return _VOC_NAMES.get(plain, plain)


def _by_plain_name(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the `names` by their `plain_name`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(plain_name(name), []).append(name)
    return groups


def _as_seen(name: str) -> str:
    """The name without its letter case, its Unicode form, and what cannot be seen."""
    shown = "".join(c for c in _UNSEEN.sub("", name) if c.isprintable() and not c.isspace())
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", shown).casefold())


def near_names(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in letter case, Unicode form, or what cannot be seen."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(_as_seen(name), []).append(name)
    return [group for group in groups.values() if len(group) > 1]
