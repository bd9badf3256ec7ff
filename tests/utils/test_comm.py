import datetime
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.miscellaneous import save_labels


class Named:
    def __init__(self, name):
        self.categories = {1: name}


def check_collectives(rank, size):
    assert (comm.get_rank(), comm.get_world_size()) == (rank, size)
    assert comm.is_main_process() == (rank == 0)
    comm.synchronize()
    uneven = ["x" * 1000 * other for other in range(size)]
    assert comm.all_gather(uneven[rank]) == uneven
    assert comm.broadcast(rank + 5) == 5

    # Each rank lists the names in another order.
    pairs = [("a", torch.tensor(1.0 + rank, requires_grad=True)), ("b", torch.tensor(10.0))]
    losses = dict(pairs[::-1] if rank else pairs)
    assert comm.reduce_dict(losses) == {"a": (1 + size) / 2, "b": 10}
    assert comm.reduce_dict(losses, average=False) == {"a": size * (1 + size) / 2, "b": 10 * size}
    assert losses["a"] == 1 + rank
    assert comm.reduce_dict({}) == {}


def run_rank(rank, folder):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    check_collectives(rank, 2)
    (folder / str(rank)).mkdir()
    save_labels([Named("cat")], folder / str(rank))
    dist.destroy_process_group()


def test_one_process():
    check_collectives(0, 1)


@pytest.mark.slow
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    ranks = [subprocess.Popen([sys.executable, __file__, str(r), tmp_path]) for r in range(2)]
    assert [process.wait() for process in ranks] == [0, 0]
    assert list(tmp_path.glob("*/labels.json")) == [tmp_path / "0" / "labels.json"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
