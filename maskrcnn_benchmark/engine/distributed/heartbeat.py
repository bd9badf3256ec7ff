"""Tell a rank that is dead or cut off from one that is only slow."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from maskrcnn_benchmark.engine.distributed.ranks import Channel
from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.utils import comm

_FINISHED, _WORKING, _FAILED = range(3)
_BEAT_SECONDS, _GRACE_SECONDS = 1.0, 5.0
_LOST = (
    "Another rank has ended, or has not answered for RANK_TIMEOUT seconds. See its output. "
    "The same command resumes from the last checkpoint."
)


@contextmanager
def watching_ranks(timeout: float, last_words: Callable[[], None]) -> Iterator[None]:
    """Threads of all ranks meet once a second. No rank leaves the block before all are done.

    A main thread that waits for a lost rank cannot be woken, so then the process is ended.
    """
    if comm.get_world_size() == 1:
        yield
        return
    channel = Channel("heartbeat", timedelta(seconds=timeout))
    left, lost, state = threading.Event(), threading.Event(), _WORKING

    def beat() -> None:
        try:
            while (worst := channel.maximum(state)) == _WORKING:
                left.wait(_BEAT_SECONDS)
        except RuntimeError:
            worst = _FAILED
        if worst == _FAILED:
            lost.set()
            if not left.wait(_GRACE_SECONDS):
                print(f"error on rank {comm.get_rank()}: {_LOST}", file=sys.stderr, flush=True)
                try:
                    last_words()
                finally:
                    os._exit(1)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
        state = _FINISHED
    except RuntimeError as error:
        if not isinstance(error, TrainingError) and lost.wait(2 * _BEAT_SECONDS):
            raise TrainingError(_LOST) from error
        raise
    finally:
        state = _FINISHED if state == _FINISHED else _FAILED
        left.set()
        thread.join(None if state == _FINISHED else _GRACE_SECONDS)
