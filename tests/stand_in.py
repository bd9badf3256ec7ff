"""A stand-in for CUDA graphs, with which a CPU rehearses a captured training step.

Like a graph, it replays the recorded operators on the same memory, and runs no Python. It refuses
what a real capture refuses: reading from the device, uploading from the host, waiting, seeding,
and destroying a graph meanwhile. No graph replays once another of its recorder is gone.

`python tests/stand_in.py train ...` runs any `maskrcnn` command with it. On a CPU, an R-CNN or a
RetinaNet also needs `MODEL.ROI_HEADS.PADDING keep`.
"""

import pkgutil
import sys
import threading
import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from maskrcnn_benchmark.engine.steps import graphs

aten = torch.ops.aten

READS_BACK = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
INDEXED_WRITES = (aten.index_put, aten.index_put_, aten._index_put_impl_)
# On a CPU, these dispatch no operator.
WAITING_METHODS = ("tolist", "numpy", "cpu", "__repr__")
FORBIDDEN_FUNCTIONS = (
    "torch.cuda.synchronize",
    "torch.accelerator.synchronize",
    "torch.manual_seed",
    "torch.get_rng_state",
)


@contextmanager
def installed():
    """In this block, steps on a CPU are captured by the stand-in. A GPU keeps its real graphs."""
    real = graphs.Recorder

    def recorder(device):
        return StandIn() if device.type == "cpu" else real(device)

    with (
        patch.object(graphs, "Recorder", recorder),
        patch.object(graphs, "can_capture", lambda device: device.type in ("cpu", "cuda")),
    ):
        yield


class StandIn(graphs.Recorder):
    recording = None
    """The tape that is being recorded, by any recorder."""

    def __init__(self):
        self.has_lost_a_graph = False

    def _run_on_stream(self, work):
        work()

    def _record(self, work):
        tape = StandIn.recording = Tape()
        weakref.finalize(tape, self._lose_a_graph)
        try:
            with torch.random.fork_rng([]), tape.guarding_python(), tape:
                result = work()
        finally:
            StandIn.recording = None
            tape.undo()
        if tape.fault:  # Catching the error does not mend a capture.
            raise RuntimeError(tape.fault)

        return self._replay_of(tape), result

    def _cut(self):
        return self._replay_of(StandIn.recording)

    def _replay_of(self, tape):
        calls = tape.take_calls()

        def replay():
            assert not self.has_lost_a_graph, "A graph replays after its workspace was freed."
            tape.play(calls)

        return replay

    def _lose_a_graph(self):
        self.has_lost_a_graph = True
        if StandIn.recording:
            StandIn.recording.fault = "A graph was destroyed during a capture"


class Tape(TorchDispatchMode):
    """Records the operators that run, so that it can take them back and repeat them."""

    def __init__(self):
        super().__init__()
        self.fault = ""
        self._calls = []
        self._overwritten = []
        self._from_host = []
        self._thread = threading.get_ident()
        self._is_in_operator = False

    @classmethod
    def ignore_compile_internals(cls):
        """A compiled model stays compiled, and its operators are recorded as they run."""
        return True

    def refuse(self, what):
        self.fault = f"{what}, which a graph cannot"
        raise RuntimeError(self.fault)

    @contextmanager
    def guarding_python(self):
        """Refuse the calls that no operator shows. Patches reach backward passes too."""

        def guarded(name, function, is_refused=lambda *_, **__: True):
            def call(*args, **kwargs):
                is_captured = threading.get_ident() == self._thread and not self._is_in_operator
                if is_captured and is_refused(*args, **kwargs):
                    self.refuse(f"{name} waits for the device")
                return function(*args, **kwargs)

            return call

        def names_the_host(_, *args, **kwargs):
            return any(isinstance(x, str) and x == "cpu" for x in (*args, *kwargs.values()))

        with ExitStack() as stack:
            for name in WAITING_METHODS:
                stack.enter_context(
                    patch.object(Tensor, name, guarded(name, getattr(Tensor, name)))
                )
            stack.enter_context(
                patch.object(Tensor, "to", guarded("to", Tensor.to, names_the_host))
            )
            for name in FORBIDDEN_FUNCTIONS:
                stack.enter_context(patch(name, guarded(name, pkgutil.resolve_name(name))))
            yield

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self._check(func, args, kwargs)
        self._is_in_operator = True
        try:
            result = self._run(func, args, kwargs)
        finally:
            self._is_in_operator = False
        if func is aten.lift_fresh.default:
            self._from_host.append(result)
        return result

    def _check(self, func, args, kwargs):
        is_write = func.overloadpacket in INDEXED_WRITES
        indices = []
        if is_write or func is aten.index.Tensor:
            indices = [index for index in args[1] if index is not None]
        has_mask = any(index.dtype == torch.bool for index in indices)
        uploads = [
            leaf
            for leaf in tree_leaves((args, kwargs))
            if any(leaf is tensor for tensor in self._from_host)
        ]
        # A Python number that fills a slice or a mask is handed to the kernel, and not uploaded.
        if func is aten.fill_.Tensor:
            uploads = [tensor for tensor in uploads if tensor is not args[1]]
        elif is_write and has_mask:
            accumulates = len(args) > 3 and args[3]
            if len(indices) > 1 or accumulates or not any(x is args[2] for x in uploads):
                self.refuse(f"{func} with a mask waits for the device")
            if args[2].numel() == 1:
                uploads = [tensor for tensor in uploads if tensor is not args[2]]
        if uploads:
            self.refuse(f"{func} uploads values from the host")
        is_plain_index = func is aten.index.Tensor and not has_mask
        if any(tag in func.tags for tag in READS_BACK) and not is_plain_index:
            self.refuse(f"{func} waits for the device")

    def _run(self, func, args, kwargs):
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        arguments = func._schema.arguments
        given = dict(zip((argument.name for argument in arguments), args)) | kwargs
        # Batch norm's schema does not admit that it changes its running statistics.
        names = [a.name for a in arguments if a.is_write or a.name.startswith("running_")]
        for tensor in tree_leaves([given.get(name) for name in names]):
            if tensor is not None:
                self._overwritten.append((tensor.detach(), tensor.clone()))
        operands = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = func(*args, **kwargs)
        outputs = tree_leaves(tree_map_only(Tensor, Tensor.detach, result))
        self._calls.append((func, *operands, outputs))
        return result

    def undo(self):
        """Put back what the operators overwrote, since capturing changes nothing."""
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.data.copy_(before)

    def take_calls(self):
        """End a graph, and return its operators."""
        if threading.get_ident() != self._thread:
            self.refuse("another thread ends the capture")
        calls, self._calls = self._calls, []
        return calls

    @torch.no_grad()
    def play(self, calls):
        for func, args, kwargs, outputs in calls:
            for old, new in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


if __name__ == "__main__":
    from maskrcnn_benchmark.cli import main

    with installed():
        main(sys.argv[1:])
