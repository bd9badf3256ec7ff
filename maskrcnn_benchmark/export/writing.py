"""Write a trained model in the form that the output's name asks for."""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.conventions import intensity_range_of
from maskrcnn_benchmark.data.checks.limits import MAX_PIXELS
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.media.channels import channels_of
from maskrcnn_benchmark.data.media.images import GivenImage, read_size, to_rgb
from maskrcnn_benchmark.errors import ExportError, InputError
from maskrcnn_benchmark.export.batching import batched
from maskrcnn_benchmark.export.canvas import Canvas
from maskrcnn_benchmark.export.checking import Image, RuntimeMismatch, check, check_batch
from maskrcnn_benchmark.export.checksum import ends_with_checksum, with_checksum
from maskrcnn_benchmark.export.engines import ONNXRUNTIME, OPENVINO, has_openvino, require_runtime
from maskrcnn_benchmark.export.onnx_file import detector_graph, refuse_obstacles
from maskrcnn_benchmark.export.runtime import CHECKED_IN
from maskrcnn_benchmark.structures.model_info import info_of
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.memory import collection_paused
from maskrcnn_benchmark.utils.outputs import files_in, publishing_file
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.hub_folder import write_hub_folder
from maskrcnn_benchmark.weights.importers.hub import CONFIG, WEIGHTS
from maskrcnn_benchmark.weights.portable import without_paths
from maskrcnn_benchmark.weights.storage import Checkpoint, is_own_safetensors, write_safetensors

if TYPE_CHECKING:
    from onnx import ModelProto

Load = Callable[[list[object]], tuple[Config, nn.Module]]
"""A function that gives the config and the model under these `KEY, VALUE, ...` overrides."""
ToInt8 = Callable[["ModelProto"], "ModelProto"]
"""A function from a float32 ONNX model to an int8 one."""
Quantise = Callable[[Config, nn.Module], ToInt8]
"""A function that prepares the `ToInt8` for a config and its model."""

_LEAST_STATIC_SIDE = 32
_ON_CPU: list[object] = ["MODEL.DEVICE", "cpu"]
_FOR_ONNX = [*_ON_CPU, "DTYPE", "float32", "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", False]


@dataclass(frozen=True)
class OnnxOptions:
    """What the flags of `maskrcnn export` ask of an ONNX file."""

    batch: bool = False
    int8: Quantise | None = None
    static: Sequence[int] | None = None
    """The width and height of a static file's input."""
    runtime: str | None = None
    """Where to check the file beside onnxruntime's CPU. By default OpenVINO, if it is installed."""

    def canvas(self) -> Canvas | None:
        """The size of a static file's input. Raises an InputError if it cannot be one."""
        if self.static is None:
            return None
        sides = list(self.static) if isinstance(self.static, Sequence) else []
        are_whole = len(sides) == 2 and all(isinstance(side, int) for side in sides)
        if not are_whole or min(sides) < _LEAST_STATIC_SIDE or math.prod(sides) > MAX_PIXELS:
            raise InputError(
                f"--static is {self.static}. Give a width and a height of {_LEAST_STATIC_SIDE} or "
                f"more, with at most {MAX_PIXELS:,} pixels."
            )
        if self.batch:
            raise InputError("--batch loops over images, and --static has no loop. Choose one.")
        if self.int8:
            raise InputError("--int8 does not quantise a --static file. Choose one.")
        return Canvas(*sides)

    def runtimes(self) -> list[str]:
        """The runtimes to check the file in. Raises an InputError if one is not available."""
        wanted = self.runtime or (OPENVINO if has_openvino() else ONNXRUNTIME)
        runtimes = list(dict.fromkeys([ONNXRUNTIME, wanted.lower()]))
        for runtime in runtimes:
            require_runtime(runtime)
        return runtimes


