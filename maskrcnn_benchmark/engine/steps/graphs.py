"""Capture work as a CUDA graph, or as a stand-in with which a CPU can rehearse the same logic."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")

_READS_BACK = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Recorder:
    """CUDA graphs in one pool. A replay may overwrite any other's results, so copy them first."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], Any]) -> None:
        """Run `work` on the stream of capture, so that libraries set themselves up for it."""
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                work()
        finally:
            main.wait_stream(self.stream)

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """A function that replays `work`, which has not run yet.

        After a RuntimeError no earlier graph may be replayed: the failed one takes with it the
        cuBLAS workspace that they all use.
        """
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        random_state = torch.cuda.default_generators[main.device.index].clone_state()
        try:
            # Loader threads pin memory meanwhile, which the default mode would take for a fault.
            with torch.cuda.graph(graph, self._pool, self.stream, "thread_local"):
                result = work()
        except RuntimeError:
            # A broken capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(main)
            torch.cuda.default_generators[main.device.index].graphsafe_set_state(random_state)
            raise

        def replay() -> T:
            graph.replay()
            return result

        return replay


class StandIn(Recorder):
    """Like a graph, it replays the recorded operators on the same memory, and runs no Python."""

    def __init__(self) -> None:
        """It needs no device."""

    def warm_up(self, work: Callable[[], Any]) -> None:
        work()

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        tape = _Tape()
        try:
            with torch.random.fork_rng([]), tape:
                result = work()
        finally:
            tape.undo()

        def replay() -> T:
            tape.play()
            return result

        return replay


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, ...]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled model stays compiled, and its operators are recorded as they run."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        has_mask = any(getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1:]))
        is_plain_index = func is torch.ops.aten.index.Tensor and not has_mask
        if any(tag in func.tags for tag in _READS_BACK) and not is_plain_index:
            raise RuntimeError(f"{func} waits for the device, which a graph cannot")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        # Batch norm's schema does not admit that it changes its running statistics.
        names = [a.name for a in schema.arguments if a.is_write or a.name.startswith("running_")]
        written = [
            leaf for leaf in tree_leaves([given.get(name) for name in names]) if leaf is not None
        ]
        self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        operands = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = func(*args, **kwargs)
        self._calls.append(
            (func, *operands, tree_leaves(tree_map_only(Tensor, Tensor.detach, result)))
        )
        return result

    def undo(self) -> None:
        """Capturing changes nothing."""
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.data.copy_(before)

    @torch.no_grad()
    def play(self) -> None:
        for func, args, kwargs, outputs in self._calls:
            for old, new in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def can_capture(device: torch.device) -> bool:
    is_rehearsal = os.environ.get("MASKRCNN_GRAPHS") == "rehearse"
    return device.type == "cuda" or (device.type == "cpu" and is_rehearsal)


def recorder_for(device: torch.device) -> Recorder:
    return Recorder(device) if device.type == "cuda" else StandIn()
