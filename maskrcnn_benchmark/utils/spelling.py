"""Suggestions for mistyped names."""

import difflib
from collections.abc import Iterable


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; or nothing.

    Case is ignored. A dotted name that is only in the wrong section finds the right one.
    """
    by_lower = {candidate.lower(): candidate for candidate in known}
    name = name.lower()[:200]
    ending = "." + name.rpartition(".")[2]
    misplaced = [candidate for candidate in by_lower if f".{candidate}".endswith(ending)]
    near = difflib.get_close_matches(name, misplaced or by_lower, cutoff=0 if misplaced else 0.6)
    return f" Did you mean {' or '.join(by_lower[match] for match in near)}?" if near else ""
