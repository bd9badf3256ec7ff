"""`summary.json`: how a run ended and what it scored."""

from pathlib import Path
from typing import Any

import msgspec

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.files import atomic_write

_NAME = "summary.json"


def write_summary(folder: str | Path, **fields: Any) -> None:
    """Replace the summary in one step. A number that is not finite becomes null."""
    content = msgspec.json.encode(fields, enc_hook=lambda array: array.tolist())
    Path(folder).mkdir(parents=True, exist_ok=True)
    with atomic_write(Path(folder, _NAME)) as file:
        file.write(msgspec.json.format(content) + b"\n")


def read_summary(folder: str | Path) -> dict[str, Any]:
    """The fields that `write_summary` was given."""
    path = Path(folder, _NAME)
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Name the OUTPUT_DIR of a run that has ended."
        ) from error
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path} is not a run's summary: {error}. Resume the run to write it again."
        ) from error
