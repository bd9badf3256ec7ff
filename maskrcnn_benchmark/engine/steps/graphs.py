"""Capture work as a CUDA graph. `tests/stand_in.py` lets a CPU rehearse the same logic."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from maskrcnn_benchmark.utils.devices import mark_queue
from maskrcnn_benchmark.utils.memory import collection_paused

T = TypeVar("T")
Job = Callable[[], None]


class Recorder:
    """Captures CUDA graphs that share one memory pool and one stream.

    A replay may overwrite the results of any other, so copy them first. The graphs must also be
    dropped together: destroying one frees the cuBLAS workspace that all of them use.
    """

    _earlier: list[Job] | None = None
    """During a capture, what replays the graphs that it has finished so far."""
    _is_warming_up = False

    def __init__(self, device: torch.device) -> None:
        """Create the CUDA stream and the memory pool that the recorded graphs share."""
        self.stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._capturing = ExitStack()

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run all that a capture of `work` would record, so that libraries set themselves up.

        That includes the jobs that `run_first` would skip. One may have a shape of its own, and
        cuDNN cannot search for its kernels during a capture.
        """
        self._is_warming_up = True
        try:
            self._run_on_stream(work)
        finally:
            self._is_warming_up = False

    def _run_on_stream(self, work: Callable[[], object]) -> None:
        """Run `work` on the stream of capture, in its turn among the current stream's work."""
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                work()
        finally:
            main.wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Record `work` without running it, and return a function that replays it.

        After a RuntimeError, no earlier graph of this recorder may be replayed.
        """
        gc.collect()  # Freeing an old graph during a capture would break it.
        earlier: list[Job] = []
        self._earlier = earlier
        try:
            with collection_paused():
                last, result = self._record(work)
        finally:
            self._earlier = None

        def replay() -> T:
            """Replay the graphs, and return the recorded outputs that they have overwritten."""
            for job in (*earlier, last):
                job()
            return result

        return replay

    def run_first(self, count: Tensor, jobs: Sequence[Job]) -> None:
        """Run the first `count` of the `jobs`, which is at least one, also in each replay.

        A graph cannot branch, so in a capture each job becomes a graph of its own. That needs the
        thread that began the capture.
        """
        if self._is_warming_up:
            count = torch.full_like(count, len(jobs))
        if self._earlier is None:
            return run_first(count, jobs)
        count = count.clone()  # So the graph that ends here is never empty, which torch warns of.
        self._earlier.append(self._cut())
        replays = []
        for job in jobs:
            job()
            replays.append(self._cut())
        self._earlier.append(partial(run_first, count, replays))

    def _record(self, work: Callable[[], T]) -> tuple[Job, T]:
        """Capture `work`. Returns what replays its last graph, and its result."""
        main = torch.cuda.current_stream()
        generator = torch.cuda.default_generators[main.device.index]
        random_state = generator.clone_state()
        try:
            with self._capturing:
                self._begin()
                result = work()
            return self._graph.replay, result
        except RuntimeError:
            # A broken capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(main)
            generator.graphsafe_set_state(random_state)
            raise

    def _begin(self) -> None:
        """Start to capture a new graph."""
        self._graph = torch.cuda.CUDAGraph()
        # Loader threads pin memory meanwhile, which the default mode would take for a fault.
        capturing = torch.cuda.graph(self._graph, self._pool, self.stream, "thread_local")
        self._capturing.enter_context(capturing)

    def _cut(self) -> Job:
        """End the graph that is being captured, and start another. Returns the first's replay."""
        self._capturing.close()
        replay = self._graph.replay
        self._begin()
        return replay


def run_first(count: Tensor, jobs: Sequence[Job]) -> None:
    """Run the first `count` of the `jobs`, which is at least one.

    The device works on the first job while the host waits for the count.
    """
    on_host = count.to("cpu", non_blocking=count.is_cuda)  # `wait` knows only CUDA.
    wait = mark_queue(count.device)
    jobs[0]()
    wait()
    for job in jobs[1 : int(on_host)]:
        job()


def can_capture(device: torch.device) -> bool:
    """Whether work on `device` can be captured as a graph."""
    return device.type == "cuda"
