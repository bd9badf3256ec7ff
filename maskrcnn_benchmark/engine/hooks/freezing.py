"""Keep layers as they are, for a whole run or for its start."""

import logging
from collections.abc import Sequence

from torch import nn

from maskrcnn_benchmark.engine.loop import Hook, Trainer
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import select
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.matching import layers

logger = logging.getLogger("maskrcnn_benchmark.trainer")


def parameters_named(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """The parameters that MODEL.FREEZE's `patterns` match. Refuses to leave nothing to train."""
    named = dict(unwrap(model).named_parameters())
    chosen = select(named, patterns, "MODEL.FREEZE")
    if all(name in chosen or not parameter.requires_grad for name, parameter in named.items()):
        raise InputError(f"MODEL.FREEZE {list(patterns)} leaves nothing to train.")
    return {name: parameter for name, parameter in named.items() if name in chosen}


class Freezer(Hook):
    """Freezes layers, with their batch-norm statistics, from step `start` until `end` or for good.

    Under DDP, layers that start or stop being trained need MODEL.ALLOW_UNUSED_PARAMETERS.
    """

    def __init__(self, patterns: Sequence[str], start: int = 0, end: int = 0) -> None:
        self.patterns = patterns
        self.start = start
        self.end = end
        self._frozen = False

    def before_train(self, trainer: Trainer) -> None:
        """Find the parameters and batch norms that the patterns name."""
        self._chosen = parameters_named(trainer.model, self.patterns)
        chosen = set(self._chosen.values())
        self._trained = [p for p in trainer.step.parameters if p in chosen]
        norms = [
            m for m in trainer.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        self._norms = [norm for norm in norms if norm.weight in chosen]

    def before_step(self, trainer: Trainer) -> None:
        """Freeze or unfreeze the layers if this step begins or ends their range."""
        has_ended = self.end > 0 and trainer.iteration >= self.end
        frozen = trainer.iteration >= self.start and not has_ended
        if frozen != self._frozen:
            self._frozen = frozen
            logger.info("%s %s", "Freezing" if frozen else "Unfreezing", layers(self._chosen))
            for parameter in self._trained:
                parameter.requires_grad_(not frozen)
            for norm in self._norms:
                norm.train(not frozen)
            trainer.step.reset()
        if frozen:
            for norm in self._norms:  # A script may have called `train()` since.
                norm.eval()
