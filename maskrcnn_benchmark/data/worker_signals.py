"""Keep loader processes alive through a signal to the whole job, so that the trainer can save."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = {s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")}
_CAN_TELL_THE_SENDER = sys.platform == "linux"


@contextmanager
def signals_held() -> Iterator[None]:
    """Processes that start in this block inherit the mask, and so are safe from the first."""
    if not _CAN_TELL_THE_SENDER:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only_the_parent(_worker: int) -> None:
    """A `worker_init_fn`. The worker ends when its parent signals it, or is gone."""
    if _CAN_TELL_THE_SENDER:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_wait_for_the_parent, daemon=True).start()


def _wait_for_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive():
        received = signal.sigtimedwait(_SIGNALS, 1)
        if received and received.si_pid == parent.pid:
            break
    os._exit(0)  # torch reports any other status as a crash.
