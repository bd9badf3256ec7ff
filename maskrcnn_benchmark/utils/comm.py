"""Collectives that also work in a single process. Every rank must make the same calls.

Under NCCL, objects travel through the current CUDA device, so each rank must have set its own.
"""

from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def get_world_size() -> int:
    """The number of ranks, which is 1 outside distributed training."""
    return dist.get_world_size() if _is_distributed() else 1


def get_rank() -> int:
    """This process's rank, which is 0 outside distributed training."""
    return dist.get_rank() if _is_distributed() else 0


def is_main_process() -> bool:
    return get_rank() == 0


def synchronize() -> None:
    """Wait until every rank is here."""
    if get_world_size() > 1:
        on_nccl = dist.get_backend() == dist.Backend.NCCL
        dist.barrier(device_ids=[torch.cuda.current_device()] if on_nccl else None)


def all_gather(data: T) -> list[T]:
    """Every rank's picklable `data`, in rank order, on every rank."""
    gathered = [data] * get_world_size()
    if len(gathered) > 1:
        dist.all_gather_object(gathered, data)
    return gathered


def broadcast(obj: T, group: dist.ProcessGroup | None = None) -> T:
    """Rank 0's picklable `obj`, on every rank."""
    holder = [obj]
    if get_world_size() > 1:
        dist.broadcast_object_list(holder, src=0, group=group)
    return holder[0]


def reduce_dict(
    input_dict: dict[str, torch.Tensor], average: bool = True
) -> dict[str, torch.Tensor]:
    """The mean or sum over ranks of tensors of one shape, on every rank, in one collective."""
    world_size = get_world_size()
    if world_size == 1 or not input_dict:
        return input_dict
    names = sorted(input_dict)
    total = torch.stack([input_dict[name].detach() for name in names])
    dist.all_reduce(total)
    return dict(zip(names, total / world_size if average else total))


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
