"""Models inside DistributedDataParallel, DataParallel or `torch.compile`."""

import re
from typing import Any

from torch import nn

_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")


def unwrap(model: nn.Module) -> Any:
    """The model inside any layers of DistributedDataParallel, DataParallel and `torch.compile`."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def bare_key(key: str) -> str:
    """A state-dict key without the prefixes that wrappers add."""
    return _PREFIXES.sub("", key)
