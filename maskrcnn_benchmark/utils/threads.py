"""Work beside the main thread."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

from maskrcnn_benchmark.utils.signals import signals_held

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


def map_beside(
    function: Callable[[Item], T],
    items: Iterable[Item],
    workers: int,
    torch_threads: int,
    size_of: Callable[[Item], int],
    room: int,
    stopped: threading.Event | None = None,
) -> Generator[T, None, None]:
    """`map` on threads that each give torch `torch_threads`, with a bound on what is under way.

    That is two items more than there are workers, whose sizes add up to at most `room`. The
    caller's thread takes a larger item itself, as it takes all if there are no workers.
    `stopped` is set before the workers are waited for, so that long work can give up.
    """
    import torch  # The commands' first checks use this module, and must not wait for torch.

    if workers == 0:
        yield from map(function, items)
        return
    usual_threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, "beside")
    started: deque[tuple[Future[T], int]] = deque()
    everyone = threading.Barrier(workers)

    def limit_torch(_: int) -> None:
        """Set one worker's threads. torch would give it the default at its first use."""
        torch.get_num_threads()
        torch.set_num_threads(torch_threads)
        everyone.wait()

    try:
        with signals_held():
            list(pool.map(limit_torch, range(workers)))
            torch.set_num_threads(usual_threads)  # It is also the default of later threads.
        for item in items:
            size = size_of(item)
            while started and size + sum(held for _, held in started) > room:
                yield started.popleft()[0].result()
            if size > room:
                yield function(item)
                continue
            started.append((pool.submit(function, item), size))
            while started and (len(started) > workers + 1 or started[0][0].done()):
                yield started.popleft()[0].result()
        while started:
            yield started.popleft()[0].result()
    finally:
        if stopped:
            stopped.set()
        pool.shutdown(cancel_futures=True)
