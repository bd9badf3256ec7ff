"""Make batches on threads, a few ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

Request = tuple[int, tuple[int, ...]]
"""An item's index, and the seed of everything random about it."""


class Seed(NamedTuple):
    """Of a training item."""

    run: int
    stream: int
    step: int
    place: int


Work = tuple[Sequence[Callable[[], Any]], Callable[[list[Any]], Any]]
"""A batch's jobs, and the function from their results to the batch."""

_BATCHES_AHEAD = 3


def in_threads(batches: Iterable[Work], workers: int) -> Iterator[Any]:
    if workers == 0:
        yield from (finish([job() for job in jobs]) for jobs, finish in batches)
        return
    pool, started = ThreadPoolExecutor(workers, "loader"), deque[Any]()

    def oldest() -> Any:
        futures, finish = started.popleft()
        return finish([future.result() for future in futures])

    try:
        for jobs, finish in batches:
            started.append(([pool.submit(job) for job in jobs], finish))
            if len(started) > max(_BATCHES_AHEAD, workers // len(jobs)):
                yield oldest()
        while started:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
