"""Capture work as a CUDA graph. `tests/stand_in.py` lets a CPU rehearse the same logic."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from maskrcnn_benchmark.utils.memory import collection_paused

T = TypeVar("T")


class Recorder:
    """Captures CUDA graphs that share one memory pool and one stream.

    A replay may overwrite the results of any other, so copy them first. The graphs must also be
    dropped together: destroying one frees the cuBLAS workspace that all of them use.
    """

    def __init__(self, device: torch.device) -> None:
        """Create the CUDA stream and the memory pool that the recorded graphs share."""
        self.stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work` on the stream of capture, so that libraries set themselves up for it."""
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
        with collection_paused():
            return self._record(work)

    def _record(self, work: Callable[[], T]) -> Callable[[], T]:
        """Capture `work` as a graph. Each replay returns the same tensors, with new values."""
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream()
        generator = torch.cuda.default_generators[main.device.index]
        random_state = generator.clone_state()
        try:
            # Loader threads pin memory meanwhile, which the default mode would take for a fault.
            with torch.cuda.graph(graph, self._pool, self.stream, "thread_local"):
                result = work()
        except RuntimeError:
            # A broken capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(main)
            generator.graphsafe_set_state(random_state)
            raise

        def replay() -> T:
            """Replay the CUDA graph, and return the recorded outputs that it has overwritten."""
            graph.replay()
            return result

        return replay


def can_capture(device: torch.device) -> bool:
    """Whether work on `device` can be captured as a graph."""
    return device.type == "cuda"
