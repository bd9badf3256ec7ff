import multiprocessing
import os
import signal
import sys

import pytest
import torch

from maskrcnn_benchmark.data.loading.dataset_batches import DatasetBatches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sigtimedwait")


class Blanks(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return torch.zeros(3, 4, 4), None


def start_loading():
    """The batches after the first, and their two workers."""
    others = set(multiprocessing.active_children())
    batches = DatasetBatches(Blanks(), 0, 2)([[(index, (index,))] for index in range(40)])
    next(batches)
    return batches, set(multiprocessing.active_children()) - others


@pytest.mark.slow
def test_workers_outlive_signals_from_others_but_not_from_their_parent():
    batches, workers = start_loading()

    def signal_all():
        for worker in workers:
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
                os.kill(worker.pid, number)

    sender = multiprocessing.get_context("fork").Process(target=signal_all)
    sender.start()
    sender.join()
    assert [next(batches)[2][0] for _ in range(20)] == list(range(1, 21))
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    for worker in workers:
        worker.terminate()
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.slow
def test_workers_end_with_a_killed_parent():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def load_and_die():
        _batches, workers = start_loading()
        theirs.send([worker.pid for worker in workers])
        os.kill(os.getpid(), signal.SIGKILL)

    parent = context.Process(target=load_and_die)
    parent.start()
    theirs.close()
    assert len(ours.recv()) == 2
    assert ours.poll(60)  # The workers hold the other end open.
    with pytest.raises(EOFError):
        ours.recv()
    parent.join()
