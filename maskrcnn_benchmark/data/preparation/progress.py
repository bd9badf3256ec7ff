"""How a caller shows the progress of long steps."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Track(Protocol):
    def __call__(
        self, iterable: Iterable[T], description: str, total: int | None = None
    ) -> Iterable[T]: ...


def untracked(iterable: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return iterable
