"""End a run in good order when asked to by a signal."""

import logging
import signal
import time
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.utils.signals import handling

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
_ECHO_SECONDS = 1.0
"""A launcher may pass on a Ctrl-C that the terminal has delivered already."""


class Interruption(Hook):
    """A signal to any rank ends all after the same step. A second Ctrl-C does not wait for that."""

    def __init__(self) -> None:
        self.number, self._since = 0, 0.0

    def listening(self) -> AbstractContextManager[None]:
        return handling(_SIGNALS, self._receive)

    def _receive(self, number: int, _: Any) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        number = trainer.channel.maximum(self.number)
        if number and record.iteration < trainer.max_iter and not trainer.status:
            self.number, trainer.status = number, "interrupted"
            name = signal.Signals(number).name
            logger.info(
                "%s: stopping after step %d. The same command resumes.", name, record.iteration
            )

    def exit(self) -> NoReturn:
        """As the signal would have, so that no script goes on with a half-trained model."""
        if self.number in (0, signal.SIGINT):
            raise KeyboardInterrupt
        raise SystemExit(128 + self.number)
