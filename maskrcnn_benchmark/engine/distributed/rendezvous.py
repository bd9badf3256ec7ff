"""Give each start of a job its own keys in the launcher's store.

torchrun keeps one store over its restarts, so a rank could read another's address from the attempt
before. Its count of restarts is no way to tell them apart, as each node keeps its own.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from maskrcnn_benchmark.errors import TrainingError

_POLL_SECONDS = 0.02


def fresh_keys(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    """Each rank asks under a name that was never used, and rank 0 answers with a new prefix."""
    name = secrets.token_hex(8)
    if rank:
        store.set(f"asks/{rank}", name)
        fresh = dist.PrefixStore(store.get(f"answers/{name}").decode(), store)
        fresh.set(f"joined/{rank}", "")
        return fresh
    fresh, waiting = dist.PrefixStore(name, store), list(range(1, ranks))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [other for other in waiting if not fresh.check([f"joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TrainingError(f"Ranks {waiting} did not join in time. See their output.")
        for key in (f"asks/{other}" for other in waiting):
            if store.check([key]):
                store.set(f"answers/{store.get(key).decode()}", name)
        time.sleep(_POLL_SECONDS)
    return fresh
