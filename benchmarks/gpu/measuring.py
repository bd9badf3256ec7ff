"""A training step's memory and its costliest kernels."""

import resource
from collections.abc import Callable
from typing import Any

import torch
from timing import seconds
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_KERNELS, _NAME_LENGTH = 40, 200


def peak_gibibytes(device: torch.device) -> float:
    """The most that torch has held of a GPU's memory, or this process of the host's."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_reserved(device) / 2**30, 2)
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)


def profiled(step: Callable[[], Any], device: torch.device, steps: int) -> dict[str, Any]:
    """The milliseconds that one step spends in kernels, and which take the most.

    On a CPU, operators stand for kernels.
    """
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU]
    if on_gpu:
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities, acc_events=True) as profiler:
        seconds(step, steps)
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    kernels = []
    for event in profiler.key_averages():
        if event.device_type == kind and not event.is_user_annotation:
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            kernels.append(
                {
                    "name": event.key[:_NAME_LENGTH],
                    "ms": round(microseconds / steps / 1000, 3),
                    "calls": round(event.count / steps, 1),
                }
            )
    kernels.sort(key=lambda kernel: kernel["ms"], reverse=True)
    return {
        "kernel_ms": round(sum(kernel["ms"] for kernel in kernels), 2),
        "kernel_calls": round(sum(kernel["calls"] for kernel in kernels)),
        "costliest_kernels": kernels[:_KERNELS],
    }
