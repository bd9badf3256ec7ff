"""The stand-in graph refuses what a real capture refuses. On a GPU, the real one confirms that."""

import pytest
import stand_in
import torch
from commands import python

from maskrcnn_benchmark.engine.steps import graphs


def write(x, index, values):
    x = x.clone()
    x[index] = values
    return x


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(4) * gradient.tolist()


def differentiate(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(ReadsInBackward.apply(x), x)


def swallow_the_error(x):
    try:
        return x + x.sum().item()
    except RuntimeError:
        return x


REFUSED = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x.tolist(),
    "tolist in backward": differentiate,
    "numpy": lambda x: x.numpy(force=True),
    "cpu": lambda x: x.cpu(),
    "to cpu": lambda x: x.to("cpu"),
    "print": lambda x: str(x),
    "equal": lambda x: torch.equal(x, x + 1),
    "nonzero": lambda x: x.nonzero(),
    "masked read": lambda x: x[x > 1],
    "masked write": lambda x: write(x, x > 1, x[:2]),
    "new_tensor": lambda x: x + x.new_tensor([1, 2, 3, 4]),
    "tensor of a number": lambda x: x + torch.tensor(2.0, device=x.device),
    "list as an index": lambda x: x[[0, 2]],
    "number into an element": lambda x: write(x, 0, 5.0),
    "number at indices": lambda x: write(x, x.long()[:2], 5.0),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "a caught error": swallow_the_error,
}
ACCEPTED = {
    "number into a slice": lambda x: write(x, slice(1, 3), 5.0),
    "number under a mask": lambda x: write(x, x > 1, 5.0),
    "tensors at indices": lambda x: write(x, x.long()[:2], x[2:]),
    "indexed read": lambda x: x[x.long().flip(0)],
    "where": lambda x: torch.where(x > 1, x, 0) + torch.full((), 2.0, device=x.device),
}
RUN_AS_SCRIPT = f"""
import runpy, sys
sys.path.insert(0, "tests")
runpy.run_path({__file__!r}, run_name="__main__")
"""
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def capture(work, device):
    x = torch.arange(4.0, device=device)
    with stand_in.installed():
        return x, graphs.Recorder(x.device).capture(lambda: work(x))


@pytest.mark.parametrize("name", REFUSED)
def test_the_stand_in_refuses(name):
    with pytest.raises(RuntimeError, match="which a graph cannot"):
        capture(REFUSED[name], "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("name", ACCEPTED)
def test_a_replay_follows_its_input(name, device):
    x, replay = capture(ACCEPTED[name], device)
    x.copy_(x.flip(0))
    assert torch.equal(replay(), ACCEPTED[name](x))


def test_graphs_of_the_stand_in_live_and_die_together():
    recorder = stand_in.StandIn()
    replays = [recorder.capture(lambda: torch.ones(1)) for _ in range(3)]
    replays.pop()
    with pytest.raises(AssertionError, match="workspace"):
        replays[0]()
    with pytest.raises(RuntimeError, match="destroyed during a capture"):
        stand_in.StandIn().capture(replays.clear)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_capture_refuses_the_same():
    """Broken captures harm torch's allocator, so they get a process of their own."""
    assert python("-c", RUN_AS_SCRIPT).splitlines()[-1] == "accepted: []"


if __name__ == "__main__":
    accepted = []
    for name, work in REFUSED.items():
        try:
            capture(work, "cuda")
            accepted.append(name)
        except RuntimeError:
            torch.cuda.synchronize()
    print("accepted:", accepted)
