from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from commands import python

from maskrcnn_benchmark.engine.distributed import fresh_keys
from maskrcnn_benchmark.errors import TrainingError


@pytest.mark.slow
def test_killed_runs_end_the_same_and_other_ranks_keep_the_order():
    said = python("benchmarks/faults.py", "--kills", 5, "--scenarios", 10, 1, 0, "--steps", 4)
    assert "5 kills, and every run ended as if uninterrupted" in said
    assert all(f"{n} rank(s)" in said for n in (1, 2, 3))
    assert "the order of images continues" in said


def test_a_restart_sees_no_key_of_the_attempt_before():
    store, patience = dist.HashStore(), timedelta(minutes=1)
    for attempt, order in enumerate([(0, 1, 2), (2, 1, 0), (0, 1), (0, 2, 1)]):
        with ThreadPoolExecutor(3) as pool:
            joining = [pool.submit(fresh_keys, store, rank, len(order), patience) for rank in order]
        views = [each.result() for each in joining]
        assert not any(view.check(["address"]) for view in views)
        views[0].set("address", str(attempt))
        assert {int(view.get("address")) for view in views} == {attempt}

    with pytest.raises(TrainingError, match=r"Ranks \[1, 2\] did not join"):
        fresh_keys(store, 0, 3, timedelta(seconds=0.1))
