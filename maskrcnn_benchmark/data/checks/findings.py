"""What a check has to say about a data set."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.logger import escaped

logger = logging.getLogger(__name__)

Level = Literal["error", "repair", "warning", "note"]

_EXAMPLES = 3


@dataclass(frozen=True)
class Finding:
    level: Level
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


def accept(source: object, findings: Iterable[Finding]) -> None:
    """Log the findings about a source, and raise its errors as one."""
    errors = []
    for finding in findings:
        if finding.level == "error":
            errors.append(f"{finding}.")
        else:
            level = logging.INFO if finding.level == "note" else logging.WARNING
            logger.log(level, "%s", escaped(f"{source}: {finding}"))
    if errors:
        raise InputError(f"{source}: {' '.join(errors)}")
