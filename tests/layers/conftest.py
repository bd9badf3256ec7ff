"""Every way that an operator can run, so that one test holds them all to the same answer."""

import ctypes
import functools
import importlib
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from maskrcnn_benchmark.layers.native import Kernel, fallback_causes, pack
from maskrcnn_benchmark.utils.files import resource_dir

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
LAUNCHING_MODULES = (
    "assignment",
    *("epilogue", "focal_loss", "folding", "mask_targets", "matching", "nms", "pyramid_pooling"),
    "rotated_overlap",
)
ARGUMENT_STRUCTS = {
    "assignment": "AssignmentArgs",
    "epilogue": "EpilogueArgs",
    "focal_loss": "FocalArgs",
    "folding": "FoldArgs",
    "mask_targets": "MaskTargetArgs",
    "match": "MatchArgs",
    "nms": "NmsArgs",
    "polygon_overlap": "PolygonOverlapArgs",
    "roi_align": "RoiAlignArgs",
    "rotated_nms": "RotatedNmsArgs",
}


@pytest.fixture(scope="session")
def launch_on_host(tmp_path_factory):
    """A stand-in for `launch` that runs the CUDA source on CPU tensors."""
    folder = tmp_path_factory.mktemp("cuda_on_host")

    @functools.cache
    def library(source):
        path = resource_dir("csrc") / "cuda" / f"{source}.cu"
        command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
        command += ["-ffp-contract=off", "-fno-strict-aliasing"]
        # A misaligned vector load is a fault on a GPU, so make it one here.
        command += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
        command += [f"-DARGUMENTS={ARGUMENT_STRUCTS[source]}", f'-DSOURCE="{path}"', "-x", "c++"]
        shim, output = Path(__file__).with_name("cuda_on_host.h"), folder / f"{source}.so"
        subprocess.run([*command, shim, "-o", output], check=True)
        loaded = ctypes.CDLL(str(output))
        loaded.launch_on_host.restype = ctypes.c_char_p
        return loaded

    def launch(source, entry, fields, grid, block):
        loaded, packed = library(source), pack(fields)
        fault = loaded.launch_on_host(getattr(loaded, entry), packed, len(packed), *grid, block)
        assert fault is None, fault

    return launch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    """A device on which the native kernels are in use."""
    device = torch.device(request.param)
    assert not any(fallback_causes(device).values())
    return device


class Backend:
    def __init__(self, name):
        self.device, _, self.variant = name.partition("-")

    def put(self, tree):
        """Move the tensors in `tree` here, keeping their strides and offsets."""

        def move(tensor):
            storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            moved = storage.to(self.device, copy=True)
            return moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        return tree_map_only(torch.Tensor, move, tree)

    def __call__(self, function, *arguments):
        """Call `function` here, with arguments and results on the CPU."""
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*self.put(arguments)))


@pytest.fixture(
    params=[
        "cpu",
        "cpu-twin",
        "cpu-emulating_cuda",
        pytest.param("cuda", marks=GPU),
        pytest.param("cuda-twin", marks=GPU),
    ]
)
def backend(request, monkeypatch):
    backend = Backend(request.param)
    if backend.variant == "twin":
        monkeypatch.setattr(Kernel, "fallback_cause", lambda *_: "the twin is under test")
        return backend
    assert not any(fallback_causes(torch.device(backend.device)).values())
    if backend.variant == "emulating_cuda":
        for name in LAUNCHING_MODULES:
            module = importlib.import_module(f"maskrcnn_benchmark.layers.{name}")
            monkeypatch.setattr(module, "launch", request.getfixturevalue("launch_on_host"))
    return backend


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def strided():
    """The same values in a view that skips every other element of its storage."""
    return lambda tensor: torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


@pytest.fixture
def misaligned():
    """The same values and strides, starting one element into their storage."""

    def shift(tensor):
        storage = tensor.new_empty(tensor.numel() + 1)
        return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)

    return shift
