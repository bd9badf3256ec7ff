"""End a run in good order when asked to by a signal."""

import logging
import signal
import time
from contextlib import AbstractContextManager
from types import FrameType
from typing import NoReturn

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.utils.signals import handling

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
_ECHO_SECONDS = 1.0
"""A second Ctrl-C this soon is ignored: a launcher may pass on the one that the terminal sent."""


class Interruption(Hook):
    """Ends the run on all ranks after the same step, when any of them gets a signal.

    A second Ctrl-C does not wait for that.
    """

    def __init__(self) -> None:
        self.number = 0
        """The signal that was received, or 0."""
        self._received_at = 0.0

    def listening(self) -> AbstractContextManager[None]:
        """A block in which this hook handles SIGINT, SIGTERM and SIGUSR1."""
        return handling(_SIGNALS, self._receive)

    def _receive(self, number: int, _: FrameType | None) -> None:
        """Note the first signal, and raise KeyboardInterrupt on a further Ctrl-C."""
        if not self.number:
            self.number = number
            self._received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Stop all ranks as "interrupted" if any of them got a signal and steps remain."""
        number = trainer.channel.maximum(self.number)
        if number and record.iteration < trainer.max_iter and not trainer.status:
            self.number = number
            trainer.status = "interrupted"
            name = signal.Signals(number).name
            logger.info(
                "%s: stopping after step %d. The same command resumes.", name, record.iteration
            )

    def exit(self) -> NoReturn:
        """Exit as the signal would have, so that no script goes on with a half-trained model."""
        if self.number in (0, signal.SIGINT):
            raise KeyboardInterrupt
        raise SystemExit(128 + self.number)
