"""Several processes that train together: joining them, their messages, and noticing a lost one."""

import functools
import os
import re
import secrets
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from maskrcnn_benchmark.errors import InputError, TrainingError
from maskrcnn_benchmark.utils import comm, slurm
from maskrcnn_benchmark.utils.devices import select_device

T = TypeVar("T")

_PATIENCE = timedelta(hours=24)
"""How long a rank waits for one that compiles, scores or reports. The heartbeat finds lost ones."""
_POLL_SECONDS = 0.02
_FINISHED, _WORKING, _FAILED = range(3)
"""The states that ranks report in a heartbeat. The highest is the worst."""
_BEAT_SECONDS = 1.0
_GRACE_SECONDS = 5.0
"""How long the main thread gets to end by itself after another rank is lost."""
_LOST = (
    "Another rank has ended, or has not answered for RANK_TIMEOUT seconds. See its output. "
    "The same command resumes from the last checkpoint."
)


@contextmanager
def process_group(device_name: str, local_rank: int, output_dir: str = "") -> Iterator[bool]:
    """Join the group that a launcher describes. Yields whether this process is one of several."""
    if int(os.environ.get("WORLD_SIZE", 1)) <= 1 or dist.is_initialized():
        yield comm.get_world_size() > 1
        return
    device = select_device(device_name, local_rank)
    store, rank, ranks = _rendezvous()
    store = fresh_keys(store, rank, ranks, dist.default_pg_timeout)
    on_nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group(
        "nccl" if on_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=ranks,
        timeout=_PATIENCE,
        device_id=device if on_nccl else None,
    )
    if slurm.is_one_of_several_tasks():
        _refuse_different_commands(output_dir)
    yield True
    # After a failure the others may never arrive, so only a clean end waits for them.
    comm.synchronize()
    _channel_group.cache_clear()
    dist.destroy_process_group()


def _rendezvous() -> tuple[dist.Store, int, int]:
    """The store that all ranks share, this process's rank, and the number of ranks."""
    try:
        return next(dist.rendezvous("env://", timeout=dist.default_pg_timeout))
    except ValueError as error:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but no launcher describes the ranks. Start "
            f"the command with torchrun or srun, or unset WORLD_SIZE. {error}"
        ) from error
    except dist.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise TrainingError(
            f"The ranks did not meet at {address}. See the others' output, or set MASTER_ADDR to "
            f"the node of rank 0 and MASTER_PORT to a free port. {error}"
        ) from error


def _refuse_different_commands(output_dir: str) -> None:
    """Raise unless all ranks were started with the same command.

    `srun` also starts sweeps, whose tasks must not mix their gradients or their detections.
    """
    command = re.sub(r"--local[-_]rank[= ]\d+", "", " ".join(sys.argv[1:]))
    if len(set(comm.all_gather((command, output_dir)))) > 1:
        raise InputError(
            "The tasks of one srun work together, but these were given different commands. "
            "To let each work alone, set WORLD_SIZE=1."
        )


def parallelise(model: nn.Module, device: torch.device, allow_unused: bool = False) -> nn.Module:
    """Wrap the model in DDP. `allow_unused` lets a step leave parameters without a gradient."""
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
    if comm.get_world_size() == 1:
        return
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for statistic in norm.buffers():
                dist.broadcast(statistic, 0)


@functools.cache
def _channel_group(name: str, world: object, patience: timedelta) -> dist.ProcessGroup:
    """A CPU process group of all ranks, made once for each name and default group (`world`)."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=patience))


class Channel:
    """Passes Python objects between the ranks, on a process group apart from training's.

    All ranks must create their channels in one order. One thread at a time may use each.
    """

    def __init__(self, name: str, patience: timedelta = _PATIENCE) -> None:
        """Join the process group of this name, if there are several ranks."""
        several = comm.get_world_size() > 1
        self._group = _channel_group(name, dist.group.WORLD, patience) if several else None

    def gather(self, value: T) -> list[T]:
        """All ranks' values on rank 0, and nothing elsewhere."""
        if self._group is None:
            return [value]
        values = [value] * comm.get_world_size() if comm.is_main_process() else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return comm.broadcast(value, self._group)

    def maximum(self, value: int) -> int:
        """The highest of the ranks' values. It does not wait for the GPU."""
        holder = torch.tensor(int(value))
        if self._group is not None:
            dist.all_reduce(holder, dist.ReduceOp.MAX, self._group)
        return int(holder)


def fresh_keys(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    """A view of the ranks' store under a new prefix, which hides keys of an earlier attempt.

    Each rank asks under a name that was never used, and rank 0 answers with the prefix.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"asks/{rank}", name)
        fresh = dist.PrefixStore(store.get(f"answers/{name}").decode(), store)
        fresh.set(f"joined/{rank}", "")
        return fresh
    fresh = dist.PrefixStore(name, store)
    waiting = list(range(1, ranks))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [other for other in waiting if not fresh.check([f"joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TrainingError(f"Ranks {waiting} did not join in time. See their output.")
        for key in (f"asks/{other}" for other in waiting):
            if store.check([key]):
                store.set(f"answers/{store.get(key).decode()}", name)
        time.sleep(_POLL_SECONDS)
    return fresh


@contextmanager
def watching_ranks(timeout: float, before_exit: Callable[[], None]) -> Iterator[None]:
    """End the block with an error if another rank dies or is cut off, but not if it is only slow.

    Threads of all ranks meet once a second. No rank leaves the block before all are done.
    A main thread that waits for a lost rank cannot be woken, so then `before_exit` is called and
    the process is ended.
    """
    if comm.get_world_size() == 1:
        yield
        return
    channel = Channel("heartbeat", timedelta(seconds=timeout))
    has_left = threading.Event()
    lost = threading.Event()
    state = _WORKING

    def beat() -> None:
        """Exchange states with the other ranks until all have finished or one has failed."""
        try:
            while (worst := channel.maximum(state)) == _WORKING:
                has_left.wait(_BEAT_SECONDS)
        except RuntimeError:
            worst = _FAILED
        if worst == _FAILED:
            lost.set()
            if not has_left.wait(_GRACE_SECONDS):
                print(f"error on rank {comm.get_rank()}: {_LOST}", file=sys.stderr, flush=True)
                try:
                    before_exit()
                finally:
                    os._exit(1)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
        state = _FINISHED
    except RuntimeError as error:
        if not isinstance(error, TrainingError) and lost.wait(2 * _BEAT_SECONDS):
            raise TrainingError(_LOST) from error
        raise
    finally:
        if state != _FINISHED:
            state = _FAILED
        has_left.set()
        thread.join(None if state == _FINISHED else _GRACE_SECONDS)
