"""Open an ONNX model in onnxruntime or in OpenVINO, in float32 and with their telemetry off."""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.imports import import_extra

ONNXRUNTIME = "onnxruntime"
OPENVINO = "openvino"

_SUFFIX = "ExecutionProvider"
_ON_CPU = f"CPU{_SUFFIX}"
_REMOTE = f"Azure{_SUFFIX}"
"""This provider calls a service for operators of its own, and leaves all others to the CPU."""

_SOURCE_PLACES = ("Exception from ", "Check '")

Array = NDArray[np.generic]


class Engine(Protocol):
    """A loaded model, in the form of onnxruntime's session."""

    def run(self, names: None, inputs: Mapping[str, Array], /) -> Sequence[Array]:
        """Return all outputs for these inputs."""


class Opened(NamedTuple):
    """An engine, and what its model says of itself."""

    engine: Engine
    inputs: dict[str, list[int]]
    """The shape of each input, with 0 for a side that may vary."""
    outputs: list[str]
    metadata: dict[str, str]


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime, whose builds otherwise report each session to their maker."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra("onnxruntime", "export")


def import_openvino() -> ModuleType:
    """Import OpenVINO, which otherwise reports the import and stores an id in the home folder.

    It does neither if its telemetry package seems to be missing.
    """
    name = "openvino_telemetry"
    earlier = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]  # This makes its import fail.
    try:
        return import_extra("openvino", "openvino")
    finally:
        del sys.modules[name]
        if earlier:
            sys.modules[name] = earlier


def has_openvino() -> bool:
    """Whether OpenVINO is installed. This does not import it."""
    return importlib.util.find_spec("openvino") is not None


def is_openvino(runtime: str) -> bool:
    return runtime.lower().partition(":")[0] == OPENVINO


def require_runtime(runtime: str) -> str:
    """Return a runtime's device or provider, or raise an InputError if this machine has none such.

    A runtime is `onnxruntime`, `onnxruntime:PROVIDER`, `openvino` or `openvino:DEVICE`.
    """
    library, _, wanted = runtime.lower().partition(":")
    if library == OPENVINO:
        # Listing the devices loads every plugin, and each installation has the CPU's.
        core = _openvino_core()
        found = ["CPU"] if wanted in ("", "cpu") else core.available_devices
        known = {name.partition(".")[0]: name for name in reversed(found)}
        known |= {name: name for name in found}
        remedy = "or install that device's driver"
    elif library == ONNXRUNTIME:
        found = [name for name in import_onnxruntime().get_available_providers() if name != _REMOTE]
        known = {name.removesuffix(_SUFFIX): name for name in found}
        remedy = "or install a build of onnxruntime that has this provider"
    else:
        raise InputError(
            f"The runtime is {runtime!r}. Give {ONNXRUNTIME}, {ONNXRUNTIME}:PROVIDER, {OPENVINO} "
            f"or {OPENVINO}:DEVICE."
        )
    for short, name in known.items():
        if (wanted or "cpu") in (short.lower(), name.lower()):
            return str(name)
    choices = ", ".join(f"{library}:{short}" for short in known)
    raise InputError(f"The runtime {runtime} is not available here. Give {choices}, {remedy}.")


def cause_of(error: Exception) -> str:
    """Sum up a runtime's error in a line. OpenVINO's begin with the places in its source."""
    lines = [line.strip() for line in str(error).splitlines()]
    reasons = [line for line in lines if line and not line.startswith(_SOURCE_PLACES)]
    return (reasons or lines or [type(error).__name__])[0].rstrip(".")


def open_model(model: str | Path | bytes, runtime: str) -> Opened:
    """Load an ONNX model from a path or bytes. On a CPU, it gets as many threads as torch."""
    target = require_runtime(runtime)
    if not is_openvino(runtime):
        return _open_in_onnxruntime(model, target)
    content = model if isinstance(model, bytes) else Path(model).read_bytes()
    proto = import_extra("onnx", "export").load_from_string(content)
    return Opened(
        engine=_OpenVino(content, target),
        inputs={
            value.name: [side.dim_value for side in value.type.tensor_type.shape.dim]
            for value in proto.graph.input
        },
        outputs=[value.name for value in proto.graph.output],
        metadata={entry.key: entry.value for entry in proto.metadata_props},
    )


def _open_in_onnxruntime(model: str | Path | bytes, provider: str) -> Opened:
    """Load a model on one provider. By itself, onnxruntime would use the CPU if that one fails."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model, options, [provider], enable_fallback=0)
    if provider not in session.get_providers():
        raise InputError(
            f"onnxruntime has {provider}, but could not start it. Install the libraries that it "
            "needs, or choose another runtime."
        )
    return Opened(
        engine=session,
        inputs={
            value.name: [side if isinstance(side, int) else 0 for side in value.shape]
            for value in session.get_inputs()
        },
        outputs=[value.name for value in session.get_outputs()],
        metadata=session.get_modelmeta().custom_metadata_map,
    )


@functools.cache
def _openvino_core() -> Any:
    """The process's one `openvino.Core`.

    Each of them installs a stack for signal handlers, and puts back the one before when it ends.
    Two that end out of order leave a freed stack, on which the next signal crashes the process.
    """
    return import_openvino().Core()


class _OpenVino:
    """The `Engine` of a model that OpenVINO has compiled for a device."""

    def __init__(self, content: bytes, device: str) -> None:
        core = _openvino_core()
        # Left to itself, it computes in bfloat16 or float16 wherever the hardware has those.
        options: dict[str, object] = {"INFERENCE_PRECISION_HINT": "f32"}
        if device == "CPU":
            options["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
            options["ENABLE_CPU_PINNING"] = False
        self.compiled = core.compile_model(core.read_model(content), device, options)

    def run(self, names: None, inputs: Mapping[str, Array], /) -> Sequence[Array]:
        """Return all outputs. Each call has its own request, so threads may share the model."""
        request = self.compiled.create_infer_request()
        # On one thread, `infer` hides a layer's error, and then crashes in a later call.
        request.start_async(dict(inputs))
        request.wait()
        return list(request.results.to_tuple())
