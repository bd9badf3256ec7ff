"""Write a checkpoint, and read a weights file of any kind without running code from it."""

import json
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from maskrcnn_benchmark.config.imports import NAMES_CODE
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.model_info import STORED_TYPES
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.pickles import RefusedObjectError, load_pickle, load_torch
from maskrcnn_benchmark.utils.wrappers import bare_key
from maskrcnn_benchmark.weights.kinds import other_archive, other_content, other_kind, other_objects
from maskrcnn_benchmark.weights.migrations import FORMAT_VERSION, migrate_checkpoint

Checkpoint = dict[str, Any]
"""A weights file's entries. `model` holds the tensors; docs/reliability.md lists the others."""
_DESCRIPTION = {
    "format_version": int,
    "config": dict,
    "conventions": dict,
    "releases": dict,
    **STORED_TYPES,
}
"""What a safetensors file keeps of a checkpoint besides the tensors, as JSON under `_OWNER`."""
_OWNER = "maskrcnn_benchmark"
_CHECKSUM = f"{_OWNER}.crc32"
_ARRAY = torch.Tensor, np.ndarray
_REFUSED_OBJECT = re.compile(r"[Uu]nsupported (?:global: )?GLOBAL ([\w.]+)")


class DamagedFileError(InputError):
    """A file is damaged, or is not weights at all."""


def write_checkpoint(path: Path, contents: Checkpoint) -> None:
    """Write a `.pth` file, which appears whole or not at all."""
    try:
        with atomic_write(path) as file:
            torch.save(contents, file)
    except RuntimeError as error:  # torch's writer fails once more on closing, and hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def write_safetensors(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint's tensors and description, without its training state, as safetensors."""
    # Heads can share layers, and the format wants each tensor dense and in memory of its own.
    tensors = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in checkpoint["model"].items()
    }
    description = {key: checkpoint[key] for key in _DESCRIPTION if key in checkpoint}
    metadata = {"format": "pt", _OWNER: json.dumps(description)}
    metadata[_CHECKSUM] = _checksum(tensors, metadata[_OWNER])
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def is_own_safetensors(path: Path) -> bool:
    """Whether `write_safetensors` wrote this file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _OWNER in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def weights_checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """A short text that is the same for the same weights."""
    return _checksum({key: tensor.contiguous() for key, tensor in tensors.items()}, "")


def _checksum(tensors: Mapping[str, torch.Tensor], description: str) -> str:
    """The CRC-32, in hexadecimal, of a text and of the tensors' names, shapes and values."""
    crc = zlib.crc32(description.encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _read_safetensors(path: Path) -> Checkpoint:
    """The file's tensors, with any description and checksum that `write_safetensors` added."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    tensors = safetensors.torch.load_file(path)
    text = metadata.get(_OWNER, "{}")
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors, text):
        raise _checksum_error(path)
    saved = json.loads(text)
    description = {key: saved[key] for key in _DESCRIPTION if key in saved}
    if not all(isinstance(value, _DESCRIPTION[key]) for key, value in description.items()):
        raise ValueError("The metadata is not a checkpoint's.")
    return description | {"model": tensors}


def _verify_archive(path: Path) -> None:
    """Raise DamagedFileError for a ZIP archive that is not torch's, or that fails its checksums.

    `torch.load` ignores those checksums. Files from before torch 1.6 are no archives, and pass.
    """
    with open(path, "rb") as file:
        if file.read(4) not in (b"PK\3\4", b"PK\5\6"):
            return
    with zipfile.ZipFile(path) as archive:
        if kind := other_archive(path, archive):
            raise DamagedFileError(kind)
        # After torch.serialization.set_crc32_options(False), all checksums are written as zero.
        if any(record.CRC for record in archive.infolist()) and archive.testzip():
            raise _checksum_error(path)


def _checksum_error(path: Path) -> DamagedFileError:
    return DamagedFileError(
        f"{path} is damaged: it does not match its checksum. Download or copy it again."
    )


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and verify a weights file of any kind. The result's `model` holds the tensors.

    An earlier format is converted to today's. Another project's tensors keep their names.
    """
    if path.is_dir():
        example = path / run_files.checkpoint_file(run_files.BEST)
        if not example.is_file():
            example = path / run_files.checkpoint_file(run_files.FINAL)
        raise InputError(f"{path} is a folder. Name a weights file, such as {example}.")
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check MODEL.WEIGHT or --ckpt.")
    content = _load_file(path)
    if isinstance(content, Mapping) and not isinstance(content.get("model"), Mapping):
        content = {"model": content.get("state_dict", content.get("blobs", content))}
    state = content["model"] if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping) or not any(isinstance(v, _ARRAY) for v in state.values()):
        raise InputError(other_content(path, content))
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {content['format_version']}, but this release reads "
            f"up to {FORMAT_VERSION}. Upgrade maskrcnn_benchmark."
        )
    try:
        content = migrate_checkpoint(dict(content))
    except (AttributeError, KeyError, TypeError) as error:
        raise DamagedFileError(
            f"{path} is damaged: its entries are not a checkpoint's. Download or copy it again."
        ) from error
    if isinstance(content.get("config"), dict):
        for key in NAMES_CODE:
            content["config"].pop(key, None)
    return {**content, "model": {bare_key(str(key)): value for key, value in state.items()}}


def _load_file(path: Path) -> Any:
    """Whatever the file holds, by its suffix. Every failure becomes an InputError."""
    try:
        _verify_archive(path)
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        return load_pickle(path) if path.suffix.lower() == ".pkl" else load_torch(path)
    except DamagedFileError:
        raise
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
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if kind := other_kind(path):
            raise DamagedFileError(kind) from error
        if isinstance(error, RefusedObjectError):
            raise InputError(other_objects(path, str(error))) from error
        if refused := _REFUSED_OBJECT.search(str(error)):
            raise InputError(other_objects(path, refused[1])) from error
        raise DamagedFileError(
            f"{path} is cut short, or is not a weights file ({path.stat().st_size:,} bytes). "
            "Download or copy it again."
        ) from error
