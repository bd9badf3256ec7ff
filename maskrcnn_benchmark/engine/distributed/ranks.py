"""Join the process group that a launcher describes, and wait for each other without a deadline."""

import functools
import os
import secrets
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from maskrcnn_benchmark.errors import TrainingError
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import select_device

T = TypeVar("T")

_PATIENCE = timedelta(hours=24)


@contextmanager
def process_group(device_name: str, local_rank: int) -> Iterator[bool]:
    """Yields whether this process is one of several."""
    if int(os.environ.get("WORLD_SIZE", 1)) <= 1 or dist.is_initialized():
        yield comm.get_world_size() > 1
        return
    device = select_device(device_name, local_rank)
    store, rank, ranks = next(dist.rendezvous("env://", timeout=dist.default_pg_timeout))
    store = fresh_keys(store, rank, ranks, dist.default_pg_timeout)
    if device.type == "cuda":
        dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    yield True
    # After a failure the others may never arrive, so only a clean end waits for them.
    comm.synchronize()
    _channel.cache_clear()
    dist.destroy_process_group()


def parallelise(model: nn.Module, device: torch.device, allow_unused: bool = False) -> nn.Module:
    # DDP regroups gradients after its first step, unless it looks for unused ones. With three ranks
    # that reorders the sums, so the first step after resuming would round differently.
    exact = device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
    # torch 2.13 renames `broadcast_buffers`, and earlier releases lack the new name.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.parallel.DistributedDataParallel(
            model,
            device_ids=[device.index] if device.type == "cuda" else None,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=allow_unused or (exact and comm.get_world_size() > 2),
        )


def share_statistics(model: nn.Module) -> None:
    """Give all ranks the first one's batch-norm statistics, which are those that get saved."""
    for norm in model.modules() if comm.get_world_size() > 1 else ():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for statistic in norm.buffers():
                dist.broadcast(statistic, 0)


@functools.cache
def _channel(name: str, world: Any, patience: timedelta) -> Any:
    return dist.new_group(backend="gloo", timeout=patience)


class Channel:
    """Objects between ranks, apart from training's collectives and their timeout.

    All ranks must create their channels in one order. One thread at a time may use each.
    """

    def __init__(self, name: str, patience: timedelta = _PATIENCE) -> None:
        several = comm.get_world_size() > 1
        self._group = _channel(name, dist.group.WORLD, patience) if several else None

    def gather(self, value: T) -> list[T]:
        """All ranks' values on rank 0, and nothing elsewhere."""
        if self._group is None:
            return [value]
        values = [value] * comm.get_world_size() if comm.is_main_process() else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        holder = [value]
        if self._group is not None:
            dist.broadcast_object_list(holder, src=0, group=self._group)
        return holder[0]

    def maximum(self, value: int) -> int:
        """The highest of the ranks' values. It does not wait for the GPU."""
        holder = torch.tensor(int(value))
        if self._group is not None:
            dist.all_reduce(holder, dist.ReduceOp.MAX, self._group)
        return int(holder)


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
