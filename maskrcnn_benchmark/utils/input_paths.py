"""The errors for input paths that are wrong.

They are here, apart from the code that reads the inputs, so that a command can raise them before
it has loaded torch.
"""

import os
from pathlib import Path

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import run_files

ONNX_REMEDY = "Name an .onnx file that `maskrcnn export` wrote."
NOTHING_TO_PREDICT = "There is nothing to predict on. Name images, videos or their folders."


def missing_data(entry: str | os.PathLike[str]) -> InputError:
    """The error for a data set's path that does not exist."""
    return InputError(f"{entry} does not exist. Name an annotation file or a data set's folder.")


def missing_image(path: object) -> InputError:
    """The error for an image's path that does not exist."""
    return InputError(f"The image {path} does not exist.")


def missing_input(given: object) -> str:
    """The message for one of several inputs to predict on, which does not stop the others."""
    return f"{given} does not exist."


def require_model(name: str) -> None:
    """Refuse a MODEL that is neither an existing path nor a name such as `hf://OWNER/NAME`."""
    path = os.path.expanduser(name)
    if "://" not in path and not os.path.exists(path):
        raise InputError(
            f"{path} does not exist. Name a checkpoint, a run's folder, or hf://OWNER/NAME."
        )


def require_onnx_file(path: str | Path) -> None:
    """Refuse a path that is not a file, with advice on how to get an ONNX model."""
    if not Path(path).expanduser().is_file():
        raise InputError(f"{path} is not a file. {ONNX_REMEDY}")


def require_run_folder(folder: Path) -> None:
    """Refuse a folder that holds neither the metrics nor the summary of a run or a test."""
    if not any((folder / name).is_file() for name in (run_files.METRICS, run_files.SUMMARY)):
        raise InputError(
            f"{folder} has neither {run_files.METRICS} nor {run_files.SUMMARY}. Name the "
            "OUTPUT_DIR of a run."
        )
