"""What a check has to say about a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_EXAMPLES = 3


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "repair", "warning", "note"]
    """Only an error stops a run."""
    what: str
    cases: Sequence[str] = ()

    def __str__(self) -> str:
        return (
            f"{self.what} ({len(self.cases)}): {examples(self.cases)}" if self.cases else self.what
        )


def examples(items: Sequence[str]) -> str:
    rest = f"; and {len(items) - _EXAMPLES} more" if len(items) > _EXAMPLES else ""
    return "; ".join(items[:_EXAMPLES]) + rest
