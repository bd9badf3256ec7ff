"""What labels mean."""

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
        return self.keypoints[label - 1] if label <= len(self.keypoints) else ()

    def with_keypoints_of(self, others: Iterable["Classes"]) -> "Classes":
        """A class without keypoints takes those of the first of its namesakes that has some."""
        lists: dict[str, tuple[str, ...]] = {}
        for classes in (self, *others):
            lists = {n: own for n, own in zip(classes.names, classes.keypoints) if own} | lists
        keypoints = tuple(lists.get(name, ()) for name in self.names)
        return replace(self, keypoints=keypoints if any(keypoints) else ())

    def by_id(self) -> "Classes":
        """In the order of their ids, which is how detectron2 numbers them."""
        order = sorted(range(len(self)), key=self.ids.__getitem__)
        keypoints = tuple(self.keypoints_of(n + 1) for n in order) if self.keypoints else ()
        return Classes(tuple(self.names[n] for n in order), tuple(sorted(self.ids)), keypoints)

    def spelled_as(self, other: "Classes") -> "Classes":
        """These classes, under the names that `other` has for them where it spells them its way."""
        theirs = {plain_name(name): name for name in other.names if name not in self.names}
        names = (n if n in other.names else theirs.pop(plain_name(n), n) for n in self.names)
        return replace(self, names=tuple(names))

    @staticmethod
    def numbered(count: int) -> "Classes":
        """For a model whose weights do not name their classes."""
        labels = range(1, count + 1)
        return Classes(tuple(f"class {label}" for label in labels), tuple(labels))

    @staticmethod
    def union(lists: Iterable["Classes"]) -> "Classes":
        """Every name once, in order. A class whose id is already taken gets a new one."""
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
    """The same for the usual spellings of one class."""
    plain = "".join(name.replace("_", " ").casefold().split())
    return _VOC_NAMES.get(plain, plain)


def near_names(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in letter case, Unicode form, or what cannot be seen."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        shown = "".join(c for c in _UNSEEN.sub("", name) if c.isprintable() and not c.isspace())
        key = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", shown).casefold())
        groups.setdefault(key, []).append(name)
    return [group for group in groups.values() if len(group) > 1]
