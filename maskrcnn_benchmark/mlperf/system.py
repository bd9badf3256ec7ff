"""MLPerf's system description. A fact that is neither detected nor given says so."""

import os
import platform
from pathlib import Path
from typing import Any

import msgspec
import torch

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.errors import InputError

PLACEHOLDER = "FILL IN"
_UNDETECTED = [
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "host_storage_type",
    "host_storage_capacity",
    "host_networking",
    "host_networking_topology",
    "host_memory_configuration",
    "cooling",
]
_OF_ACCELERATOR = [
    "model_name",
    "host_interconnect",
    "frequency",
    "on-chip_memories",
    "memory_configuration",
    "memory_capacity",
    "interconnect",
    "interconnect_topology",
]
_AVAILABILITY = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}


def _processors() -> dict[str, Any]:
    """A description of the processors. Linux lists sockets and cores on x86 only."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    pairs = [[part.strip() for part in line.split(":", 1)] for line in lines if ":" in line]
    last, sockets = dict(pairs), {value for key, value in pairs if key == "physical id"}
    return {
        "host_processors_per_node": str(len(sockets) or PLACEHOLDER),
        "host_processor_model_name": last.get("model name", PLACEHOLDER),
        "host_processor_core_count": last.get("cpu cores", PLACEHOLDER),
        "host_processor_vcpu_count": str(os.cpu_count() or PLACEHOLDER),
    }


def _accelerators(count: int) -> dict[str, Any]:
    facts = {f"accelerator_{name}": PLACEHOLDER if count else "N/A" for name in _OF_ACCELERATOR}
    if count:
        card = torch.cuda.get_device_properties(0)
        facts["accelerator_model_name"] = card.name
        facts["accelerator_memory_capacity"] = f"{card.total_memory / 2**30:.0f} GiB"
    return {"accelerators_per_node": str(count), **facts}


def describe_system(
    org: str, name: str, division: str, status: str, nodes: int, gpus: int
) -> dict[str, Any]:
    """This machine, as one of `nodes` alike that each use `gpus` GPUs."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    stack = [f"maskrcnn_benchmark {__version__}", f"Python {platform.python_version()}"]
    if gpus:
        stack += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    return {
        "submitter": org,
        "division": division,
        "status": _AVAILABILITY.get(status, status),
        "system_name": name,
        "number_of_nodes": str(nodes),
        **_processors(),
        "host_memory_capacity": f"{memory / 2**30:.0f} GiB",
        **dict.fromkeys(_UNDETECTED, PLACEHOLDER),
        **_accelerators(gpus),
        "framework": f"PyTorch {torch.__version__}",
        "other_software_stack": ", ".join(stack),
        "operating_system": platform.platform(),
        "hw_notes": "",
        "sw_notes": "",
    }


def read_system(path: Path) -> dict[str, Any]:
    """The fields that a user filled in. Numbers become text, which the checker needs."""
    try:
        fields = msgspec.json.decode(
            path.read_text(encoding="utf-8-sig"), type=dict[str, str | int | float | dict]
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --system.") from error
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise InputError(
            f"{path} is not a system description: {error}. Save one JSON object as UTF-8, "
            'such as {"cooling": "air"}.'
        ) from error
    return {
        key: str(value) if isinstance(value, int | float) else value
        for key, value in fields.items()
        if value != PLACEHOLDER
    }
