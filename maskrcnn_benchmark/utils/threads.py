"""Work beside the main thread."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")
Work = tuple[Sequence[Callable[[], object]], Callable[[list[Any]], object]]
"""A group of jobs, and the function that makes one result of theirs, such as a batch."""

_QUEUED_PER_WORKER = 8


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Start `work` in a daemon thread, and return the future of its result.

    Unlike an executor's thread, this one cannot keep a failed process from exiting.
    """
    future: Future[T] = Future()

    def run() -> None:
        """Do the work, and put its result or its exception in the future."""
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_threads(groups: Iterable[Work], workers: int, ahead: int = 3) -> Iterator[Any]:
    """Run groups of jobs on threads, and yield each group's result in order.

    Only `ahead` groups are started before their turn, or as many as keep the workers busy. With no
    workers, the caller's thread does the jobs.
    """
    if workers == 0:
        yield from (finish([job() for job in jobs]) for jobs, finish in groups)
        return
    pool = ThreadPoolExecutor(workers, "worker")
    started: deque[tuple[list[Future[object]], Callable[[list[object]], object]]] = deque()

    def oldest() -> object:
        """Wait for the group that was started first, and return its result."""
        futures, finish = started.popleft()
        return finish([future.result() for future in futures])

    try:
        for jobs, finish in groups:
            started.append(([pool.submit(job) for job in jobs], finish))
            if len(started) > max(ahead, workers // len(jobs)):
                yield oldest()
        while started:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def thread_map(function: Callable[[Item], T], items: Iterable[Item], workers: int) -> Iterator[T]:
    """`map` on threads. Unlike `Executor.map`, it does not queue all the items at once."""
    groups = (([partial(function, item)], itemgetter(0)) for item in items)
    return in_threads(groups, workers, workers * _QUEUED_PER_WORKER)
