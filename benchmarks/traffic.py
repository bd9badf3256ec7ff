"""Count the bytes that a GPU's training step moves outside convolutions and matrix products.

The forward and backward pass take a GPU's routes on fake tensors in bfloat16, so this needs no GPU
and computes nothing. Each kernel is taken to read its inputs once and to write its outputs once.
`KEY VALUE` pairs change the config.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.engine.steps.build import synthetic_batch
from maskrcnn_benchmark.layers import convolution, epilogue, native, pyramid_pooling
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.utils.devices import autocast

STEPS = {
    "maskrcnn": ("torchvision/maskrcnn_resnet50_fpn", 12, (1344, 800)),
    "retinanet": ("mlperf/retinanet", 32, (800, 800)),
}
"""Each step's config, its number of images, and their width and height."""

_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_PRODUCTS = {"conv2d", "convolution_backward", "mm", "addmm", "bmm", "_addmm_activation"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "zero_", "fill_"}
_GATHERS = {"index", "index_select", "gather", "pool_pyramid"}
"""Operators that read about as much as they write, however large their input is."""


def _bytes(tree: object) -> int:
    """The size of the tensors in `tree`. An axis that is only broadcast counts once."""
    total = 0
    for tensor in tree_leaves(tree):
        if isinstance(tensor, Tensor):
            sides = [side for side, stride in zip(tensor.shape, tensor.stride()) if stride]
            total += torch.Size(sides).numel() * tensor.element_size()
    return total


class Traffic(TorchDispatchMode):
    """Counts the launches and the bytes of each operator that is not a product."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()
        self.launches: Counter[str] = Counter()

    def add(self, name: str, size: int) -> None:
        self.bytes[name] += size
        self.launches[name] += 1

    def launch_epilogue(
        self, source: str, entry: str, fields: Sequence[object], *_: object
    ) -> None:
        """Count the forward epilogue, which both reads and writes its first tensor."""
        self.add("epilogue", _bytes(fields) + _bytes(fields[0]))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name == "fused_conv2d":  # What it moves depends on the route that it takes.
            with self:
                return func.redispatch(_CPU_KERNEL, *args, **kwargs)
        result = func(*args, **kwargs)
        if name == "convolution_backward" and args[-1][2]:  # A bias's gradient is a pass apart.
            self.add("sum", _bytes(args[0]))
        if func.is_view or func.namespace == "prim" or name in _PRODUCTS | _ALLOCATIONS:
            return result
        if name in _GATHERS:
            self.add(name, 2 * _bytes(result))
        elif name in _FILLS:
            self.add(name, _bytes(result))
        else:
            written = [x for x, formal in zip(args, func._schema.arguments) if formal.is_write]
            written += [x for x in tree_leaves(result) if not any(x is y for y in written)]
            self.add(name, _bytes((args, kwargs)) + _bytes(written))
        return result


def count(name: str, overrides: Sequence[object] = (), is_plain: bool = False) -> Traffic:
    """The traffic of one forward and backward pass of a step in `STEPS`."""
    file, batch, size = STEPS[name]
    cfg = load_config(file, ["MODEL.ROI_HEADS.PADDING", "keep", *overrides])
    model = build_detection_model(cfg).train()
    images, targets = synthetic_batch(cfg, batch, size)
    traffic = Traffic()
    with (
        FakeTensorMode(allow_non_fake_inputs=True) as mode,
        # Autograd needs a real GPU even for fake CUDA tensors, so those of the CPU stand in.
        patch.object(convolution, "_onednn_supports", lambda _: False),
        patch.object(native, "takes_gpu_routes", lambda _: not is_plain),
        patch.object(pyramid_pooling, "Tensor", FakeTensor),  # So that heads share gradients.
        patch.object(epilogue, "launch", traffic.launch_epilogue),
    ):
        model._apply(mode.from_tensor)
        images.pixels = mode.from_tensor(images.pixels)
        images.sizes = mode.from_tensor(images.sizes)
        targets = targets.map(mode.from_tensor)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with traffic:
            with autocast(torch.device("cpu"), torch.bfloat16):
                losses = model(images, targets)
            torch.autograd.grad(sum(losses.values()), trained)
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=STEPS, action="append", help="by default, all")
    parser.add_argument("--rows", type=int, default=10, help="how many operators to list")
    parser.add_argument("--plain", action="store_true", help="without the routes that save passes")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE")
    arguments = parser.parse_args()
    for name in arguments.model or STEPS:
        traffic = count(name, arguments.opts, arguments.plain)
        total = traffic.bytes.total()
        print(f"{name}: {total / 1e9:.1f} GB in {traffic.launches.total()} operators")
        for operator, size in traffic.bytes.most_common(arguments.rows):
            print(f"  {operator:32}{size / 1e9:7.2f} GB{traffic.launches[operator]:6}")


if __name__ == "__main__":
    main()
