"""CUDA graphs that share one pool of memory."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

logger = logging.getLogger("maskrcnn_benchmark.trainer")

T = TypeVar("T")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class Recorder:
    """A replay may overwrite the results of any other, so copy them before the next one."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.failure = ""
        """Why nothing more is captured."""

    def rehearse(self, work: Callable[[], Any]) -> None:
        """Run `work` on the stream of capture, so that libraries set themselves up for it."""
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            work()
        main.wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> Callable[[], T] | None:
        """A function that replays `work`, which has not run yet. None if it cannot be captured."""
        if self.failure:
            return None
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        random_state = torch.cuda.default_generators[main.device.index].clone_state()
        try:
            # Loader threads pin memory meanwhile, which the default mode would take for a fault.
            with torch.cuda.graph(graph, self._pool, self.stream, "thread_local"):
                result = work()
        except RuntimeError as error:
            # A broken capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(main)
            torch.cuda.default_generators[main.device.index].graphsafe_set_state(random_state)
            self.failure = first_line(error.__context__ or error)
            logger.warning("Going on without CUDA graphs, since capture failed: %s", self.failure)
            return None

        def replay() -> T:
            graph.replay()
            return result

        return replay
