"""Work beside the main thread."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

T = TypeVar("T")
Work = tuple[Sequence[Callable[[], Any]], Callable[[list[Any]], Any]]
"""A group of jobs, and the function that makes one result of theirs, such as a batch."""

_QUEUED_PER_WORKER = 8


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one cannot keep a failed process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_threads(groups: Iterable[Work], workers: int, ahead: int = 3) -> Iterator[Any]:
    """Each group's result, in order. With no workers, the caller's thread does the jobs.

    Only `ahead` groups are started before their turn, or as many as keep the workers busy.
    """
    if workers == 0:
        yield from (finish([job() for job in jobs]) for jobs, finish in groups)
        return
    pool, started = ThreadPoolExecutor(workers, "worker"), deque[Any]()

    def oldest() -> Any:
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


def thread_map(function: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """`map` on threads. Unlike `Executor.map`, it does not queue all the items at once."""
    groups = (([partial(function, item)], itemgetter(0)) for item in items)
    return in_threads(groups, workers, workers * _QUEUED_PER_WORKER)
