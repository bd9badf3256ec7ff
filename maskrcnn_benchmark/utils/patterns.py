"""Choose layers by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import suggest


def select(names: Iterable[str], patterns: Iterable[str], key: str) -> set[str]:
    """The dotted `names` in which a glob pattern matches whole parts. Each pattern must match."""
    names, chosen = list(names), set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not found:
            layers = {".".join(name.split(".")[:depth]) for name in names for depth in (1, 2, 3)}
            raise InputError(f"{key} has {pattern!r}, which is no layer.{suggest(pattern, layers)}")
        chosen |= found
    return chosen
