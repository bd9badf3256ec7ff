"""End a run in good order when asked to by a signal."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
_ECHO_SECONDS = 1.0
"""A launcher may pass on a Ctrl-C that the terminal has delivered already."""


class Interruption(Hook):
    """A signal to any rank ends all after the same step. A second Ctrl-C does not wait for that."""

    def __init__(self) -> None:
        self.number, self._since = 0, 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                before = signal.signal(number, self._receive)
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            yield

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
