"""Match what a user typed to known names: layers by pattern, and suggestions for mistakes."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from maskrcnn_benchmark.errors import InputError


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


def select(names: Iterable[str], patterns: Iterable[str], key: str) -> set[str]:
    """The dotted `names` in which one of the glob `patterns` matches whole parts.

    A pattern that matches nothing is an InputError, which names the config `key` that it came from.
    """
    names = list(names)
    chosen = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not found:
            layers = {".".join(name.split(".")[:depth]) for name in names for depth in (1, 2, 3)}
            raise InputError(f"{key} has {pattern!r}, which is no layer.{suggest(pattern, layers)}")
        chosen |= found
    return chosen
