"""A head of fixed shapes runs only on the slots that are in use, also from graphs."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import MagicMock

import pytest
import stand_in
import torch
from torch import nn

from maskrcnn_benchmark.engine.steps import graphs
from maskrcnn_benchmark.modeling.roi_heads.used_slots import on_used_slots, skipping_unused_slots

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SLOTS = 11  # Parts of 3, 3, 3 and 2.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("frozen", ["nothing", "input", "layers"])
def test_a_replay_runs_the_parts_in_use_and_loses_no_roi(device, frozen):
    torch.manual_seed(0)
    head = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, 3, 1)).to(device).double()
    head.requires_grad_(frozen != "layers")
    x = torch.randn(SLOTS, 2, 3, 3, device=device).double().requires_grad_(frozen != "input")
    factors = torch.rand(SLOTS, 1, 1, 1, device=device)
    valid = torch.zeros(SLOTS, dtype=torch.bool, device=device)
    leaves = [leaf for leaf in (x, *head.parameters()) if leaf.requires_grad]

    def one_pass():
        y = on_used_slots(lambda part, factor: head(part) * factor, head, valid, x, factors)
        loss = torch.where(valid, y.square().sum((1, 2, 3)), 0).sum()
        return y.detach(), loss.detach(), torch.autograd.grad(3 * loss, leaves)

    def pass_in_parts():
        with (
            skipping_unused_slots(recorder.run_first),
            torch.autograd.set_multithreading_enabled(False),
        ):
            return one_pass()

    with stand_in.installed():
        recorder = graphs.Recorder(x.device)
    recorder.warm_up(pass_in_parts)
    replay = recorder.capture(pass_in_parts)
    for used, rows in [(range(11), 11), (range(3), 3), ([], 3), (range(4), 6), ([1, 8], 9)]:
        valid.zero_()
        valid[list(used)] = True
        with torch.no_grad():
            x.normal_()
        whole, *expected = one_pass()
        for run in (replay, pass_in_parts):
            y, *found = run()
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(y[:rows], whole[:rows])
            assert not y[rows:].any()


def test_a_capture_meets_no_shape_that_the_warm_up_skipped():
    """cuDNN would search for the shorter last part's kernels, which breaks a capture."""
    head = nn.Conv2d(2, 3, 1)
    x = torch.randn(SLOTS, 2, 3, 3)
    valid = torch.arange(SLOTS) < 2
    lengths = []
    head.register_forward_hook(lambda _, given, output: lengths.append(len(output)))
    recorder = stand_in.StandIn()

    def one_pass():
        with skipping_unused_slots(recorder.run_first):
            torch.autograd.grad(on_used_slots(head, head, valid, x).sum(), head.weight)

    recorder.warm_up(one_pass)
    assert lengths == [3, 3, 3, 2]
    one_pass()
    assert lengths[4:] == [3]


def test_the_real_recorder_gives_each_part_a_graph(monkeypatch):
    """CUDA's graphs are replaced by lists of what was noted while each was being captured."""
    capturing = []
    replayed = []

    class Graph(list):
        def replay(self):
            replayed.extend(self)

    @contextmanager
    def capture(graph, *_):
        assert not capturing
        capturing.append(graph)
        yield
        capturing.pop()

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "default_generators": MagicMock()}
    for name in ("Stream", "graph_pool_handle", "current_stream"):
        stand_ins[name] = MagicMock()
    for name, replacement in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    recorder = graphs.Recorder(torch.device("cuda"))

    def note(step):
        capturing[0].append(step)

    def work():
        note("before")
        recorder.run_first(torch.tensor(2), [partial(note, number) for number in range(4)])
        note("after")
        return "result"

    assert recorder.capture(work)() == "result"
    assert replayed == ["before", 0, 1, "after"] and not capturing
