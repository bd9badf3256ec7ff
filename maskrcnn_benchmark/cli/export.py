"""`maskrcnn export`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.given_data import name_given_classes
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.errors import ExportError, InputError
from maskrcnn_benchmark.export.checking import check
from maskrcnn_benchmark.export.checksum import with_checksum
from maskrcnn_benchmark.export.onnx_file import detector_graph
from maskrcnn_benchmark.utils import env  # noqa: F401  (it runs a site's start-up code)
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.imports import import_extra
from maskrcnn_benchmark.utils.logger import printable
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer
from maskrcnn_benchmark.weights.hub_folder import write_hub_folder
from maskrcnn_benchmark.weights.storage import write_safetensors
from maskrcnn_benchmark.weights.trained import Trained

_FOR_ONNX = ["DTYPE", "float32", "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", False]


def _load(arguments: Namespace, overrides: list[Any]) -> tuple[Config, Any]:
    overrides = [*arguments.opts, "MODEL.DEVICE", "cpu", *overrides]
    trained = Trained(arguments.checkpoint, arguments.config_file, overrides)
    output = Path(arguments.output).expanduser()
    if output.exists() and Path(trained.source).exists() and output.samefile(trained.source):
        raise InputError(f"{output} is the model that is read. Choose another --output.")
    name_given_classes(trained.cfg, model := trained.build())
    return trained.cfg, model


def _write_onnx(arguments: Namespace, output: Path) -> None:
    for package in ("onnx", "onnxruntime"):
        import_extra(package, "export")
    image = read_image(arguments.image) if arguments.image else None
    cfg, model = _load(arguments, _FOR_ONNX)
    proto = detector_graph(cfg, model)
    try:
        for line in check(cfg, model, proto, image):
            print(printable(f"Checked {line}"), flush=True)
    except ExportError as error:
        raise ExportError(f"{error} {output} was not written.") from error
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(with_checksum(proto))


def _write_weights(arguments: Namespace, output: Path) -> None:
    if arguments.image:
        raise InputError("--image checks an ONNX file. Leave it out to save .safetensors.")
    cfg, model = _load(arguments, [])
    output.parent.mkdir(parents=True, exist_ok=True)
    write_safetensors(output, DetectronCheckpointer(cfg, model).contents())


def _write_folder(arguments: Namespace, output: Path) -> None:
    if arguments.image:
        raise InputError("--image checks an ONNX file. Leave it out to write a folder.")
    write_hub_folder(output, *_load(arguments, []))


def run(arguments: Namespace) -> None:
    output = Path(arguments.output).expanduser()
    write = {".onnx": _write_onnx, ".safetensors": _write_weights}.get(output.suffix.lower())
    is_folder = not output.suffix or arguments.output.endswith("/")
    if (write and output.is_dir()) or not (write or is_folder):
        raise InputError(
            f"--output is {output}. Name a file that ends in .onnx or .safetensors, or for a Hub "
            "detector a folder that ends in /."
        )
    (write or _write_folder)(arguments, output)
    size = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
    print(printable(f"Wrote {output} ({size / 1e6:.1f} MB)"))
