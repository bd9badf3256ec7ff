"""Write a checkpoint, and read a weights file of any kind without running code from it."""

import json
import os
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.pickles import RefusedObjectError, load_pickle, load_torch
from maskrcnn_benchmark.utils.wrappers import bare_key
from maskrcnn_benchmark.weights.names import FINAL

FORMAT_VERSION = 1
_DESCRIPTION = {
    "format_version": int,
    "config": dict,
    "conventions": dict,
    "class_names": list,
    "class_ids": list,
    "class_keypoints": list,
}
"""What a safetensors file keeps of a checkpoint besides the tensors, as JSON under `_OWNER`."""
_OWNER = "maskrcnn_benchmark"
_ARRAY = torch.Tensor, np.ndarray
_REFUSED_OBJECT = re.compile(r"[Uu]nsupported (?:global: )?GLOBAL ([\w.]+)")


class DamagedFileError(InputError):
    """A file is cut short, or is not weights at all."""


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.save(contents, file)
    except RuntimeError as error:  # torch's writer fails once more on closing, and hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def write_safetensors(path: Path, checkpoint: Mapping[str, Any]) -> None:
    """A checkpoint without its training state."""
    # Heads can share layers, and the format wants each tensor dense and in memory of its own.
    tensors = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in checkpoint["model"].items()
    }
    description = {key: checkpoint[key] for key in _DESCRIPTION if key in checkpoint}
    metadata = {"format": "pt", _OWNER: json.dumps(description)}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        saved = json.loads((file.metadata() or {}).get(_OWNER, "{}"))
    description = {key: saved[key] for key in _DESCRIPTION if key in saved}
    if not all(isinstance(value, _DESCRIPTION[key]) for key, value in description.items()):
        raise ValueError("The metadata is not a checkpoint's.")
    return description | {"model": safetensors.torch.load_file(path)}


def verify(path: Path) -> None:
    """Compare a checkpoint with its checksums, which `torch.load` ignores. Old files have none."""
    if not os.path.isfile(path):
        raise DamagedFileError(f"{path} does not exist.")
    if zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                is_sound = archive.testzip() is None
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError):
            is_sound = False
        if not is_sound:
            raise DamagedFileError(f"{path} does not match its checksums.")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The file as a checkpoint: a dictionary whose `model` holds the tensors as stored."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a weights file, such as {path / FINAL}.pth.")
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check MODEL.WEIGHT or --ckpt.")
    content = _read(path)
    if isinstance(content, Mapping) and not isinstance(content.get("model"), Mapping):
        content = {"model": content.get("state_dict", content.get("blobs", content))}
    state = content["model"] if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping) or not any(isinstance(v, _ARRAY) for v in state.values()):
        raise InputError(f"{path} holds neither a checkpoint nor a state dict.")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {content['format_version']}, but this release reads "
            f"up to {FORMAT_VERSION}. Upgrade maskrcnn_benchmark."
        )
    for key in NAMES_CODE if isinstance(content.get("config"), dict) else ():
        content["config"].pop(key, None)
    return {**content, "model": {bare_key(str(key)): value for key, value in state.items()}}


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        return load_pickle(path) if path.suffix.lower() == ".pkl" else load_torch(path)
    except PermissionError:
        raise InputError(f"The weights file {path} may not be read.") from None
    except (
        AssertionError,
        AttributeError,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        struct.error,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        match = _REFUSED_OBJECT.search(str(error))
        if refused := error if isinstance(error, RefusedObjectError) else match and match[1]:
            raise InputError(
                f"{path} holds Python objects ({refused}), and loading those could run code. "
                "Save the weights alone, with torch.save(model.state_dict(), ...)."
            ) from error
        raise DamagedFileError(
            f"{path} is cut short, or is not a weights file ({path.stat().st_size:,} bytes). "
            "Download or copy it again."
        ) from error
