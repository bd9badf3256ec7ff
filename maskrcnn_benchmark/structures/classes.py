"""What labels mean."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Classes:
    """The foreground classes. Label `n` is `names[n - 1]`; label 0 is the background."""

    names: tuple[str, ...]
    ids: tuple[int, ...]
    """Each class's category id in the annotation file."""

    def __len__(self) -> int:
        return len(self.names)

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
        for classes in lists:
            for name, wanted in zip(classes.names, classes.ids, strict=True):
                if name not in ids:
                    ids[name] = max(taken) + 1 if wanted in taken else wanted
                    taken.add(ids[name])
        return Classes(tuple(ids), tuple(ids.values()))
