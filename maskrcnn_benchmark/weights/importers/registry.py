"""What a source of weights registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.utils.registry import Registry

Checkpoint = dict[str, Any]
"""Its `model` holds the tensors."""


class Importer(NamedTuple):
    """Both functions also get the config of the model that is to load the weights."""

    recognises: Callable[[Checkpoint, Config], bool]
    """Whether a file's content is in this source's layout. No two importers claim one layout."""
    translate: Callable[[Checkpoint, Config], Checkpoint]
    """The checkpoint under this project's names, with its `conventions` and any classes."""


IMPORTERS = Registry()

SCHEMES = Registry()
"""For `SCHEME://NAME`: a function from NAME and the config to the file's content, untranslated."""
