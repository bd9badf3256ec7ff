"""The tables in which each source of weights registers how it is fetched and translated."""

import re
from collections.abc import Callable
from typing import NamedTuple

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.utils.registry import Registry
from maskrcnn_benchmark.weights.storage import Checkpoint

Conventions = dict[str, object]
"""The settings that weights were trained with and depend on, by dotted key."""
Rules = dict[str, str | Callable[[re.Match[str]], str]]
"""Regular expressions for another project's layer names, each with its replacement."""


class Importer(NamedTuple):
    """Recognises and translates one project's weights.

    Both functions also get the config of the model that is to load the weights.
    """

    recognises: Callable[[Checkpoint, Config], bool]
    """Whether a file's content is in this source's layout. No two importers claim one layout."""
    translate: Callable[[Checkpoint, Config], Checkpoint]
    """The checkpoint under this project's names, with its `conventions` and any classes."""


def apply_first_rule(rules: Rules, name: str) -> str | None:
    """The replacement of the first pattern that matches all of `name`, or None if none does."""
    for pattern, replacement in rules.items():
        if match := re.fullmatch(pattern, name):
            return replacement(match) if callable(replacement) else match.expand(replacement)
    return None


IMPORTERS = Registry()
"""An Importer for each project, by the project's name."""

SCHEMES = Registry()
"""For `SCHEME://NAME`: a function from NAME and the config to the file's content, untranslated."""