def export_model(
    load: Load,
    name: str | os.PathLike[str],
    image: GivenImage | None,
    tell: Callable[[str], None],
    options: OnnxOptions,
) -> Path:
    """Write an ONNX file that is checked on `image`, a safetensors file, or a Hub folder.

    The suffix of `name` chooses among them. Returns the path that was written.
    """
    output = Path(name).expanduser()
    kind = output.suffix.lower()
    is_file = kind in (".onnx", ".safetensors")
    is_folder = not kind or os.fspath(name).endswith("/")
    if (is_file and output.is_dir()) or not (is_file or is_folder):
        raise InputError(
            f"--output is {output}. Name a file that ends in .onnx or .safetensors, or for a Hub "
            "detector a folder that ends in /."
        )
    if kind == ".onnx":
        with publishing_file(output, ends_with_checksum) as draft:
            draft.write_bytes(_onnx_file(load, output, image, tell, options))
    elif options != OnnxOptions():
        raise InputError(
            f"--batch, --int8, --static and --runtime are for an .onnx file, but --output is "
            f"{output}."
        )
    elif image is not None:
        purpose = "save .safetensors" if is_file else "write a folder"
        raise InputError(f"--image checks an ONNX file. Leave it out to {purpose}.")
    elif is_file:
        with publishing_file(output, _is_exported_safetensors) as draft:
            cfg, model = load(_ON_CPU)
            write_safetensors(draft, _portable_checkpoint(cfg, model))
    else:
        cfg, model = load(_ON_CPU)
        write_hub_folder(output, cfg, model, _portable_checkpoint(cfg, model))
    files = files_in(output) if output.is_dir() else [output]
    size = sum(file.stat().st_size for file in files)
    tell(f"Wrote {output} ({size / 1e6:.1f} MB)")
    return output


def _portable_checkpoint(cfg: Config, model: nn.Module) -> Checkpoint:
    """Return the model's checkpoint, with its thresholds and without this machine's paths."""
    thresholds = list(info_of(model).thresholds)
    return without_paths(DetectronCheckpointer(cfg, model).contents(thresholds=thresholds))


def _is_exported_safetensors(path: Path) -> bool:
    """Whether a file is the safetensors of an earlier export, which a new one may replace.

    The weights of a Hub folder do not count, since its other files need them.
    """
    is_in_hub_folder = path.name == WEIGHTS and (path.parent / CONFIG).exists()
    return not is_in_hub_folder and is_own_safetensors(path)


def refuse_replacing(source: str, output: Path) -> None:
    """Raise an InputError if `output` is the file that a model is read from, or its Hub folder."""
    if source and output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} is the model that is read. Choose another --output.")


def _onnx_file(
    load: Load,
    output: Path,
    image: GivenImage | None,
    tell: Callable[[str], None],
    options: OnnxOptions,
) -> bytes:
    """Export and check the model, and return the bytes of the file that messages call `output`."""
    import_extra("onnx", "export")
    canvas = options.canvas()
    runtimes = options.runtimes()
    if isinstance(image, str | os.PathLike):
        read_size(Path(image).expanduser())  # A wrong name is refused before the model loads.
    cfg, model = load(_FOR_ONNX)
    sample = None if image is None else _image_to_check_on(cfg, image)
    refuse_obstacles(cfg, model, canvas)
    to_int8 = options.int8(cfg, model) if options.int8 else None
    try:
        with collection_paused():  # A trace makes millions of objects, and little garbage.
            proto = detector_graph(cfg, model, canvas)
            for line in check(cfg, model, proto, sample, runtimes):
                tell(f"Checked {line}")
        if to_int8:
            proto = to_int8(proto)
            runtimes = [ONNXRUNTIME]  # Only that has scored the result.
        if options.batch:
            tell(f"Checked {check_batch(cfg, proto, sample)}")
            proto = batched(proto)
            runtimes = [ONNXRUNTIME]
    except ExportError as error:
        message = f"{error} {output} was not written."
        if isinstance(error, RuntimeMismatch) and error.runtime != ONNXRUNTIME:
            message += f" For a file that only {ONNXRUNTIME} will run, add --runtime {ONNXRUNTIME}."
        raise ExportError(message) from error
    tell(f"The file was checked in {' and '.join(runtimes)}")
    (entry,) = (entry for entry in proto.metadata_props if entry.key == CHECKED_IN)
    entry.value = json.dumps(runtimes)
    return with_checksum(proto)


def _image_to_check_on(cfg: Config, image: GivenImage) -> Image:
    """Read the user's image as the model does. A model of tiles gets its top left tile."""
    pixels = to_rgb(image, intensity_range_of(cfg), channels_of(cfg))
    if scale := cfg.INPUT.TILE_SCALE:
        width, height = (round(side / scale) for side in Tiling.of(cfg).tile)
        pixels = pixels[:height, :width]
    return np.asarray(pixels)
