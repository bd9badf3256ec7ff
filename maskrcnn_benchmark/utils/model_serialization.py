"""The original's import path of loading by suffix."""

import logging
from collections.abc import Mapping

from torch import Tensor, nn

from maskrcnn_benchmark.weights.matching import load_tensors


def load_state_dict(model: nn.Module, loaded_state_dict: Mapping[str, Tensor]) -> None:
    """Load weights into the model. Each of its keys gets the longest saved key that it ends in."""
    logging.getLogger(__name__).info("%s", load_tensors(model, loaded_state_dict, "The state dict"))
