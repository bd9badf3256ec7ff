"""What a check has to say about a data set."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.logger import escaped

logger = logging.getLogger(__name__)

Level = Literal["error", "repair", "warning", "note"]

_EXAMPLES = 3


@dataclass(frozen=True)
class Finding:
    """One thing that a check found: `what` it is, and the `cases`, such as files, that show it."""

    level: Level
    """Only an error stops a run."""
    what: str
    cases: Sequence[str] = ()

    def __str__(self) -> str:
        """The finding's text, with the count of its cases and a few examples."""
        if not self.cases:
            return self.what
        return f"{self.what} ({len(self.cases)}): {examples(self.cases)}"


class FindingJson(TypedDict):
    """A `Finding` in JSON's types."""

    level: Level
    what: str
    cases: list[str]


def as_json(findings: Iterable[Finding]) -> list[FindingJson]:
    return [
        FindingJson(level=finding.level, what=finding.what, cases=list(finding.cases))
        for finding in findings
    ]


def examples(items: Sequence[str]) -> str:
    """The first three items for a message, followed by how many more there are."""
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
