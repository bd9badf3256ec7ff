"""Whether prediction may take its shortcuts with a model."""

import torch
from torch import nn

from maskrcnn_benchmark.layers.norm import LevelNorms
from maskrcnn_benchmark.modeling.detector.hub import HubDetector
from maskrcnn_benchmark.modeling.detector.retinanet import AnchorNetwork
from maskrcnn_benchmark.utils.fast_path import has_fast_path, overridden

_OWN_HOOKS = ("transformers.", "maskrcnn_benchmark.modeling.")
"""The modules whose hooks keep each thread's results apart."""


def is_self_contained(model: nn.Module) -> bool:
    """Whether a call of the model keeps no state, and runs no code that a user has added.

    Threads may then call it at once, a graph may stand in for it, and nothing reads the mask of a
    detection that is about to be dropped.
    """
    if isinstance(model, HubDetector):
        is_known = not overridden(model, HubDetector)
    elif isinstance(model, AnchorNetwork):
        # A GPU is where padding is kept, so this asks only whether all parts declare a fast path.
        is_known = has_fast_path(model) and model.has_fixed_shapes(torch.device("cuda"))
    else:
        return False
    return is_known and not any(map(_keeps_state, model.modules()))


def _keeps_state(module: nn.Module) -> bool:
    """Whether one call of a module may leave something behind for the next, or for a user."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    is_watched = any(not getattr(hook, "__module__", "").startswith(_OWN_HOOKS) for hook in hooks)
    return is_watched or module.training or isinstance(module, LevelNorms)
