"""One way to start a kernel on either device."""

import struct

import torch
from torch import Tensor

from maskrcnn_benchmark.layers.native import cpu, cuda

TYPE_SUFFIXES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Field = Tensor | int | float | None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack(fields: list[Field]) -> bytes:
    """The kernel's argument struct: pointers, `i64`s and doubles, by each field's Python type."""
    layout = "".join("d" if isinstance(field, float) else "q" for field in fields)
    values = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    return struct.pack(layout, *values)


def launch(
    source: str,
    entry: str,
    fields: list[Field],
    grid: tuple[int, int] = (1, 1),
    block: int = 1,
) -> None:
    """Run `entry` of `csrc/*/<source>` where the tensors are. `grid` and `block` are for CUDA."""
    devices = {field.device for field in fields if isinstance(field, Tensor)}
    if len(devices) != 1:
        raise ValueError(f"{entry} got tensors on several devices: {sorted(map(str, devices))}")
    device = devices.pop()
    if 0 in grid:
        return
    if device.type == "cuda":
        cuda.call(source, entry, device, grid, block, pack(fields))
    else:
        cpu.call(entry, pack(fields))
