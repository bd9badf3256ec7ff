"""Turn SIGTERM into an exception, and hold signals back while files must not be left half done."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_ENDING = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """Give these signals to `handler` during the block. Only the main thread can."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, handler)
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        yield


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """SIGTERM and SIGHUP raise SystemExit, so that the block cleans up as it does for Ctrl-C.

    A signal that the program handles or ignores is left as it is.
    """
    received: list[int] = []

    def leave(number: int, _: FrameType | None) -> None:
        """Exit with the status that a shell gives a process that this signal killed."""
        received.append(number)
        raise SystemExit(128 + number)

    with handling([n for n in _ENDING if signal.getsignal(n) == signal.SIG_DFL], leave):
        yield
    if received:  # Python drops an exception that is raised while a finalizer runs.
        raise SystemExit(128 + received[0])


@contextmanager
def signals_held() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP take effect only when the block has ended."""
    received: list[int] = []
    try:
        with handling([signal.SIGINT, *_ENDING], lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
