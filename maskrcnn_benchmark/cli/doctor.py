"""`maskrcnn doctor`: what a run on this machine would use."""

import platform
from argparse import Namespace
from collections import defaultdict

import torch
import torch.distributed as dist
import torchvision

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.config import default_config
from maskrcnn_benchmark.layers.native import fallback_causes
from maskrcnn_benchmark.utils.devices import dtype_name, resolve_dtype


def _describe(device: torch.device) -> str:
    """A CPU's threads and instruction set, or a GPU's name, memory and architecture."""
    if device.type == "cpu":
        return f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"


def run(arguments: Namespace) -> None:
    """Print the versions in use, and each device with its precision and kernels."""
    print(f"maskrcnn_benchmark {__version__}, Python {platform.python_version()}")
    print(f"torch {torch.__version__}, torchvision {torchvision.__version__}")
    backends = [name for name in ("nccl", "gloo") if dist.is_backend_available(name)]
    print(f"distributed backends: {', '.join(backends) or 'none'}")
    print(f"default device: {default_config().MODEL.DEVICE}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        print(f"\n{device}: {_describe(device)}")
        print(f"  precision of DTYPE auto: {dtype_name(resolve_dtype('auto', device))}")
        by_cause = defaultdict(list)
        for kernel, cause in fallback_causes(device).items():
            by_cause[cause].append(kernel)
        for cause, kernels in by_cause.items():
            kind = f"fallback kernels ({cause})" if cause else "native kernels"
            print(f"  {kind}: {', '.join(kernels)}")
    if not gpus:
        why = "no GPU is visible" if torch.version.cuda else "this torch was built without CUDA"
        print(f"\ncuda: {why}")
